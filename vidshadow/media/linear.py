"""Linear, unbounded pixels (OpenEXR), and their conversion to and from integer code values.

The engine edits a 16-bit PQ proxy with BT.2020 primaries, in which 1.0 is reference white. Only the proxy's change
is added to the original floats, so unedited pixels stay bit-exact, including negative and very bright ones.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import av
import numpy as np

from vidshadow.image import Transfer
from vidshadow.media.pixel_formats import FULL, RGB, TRANSFERS, convert_pixel_format, get_format_info, get_planes

LINEAR_SUFFIXES = (".exr", ".hdr", ".pfm")
REFERENCE_WHITE_NITS = 203
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]], np.float32)
BT2020_TO_BT709 = np.linalg.inv(BT709_TO_BT2020)
PQ_M1, PQ_M2, PQ_C1, PQ_C2, PQ_C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
BT709_PRIMARIES, BT2020_PRIMARIES = 1, 9
LINEAR_TRANSFER, SRGB_TRANSFER, PQ_TRANSFER = 8, 13, 16


@dataclass(frozen=True)
class LinearPixels:
    """The unedited pixels of a floating-point image."""

    values: np.ndarray
    """(3 or 4, H, W) float32 RGB with BT.709 primaries, premultiplied by the optional alpha plane."""
    proxy: np.ndarray
    """(3, H, W) uint16 PQ code values of `values`."""
    is_half: bool

    @classmethod
    def from_video(cls, video: av.VideoFrame) -> Self:
        is_half, format_info = "f16" in video.format.name, get_format_info(video)
        dtype = np.float16 if is_half else np.float32
        if format_info.is_gray:
            component_count = 1 + format_info.has_alpha
            rows = np.asarray(video.planes[0]).view(dtype).reshape(video.height, -1)
            gray, *alpha = (rows[:, index::component_count][:, : video.width] for index in range(component_count))
            values = np.array([gray, gray, gray, *alpha], np.float32)
        else:
            values = np.array(get_planes(video, dtype), np.float32)
        finite = np.nan_to_num(values[:3], posinf=1e6, neginf=0)
        return cls(values, _to_uint16(_encode_pq(np.einsum("oc,chw->ohw", BT709_TO_BT2020, finite))), is_half)

    def create_proxy_video(self) -> av.VideoFrame:
        return _create_video([*self.proxy, *_to_uint16(self.values[3:])], BT2020_PRIMARIES, PQ_TRANSFER)

    def apply_edit(self, planes: Sequence[np.ndarray]) -> np.ndarray:
        """Return a copy of `values` plus the linear difference between the first three `planes` and `proxy`."""
        edited, values = np.array(planes[:3]), self.values.copy()
        is_changed = (edited != self.proxy).any(0)
        after, before = (
            _decode_transfer(codes[:, is_changed] / np.float32(65535), "pq") for codes in (edited, self.proxy)
        )
        values[:3, is_changed] += after - before
        return values

    def premultiply_edit(self, planes: Sequence[np.ndarray], alpha: np.ndarray) -> Self:
        """Return the pixels of `apply_edit(planes)`, premultiplied by a new (H, W) uint8 `alpha`."""
        opacity = alpha / np.float32(255)
        return replace(self, values=np.array([*self.apply_edit(planes)[:3] * opacity, opacity]))


def has_float_samples(video: av.VideoFrame) -> bool:
    return bool(re.search("f(16|32)le$", video.format.name))


def create_float_video(values: np.ndarray) -> av.VideoFrame:
    """Return a float32 frame of (3 or 4, H, W) linear `values`."""
    return _create_video(list(values), BT709_PRIMARIES, LINEAR_TRANSFER)


def encode_srgb(values: np.ndarray) -> np.ndarray:
    """Convert linear premultiplied (3 or 4, H, W) `values` to uint16 sRGB with straight alpha, clipping at 1."""
    rgb = values[:3] if len(values) == 3 else values[:3] / np.where(values[3] > 0, values[3], 1)
    rgb = np.nan_to_num(rgb).clip(0, 1)
    return _to_uint16(
        np.concatenate([np.where(rgb <= 0.0031308, 12.92 * rgb, 1.055 * rgb ** (1 / 2.4) - 0.055), values[3:]])
    )


def create_srgb_video(values: np.ndarray) -> av.VideoFrame:
    return _create_video(list(encode_srgb(values)), BT709_PRIMARIES, SRGB_TRANSFER)


def linearize_video(video: av.VideoFrame) -> np.ndarray:
    """Return an integer frame as linear premultiplied (3 or 4, H, W) values."""
    name = "gbrap16le" if get_format_info(video).has_alpha else "gbrp16le"
    if get_format_info(video).is_rgb and get_format_info(video).bits == 8:
        name = name.removesuffix("16le")  # swscale does not widen 255 to exactly 65535.
    return linearize_planes(get_planes(convert_pixel_format(video, name)), TRANSFERS.get(video.color_trc, "sdr"))


def linearize_planes(planes: Sequence[np.ndarray], transfer: Transfer = "sdr") -> np.ndarray:
    """Return uint8 or uint16 R, G, B and optional straight alpha `planes` as linear premultiplied values."""
    values = np.array(planes, np.float32) / np.iinfo(planes[0].dtype).max
    values[:3] = _decode_transfer(values[:3], transfer) * (values[3] if len(values) == 4 else 1)
    return values


def _decode_transfer(codes: np.ndarray, transfer: Transfer) -> np.ndarray:
    """Convert (3, ...) code values in 0..1 to linear BT.709, with reference white at 1 (ITU-R BT.2100 for HDR)."""
    if transfer == "sdr":
        return np.where(codes <= 0.04045, codes / 12.92, ((codes + 0.055) / 1.055) ** 2.4)
    if transfer == "pq":
        power = codes ** (1 / PQ_M2)
        nits = 10000 * (np.maximum(power - PQ_C1, 0) / (PQ_C2 - PQ_C3 * power)) ** (1 / PQ_M1)
    else:
        scene = np.where(codes <= 0.5, codes**2 / 3, (np.exp((codes - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    return np.einsum("oc,c...->o...", BT2020_TO_BT709, nits / REFERENCE_WHITE_NITS)


def _encode_pq(values: np.ndarray) -> np.ndarray:
    power = (values * (REFERENCE_WHITE_NITS / 10000)).clip(0, 1) ** PQ_M1
    return ((PQ_C1 + PQ_C2 * power) / (1 + PQ_C3 * power)) ** PQ_M2


def _to_uint16(values: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(values).clip(0, 1) * 65535 + 0.5).astype(np.uint16)


def _create_video(planes: list[np.ndarray], primaries: int, transfer: int) -> av.VideoFrame:
    height, width = planes[0].shape
    name = ("gbrap" if len(planes) == 4 else "gbrp") + ("16le" if planes[0].dtype == np.uint16 else "f32le")
    video = av.VideoFrame(width, height, name)
    video.colorspace, video.color_range, video.color_primaries, video.color_trc = RGB, FULL, primaries, transfer
    for target, plane in zip(get_planes(video, planes[0].dtype.type), planes, strict=True):
        target[:] = plane
    return video
