"""Decides before the first frame whether each stream beside the video is copied, converted or dropped."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial

import av
from av.container import OutputContainer
from av.stream import AttachmentStream, Stream

from vidshadow.media.containers import PROGRAM_STREAMS, SUGGESTED_SUFFIXES, open_memory_container
from vidshadow.media.copiers import (
    AudioFormat,
    AudioTranscoder,
    StreamCopier,
    SubtitleTranscoder,
    create_copier,
    describe_stream,
    get_handler_name,
)
from vidshadow.media.demuxer import is_cover_art
from vidshadow.media.frames import StreamPacket
from vidshadow.media.reader import VideoReader

AUDIO_ENCODERS = ("aac", "libopus", "ac3", "mp2", "pcm_s24le", "pcm_s16le", "libmp3lame")
PREFERRED_AUDIO_ENCODERS = {"asf": ("wmav2",), "avi": ("ac3",)}
SUBTITLE_CODECS = {"mp4": "mov_text", "mov": "mov_text", "matroska": "subrip", "webm": "webvtt"}
TEXT_SUBTITLE_DECODERS = {"subrip", "srt", "mov_text", "ass", "ssa", "webvtt", "text"}

RELIABLE_CODEC_PREFIXES = {
    "avi": ("pcm_", "adpcm_", "mp2", "mp3", "aac", "ac3", "wma"),
    "asf": ("pcm_", "adpcm_", "mp2", "mp3", "aac", "ac3", "wma"),
    "nut": ("pcm_", "mp2", "mp3", "aac", "ac3", "eac3", "dts", "flac", "opus", "vorbis", "subrip"),
    **dict.fromkeys(PROGRAM_STREAMS, ("pcm_s16be", "pcm_dvd", "mp2", "mp3", "ac3", "dts", "dvd_subtitle")),
}
"""These muxers accept other codecs too, but write them with wrong timing, or without their headers."""


CopierFactory = Callable[[OutputContainer, Stream], StreamCopier]


def plan_stream(
    output: OutputContainer, container: str, reader: VideoReader, stream: Stream
) -> tuple[StreamCopier | None, str | None]:
    """Add `stream` to `output` if possible. Return its copier, and a note if it is converted or dropped."""
    if _is_generated_by_muxer(reader, stream):
        return None, None
    sample, label = reader.demuxer.first_packets.get(stream.index), describe_stream(stream)
    if isinstance(stream, AttachmentStream) or is_cover_art(stream):
        if container == "matroska":
            _add_attachment(output, stream, sample)
            return None, None
        if container == "mp4" and is_cover_art(stream):
            return StreamCopier(output, stream), None
        return None, f"{label} is dropped: .mkv can hold it"
    if stream.type == "video" and reader.is_animated_avif:
        return None, f"{label}, the animation's alpha, is dropped" if stream.frames > 1 else None
    if stream.type == "video":
        return None, f"{label} has no frames and is dropped"
    if stream.name is None:
        return None, f"{label} has a codec that FFmpeg cannot write, and is dropped"
    if _can_copy_stream(container, stream, sample):
        return create_copier(output, stream), None

    alternatives = (suffix for name, suffix in SUGGESTED_SUFFIXES.items() if _can_copy_stream(name, stream, sample))
    advice = f": {alternative} can hold it as it is" if (alternative := next(alternatives, None)) else ""
    if isinstance(stream, av.AudioStream) and stream.cctx:
        for audio_format in _iter_audio_formats(container, stream):
            if _probe_stream(container, stream, None, partial(AudioTranscoder, audio_format=audio_format)):
                downmix = " in stereo" * (audio_format.channel_count != stream.cctx.layout.nb_channels)
                note = f"{label} is converted to {audio_format.encoder}{downmix}{advice}"
                return AudioTranscoder(output, stream, audio_format), note
    if stream.name in TEXT_SUBTITLE_DECODERS and (codec := SUBTITLE_CODECS.get(container)):
        return SubtitleTranscoder(output, stream, codec), f"{label} is converted to {codec}{advice}"
    return None, f"{label} is dropped{advice}"


def _iter_audio_formats(container: str, stream: av.AudioStream) -> Iterator[AudioFormat]:
    """Yield the formats to convert `stream` to, best first."""
    channel_count = stream.cctx.layout.nb_channels
    encoders = (*PREFERRED_AUDIO_ENCODERS.get(container, ()), *AUDIO_ENCODERS)
    sample_rates = dict.fromkeys((stream.cctx.sample_rate, 48000, 44100))
    for count, encoder, rate in itertools.product(dict.fromkeys((channel_count, 2)), encoders, sample_rates):
        codec = av.Codec(encoder, "w")
        if rate in (codec.audio_rates or [rate]) and _is_reliable_codec(container, codec):
            yield AudioFormat(encoder, rate, count)


def _is_reliable_codec(container: str, codec: av.Codec) -> bool:
    return codec.canonical_name.startswith(RELIABLE_CODEC_PREFIXES.get(container, ""))


def _is_generated_by_muxer(reader: VideoReader, stream: Stream) -> bool:
    """Return whether `stream` is a timecode, chapter or navigation track, which the muxer writes itself."""
    if stream.type != "data":
        return False
    is_chapters = stream.name == "bin_data" and reader.container.chapters() and "GoPro" not in get_handler_name(stream)
    return bool(is_chapters or stream.name == "dvd_nav_packet" or "timecode" in stream.metadata)


def _can_copy_stream(container: str, stream: Stream, sample: StreamPacket | None) -> bool:
    if container in RELIABLE_CODEC_PREFIXES and not (stream.cctx and _is_reliable_codec(container, stream.cctx.codec)):
        return False
    return _probe_stream(container, stream, sample, create_copier)


def _probe_stream(container: str, stream: Stream, sample: StreamPacket | None, factory: CopierFactory) -> bool:
    """Return whether `container` accepts the stream, by writing its header and `sample` to memory."""
    buffer, output = open_memory_container(container)
    try:
        # These muxers require a video stream, and frames in it before they write anything else.
        if requires_video := container in ("mxf", "dv"):
            video = output.add_stream("mpeg2video" if container == "mxf" else "dvvideo", 25)
            assert isinstance(video, av.VideoStream)
            video.cctx.width, video.cctx.height = 720, 576
        copier = factory(output, stream)
        output.start_encoding()
        if sample is None or requires_video:
            return True
        for index in range(3):
            copier.write(replace(sample, timestamp=index * (sample.duration or Fraction(1, 25))))
        output.close()
        if container != "mpegts":
            return True
        # This muxer accepts any codec, and writes an unknown one as private data that nothing can read.
        buffer.seek(0)
        with av.open(buffer, "r", container) as written:
            # A data stream such as SCTE-35 reads back as data, but without its codec.
            return [s.type for s in written.streams if s.type != "data" or s.name == stream.name] == [stream.type]
    except (av.FFmpegError, ValueError):
        return False
    finally:
        with suppress(av.FFmpegError):
            output.close()


def _add_attachment(output: OutputContainer, stream: Stream, sample: StreamPacket | None) -> None:
    if isinstance(stream, AttachmentStream):
        output.add_attachment(stream.name or "attachment", stream.mimetype or "application/octet-stream", stream.data)
    elif sample:
        subtype = "jpeg" if stream.name == "mjpeg" else stream.name
        name = stream.metadata.get("filename", "cover.jpg" if subtype == "jpeg" else f"cover.{subtype}")
        output.add_attachment(name, f"image/{subtype}", sample.data)
