"""Functions that build output frames from input frames. Each accepts a video frame or a still image."""

from dataclasses import replace
from typing import overload

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from vidshadow.image import Orientation
from vidshadow.media.frames import Frame
from vidshadow.media.images import StillImage
from vidshadow.media.linear import LinearPixels
from vidshadow.media.pixel_formats import FULL, convert_pixel_format, get_format_info, get_planes


@overload
def create_matte_frame(like: Frame, matte: np.ndarray | None = None) -> tuple[Frame, np.ndarray]: ...
@overload
def create_matte_frame(like: StillImage, matte: np.ndarray | None = None) -> tuple[StillImage, np.ndarray]: ...
def create_matte_frame(
    like: Frame | StillImage, matte: np.ndarray | None = None
) -> tuple[Frame | StillImage, np.ndarray]:
    """Return a gray frame with the size, time and orientation of `like`, and its (H, W) uint8 plane.

    The plane is in storage orientation, and holds a copy of `matte` or zeros.
    """
    if isinstance(like, StillImage):
        plane = np.zeros(like.planes[0].shape, np.uint8) if matte is None else matte.copy()
        metadata = {key: value for key, value in like.metadata.items() if key == "exif"}
        return StillImage((plane,), orientation=like.orientation, metadata=metadata), plane
    video = av.VideoFrame(like.width, like.height, "gray")
    video.color_range = FULL
    (plane,) = get_planes(video)
    plane[:] = 0 if matte is None else matte
    return replace(like, video=video, linear=None), plane


@overload
def create_side_by_side(left: Frame, right: Frame) -> Frame: ...
@overload
def create_side_by_side(left: StillImage, right: StillImage) -> StillImage: ...
def create_side_by_side(left: Frame | StillImage, right: Frame | StillImage) -> Frame | StillImage:
    """Return two versions of one frame next to each other in display orientation, with the properties of `right`."""
    orientation, linear = right.orientation, right.linear
    if linear:
        values, proxy = (_concatenate_planes(orientation, planes, planes) for planes in (linear.values, linear.proxy))
        linear = LinearPixels(values, proxy, linear.is_half)
    if isinstance(left, StillImage) and isinstance(right, StillImage):
        alpha, cmyk = (None if p is None else _concatenate_planes(orientation, p, p) for p in (right.alpha, right.cmyk))
        planes = tuple(_concatenate_planes(orientation, *pair) for pair in zip(left.planes, right.planes, strict=True))
        return replace(right, planes=planes, alpha=alpha, cmyk=cmyk, linear=linear)

    assert isinstance(left, Frame) and isinstance(right, Frame)
    halves = [frame.convert_to_planar() for frame in (left, right)]
    vertical_shift, horizontal_shift = get_format_info(halves[1]).chroma_shifts
    width, height = right.width, right.height
    # Each half starts on a chroma sample.
    if orientation.transposed:
        height = 2 * (-(-height >> vertical_shift) << vertical_shift)
    else:
        width = 2 * (-(-width >> horizontal_shift) << horizontal_shift)
    # Scaling is the only way to allocate a frame with the same side data and field order.
    video = VideoReformatter().reformat(halves[1], width, height, interpolation="POINT", threads=1)
    for index, half in enumerate(halves):
        for target, plane in zip(get_planes(video), get_planes(half), strict=True):
            target, plane = orientation.to_display(target), orientation.to_display(plane)
            start = target.shape[1] // 2 * index
            target[:, start : start + plane.shape[1]] = plane
    return replace(right, video=video, linear=linear)


@overload
def attach_alpha(frame: Frame, alpha: np.ndarray) -> Frame: ...
@overload
def attach_alpha(frame: StillImage, alpha: np.ndarray) -> StillImage: ...
def attach_alpha(frame: Frame | StillImage, alpha: np.ndarray) -> Frame | StillImage:
    """Return a copy of `frame` with `alpha`, which is (H, W) uint8 straight alpha in storage orientation."""
    if isinstance(frame, StillImage):
        scaled_alpha = alpha if frame.planes[0].dtype == np.uint8 else alpha * np.uint16(257)
        linear = frame.linear and frame.linear.premultiply_edit(frame.planes, alpha)
        planes = tuple(linear.proxy) if linear else frame.copy().planes
        return replace(frame, planes=planes, alpha=scaled_alpha, cmyk=None, linear=linear)
    if frame.linear:
        linear = frame.linear.premultiply_edit(get_planes(frame.video), alpha)
        return replace(frame, video=linear.create_proxy_video(), linear=linear)
    name = replace(get_format_info(frame.video), chroma_shifts=(0, 0), has_alpha=True).planar_name
    video = frame.copy().video if frame.video.format.name == name else convert_pixel_format(frame.video, name)
    max_code_value = (1 << get_format_info(video).bits) - 1
    get_planes(video)[3][:] = alpha if max_code_value == 255 else (alpha * np.uint32(max_code_value) + 127) // 255
    return replace(frame, video=video)


def _concatenate_planes(orientation: Orientation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    combined = np.concatenate([orientation.to_display(left), orientation.to_display(right)], -1)
    return np.ascontiguousarray(orientation.to_storage(combined))
