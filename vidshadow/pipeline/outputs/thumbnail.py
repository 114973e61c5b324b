"""Small before/after images of a few frames, for reports."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vidshadow.pipeline.outputs.base import FrameResult, Output

ThumbnailCallback = Callable[[np.ndarray, float], None]
"""Receives an (H, 2 W, 3) uint8 RGB image of a frame before and after, and the frame's shadow fraction."""

MAX_SIDE = 240
FRAME_INDICES = {0, *(30 * 2**exponent for exponent in range(20))}


class ThumbnailOutput(Output):
    def __init__(self, callback: ThumbnailCallback) -> None:
        self._callback = callback

    def needs_original_at(self, index: int) -> bool:
        return index in FRAME_INDICES

    def write(self, result: FrameResult[Any]) -> None:
        if result.index in FRAME_INDICES and result.original is not None:
            thumbnail = np.hstack([frame.to_rgb_array(MAX_SIDE) for frame in (result.original, result.frame)])
            self._callback(thumbnail, float(result.estimate.shadow_fraction))
