"""The test image on which GPU code must agree with the CPU's before its first use."""

import cv2
import numpy as np

RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.02, 2e-3


def create_test_image(height: int, width: int) -> np.ndarray:
    """Return (3, height, width) float32 RGB in 0..1: textured ground with a diagonal shadow."""
    texture = cv2.GaussianBlur(np.random.default_rng(0).normal(1, 0.15, (height, width)), (0, 0), 1)
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    matte = (8 - 40 * np.abs(y - 0.2 - 0.6 * x + 0.08 * np.sin(14 * x))).clip(0, 1)
    color, depth = np.array([[0.68, 0.62, 0.55], [0.55, 0.52, 0.45]])[..., None, None]
    return (color * texture * (1 - matte * depth)).astype(np.float32)


def is_within_tolerance(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether the mean absolute error is small enough to be FP16 rounding. False if `actual` has a NaN."""
    return bool(np.abs(actual - expected).mean() <= RELATIVE_TOLERANCE * np.abs(expected).mean() + ABSOLUTE_TOLERANCE)
