"""Corrects the generator's residual where the plate gives the lit color under a moving shadow.

The generator says where a shadow is, but often misjudges its depth and color. Where the frame is darker than a lit
plate, the residual is solved so that the result has the plate's luma and its local mean chroma.
"""

import torch
from torch import Tensor

from vidshadow.engine.filters import (
    blend_maps,
    blur_map,
    compute_channel_max,
    compute_mean,
    dilate_map,
    downsample_map,
    erode_map,
    linear_step,
    upsample_map,
)
from vidshadow.engine.state import GROUND_CHANNEL
from vidshadow.models.color import rgb_to_ycbcr
from vidshadow.models.residual import relight_planes

STATIC_MATTE_RANGE = 0.05, 0.3
"""The plate goes from lit to shaded between these values of its own matte."""

CONFIDENT_MATTE_RANGE = 0.3, 0.7
CERTAIN_MATTE_RANGE = 0.5, 0.7
"""Where an object may be, only a matte this strong is completed."""

WEAK_MATTE_RANGE = 0.01, 0.05
"""Beside a weak matte, the shadow is completed only where the attenuation is like that of the confident shadows."""

OBJECT_RANGE = 0.3, 0.6
WALL_OBJECT_BIAS = 0.3
"""The object mask spills onto a caster's shadow on a wall, and no foot is at risk there."""

GROUND_DROP_RANGE = 0.06, 0.2
"""A drop of the ground probability below the plate's also suggests an object."""

TOO_DARK_RANGE = 2.0, 3.0
"""In standard deviations above the mean attenuation of the confident shadows."""

OFF_COLOR_RANGE = 0.15, 0.3
IN_SHADE_RATIO_RANGE = 0.5, 0.3
"""A pixel this much darker than all of a static ground shadow nearby is an object: the sun is already blocked."""

BRIGHTER_RANGE = 0.3, 0.5
"""In log green. A region this much brighter than the plate's static shadow is an object, or is lit now."""

DEEP_ATTENUATION_RANGE = 0.9, 1.15
"""In log green: about a third of the lit level."""

CONFIRMATION_SECONDS = 0.4
ATTENUATION_SECONDS = 2.0
CHROMA_DEPTH = -4.0
"""At a full matte, the result has one fifth of the frame's own chroma detail and noise."""

HEADROOM = 1.15
"""The offset is fitted this much too large, so that the matte can complete the darkest pixels too."""


def correct_with_plate(
    frame: Tensor,
    context: Tensor,
    matte: Tensor,
    depth: Tensor,
    offset: Tensor,
    object_mask: Tensor,
    plate: Tensor,
    plate_labels: Tensor,
    attenuation: Tensor,
    deep_seconds: Tensor,
    elapsed: Tensor,
) -> tuple[Tensor, ...]:
    """Return the corrected matte, depth and offset, and the next `attenuation` and `deep_seconds`.

    `frame`, `matte` and the plate are at stride 2. Without a plate, the residual is unchanged.
    """
    plate, valid = plate.split([3, 1], 1)
    plate_ground, plate_matte = plate_labels.split(1, 1)
    frame_planes, plate_planes = rgb_to_ycbcr(frame), rgb_to_ycbcr(plate)
    frame_luma, plate_luma = frame_planes[:, :1], plate_planes[:, :1]
    is_shaded = valid * linear_step(plate_matte, *STATIC_MATTE_RANGE)
    log_ratio = ((plate + 0.03) / (frame + 0.03)).log()
    is_darker = linear_step(log_ratio[:, 1:2], 0.04, 0.1) * (valid - is_shaded)
    objects = linear_step(object_mask - WALL_OBJECT_BIAS * linear_step(plate_ground, 0.3, 0.1), *OBJECT_RANGE)

    is_unconfirmed, deep_seconds = _find_unconfirmed_shadows(log_ratio[:, 1:2] * valid, matte, deep_seconds, elapsed)
    is_unconfirmed = is_unconfirmed * upsample_map(
        linear_step(dilate_map(blur_map(downsample_map(objects, 8), 3), 3), 0.7, 0.4), 8
    )
    objects = torch.maximum(objects, is_unconfirmed)

    has_plate = (compute_mean(valid) > 0).float()
    weight = linear_step(matte, 0.6, 0.9) * is_darker * (1.01 - objects)
    sums = compute_mean(torch.cat([log_ratio, log_ratio[:, 1:2] * log_ratio[:, 1:2], valid], 1) * weight)
    attenuation = attenuation * torch.exp(-elapsed * has_plate / ATTENUATION_SECONDS) + sums * elapsed
    strength, too_dark, off_color = _compare_attenuation(log_ratio, attenuation)

    in_shade = linear_step((frame_luma + 0.03) / (erode_map(plate_luma, 7) + 0.03), *IN_SHADE_RATIO_RANGE)
    in_shade = in_shade * valid * linear_step(torch.minimum(plate_matte, plate_ground), 0.5, 0.8)
    brightening = blur_map(downsample_map(-log_ratio[:, 1:2] * is_shaded, 2), 3)
    is_brighter = upsample_map(dilate_map(linear_step(brightening, *BRIGHTER_RANGE), 3), 2)
    kept_matte = matte * (1 - torch.maximum(torch.maximum(blur_map(in_shade, 3), is_brighter), is_unconfirmed))
    ground_drop = plate_ground - upsample_map(context[:, GROUND_CHANNEL, None].sigmoid(), 8)
    is_vacant = 1 - torch.maximum(linear_step(ground_drop, *GROUND_DROP_RANGE), objects)
    confident = linear_step(kept_matte, *CONFIDENT_MATTE_RANGE) * is_darker * (1 - objects)
    confident = confident * torch.maximum(is_vacant, linear_step(kept_matte, *CERTAIN_MATTE_RANGE))
    # Weights without an object head give a zero mask. Nothing then keeps the matte off objects, so it does not grow.
    has_object_mask = (compute_mean(object_mask) > 1e-4).float()
    # A shadow continues up a wall beside its caster, where the generator often misses it.
    is_near_shadow = upsample_map(dilate_map(linear_step(downsample_map(confident, 4), 0.1, 0.3), 21), 4)
    is_continuation = is_near_shadow * linear_step(plate_ground, 0.6, 0.3) * linear_step(strength, 0.6, 0.8)
    hinted = torch.maximum(linear_step(dilate_map(kept_matte, 5), *WEAK_MATTE_RANGE), is_continuation)
    hinted = hinted * is_darker * is_vacant
    # Beyond the matte itself, a slightly misaligned joint or a penumbra must not count as a shadow.
    local_ratio = (frame_luma + 0.03) / (erode_map(plate_luma, 3) + 0.03)
    is_umbra = linear_step(strength, 0.4, 0.7) * linear_step(local_ratio, 0.9, 0.75)
    hinted = hinted * torch.maximum(linear_step(kept_matte, 0.05, 0.15), is_umbra)
    hinted = hinted * (1 - torch.maximum(too_dark, off_color)) * has_object_mask

    weight = torch.maximum(confident * kept_matte, hinted * linear_step(strength, 0.5, 1))
    new_depth, new_offset = _fit_affine(frame_planes, plate_planes, weight, depth, offset)
    luma_parameters = upsample_map(torch.cat([depth[:, :1], offset[:, :1], new_offset[:, :1]], 1), 2)
    luma_depth, old_luma_offset, luma_offset = luma_parameters.split(1, 1)
    target = relight_planes(frame_luma, kept_matte, luma_depth, old_luma_offset)
    target = blend_maps(target, plate_luma, torch.maximum(hinted, confident))
    target = blend_maps(target, torch.minimum(target, plate_luma), is_darker)
    solved = ((target - frame_luma) / (luma_depth * target + luma_offset).clamp(min=1e-3)).clamp(0.0, 1.0)
    matte = blend_maps(matte * (1 - is_unconfirmed), solved, dilate_map(valid, 5))
    return matte, new_depth, new_offset, attenuation, deep_seconds


