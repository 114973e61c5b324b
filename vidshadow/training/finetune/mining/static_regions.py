"""Tells a scene's static shadows from its dark surfaces, and creates the plate that is stored with the weights."""

from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.training.batch import to_uint8
from vidshadow.training.finetune.imaging import compute_attenuation, dilate_mask, resize_like, to_float
from vidshadow.training.finetune.mining.teacher import OBJECT_THRESHOLD, TeacherPrediction

MIN_ATTENUATION = 0.22
MATTE_THRESHOLD = 0.3
STATIC_FRAME_FRACTION = 0.6
MIN_DARKENING, MIN_DARKENING_RATIO = 0.02, 0.5
"""The mean attenuation by passing shadows that a lit surface has: absolute, and relative to its surroundings."""

SURROUNDINGS_RADIUS = 8
OBJECT_MARGIN = 12
"""In working pixels. An object blocks the sky too, and so deepens a static shadow beside it."""


class StaticRegions(NamedTuple):
    """(H, W) bool masks of what the teacher finds in most frames."""

    shadows: np.ndarray
    dark_surfaces: np.ndarray
    """Taken for shadows, but passing shadows darken them as much as their surroundings, so they are lit."""
    objects: np.ndarray


def find_static_regions(
    frames: list[TeacherPrediction], exposures: np.ndarray, background: np.ndarray
) -> StaticRegions:
    """Each connected region is classified as a whole, so that no target is relit in patches."""
    unchanged_counts, matte_counts, object_counts, darkening = np.zeros((4, *background.shape[:2]), np.float32)
    for frame, exposure in zip(frames, exposures, strict=True):
        attenuation = compute_attenuation(to_float(frame.frame.image), background * exposure)[0]
        is_darker, has_matte = attenuation > MIN_ATTENUATION, to_float(frame.prediction.matte) > MATTE_THRESHOLD
        is_object = to_float(frame.prediction.object_mask) > OBJECT_THRESHOLD
        unchanged_counts += ~is_darker
        matte_counts += has_matte & ~is_darker
        object_counts += is_object
        darkening += attenuation * (is_darker & has_matte & ~dilate_mask(is_object & ~has_matte, OBJECT_MARGIN))
    darkening /= len(frames)
    is_static = matte_counts > STATIC_FRAME_FRACTION * unchanged_counts
    label_count, labels = cv2.connectedComponents(dilate_mask(is_static, SURROUNDINGS_RADIUS).astype(np.uint8))
    inside, around = (
        np.bincount(labels[mask], darkening[mask], label_count) / np.bincount(labels[mask], None, label_count).clip(1)
        for mask in (is_static, ~is_static)
    )
    is_surface = (inside > np.maximum(MIN_DARKENING_RATIO * around, MIN_DARKENING))[labels]
    is_static = dilate_mask(is_static, 2)
    is_object = (object_counts > STATIC_FRAME_FRACTION * len(frames)) & (darkening < MIN_DARKENING)
    return StaticRegions(is_static & ~is_surface, is_static & is_surface, is_object)


def create_stored_plate(background: np.ndarray, regions: StaticRegions, ground_probability: np.ndarray) -> np.ndarray:
    """Return `MinedScene.stored_plate`.

    Static objects are painted over. They may be gone when the plate is used, and a weight file should show no person.
    """
    object_mask = dilate_mask(regions.objects, 1).astype(np.uint8)
    background = to_float(cv2.inpaint(to_uint8(background), object_mask, 3, cv2.INPAINT_TELEA))
    is_known = ~dilate_mask(regions.shadows | regions.objects, 1)
    return to_uint8(np.dstack([background, is_known, resize_like(ground_probability, background)])).transpose(2, 0, 1)
