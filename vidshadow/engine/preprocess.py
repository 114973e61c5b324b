"""Creates a frame's working image: small, upright RGB with square pixels."""

import numpy as np
from vidshadow_kernels import SampleFormat, downscale_to_rgb

from vidshadow.engine.state import Array
from vidshadow.image import Orientation, PlanarImage
from vidshadow.models.grid import compute_working_size


def create_working_image(image: PlanarImage, patch_count: int) -> Array:
    """Return (1, 3, H, W) float32 RGB in 0..1, in the transfer function and on the device of `image`."""
    width, height = compute_working_size(image.aspect, patch_count)
    orientation = image.orientation
    shape = (width, height) if orientation.transposed else (height, width)
    stored = downscale_to_rgb(image.planes, get_sample_format(image), shape)[None]
    upright = _flip_axes(stored.swapaxes(-1, -2) if orientation.transposed else stored, orientation)
    return np.ascontiguousarray(upright) if isinstance(upright, np.ndarray) else upright.contiguous()


def orient_for_storage(maps: Array, orientation: Orientation) -> Array:
    """Return upright (..., H, W) `maps` in storage orientation."""
    flipped = _flip_axes(maps, orientation)
    return flipped.swapaxes(-1, -2) if orientation.transposed else flipped


def get_sample_format(image: PlanarImage) -> SampleFormat:
    return SampleFormat(image.color.get_rgb_matrix(len(image.planes)), image.color.max_code_value, image.chroma_shifts)


def _flip_axes(maps: Array, orientation: Orientation) -> Array:
    """Tensors have no negative strides, which `Orientation`'s own methods use."""
    axes = tuple(axis for axis, flips in ((-2, orientation.flip_vertical), (-1, orientation.flip_horizontal)) if flips)
    if not axes:
        return maps
    return np.flip(maps, axes) if isinstance(maps, np.ndarray) else maps.flip(axes)
