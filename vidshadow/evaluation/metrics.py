"""Operations that the image and video metrics share. Images are (H, W, 3) uint8 RGB; masks are (H, W) bool."""

from collections import Counter

import cv2
import numpy as np

Scores = dict[str, float]


class PixelMeans:
    """Running means by name, in which every added pixel has the same weight. A mean of no pixels is 0."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._pixel_counts = Counter[str]()

    def add_pixels(self, name: str, values: np.ndarray) -> float:
        """Add `values` to the mean `name`, and return their own mean."""
        total = float(values.sum(dtype=np.float64))
        self._sums[name] = self._sums.get(name, 0) + total
        self._pixel_counts[name] += values.size
        return total / max(values.size, 1)

    def get_scores(self) -> Scores:
        return {name: total / max(self._pixel_counts[name], 1) for name, total in self._sums.items()}


def convert_to_lab(rgb: np.ndarray) -> np.ndarray:
    """Return float32 CIE Lab, with L in 0..100."""
    return cv2.cvtColor(rgb / np.float32(255), cv2.COLOR_RGB2Lab)


def grow_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate `mask` with a square of side 2 * `radius` + 1."""
    kernel = cv2.getStructuringElement(cv2.MORPH_RECT, (2 * radius + 1, 2 * radius + 1))
    return cv2.dilate(mask.view(np.uint8), kernel).view(bool)
