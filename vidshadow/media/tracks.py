"""Decodes one video stream into frames with strictly increasing timestamps."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import av
from av.video.stream import VideoStream

from vidshadow.errors import VidshadowError
from vidshadow.media.containers import create_decoder
from vidshadow.media.demuxer import Demuxer
from vidshadow.media.frames import Frame
from vidshadow.media.linear import LinearPixels, has_float_samples
from vidshadow.media.pixel_formats import get_orientation
from vidshadow.media.timestamps import to_fraction

MAX_PIXELS = 8192 * 4352
MAX_SKIPPED_PACKETS = 1000
MAX_REORDER_DEPTH = 17
MAX_LEADING_GAP = Fraction(1, 10)
"""Seconds that an excerpt may begin without a picture. For a longer gap, it includes the frame before its start."""


class VideoTrack:
    """`skip_until` is the time of the earliest frame that is needed. Earlier groups of pictures are not decoded."""

    def __init__(
        self,
        stream: VideoStream,
        demuxer: Demuxer,
        name: str,
        *,
        skip_until: Fraction,
        low_delay: bool,
        keyframes_only: bool,
    ) -> None:
        self.stream, self.index, self._demuxer, self._name = stream, stream.index, demuxer, name
        # For a raw stream FFmpeg guesses the field rate, and only the bitstream's header has the frame rate.
        header_rate = None if demuxer.has_timestamps else stream.cctx.framerate
        self.frame_rate = to_fraction(header_rate or stream.guessed_rate or stream.average_rate or 25)
        self.time_base = to_fraction(stream.time_base)
        self._start_time = (stream.start_time or 0) * self.time_base - demuxer.start_time
        self.pixel_aspect = to_fraction(stream.sample_aspect_ratio or 1)
        self.codec_name = stream.cctx.codec.canonical_name
        self.is_image_sequence = stream.container.format.name == "image2"
        self._check_size(stream.cctx.width, stream.cctx.height)

        self._decoder = self._create_alpha_decoder() or stream.cctx
        # Frame threading is faster, but delays each frame.
        self._decoder.thread_type = "SLICE" if low_delay else "AUTO"
        self._keyframes_only = keyframes_only
        if keyframes_only:
            self._decoder.skip_frame = "NONKEY"
        self.decoder_name = self._decoder.name

        # AVI stores no presentation times, and FFmpeg's guesses are out of order.
        self._uses_dts = stream.container.format.name == "avi"
        self.skip_until = skip_until - (MAX_REORDER_DEPTH / self.frame_rate if self._uses_dts else 0)
        self._skipped_packets: list[av.Packet] | None = [] if self.skip_until > 0 and demuxer.can_skip else None
        self._nominal_duration = max(round(1 / self.frame_rate / self.time_base), 1)
        self._previous_pts: int | None = None
        self._previous_duration = 0
        self._first_frame: Frame | None = None

    @property
    def has_frames(self) -> bool:
        return self._first_frame is not None

    @property
    def first_frame(self) -> Frame:
        """The first decoded frame, which shows the track's format. It may precede the time range."""
        assert self._first_frame
        return self._first_frame

    @property
    def max_leading_gap(self) -> Fraction:
        return min(1 / self.frame_rate, MAX_LEADING_GAP)

    def get_frame_index(self, start: Fraction) -> int:
        """Return the index of the first frame of an excerpt from `start`, assuming a constant frame rate."""
        position = max(start - self._start_time, Fraction(0)) * self.frame_rate
        has_gap = (math.ceil(position) - position) / self.frame_rate >= self.max_leading_gap
        return math.floor(position) if has_gap else math.ceil(position)

    def get_frame_time(self, start: Fraction) -> Fraction:
        """Return the time of the frame `get_frame_index(start)`."""
        return self._start_time + self.get_frame_index(start) / self.frame_rate if start else self.first_frame.timestamp

    def probe_first_frame(self) -> None:
        """Set `first_frame` from the first keyframe that the demuxer has read, using a separate decoder."""
        if not (packet := self._demuxer.first_packets.get(self.index)):
            return
        decoder = self._create_alpha_decoder() or create_decoder(self.stream)
        with suppress(av.FFmpegError):
            if videos := [*decoder.decode(packet.to_av_packet(self.time_base)), *decoder.decode(None)]:
                self._first_frame = self._create_frame(videos[0], packet.timestamp or Fraction(0), packet.duration)

    def decode(self, packet: av.Packet | None) -> Iterator[Frame]:
        """Yield the frames that `packet` completes. None flushes the decoder."""
        if (skipped := self._skipped_packets) is None:
            yield from self._decode_packet(packet)
            return
        pts = packet and (packet.dts if self._uses_dts else packet.pts)
        if packet is None or (pts is not None and pts * self.time_base - self._demuxer.start_time > self.skip_until):
            self._skipped_packets = None
            yield from self._decode_references(skipped[:-MAX_REORDER_DEPTH])
            for recent_packet in [*skipped[-MAX_REORDER_DEPTH:], packet]:
                yield from self._decode_packet(recent_packet)
            return
        if packet.is_keyframe and pts is not None:
            skipped.clear()
        elif len(skipped) > MAX_SKIPPED_PACKETS:
            yield from self._decode_references([skipped.pop(0)])
        skipped.append(packet)

    def _create_alpha_decoder(self) -> av.VideoCodecContext | None:
        """Return a libvpx decoder for VP8 or VP9 with alpha, which FFmpeg's native decoders ignore."""
        if self.codec_name in ("vp8", "vp9") and any(key.lower() == "alpha_mode" for key in self.stream.metadata):
            return av.VideoCodecContext.create("libvpx-vp9" if self.codec_name == "vp9" else "libvpx", "r")
        return None

    def _decode_references(self, packets: list[av.Packet]) -> Iterator[Frame]:
        """Decode only the frames that later frames depend on."""
        # In AVI and MPEG streams a frame may be timed by counting. Only H.264 is safe: dav1d reads `skip_frame` once,
        # and a non-reference picture in HEVC can be a reference for a higher temporal layer.
        is_counted = self._uses_dts or self._demuxer.has_discontinuities
        can_skip = self.decoder_name == "h264" and not (self._keyframes_only or is_counted)
        previous_mode = self._decoder.skip_frame
        self._decoder.skip_frame = "NONREF" if can_skip else previous_mode
        for packet in packets:
            yield from self._decode_packet(packet)
        self._decoder.skip_frame = previous_mode

    def _decode_packet(self, packet: av.Packet | None) -> Iterator[Frame]:
        try:
            videos = self._decoder.decode(packet)
        except av.FFmpegError:
            # A capture that begins between two keyframes is not corrupt.
            if self._is_synchronized() or self._decoder.codec.intra_only or self.is_image_sequence:
                self._demuxer.record_corruption("has frames that cannot be decoded")
            return
        for video in videos:
            self._check_size(video.width, video.height)
            frame = self._create_frame(video, *self._assign_time(video))
            if video.is_corrupt and self._is_synchronized():
                self._demuxer.record_corruption("has damaged frames", frame.time)
            self._first_frame = self._first_frame or frame
            yield frame

    def _is_synchronized(self) -> bool:
        """Return whether a decoding error would affect a frame that is needed."""
        return self.has_frames and self._skipped_packets is None

    def _assign_time(self, video: av.VideoFrame) -> tuple[Fraction, Fraction]:
        """Return the next frame's timestamp and duration, even where the file omits or repeats a timestamp."""
        pts = video.dts if self._uses_dts else video.pts
        if pts is None:
            pts = 0 if self._previous_pts is None else self._previous_pts + self._previous_duration
        elif self._previous_pts is not None and pts <= self._previous_pts:
            # One tick could be lost in the output: Matroska and FLV store milliseconds.
            pts = self._previous_pts + math.ceil(1 / (1000 * self.time_base))
        duration = video.duration or self._nominal_duration
        self._previous_pts = pts
        self._previous_duration = self._nominal_duration if self._uses_dts else duration
        return pts * self.time_base - self._demuxer.start_time, duration * self.time_base

    def _create_frame(self, video: av.VideoFrame, timestamp: Fraction, duration: Fraction) -> Frame:
        frame = Frame(video, self.index, timestamp, duration, float(self.pixel_aspect), get_orientation(video))
        if not has_float_samples(video):
            return frame
        linear = LinearPixels.from_video(video)
        return replace(frame, video=linear.create_proxy_video(), linear=linear)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > MAX_PIXELS:
            raise VidshadowError(
                f"{self._name} is {width}x{height}: the limit for video is as many pixels as 8192x4352"
            )
