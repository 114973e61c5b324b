"""Reads a video: decoded frames of its video tracks, and packets of its other streams."""

import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Stream

from vidshadow.config import FULL_RANGE, TimeRange
from vidshadow.errors import VidshadowError
from vidshadow.media.demuxer import PACKET_OVERHEAD_BYTES, Demuxer, is_cover_art
from vidshadow.media.exr import list_channel_notes
from vidshadow.media.frames import Frame, StreamPacket
from vidshadow.media.sequence import ImageSequence, is_sequence
from vidshadow.media.timestamps import seconds_to_fraction, to_fraction
from vidshadow.media.tracks import MAX_PIXELS, VideoTrack
from vidshadow.media.trimming import FrameTrimmer, PacketTrimmer

PIPE = Path("-")
MAX_PROBE_BYTES = 512 << 20
"""The size of the packets to buffer while waiting for the first frame."""
SEEK_MARGIN_SECONDS = 1
MAX_INTERLEAVE_SECONDS = 10

TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}
"""FFmpeg opens text files as videos of a terminal."""


class VideoReader:
    """Yields each `Frame` and `StreamPacket` in `time_range` once, in file order. Takes ownership of `container`.

    `preroll_seconds` of frames before the range are yielded too, with `is_preroll` set; `from_keyframe` extends them
    to the preceding keyframe. `video_only` reads the first video track alone. `live` minimizes the decoder's delay.
    `packets` replaces `container.demux()`.
    """

    def __init__(
        self,
        container: InputContainer,
        name: str,
        time_range: TimeRange = FULL_RANGE,
        *,
        path: Path | None = None,
        preroll_seconds: float = 0,
        from_keyframe: bool = False,
        video_only: bool = False,
        keyframes_only: bool = False,
        live: bool = False,
        packets: Iterable[av.Packet] | None = None,
    ) -> None:
        self.container, self.name, self.path, self.time_range = container, name, path, time_range
        self.format_name = container.format.name
        self.is_animated_avif = container.metadata.get("major_brand") == "avis"
        self.stream_layout = [(stream.type, stream.name) for stream in container.streams]
        self.file_duration = container.duration / av.time_base if container.duration else None
        remaining_seconds = self.file_duration and self.file_duration - time_range.start
        self.duration = min((s for s in (remaining_seconds, time_range.duration) if s is not None), default=None)
        """The seconds in the range, or None if the file does not state its duration."""
        self.range_start = seconds_to_fraction(time_range.start)
        self.range_end = self.range_start + seconds_to_fraction(time_range.duration) if time_range.duration else None

        with ExitStack() as on_error:
            on_error.callback(container.close)
            self.demuxer = Demuxer(container, name, path if path and path.is_file() else None, packets)
            self.start_time = self.demuxer.start_time
            """The timestamp in the file that corresponds to time 0."""
            preroll_start = self.range_start - seconds_to_fraction(preroll_seconds)
            self.tracks = [
                VideoTrack(
                    s, self.demuxer, name, skip_until=preroll_start, low_delay=live, keyframes_only=keyframes_only
                )
                for s in self._list_video_streams()
            ]
            skip_until = min(track.skip_until for track in self.tracks)
            self.demuxer.seek_to(skip_until - SEEK_MARGIN_SECONDS, video_only=video_only)
            self._packet_streams = [] if video_only else self.list_other_streams()
            self._buffer: deque[Frame | StreamPacket] = deque()
            self._video_only = video_only
            self._items = self._read_items(Fraction(-1) if from_keyframe else preroll_start)
            self._probe_streams()
            on_error.pop_all()

    @property
    def corruption_message(self) -> str | None:
        """The time and cause of the first corruption that has been read."""
        return self.demuxer.corruption_message

    @property
    def notes(self) -> list[str]:
        """What the input has that is not read."""
        if not (self.path and self.tracks[0].codec_name == "exr" and is_sequence(self.path)):
            return []
        return list_channel_notes(ImageSequence(self.path).list_paths()[0])

    def list_other_streams(self) -> list[Stream]:
        track_indices = {track.index for track in self.tracks}
        return [stream for stream in self.container.streams if stream.index not in track_indices]

    def get_progress_fraction(self, time: float) -> float | None:
        """Return the fraction of the range that precedes `time`, or None if the duration is unknown."""
        return min(max((time - self.time_range.start) / self.duration, 0), 1) if self.duration else None

    def __iter__(self) -> Iterator[Frame | StreamPacket]:
        while (item := self._buffer.popleft() if self._buffer else next(self._items, None)) is not None:
            if not isinstance(item, Frame) or not self._video_only or item.track_index == self.tracks[0].index:
                yield item

    def iter_frames(self) -> Iterator[Frame]:
        """Yield the frames of the first video track."""
        return (item for item in self if isinstance(item, Frame) and item.track_index == self.tracks[0].index)

    def close(self) -> None:
        self.container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _list_video_streams(self) -> list[av.VideoStream]:
        streams = [stream for stream in self.container.streams.video if not is_cover_art(stream) and stream.cctx]
        if not streams or self.format_name in TEXT_FORMATS:
            raise VidshadowError(f"{self.name} has no video" + (", only audio" if self.container.streams.audio else ""))
        if self.is_animated_avif:
            # The other streams are the alpha, and a still image for viewers without animation.
            return [stream for stream in streams if stream.frames > 1][:1] or streams
        return streams

    def _probe_streams(self) -> None:
        """Read until each track has a frame and each audio stream a packet, which writers need to plan."""
        buffered_bytes, has_frame = 0, False
        for item in self._items:
            self._buffer.append(item)
            if isinstance(item, Frame):
                has_frame = True
                break
            if (buffered_bytes := buffered_bytes + len(item.data) + PACKET_OVERHEAD_BYTES) > MAX_PROBE_BYTES:
                break
        pending_tracks = [track for track in self.tracks if track.stream.cctx.pix_fmt and not track.has_frames]
        audio_streams = [stream for stream in self._packet_streams if stream.type == "audio"]
        self.demuxer.prefetch_streams({s.index for s in audio_streams} | {track.index for track in pending_tracks})
        for track in pending_tracks:
            track.probe_first_frame()
        self.tracks = [track for track in self.tracks if track.has_frames]
        if has_frame:
            return
        if self.format_name.startswith("mov") and not self.demuxer.is_seekable and not self.tracks:
            raise VidshadowError(
                f"cannot read {self.name}: this MP4 or MOV has its index at the end, which a pipe cannot seek to; "
                "pass the file name, or pipe Matroska"
            )
        where = " in the requested time range" if self.time_range != FULL_RANGE else ""
        raise VidshadowError(f"{self.name} has no frames that can be decoded{where}")

    def _read_items(self, preroll_start: Fraction) -> Iterator[Frame | StreamPacket]:
        start, end = self.range_start, self.range_end
        tracks = {track.index: track for track in self.tracks}
        frame_trimmers = {i: FrameTrimmer(start, preroll_start, track.max_leading_gap) for i, track in tracks.items()}
        packet_trimmers = {s.index: PacketTrimmer(s, start, end) for s in self._packet_streams}
        cover_indices = {stream.index for stream in self._packet_streams if is_cover_art(stream)}
        unfinished = {*tracks, *(s.index for s in self._packet_streams if s.type != "attachment")} - cover_indices

        def decode_packet(index: int, packet: av.Packet | None) -> Iterator[Frame]:
            for frame in tracks[index].decode(packet):
                if end is not None and frame.timestamp >= end:
                    unfinished.discard(index)
                    yield from frame_trimmers[index].flush(end)
                    return
                yield from frame_trimmers[index].trim_frame(frame)

        for packet in self.demuxer:
            index = packet.stream_index
            time = None if packet.pts is None else packet.pts * to_fraction(packet.time_base) - self.start_time
            is_past_end = end is not None and time is not None and time >= end
            if index in cover_indices:
                yield self.demuxer.convert_packet(packet)
            elif index in tracks and index in unfinished:
                yield from decode_packet(index, packet)
            elif is_past_end:
                unfinished.discard(index)
            elif index in unfinished:
                yield from packet_trimmers[index].trim_packet(self.demuxer.convert_packet(packet))
            # A sparse stream may have no packet after the end, so the rest of the file is not searched for one.
            is_overdue = end is not None and time is not None and time > end + MAX_INTERLEAVE_SECONDS
            if not unfinished or (is_overdue and index not in unfinished):
                break
        # The last frame of a screen recording stays displayed while the audio continues.
        file_end = seconds_to_fraction(self.file_duration or 0)
        for index in sorted(tracks.keys() & unfinished):
            yield from decode_packet(index, None)
            yield from frame_trimmers[index].flush(min(end or file_end, file_end))
        for trimmer in packet_trimmers.values():
            yield from trimmer.flush()


