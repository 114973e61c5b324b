"""Runs the context encoder on some patches of an image, and reuses the earlier results of the others."""

import cv2
import numpy as np

from vidshadow.backends.sessions import GraphFunction
from vidshadow.models.grid import FEATURE_CHANNELS, KEY_VALUE_SHAPE, PATCH_SIZE

CHANGE_THRESHOLD = 0.07
"""A patch is encoded again if the largest channel difference, averaged over one of its quadrants, exceeds this."""

MAX_PATCH_AGE_SECONDS = 4.0
"""The threshold falls to 0 at this age, since a patch's features also depend on the rest of the image."""


class IncrementalEncoder:
    """Holds each patch's features, and the keys and values by which the other patches attend to it."""

    def __init__(self, graph: GraphFunction, size: tuple[int, int]) -> None:
        """`size` is the images' (height, width)."""
        rows, columns = (side // PATCH_SIZE for side in size)
        layer_count, channel_count = KEY_VALUE_SHAPE
        self._graph = graph
        self._features = np.zeros((1, rows, columns, FEATURE_CHANNELS), np.float32)
        self._key_values = np.zeros((layer_count, rows * columns, channel_count), np.float32)

    def encode_patches(self, image: np.ndarray, patch_mask: np.ndarray | None = None) -> np.ndarray:
        """Return the features of the (1, 3, H, W) `image`, new where the (rows, columns) `patch_mask` is set.

        The default is every patch. The result is valid until the next call.
        """
        patch_mask = np.ones(self._features.shape[1:3], bool) if patch_mask is None else patch_mask
        if (indices := np.flatnonzero(patch_mask)).size:
            features, key_values = self._graph(image, indices, self._key_values.compress(~patch_mask.ravel(), axis=1))
            self._features[0, patch_mask], self._key_values[:, indices] = features[0], key_values
        return self._features


class PatchTracker:
    """Records what each patch showed when it was last encoded. Images are (1, 3, H / 2, W / 2)."""

    def __init__(self, image: np.ndarray, time: float) -> None:
        self._reference = image[0].copy()
        self._times = np.full([2 * side // PATCH_SIZE for side in image.shape[2:]], time)

    def find_changed_patches(self, image: np.ndarray, time: float) -> np.ndarray:
        rows, columns = self._times.shape
        difference = np.abs(image[0] - self._reference).max(0)
        quadrants = cv2.resize(difference, (2 * columns, 2 * rows), interpolation=cv2.INTER_AREA)
        threshold = CHANGE_THRESHOLD * (1 - (time - self._times) / MAX_PATCH_AGE_SECONDS)
        return quadrants.reshape(rows, 2, columns, 2).max((1, 3)) > threshold

    def record_patches(self, image: np.ndarray, time: float, patch_mask: np.ndarray) -> None:
        self._times[patch_mask] = time
        np.copyto(self._reference, image[0], where=patch_mask.repeat(PATCH_SIZE // 2, 0).repeat(PATCH_SIZE // 2, 1))
