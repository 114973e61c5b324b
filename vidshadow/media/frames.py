"""The items that readers yield and writers accept: decoded video frames, and packets of the other streams."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import av
import numpy as np
from av.packet import PacketSideData
from av.video.reformatter import VideoReformatter

from vidshadow.image import ColorSpec, Orientation, PlanarImage, fit_size
from vidshadow.media.linear import LinearPixels, create_srgb_video
from vidshadow.media.pixel_formats import (
    BT709,
    LIMITED,
    LUMA_COEFFICIENTS,
    TRANSFERS,
    copy_properties,
    get_color_matrix,
    get_format_info,
    get_planes,
    is_full_range,
)

PLANAR_FORMAT_PATTERN = re.compile(r"(yuv[aj]?4\d\dp|gbra?p|gray)(\d+le)?")


@dataclass(frozen=True)
class Frame:
    video: av.VideoFrame
    """The pixels, color tags and side data. Its own timestamps are not used."""
    track_index: int
    """The index of its stream in the input."""
    timestamp: Fraction
    """Seconds from the start of the input, whatever the time range and the output."""
    duration: Fraction
    pixel_aspect: float
    orientation: Orientation
    is_preroll: bool = False
    """Whether the frame precedes the time range. Writers ignore such frames."""
    linear: LinearPixels | None = None
    """The pixels of a floating-point input, of which `video` is the editable proxy."""

    @property
    def time(self) -> float:
        return float(self.timestamp)

    @property
    def width(self) -> int:
        return self.video.width

    @property
    def height(self) -> int:
        return self.video.height

    def shift_time(self, seconds: float | Fraction) -> Self:
        return replace(self, timestamp=self.timestamp + Fraction(seconds))

    def make_writable_planar(self) -> tuple[Self, PlanarImage]:
        """Return this frame in a writable planar format, and an image that views its planes."""
        video = self.convert_to_planar()
        # Without this, edits would change the decoder's reference frames.
        video.make_writable()
        format_info = get_format_info(video)
        color = ColorSpec(
            format_info.bits,
            None if format_info.is_rgb or format_info.is_gray else LUMA_COEFFICIENTS[get_color_matrix(video)],
            is_full_range(video),
            TRANSFERS.get(video.color_trc, "sdr"),
        )
        image = PlanarImage(
            get_planes(video)[:3], color, format_info.chroma_shifts, self.orientation, self.pixel_aspect
        )
        return replace(self, video=video), image

    def copy(self) -> Self:
        """Return a planar copy with its own pixels. It has the color tags, but no side data or field order."""
        source = self.convert_to_planar()
        video = av.VideoFrame(source.width, source.height, source.format.name)
        copy_properties(source, video)
        for target, plane in zip(get_planes(video), get_planes(source), strict=True):
            target[:] = plane
        return replace(self, video=video)

    def to_rgb_array(self, max_side: int | None = None, order: str = "rgb") -> np.ndarray:
        """Return (H, W, C) uint8 pixels in display orientation. `order` is "rgb", "bgr" or "rgba"."""
        video = self.get_integer_video()
        # The frame's own reformatter is not thread-safe.
        scaled = VideoReformatter().reformat(
            video,
            *fit_size(video.width * self.pixel_aspect, video.height, max_side),
            order if len(order) == 4 else f"{order}24",
            src_colorspace=get_color_matrix(video),
            interpolation="BILINEAR" if max_side is None else "AREA",
            threads=1,
        )
        upright = self.orientation.to_display(scaled.to_ndarray().transpose(2, 0, 1))
        return np.ascontiguousarray(upright.transpose(1, 2, 0))

    def convert_to_yuv420p(self) -> Self:
        """Return the frame in 4:2:0, which all players accept. Frames of more than 8 bits are returned unchanged."""
        format_info = get_format_info(self.video)
        if format_info.bits > 8 or (format_info.chroma_shifts == (1, 1) and not format_info.has_alpha):
            return self
        matrix = BT709 if format_info.is_rgb else get_color_matrix(self.video)
        video = VideoReformatter().reformat(
            self.video, format="yuv420p", dst_colorspace=matrix, dst_color_range=LIMITED
        )
        return replace(self, video=video)

    def get_integer_video(self) -> av.VideoFrame:
        """Return `video`, or for a floating-point input its edited pixels in sRGB."""
        return create_srgb_video(self.linear.apply_edit(get_planes(self.video))) if self.linear else self.video

    def convert_to_planar(self) -> av.VideoFrame:
        """Return `video`, converted if it does not have one plane per component."""
        video = self.video
        if PLANAR_FORMAT_PATTERN.fullmatch(video.format.name):
            return video
        name = get_format_info(video).planar_name
        return VideoReformatter().reformat(video, format=name, dst_color_range=video.color_range)


@dataclass(frozen=True)
class StreamPacket:
    """A packet of an audio, subtitle, data or cover art stream. It stays valid after its reader is closed."""

    stream_index: int
    timestamp: Fraction | None
    """Seconds from the start of the input."""
    duration: Fraction
    data: bytes
    is_keyframe: bool = True
    side_data: tuple[PacketSideData, ...] = ()

    def shift_time(self, seconds: float | Fraction) -> Self:
        return self if self.timestamp is None else replace(self, timestamp=self.timestamp + Fraction(seconds))

    def to_av_packet(self, time_base: Fraction) -> av.Packet:
        packet: av.Packet = av.Packet(self.data)
        packet.time_base, packet.is_keyframe = time_base, self.is_keyframe
        packet.pts = packet.dts = None if self.timestamp is None else round(self.timestamp / time_base)
        packet.duration = round(self.duration / time_base)
        for side_data in self.side_data:
            packet.set_sidedata(side_data)
        return packet
