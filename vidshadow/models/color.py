"""Color space conversions of (B, 3, H, W) tensors. RGB is gamma-encoded sRGB in 0..1."""

import torch
from torch import Tensor

LINEAR_RGB_TO_XYZ = ((0.433953, 0.376219, 0.189828), (0.212671, 0.715160, 0.072169), (0.017758, 0.109477, 0.872765))
"""XYZ is divided by the D65 white point."""

XYZ_TO_LINEAR_RGB = ((3.079933, -1.537150, -0.542782), (-0.921235, 1.875990, 0.045244), (0.052890, -0.204041, 1.151152))
LAB_DELTA = 6 / 29


def compute_luma(image: Tensor) -> Tensor:
    """Return the (B, 1, H, W) BT.601 luma of an RGB `image`."""
    red, green, blue = image.chunk(3, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def rgb_to_ycbcr(image: Tensor) -> Tensor:
    """Return BT.601 Y in 0..1, and Cb and Cr in -0.5..0.5."""
    luma = compute_luma(image)
    return torch.cat([luma, (image[:, 2:] - luma) / 1.772, (image[:, :1] - luma) / 1.402], 1)


def ycbcr_to_rgb(planes: Tensor) -> Tensor:
    luma, cb, cr = planes.chunk(3, 1)
    return torch.cat([luma + 1.402 * cr, luma - 0.344136 * cb - 0.714136 * cr, luma + 1.772 * cb], 1)


def rgb_to_lab(image: Tensor) -> Tensor:
    """Return CIE Lab scaled to about -1..1, as S3R-Net takes it."""
    linear = torch.where(image > 0.04045, ((image.clamp(min=0.04045) + 0.055) / 1.055) ** 2.4, image / 12.92)
    xyz = apply_matrix(LINEAR_RGB_TO_XYZ, linear)
    x, y, z = torch.where(
        xyz > LAB_DELTA**3, xyz.clamp(min=LAB_DELTA**3) ** (1 / 3), xyz / (3 * LAB_DELTA**2) + 4 / 29
    ).chunk(3, 1)
    return torch.cat([(116 * y - 16) / 50 - 1, (500 * (x - y) + 0.5) / 127.5, (200 * (y - z) + 0.5) / 127.5], 1)


def lab_to_rgb(lab: Tensor) -> Tensor:
    lightness, a, b = lab.chunk(3, 1)
    y = (50 * lightness + 66) / 116
    root = torch.cat([y + (127.5 * a - 0.5) / 500, y, y - (127.5 * b - 0.5) / 200], 1)
    linear = apply_matrix(
        XYZ_TO_LINEAR_RGB, torch.where(root > LAB_DELTA, root**3, 3 * LAB_DELTA**2 * (root - 4 / 29))
    ).clamp(0, 1)
    return torch.where(linear > 0.0031308, 1.055 * linear.clamp(min=0.0031308) ** (1 / 2.4) - 0.055, 12.92 * linear)


def apply_matrix(matrix: tuple[tuple[float, float, float], ...], tensor: Tensor) -> Tensor:
    # Not a matrix product, which mixed precision would round to eight bits.
    plane0, plane1, plane2 = tensor.chunk(3, 1)
    return torch.cat([a * plane0 + b * plane1 + c * plane2 for a, b, c in matrix], 1)
