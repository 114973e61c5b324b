"""Shadow removal for a caller's own frame loop: NumPy arrays in, NumPy arrays out."""

from typing import Any, SupportsFloat

import cv2
import numpy as np

from vidshadow.config import MAX_SECONDS, ChannelOrder, Settings, validate_choice, validate_frame_rate, validate_number
from vidshadow.editing.masks import EditableMask
from vidshadow.engine.estimator import Estimator
from vidshadow.engine.renderer import render_estimate
from vidshadow.errors import VidshadowError
from vidshadow.image import ColorSpec, PlanarImage


class Deshadower:
    """Removes the shadows from the frames of one video, passed in order.

    Frames are uint8 or uint16: (H, W, 3), (H, W, 4) with alpha last, or (H, W) grayscale. `order` is the channel
    order, by default OpenCV's. `fps` sets the interval of frames that have no time. Other keywords are the fields of
    `Settings`.
    """

    def __init__(self, *, order: ChannelOrder = "bgr", fps: float = 30, **settings: Any) -> None:
        validate_choice("order", order, ChannelOrder)
        self._channel_step = -1 if order == "bgr" else 1
        self._frame_interval = 1 / validate_frame_rate(fps)
        self._settings = Settings(**settings)
        self._mask = EditableMask(self._settings, fps=fps)
        self._estimator = Estimator(self._settings)
        self._next_time = 0.0
        self.matte: np.ndarray | None = None
        """The last frame's matte: (H, W) uint8, 0 where nothing changed and 255 in full shadow."""

    def __call__(self, frame: np.ndarray, time: SupportsFloat | None = None) -> np.ndarray:
        """Return a relit copy of `frame`. `time` is in seconds; None or NaN is one interval after the last frame."""
        _validate_frame(frame)
        is_missing = time is None or time != time
        seconds = self._next_time if is_missing else validate_number("time", time, -MAX_SECONDS, MAX_SECONDS)
        self._next_time = seconds + self._frame_interval
        channels = tuple(cv2.split(frame))
        image = PlanarImage(channels[:3][:: self._channel_step], ColorSpec(8 * frame.itemsize))
        estimate = self._estimator.estimate_frame(image, seconds)
        self.matte = np.zeros(frame.shape[:2], np.uint8)
        editable_mask = self._mask.get_mask(image, seconds, estimate)
        render_estimate(image, estimate, self._settings.strength, editable_mask, self.matte)
        return cv2.merge(channels).reshape(frame.shape)

    def reset(self) -> None:
        """Discard the temporal state and restart the time at 0. Call it before an unrelated image or video."""
        self._estimator.reset()
        self._next_time = 0.0


def _validate_frame(frame: object) -> None:
    if not isinstance(frame, np.ndarray):
        description = type(frame).__name__
    elif frame.dtype not in (np.uint8, np.uint16) or frame.shape[2:] not in ((), (1,), (3,), (4,)):
        description = f"{frame.dtype} {frame.shape}"
    elif frame.ndim < 2 or not frame.size:
        description = f"shape {frame.shape}"
    else:
        return
    raise VidshadowError(f"a frame is a uint8 or uint16 array of (H, W), (H, W, 3) or (H, W, 4), not {description}")
