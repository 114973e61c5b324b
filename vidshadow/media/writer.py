"""Writes a video: new frames for the input's video tracks, with its other streams, chapters and tags."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Self

import av

from vidshadow.errors import VidshadowError
from vidshadow.media.checkpoint import PacketCheckpoint
from vidshadow.media.containers import (
    ANIMATIONS,
    CONTAINERS_WITH_DISPLAY_MATRIX,
    PROGRAM_STREAMS,
    QUICKTIME,
    UNDELAYED_CONTAINERS,
    OutputFormat,
)
from vidshadow.media.demuxer import is_cover_art
from vidshadow.media.frames import Frame, StreamPacket
from vidshadow.media.headers import write_apng_final_delay, write_webp_duration
from vidshadow.media.metadata import (
    QUICKTIME_TAGS,
    advance_timecode,
    filter_stale_metadata,
    parse_creation_time,
    write_creation_time,
)
from vidshadow.media.passthrough import StreamCopier, plan_stream
from vidshadow.media.reader import VideoReader
from vidshadow.media.timestamps import to_fraction
from vidshadow.media.tracks import VideoTrack
from vidshadow.media.video_encoder import VideoEncoder

log = logging.getLogger(__name__)

MULTI_TRACK_CONTAINERS = (*CONTAINERS_WITH_DISPLAY_MATRIX, "mpegts", "avi")

FrameTransform = Callable[[Frame], Frame]


class VideoWriter:
    """Muxes to `url` with streams like those of `reader`, which is used only during construction.

    `name` is the destination in error messages. `transform` maps an input frame to one like those that will be
    written. `tracks` selects video tracks, and `video_only` omits every other stream. `options` go to the muxer.
    `resources` is exited after the muxer is closed, with the exception if the writer is aborted.

    With `checkpoint_path`, every encoded packet is also appended to that file. Packets that it already holds replace
    the encoding of the first frames, so the pixels of frames up to `resume_time` are ignored.
    """

    def __init__(
        self,
        url: str,
        output_format: OutputFormat,
        reader: VideoReader,
        *,
        name: str,
        transform: FrameTransform | None = None,
        video_only: bool = False,
        tracks: Sequence[VideoTrack] | None = None,
        options: dict[str, str] | None = None,
        checkpoint_path: Path | None = None,
        resources: ExitStack | None = None,
    ) -> None:
        self.notes: list[str] = []
        """What the output does not preserve. Notes on timing are added by `close`."""
        self.resume_time: float | None = None
        self._url, self._format, self._name, self._video_only = url, output_format, name, video_only
        self._resources = resources or ExitStack()
        self._encoders: dict[int, VideoEncoder] = {}
        self._copiers: dict[int, StreamCopier] = {}
        self._deferred_packets: list[StreamPacket] | None = [] if output_format.on_gpu else None
        """Packets that wait for the first frame, because muxing one would open the encoder."""
        self._creation_time: int | None = None
        self._first_frame_time: Fraction | None = None
        self._last_frame_interval = Fraction(0), Fraction(0)
        self._is_closed = False
        self._range_start, self._range_end = reader.range_start, None if output_format.live else reader.range_end
        self._time_offset = _select_time_offset(reader, output_format)

        with self._resources, self._translate_errors():
            tags = {} if video_only else filter_stale_metadata(reader.container.metadata)
            if output_format.live:
                # A network stream's tags can contain its URL, including the password.
                tags = {"creation_time": datetime.now(UTC).isoformat()}
            muxer_options = self._build_muxer_options(reader, tags) | (options or {})
            self._output = av.open(url, "w", output_format.muxer or output_format.container, muxer_options)
            self._resources.callback(self._release_muxer)
            self._output.metadata.update(tags)
            self._add_streams(reader, reader.tracks if tracks is None else tracks, transform)
            self._offset_timecodes(reader)
            if not output_format.on_gpu:
                self._output.start_encoding()
                self._open_checkpoint(checkpoint_path)
            self._resources = self._resources.pop_all()
        self.encoder_name = next(iter(self._encoders.values())).candidate.encoder
        for note in self.notes:
            log.warning("%s", note)

    def write(self, item: Frame | StreamPacket) -> None:
        """Write `item`. Pre-roll frames, and items of streams that the output does not have, are ignored."""
        with self._translate_errors():
            if isinstance(item, Frame):
                self._write_frame(item)
            elif self._deferred_packets is not None:
                self._deferred_packets.append(item)
            else:
                self._write_packet(item)

    def close(self) -> None:
        """Flush the encoders and complete the output."""
        if self._is_closed:
            return
        self._is_closed = True
        streams: list[VideoEncoder | StreamCopier] = [*self._encoders.values(), *self._copiers.values()]
        with self._resources, self._translate_errors():
            for stream in streams:
                stream.flush()
            if self._format.container in ("mxf", "dv"):
                for copier in self._copiers.values():
                    copier.match_video_length(next(iter(self._encoders.values())).end_time)
            self._output.close()
            if self._url.startswith("file:"):
                self._patch_headers(Path(self._url.removeprefix("file:")))
        if not self._video_only:
            notes = dict.fromkeys(note for stream in streams for note in stream.list_timing_notes())
            self.notes += notes
            for note in notes:
                log.warning("%s", note)

    def abort(self) -> None:
        """Release the muxer and discard any temporary output. The checkpoint file is kept."""
        self._is_closed = True
        self._resources.__exit__(VidshadowError, VidshadowError(f"writing {self._name} was aborted"), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self.abort()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            # Not chained: FFmpeg's error contains the URL, including any password.
            raise VidshadowError(f"cannot write {self._name}: {error.strerror}") from None

    def _release_muxer(self) -> None:
        with suppress(av.FFmpegError):
            self._output.close()

    def _patch_headers(self, path: Path) -> None:
        if self._creation_time is not None:
            write_creation_time(path, self._creation_time)
        elif self._first_frame_time is not None and self._format.container == "webp":
            write_webp_duration(path, round(1000 * (self._last_frame_interval[1] - self._first_frame_time)))
        elif self._first_frame_time is not None and self._format.container == "apng":
            write_apng_final_delay(path, self._last_frame_interval[1] - self._last_frame_interval[0])

    def _write_frame(self, frame: Frame) -> None:
        if frame.is_preroll or not (encoder := self._encoders.get(frame.track_index)):
            return
        start, end = frame.timestamp, frame.timestamp + frame.duration
        if self._range_start:
            start = max(start, self._range_start)
        if self._range_end is not None and end - self._range_end > encoder.frame_interval:
            end = self._range_end
        if self._first_frame_time is None:
            self._first_frame_time = start
        self._last_frame_interval = start, end
        # Encoding sets fields of the frame, which other live outputs are reading.
        encoder.encode(frame.copy() if self._format.live else frame, start + self._time_offset, end - start)
        deferred_packets, self._deferred_packets = self._deferred_packets, None
        for packet in deferred_packets or ():
            self._write_packet(packet)

    def _write_packet(self, packet: StreamPacket) -> None:
        if copier := self._copiers.get(packet.stream_index):
            copier.write(packet.shift_time(self._time_offset))

    def _build_muxer_options(self, reader: VideoReader, tags: dict[str, str]) -> dict[str, str]:
        """Return the muxer's options, and remove from `tags` those that must not be passed to it."""
        container, is_live = self._format.container, self._format.live
        options = {"flush_packets": "1"} if is_live else {}
        if container not in QUICKTIME:
            return options
        if is_live:
            return options | {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "500000"}
        is_file = self._url.startswith("file:")
        flags = "faststart" if is_file else "frag_keyframe+empty_moov+delay_moov"
        if custom_keys := sorted({key.lower() for key in tags} - QUICKTIME_TAGS):
            if container == "mp4" and any(map(is_cover_art, reader.list_other_streams())):
                self.notes.append(
                    f"the tags {', '.join(custom_keys)} are dropped for the cover art: .mkv can hold both"
                )
            else:
                flags += "+use_metadata_tags"
                # With that flag the muxer stores the creation time twice, so `close` writes it to the headers instead.
                self._creation_time = parse_creation_time(tags.get("creation_time", "")) if is_file else None
                if self._creation_time is not None:
                    del tags["creation_time"]
        return {"movflags": flags}

    def _add_streams(self, reader: VideoReader, tracks: Sequence[VideoTrack], transform: FrameTransform | None) -> None:
        container, tracks_by_index = self._format.container, {track.index: track for track in tracks}
        has_multiple_tracks = container in MULTI_TRACK_CONTAINERS and not self._format.live
        other_indices = set() if self._video_only else {stream.index for stream in reader.list_other_streams()}
        # The MXF muxer requires the video stream first.
        is_video_first = container == "mxf"
        for stream in sorted(reader.container.streams, key=lambda s: is_video_first and s.index not in tracks_by_index):
            track = tracks_by_index.get(stream.index)
            if track and self._encoders and not has_multiple_tracks:
                self.notes.append(f"stream {stream.index} (video) is dropped: .mkv can hold it")
            elif track:
                template = transform(track.first_frame) if transform else track.first_frame
                encoder = VideoEncoder(self._output, self._format, track, template, is_excerpt=bool(self._range_start))
                self._encoders[stream.index] = encoder
                self.notes += [] if self._video_only else encoder.list_format_notes()
            elif stream.index in other_indices:
                copier, note = plan_stream(self._output, container, reader, stream)
                self.notes += [note] if note else []
                if copier:
                    self._copiers[stream.index] = copier
        if not self._video_only:
            self._add_chapters(reader)
            self.notes += reader.notes

    def _add_chapters(self, reader: VideoReader) -> None:
        chapters = []
        for chapter in reader.container.chapters():
            time_base = to_fraction(chapter["time_base"])
            shift = round((self._time_offset - reader.start_time) / time_base)
            start, end = (max(time + shift, 0) for time in (chapter["start"], chapter["end"]))
            if self._range_end is not None:
                end = min(end, round((self._range_end + self._time_offset) / time_base))
            is_marker = chapter["start"] == chapter["end"] and chapter["start"] + shift == start == end
            if start < end or is_marker:
                chapter["start"], chapter["end"] = start, end
                chapters.append(chapter)
        if self._format.container in CONTAINERS_WITH_DISPLAY_MATRIX:
            self._output.set_chapters(chapters)
        elif chapters:
            self.notes.append("the chapters are dropped: .mkv can hold them")

    def _offset_timecodes(self, reader: VideoReader) -> None:
        track = reader.tracks[0]
        if frame_count := track.get_frame_index(self._range_start):
            for tags in (self._output.metadata, *(stream.metadata for stream in self._output.streams)):
                for key in [key for key in tags if key.lower() == "timecode"]:
                    tags[key] = advance_timecode(tags[key], frame_count, track.frame_rate)

    def _open_checkpoint(self, path: Path | None) -> None:
        # The animation encoders write their file header into a packet, or produce one packet for all frames.
        if path is None or self._format.container in ANIMATIONS:
            return
        configuration = {index: encoder.get_configuration() for index, encoder in self._encoders.items()}
        checkpoint = PacketCheckpoint(path, configuration)
        self._resources.callback(checkpoint.close)
        self.resume_time = checkpoint.resume_time
        for encoder in self._encoders.values():
            encoder.checkpoint = checkpoint


def _select_time_offset(reader: VideoReader, output_format: OutputFormat) -> Fraction:
    """Return the seconds to add to the time of a frame or packet to get its timestamp in the output."""
    container = output_format.container
    if container in (*UNDELAYED_CONTAINERS, "image2"):
        # Time 0 of the output is on the frame grid.
        track, start = reader.tracks[0], reader.range_start
        return -start - max(track.get_frame_time(start) - start, Fraction(0)) % (1 / track.frame_rate)
    if output_format.live or reader.range_start:
        return -reader.range_start
    # A broadcast clock starts at any value, which other containers would play as hours of black.
    if reader.demuxer.has_discontinuities and container not in ("mpegts", *PROGRAM_STREAMS):
        return Fraction(0)
    return reader.start_time
