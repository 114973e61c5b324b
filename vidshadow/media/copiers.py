"""Muxes the packets of one audio, subtitle or data stream, unchanged or transcoded."""

import itertools
import math
import re
import struct
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import av
from av.container import OutputContainer
from av.stream import Stream

from vidshadow.media.containers import UNDELAYED_CONTAINERS, create_decoder, get_muxer_flags
from vidshadow.media.demuxer import is_cover_art
from vidshadow.media.frames import StreamPacket
from vidshadow.media.metadata import filter_stale_metadata
from vidshadow.media.timestamps import to_fraction
from vidshadow.media.trimming import get_pcm_sample_size

MAX_AUDIO_BIT_RATES = {"mp2": 384000, "libmp3lame": 320000}
CHANNEL_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
MAX_CUE_BYTES = 0xFFFF
NOTICEABLE_SECONDS = 0.06
MAX_AUDIO_GAP = Fraction(1, 50)
"""Seconds. A smaller difference between audio timestamps and sample counts is jitter."""


class StreamCopier:
    """Adds a copy of `source` to `output`, and muxes its packets unchanged."""

    def __init__(self, output: OutputContainer, source: Stream) -> None:
        self._output, self._source_time_base = output, to_fraction(source.time_base or Fraction(1, 1000))
        self.stream = self._add_stream(source)
        self.stream.disposition = source.disposition
        self.stream.metadata.update(filter_stale_metadata(source.metadata))
        # TrueHD packets are shorter than Matroska's millisecond, so forcing distinct timestamps would stretch them.
        self._min_step = 0 if av.format.Flags.ts_nonstrict in get_muxer_flags(output.format.name) else 1
        self._previous_pts: int | None = None
        self._previous_duration = 0
        self._label, self._notes = describe_stream(source), list[str]()

    def write(self, packet: StreamPacket) -> None:
        self._mux_packet(packet.to_av_packet(to_fraction(self.stream.time_base)))

    def flush(self) -> None:
        """Mux any buffered data. A copy has none."""

    def match_video_length(self, video_end: Fraction) -> None:
        """Pad PCM with silence up to `video_end`, or note that it is longer: MXF and DV end with any stream."""
        if not isinstance(self.stream, av.AudioStream):
            return
        end = ((self._previous_pts or 0) + self._previous_duration) * to_fraction(self.stream.time_base)
        if (sample_count := math.ceil((video_end - end) * self.stream.cctx.sample_rate)) > 0:
            silence = bytes(sample_count * get_pcm_sample_size(self.stream))
            StreamCopier.write(self, StreamPacket(self.stream.index, end, video_end - end, silence))
        elif end - video_end > NOTICEABLE_SECONDS:
            self._notes.append(
                f"{self._label} loses the {float(end - video_end):.2f} s after the last frame: .mkv keeps them"
            )

    def list_timing_notes(self) -> list[str]:
        return self._notes

    def _add_stream(self, source: Stream) -> Stream:
        return self._output.add_stream_from_template(source, opaque=True)

    def _mux_packet(self, packet: av.Packet) -> None:
        # Muxers reject a timestamp that is missing or decreases, as it may after a discontinuity or corruption.
        pts, previous_pts = packet.pts, self._previous_pts
        if pts is None:
            pts = 0 if previous_pts is None else previous_pts + self._previous_duration
        if previous_pts is not None:
            pts = max(pts, previous_pts + self._min_step)
        packet.pts = packet.dts = self._previous_pts = pts
        packet.stream, self._previous_duration = self.stream, packet.duration or 0
        self._output.mux(packet)


