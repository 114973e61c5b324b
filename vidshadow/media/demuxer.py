"""Reads a container's packets, skips to a start time, and detects corruption."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from vidshadow.media.frames import StreamPacket
from vidshadow.media.headers import ANIMATION_DEMUXERS, is_truncated
from vidshadow.media.timestamps import DiscontinuityCorrector, to_fraction

MAX_PREFETCH_BYTES = 64 << 20
PACKET_OVERHEAD_BYTES = 500


class Demuxer:
    """`path` is the regular file that `container` reads, if there is one. `packets` replaces `container.demux()`."""

    def __init__(
        self, container: InputContainer, name: str, path: Path | None, packets: Iterable[av.Packet] | None
    ) -> None:
        self._container, self._name, self._path, self._packets = container, name, path, packets
        flags = av.format.Flags(container.format.flags)
        self.has_discontinuities = av.format.Flags.ts_discont in flags
        self.has_timestamps = av.format.Flags.no_timestamps not in flags
        self.can_skip = self.has_timestamps and container.format.name not in ANIMATION_DEMUXERS
        """Whether decoding can begin at any keyframe."""
        self.is_seekable = (container.size or 0) > 0 or container.format.name == "image2"
        self.start_time = _get_start_time(container)
        self.corruption_message: str | None = None
        self.first_packets: dict[int, StreamPacket] = {}
        """The first packet of each stream, or for video the first keyframe, by stream index."""
        self._end_time = self._last_interval = 0.0
        self._prefetched: deque[av.Packet] = deque()
        self._remaining = self._read_packets()

    def seek_to(self, time: Fraction, *, video_only: bool) -> None:
        """Seek to a keyframe before `time`, unless that could lose packets that are needed at `time`."""
        container = self._container
        covers = [stream for stream in container.streams.video if is_cover_art(stream)]
        # A seek aligns to one stream. It would miss another track's keyframe, or a subtitle that is still displayed.
        is_aligned = len(container.streams.video) - len(covers) == 1 and (video_only or not container.streams.subtitles)
        # A broadcast stream has no index, and its clock may restart.
        if time <= 0 or self.has_discontinuities or not (is_aligned and self.can_skip and self.is_seekable):
            return
        for stream in covers:
            self.first_packets[stream.index] = self.convert_packet(next(container.demux(stream)))
        with suppress(av.FFmpegError):  # Reading from the beginning gives the same packets.
            container.seek(int((self.start_time + time) * av.time_base))

    def prefetch_streams(self, stream_indices: set[int]) -> None:
        """Buffer packets until `first_packets` has each of `stream_indices`, or the buffer is full."""
        size = 0
        while size < MAX_PREFETCH_BYTES and not stream_indices <= self.first_packets.keys():
            if (packet := next(self._remaining, None)) is None:
                return
            self._prefetched.append(packet)
            size += packet.size + PACKET_OVERHEAD_BYTES

    def __iter__(self) -> Iterator[av.Packet]:
        while (packet := self._prefetched.popleft() if self._prefetched else next(self._remaining, None)) is not None:
            yield packet
        self._check_length()

    def _read_packets(self) -> Iterator[av.Packet]:
        corrector = DiscontinuityCorrector() if self.has_discontinuities else None
        is_quicktime = self._container.format.name.startswith("mov")
        try:
            for packet in self._container.demux() if self._packets is None else self._packets:
                if not packet.size or packet.stream is None:
                    continue
                if corrector:
                    corrector.correct_packet(packet)
                elif packet.is_corrupt:
                    self.record_corruption("is truncated or corrupt")
                    if is_quicktime:
                        continue  # The decoder would fail, and discard the valid frames that it has buffered.
                if packet.pts is not None:
                    end_time = float((packet.pts + (packet.duration or 0)) * to_fraction(packet.time_base))
                    if end_time > self._end_time:
                        self._last_interval = end_time - self._end_time if self._end_time else 0
                        self._end_time = end_time
                is_decodable = packet.is_keyframe or packet.stream.type != "video"
                if is_decodable and packet.stream.index not in self.first_packets:
                    self.first_packets[packet.stream.index] = self.convert_packet(packet)
                yield packet
        except av.FFmpegError as error:
            self.record_corruption(f"cannot be read further ({error.strerror})")

    def convert_packet(self, packet: av.Packet) -> StreamPacket:
        time_base = to_fraction(packet.time_base)
        return StreamPacket(
            packet.stream_index,
            None if packet.pts is None else packet.pts * time_base - self.start_time,
            (packet.duration or 0) * time_base,
            bytes(packet),
            packet.is_keyframe,
            tuple(packet.iter_sidedata()),
        )

    def record_corruption(self, description: str, time: float | None = None) -> None:
        """Set `corruption_message` if it is unset. `time` defaults to the end of the packets read so far."""
        seconds = self._end_time - self.start_time if time is None else time
        self.corruption_message = self.corruption_message or f"{self._name} {description} at {max(seconds, 0):.2f} s"

    def _check_length(self) -> None:
        """Detect a file that was truncated between two packets, which raises no error."""
        container = self._container
        if container.duration and container.duration_estimation_method == "stream":
            expected_seconds = container.duration / av.time_base

            if self._end_time + self._last_interval + 0.25 < expected_seconds:
                self.record_corruption(f"should last {expected_seconds:.2f} s, but ends")
        if self._path and is_truncated(self._path, container.format.name):
            self.record_corruption("is truncated")


def is_cover_art(stream: Stream) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


def _get_start_time(container: InputContainer) -> Fraction:
    """Return the container's start time, without FFmpeg's rounding to microseconds."""
    rounded = Fraction(container.start_time or 0, av.time_base)
    starts = (s.start_time * to_fraction(s.time_base) for s in container.streams if s.start_time is not None)
    return next((start for start in starts if abs(start - rounded) <= 1e-6), rounded)
