"""Scores the generator on real shadows in the photos of Lalonde et al.

    python benchmarks/unseen.py LALONDE [WEIGHTS]

The dataset has boundary lines of ground shadows, and no shadow-free images. The score is therefore the fraction of
the log-luma gradient across those lines that is removed. Overcorrection lowers it.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from vidshadow import Deshadower
from vidshadow.media.images import read_image

BLUR_SIGMA = 2.5
"""In pixels: large enough for one gradient sample to span a whole edge."""


def compute_gradients(image, boundary_mask):
    """Return the (2, N) gradient of log luma at the boundary pixels."""
    log_luma = np.log(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + np.float32(10))
    return np.stack(np.gradient(cv2.GaussianBlur(log_luma, (0, 0), BLUR_SIGMA)))[:, boundary_mask]


def compute_removed_fraction(source, output, boundary_mask):
    source_gradients, output_gradients = (compute_gradients(image, boundary_mask) for image in (source, output))
    magnitude = np.hypot(*source_gradients) + 1e-6
    return 1 - np.abs((output_gradients * source_gradients).sum(0) / magnitude).sum() / magnitude.sum()


if __name__ == "__main__":
    directory, deshadower = Path(sys.argv[1]), Deshadower(order="rgb", weights=(sys.argv[2:] or [None])[0])
    scores = []
    for path in sorted((directory / "photo").iterdir()):
        photo = read_image(path).to_rgb_array()
        boundary_mask = read_image(directory / "boundary" / f"{path.stem}.png").to_rgb_array()[..., 0] > 0
        deshadower.reset()
        scores.append(compute_removed_fraction(photo, deshadower(photo), boundary_mask))
    p10, p90 = np.percentile(scores, [10, 90])
    print(f"{len(scores)} photos: {np.mean(scores):.2f} of the gradient is removed (p10 {p10:.2f}, p90 {p90:.2f})")