def open_video_reader(
    path: Path,
    time_range: TimeRange = FULL_RANGE,
    *,
    fps: float = 25,
    preroll_seconds: float = 0,
    from_keyframe: bool = False,
    video_only: bool = False,
    keyframes_only: bool = False,
    accelerator: HWAccel | None = None,
) -> VideoReader:
    """Open a file, `PIPE` (standard input), or an image sequence at `fps`. See `VideoReader` for the other options."""
    name = "standard input" if path == PIPE else str(path)
    # max_pixels stops FFmpeg from decoding an oversized frame while it probes the streams.
    url, format_name, options = f"file:{path}", None, {"max_pixels": str(2 * MAX_PIXELS)}
    if path == PIPE:
        # Unlike "pipe:", this protocol can seek in a redirected file.
        url, options["fd"] = "fd:", str(sys.stdin.fileno())
    elif is_sequence(path):
        sequence = ImageSequence(path)
        url, format_name = sequence.get_ffmpeg_pattern(), "image2"
        options |= {"start_number": str(sequence.get_first_number()), "framerate": str(fps)}
    try:
        container = av.open(url, "r", format_name, options, hwaccel=accelerator)
    except av.FFmpegError as error:
        is_invalid = isinstance(error, ValueError)
        reason = "it is not a video or image, or its end is missing" if is_invalid else error.strerror
        raise VidshadowError(f"cannot read {name}: {reason}") from error
    return VideoReader(
        container,
        name,
        time_range,
        path=path,
        preroll_seconds=preroll_seconds,
        from_keyframe=from_keyframe,
        video_only=video_only,
        keyframes_only=keyframes_only,
        live=accelerator is not None,
    )


def read_frames(path: Path, time_range: TimeRange = FULL_RANGE) -> Generator[Frame]:
    """Yield the frames of the first video track."""
    with open_video_reader(path, time_range, video_only=True) as reader:
        yield from reader.iter_frames()


def seek_frames(path: Path, time: float, *, fps: float = 25) -> Generator[Frame]:
    """Yield the frames of the first video track from the keyframe at or before `time`.

    Frames before `time` have `is_preroll` set, and those that no other frame depends on may be missing.
    """
    with open_video_reader(path, TimeRange(time), fps=fps, from_keyframe=True, video_only=True) as reader:
        yield from reader.iter_frames()
