"""Random access to the frames of a video file, a numbered sequence or a photo."""

import hashlib
import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from vidshadow.config import TimeRange
from vidshadow.errors import VidshadowError
from vidshadow.image import PlanarImage
from vidshadow.media.frames import Frame
from vidshadow.media.images import StillImage, is_still_image, read_image
from vidshadow.media.reader import open_video_reader, seek_frames
from vidshadow.media.sequence import ImageSequence, is_sequence

TIME_TOLERANCE_SECONDS = 0.001
"""Matroska rounds timestamps to milliseconds."""

FINGERPRINT_BYTES = 1 << 20


@dataclass(frozen=True)
class PhotoFrame:
    """A photo with the part of `Frame`'s interface that estimating and previewing use."""

    photo: StillImage
    time: float = 0
    duration: float = 0

    def make_writable_planar(self) -> tuple[Self, PlanarImage]:
        return self, self.photo.image

    def copy(self) -> Self:
        return type(self)(self.photo.copy())

    def to_rgb_array(self, max_side: int | None = None) -> np.ndarray:
        return self.photo.to_rgb_array(max_side)


type ClipFrame = Frame | PhotoFrame


class FrameCursor:
    """Reads frames in order, with one frame of look-ahead."""

    def __init__(self, frames: Generator[ClipFrame]) -> None:
        self._frames = frames
        self.frame: ClipFrame | None = None
        """The last frame that was yielded."""
        self.next_frame = next(frames, None)

    def has_reached(self, time: float) -> bool:
        """Return whether `frame` is the last one that starts at or before `time`."""
        is_next_later = self.next_frame is None or self.next_frame.time > time + TIME_TOLERANCE_SECONDS
        return is_next_later and (self.frame is not None or self.next_frame is None)

    @property
    def next_time(self) -> float:
        return self.next_frame.time if self.next_frame else math.inf

    def can_continue_to(self, time: float, max_seconds: float) -> bool:
        """Return whether reading on reaches the frame shown at `time`, within `max_seconds` of video."""
        frame = self.frame or self.next_frame
        is_ahead = frame is not None and -TIME_TOLERANCE_SECONDS <= time - frame.time <= max_seconds
        return is_ahead or (frame is not None and frame.time < time and self.has_reached(time))

    def iter_until(self, time: float) -> Iterator[ClipFrame]:
        """Yield the frames up to and including the one shown at `time`."""
        while self.next_frame is not None and not self.has_reached(time):
            frame = self.frame = self.next_frame
            self.next_frame = next(self._frames, None)
            yield frame

    def read_frame(self, time: float) -> ClipFrame:
        """Skip to the frame shown at `time`, and return it."""
        deque(self.iter_until(time), maxlen=0)
        assert self.frame is not None, "a reader without frames raises when it is opened"
        return self.frame

    def close(self) -> None:
        self._frames.close()


def is_seekable_input(path: Path) -> bool:
    return path.is_file() or is_sequence(path)


class Clip:
    """The first video track of `path`. `fps` times a numbered sequence. Times are seconds from the start."""

    def __init__(self, path: Path, fps: float = 25) -> None:
        if not is_seekable_input(path):
            raise VidshadowError(f"cannot read {path}: {'not a regular file' if path.exists() else 'no such file'}")
        self.path, self._fps = path, fps
        self._photo = read_image(path) if path.is_file() and is_still_image(path) else None
        self.frame_rate, self.start_time = fps, 0.0
        self._file_duration: float | None = 0
        if self._photo is None:
            with open_video_reader(path, fps=fps, video_only=True) as reader:
                track = reader.tracks[0]
                self.frame_rate, self.start_time = float(track.frame_rate), track.first_frame.time
                self._file_duration = reader.file_duration

    @property
    def is_photo(self) -> bool:
        return self._photo is not None

    @cached_property
    def end_time(self) -> float:
        """The end of the last frame, which is decoded: a header's duration includes audio, and can be wrong."""
        frame = self.read_frame(math.inf)
        return frame.time + float(frame.duration)

    def open_cursor(self, start: float = 0, preroll_seconds: float = 0) -> FrameCursor:
        """Read every frame from `preroll_seconds` before `start`, as an excerpt does."""
        return FrameCursor(self._iter_frames(start, preroll_seconds))

    def seek_cursor(self, time: float) -> FrameCursor:
        """Read from the keyframe before `time`, which is fastest, but omits some frames before `time`."""
        if self._photo is not None:
            return self.open_cursor()
        start = min(time, self._file_duration - 1) if self._file_duration else 0
        while start > 0:
            try:
                return FrameCursor(seek_frames(self.path, start, fps=self._fps))
            except VidshadowError:  # A truncated file ends before its header says.
                start = start // 2
        return self.open_cursor()

    def read_frame(self, time: float) -> ClipFrame:
        """Return the frame shown at `time`, or the last one."""
        with closing(self.seek_cursor(time)) as cursor:
            return cursor.read_frame(time)

    def compute_fingerprint(self) -> str:
        """Hash the size and both ends of the file; for a sequence, of its end frames, with its length and rate."""
        digest, paths = hashlib.sha256(), [self.path]
        if is_sequence(self.path):
            frame_paths = ImageSequence(self.path).list_paths()
            digest.update(f"{len(frame_paths)} {self._fps:.3f}".encode())
            paths = [frame_paths[0], frame_paths[-1]]
        for path in paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                digest.update(str(size).encode() + file.read(FINGERPRINT_BYTES))
                file.seek(max(size - FINGERPRINT_BYTES, 0))
                digest.update(file.read())
        return digest.hexdigest()[:32]

    def _iter_frames(self, start: float, preroll_seconds: float) -> Generator[ClipFrame]:
        if self._photo is not None:
            yield PhotoFrame(self._photo)
            return
        time_range = TimeRange(max(start, 0))
        with open_video_reader(
            self.path, time_range, fps=self._fps, preroll_seconds=preroll_seconds, video_only=True
        ) as reader:
            yield from reader.iter_frames()
