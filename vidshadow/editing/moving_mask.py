"""A mask that is a video or a numbered sequence, matched to the input by time."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np

from vidshadow.config import TimeRange
from vidshadow.editing.clip import TIME_TOLERANCE_SECONDS, Clip, ClipFrame, FrameCursor
from vidshadow.editing.still_mask import MAX_LABEL_VALUE, MaskEncoding, create_empty_mask_error
from vidshadow.errors import VidshadowError
from vidshadow.media.frames import Frame

TOLERANCE_FRAMES = 0.25
"""How much later than an input frame its mask frame may start: containers round timestamps, and cameras jitter."""

MAX_SKIP_SECONDS = 5
"""The largest jump forward that is decoded through; a larger one seeks."""


class MovingMask:
    """The mask's first frame lines up with the input's. `fps` times a sequence until `align_to_input` is called."""

    def __init__(self, path: Path, fps: float) -> None:
        self._clip = Clip(path, fps)
        self._encoding = self._detect_encoding()
        self._time_offset, self._input_frame_rate = self._clip.start_time, fps
        self._cursor: FrameCursor | None = None
        self._decoded: tuple[ClipFrame, np.ndarray] | None = None

    def align_to_input(self, input_clip: Clip, time_range: TimeRange) -> None:
        """Adopt the input's frame rate and start time; raise `VidshadowError` if the mask ends within `time_range`."""
        self.close()
        self._clip = Clip(self._clip.path, input_clip.frame_rate)
        self._time_offset = self._clip.start_time - input_clip.start_time
        self._input_frame_rate = input_clip.frame_rate
        stop = time_range.start + (time_range.duration or math.inf)
        self._check_length(input_clip.read_frame(stop - 2 * TIME_TOLERANCE_SECONDS).time)

    def get_coverage(self, time: float) -> np.ndarray:
        """Return the upright (H, W) uint8 coverage at the input's `time`; the same array for the same mask frame."""
        tolerance = TOLERANCE_FRAMES / max(self._input_frame_rate, self._clip.frame_rate)
        mask_time = max(time + self._time_offset + tolerance, self._clip.start_time)
        if self._cursor is None or not self._cursor.can_continue_to(mask_time, MAX_SKIP_SECONDS):
            self.close()
            self._check_length(time)
            self._cursor = self._clip.seek_cursor(mask_time)
        frame = self._cursor.read_frame(mask_time)
        if self._cursor.next_frame is None:
            self._check_length(time)
        if self._decoded is None or self._decoded[0] is not frame:
            self._decoded = frame, self._encoding.decode_coverage(_convert_to_rgba(frame))
        return self._decoded[1]

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor = None

    def _check_length(self, time: float) -> None:
        end_time = self._clip.end_time - self._time_offset
        if time + TIME_TOLERANCE_SECONDS >= end_time:
            raise VidshadowError(
                f"the mask {self._clip.path} is too short: it ends at {end_time:.2f} s,"
                f" and the input has a frame at {time:.2f} s"
            )

    def _detect_encoding(self) -> MaskEncoding:
        """Choose one encoding for all frames, so that an empty or fading frame is not stretched to full coverage."""
        strongest = MaskEncoding(uses_alpha=False, peak=0, is_binary=True)
        with closing(self._clip.open_cursor()) as cursor:
            for frame in cursor.iter_until(math.inf):
                encoding = MaskEncoding.from_rgba(_convert_to_rgba(frame))
                if encoding.peak > MAX_LABEL_VALUE:
                    return MaskEncoding(True, 255, False) if encoding.uses_alpha else encoding
                strongest = max(strongest, encoding, key=lambda candidate: candidate.peak)
        if not strongest.peak:
            raise create_empty_mask_error(self._clip.path)
        return strongest


def _convert_to_rgba(frame: ClipFrame) -> np.ndarray:
    assert isinstance(frame, Frame), "a photo is read as a still mask"
    return frame.to_rgb_array(order="rgba")
