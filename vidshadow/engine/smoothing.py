"""Smooths the residual over time. The image itself is never blended with an earlier frame."""

import torch
from torch import Tensor

from vidshadow.engine.context import compute_retention
from vidshadow.engine.filters import (
    blend_maps,
    blur_map,
    dilate_map,
    downsample_map,
    linear_step,
    upsample_map,
    warp_map,
)
from vidshadow.engine.matte import zero_faint_matte
from vidshadow.engine.state import StepOptions
from vidshadow.models.color import compute_luma

NOISE_THRESHOLD, RESET_THRESHOLD = 0.02, 0.07
"""Changes of log luma up to the first are noise. From the second on, the history has no weight."""

TRAIL_BRIGHTENING_RANGE = 0.004, 0.014
TRAIL_MATTE_RANGE = 0.12, 0.05
"""Where the matte has dropped, its history is a trail if the pixel has brightened at all or the history is faint."""

MAX_DETAIL_GAIN = 1.5


def smooth_residual(
    frame: Tensor,
    predicted_matte: Tensor,
    predicted_half_matte: Tensor,
    half_matte: Tensor,
    depth: Tensor,
    offset: Tensor,
    matte_history: Tensor,
    affine_history: Tensor,
    flow: Tensor,
    starts_shot: Tensor,
    elapsed: Tensor,
    options: Tensor,
) -> tuple[Tensor, ...]:
    """Return the moving averages of matte, depth and offset along `flow`, and the next two histories.

    Log luma is averaged with the same weights, and each frame is compared with that average. So a change too slow to
    detect between two frames still resets the history, and the matte never lags by more than RESET_THRESHOLD.
    """
    log_luma = (compute_luma(frame) + 0.08).log()
    history = warp_map(matte_history, upsample_map(flow, 2))
    change = blur_map(log_luma - history[:, :1], 3)
    retention = blur_map(linear_step(dilate_map(change.abs(), 3), RESET_THRESHOLD, NOISE_THRESHOLD), 3)
    brightened, faint = linear_step(change, *TRAIL_BRIGHTENING_RANGE), linear_step(history[:, 1:], *TRAIL_MATTE_RANGE)
    retention = retention * (1 - torch.maximum(brightened, 0.6 * faint) * (half_matte < 0.6 * history[:, 1:]).float())
    time_constant = StepOptions(*options.split(1)).smoothing_seconds
    retention = retention * (compute_retention(elapsed, time_constant) * (1 - starts_shot))
    log_luma, smoothed = blend_maps(torch.cat([log_luma, half_matte], 1), history, retention).split(1, 1)
    matte_history = torch.cat([log_luma, smoothed * (smoothed > 1e-4).float()], 1)

    matte = restore_detail(matte_history[:, 1:], predicted_matte, predicted_half_matte)

    # Depth and offset have no meaning outside the matte, so they are weighted by it.
    weight = downsample_map(half_matte, 2) + 0.01
    weighted = torch.cat([depth * weight, offset * weight, weight], 1)
    affine_history = blend_maps(weighted, warp_map(affine_history, flow), downsample_map(retention, 2))
    depth, offset = (affine_history[:, :6] / affine_history[:, 6:]).split(3, 1)
    return matte, depth, offset, matte_history, affine_history


def restore_detail(half_matte: Tensor, predicted_matte: Tensor, predicted_half_matte: Tensor) -> Tensor:
    """Return `half_matte` at stride 1, as a local linear function of the generator's `predicted_matte`."""
    gain = ((half_matte + 1e-4) / (predicted_half_matte + 1e-4)).clamp(max=MAX_DETAIL_GAIN)
    gain, intercept = upsample_map(torch.cat([gain, (half_matte - gain * predicted_half_matte).relu()], 1), 2).split(
        1, 1
    )
    return zero_faint_matte((gain * predicted_matte + intercept).clamp(max=1.0))