def _find_unconfirmed_shadows(
    log_ratio: Tensor, matte: Tensor, seconds: Tensor, elapsed: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the deep, wide shadows that have only just appeared, and the next `seconds` for which there was one.

    The first part of a dark vehicle to enter the frame looks like such a shadow, until enough of it is in view.
    """
    is_deep = downsample_map(linear_step(log_ratio, *DEEP_ATTENUATION_RANGE) * linear_step(matte, 0.05, 0.3), 2)
    core = linear_step(blur_map(is_deep, 5), 0.7, 0.85)
    is_present = (core.amax((2, 3), keepdim=True) > 0.5).float()
    seconds = (seconds + elapsed * (2 * is_present - 1)).clamp(0.0, 2 * CONFIRMATION_SECONDS)
    is_new = linear_step(seconds, 1.5 * CONFIRMATION_SECONDS, CONFIRMATION_SECONDS)
    return upsample_map(dilate_map(core, 11), 2) * linear_step(log_ratio, 0.1, 0.3) * is_new, seconds


def _compare_attenuation(log_ratio: Tensor, attenuation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `log_ratio` as a multiple of the mean attenuation, and masks of where it is too dark or off color."""
    mean, mean_square = (attenuation[:, :4] / (attenuation[:, 4:] + 1e-9)).split([3, 1], 1)
    green = mean[:, 1:2]
    deviation = (mean_square - green * green).relu().sqrt() + 0.1 * green + 1e-3
    components = log_ratio * (mean / ((mean * mean).sum(1, keepdim=True) + 1e-3))
    strength = components[:, :1] + components[:, 1:2] + components[:, 2:]
    too_dark = linear_step((log_ratio[:, 1:2] - green) / deviation, *TOO_DARK_RANGE)
    return strength, too_dark, linear_step(compute_channel_max((log_ratio - strength * mean).abs()), *OFF_COLOR_RANGE)


def _fit_affine(frame: Tensor, plate: Tensor, weight: Tensor, depth: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Return the depth and offset that map the local weighted mean of the YCbCr `frame` to that of `plate`."""
    sums = blur_map(downsample_map(torch.cat([frame, plate, torch.ones_like(weight)], 1) * weight, 2), 3)
    mean_frame, mean_plate = (sums[:, :6] / (sums[:, 6:] + 1e-6)).split(3, 1)
    coverage = linear_step(sums[:, 6:], 0, 0.1)
    lift = HEADROOM * (mean_plate - mean_frame)
    luma_error = lift[:, :1] - depth[:, :1] * mean_plate[:, :1] - offset[:, :1]
    luma_offset = offset[:, :1] + coverage * luma_error.relu()
    chroma_depth = depth[:, 1:] + coverage * (CHROMA_DEPTH - depth[:, 1:])
    chroma_offset = blend_maps(offset[:, 1:], lift[:, 1:] - CHROMA_DEPTH * mean_plate[:, 1:], coverage)
    return torch.cat([depth[:, :1], chroma_depth], 1), torch.cat([luma_offset, chroma_offset], 1)
