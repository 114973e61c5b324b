"""Downscaling on the CPU: a vertical pass, a transposition and the same pass again, so that both are vectorized."""

import functools
from collections.abc import Sequence

import cv2
import numpy as np

from vidshadow_kernels.numba_support import ONE, ZERO, FlatPlane, compile_kernel, flatten_plane
from vidshadow_kernels.sample_format import SampleFormat


def downscale_to_rgb(planes: Sequence[np.ndarray], sample_format: SampleFormat, shape: tuple[int, int]) -> np.ndarray:
    resampled_planes = []
    for index, plane in enumerate(planes):
        for axis in range(2):
            # The extent in this plane's samples is fractional for the subsampled chroma of an odd size.
            extent = planes[0].shape[axis] / (1 << sample_format.chroma_shifts[axis] if index else 1)
            output = np.zeros((shape[axis], plane.shape[1]), np.float32)
            taps = _compute_taps(len(plane), extent, shape[axis])
            _resample_rows(flatten_plane(plane, is_output=False), *taps, output)
            plane = cv2.transpose(output)
        resampled_planes.append(plane.ravel())
    rgb = np.empty((3, *shape), np.float32)
    for channel, matrix_row in zip(rgb, sample_format.rgb_matrix, strict=True):
        _mix_planes(*(resampled_planes * 3)[:3], *matrix_row, channel.ravel())
    return rgb


@functools.lru_cache(32)
def _compute_taps(input_count: int, extent: float, output_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's first input index, and the box filter's weights from that index on."""
    step = extent / output_count
    window_size = max(step, 1)
    window_starts = (np.arange(output_count)[:, None] + 0.5) * step - window_size / 2
    tap_count = min(int(np.ceil(window_size)) + 1, input_count)
    first_indices = np.floor(window_starts).clip(0, input_count - tap_count).astype(np.int64)
    indices = first_indices + np.arange(tap_count)
    weights = (np.minimum(indices + 1, window_starts + window_size) - np.maximum(indices, window_starts)).clip(0)
    return first_indices.ravel(), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@compile_kernel
def _resample_rows(plane: FlatPlane, first_indices: np.ndarray, weights: np.ndarray, output: np.ndarray) -> None:
    samples, pitch = plane
    for y in range(len(output)):
        output_row = output[y]
        for tap in range(weights.shape[1]):
            weight, input_row = weights[y, tap], samples[(first_indices[y] + tap) * pitch :]
            if weight > 0:
                for x in range(len(output_row)):
                    output_row[x] += weight * np.float32(input_row[x])


@compile_kernel
def _mix_planes(
    plane0: np.ndarray, plane1: np.ndarray, plane2: np.ndarray,
    weight0: np.float32, weight1: np.float32, weight2: np.float32, bias: np.float32, output: np.ndarray,
) -> None:  # fmt: skip
    for x in range(len(output)):
        output[x] = min(max(weight0 * plane0[x] + weight1 * plane1[x] + weight2 * plane2[x] + bias, ZERO), ONE)
