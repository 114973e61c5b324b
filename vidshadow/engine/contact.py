"""Keeps the matte off feet, hooves and tyres that the generator's object mask only nearly covers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.engine.filters import blur_map, dilate_map, downsample_map, encode_log, linear_step, upsample_map
from vidshadow.engine.state import GROUND_CHANNEL

NEAR_OBJECT_RANGE = 0.1, 0.3
"""Of the highest object probability within 8 working pixels."""

CERTAIN_OBJECT_RANGE = 0.75, 0.9
"""The same within 32 pixels, for means of 8 x 8. On a plain surface the probability can be near 0.5 everywhere."""

HUE_ERROR_RANGE = 0.08, 0.16
"""In log RGB, from the color that the ground would have at the pixel's brightness."""

MEASURABLE_HUE_RANGE = 0.1, 0.18
"""Of luma. Below it, as under a car, the sky is hidden too and the hue is mostly noise."""

PLATE_ERROR_SCALE = 0.35
"""A wall's shadow is lit by other reflections than the ground's, so its hue may differ more."""

TOO_DARK_RANGE = 1.2, 1.5
"""As a multiple of the log attenuation of the surrounding shadow."""

SOLE_OBJECT_RANGE = 0.15, 0.4
WIDE_OBJECT_RANGE = 0.55, 0.75
"""The object coverage of a row of 40 working pixels nearby. Under a wide object, shadow too is that dark."""

MIN_SHADOW_COVERAGE_RANGE = 0.0005, 0.003


def find_contact_outliers(frame: Tensor, context: Tensor, plate: Tensor, matte: Tensor, object_mask: Tensor) -> Tensor:
    """Return where a pixel beside an object is no mixture of the lit and the shadowed ground around it.

    The result and all arguments except `context` are at stride 2.
    """
    log_color = encode_log(frame)
    lit, attenuation, confidence = _measure_ground(log_color, context, matte, object_mask)

    # Where the plate is valid, it also explains a shadow that falls on another surface than the one beside it.
    plate_color, is_valid = plate.split([3, 1], 1)
    plate_error = PLATE_ERROR_SCALE * _compute_hue_error(encode_log(plate_color) - log_color, attenuation)
    is_darker = linear_step(_average_channels(plate_color - frame), 0.03, 0.08)
    hue_error = torch.minimum(_compute_hue_error(lit - log_color, attenuation), plate_error + 1 - is_valid * is_darker)
    is_outlier = linear_step(hue_error, *HUE_ERROR_RANGE) * linear_step(_average_channels(frame), *MEASURABLE_HUE_RANGE)

    is_too_dark = linear_step(_compute_shadow_fraction(lit - log_color, attenuation), *TOO_DARK_RANGE)
    row_coverage = F.avg_pool2d(downsample_map(object_mask, 4), (1, 5), 1, (0, 2))
    is_wide = upsample_map(linear_step(dilate_map(row_coverage, 3), *WIDE_OBJECT_RANGE), 4)
    # A sole can have exactly the shadow's color, so the 4 working pixels below a thin object count as part of it.
    is_sole = linear_step(F.max_pool2d(F.pad(object_mask, [0, 0, 2, 0]), (3, 1), 1), *SOLE_OBJECT_RANGE)
    is_foot = torch.maximum(is_sole, is_too_dark) * (1 - is_wide)
    is_outlier = torch.maximum(is_outlier, is_foot)
    return is_outlier * confidence * blur_map(linear_step(dilate_map(object_mask, 9), *NEAR_OBJECT_RANGE), 3)


def _measure_ground(log_color: Tensor, context: Tensor, matte: Tensor, object_mask: Tensor) -> tuple[Tensor, ...]:
    """Return the nearby lit ground's log RGB, the attenuation of the nearby shadow, and the confidence in both."""
    is_free = linear_step(dilate_map(object_mask, 5), 0.5, 0.1)
    certainties = torch.cat([matte, 1 - dilate_map(matte, 3)], 1)
    shadow_weight, lit_weight = ((certainties * certainties).square() * is_free).split(1, 1)
    sums = torch.cat([log_color * shadow_weight, shadow_weight, log_color * lit_weight, lit_weight], 1)
    sums = downsample_map(sums, 4)
    sums = blur_map(sums, 3) + 0.2 * blur_map(blur_map(sums, 7), 5)
    shadow_sum, coverage, lit_sum, lit_coverage = sums.split([3, 1, 3, 1], 1)
    # A shadow on a face is on an object too, but has no ground near it.
    has_ground = upsample_map(linear_step(dilate_map(context[:, GROUND_CHANNEL, None], 3).sigmoid(), 0.4, 0.7), 2)
    has_object = linear_step(dilate_map(downsample_map(object_mask, 4), 9), *CERTAIN_OBJECT_RANGE)
    confidence = linear_step(coverage, *MIN_SHADOW_COVERAGE_RANGE) * has_ground * has_object
    lit = lit_sum / (lit_coverage + 1e-6)
    return upsample_map(torch.cat([lit, lit - shadow_sum / (coverage + 1e-6), confidence], 1), 4).split([3, 3, 1], 1)


def _compute_shadow_fraction(darkening: Tensor, attenuation: Tensor) -> Tensor:
    return _average_channels(darkening) / _average_channels(attenuation).clamp(min=0.1)


def _compute_hue_error(darkening: Tensor, attenuation: Tensor) -> Tensor:
    """Return the distance in hue between `darkening` and the fraction of `attenuation` that is as dark, in log RGB."""
    error = darkening - attenuation * _compute_shadow_fraction(darkening, attenuation).clamp(0.0, 1.0)
    error = error - _average_channels(error)
    return (3 * _average_channels(error * error)).sqrt()


def _average_channels(rgb: Tensor) -> Tensor:
    red, green, blue = rgb.split(1, 1)
    return (red + green + blue) * (1 / 3)
