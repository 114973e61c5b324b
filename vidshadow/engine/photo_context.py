"""Merges a photo's contexts from two working sizes."""

import cv2
import numpy as np

from vidshadow.engine.state import OBJECT_CHANNEL


def merge_contexts(fine: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """Return the mean of two (1, C, rows, columns) contexts at the size of `fine`, or `coarse` where it has an object.

    The finer one finds small shadows. The coarser one is nearer the training size, and recognizes objects better.
    """
    coarse = np.array([[cv2.resize(plane, fine.shape[:1:-1], interpolation=cv2.INTER_CUBIC) for plane in coarse[0]]])
    is_object = cv2.dilate((0.5 * coarse[0, OBJECT_CHANNEL] + 1).clip(0, 1), np.ones((3, 3)))
    return coarse + 0.5 * (1 - is_object) * (fine - coarse)
