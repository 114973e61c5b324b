"""The training corpus, as `recipe.prepare` writes it.

index.json             per source, a row for each image: its name, its sampling weight and, for pairs, its partners
SOURCE/NAME.jpg        the image
SOURCE/NAME.target.jpg the image without shadows, if that is known
SOURCE/NAME.png        three label planes: the matte, where the matte is valid, and a `SegmentationClass`
cutouts/KIND/*.png     people, animals, vehicles and other objects, with alpha
"""

import json
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator as Random


class SegmentationClass(IntEnum):
    UNLABELLED = 0
    SURFACE = 1
    """Receives shadows, but may not be the ground: a wall or a desk."""
    GROUND = 2
    OBJECT = 3
    BACKGROUND = 4
    """Anything but an object."""


@dataclass
class LabelledImage:
    """All arrays are (H, W, 3) uint8. The images are RGB."""

    image: np.ndarray
    target: np.ndarray | None
    labels: np.ndarray


def read_rgb(path: Path) -> np.ndarray:
    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise FileNotFoundError(path)
    return image


def write_labelled_image(directory: Path, name: str, labelled: LabelledImage) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    options = [cv2.IMWRITE_JPEG_QUALITY, 93, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    cv2.imwrite(str(directory / f"{name}.jpg"), labelled.image[..., ::-1], options)
    cv2.imwrite(str(directory / f"{name}.png"), labelled.labels[..., ::-1])
    if labelled.target is not None:
        cv2.imwrite(str(directory / f"{name}.target.jpg"), labelled.target[..., ::-1], options)


class Corpus:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.index: dict[str, list[dict[str, Any]]] = json.loads((directory / "index.json").read_text())
        self._cutout_paths = {kind.name: sorted(kind.glob("*.png")) for kind in (directory / "cutouts").iterdir()}
        weights = {source: np.array([row.get("weight", 1) for row in rows]) for source, rows in self.index.items()}
        self._probabilities = {source: weight / weight.sum() for source, weight in weights.items()}

    def sample_row(self, rng: Random, source: str) -> dict[str, Any]:
        return self.index[source][rng.choice(len(self.index[source]), p=self._probabilities[source])]

    def read_image(self, source: str, name: str) -> LabelledImage:
        directory = self.directory / source
        target_path = directory / f"{name}.target.jpg"
        target = read_rgb(target_path) if target_path.exists() else None
        return LabelledImage(read_rgb(directory / f"{name}.jpg"), target, read_rgb(directory / f"{name}.png"))

    def sample_image(self, rng: Random, source: str) -> LabelledImage:
        return self.read_image(source, self.sample_row(rng, source)["name"])

    def sample_cutout(self, rng: Random, kind: str) -> np.ndarray:
        """Return (H, W, 4) float32 RGBA in 0..1, with straight alpha."""
        paths = self._cutout_paths[kind]
        bgra = cv2.imread(str(paths[rng.integers(len(paths))]), cv2.IMREAD_UNCHANGED)
        return np.asarray(bgra, np.float32)[..., [2, 1, 0, 3]] / 255
