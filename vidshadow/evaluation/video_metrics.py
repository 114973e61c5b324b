"""Streaming metrics of a processed clip. They hold a constant number of frames, and a few numbers per frame."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.evaluation.metrics import PixelMeans, Scores, convert_to_lab, grow_mask

# The label values of CDnet.
BACKGROUND_LABEL, SHADOW_LABEL, OBJECT_LABEL = 0, 50, 255

# In 8-bit luma levels.
HARM_THRESHOLD = 8
DAMAGE_THRESHOLD = 20
MAX_TRACKING_ERROR = 6

CONTACT_HEIGHT_FRACTION = 0.2
MIN_SHADOW_PIXELS, MIN_OBJECT_PIXELS = 100, 1000
"""A frame with fewer pixels of that label has no per-frame score."""

FLOOR_SHADOW_DISTANCE, FLOOR_LABEL_CLEARANCE = 20, 6
"""The color floor is measured on background within the first distance of a shadow, and beyond the second of a label."""

FLICKER_BLUR_SIZE = (5, 5)


class FrameView(NamedTuple):
    """One frame in display orientation."""

    luma: np.ndarray
    """(H, W) float32, in 8-bit levels."""
    get_rgb: Callable[[], np.ndarray]
    """Returns (H, W, 3) uint8."""


@dataclass
class ClipScores:
    scores: Scores = field(default_factory=dict)
    frame_scores: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """By metric and then by frame index. A higher value is worse."""


def measure_clean_clip(frames: Iterable[tuple[FrameView, ...]]) -> ClipScores:
    """Score (input, output) frames of a clip without shadows."""
    harm = [float((np.abs(output.luma - source.luma) > HARM_THRESHOLD).mean()) for source, output in frames]
    return ClipScores({"harm": float(np.mean(harm)), "worst_frame_harm": max(harm)}, {"harm": dict(enumerate(harm))})


def measure_object_clip(frames: Iterable[tuple[FrameView, ...]]) -> ClipScores:
    """Score (input, output, object mask) frames. The camera may move."""
    result, means, flicker_means = ClipScores(), PixelMeans(), PixelMeans()
    optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    previous = None
    for index, (source, output, mask) in enumerate(frames):
        change, object_mask = output.luma - source.luma, mask.luma > 127
        _add_object_damage(result, means, index, change, object_mask)
        means.add_pixels("relit_area", 100.0 * (change[~object_mask] > DAMAGE_THRESHOLD))
        if previous is not None:
            warped_luma, warped_change = _warp_previous_frame(optical_flow, source.luma, *previous)
            is_tracked = cv2.blur(np.abs(warped_luma - source.luma), FLICKER_BLUR_SIZE) < MAX_TRACKING_ERROR
            difference = np.abs(cv2.blur(change - warped_change, FLICKER_BLUR_SIZE))
            result.frame_scores["flicker"][index] = flicker_means.add_pixels("difference", difference[is_tracked])
            flicker_means.add_pixels("magnitude", np.abs(change[is_tracked]))
        previous = source.luma, change
    flicker = flicker_means.get_scores()
    result.scores = means.get_scores() | {
        "worst_frame_damage": _get_worst_frame_damage(result),
        "warped_flicker": flicker["difference"] / flicker["magnitude"] if flicker.get("magnitude") else 0.0,
    }
    return result


def _warp_previous_frame(
    optical_flow: cv2.DISOpticalFlow, luma: np.ndarray, previous_luma: np.ndarray, previous_change: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Align the previous luma and change with `luma`. Luma from outside the frame is -255, which matches nothing."""
    flow = optical_flow.calc(*(np.ascontiguousarray(plane, np.uint8) for plane in (luma, previous_luma)), None)  # type: ignore[call-overload]
    y, x = np.indices(luma.shape, np.float32)
    x, y = x + flow[..., 0], y + flow[..., 1]
    return (
        cv2.remap(previous_luma, x, y, cv2.INTER_LINEAR, borderValue=(-255,)),
        cv2.remap(previous_change, x, y, cv2.INTER_LINEAR),
    )


