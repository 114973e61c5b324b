"""Encodes one video track with the input's timing, color tags, pixel aspect ratio and orientation."""

import itertools
import math
import os
import warnings
from contextlib import nullcontext, suppress
from fractions import Fraction

import av
from av.codec.context import Flags
from av.container import OutputContainer
from av.video.frame import PictureType

from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError
from vidshadow.image import Orientation
from vidshadow.media.checkpoint import PacketCheckpoint
from vidshadow.media.codecs import EncoderCandidate, list_encoder_candidates
from vidshadow.media.containers import (
    CONTAINERS_WITH_DISPLAY_MATRIX,
    MAX_WEBP_SIDE,
    QUICKTIME,
    SUGGESTED_SUFFIXES,
    UNDELAYED_CONTAINERS,
    OutputFormat,
    open_memory_container,
    requires_constant_rate,
)
from vidshadow.media.conversion import convert_for_encoder, rotate_to_display, select_color_tags
from vidshadow.media.frames import Frame
from vidshadow.media.linear import LINEAR_SUFFIXES, create_float_video, linearize_video
from vidshadow.media.metadata import filter_stale_metadata
from vidshadow.media.native_logs import capture_native_logs
from vidshadow.media.pixel_formats import get_display_matrix, get_planes
from vidshadow.media.timestamps import FrameScheduler, FrameSlot, TimingMode, to_fraction
from vidshadow.media.tracks import VideoTrack

os.environ.setdefault("SVT_LOG", "1")

UNSUPPORTED_SIDE_DATA = {
    "DOVI_METADATA": "Dolby Vision",
    "DYNAMIC_HDR_PLUS": "HDR10+",
    "SPHERICAL": "360-degree",
    "STEREO3D": "3D",
}
BOTTOM_FIELD_FIRST = 3
LIVE_PRESET = "ultrafast"
FRAME_COUNTING_ENCODERS = ("mpeg1video", "mpeg2video", "mpeg4", "dvvideo")
"""These reject a time base that is finer than the frame interval."""
SCALABLE_ENCODERS = ("libx264", "libx264rgb", "libx265", "libvpx", "libvpx-vp9", "libsvtav1")
"""These accept any size, and take long to open at a large one."""
STANDARD_RATES = (24, 25, 30, 50, 60)
TIME_TOLERANCE = Fraction(3, 2000)
"""Covers timestamps that were rounded to milliseconds."""


