"""Downscaling on a GPU."""

# Triton reads a kernel's annotations as its own types, and has none for a block of lanes.
# mypy: allow-untyped-defs

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vidshadow_kernels.sample_format import SampleFormat
from vidshadow_kernels.triton_support import clamp_value, compute_grid, get_layout_arguments, load_codes


def downscale_to_rgb(
    planes: Sequence[torch.Tensor], sample_format: SampleFormat, shape: tuple[int, int]
) -> torch.Tensor:
    rgb = planes[0].new_empty((3, *shape), dtype=torch.float32)
    # The matrix is passed as scalars, so that a launch uploads nothing.
    downscale_kernel[compute_grid(shape[0] * shape[1])](
        *(planes[0], planes[len(planes) // 2], planes[-1], rgb, *shape),
        *sample_format.rgb_matrix.ravel().tolist(),
        STEP_Y=math.ceil(planes[0].shape[0] / shape[0]),
        STEP_X=math.ceil(planes[0].shape[1] / shape[1]),
        **get_layout_arguments(planes, sample_format),
    )
    return rgb


@triton.jit
def _get_window(index, input_size, output_size, SHIFT: tl.constexpr):
    """Return the start and stop of output `index`'s box filter, in the samples of a plane subsampled by `SHIFT`."""
    step = input_size / output_size / (1 << SHIFT)
    window_size = tl.maximum(step, 1.0)
    start = (index + 0.5) * step - window_size / 2
    return tl.maximum(start, 0.0), tl.minimum(start + window_size, ((input_size + (1 << SHIFT) - 1) >> SHIFT) * 1.0)


@triton.jit
def _compute_area_mean(
    plane, pitch, stride, output_y, output_x, height, width, output_height, output_width,
    SHIFT_Y: tl.constexpr, SHIFT_X: tl.constexpr, STEP_Y: tl.constexpr, STEP_X: tl.constexpr,
    PADDING_BITS: tl.constexpr,
):  # fmt: skip
    top, bottom = _get_window(output_y, height, output_height, SHIFT_Y)
    left, right = _get_window(output_x, width, output_width, SHIFT_X)
    total = tl.zeros_like(top)
    for tap_y in range(((STEP_Y - 1) >> SHIFT_Y) + 2):
        y = top.to(tl.int32) + tap_y
        weight_y = tl.minimum(y + 1.0, bottom) - tl.maximum(y * 1.0, top)
        for tap_x in range(((STEP_X - 1) >> SHIFT_X) + 2):
            x = left.to(tl.int32) + tap_x
            weight_x = tl.minimum(x + 1.0, right) - tl.maximum(x * 1.0, left)
            codes = load_codes(plane + y * pitch + x * stride, (weight_y > 0) & (weight_x > 0), PADDING_BITS)
            total += weight_y * weight_x * codes
    return total / ((bottom - top) * (right - left))


@triton.jit
def downscale_kernel(
    plane0, plane1, plane2, rgb, output_height, output_width,
    red0, red1, red2, red_bias, green0, green1, green2, green_bias, blue0, blue1, blue2, blue_bias,
    height, width, pitch, chroma_pitch, CHROMA_STRIDE: tl.constexpr, SHIFT_Y: tl.constexpr, SHIFT_X: tl.constexpr,
    PADDING_BITS: tl.constexpr, HAS_CHROMA: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    STEP_Y: tl.constexpr, STEP_X: tl.constexpr,
):  # fmt: skip
    """Compute one output pixel per lane. `STEP_Y` and `STEP_X` are the scale factors, rounded up."""
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    pixel_count = output_height * output_width
    is_valid = index < pixel_count
    y, x = tl.where(is_valid, index // output_width, 0), index % output_width
    mean0 = _compute_area_mean(
        plane0, pitch, 1, y, x, height, width, output_height, output_width, 0, 0, STEP_Y, STEP_X, PADDING_BITS
    )
    mean1, mean2 = mean0, mean0
    if HAS_CHROMA:
        mean1 = _compute_area_mean(
            plane1, chroma_pitch, CHROMA_STRIDE, y, x, height, width, output_height, output_width,
            SHIFT_Y, SHIFT_X, STEP_Y, STEP_X, PADDING_BITS,
        )  # fmt: skip
        mean2 = _compute_area_mean(
            plane2, chroma_pitch, CHROMA_STRIDE, y, x, height, width, output_height, output_width,
            SHIFT_Y, SHIFT_X, STEP_Y, STEP_X, PADDING_BITS,
        )  # fmt: skip
    red = red0 * mean0 + red1 * mean1 + red2 * mean2 + red_bias
    green = green0 * mean0 + green1 * mean1 + green2 * mean2 + green_bias
    blue = blue0 * mean0 + blue1 * mean1 + blue2 * mean2 + blue_bias
    tl.store(rgb + index, clamp_value(red, 0.0, 1.0), is_valid)
    tl.store(rgb + pixel_count + index, clamp_value(green, 0.0, 1.0), is_valid)
    tl.store(rgb + 2 * pixel_count + index, clamp_value(blue, 0.0, 1.0), is_valid)
