"""Pixel formats, color tags and side data of FFmpeg frames."""

import functools
import struct
from dataclasses import dataclass

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from vidshadow.image import Orientation, Transfer

# Code points of ITU-T H.273, as FFmpeg uses them.
RGB, BT709, BT601, BT2020 = 0, 1, 5, 9
LUMA_COEFFICIENTS = {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
EQUIVALENT_MATRICES = {6: BT601, 10: BT2020}
"""PyAV's reformatter ignores these keys."""
TRANSFERS: dict[int, Transfer] = {16: "pq", 18: "hlg"}
LIMITED, FULL = 1, 2


@dataclass(frozen=True)
class PixelFormatInfo:
    bits: int
    chroma_shifts: tuple[int, int]
    """Log2 of the vertical and horizontal chroma subsampling."""
    is_rgb: bool
    is_gray: bool
    has_alpha: bool

    @staticmethod
    @functools.cache
    def from_name(name: str) -> "PixelFormatInfo":
        pixel_format = av.VideoFormat(name)
        factors = 64 // pixel_format.chroma_height(64), 64 // pixel_format.chroma_width(64)
        component_count, is_rgb = len(pixel_format.components), pixel_format.is_rgb or pixel_format.has_palette
        return PixelFormatInfo(
            bits=pixel_format.components[0].bits,
            chroma_shifts=(factors[0].bit_length() - 1, factors[1].bit_length() - 1),
            is_rgb=is_rgb,
            is_gray=component_count < 3 and not is_rgb,
            has_alpha=component_count in (2, 4) or pixel_format.has_palette,
        )

    @property
    def planar_name(self) -> str:
        """The name of a format with one plane per component and at least this precision."""
        bits = next((bits for bits in (8, 10, 12) if self.bits <= bits), 16)
        if self.is_rgb or self.is_gray:
            name = "gbrap" if self.has_alpha else "gray" if self.is_gray else "gbrp"
        else:
            subsampling = {(0, 0): "444p", (1, 1): "420p"}.get(self.chroma_shifts, "422p")
            name = ("yuva" if self.has_alpha else "yuv") + subsampling
        return name if bits == 8 else f"{name}{bits}le"


def get_format_info(video: av.VideoFrame) -> PixelFormatInfo:
    return PixelFormatInfo.from_name(video.format.name)


def get_planes(video: av.VideoFrame, dtype: type | None = None) -> tuple[np.ndarray, ...]:
    """Return (H, W) views of a planar frame, in the order Y, U, V, A or R, G, B, A. `dtype` defaults to an integer."""
    format_info = get_format_info(video)
    dtype = dtype or (np.uint8 if format_info.bits <= 8 else np.uint16)
    planes: list[np.ndarray] = [
        np.asarray(plane).view(dtype).reshape(plane.height, -1)[:, : plane.width] for plane in video.planes
    ]
    return (planes[2], planes[0], planes[1], *planes[3:]) if format_info.is_rgb else tuple(planes)


def copy_properties(source: av.VideoFrame, target: av.VideoFrame) -> None:
    """Copy the color tags. Timestamps are not copied, since `Frame` holds them."""
    for name in ("colorspace", "color_range", "color_trc", "color_primaries", "chroma_location"):
        setattr(target, name, getattr(source, name))


def convert_pixel_format(video: av.VideoFrame, name: str) -> av.VideoFrame:
    """Convert `video` with its own matrix and range. The result is `video` itself if it has that format already."""
    is_full = is_full_range(video)
    return (
        VideoReformatter().reformat(
            video,
            format=name,
            src_colorspace=get_color_matrix(video),
            dst_colorspace=get_color_matrix(video),
            src_color_range=FULL if is_full else LIMITED,
            dst_color_range=FULL if is_full or PixelFormatInfo.from_name(name).is_rgb else LIMITED,
        )
        if video.format.name != name
        else video
    )


def get_color_matrix(video: av.VideoFrame) -> int:
    """Return the frame's matrix tag, or the default for its size if it has none."""
    matrix = EQUIVALENT_MATRICES.get(video.colorspace, video.colorspace)
    return matrix if matrix in LUMA_COEFFICIENTS else get_default_matrix(video)


def get_default_matrix(video: av.VideoFrame) -> int:
    """Return the matrix that players assume for untagged video of this size."""
    return BT709 if video.width >= 1280 or video.height > 576 else BT601


def is_full_range(video: av.VideoFrame) -> bool:
    format_info = get_format_info(video)
    is_full_by_default = format_info.is_gray or video.format.name.startswith("yuvj")
    return format_info.is_rgb or video.color_range == FULL or (video.color_range != LIMITED and is_full_by_default)


def unpack_side_data(video: av.VideoFrame, name: str, struct_format: str) -> tuple[int, ...] | None:
    data = video.side_data.get(name)
    return None if data is None else struct.unpack_from(struct_format, bytes(data))


def get_display_matrix(video: av.VideoFrame) -> tuple[int, ...] | None:
    return unpack_side_data(video, "DISPLAYMATRIX", "=9i")


def get_orientation(video: av.VideoFrame) -> Orientation:
    # The matrix maps a stored (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d, *_ = get_display_matrix(video) or (1, 0, 0, 0, 1)
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
