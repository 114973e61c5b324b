"""Aligns the plate (the background model of a fixed camera) with a frame, and decides where it is valid."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.engine.filters import (
    DETAIL_NOISE_POWER,
    MAX_DETAIL,
    blend_maps,
    blur_map,
    compute_gradients,
    compute_local_range,
    compute_log_luma,
    compute_relative_difference,
    compute_smooth_luma,
    compute_weighted_mean,
    correlate_detail,
    create_coordinates,
    dilate_map,
    downsample_map,
    encode_log,
    erode_map,
    estimate_log_gain,
    extract_detail,
    get_pixel_size,
    linear_step,
    sample_map,
    spread_sums,
    upsample_map,
    warp_map,
)
from vidshadow.engine.motion import BlockMatcher
from vidshadow.engine.state import (
    GROUND_CHANNEL,
    MIN_TRACKED_SECONDS,
    SHADOW_CHANNEL,
    TIME_TOLERANCE_SECONDS,
    UPDATE_INTERVAL_SECONDS,
    StepOptions,
)
from vidshadow.models.color import rgb_to_ycbcr

TRACKING_TIMEOUT_SECONDS = 1.5
"""How long a jolt or a passing truck may hide the scene before the plate is discarded."""

MIN_EVIDENCE_SECONDS = 0.25
"""How long frames must have confirmed a pixel of the plate before it is valid."""

MAX_LOG_EXPOSURE = 2.0
"""No gain makes a black plate match a gray frame, so without a limit the exposure would overflow."""

MIN_CORRELATION = 0.4
MIN_SCENE_CORRELATION = 0.7
"""For a stored plate that no frame has matched yet: the camera may have been moved since."""

MAX_DISPLACEMENT = 0.4
"""In units of half the frame: a camera that has moved by 20% of the frame has panned."""

MIN_SHADOW_PROBABILITY = 0.03
GHOST_SCORE_RANGE = 0.1, 0.3
TEXTURE_CORRELATION_RANGE = 0.25, 0.4


def track_plate(
    matcher: BlockMatcher,
    frame: Tensor,
    starts_shot: Tensor,
    elapsed: Tensor,
    options: Tensor,
    plate: Tensor,
    transform: Tensor,
    exposure: Tensor,
    timers: Tensor,
) -> tuple[Tensor, ...]:
    """Locate the plate in `frame`, which is at stride 4.

    Returns the next transform, exposure and timers, then `is_usable`, the seconds of evidence for `update_plate` (0 if
    no update is due), and whether that update restarts the plate.
    """
    is_pending = (timers[:, 1:2] < 0).float()
    tracked_seconds, lost_seconds, update_age = (timers * (1 - starts_shot * (1 - is_pending))).split(1, 1)
    reference, coarse_frame = downsample_map(plate[:, :3], 2) * exposure.exp(), downsample_map(frame, 2)
    # The search starts from the last located position and never integrates the flow, which vehicles would drag along.
    coarse_reference, coordinates = downsample_map(reference, 2), create_coordinates(coarse_frame)
    displacement = compute_displacement(transform, coordinates)
    log_lumas = encode_log(torch.cat([compute_smooth_luma(frame), compute_smooth_luma(reference)], 1))
    frame_log, reference_log = downsample_map(log_lumas, 2).split(1, 1)
    shift = matcher(frame_log, warp_map(reference_log, displacement), per_patch=False)
    aligned = warp_map(coarse_reference, displacement + shift)
    log_gain = estimate_log_gain(coarse_frame, aligned)
    unchanged = linear_step(blur_map(compute_relative_difference(coarse_frame, aligned * log_gain.exp()), 3), 0.3, 0.15)
    # A stored plate has holes where objects stood.
    is_compared = 1 - is_pending * (downsample_map(plate[:, 3:4], 2) <= 0).float()
    refined, correlation = _refine_transform(
        log_lumas, is_compared, upsample_map(unchanged, 2), transform + F.pad(shift, [0, 0, 0, 0, 0, 4])
    )

    has_panned = (refined.abs().view(1, 3, 2, 1).sum(1, keepdim=True).amax(2, keepdim=True) > MAX_DISPLACEMENT).float()
    min_correlation = MIN_CORRELATION + (MIN_SCENE_CORRELATION - MIN_CORRELATION) * is_pending
    is_located = (correlation > min_correlation).float() * (1 - has_panned) * (tracked_seconds > 0).float()
    transform = blend_maps(transform, refined, is_located)
    exposure = (exposure + is_located * log_gain).clamp(-MAX_LOG_EXPOSURE, MAX_LOG_EXPOSURE)
    lost_seconds = (lost_seconds + elapsed) * (1 - is_located)
    timeout = (tracked_seconds / 3).clamp(max=TRACKING_TIMEOUT_SECONDS) * (1 - is_pending)
    is_kept = torch.maximum(is_located, (lost_seconds < timeout).float())
    tracked_seconds = (tracked_seconds + elapsed * is_located) * is_kept

    update_age = update_age + elapsed
    is_due = torch.maximum((update_age > UPDATE_INTERVAL_SECONDS - TIME_TOLERANCE_SECONDS).float(), starts_shot)
    restarts = is_due * (1 - is_kept) * StepOptions(*options.split(1)).use_plate
    update_seconds = update_age * is_due * is_located + restarts * TIME_TOLERANCE_SECONDS
    tracked_seconds = tracked_seconds + restarts * TIME_TOLERANCE_SECONDS
    timers = torch.cat([tracked_seconds, lost_seconds * is_kept, update_age * (1 - is_due)], 1)
    is_usable = is_located * (tracked_seconds > MIN_TRACKED_SECONDS).float()
    return transform * is_kept, exposure * is_kept, timers, is_usable, update_seconds, restarts


def align_plate(
    frame: Tensor,
    small_frame: Tensor,
    context: Tensor,
    plate: Tensor,
    transform: Tensor,
    exposure: Tensor,
    is_usable: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the plate as the generator takes it, its ground and matte channels, and a ghost mask, at stride 2.

    `frame` and `small_frame` are at strides 2 and 4. A ghost is something that the plate holds and the scene no
    longer does. It is never valid.
    """
    coordinates = create_coordinates(frame)
    known = (plate[:, 3:4] > MIN_EVIDENCE_SECONDS).float()
    maps = torch.cat([plate[:, :3], known, plate[:, 4:]], 1)
    color, known, labels = sample_map(maps, coordinates + compute_displacement(transform, coordinates)).split(
        [3, 1, 2], 1
    )
    known = linear_step(known, 0.9, 0.98)
    color = blend_maps(frame, (color * exposure.exp()).clamp(max=1.0), (known > 0).float())

    small_plate = downsample_map(color, 2)
    changed = linear_step(compute_relative_difference(small_frame, small_plate), 0.08, 0.16)
    small_known = downsample_map(known, 2)
    ghost = _find_ghosts(small_frame, small_plate, changed, small_known)
    visible = (1 - dilate_map(changed, 3)) * small_known
    ground_probability = upsample_map(context[:, GROUND_CHANNEL, None].sigmoid(), 4)
    unsupported = changed * _find_unsupported_colors(small_plate, visible, ground_probability)
    rejections = torch.cat([ghost, ghost + unsupported], 1) * (1 - _match_textures(frame, color, changed))
    ghost, rejected = upsample_map(dilate_map(rejections, 3), 2).split(1, 1)
    valid = known * linear_step(rejected, 0.4, 0.15) * is_usable
    # A partly valid pixel keeps the plate's color. A mixture with the shadowed frame would leave a dark outline.
    return torch.cat([blend_maps(frame, color, (valid > 0).float()), valid], 1), labels, ghost * is_usable


