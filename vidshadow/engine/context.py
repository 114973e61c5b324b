"""Propagates a key frame's context along the flow, and smooths the context over time."""

import torch
from torch import Tensor

from vidshadow.engine.filters import (
    blend_maps,
    blur_map,
    compute_channel_max,
    compute_log_luma,
    compute_mean,
    create_coordinates,
    downsample_map,
    estimate_log_gain,
    get_pixel_size,
    linear_step,
    warp_map,
)
from vidshadow.engine.state import FLOW_STRIDE, GROUND_CHANNEL, StepOptions
from vidshadow.models.grid import CONTEXT_CHANNELS, KEYFRAME_STRIDE, PATCH_SIZE

STALE_THRESHOLD = 0.06
"""The RGB difference from the warped key frame above which a pixel's context is stale."""

BORDER_COORDINATE = 0.75
BRIGHTENING_RANGE = 0.15, 0.3
"""In log luma."""

CONTEXT_SMOOTHING_RATIO = 0.09
"""The context's time constant over the residual's. A longer one delays a fast shadow, and flickers no less."""

GROUND_SMOOTHING_RATIO = 0.3
"""The same for the ground channel, by which `restrict_matte` gates a matte that is already smoothed."""

ABRUPT_CHANGE_RANGE = 0.1, 0.5
"""Changed fractions of a patch between which the previous context goes from kept to discarded."""


def track_keyframe(frame: Tensor, flow: Tensor, keyframe: Tensor, keyframe_flow: Tensor) -> tuple[Tensor, ...]:
    """Advance a key frame to `frame`, which is at KEYFRAME_STRIDE.

    Returns the flow from `frame` to the key frame, the key frame warped to `frame` and at its exposure, a mask of
    the stale regions, the fraction of stale pixels, and the fraction in stale regions at the border, where something
    enters. Flows are composed so that the key frame is resampled only once.
    """
    flow = downsample_map(flow, KEYFRAME_STRIDE // FLOW_STRIDE)
    keyframe_flow = flow + warp_map(keyframe_flow, flow)
    warped = warp_map(keyframe, keyframe_flow)
    is_stale = (compute_channel_max((frame - warped).abs()) > STALE_THRESHOLD).float()
    # Otherwise a drop in exposure would look like a shadow over the whole frame.
    gain = estimate_log_gain(downsample_map(frame, 2), downsample_map(warped, 2)).exp()
    is_border = (create_coordinates(frame).abs().amax(1, keepdim=True) > BORDER_COORDINATE).float()
    stale_regions = (blur_map(is_stale, 3) > 0.7).float()
    return keyframe_flow, warped * gain, stale_regions, compute_mean(is_stale), compute_mean(stale_regions * is_border)


def find_brightened_regions(frame: Tensor, keyframe: Tensor) -> Tensor:
    """Return where `frame` is brighter than the warped `keyframe` over a region. Both are at KEYFRAME_STRIDE.

    A shadow has left there, or an object has entered one. Either way the context's shadow is out of date.
    """
    log_ratio = compute_log_luma(frame) - compute_log_luma(keyframe)
    brightened_fraction = blur_map(linear_step(log_ratio, *BRIGHTENING_RANGE), 3)
    return linear_step(brightened_fraction, 0.3, 0.6) * linear_step(log_ratio, -0.2, 0)


def warp_context(context: Tensor, keyframe_flow: Tensor) -> tuple[Tensor]:
    """Warp bicubically: a thin shadow is one patch wide, and bilinear interpolation would fade it."""
    centers = create_coordinates(context)
    limit, patch_size = -centers[:, :, :1, :1], get_pixel_size(centers)
    sources = centers + downsample_map(keyframe_flow, PATCH_SIZE // KEYFRAME_STRIDE)
    x, y = (torch.minimum(torch.maximum(sources, -limit), limit) / patch_size).flatten(2)[0].split(1)
    centers = (centers / patch_size)[0]
    # One matrix product, since ONNX Runtime's bicubic `grid_sample` evaluates the kernel again for every channel.
    weights = _compute_cubic_weights(y - centers[1, :, :1])[:, None] * _compute_cubic_weights(x - centers[0, :1].T)
    return ((context.flatten(2) @ weights.flatten(0, 1)).view_as(context),)


def _compute_cubic_weights(offsets: Tensor) -> Tensor:
    """Return Keys' kernel with a = -0.75 at `offsets`, normalized along the first axis."""
    distance = offsets.abs()
    near, far = distance.clamp(max=1.0), distance.clamp(1.0, 2.0)
    weights = (1.25 * near - 2.25) * near * near + 1 - 0.75 * (far - 1) * (far - 2) * (far - 2)
    return weights / weights.sum(0, keepdim=True)


def smooth_context(
    context: Tensor,
    previous_context: Tensor,
    flow: Tensor,
    starts_shot: Tensor,
    change: Tensor,
    elapsed: Tensor,
    options: Tensor,
) -> tuple[Tensor]:
    """Return the moving average of the context, so that a new key frame changes a decision gradually."""
    is_ground = (torch.arange(CONTEXT_CHANNELS, device=context.device) == GROUND_CHANNEL).float().view(1, -1, 1, 1)
    ratio = CONTEXT_SMOOTHING_RATIO + (GROUND_SMOOTHING_RATIO - CONTEXT_SMOOTHING_RATIO) * is_ground
    time_constant = ratio * StepOptions(*options.split(1)).smoothing_seconds
    retention = compute_retention(elapsed, time_constant) * (1 - starts_shot)
    retention = retention * (1 - linear_step(change, *ABRUPT_CHANGE_RANGE))
    return (
        blend_maps(context, warp_map(previous_context, downsample_map(flow, PATCH_SIZE // FLOW_STRIDE)), retention),
    )


def compute_retention(elapsed: Tensor, time_constant: Tensor) -> Tensor:
    """Return the weight of the past in an exponential moving average. It is 0 if `time_constant` is 0."""
    return torch.exp(-(elapsed + 1e-6) / (time_constant + 1e-9))
