"""Optical flow from the previous frame, and cut detection."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vidshadow.engine.filters import (
    blur_map,
    compute_gradients,
    compute_mean,
    compute_relative_difference,
    compute_smooth_luma,
    correlate_detail,
    create_coordinates,
    downsample_map,
    encode_log,
    estimate_log_gain,
    extract_detail,
    get_pixel_size,
    linear_step,
    upsample_map,
    warp_map,
)

SEARCH_RADIUS = 4
"""Of block matching, in pixels at stride 8: 32 working pixels per frame."""

GLOBAL_COST_WEIGHT = 0.7
"""The weight of the whole frame's matching cost in each block's, so that featureless blocks follow the camera."""

CHANGE_THRESHOLD = 0.2
"""The relative difference above which motion and exposure do not explain a pixel."""

FLOW_IMPROVEMENT_RANGE = 0.0001, 0.0005

CUT_CORRELATION = 0.42
CUT_CORRELATION_IF_CHANGED = 0.55
"""A frame starts a shot below these detail correlations: the second applies if most of its pixels changed too."""


class BlockMatcher(nn.Module):
    """Exhaustive search for the displacement between two log luma images at stride 8."""

    def __init__(self) -> None:
        super().__init__()
        size = 2 * SEARCH_RADIUS + 1
        steps = torch.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1.0)
        displacements = torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1)
        self.shift_kernels = nn.Buffer(torch.eye(size**2).view(-1, 1, size, size))
        self.displacement_kernels = nn.Buffer(F.pad(displacements, [0, 0, 0, 1], value=1)[..., None, None])
        self.distance_cost = nn.Buffer(1e-4 * displacements.norm(dim=0).view(1, -1, 1, 1))

    def forward(self, current: Tensor, reference: Tensor, *, per_patch: bool) -> Tensor:
        """Return the flow from `current` to `reference`: one vector per context patch, or one for the whole image."""
        images = torch.cat([current, reference], 1)
        current, reference = (images - blur_map(images, 5)).clamp(-0.15, 0.15).split(1, 1)
        differences = (F.conv2d(reference, self.shift_kernels, padding=SEARCH_RADIUS) - current).abs()
        cost = GLOBAL_COST_WEIGHT * compute_mean(differences) + self.distance_cost
        if per_patch:
            cost = cost + blur_map(downsample_map(differences, 2), 3)
        # A soft minimum. The clamp avoids subnormal numbers, which are slow on a CPU.
        weights = ((cost.amin(1, keepdim=True) - cost) * 1000).clamp(min=-30.0).exp()
        sums = F.conv2d(weights, self.displacement_kernels)
        return sums[:, :2] / sums[:, 2:] * get_pixel_size(create_coordinates(current))


def estimate_motion(matcher: BlockMatcher, current: Tensor, previous_frame: Tensor) -> tuple[Tensor, ...]:
    """Return the next `previous_frame`, the flow, `starts_shot` and the change map.

    `current` and the flow are at stride 4. The flow points from each pixel to its position in the previous frame: block
    matching finds it, and Lucas-Kanade refines it. The change map is the fraction of each context patch that neither
    motion nor exposure explains.
    """
    previous, previous_luma, has_previous = previous_frame.split([3, 1, 1], 1)
    luma = compute_smooth_luma(current)
    current_log, coarse_log = encode_log(luma), encode_log(downsample_map(luma, 2))
    previous_log, previous_coarse_log = encode_log(previous_luma), encode_log(downsample_map(previous_luma, 2))
    flow = upsample_map(matcher(coarse_log, previous_coarse_log, per_patch=True), 2)
    coarse, coarse_previous = downsample_map(current, 2), downsample_map(previous, 2)
    flow = _refine_flow(coarse_log, previous_coarse_log, flow)
    warped = warp_map(coarse_previous, flow)
    gain = estimate_log_gain(downsample_map(coarse, 2), downsample_map(warped, 2)).exp()
    difference = compute_relative_difference(coarse, warped * gain)
    change = downsample_map((difference > CHANGE_THRESHOLD).float(), 2)
    flow = _refine_flow(current_log, previous_log, upsample_map(flow, 2))

    # The flow may follow a shadow that jumps across a fixed page, so the unwarped frame is compared too.
    warped_log = warp_map(previous_log, flow)
    detail, previous_details = extract_detail(torch.cat([current_log, warped_log, previous_log], 1)).split([1, 2], 1)
    correlation = correlate_detail(detail, previous_details).amax(1, keepdim=True)
    is_mostly_changed = (compute_mean(change) > 0.45).float()
    threshold = CUT_CORRELATION + (CUT_CORRELATION_IF_CHANGED - CUT_CORRELATION) * is_mostly_changed
    starts_shot = (correlation * has_previous[:, :, :1, :1] < threshold).float()

    # Each resampling blurs the state, so the flow is zeroed where it explains no more than no motion does.
    warped_error, unwarped_error = (detail - previous_details).abs().split(1, 1)
    improvement = blur_map(unwarped_error - warped_error, 5)
    next_frame = torch.cat([current, luma, torch.ones_like(luma)], 1)
    return next_frame, flow * linear_step(improvement, *FLOW_IMPROVEMENT_RANGE), starts_shot, change


def _refine_flow(current: Tensor, previous: Tensor, flow: Tensor) -> Tensor:
    """Take one damped Lucas-Kanade step of at most one pixel, over 5 x 5 windows."""
    warped = warp_map(previous, flow)
    gradients = compute_gradients(0.5 * (current + warped))
    error = current - warped
    moments = blur_map(torch.cat([_multiply_pairs(gradients, error), gradients, error], 1), 5)
    # Covariances rather than raw moments, so that a local change of brightness is not taken for motion.
    xx, yy, x_error, y_error, xy = (moments[:, :5] - _multiply_pairs(moments[:, 5:7], moments[:, 7:])).split(1, 1)
    xx, yy = xx + 1e-5, yy + 1e-5
    step = torch.cat([yy * x_error - xy * y_error, xx * y_error - xy * x_error], 1) / (xx * yy - xy * xy).clamp(
        min=1e-10
    )
    return flow + step.clamp(-1.0, 1.0) * get_pixel_size(create_coordinates(current))


def _multiply_pairs(gradients: Tensor, error: Tensor) -> Tensor:
    """Return the five products of the normal equations: xx, yy, x times error, y times error and xy."""
    return torch.cat([gradients * gradients, gradients * error, gradients[:, :1] * gradients[:, 1:]], 1)
