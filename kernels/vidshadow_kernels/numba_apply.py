"""Applying a residual on the CPU.

OpenCV upsamples the maps horizontally. The kernel interpolates between their rows, and visits only the columns in which
the matte can be non-zero. Each inner loop writes one contiguous row, which is what lets LLVM vectorize it.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from vidshadow_kernels.numba_support import (
    HALF,
    ONE,
    ZERO,
    FlatPlane,
    compile_kernel,
    compile_subroutine,
    flatten_plane,
)
from vidshadow_kernels.sample_format import MIN_MATTE, MIN_TRANSMITTANCE, SampleFormat

EMPTY_MASK = np.zeros((0, 0), np.uint8)

RowPair = tuple[np.ndarray, np.ndarray, np.float32]
"""Two adjacent rows of a map, and the interpolation weight of the second."""


def apply_residual(
    planes: Sequence[np.ndarray],
    sample_format: SampleFormat,
    matte_coefficients: np.ndarray,
    depth: np.ndarray,
    offset: np.ndarray,
    strength: float,
    editable_mask: np.ndarray | None,
    matte_output: np.ndarray | None,
) -> None:
    is_active = (matte_coefficients[0] != 0) | (matte_coefficients[1] != 0)
    if not is_active.any():
        return
    ordered_planes = sample_format.order_planes(planes)
    (height, width), (chroma_height, chroma_width) = ordered_planes[0].shape, ordered_planes[1].shape
    shift_y, shift_x = sample_format.chroma_shifts if len(planes) > 1 else (0, 0)
    coefficients = sample_format.compute_coefficients()
    _apply_rows(
        *(flatten_plane(plane, is_output=True) for plane in ordered_planes),
        flatten_plane(EMPTY_MASK if editable_mask is None else editable_mask, is_output=False),
        flatten_plane(EMPTY_MASK if matte_output is None else matte_output, is_output=True),
        _upsample_columns(matte_coefficients, width),
        _upsample_columns(np.stack([depth[0], offset[0]]), width),
        _upsample_columns(np.stack([depth[1], offset[1], depth[2], offset[2]]), chroma_width),
        _find_column_ranges(is_active, height, width, shift_y, shift_x),
        np.empty((8 + (2 << shift_y), width + (1 << shift_x)), np.float32),
        *(height, chroma_height, shift_y, shift_x, len(planes) > 1, sample_format.is_rgb),
        coefficients._make(map(np.float32, coefficients)),  # type: ignore[call-arg, arg-type]
        np.float32(strength),
    )


def _upsample_columns(maps: np.ndarray, width: int) -> np.ndarray:
    rows = np.ascontiguousarray(maps, np.float32).reshape(-1, maps.shape[2])
    return cv2.resize(rows, (width, len(rows)), interpolation=cv2.INTER_LINEAR).reshape(len(maps), -1, width)


def _find_column_ranges(is_active: np.ndarray, height: int, width: int, shift_y: int, shift_x: int) -> np.ndarray:
    """Return, per chroma row, the start and stop of the pixel columns that active map entries can influence."""
    row_count, column_count = is_active.shape
    scale = width / column_count
    starts = (np.maximum(is_active.argmax(1) - 1, 0) * scale).astype(np.int64) >> shift_x << shift_x
    stops = ((column_count + 1 - is_active[:, ::-1].argmax(1)) * scale).astype(np.int64)
    stops = np.minimum(((stops >> shift_x) + 1) << shift_x, width)
    # The stops are negated, so that the union of ranges is their minimum.
    ranges = np.where(is_active.any(1), [starts, -stops], [[width], [0]])
    upper_rows = np.maximum((np.arange(height) + 0.5) * row_count / height - 0.5, 0).astype(np.int64)
    ranges = np.minimum(ranges[:, upper_rows], ranges[:, np.minimum(upper_rows + 1, row_count - 1)])
    return np.ascontiguousarray(np.abs(np.minimum.reduceat(ranges, np.arange(0, height, 1 << shift_y), axis=1)))


@compile_kernel
def _apply_rows(
    base_plane: FlatPlane, u_plane: FlatPlane, v_plane: FlatPlane, editable_mask: FlatPlane, matte_output: FlatPlane,
    matte_maps: np.ndarray, luma_maps: np.ndarray, chroma_maps: np.ndarray, column_ranges: np.ndarray,
    buffers: np.ndarray, height: int, chroma_height: int, shift_y: int, shift_x: int, has_chroma: bool, is_rgb: bool,
    color: Any, strength: np.float32,
) -> None:  # fmt: skip
    """Process one chroma row at a time, with the pixel rows that share it. `color` is a `YCbCrCoefficients`."""
    u, v, mean_matte, cb_delta, cr_delta = buffers[0], buffers[1], buffers[2], buffers[3], buffers[4]
    chroma_row, pixel_row, base_delta = buffers[5], buffers[6], buffers[7]
    lumas, mattes = buffers[8 : 8 + (1 << shift_y)], buffers[8 + (1 << shift_y) :]
    code_range = ONE / color.y_base
    for chroma_y in range(chroma_height):
        start = column_ranges[0, chroma_y]
        pixel_count = column_ranges[1, chroma_y] - start
        if pixel_count <= 0:
            continue
        chroma_start, chroma_count = start >> shift_x, ((pixel_count - 1) >> shift_x) + 1
        top = chroma_y << shift_y
        row_count = min(1 << shift_y, height - top)
        base_codes = base_plane[0][top * base_plane[1] + start :]
        u_codes = u_plane[0][chroma_y * u_plane[1] + chroma_start :]
        v_codes = v_plane[0][chroma_y * v_plane[1] + chroma_start :]

        # A grey plane is its own u and v plane, so the RGB differences are 0.
        _load_differences(u_codes, base_codes, is_rgb or not has_chroma, color.chroma_center, chroma_count, u)
        _load_differences(v_codes, base_codes, is_rgb or not has_chroma, color.chroma_center, chroma_count, v)
        _mix_rows(u, v, color.y_u, color.y_v, chroma_count, chroma_row)
        _repeat_samples(chroma_row, shift_x, chroma_count, pixel_row)
        for row in range(row_count):
            y, luma, matte = top + row, lumas[row], mattes[row]
            codes = base_codes[row * base_plane[1] :]
            for x in range(pixel_count):
                luma[x] = (np.float32(codes[x]) - color.black) * color.y_base + pixel_row[x]
            _compute_matte(_get_row_pairs(matte_maps, y, height, start), luma, pixel_count, matte)
            if len(editable_mask[0]):
                factors = editable_mask[0][y * editable_mask[1] + start :]
                for x in range(pixel_count):
                    matte[x] *= np.float32(factors[x]) * np.float32(1 / 255)
            if len(matte_output[0]):
                matte_codes = matte_output[0][y * matte_output[1] + start :]
                for x in range(pixel_count):
                    matte_codes[x] = np.int32(matte[x] * np.float32(255) + np.float32(0.999))

        if has_chroma:
            _average_blocks(mattes, row_count, shift_x, pixel_count, pixel_row, mean_matte)
            _mix_rows(u, v, color.cb_u, color.cb_v, chroma_count, chroma_row)
            maps = _get_row_pairs(chroma_maps, chroma_y, chroma_height, chroma_start)
            _compute_delta(maps, chroma_row, mean_matte, chroma_count, cb_delta)
            _mix_rows(u, v, color.cr_u, color.cr_v, chroma_count, chroma_row)
            maps = _get_row_pairs(chroma_maps[2:], chroma_y, chroma_height, chroma_start)
            _compute_delta(maps, chroma_row, mean_matte, chroma_count, cr_delta)
            # From here on, u and v hold their changes, and pixel_row the change in Y that those cause.
            _mix_rows(cb_delta, cr_delta, color.u_cb * strength, color.u_cr * strength, chroma_count, u)
            _mix_rows(cb_delta, cr_delta, color.v_cb * strength, color.v_cr * strength, chroma_count, v)
            _mix_rows(u, v, color.y_u, color.y_v, chroma_count, chroma_row)
            _repeat_samples(chroma_row, shift_x, chroma_count, pixel_row)

        for row in range(row_count):
            luma, matte, codes = lumas[row], mattes[row], base_codes[row * base_plane[1] :]
            _compute_delta(_get_row_pairs(luma_maps, top + row, height, start), luma, matte, pixel_count, base_delta)
            for x in range(pixel_count):
                headroom = max(ONE - luma[x], ZERO)
                luma_delta = min(min(max(base_delta[x], ZERO), headroom) * strength, headroom)
                delta = (luma_delta - pixel_row[x]) * code_range
                base_delta[x] = delta if matte[x] > ZERO else ZERO
            if not is_rgb:
                # The frame's own luma, whose matrix may not be BT.601, has the same limits as Y.
                for x in range(pixel_count):
                    base_delta[x] = max(min(base_delta[x], color.black + code_range - np.float32(codes[x])), ZERO)
            _add_to_codes(base_delta, color.max_code_value, pixel_count, codes)

        if is_rgb:
            for x in range(pixel_count):
                u[x] += base_delta[x]
                v[x] += base_delta[x]
        if has_chroma:
            _add_to_codes(u, color.max_code_value, chroma_count, u_codes)
            _add_to_codes(v, color.max_code_value, chroma_count, v_codes)


@compile_subroutine
def _get_row_pairs(maps: np.ndarray, y: int, height: int, start: int) -> tuple[RowPair, RowPair]:
    """Return the rows of `maps[0]` and `maps[1]` around row `y` of `height`, from column `start` on."""
    position = max((y + 0.5) * maps.shape[1] / height - 0.5, 0.0)
    upper = int(position)
    lower, weight = min(upper + 1, maps.shape[1] - 1), np.float32(position - upper)
    return (
        (maps[0, upper, start:], maps[0, lower, start:], weight),
        (maps[1, upper, start:], maps[1, lower, start:], weight),
    )


@compile_subroutine
def _load_differences(
    codes: np.ndarray, base_codes: np.ndarray, subtracts_base: bool, center: np.float32, length: int, output: np.ndarray
) -> None:
    for x in range(length):
        output[x] = np.float32(codes[x]) - (np.float32(base_codes[x]) if subtracts_base else center)


@compile_subroutine
def _mix_rows(
    row0: np.ndarray, row1: np.ndarray, weight0: np.float32, weight1: np.float32, length: int, output: np.ndarray
) -> None:
    for x in range(length):
        output[x] = weight0 * row0[x] + weight1 * row1[x]


@compile_subroutine
def _repeat_samples(row: np.ndarray, shift: int, length: int, output: np.ndarray) -> None:
    """Write each of `length` samples `2 ** shift` times. The common shifts have loops that vectorize."""
    if shift == 0:
        for x in range(length):
            output[x] = row[x]
    elif shift == 1:
        for x in range(length):
            output[2 * x] = output[2 * x + 1] = row[x]
    else:
        for x in range(length << shift):
            output[x] = row[x >> shift]


@compile_subroutine
def _average_blocks(
    rows: np.ndarray, row_count: int, shift: int, length: int, column_means: np.ndarray, output: np.ndarray
) -> None:
    """Write the means of blocks of `row_count` rows by `2 ** shift` columns. The last block may be narrower."""
    # Chroma is subsampled by at most 2 rows, except in 4:1:0.
    scale, first_row, last_row = ONE / np.float32(row_count), rows[0], rows[row_count - 1]
    _mix_rows(first_row, last_row, scale, scale if row_count > 1 else ZERO, length, column_means)
    for index in range(1, row_count - 1):
        _mix_rows(column_means, rows[index], ONE, scale, length, column_means)
    vectorized_count = length >> shift if shift < 2 else 0
    if shift == 0:
        _repeat_samples(column_means, shift, length, output)
    else:
        for x in range(vectorized_count):
            output[x] = (column_means[2 * x] + column_means[2 * x + 1]) * HALF
    for block in range(vectorized_count, ((length - 1) >> shift) + 1):
        start, stop, total = block << shift, min((block + 1) << shift, length), ZERO
        for x in range(start, stop):
            total += column_means[x]
        output[block] = total / np.float32(stop - start)


@compile_subroutine
def _compute_matte(maps: tuple[RowPair, RowPair], luma: np.ndarray, length: int, output: np.ndarray) -> None:
    (base0, base1, weight), (slope0, slope1, _) = maps
    for x in range(length):
        matte = base0[x] + (base1[x] - base0[x]) * weight + (slope0[x] + (slope1[x] - slope0[x]) * weight) * luma[x]
        output[x] = min(matte, ONE) if matte > np.float32(MIN_MATTE) else ZERO


@compile_subroutine
def _compute_delta(
    maps: tuple[RowPair, RowPair], values: np.ndarray, matte: np.ndarray, length: int, output: np.ndarray
) -> None:
    """Write `(values + matte * offset) / (1 - matte * depth) - values`, for `maps` of depth and offset."""
    (depth0, depth1, weight), (offset0, offset1, _) = maps
    for x in range(length):
        depth = matte[x] * (depth0[x] + (depth1[x] - depth0[x]) * weight)
        offset = matte[x] * (offset0[x] + (offset1[x] - offset0[x]) * weight)
        output[x] = (values[x] * depth + offset) / max(ONE - depth, np.float32(MIN_TRANSMITTANCE))


@compile_subroutine
def _add_to_codes(delta: np.ndarray, max_code_value: np.float32, length: int, codes: np.ndarray) -> None:
    for x in range(length):
        codes[x] = np.int32(min(max(np.float32(codes[x]) + delta[x], ZERO), max_code_value) + HALF)
