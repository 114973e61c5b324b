"""Measures harm on evenly lit faces, by skin tone: `python benchmarks/skin_tones.py UTKFACE_DIRECTORY`.

It uses only faces that the weights' recipe does not train on. A face counts as evenly lit if its two cheeks and its
forehead are within MAX_LUMA_RATIO of each other. Groups are by the individual typology angle of the cheeks.
"""

import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from vidshadow import Deshadower

sys.path.insert(0, str(Path(__file__).parents[1] / "weights"))
from recipe.prepare import is_training_face

SKIN_REGIONS = np.s_[95:125, 40:70], np.s_[95:125, 130:160], np.s_[8:28, 80:120]
MAX_LUMA_RATIO = 1.25
MIN_ANGLES = {"light": 41, "intermediate": 28, "tan": 10, "brown": -30, "dark": -90}
MAX_GROUP_SIZE = 50
HARM_THRESHOLD = 8


def classify_face(bgr: np.ndarray) -> str | None:
    """Return the skin tone group of an aligned 200x200 face, or None if it is unevenly lit or monochrome."""
    colors = np.float32([np.median(bgr[region], axis=(0, 1)) for region in SKIN_REGIONS])[None] / 255
    luma = cv2.cvtColor(colors, cv2.COLOR_BGR2GRAY)
    lightness, _, yellowness = cv2.cvtColor(colors, cv2.COLOR_BGR2Lab)[0, :2].mean(0)
    if luma.max() > MAX_LUMA_RATIO * luma.min() or yellowness < 3:
        return None
    angle = np.degrees(np.arctan2(lightness - 50, yellowness))
    return next(group for group, min_angle in MIN_ANGLES.items() if angle >= min_angle)


def main() -> None:
    deshadower, harm_by_group = Deshadower(), defaultdict(list)
    for path in sorted(Path(sys.argv[1]).glob("*_*_*_*.jpg"), key=lambda path: path.name.split("_")[3]):
        if is_training_face(path):
            continue
        image = cv2.imread(str(path))
        if (group := classify_face(image)) and len(harm_by_group[group]) < MAX_GROUP_SIZE:
            deshadower.reset()
            change = cv2.absdiff(*(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY) for bgr in (image, deshadower(image))))
            harm_by_group[group].append(100 * (change > HARM_THRESHOLD).mean())
    for group in filter(harm_by_group.get, MIN_ANGLES):
        harm = np.array(harm_by_group[group])
        print(f"{group}: {len(harm)} faces, harm {harm.mean():.3f}%, {(harm > 1).sum()} faces over 1%")


if __name__ == "__main__":
    main()
