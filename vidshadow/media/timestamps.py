"""Timestamp arithmetic: discontinuities in the input, and the frame grid of the output."""

from fractions import Fraction
from typing import Any, Literal, NamedTuple

import av

MAX_GAP_SECONDS = 10
"""FFmpeg's threshold: a longer gap in a transport stream is a discontinuity."""

TimingMode = Literal["variable", "grid", "constant", "consecutive"]


def to_fraction(ratio: Any) -> Fraction:
    """Convert an `AVRational`, which `Fraction` accepts although the type stubs do not say so."""
    return Fraction(ratio)


def seconds_to_fraction(seconds: float) -> Fraction:
    """Return the simplest fraction near `seconds`, so that 0.1 equals the timestamp 1/10."""
    return Fraction(seconds).limit_denominator(10**6)


class DiscontinuityCorrector:
    """Makes the timestamps of a broadcast stream continuous. All streams share each segment's offset, to keep sync."""

    def __init__(self) -> None:
        self._segment_offsets = [Fraction(0)]
        self._segment_indices: dict[int, int] = {}
        self._previous_times: dict[int, Fraction] = {}
        self._end_time = Fraction(0)

    def correct_packet(self, packet: av.Packet) -> None:
        if packet.dts is None or packet.stream is None:
            return
        stream_index, time_base = packet.stream.index, to_fraction(packet.time_base)
        time, last_segment_index = packet.dts * time_base, len(self._segment_offsets) - 1
        segment_index = self._segment_indices.get(stream_index, last_segment_index)
        # Subtitle and data streams are sparse, so a gap in them is not a discontinuity.
        if packet.stream.type in ("video", "audio"):
            if not -0.1 < time - self._previous_times.get(stream_index, time) < MAX_GAP_SECONDS:
                if segment_index == last_segment_index:
                    self._segment_offsets.append(self._end_time - time)
                segment_index += 1
            self._segment_indices[stream_index], self._previous_times[stream_index] = segment_index, time
        offset = round(self._segment_offsets[segment_index] / time_base)
        packet.dts += offset
        if packet.pts is not None:
            packet.pts += offset
            self._end_time = max(self._end_time, (packet.pts + (packet.duration or 1)) * time_base)


class FrameSlot(NamedTuple):
    pts: int
    duration: int
    is_repeat: bool
    """Whether the slot shows the previous frame again."""


class FrameScheduler:
    """Maps frame times to strictly increasing encoder timestamps, in units of `time_base`.

    Modes: "variable" keeps every time. "grid" rounds to whole frame intervals, and drops a frame only when it would be
    more than an interval late. "constant" also fills gaps with repeats. "consecutive" numbers the frames from 0.
    `starts_at_zero` is for containers that cannot delay a stream.
    """

    def __init__(self, time_base: Fraction, mode: TimingMode, *, starts_at_zero: bool = False) -> None:
        self._time_base, self._mode, self._starts_at_zero = time_base, mode, starts_at_zero
        self._previous_pts: int | None = None
        self._end_pts = 0
        self.phase = Fraction(0)
        """Seconds between the first frame and the grid. The caller adds them to the encoded packets."""
        self.repeated_count = self.dropped_count = 0
        self.max_error = Fraction(0)
        """The largest change to the time of a frame, in seconds."""

    @property
    def end_time(self) -> Fraction:
        return self._end_pts * self._time_base + self.phase

    def schedule_frame(self, timestamp: Fraction, duration: Fraction) -> list[FrameSlot]:
        """Return the slots to encode for the next frame: any repeats and then its own, or none if it is dropped."""
        time_base, previous_pts = self._time_base, self._previous_pts
        if previous_pts is None and self._starts_at_zero:
            previous_pts = -1
        elif previous_pts is None:
            self.phase = timestamp - (0 if self._mode == "consecutive" else round(timestamp / time_base) * time_base)
        exact_pts = (timestamp - self.phase) / time_base
        pts = round(exact_pts)
        if previous_pts is not None and (pts <= previous_pts or self._mode == "consecutive"):
            pts = previous_pts + 1
            if self._mode in ("grid", "constant") and pts - exact_pts > 1.25:
                self.dropped_count += 1
                return []
        self.max_error = max(self.max_error, abs(pts - exact_pts) * time_base)
        self._previous_pts, self._end_pts = pts, pts + max(round(duration / time_base), 1)
        if self._mode != "constant":
            return [FrameSlot(pts, self._end_pts - pts, False)]
        return [*self._repeat_frames(pts if previous_pts is None else previous_pts + 1, pts), FrameSlot(pts, 1, False)]

    def schedule_end(self) -> list[FrameSlot]:
        """Return the repeats that give the last frame its duration."""
        if self._mode != "constant" or self._previous_pts is None:
            return []
        return self._repeat_frames(self._previous_pts + 1, self._end_pts)

    def _repeat_frames(self, first_pts: int, end_pts: int) -> list[FrameSlot]:
        self.repeated_count += end_pts - first_pts
        return [FrameSlot(pts, 1, True) for pts in range(first_pts, end_pts)]
