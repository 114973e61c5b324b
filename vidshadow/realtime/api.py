"""The Python API for live frames."""

import os
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from vidshadow.config import ChannelOrder, Settings, validate_choice
from vidshadow.media.capture import Capture
from vidshadow.realtime.session import LiveSession


class LiveFrame(NamedTuple):
    image: np.ndarray
    """(H, W, 3) uint8, in display orientation."""
    time: float
    """Seconds since the first frame, by the source's clock."""


def live(
    source: str | int | os.PathLike[str] | None = None,
    *,
    order: ChannelOrder = "bgr",
    size: str | None = None,
    fps: float | None = None,
    duration: float | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    tls_hostname: str | None = None,
    **settings: Any,
) -> Generator[LiveFrame]:
    """Yield the newest frame of a camera, stream or file, with its shadows removed. A slow consumer skips frames.

    The keywords are the options of `vidshadow live`; `settings` are the fields of `Settings`.
    """
    validate_choice("order", order, ChannelOrder)
    capture = Capture(None if source is None else str(source), size, fps, ca_file, tls_hostname)
    with LiveSession(capture, Settings(**settings), duration) as session:
        for result in session:
            yield LiveFrame(result.frame.to_rgb_array(order=order), result.time)
