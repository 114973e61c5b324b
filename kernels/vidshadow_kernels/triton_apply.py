"""Applying a residual on a GPU."""

# Triton reads a kernel's annotations as its own types, and has none for a block of lanes.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vidshadow_kernels import sample_format as limits
from vidshadow_kernels.sample_format import SampleFormat
from vidshadow_kernels.triton_support import clamp_value, compute_grid, get_layout_arguments, load_codes

MIN_MATTE, MIN_TRANSMITTANCE = tl.constexpr(limits.MIN_MATTE), tl.constexpr(limits.MIN_TRANSMITTANCE)


def apply_residual(
    planes: Sequence[torch.Tensor],
    sample_format: SampleFormat,
    matte_coefficients: torch.Tensor,
    depth: torch.Tensor,
    offset: torch.Tensor,
    strength: float,
    editable_mask: torch.Tensor | None,
    matte_output: torch.Tensor | None,
) -> None:
    if matte_output is not None and not matte_output.is_contiguous():
        raise ValueError(f"matte_output must be contiguous, got strides {matte_output.stride()}")
    planes = sample_format.order_planes(planes)[: len(planes)]
    apply_kernel[compute_grid(planes[-1].numel())](
        *(planes[0], planes[len(planes) // 2], planes[-1]),
        None if editable_mask is None else editable_mask.contiguous(),
        matte_output,
        *(maps.contiguous() for maps in (matte_coefficients, depth, offset)),
        *(*matte_coefficients.shape[1:], *depth.shape[1:], strength, *sample_format.compute_coefficients()),
        IS_RGB=sample_format.is_rgb,
        **get_layout_arguments(planes, sample_format),
    )


@triton.jit
def _get_neighbors(index, size, map_size):
    """Return the two map indices around `index` of `size`, and the interpolation weight of the second."""
    position = tl.maximum((index + 0.5) * map_size / size - 0.5, 0.0)
    first = tl.minimum(position.to(tl.int32), map_size - 1)
    return first, tl.minimum(first + 1, map_size - 1), position - first


@triton.jit
def _sample_bilinear(maps, channel, map_height, map_width, y, x, height, width):
    top, bottom, weight_y = _get_neighbors(y, height, map_height)
    left, right, weight_x = _get_neighbors(x, width, map_width)
    top_row = maps + (channel * map_height + top) * map_width
    bottom_row = maps + (channel * map_height + bottom) * map_width
    upper = tl.load(top_row + left) * (1 - weight_x) + tl.load(top_row + right) * weight_x
    lower = tl.load(bottom_row + left) * (1 - weight_x) + tl.load(bottom_row + right) * weight_x
    return upper + (lower - upper) * weight_y


@triton.jit
def _compute_delta(value, matte, depth_maps, offset_maps, channel, map_height, map_width, y, x, height, width):
    """Return `(value + matte * offset) / (1 - matte * depth) - value`."""
    depth = matte * _sample_bilinear(depth_maps, channel, map_height, map_width, y, x, height, width)
    offset = matte * _sample_bilinear(offset_maps, channel, map_height, map_width, y, x, height, width)
    return (value * depth + offset) / tl.maximum(1 - depth, MIN_TRANSMITTANCE)


@triton.jit
def _store_codes(pointer, value, mask, max_code_value, PADDING_BITS: tl.constexpr):
    codes = (clamp_value(value, 0.0, max_code_value) + 0.5).to(tl.int32) << PADDING_BITS
    tl.store(pointer, codes.to(pointer.dtype.element_ty), mask)


@triton.jit
def apply_kernel(
    base_plane, u_plane, v_plane, editable_mask, matte_output, matte_maps, depth, offset,
    matte_height, matte_width, map_height, map_width, strength,
    black, chroma_center, max_code_value, y_base, y_u, y_v, cb_u, cb_v, cr_u, cr_v, u_cb, u_cr, v_cb, v_cr,
    height, width, pitch, chroma_pitch, CHROMA_STRIDE: tl.constexpr, SHIFT_Y: tl.constexpr, SHIFT_X: tl.constexpr,
    PADDING_BITS: tl.constexpr, HAS_CHROMA: tl.constexpr, BLOCK_SIZE: tl.constexpr, IS_RGB: tl.constexpr,
):  # fmt: skip
    """Process one chroma sample per lane along axis 0, and the pixels that share it along axis 1.

    The coefficients from `black` on are the fields of `YCbCrCoefficients`.
    """
    chroma_height, chroma_width = ((height - 1) >> SHIFT_Y) + 1, ((width - 1) >> SHIFT_X) + 1
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    chroma_y, chroma_x = index // chroma_width, index % chroma_width
    chroma_index = chroma_y * chroma_pitch + chroma_x * CHROMA_STRIDE
    pixel = tl.arange(0, 1 << (SHIFT_Y + SHIFT_X))[None, :]
    y, x = (chroma_y << SHIFT_Y) + (pixel >> SHIFT_X), (chroma_x << SHIFT_X) + pixel % (1 << SHIFT_X)
    is_valid = (y < height) & (x < width)

    base = load_codes(base_plane + y * pitch + x, is_valid, PADDING_BITS)
    luma = (base - black) * y_base
    if HAS_CHROMA:
        u_codes = load_codes(u_plane + chroma_index, chroma_y < chroma_height, PADDING_BITS)
        v_codes = load_codes(v_plane + chroma_index, chroma_y < chroma_height, PADDING_BITS)
        if IS_RGB:
            u, v = u_codes - base, v_codes - base
        else:
            u, v = u_codes - chroma_center, v_codes - chroma_center
        luma += y_u * u + y_v * v

    matte = _sample_bilinear(matte_maps, 0, matte_height, matte_width, y, x, height, width)
    matte += _sample_bilinear(matte_maps, 1, matte_height, matte_width, y, x, height, width) * luma
    matte = tl.where(is_valid & (matte > MIN_MATTE), tl.minimum(matte, 1.0), 0.0)
    if editable_mask is not None:
        matte *= load_codes(editable_mask + y * width + x, is_valid, 0) / 255
    if matte_output is not None:
        tl.store(matte_output + y * width + x, (matte * 255 + 0.999).to(tl.int32).to(tl.uint8), is_valid)

    headroom = tl.maximum(1 - luma, 0.0)
    luma_delta = _compute_delta(luma, matte, depth, offset, 0, map_height, map_width, y, x, height, width)
    luma_delta = tl.minimum(clamp_value(luma_delta, 0.0, headroom) * strength, headroom)
    if HAS_CHROMA:
        mean_matte = tl.sum(matte, 1)[:, None] / tl.maximum(tl.sum(is_valid.to(tl.float32), 1)[:, None], 1.0)
        cb_delta = strength * _compute_delta(
            cb_u * u + cb_v * v, mean_matte, depth, offset, 1,
            map_height, map_width, chroma_y, chroma_x, chroma_height, chroma_width,
        )  # fmt: skip
        cr_delta = strength * _compute_delta(
            cr_u * u + cr_v * v, mean_matte, depth, offset, 2,
            map_height, map_width, chroma_y, chroma_x, chroma_height, chroma_width,
        )  # fmt: skip
        u_delta, v_delta = u_cb * cb_delta + u_cr * cr_delta, v_cb * cb_delta + v_cr * cr_delta
        luma_delta -= y_u * u_delta + y_v * v_delta
    base_delta = luma_delta / y_base
    if IS_RGB:
        u_delta += base_delta
        v_delta += base_delta
    else:
        # The frame's own luma, whose matrix may not be BT.601, has the same limits as Y.
        base_delta = tl.maximum(tl.minimum(base_delta, black + 1 / y_base - base), 0.0)

    _store_codes(base_plane + y * pitch + x, base + base_delta, matte > 0, max_code_value, PADDING_BITS)
    if HAS_CHROMA:
        _store_codes(u_plane + chroma_index, u_codes + u_delta, mean_matte > 0, max_code_value, PADDING_BITS)
        _store_codes(v_plane + chroma_index, v_codes + v_delta, mean_matte > 0, max_code_value, PADDING_BITS)
