"""Follows one selected shadow from matte to matte, forward or backward in time.

Each connected region of the matte is a part with a shape and a velocity. A part moves with the camera and its own
velocity, refined by template matching. Where a selected and an unselected part merge, both keep their shapes, so
that they can separate again. All distances are in pixels of the working size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

UNSELECTED, SELECTED = 1, 2
"""The values of a label map, in which 0 is lit."""

MIN_MATTE = 0.2
CLICK_RADIUS = 8
"""A click selects the nearest shadow within this distance."""

SEARCH_RADIUS = 14
MAX_GAP = 5
"""A new region within this distance of a part continues it."""

FRAGMENT_DISTANCE = 12
"""A much smaller region within this distance of a part is a fragment of it, such as a shadow behind a leg."""

FRAGMENT_AREA_RATIO = 0.3
INDEPENDENT_SECONDS = 0.6
"""A small part that joins the selection is a fragment of it, unless it has been apart for this long."""

MIN_OVERLAP_FRACTION = 0.25
MAX_PART_COUNT = 12
"""The number of parts tracked of each label: the largest selected ones, and the nearest unselected ones."""

TRACKING_TIMEOUT_SECONDS = 2.0
"""How long a part that is missing from the matte is extrapolated."""

type Point = tuple[float, float]
"""x and y as fractions of the upright frame's width and height."""


@dataclass(frozen=True)
class ShadowPart:
    mask: np.ndarray
    """(H, W) bool."""
    is_selected: bool
    velocity: np.ndarray
    """x and y in pixels per second of tracking, relative to the camera's motion."""
    is_merged: bool = False
    """Whether it shares a connected region with a part of the other label."""
    apart_seconds: float = 0
    """How long it has been seen far from the selection."""
    missing_seconds: float = 0

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))


def compute_distance(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's float32 distance from the bool `mask`, capped at 10,000."""
    return np.minimum(cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3), np.float32(10_000))


