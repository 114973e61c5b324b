"""The plane layout and the sample access that the Triton kernels share."""

# Triton reads a kernel's annotations as its own types, and has none for a block of lanes.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vidshadow_kernels.sample_format import SampleFormat

BLOCK_SIZE = 256
"""Lanes per program."""


def get_layout_arguments(planes: Sequence[torch.Tensor], sample_format: SampleFormat) -> dict[str, int]:
    """Return the kernel arguments that locate the samples of `planes`, whose last two must have equal strides."""
    first_plane, chroma_plane = planes[0], planes[-1]
    if first_plane.stride(1) != 1 or planes[len(planes) // 2].stride() != chroma_plane.stride():
        raise ValueError(f"unsupported plane strides {[plane.stride() for plane in planes]}")
    has_chroma = len(planes) > 1
    # Interleaved 16-bit chroma is P010 or P016, whose samples are in the high bits.
    is_msb_aligned = chroma_plane.stride(1) == 2 and chroma_plane.element_size() == 2
    return {
        "height": first_plane.shape[0],
        "width": first_plane.shape[1],
        "pitch": first_plane.stride(0),
        "chroma_pitch": chroma_plane.stride(0),
        "CHROMA_STRIDE": chroma_plane.stride(1),
        "SHIFT_Y": sample_format.chroma_shifts[0] * has_chroma,
        "SHIFT_X": sample_format.chroma_shifts[1] * has_chroma,
        "PADDING_BITS": 16 - sample_format.max_code_value.bit_length() if is_msb_aligned else 0,
        "HAS_CHROMA": has_chroma,
        "BLOCK_SIZE": BLOCK_SIZE,
    }


def compute_grid(lane_count: int) -> tuple[int]:
    return (triton.cdiv(lane_count, BLOCK_SIZE),)


@triton.jit
def load_codes(pointer, mask, PADDING_BITS: tl.constexpr):
    return (tl.load(pointer, mask, 0).to(tl.int32) >> PADDING_BITS).to(tl.float32)


@triton.jit
def clamp_value(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)
