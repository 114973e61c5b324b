"""The engine's image type: planes of integer code values, with their color description and orientation."""

import functools
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

Transfer = Literal["sdr", "pq", "hlg"]

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
"""The BT.601 luma weights, used for edges and motion regardless of the frame's own matrix."""


@dataclass(frozen=True)
class ColorSpec:
    """How code values map to non-linear RGB in 0..1."""

    bits: int = 8
    luma_coefficients: tuple[float, float] | None = None
    """The matrix's Kr and Kb; None for RGB or gray planes."""
    full_range: bool = True
    transfer: Transfer = "sdr"

    @property
    def max_code_value(self) -> int:
        return (1 << self.bits) - 1

    @functools.cache  # noqa: B019 (there are only a few distinct instances)
    def get_rgb_matrix(self, plane_count: int) -> np.ndarray:
        """Return the (3, 4) affine map from three code values to RGB. With one plane, columns 1 and 2 are zero."""
        unit = 1 << self.bits >> 8
        black, luma, chroma = (
            (0, self.max_code_value, self.max_code_value) if self.full_range else (16 * unit, 219 * unit, 224 * unit)
        )
        if plane_count == 1:
            linear, zero = np.array([[1 / luma, 0, 0]] * 3), [black, 0, 0]
        elif self.luma_coefficients is None:
            linear, zero = np.eye(3) / luma, [black] * 3
        else:
            red, blue = self.luma_coefficients
            y = np.array([red, 1 - red - blue, blue])
            to_yuv = [y * luma, ([0, 0, 1] - y) * chroma / (2 - 2 * blue), ([1, 0, 0] - y) * chroma / (2 - 2 * red)]
            linear, zero = np.linalg.inv(to_yuv), [black, 128 * unit, 128 * unit]
        return np.column_stack([linear, -linear @ zero]).astype(np.float32)


@dataclass(frozen=True)
class Orientation:
    """The transform from storage to display orientation: an optional transposition, then the flips."""

    transposed: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @classmethod
    def from_exif(cls, code: int) -> Self:
        return cls(code in (5, 6, 7, 8), code in (2, 3, 6, 7), code in (3, 4, 7, 8))

    def to_display(self, array: np.ndarray) -> np.ndarray:
        """Return a view of (..., H, W) `array` in display orientation."""
        return self._flip_axes(array.swapaxes(-1, -2) if self.transposed else array)

    def to_storage(self, array: np.ndarray) -> np.ndarray:
        array = self._flip_axes(array)
        return array.swapaxes(-1, -2) if self.transposed else array

    def _flip_axes(self, array: np.ndarray) -> np.ndarray:
        return array[..., :: -1 if self.flip_vertical else 1, :: -1 if self.flip_horizontal else 1]


@dataclass(frozen=True)
class PlanarImage:
    planes: tuple[np.ndarray, ...]
    """Y, U and V; or R, G and B; or gray alone. Each is 2-D uint8 or uint16, writable, with contiguous rows.

    On a GPU they are torch tensors.
    """
    color: ColorSpec = ColorSpec()
    chroma_shifts: tuple[int, int] = (0, 0)
    """Log2 of the vertical and horizontal chroma subsampling."""
    orientation: Orientation = Orientation()
    pixel_aspect: float = 1

    @property
    def aspect(self) -> float:
        """The display aspect ratio, width over height."""
        height, width = self.planes[0].shape
        stored = width * self.pixel_aspect / height
        return 1 / stored if self.orientation.transposed else stored

    def get_luma_levels(self) -> np.ndarray:
        """Return (H, W) float32 luma, scaled to 8-bit code values."""
        is_rgb = len(self.planes) == 3 and self.color.luma_coefficients is None
        luma = np.dstack(self.planes) @ LUMA_WEIGHTS if is_rgb else self.planes[0]
        return (luma / 2 ** (self.color.bits - 8)).astype(np.float32)


def fit_size(width: float, height: float, max_side: int | None) -> tuple[int, int]:
    """Return (width, height), scaled down if a side exceeds `max_side`."""
    scale = min(max_side / max(width, height), 1) if max_side else 1
    return max(round(width * scale), 1), max(round(height * scale), 1)
