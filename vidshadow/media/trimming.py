"""Cuts frames and packets to a time range, keeping whatever is displayed at its start."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import av
from av.stream import Stream

from vidshadow.media.frames import Frame, StreamPacket

PCM_PATTERN = re.compile(r"pcm_[suf](\d+)(le|be)?")


def get_pcm_sample_size(stream: Stream) -> int:
    """Return the bytes per sample of all channels of interleaved PCM audio, or 0 for any other stream."""
    if isinstance(stream, av.AudioStream) and (match := PCM_PATTERN.fullmatch(stream.name or "")):
        return int(match[1]) // 8 * stream.cctx.layout.nb_channels
    return 0


class FrameTrimmer:
    """Flags the frames from `preroll_start` to `start` as pre-roll, and drops earlier ones."""

    def __init__(self, start: Fraction, preroll_start: Fraction, max_leading_gap: Fraction) -> None:
        self._start, self._preroll_start, self._max_leading_gap = start, preroll_start, max_leading_gap
        self._pending: Frame | None = None
        """The latest frame before `start`. The next frame's time decides whether it is part of the range."""

    def trim_frame(self, frame: Frame) -> Iterator[Frame]:
        pending, self._pending = self._pending, None
        if pending and frame.timestamp - self._start >= self._max_leading_gap:
            yield replace(pending, duration=frame.timestamp - pending.timestamp)
        elif pending and pending.timestamp >= self._preroll_start:
            yield replace(pending, is_preroll=True)
        if self._start and frame.timestamp < self._start:
            self._pending = frame
        else:
            yield frame

    def flush(self, end: Fraction) -> Iterator[Frame]:
        """Yield the frame that is displayed from `start` to `end`, if no frame began in between."""
        pending, self._pending = self._pending, None
        if pending and (end := max(end, pending.timestamp + pending.duration)) > self._start:
            yield replace(pending, duration=end - pending.timestamp)


class PacketTrimmer:
    """Drops packets before `start`. Subtitles and PCM audio that overlap `start` or `end` are shortened."""

    def __init__(self, stream: Stream, start: Fraction, end: Fraction | None) -> None:
        self._start, self._end, self._is_subtitle = start, end, stream.type == "subtitle"
        self._sample_size = get_pcm_sample_size(stream)
        self._sample_rate = stream.cctx.sample_rate if isinstance(stream, av.AudioStream) and stream.cctx else 0
        self._displayed: list[StreamPacket] = []
        """The latest packets before `start` of a subtitle format without durations, such as PGS."""

    def trim_packet(self, packet: StreamPacket) -> Iterator[StreamPacket]:
        timestamp = packet.timestamp
        if timestamp is None:
            yield packet
        elif self._sample_size:
            yield from self._trim_samples(packet, timestamp)
        elif not self._is_subtitle:
            if not self._start or timestamp >= self._start:
                yield packet
        elif timestamp < self._start and not packet.duration:
            self._displayed = [*(other for other in self._displayed if other.timestamp == timestamp), packet]
        else:
            yield from self.flush()
            start, end = max(timestamp, self._start) if self._start else timestamp, timestamp + packet.duration
            if end > start or not packet.duration:
                yield replace(packet, timestamp=start, duration=min(end, self._end or end) - start)

    def flush(self) -> Iterator[StreamPacket]:
        displayed, self._displayed = self._displayed, []
        return (replace(packet, timestamp=self._start) for packet in displayed)

    def _trim_samples(self, packet: StreamPacket, timestamp: Fraction) -> Iterator[StreamPacket]:
        rate, size = self._sample_rate, self._sample_size
        sample_count = len(packet.data) // size
        first = max(math.ceil((self._start - timestamp) * rate), 0) if self._start else 0
        last = min(math.ceil((self._end - timestamp) * rate), sample_count) if self._end else sample_count
        if (first, last) == (0, sample_count):
            yield packet
        elif first < last:
            timestamp, duration = timestamp + Fraction(first, rate), Fraction(last - first, rate)
            yield replace(packet, timestamp=timestamp, duration=duration, data=packet.data[first * size : last * size])