def gate_plate(aligned_plate: Tensor, context: Tensor) -> tuple[Tensor]:
    """Invalidate the plate if the context has no sign of a shadow: what is darker is then a face or a sleeve."""
    peak = context[:, SHADOW_CHANNEL, None].amax((2, 3), keepdim=True).sigmoid()
    factor = linear_step(peak, 0.5 * MIN_SHADOW_PROBABILITY, 1.5 * MIN_SHADOW_PROBABILITY)
    return (torch.cat([aligned_plate[:, :3], aligned_plate[:, 3:] * factor], 1),)


def compute_displacement(transform: Tensor, coordinates: Tensor) -> Tensor:
    translation, x_coefficients, y_coefficients = transform.split(2, 1)
    return translation + x_coefficients * coordinates[:, :1, :1] + y_coefficients * coordinates[:, 1:, :, :1]


def _refine_transform(log_lumas: Tensor, mask: Tensor, weight: Tensor, transform: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a similarity transform by robust Gauss-Newton steps. Also returns the correlation of the aligned detail."""
    frame, reference = ((log_lumas - blur_map(log_lumas, 5)).clamp(-0.1, 0.1) * mask).split(1, 1)
    coordinates = create_coordinates(frame)
    pixel_width, pixel_height = get_pixel_size(coordinates).split(1, 1)
    aspect = pixel_width / pixel_height
    x, y = coordinates[:, :1], coordinates[:, 1:] * aspect
    dx, dy = compute_gradients(frame).split(1, 1)
    jacobian = torch.cat([dx, dy, dx * x + dy * y, dy * x - dx * y], 1).flatten(2)
    for _ in range(2):
        aligned = sample_map(reference, coordinates + compute_displacement(transform, coordinates))
        error = frame - aligned
        weighted = jacobian * (weight / (1 + 2000 * error * error)).flatten(2)
        system = weighted @ torch.cat([jacobian, error.flatten(2)], 1).transpose(1, 2)
        shift_x, shift_y, scale, rotation = _solve_damped_system(system).view(1, 4, 1, 1).clamp(-1.5, 1.5).split(1, 1)
        step = [shift_x, shift_y / aspect, scale, rotation / aspect, -rotation * aspect, scale]
        transform = transform + torch.cat(step, 1) * pixel_width
    details = torch.cat([frame, aligned], 1).clamp(-MAX_DETAIL, MAX_DETAIL) * (0.4 + 0.6 * weight)
    return transform, correlate_detail(*details.split(1, 1))


def _solve_damped_system(system: Tensor) -> Tensor:
    """Solve (1, 4, 5) augmented normal equations by Gauss-Jordan elimination, since ONNX has no linear solver."""
    identity = (torch.arange(4, device=system.device)[:, None] == torch.arange(5, device=system.device)).float()
    system = system + 5e-4 * identity
    for index in range(4):
        row = system[:, index : index + 1]
        column = system[:, :, index : index + 1] - identity[:, index : index + 1]
        system = system - column * (row / row[:, :, index : index + 1])
    return system[:, :, 4:]


def _find_ghosts(frame: Tensor, plate: Tensor, changed: Tensor, known: Tensor) -> Tensor:
    """Return the changed regions whose outline is in the plate. That of a shadow or of an arrival is in the frame."""
    edges = compute_local_range(torch.cat([compute_log_luma(frame), compute_log_luma(plate)], 1))
    changed = dilate_map(erode_map(changed, 3), 3)
    # A frame that is blurred by shake has weaker edges everywhere.
    edges = edges / (compute_weighted_mean(edges, 1 - dilate_map(changed, 3)) + 0.02)
    # Unknown pixels hold the frame, so their border is no edge of the plate.
    sums = spread_sums(downsample_map(edges * (compute_local_range(changed) * erode_map(known, 5)), 2))
    in_frame, in_plate = sums.split(1, 1)
    return changed * upsample_map(
        linear_step((in_plate - in_frame) / (in_plate + in_frame + 1e-4), *GHOST_SCORE_RANGE), 2
    )


def _match_textures(frame: Tensor, plate: Tensor, changed: Tensor) -> Tensor:
    """Return, at half their resolution, where `frame` shows the surface of `plate`, however it is lit.

    Only `changed` pixels count. The others are equal, and would confirm the outline of a ghost beside them.
    """
    details = extract_detail(encode_log(torch.cat([frame[:, 1:2], plate[:, 1:2]], 1)))
    products = torch.cat([details * details, details[:, :1] * details[:, 1:]], 1)
    frame_power, plate_power, covariance = blur_map(downsample_map(downsample_map(products, 2) * changed, 2), 5).split(
        1, 1
    )
    correlation = 2 * covariance / (frame_power + plate_power + DETAIL_NOISE_POWER)
    return upsample_map(linear_step(correlation, *TEXTURE_CORRELATION_RANGE), 2)


def _find_unsupported_colors(plate: Tensor, visible: Tensor, ground_probability: Tensor) -> Tensor:
    """Return where the plate is brighter than, or of another chroma than, its parts that the frame shows nearby."""
    luma, chroma = rgb_to_ycbcr(plate).split([1, 2], 1)
    max_luma = upsample_map(dilate_map(F.max_pool2d(luma * visible, 4), 7), 4)
    weight = visible * (ground_probability + 0.05)
    sums = spread_sums(downsample_map(torch.cat([chroma, chroma * chroma, torch.ones_like(luma)], 1) * weight, 2))
    mean, mean_square = (sums[:, :4] / (sums[:, 4:] + 1e-6)).split(2, 1)
    tolerance = 2 * (mean_square - mean * mean).relu().sqrt() + 0.012
    cb_distance, cr_distance = ((chroma - upsample_map(mean, 2)).abs() / upsample_map(tolerance, 2)).split(1, 1)
    too_bright = linear_step(luma / (max_luma + 0.01), 1.08, 1.2)
    return torch.maximum(too_bright, linear_step(torch.maximum(cb_distance, cr_distance), 1.0, 1.5))
