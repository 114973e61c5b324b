"""The two operations on full-size planes: Numba kernels for NumPy arrays, Triton kernels for torch tensors.

`planes` are Y, Cb and Cr; or R, G and B; or one grey plane. Each is a 2-D uint8 or uint16 array with contiguous rows
and any row padding. Tensors may also be NV12 or P010, with Cb and Cr as strided views of the interleaved plane. All
arrays of one call are of the same type and on the same device, in storage orientation.
"""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from vidshadow_kernels.sample_format import SampleFormat

__all__ = ["SampleFormat", "apply_residual", "downscale_to_rgb"]


def downscale_to_rgb(planes: Sequence[Any], sample_format: SampleFormat, shape: tuple[int, int]) -> Any:
    """Return (3, *shape) float32 RGB in 0..1: area means, or linear interpolation where `shape` is the larger."""
    return _import_kernel("downscale", planes[0]).downscale_to_rgb(planes, sample_format, shape)


def apply_residual(
    planes: Sequence[Any],
    sample_format: SampleFormat,
    matte_coefficients: Any,
    depth: Any,
    offset: Any,
    strength: float = 1,
    editable_mask: Any = None,
    matte_output: Any = None,
) -> None:
    """Upsample a residual bilinearly and apply it to `planes` in place. Samples whose matte is 0 stay bit-exact.

    Each of BT.601 Y, Cb and Cr becomes `(plane + matte * offset) / (1 - matte * depth)`, and `strength` scales that
    change. Y never decreases and is limited to white. A subsampled chroma sample uses the mean matte of its pixels.

    matte_coefficients  (2, h, w) float32. The full-size matte is `[0] + [1] * Y`, clamped to 0..1.
    depth, offset       (3, h', w') float32, for Y, Cb and Cr
    editable_mask       (H, W) uint8 factor on the matte, where 255 is 1
    matte_output        (H, W) zero-filled uint8 that receives the matte, rounded up
    """
    for name, mask in (("editable_mask", editable_mask), ("matte_output", matte_output)):
        if mask is not None and mask.shape != planes[0].shape:
            raise ValueError(f"{name} has shape {tuple(mask.shape)}, expected {tuple(planes[0].shape)}")
    _import_kernel("apply", planes[0]).apply_residual(
        planes, sample_format, matte_coefficients, depth, offset, float(strength), editable_mask, matte_output
    )


def _import_kernel(operation: str, plane: object) -> ModuleType:
    """Import on demand, because Triton imports torch and may not be installed."""
    return importlib.import_module(f"{__name__}.{'numba' if isinstance(plane, np.ndarray) else 'triton'}_{operation}")
