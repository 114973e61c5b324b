"""The residual in plain torch: the definition that training differentiates and the kernels are tested against.

Each plane of Y, Cb and Cr becomes `(plane + matte * offset) / (1 - matte * depth)`, which is the identity where the
matte is 0. The matte carries the edges; depth and offset are smooth. A negative chroma depth takes the chroma gain
towards 0, so that the color comes from the offset and the codec's chroma noise is not amplified.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.models.color import compute_luma, rgb_to_ycbcr, ycbcr_to_rgb

MAX_DEPTH = 0.9
MIN_CHROMA_DEPTH = -8.0
MIN_FITTED_ATTENUATION = 0.04
MONOCHROME_CHROMA_RANGE = 0.0005, 0.003
"""Mean absolute chroma at which an image counts as monochrome, and as fully colored."""


class Residual(NamedTuple):
    matte: Tensor
    """(B, 1, H, W) in 0..1."""
    depth: Tensor
    """(B, 3, H / AFFINE_STRIDE, W / AFFINE_STRIDE), for Y, Cb and Cr."""
    offset: Tensor
    """The same shape as `depth`."""


def relight_planes(planes: Tensor, matte: Tensor, depth: Tensor, offset: Tensor) -> Tensor:
    """Apply the residual's formula to tensors of one resolution."""
    return (planes + matte * offset) / (1 - matte * depth)


def relight_rgb(image: Tensor, residual: Residual) -> Tensor:
    """Apply `residual` to the (B, 3, H, W) RGB `image` at the matte's resolution. The result is not clamped."""
    affine = F.interpolate(torch.cat([residual.depth, residual.offset], 1), size=image.shape[2:], mode="bilinear")
    planes = rgb_to_ycbcr(image)
    return image + ycbcr_to_rgb(relight_planes(planes, residual.matte, *affine.chunk(2, 1)) - planes)


def logit_to_matte(logit: Tensor) -> Tensor:
    """Return a sigmoid that reaches exactly 0, so that lit pixels are unchanged."""
    return (torch.sigmoid(logit) * 1.04 - 0.04).clamp(min=0)


def convert_rgb_affine(relit: Tensor, rgb_depth: Tensor, rgb_offset: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, 1, h, w) depth and (B, 3, h, w) YCbCr offset that give `relit`, as the RGB parameters do."""
    depth = compute_luma(rgb_depth)
    return depth, rgb_to_ycbcr((rgb_depth - depth) * relit + rgb_offset)


def preserve_monochrome(offset: Tensor, image: Tensor) -> Tensor:
    """Zero the chroma planes of `offset` if the RGB `image` is monochrome, so that its output is too."""
    low, high = MONOCHROME_CHROMA_RANGE
    mean_chroma = rgb_to_ycbcr(image)[:, 1:].abs().mean((1, 2, 3), keepdim=True)
    return torch.cat([offset[:, :1], offset[:, 1:] * ((mean_chroma - low) / (high - low)).clamp(0.0, 1.0)], 1)


def fit_residual(image: Tensor, target: Tensor, affine_size: list[int]) -> Residual:
    """Return the residual that best turns the RGB `image` into `target`, an image-to-image model's output.

    The matte is the attenuation relative to its local maximum. Darkening and faint changes are discarded.
    """

    def compute_local_mean(tensor: Tensor) -> Tensor:
        pooled = F.interpolate(F.avg_pool2d(tensor, 2), size=affine_size, mode="bilinear")
        return F.avg_pool2d(pooled, 5, 1, 2)

    delta = target - image
    attenuation = F.avg_pool2d((delta.mean(1, keepdim=True) / (target.mean(1, keepdim=True) + 0.05)), 3, 1, 1)
    attenuation = torch.minimum(attenuation, 2 * (attenuation - MIN_FITTED_ATTENUATION)).clamp(min=0)
    local_max = F.avg_pool2d(F.max_pool2d(F.max_pool2d(attenuation, 4), 5, 1, 2), 3, 1, 1, count_include_pad=False)
    matte = (attenuation / (F.interpolate(local_max, size=image.shape[2:], mode="bilinear") + 0.01)).clamp(max=1)

    # Local least squares for delta = matte * (depth * target + offset), regularized to prefer depth to offset.
    weighted = matte * target
    depth_norm = compute_local_mean(weighted * weighted) + 1e-4
    offset_norm = 1.05 * compute_local_mean(matte * matte) + 1e-3
    cross_term = compute_local_mean(weighted * matte)
    depth_projection, offset_projection = compute_local_mean(weighted * delta), compute_local_mean(matte * delta)
    rgb_depth = (depth_projection - cross_term * offset_projection / offset_norm) / (
        depth_norm - cross_term * cross_term / offset_norm
    )
    rgb_depth = rgb_depth.clamp(0.0, MAX_DEPTH)
    rgb_offset = (offset_projection - cross_term * rgb_depth) / offset_norm
    small_target = F.interpolate(F.avg_pool2d(target, 2), size=affine_size, mode="bilinear")
    depth, offset = convert_rgb_affine(small_target, rgb_depth, rgb_offset)
    return Residual(matte, torch.cat([depth, depth, depth], 1), preserve_monochrome(offset, image))
