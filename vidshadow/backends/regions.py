"""Runs a stage on a rectangle of patches, instead of on the whole frame."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from vidshadow.models.grid import PATCH_SIZE

type Stage = Callable[..., Sequence[np.ndarray]]

FULL_FRAME_INTERVAL_SECONDS = 0.25
PREDICTION_MARGIN_PATCHES = 2
"""Covers the largest motion that the flow follows in one frame, and the lit ground that gives a shadow its color."""

CHANGE_STRIDE = 4
CHANGE_THRESHOLD = 0.025
"""Where no block mean of green differs by this much from when it was last predicted, the prediction is kept."""


class Region(NamedTuple):
    """The bounds are in patches. `right` and `bottom` are exclusive, and may exceed the frame."""

    left: int
    top: int
    right: int
    bottom: int
    frame_rows: int

    @classmethod
    def from_patches(cls, patch_mask: np.ndarray, margin: int) -> Self | None:
        """Return the region around the nonzero elements of the uint8 `patch_mask`, or None if it has none."""
        x, y, width, height = cv2.boundingRect(patch_mask)
        right, bottom = x + width + margin, y + height + margin
        return cls(max(x - margin, 0), max(y - margin, 0), right, bottom, len(patch_mask)) if width else None

    def crop_map(self, array: np.ndarray) -> np.ndarray:
        """Return a view of a map at any stride. An array that is no map is returned whole."""
        if array.ndim < 4 or array.shape[2] == 1:
            return array
        scale = array.shape[2] // self.frame_rows
        return array[..., self.top * scale : self.bottom * scale, self.left * scale : self.right * scale]


def find_nonzero_patches(plane: np.ndarray, stride: int = 1) -> np.ndarray:
    """Return a uint8 mask of the patches in which the 2-D `plane`, a map at `stride`, is positive anywhere."""
    size = PATCH_SIZE // stride
    rows = (plane > 0).reshape(-1, size, plane.shape[1]).any(1)
    return rows.reshape(len(rows), -1, size).any(2).view(np.uint8)


def run_on_region(
    stage: Stage,
    region: Region | None,
    inputs: Sequence[np.ndarray],
    defaults: Sequence[np.ndarray],
    patch_weights: np.ndarray | None = None,
) -> Sequence[np.ndarray]:
    """Return the outputs of `stage` inside `region`, and `defaults` outside it.

    `patch_weights`, which is (rows, columns) float32, blends from `defaults` at 0 to the outputs at 1.
    """
    if region is None:
        return defaults
    outputs = [default.copy() for default in defaults]
    for output, cropped in zip(outputs, stage(*map(region.crop_map, inputs)), strict=True):
        target = region.crop_map(output)
        if patch_weights is None:
            target[:] = cropped
        else:
            weights = region.crop_map(patch_weights[None, None])[0, 0]
            target += cv2.resize(weights, target.shape[:1:-1]) * (cropped - target)
    return outputs


class RegionPredictor:
    """Runs the generator where the image has changed near its previous matte, and now and then on the whole frame."""

    def __init__(self, predict_residual: Stage) -> None:
        self._predict_residual = predict_residual
        self._prediction: Sequence[np.ndarray] = ()
        self._reference = np.zeros(0, np.float32)
        self._full_frame_age = 0.0

    def advance_time(self, elapsed: float, *, is_keyframe: bool) -> None:
        self._full_frame_age += elapsed
        if is_keyframe or self._full_frame_age >= FULL_FRAME_INTERVAL_SECONDS:
            self._prediction, self._full_frame_age = (), 0

    def __call__(self, image: np.ndarray, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        green = cv2.resize(image[0, 1], None, fx=1 / CHANGE_STRIDE, fy=1 / CHANGE_STRIDE, interpolation=cv2.INTER_AREA)
        if not self._prediction:
            self._prediction, self._reference = self._predict_residual(image, *inputs), green
            return self._prediction
        changed = find_nonzero_patches(np.abs(green - self._reference) - CHANGE_THRESHOLD, CHANGE_STRIDE)
        near_changed = cv2.dilate(changed, np.ones((3, 3)))
        outdated = near_changed & find_nonzero_patches(self._prediction[0][0, 0])
        region = Region.from_patches(outdated, PREDICTION_MARGIN_PATCHES)
        weights = near_changed.astype(np.float32)
        self._prediction = run_on_region(self._predict_residual, region, (image, *inputs), self._prediction, weights)
        if region:
            reference, green = (region.crop_map(plane[None, None]) for plane in (self._reference, green))
            is_updated = (
                region.crop_map(changed[None, None])
                .repeat(PATCH_SIZE // CHANGE_STRIDE, 2)
                .repeat(PATCH_SIZE // CHANGE_STRIDE, 3)
            )
            np.copyto(reference, green, where=is_updated > 0)
        return self._prediction