def label_regions(mask: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of 8-connected regions of the bool `mask`, background included, and their indices."""
    return cv2.connectedComponents(np.ascontiguousarray(mask).view(np.uint8))


def create_label_map(shadow: np.ndarray, selected: np.ndarray) -> np.ndarray:
    return np.where(selected, np.uint8(SELECTED), shadow * np.uint8(UNSELECTED))


def select_shadow(shadow: np.ndarray, point: Point, excluded_points: Sequence[Point] = ()) -> np.ndarray:
    """Return the region of the bool map `shadow` at `point` with its fragments; empty if none is near.

    A region that also holds some of `excluded_points` is divided by the nearest point.
    """
    rows, columns = np.nonzero(shadow)
    selected = np.zeros_like(shadow)
    height, width = shadow.shape
    distances = [np.hypot(columns + 0.5 - x * width, rows + 0.5 - y * height) for x, y in (point, *excluded_points)]
    if distances[0].min(initial=np.inf) > CLICK_RADIUS:
        return selected
    regions = label_regions(shadow)[1][rows, columns]
    areas, clicked_region = np.bincount(regions), regions[distances[0].argmin()]
    selected[rows, columns] = regions == clicked_region
    nearby_regions = np.unique(regions[compute_distance(selected)[rows, columns] <= FRAGMENT_DISTANCE])
    fragments = nearby_regions[areas[nearby_regions] < FRAGMENT_AREA_RATIO * areas[clicked_region]]
    is_selected = np.isin(regions, [clicked_region, *fragments])
    for distance in distances[1:]:
        if distance.min() <= CLICK_RADIUS:
            excluded_region = regions[distance.argmin()]
            is_nearer = distances[0] <= distance if excluded_region == clicked_region else False
            is_selected &= (regions != excluded_region) | is_nearer
    selected[rows, columns] = is_selected
    return selected


class ShadowTracker:
    def __init__(self, shadow: np.ndarray, selected: np.ndarray) -> None:
        """Start from a frame's bool map `shadow`, and the `selected` pixels in it."""
        self._parts: list[ShadowPart] = []
        self._shape = shadow.shape
        region_count, regions = label_regions(shadow)
        parts = []
        for index in self._find_nearest_regions(regions, region_count, selected):
            region = regions == index
            masks = {True: region & selected, False: region & ~selected}
            is_merged = all(mask.any() for mask in masks.values())
            parts += [ShadowPart(mask, label, np.zeros(2), is_merged) for label, mask in masks.items() if mask.any()]
        if not (selected & shadow).any():
            parts.append(ShadowPart(selected, True, np.zeros(2)))
        self._store_parts(parts, INDEPENDENT_SECONDS)

    @property
    def is_lost(self) -> bool:
        return not any(part.is_selected for part in self._parts)

    def get_selection(self) -> np.ndarray:
        return self._merge_masks(self._parts, is_selected=True)

    def track_frame(self, shadow: np.ndarray, camera_shift: np.ndarray, elapsed: float) -> None:
        """Move to the adjacent frame, `elapsed` seconds away, in which the background has moved by `camera_shift`."""
        predictions = [
            replace(part, mask=_translate_mask(part.mask, camera_shift + part.velocity * elapsed))
            for part in self._parts
        ]
        predicted_masks = {label: self._merge_masks(predictions, is_selected=label) for label in (True, False)}
        # Without this, a part whose shadow drops out of the matte would jump onto its neighbor.
        unexplained = {label: shadow & ~predicted_masks[not label] for label in (True, False)}
        parts = [
            _match_part(part, shadow if part.is_merged else unexplained[part.is_selected], elapsed)
            for part in predictions
            if part.mask.any()
        ]
        self._store_parts(self._assign_regions(parts, shadow, elapsed), elapsed)

    def _assign_regions(self, parts: list[ShadowPart], shadow: np.ndarray, elapsed: float) -> list[ShadowPart]:
        """Return the parts of the new frame, given the previous frame's `parts` at their matched positions."""
        region_count, regions = label_regions(shadow)
        region_areas = np.bincount(regions.ravel(), minlength=region_count)
        overlaps = [np.bincount(regions[part.mask], minlength=region_count) for part in parts]
        part_areas = [part.area for part in parts]
        selection = self._merge_masks(parts, is_selected=True)
        selection_area = np.count_nonzero(selection)
        new_parts, matched_indices = [], set()
        for index in self._find_nearest_regions(regions, region_count, selection):
            region = regions == index
            owner_indices = [
                part_index
                for part_index, (overlap, area) in enumerate(zip(overlaps, part_areas, strict=True))
                if overlap[index] > MIN_OVERLAP_FRACTION * min(area, region_areas[index])
            ] or _find_nearest_part(parts, region)
            matched_indices.update(owner_indices)
            new_parts += _divide_region(region, [parts[i] for i in owner_indices], int(selection_area))
        for part_index, part in enumerate(parts):
            is_main = part.is_selected and part.area >= FRAGMENT_AREA_RATIO * selection_area
            timeout = TRACKING_TIMEOUT_SECONDS if is_main else TRACKING_TIMEOUT_SECONDS / 8
            if part_index not in matched_indices and part.missing_seconds <= timeout:
                missing_seconds = part.missing_seconds + elapsed
                new_parts.append(replace(part, is_merged=False, missing_seconds=missing_seconds))
        return new_parts

    @staticmethod
    def _find_nearest_regions(regions: np.ndarray, region_count: int, selection: np.ndarray) -> list[int]:
        is_shadow = regions > 0
        distances = np.full(region_count, np.inf, np.float32)
        np.minimum.at(distances, regions[is_shadow], compute_distance(selection)[is_shadow])
        touching_count = np.count_nonzero(distances == 0)
        return (1 + np.argsort(distances[1:], kind="stable")[: touching_count + MAX_PART_COUNT]).tolist()

    def _store_parts(self, parts: list[ShadowPart], elapsed: float) -> None:
        selected = sorted((part for part in parts if part.is_selected), key=lambda part: -part.area)
        if len(selected) > MAX_PART_COUNT:
            # Dappled shade has many small regions, which move together.
            remainder = self._merge_masks(selected[MAX_PART_COUNT:], is_selected=True)
            selected[MAX_PART_COUNT:] = [replace(selected[MAX_PART_COUNT], mask=remainder)]
        distance = compute_distance(self._merge_masks(selected, is_selected=True))
        self._parts = selected + [
            part
            if part.missing_seconds or distance[part.mask].min() <= FRAGMENT_DISTANCE
            else replace(part, apart_seconds=part.apart_seconds + elapsed)
            for part in parts
            if not part.is_selected
        ]

    def _merge_masks(self, parts: Sequence[ShadowPart], *, is_selected: bool) -> np.ndarray:
        union = np.zeros(self._shape, bool)
        for part in parts:
            if part.is_selected == is_selected:
                union |= part.mask
        return union


def _translate_mask(mask: np.ndarray, shift: np.ndarray) -> np.ndarray:
    transform = np.column_stack([np.eye(2), np.round(shift)])
    return cv2.warpAffine(mask.view(np.uint8), transform, mask.shape[::-1], flags=cv2.INTER_NEAREST).view(bool)


def _find_edges(mask: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def _match_part(part: ShadowPart, shadow: np.ndarray, elapsed: float) -> ShadowPart:
    """Shift `part` to where its area and outline best fit the bool map `shadow`, and update its velocity."""
    left, top, width, height = cv2.boundingRect(part.mask.view(np.uint8))
    template = np.pad(part.mask[top : top + height, left : left + width], 1).astype(np.float32)
    margin = SEARCH_RADIUS + 1
    padded = cv2.copyMakeBorder(shadow.view(np.uint8), margin, margin, margin, margin, cv2.BORDER_REPLICATE)
    window = padded[top : top + height + 2 * margin, left : left + width + 2 * margin].astype(np.float32)
    # Inside a larger shadow every shift covers the area equally, and only the visible outline gives the position.
    scores = sum(
        cv2.matchTemplate(target, pattern / pattern.sum(), cv2.TM_CCORR)
        for target, pattern in ((window, template), (_find_edges(window), _find_edges(template)))
    )
    offsets = np.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1)
    penalty = np.hypot(offsets[:, None], offsets) * ((1.0 if part.is_merged else 0.5) / SEARCH_RADIUS)
    row, column = np.unravel_index(np.argmax(scores - penalty), penalty.shape)
    shift = np.array([offsets[column], offsets[row]])
    # A merged or reappearing part's position is less certain, so it corrects the velocity less.
    gain = 0.15 if part.is_merged or part.missing_seconds else 0.4
    return replace(part, mask=_translate_mask(part.mask, shift), velocity=part.velocity + gain * shift / elapsed)


def _find_nearest_part(parts: Sequence[ShadowPart], region: np.ndarray) -> list[int]:
    """Return the index of the part that a new `region` continues, or an empty list for a new shadow."""
    distance, area = compute_distance(region), np.count_nonzero(region)
    candidates = [
        (gap, index)
        for index, part in enumerate(parts)
        if (gap := distance[part.mask].min(initial=np.inf))
        <= (FRAGMENT_DISTANCE if part.missing_seconds or area < FRAGMENT_AREA_RATIO * part.area else MAX_GAP)
    ]
    return [min(candidates)[1]] if candidates else []


def _divide_region(region: np.ndarray, owners: Sequence[ShadowPart], selection_area: int) -> list[ShadowPart]:
    """Return `region` as one part, or as a selected and an unselected part if its `owners` have both labels."""
    if not owners:
        return [ShadowPart(region, False, np.zeros(2))]
    selected = [part for part in owners if part.is_selected]
    unselected = [part for part in owners if not part.is_selected]
    if selected and unselected:
        selected_area, unselected_area = (sum(part.area for part in group) for group in (selected, unselected))
        is_independent = any(part.apart_seconds >= INDEPENDENT_SECONDS for part in unselected)
        if selected_area < FRAGMENT_AREA_RATIO * min(selection_area, unselected_area):
            selected = []
        elif unselected_area < FRAGMENT_AREA_RATIO * selected_area and not is_independent:
            unselected = []
    groups = [group for group in (selected, unselected) if group]
    masks = [region]
    if len(groups) == 2:
        first, second = (compute_distance(np.logical_or.reduce([part.mask for part in group])) for group in groups)
        # Pixels that both shapes cover belong to both.
        masks = [region & (first <= second), region & ((second < first) | (second == 0))]
    return [
        replace(max(group, key=lambda part: part.area), mask=mask, is_merged=len(groups) == 2, missing_seconds=0)
        for group, mask in zip(groups, masks, strict=True)
        if mask.any()
    ]