def measure_labeled_clip(read_frames: Callable[[], Iterable[tuple[FrameView, ...]]]) -> ClipScores:
    """Score (input, output, labels) frames of a fixed camera. `read_frames` is called twice: for each pass."""
    backgrounds, has_background = _compute_backgrounds(read_frames())
    result, means, previous = ClipScores(), PixelMeans(), None
    for index, (source, output, labels) in enumerate(read_frames()):
        change, background_mask = output.luma - source.luma, labels.luma == BACKGROUND_LABEL
        object_mask, shadow_mask = labels.luma == OBJECT_LABEL, labels.luma == SHADOW_LABEL
        _add_object_damage(result, means, index, change, object_mask)
        means.add_pixels("object_change", np.abs(change[object_mask]))
        brightness_threshold = np.median(source.luma[background_mask]) if background_mask.any() else 0
        means.add_pixels("lit_change", np.abs(change[background_mask & (source.luma > brightness_threshold)]))
        previous_change, previous_mask = previous or (change, np.zeros_like(background_mask))
        means.add_pixels("flicker", np.abs(change - previous_change)[background_mask & previous_mask])
        previous = change, background_mask

        input_error, output_error = _stack_luma_lab(source, output) - backgrounds
        floor_mask = grow_mask(shadow_mask, FLOOR_SHADOW_DISTANCE) & ~grow_mask(~background_mask, FLOOR_LABEL_CLEARANCE)
        shadow_mask &= has_background
        input_contrast = means.add_pixels("input_contrast", np.abs(input_error[shadow_mask, 0]))
        output_contrast = means.add_pixels("output_contrast", np.abs(output_error[shadow_mask, 0]))
        chroma_error = _add_color_errors(means, "", output_error[shadow_mask])
        _add_color_errors(means, "input_", input_error[shadow_mask])
        _add_color_errors(means, "floor_", input_error[floor_mask])
        if np.count_nonzero(shadow_mask) >= MIN_SHADOW_PIXELS and input_contrast:
            result.frame_scores["chroma_error"][index] = chroma_error
            result.frame_scores["remaining_contrast"][index] = output_contrast / input_contrast

    scores = means.get_scores()
    input_contrast, output_contrast = scores.pop("input_contrast"), scores.pop("output_contrast")
    removed = 1 - output_contrast / input_contrast if input_contrast else 0.0
    removed_per_frame = [1 - remaining for remaining in result.frame_scores["remaining_contrast"].values()]
    removed_p10 = float(np.percentile(removed_per_frame, 10)) if removed_per_frame else removed
    result.scores = {"removed": removed, "removed_p10": removed_p10, **scores}
    result.scores["worst_frame_damage"] = _get_worst_frame_damage(result)
    return result


def _stack_luma_lab(*views: FrameView) -> np.ndarray:
    """Return (len(views), H, W, 4): luma, L, a and b."""
    return np.stack([cv2.merge([view.luma, convert_to_lab(view.get_rgb())]) for view in views])


def _compute_backgrounds(frames: Iterable[tuple[FrameView, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's mean input and output over the frames that label it background, and where it has one."""
    sums = counts = np.zeros(())
    for source, output, labels in frames:
        mask = (labels.luma == BACKGROUND_LABEL)[..., None]
        sums, counts = sums + _stack_luma_lab(source, output) * mask, counts + mask
    return (sums / np.maximum(counts, 1)).astype(np.float32), counts[..., 0] > 0


def _add_color_errors(means: PixelMeans, prefix: str, errors: np.ndarray) -> float:
    """Add the CIE76 and the chroma distances of (N, 4) luma and Lab `errors`. Return the mean chroma distance."""
    means.add_pixels(f"{prefix}delta_e", np.linalg.norm(errors[:, 1:], axis=1))
    return means.add_pixels(f"{prefix}chroma_error", np.linalg.norm(errors[:, 2:], axis=1))


def _add_object_damage(
    result: ClipScores, means: PixelMeans, index: int, change: np.ndarray, object_mask: np.ndarray
) -> None:
    damage = np.where(np.abs(change) > DAMAGE_THRESHOLD, np.float32(100), np.float32(0))
    interior_mask = ~grow_mask(~object_mask, 1)
    means.add_pixels("object_damage", damage[interior_mask])
    contact_damage = means.add_pixels("contact_damage", damage[interior_mask & find_contact_pixels(object_mask)])
    if np.count_nonzero(object_mask) >= MIN_OBJECT_PIXELS:
        result.frame_scores["object_damage"][index] = float(damage[object_mask].mean())
        result.frame_scores["contact_damage"][index] = contact_damage


def _get_worst_frame_damage(result: ClipScores) -> float:
    return max(result.frame_scores["object_damage"].values(), default=0.0)


def find_contact_pixels(object_mask: np.ndarray) -> np.ndarray:
    """Return the pixels in the lowest `CONTACT_HEIGHT_FRACTION` of each connected object, where it meets the ground."""
    _, component_ids, boxes, _ = cv2.connectedComponentsWithStats(object_mask.view(np.uint8))
    y, x = np.nonzero(object_mask)
    top, height = boxes[component_ids[y, x].astype(np.intp)][:, [cv2.CC_STAT_TOP, cv2.CC_STAT_HEIGHT]].T
    contact_mask = np.zeros_like(object_mask)
    contact_mask[y, x] = y - top >= height * (1 - CONTACT_HEIGHT_FRACTION)
    return contact_mask
