"""The meaning of a frame's code values, reduced to the scalars that the kernels take."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_MATTE = 0.002
"""A matte below half an 8-bit level is 0."""

MIN_TRANSMITTANCE = 0.01
"""The lower limit of the divisor `1 - matte * depth`."""

RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], np.array([-0.299, -0.587, 0.886]) / 1.772, np.array([0.701, -0.587, -0.114]) / 1.402]
)


class YCbCrCoefficients(NamedTuple):
    """The conversion between code values and BT.601 Y, Cb and Cr, by way of a base sample and two differences.

    For YCbCr planes, the base is luma, and u and v are the chroma codes minus `chroma_center`. For RGB planes, the
    base is G, u is B - G and v is R - G. Either way u and v are exactly 0 for a neutral pixel, and so are Cb and Cr.

        Y = y_base * (base - black) + y_u * u + y_v * v
        Cb = cb_u * u + cb_v * v        u = u_cb * Cb + u_cr * Cr
        Cr = cr_u * u + cr_v * v        v = v_cb * Cb + v_cr * Cr
    """

    black: float
    chroma_center: float
    max_code_value: float
    y_base: float
    y_u: float
    y_v: float
    cb_u: float
    cb_v: float
    cr_u: float
    cr_v: float
    u_cb: float
    u_cr: float
    v_cb: float
    v_cr: float


class SampleFormat(NamedTuple):
    rgb_matrix: np.ndarray
    """(3, 4) float32: three code values and 1 to RGB in 0..1. For one grey plane, columns 1 and 2 are zero."""
    max_code_value: int
    chroma_shifts: tuple[int, int] = (0, 0)
    """Log2 of the vertical and horizontal subsampling of the second and third planes."""

    @property
    def is_rgb(self) -> bool:
        """Whether the first plane is red, which contributes nothing to green."""
        return bool(self.rgb_matrix[1, 0] == 0)

    def order_planes[Plane](self, planes: Sequence[Plane]) -> tuple[Plane, Plane, Plane]:
        """Return the planes of the base, u and v. A grey plane is repeated; kernels then access only the first."""
        if len(planes) == 1:
            return planes[0], planes[0], planes[0]
        return (planes[1], planes[2], planes[0]) if self.is_rgb else (planes[0], planes[1], planes[2])

    def compute_coefficients(self) -> YCbCrCoefficients:
        return _compute_coefficients(tuple(self.rgb_matrix.ravel().tolist()), self.max_code_value, self.is_rgb)


@functools.cache
def _compute_coefficients(rgb_matrix: tuple[float, ...], max_code_value: int, is_rgb: bool) -> YCbCrCoefficients:
    matrix = RGB_TO_YCBCR @ np.reshape(rgb_matrix, (3, 4))
    linear = matrix[:, :3]
    black, chroma_center, _ = np.round(-np.linalg.pinv(linear) @ matrix[:, 3])
    if is_rgb:
        linear = linear @ [[1, 0, 1], [1, 0, 0], [1, 1, 0]]
    chroma = linear[1:, 1:]
    values = black, chroma_center, max_code_value, *linear[0], *chroma.ravel(), *np.linalg.pinv(chroma).ravel()
    return YCbCrCoefficients._make(map(float, values))
