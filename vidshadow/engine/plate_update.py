"""Updates the plate: each pixel holds the color with the most evidence, and one candidate to replace it."""

import torch
from torch import Tensor

from vidshadow.engine.filters import (
    blend_maps,
    compute_relative_difference,
    create_coordinates,
    dilate_map,
    erode_map,
    sample_map,
    upsample_map,
)
from vidshadow.engine.plate_alignment import compute_displacement
from vidshadow.engine.state import GROUND_CHANNEL

MAX_EVIDENCE_SECONDS = 20.0
"""Also the time in which a lasting change of the scene replaces the plate."""

MIN_CANDIDATE_SECONDS = 0.3
COLOR_TOLERANCE = 0.07
"""The relative difference below which two colors are one surface under one illumination."""

UNCOVERED_RATE, COVERED_RATE = 4.0, 0.02
"""Factors on a candidate's evidence: for ground that was hidden or shaded, and for what hides or shades ground."""


def update_plate(
    frame: Tensor,
    context: Tensor,
    matte: Tensor,
    object_mask: Tensor,
    ghost: Tensor,
    plate: Tensor,
    candidate: Tensor,
    transform: Tensor,
    exposure: Tensor,
    seconds: Tensor,
    restarts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the next plate and candidate after `seconds` of evidence for `frame`. With 0 seconds they are unchanged.

    The frame is warped to the plate and never the reverse, so that camera shake does not blur the plate. A pixel under
    `object_mask` gains no evidence, and one with too little is invalid.
    """
    coordinates = create_coordinates(frame)
    # A first-order inverse suffices, because the transform is close to a translation.
    inverse = -compute_displacement(transform, coordinates - transform[:, :2])
    # The context is coarse, so the patches around an object count as part of it.
    ground = upsample_map(erode_map(context[:, GROUND_CHANNEL, None].sigmoid(), 3), 8)
    maps = torch.cat([frame, matte, dilate_map(object_mask, 3), ghost, ground, torch.ones_like(ghost)], 1)
    maps = sample_map(maps, coordinates + inverse)
    is_inside = (maps[:, 7:] > 0.9).float() * (seconds > 0).float()
    color, shadow, objects, ghost, ground = (maps[:, :7] / maps[:, 7:].clamp(min=0.9)).split([3, 1, 1, 1, 1], 1)
    color = color * (-exposure).exp()
    is_object = (objects > 0.5).float() * is_inside
    is_observed = is_inside - is_object

    plate_color, evidence, plate_ground, plate_matte = (plate * (1 - restarts)).split([3, 1, 1, 1], 1)
    candidate_color, candidate_evidence = (candidate * (1 - restarts)).split([3, 1], 1)
    matches = (compute_relative_difference(color, plate_color) < COLOR_TOLERANCE).float()
    is_steady = (compute_relative_difference(color, candidate_color) < COLOR_TOLERANCE).float() * (1 - matches)
    is_empty, is_ghost = (evidence <= 0).float(), (ghost > 0.5).float()
    # A ghost loses evidence. So does an object that matches the plate: it was learned while the mask missed it.
    gain = matches * (is_observed - is_object) - UNCOVERED_RATE * is_ghost * (is_observed * (1 - matches))
    evidence = (evidence + seconds * gain).clamp(0.0, MAX_EVIDENCE_SECONDS)

    is_brighter = (color[:, 1:2] > plate_color[:, 1:2]).float()
    uncovered = torch.maximum((ground > plate_ground + 0.4).float(), is_brighter * (ground > 0.7).float())
    covered = torch.maximum((ground < plate_ground - 0.3).float(), (1 - is_brighter) * (shadow > 0.15).float())
    covered = covered * (1 - is_ghost)
    rate = COVERED_RATE * covered + (1 - covered) * (1 + (UNCOVERED_RATE - 1) * uncovered)
    resets_candidate = is_inside - is_observed * is_steady
    candidate_evidence = (candidate_evidence + seconds * rate * is_inside) * (1 - resets_candidate)
    wins = (candidate_evidence > (evidence * (1 - is_ghost)).clamp(min=MIN_CANDIDATE_SECONDS)).float()
    replaces = is_observed * torch.maximum(wins, is_empty)

    learning_rate = is_observed * matches * (seconds / evidence.clamp(1e-3, 4.0)).clamp(max=0.5)
    weight = torch.maximum(learning_rate, torch.maximum(replaces, is_inside * (evidence <= 0).float()))
    evidence = blend_maps(evidence, torch.maximum(candidate_evidence, seconds), replaces)
    # The generator finds a static shadow more reliably in some frames than in others, so the matte rises quickly.
    matte_weight = torch.maximum(weight, 0.5 * is_observed * matches * (shadow > plate_matte).float())
    labels = blend_maps(plate_ground, ground, weight), blend_maps(plate_matte, shadow, matte_weight)
    plate = torch.cat([blend_maps(plate_color, color, weight), evidence, *labels], 1)
    return plate, torch.cat([blend_maps(candidate_color, color, resets_candidate), candidate_evidence], 1)