class VideoEncoder:
    """Adds a stream for `track` to `output`. `template` is a frame like those that will be encoded."""

    def __init__(
        self,
        output: OutputContainer,
        output_format: OutputFormat,
        track: VideoTrack,
        template: Frame,
        *,
        is_excerpt: bool,
    ) -> None:
        self._output, self._format, self._track, self._is_excerpt = output, output_format, track, is_excerpt
        self._is_linear = output_format.suffix.lower() in LINEAR_SUFFIXES
        self._template, self._linear_template = self._get_video(template), template.linear
        self._display_matrix = get_display_matrix(track.first_frame.video)
        has_matrix = output_format.container in CONTAINERS_WITH_DISPLAY_MATRIX
        self._rotation = Orientation() if has_matrix else track.first_frame.orientation
        """What is applied to the pixels, because the container cannot store it."""

        self.frame_interval = 1 / track.frame_rate
        self._frame_rate = track.frame_rate
        self.candidate = self._select_candidate()
        self._stream = self._add_stream(output, self.candidate, template.width, template.height)
        if output_format.on_gpu and self.candidate.encoder.endswith("_nvenc"):
            self._stream.cctx.pix_fmt = "cuda"
        self._time_base, mode = self._select_timing(self.candidate.encoder)
        starts_at_zero = output_format.container in UNDELAYED_CONTAINERS
        self._scheduler = FrameScheduler(self._time_base, mode, starts_at_zero=starts_at_zero)

        self.checkpoint: PacketCheckpoint | None = None
        self._submitted: dict[int, tuple[int, float, int]] = {}
        """The frame index, resume time and duration of each frame inside the encoder, by pts."""
        self._frame_count = 0
        self._previous_frame: Frame | None = None
        self._previous_dts: int | None = None
        self._is_resized = False

    @property
    def end_time(self) -> Fraction:
        """The output time at which the latest frame ends."""
        return self._scheduler.end_time

    def get_configuration(self) -> list[object]:
        """Return the settings that must be equal for packets of two runs to form one stream."""
        encoder, candidate = self._stream.cctx, self.candidate
        size = [encoder.width, encoder.height]
        return [candidate.encoder, candidate.pixel_format, candidate.options, size, str(self._time_base)]

    def list_format_notes(self) -> list[str]:
        """Return what the output format does not preserve."""
        suffix = self._format.suffix
        side_data_names = {side_data_type.name for side_data_type in self._template.side_data}
        notes = [f"the video's {v} data is not kept" for k, v in UNSUPPORTED_SIDE_DATA.items() if k in side_data_names]
        if self._linear_template and not self._is_linear:
            notes.append(f"linear values are converted to sRGB and clipped at 1 in {suffix}: .exr keeps them")
        elif losses := self.candidate.losses:
            formats = (OutputFormat(*pair, Encoding()) for pair in SUGGESTED_SUFFIXES.items())
            alternative = next((f.suffix for f in formats if not self._list_candidates(f)[0].losses), None)
            advice = f": {alternative} with its default codec keeps it" if alternative else ""
            notes.append(f"the video loses {' and '.join(losses)} in {suffix}{advice}")
        return notes

    def list_timing_notes(self) -> list[str]:
        """Return how the frames encoded so far were changed."""
        scheduler = self._scheduler
        changes = [
            *[f"{scheduler.repeated_count} frames are repeated"] * bool(scheduler.repeated_count),
            *[f"{scheduler.dropped_count} frames are dropped"] * bool(scheduler.dropped_count),
            *[f"times move by up to {float(scheduler.max_error):.3f} s"] * (scheduler.max_error > TIME_TOLERANCE),
        ]
        notes = ["the frame size changes part-way: later frames are scaled to the first size"] * self._is_resized
        if changes:
            rate = f"{float(1 / self._time_base):.5g}"
            notes.append(
                f"the video is fitted to a frame rate of {rate} in {self._format.suffix}, so {' and '.join(changes)}: "
                ".mkv with its default codec keeps every time"
            )
        return notes

    def encode(self, frame: Frame, timestamp: Fraction, duration: Fraction) -> None:
        """Encode and mux `frame` at the output time `timestamp`."""
        slots = self._scheduler.schedule_frame(timestamp, duration)
        for slot in slots:
            self._encode_slot((self._previous_frame or frame) if slot.is_repeat else frame, slot)
        if slots:
            self._previous_frame = frame

    def flush(self) -> None:
        for slot in self._scheduler.schedule_end():
            assert self._previous_frame
            self._encode_slot(self._previous_frame, slot)
        self._mux_encoded(self._stream.encode(None))

    def _encode_slot(self, frame: Frame, slot: FrameSlot) -> None:
        frame_index, encoder = self._frame_count, self._stream.cctx
        self._frame_count += 1
        if self.checkpoint and (packet := self.checkpoint.pop_packet(self._track.index)):
            packet.stream, packet.time_base = self._stream, self._time_base
            self._mux_packet(packet)
            return
        # The latest frame may be repeated after a resume, so its pixels are needed again.
        resume_time = math.nextafter(frame.time, -math.inf)
        self._submitted[slot.pts] = frame_index, resume_time, slot.duration
        video = rotate_to_display(self._get_video(frame), self._rotation)
        self._is_resized |= (video.width, video.height) != (encoder.width, encoder.height)
        video = convert_for_encoder(video, encoder)
        video.pts, video.time_base, video.duration = slot.pts, self._time_base, slot.duration
        # Otherwise the input's frame types are forced on the encoder.
        video.pict_type = PictureType.NONE
        self._mux_encoded(self._stream.encode(video))

    def _mux_encoded(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            if packet.pts in self._submitted:
                frame_index, resume_time, packet.duration = self._submitted.pop(packet.pts)
                if self.checkpoint:
                    self.checkpoint.append_packet(self._track.index, frame_index, resume_time, packet)
            self._mux_packet(packet)

    def _mux_packet(self, packet: av.Packet) -> None:
        if packet.pts is not None and packet.dts is not None:
            # A restarted encoder extrapolates its first dts, which at a variable rate can precede the stored ones.
            if self._previous_dts is not None:
                packet.dts = max(packet.dts, self._previous_dts + 1)
            self._previous_dts = packet.dts
            if self._scheduler.phase and self._format.container != "image2":
                self._output.start_encoding()  # The muxer sets the stream's time base.
                packet.rescale_ts(self._stream.time_base)
                phase = round(self._scheduler.phase / to_fraction(packet.time_base))
                packet.pts, packet.dts = packet.pts + phase, packet.dts + phase
        self._output.mux(packet)

    def _get_video(self, frame: Frame) -> av.VideoFrame:
        if not self._is_linear:
            return frame.get_integer_video()
        linear = frame.linear
        return create_float_video(
            linear.apply_edit(get_planes(frame.video)) if linear else linearize_video(frame.video)
        )

    def _list_candidates(self, output_format: OutputFormat) -> list[EncoderCandidate]:
        source_codec = "" if output_format.live else self._track.codec_name
        return list_encoder_candidates(self._template, output_format, source_codec, self._track.stream.cctx.profile)

    def _select_candidate(self) -> EncoderCandidate:
        """Return the best candidate that the encoder and the muxer accept."""
        video, encoding, reasons = self._template, self._format.encoding, []
        if self._format.suffix.lower() == ".webp" and max(video.width, video.height) > MAX_WEBP_SIDE:
            raise VidshadowError(
                f"cannot write {video.width}x{video.height} video as WebP, whose limit is {MAX_WEBP_SIDE} per side"
            )
        requested = {"codec": encoding.codec, "crf": encoding.crf, "preset": encoding.preset, **encoding.codec_options}
        settings = [f"{key} {value}" for key, value in requested.items() if value is not None]
        # MXF and the MPEG encoders allow only certain rates.
        standard_rate = Fraction(next((rate for rate in STANDARD_RATES if rate >= self._frame_rate), 60))
        frame_rates = dict.fromkeys((self._frame_rate, standard_rate))
        for frame_rate, candidate in itertools.product(frame_rates, self._list_candidates(self._format)):
            self._frame_rate = frame_rate
            with capture_native_logs() if settings else nullcontext(list[str]()) as messages:
                reason = self._probe_candidate(candidate)
            # An invalid key in x264-params and its equivalents is only a warning.
            option_errors = [text for text in messages if text.startswith(("Unknown option", "Error parsing option"))]
            if reason is None and not option_errors:
                return candidate
            reasons.append(next(iter(option_errors or messages), reason))
        description = f"{video.width}x{video.height} {video.format.name} video to {self._format.suffix}"
        description += " losslessly" * encoding.lossless + f" with {', '.join(settings)}" * bool(settings)
        advice = (reasons and reasons[0]) or "check those options" if settings else "try .mkv"
        raise VidshadowError(f"cannot write {description}: {advice}")

    def _probe_candidate(self, candidate: EncoderCandidate) -> str | None:
        """Open `candidate` in memory. Return None on success, and otherwise the reason, which may be empty."""
        width, height = self._template.width, self._template.height
        if candidate.encoder in SCALABLE_ENCODERS:
            width, height = (min(side, 256 + side % 4) for side in (width, height))
        output = open_memory_container(self._format.container)[1]
        try:
            encoder = self._add_stream(output, candidate, width, height).cctx
            with warnings.catch_warnings(action="ignore"):  # PyAV warns about the options that are checked below.
                output.start_encoding()
            # The encoder removes the options that it recognizes.
            unknown = {"crf", "preset"} & encoder.options.keys()
            return f"{candidate.encoder} has no {' or '.join(sorted(unknown))} option" if unknown else None
        except av.FFmpegError:
            return ""
        except ValueError as error:  # PyAV's own checks name their cause.
            return str(error)
        finally:
            with suppress(av.FFmpegError):  # Some muxers fail to close without a frame.
                output.close()

    def _select_timing(self, encoder_name: str) -> tuple[Fraction, TimingMode]:
        track, container = self._track, self._format.container
        if container == "image2":
            # A frame that cannot be decoded must not renumber the files after it.
            return 1 / track.frame_rate, "grid" if track.is_image_sequence else "consecutive"
        if requires_constant_rate(container):
            return 1 / self._frame_rate, "constant"
        if container == "avi" or encoder_name in FRAME_COUNTING_ENCODERS:
            return 1 / self._frame_rate, "grid"
        if container == "gif":
            return Fraction(1, 100), "grid"
        # An excerpt may start between two ticks of a coarse time base.
        return track.time_base / (math.ceil(track.time_base * 1000) if self._is_excerpt else 1), "variable"

    def _add_stream(
        self, output: OutputContainer, candidate: EncoderCandidate, width: int, height: int
    ) -> av.VideoStream:
        track, video, container, is_live = self._track, self._template, self._format.container, self._format.live
        options, is_transposed = dict(candidate.options), self._rotation.transposed
        if container == "avi":
            options["bf"] = "0"
        if candidate.encoder == "exr":
            linear = self._linear_template
            options.setdefault("format", "float" if linear and not linear.is_half else "half")
        if is_live and candidate.encoder in ("libx264", "libx265"):
            options = {"tune": "zerolatency", "g": str(round(2 * track.frame_rate))} | options
            options["preset"] = self._format.encoding.preset or self._format.encoding.codec_options.get(
                "preset", LIVE_PRESET
            )
        stream = output.add_stream(candidate.encoder, self._frame_rate, options)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.cctx
        encoder.width, encoder.height = (height, width) if is_transposed else (width, height)
        encoder.pix_fmt, encoder.thread_type = candidate.pixel_format, "SLICE" if is_live else "AUTO"
        encoder.time_base = stream.time_base = self._select_timing(candidate.encoder)[0]
        encoder.framerate = self._frame_rate
        if track.stream.sample_aspect_ratio:
            encoder.sample_aspect_ratio = 1 / track.pixel_aspect if is_transposed else track.pixel_aspect
        encoder.color_primaries, encoder.color_trc = video.color_primaries, video.color_trc
        encoder.colorspace, encoder.color_range = select_color_tags(video, candidate, container)
        encoder.chroma_sample_location = video.chroma_location
        if video.interlaced_frame and not is_transposed:
            encoder.flags |= Flags.interlaced_dct | Flags.interlaced_me
            encoder.field_order = track.stream.cctx.field_order or BOTTOM_FIELD_FIRST  # Only DV leaves it unset.
        if candidate.encoder == "libx265" and container in QUICKTIME:
            encoder.codec_tag = "hvc1"  # Apple's players reject FFmpeg's default, hev1.
        if self._display_matrix and container in CONTAINERS_WITH_DISPLAY_MATRIX:
            stream.set_display_matrix(self._display_matrix)
        stream.disposition = track.stream.disposition
        stream.metadata.update(filter_stale_metadata(track.stream.metadata))
        return stream