class UntimedAudioCopier(StreamCopier):
    """Copies audio to a container that plays it from time 0 without gaps.

    PCM is padded with silence or cut to stay in sync. Compressed audio can only lose its leading packets.
    """

    def __init__(self, output: OutputContainer, source: av.AudioStream) -> None:
        super().__init__(output, source)
        self._sample_rate = source.cctx.sample_rate
        self._sample_size = get_pcm_sample_size(source)
        self._silence = b"\x80" if source.name == "pcm_u8" else b"\0"
        self._end_time: Fraction | None = None
        self._total_gap = Fraction(0)

    def write(self, packet: StreamPacket) -> None:
        position = self._end_time or Fraction(0)
        timestamp = position if packet.timestamp is None else packet.timestamp
        gap = timestamp - position if self._end_time is None or abs(timestamp - position) > MAX_AUDIO_GAP else 0
        if self._sample_size:
            gap_size = round(gap * self._sample_rate) * self._sample_size
            data = self._silence * gap_size + packet.data[max(-gap_size, 0) :]
            duration = Fraction(len(data) // self._sample_size, self._sample_rate)
            if data:
                super().write(replace(packet, timestamp=position, duration=duration, data=data))
                self._end_time = position + duration
        elif timestamp + packet.duration / 2 >= 0:
            self._total_gap += gap if packet.duration or self._end_time is None else 0
            self._end_time = timestamp + packet.duration
            # The AVI muxer would represent a gap by empty packets, which few players interpret.
            super().write(replace(packet, timestamp=None))

    def list_timing_notes(self) -> list[str]:
        if self._total_gap <= NOTICEABLE_SECONDS:
            return self._notes
        return [f"{self._label} plays up to {float(self._total_gap):.2f} s early: .mkv keeps its delay and gaps"]

    def _add_stream(self, source: Stream) -> Stream:
        assert isinstance(source, av.AudioStream)
        context = source.cctx
        if not (context.block_align and context.codec.canonical_name in ("aac", "ac3", "mp2", "mp3")):
            return super()._add_stream(source)
        if context.codec.canonical_name == "aac" and context.profile != "LC":
            raise ValueError(f"the encoder cannot write a header for the AAC profile {context.profile}")
        # The AVI muxer would write a copied block_align as the sample size, which breaks the timestamps.
        # PyAV cannot reset it, so the header comes from an encoder with the same parameters.
        stream = self._output.add_stream(context.codec.canonical_name, context.sample_rate)
        assert isinstance(stream, av.AudioStream)
        stream.cctx.layout, stream.cctx.bit_rate = context.layout, context.bit_rate
        return stream


class AudioFormat(NamedTuple):
    encoder: str
    sample_rate: int
    channel_count: int


class AudioTranscoder(StreamCopier):
    def __init__(self, output: OutputContainer, source: Stream, audio_format: AudioFormat) -> None:
        self._audio_format, self._decoder = audio_format, create_decoder(source)
        super().__init__(output, source)
        self._resampler: av.AudioResampler | None = None
        self._input_format: tuple[str, str, int] | None = None

    def write(self, packet: StreamPacket) -> None:
        with suppress(av.InvalidDataError):
            self._encode_frames(self._decoder.decode(packet.to_av_packet(self._source_time_base)))

    def flush(self) -> None:
        self._encode_frames(self._decoder.decode(None))
        self._resample_frame(None)
        self._mux_encoded(self._encoder.encode(None))

    def _add_stream(self, source: Stream) -> Stream:
        encoder, sample_rate, channel_count = self._audio_format
        stream = self._output.add_stream(encoder, sample_rate)
        assert isinstance(stream, av.AudioStream)
        self._encoder: av.AudioStream = stream
        stream.cctx.layout = CHANNEL_LAYOUTS.get(channel_count, f"{channel_count}c")
        stream.cctx.bit_rate = min(96000 * channel_count, MAX_AUDIO_BIT_RATES.get(encoder, 640000))
        return stream

    def _encode_frames(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            frame.time_base = self._source_time_base
            # Broadcast audio changes its layout between programs.
            if (input_format := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._input_format:
                self._resample_frame(None)
                self._resampler, self._input_format = self._create_resampler(), input_format
            self._resample_frame(frame)

    def _create_resampler(self) -> av.AudioResampler:
        container, encoder, options = self._output.format.name, self._encoder.cctx, {}
        if container in (*UNDELAYED_CONTAINERS, "ogg", "ogv"):
            options["async"] = "1"  # These containers count samples, so gaps are filled with silence.
        if container in UNDELAYED_CONTAINERS and self._resampler is None:
            options["first_pts"] = "0"
        # No decoder produces this sample format. With equal formats the resampler would ignore its options.
        return av.AudioResampler("dblp", encoder.layout, encoder.sample_rate, options=options)

    def _resample_frame(self, frame: av.AudioFrame | None) -> None:
        for resampled in self._resampler.resample(frame) if self._resampler else ():
            self._mux_encoded(self._encoder.encode(resampled))

    def _mux_encoded(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.rescale_ts(self.stream.time_base)
            if self._output.format.name in UNDELAYED_CONTAINERS:
                packet.pts = None  # The muxer would delay the video to make the encoder's first timestamp positive.
            self._mux_packet(packet)


class SubtitleCue(NamedTuple):
    start: Fraction
    end: Fraction
    text: bytes


class SubtitleTranscoder(StreamCopier):
    """Converts subtitles to plain text."""

    def __init__(self, output: OutputContainer, source: Stream, codec: str) -> None:
        self._codec, self._decoder = codec, create_decoder(source)
        self._active_cues: list[SubtitleCue] = []
        super().__init__(output, source)

    def write(self, packet: StreamPacket) -> None:
        subtitles = self._decoder.decode(packet.to_av_packet(self._source_time_base))
        text = re.sub(rb"\r\n?", b"\n", b"\n".join(subtitle.dialogue for subtitle in subtitles))
        if not text or packet.timestamp is None:
            return
        cue = SubtitleCue(packet.timestamp, packet.timestamp + packet.duration, text)
        if self._codec == "mov_text":
            self._write_merged_cues(cue.start)
            self._active_cues.append(cue)
        else:
            self._write_cue(cue)

    def flush(self) -> None:
        self._write_merged_cues(max((cue.end for cue in self._active_cues), default=Fraction(0)))

    def _add_stream(self, source: Stream) -> Stream:
        stream = self._output.add_mux_stream(self._codec)
        stream.time_base = Fraction(1, 1000)
        return stream

    def _write_merged_cues(self, until: Fraction) -> None:
        """Write the active cues up to `until` as consecutive samples, since MP4 displays one sample at a time."""
        cues = self._active_cues
        boundaries = sorted({min(time, until) for cue in cues for time in (cue.start, cue.end)})
        for start, end in itertools.pairwise(boundaries):
            if text := b"\n".join(cue.text for cue in cues if cue.start <= start < cue.end):
                self._write_cue(SubtitleCue(start, end, text))
        self._active_cues = [cue._replace(start=max(cue.start, until)) for cue in cues if cue.end > until]

    def _write_cue(self, cue: SubtitleCue) -> None:
        data = cue.text[:MAX_CUE_BYTES]
        if self._codec == "mov_text":
            data = struct.pack(">H", len(data)) + data
        super().write(StreamPacket(self.stream.index, cue.start, cue.end - cue.start, data))


def create_copier(output: OutputContainer, source: Stream) -> StreamCopier:
    if output.format.name in UNDELAYED_CONTAINERS and isinstance(source, av.AudioStream) and source.cctx:
        return UntimedAudioCopier(output, source)
    return StreamCopier(output, source)


def describe_stream(stream: Stream) -> str:
    stream_type = "cover art" if is_cover_art(stream) else stream.type
    return f"stream {stream.index} ({' '.join(filter(None, [stream.name or get_handler_name(stream), stream_type]))})"


def get_handler_name(stream: Stream) -> str:
    return stream.metadata.get("handler_name", "").strip()
