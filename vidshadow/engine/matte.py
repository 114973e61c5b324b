"""Stateless operations on the matte: which shadows to keep, and the coefficients of its guided upsampling."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.engine.filters import (
    blend_maps,
    blur_map,
    compute_local_range,
    dilate_map,
    downsample_map,
    linear_step,
    upsample_map,
)
from vidshadow.engine.state import GROUND_CHANNEL, StepOptions
from vidshadow.models.color import compute_luma
from vidshadow.models.grid import AFFINE_STRIDE, PATCH_SIZE
from vidshadow.models.residual import Residual, relight_planes

MIN_MATTE = 0.004
WEAK_REGION_RANGE = 0.2, 0.45
WEAK_OBJECT_REGION_RANGE = 0.72, 0.88
"""Inside a large object, such as a face, the matte must be stronger."""

OBJECT_ATTENUATION_RANGE = 0.33, 0.43
"""The shadow there must also take this much of the luma somewhere nearby. Less is the skin's own tone and shading."""

EDGE_NOISE = 0.012
"""Luma detail below this amplitude is texture, and does not move the matte."""

EXPLAINED_VARIANCE_RANGE = 0.1, 0.35
"""An edge goes from soft to hard between these fractions of the luma detail's variance that the matte explains."""

DETAIL_POWER_RANGE = 0.009, 0.028
"""The same for the power of that detail. A perfect step has about 0.1, and a penumbra of 7 pixels 0.006."""


def suppress_weak_regions(frame: Tensor, residual: Residual, object_mask: Tensor) -> Tensor:
    """Return the matte, scaled to 0 where its local maximum is weak. A penumbra is always near an umbra, and is kept.

    `frame` is at stride 4.
    """
    matte, depth, offset = residual
    half_matte, luma = downsample_map(matte, 2), compute_luma(frame)
    local_max = blur_map(dilate_map(F.max_pool2d(half_matte, 2), 9), 3)
    relit = relight_planes(luma, downsample_map(half_matte, 2), depth[:, :1], offset[:, :1])
    attenuation = downsample_map(1 - (luma + 0.05) / (relit.relu() + 0.05), 2)
    is_deep = linear_step(blur_map(dilate_map(attenuation, 9), 3), *OBJECT_ATTENUATION_RANGE)
    object_weight = linear_step(local_max, *WEAK_OBJECT_REGION_RANGE) * upsample_map(is_deep, 2)
    is_inside_object = linear_step(blur_map(downsample_map(object_mask, 2), 9), 0.5, 0.9)
    weight = blend_maps(linear_step(local_max, *WEAK_REGION_RANGE), object_weight, is_inside_object)
    return zero_faint_matte(matte * upsample_map(weight, 4))


def zero_faint_matte(matte: Tensor) -> Tensor:
    return matte * (matte > MIN_MATTE).float()


def restrict_matte(frame: Tensor, context: Tensor, matte: Tensor, plate: Tensor, options: Tensor) -> tuple[Tensor]:
    """Apply the options `ground_only` and `moving_only` to `matte`."""
    flags = StepOptions(*options.split(1))
    # The patch at a shadow's contact point mostly holds its caster, so ground in an adjacent patch counts too.
    ground = context[:, GROUND_CHANNEL, None].sigmoid()
    ground = torch.maximum(F.max_pool2d(ground, (1, 3), 1, (0, 1)), F.max_pool2d(ground, (3, 1), 1, (1, 0)))
    not_ground = upsample_map(linear_step(ground, 0.55, 0.3), PATCH_SIZE // 2)
    ratio = (compute_luma(frame) + 0.02) / (compute_luma(plate[:, :3]) + 0.02)
    not_moving = linear_step(dilate_map(blur_map((1 - ratio) * plate[:, 3:], 3), 3), 0.08, 0.04)
    return (matte * upsample_map((1 - flags.ground_only * not_ground) * (1 - flags.moving_only * not_moving), 2),)


def fit_matte_coefficients(luma: Tensor, matte: Tensor, depth: Tensor, offset: Tensor, options: Tensor) -> Tensor:
    """Return the matte as a local linear function of `luma`, to be evaluated at full size: intercept, then slope.

    Across a hard edge, luma gives each pixel's shaded fraction more exactly than the network does. An edge is hard
    where the details of the matte and of luma are correlated. A penumbra has little detail, and ink or a shoe has
    detail that the matte lacks, so there the slope is 0 and the matte is only interpolated.
    """
    maps = torch.cat([matte, luma], 1)
    means = blur_map(downsample_map(maps, 2), 3)
    matte_detail, luma_detail = (details := maps - upsample_map(means, 2)).split(1, 1)
    mean_matte, mean_luma = means.split(1, 1)
    covariance, variance = blur_map(downsample_map(details * luma_detail, 2), 3).split(1, 1)
    depth, offset = upsample_map(torch.cat([depth[:, :1], offset[:, :1]], 1), AFFINE_STRIDE // 2).split(1, 1)
    luma_drop = ((mean_luma * depth + offset) / (1 - mean_matte * depth)).clamp(min=0.03)
    explained = -covariance * luma_drop / (variance + EDGE_NOISE**2)
    hardness = linear_step(explained, *EXPLAINED_VARIANCE_RANGE) * linear_step(
        -covariance / luma_drop, *DETAIL_POWER_RANGE
    )
    hardness, slope = (upsample_map(torch.cat([hardness, -hardness / luma_drop], 1), 2) * (matte > 0).float()).split(
        1, 1
    )
    matte = torch.minimum((matte - hardness * matte_detail + slope * luma_detail).relu(), dilate_map(matte, 5))
    # Following luma flattens texture, so at full size the slope is confined to the edge itself.
    slope = slope * linear_step(compute_local_range(matte), 0.1, 0.3) * StepOptions(*options.split(1)).guided_upsampling
    return torch.cat([matte - slope * luma, slope], 1)
