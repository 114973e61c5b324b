"""Captures FFmpeg's log, which holds the causes and device listings that its error codes lack."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import av

# The log level is process-wide. Without a handler, other threads' messages, URLs included, would go to stderr.
logging.getLogger("libav").addHandler(logging.NullHandler())


@contextmanager
def capture_ffmpeg_log(level: int = av.logging.ERROR) -> Iterator[list[tuple[int, str, str]]]:
    """Yield a list that receives the calling thread's (level, component, message) entries at `level` or above."""
    previous_level = av.logging.get_level()
    av.logging.set_level(level)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as entries:
            yield entries
    finally:
        av.logging.set_level(previous_level)
