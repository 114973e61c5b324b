"""Tracks each click through its shot, and turns the tracks into a protection mask per frame."""

import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.config import Settings
from vidshadow.editing.analysis import AnalyzedFrame, ClipAnalysis, get_block_index
from vidshadow.editing.clip import TIME_TOLERANCE_SECONDS, Clip
from vidshadow.editing.edits import Action, Click, Edits
from vidshadow.editing.frame_store import FrameStore
from vidshadow.editing.tracker import (
    CLICK_RADIUS,
    MIN_MATTE,
    SELECTED,
    Point,
    ShadowTracker,
    compute_distance,
    create_label_map,
    label_regions,
    select_shadow,
)

log = logging.getLogger(__name__)

MARGIN_RANGE = 12, 24
"""The distances from a selected shadow, in working pixels, between which its action fades out. The margin covers the
penumbra, and any difference between the analyzed matte and the rendered one."""

SAME_POINT_DISTANCE = 0.015
"""As a fraction of the frame's size."""


class TrackKey(NamedTuple):
    """Everything that determines a track, so that undoing a click or adding one reuses the other tracks."""

    click: Click
    excluded_points: tuple[Point, ...]
    """The clicks on the same frame with the opposite action."""
    conflicting_clicks: tuple[Click, ...]
    """The earlier-made clicks on other frames with the opposite action."""


@dataclass
class ClickTrack:
    group_id: int
    start_time: float
    end_time: float
    """The times of the first and last frames tracked so far."""
    is_complete: bool = False


class FrameSelection(NamedTuple):
    """(H, W) bool maps at working size, which do not overlap."""

    keep: np.ndarray
    remove: np.ndarray
    unselected: np.ndarray


class ShadowSelection:
    """One thread may call `advance_tracking` while others call `set_edits` and read the results so far."""

    def __init__(self, clip: Clip, settings: Settings, edits: Edits) -> None:
        self._analysis = ClipAnalysis(clip, settings)
        self._store = FrameStore[np.ndarray]()
        self._tracks: dict[TrackKey, ClickTrack] = {}
        self._jobs: dict[TrackKey, Generator[None]] = {}
        self._time_limits = -math.inf, math.inf
        self._tracked_frame_count = 0
        self.set_edits(edits)

    def set_edits(self, edits: Edits) -> None:
        self.default_action: Action = edits.get_default_action()
        self._keys = list(_iter_track_keys(edits.clicks))

    def get_track(self, click: Click) -> ClickTrack | None:
        return next((self._tracks.get(key) for key in self._keys if key.click == click), None)

    def has_pending_tracks(self) -> bool:
        return bool(self._get_pending_keys())

    def track_clicks(self, start: float, stop: float, progress: Callable[[int, None], None] | None) -> None:
        """Track every click, as far as is needed for the frames from `start` to `stop`."""
        self._time_limits = start, stop
        for number, key in enumerate(self._keys, 1):
            log.info("Tracking click %d of %d", number, len(self._keys))
            while key in self._get_pending_keys():
                self._advance_track(key)
                if progress:
                    progress(self._tracked_frame_count, None)
        self._analysis.close()

    def advance_tracking(self) -> None:
        """Extend the shortest pending track by one block of analysis."""

        def get_length(key: TrackKey) -> float:
            return track.end_time - track.start_time if (track := self._tracks.get(key)) else -1

        if keys := self._get_pending_keys():
            self._advance_track(min(keys, key=get_length))

    def select_pixels(self, time: float, matte: np.ndarray) -> FrameSelection:
        """Divide the shadows of the frame at `time`, whose rendered matte is `matte`, by action."""
        shadow = matte > MIN_MATTE
        keep, remove, analyzed_shadow = (np.zeros_like(shadow) for _ in range(3))
        for key in self._keys:
            if (labels := self._read_labels(key, time, shadow)) is not None:
                selected = labels == SELECTED
                analyzed_shadow |= labels > 0
                keep = keep | selected if key.click.action == "keep" else keep & ~selected
                remove = remove | selected if key.click.action == "remove" else remove & ~selected
        unselected = analyzed_shadow & ~keep & ~remove
        # A rendered region can extend beyond the analyzed one, since the render has a longer history.
        regions = label_regions(shadow)[1]
        in_keep, in_remove, in_unselected = (
            shadow & np.isin(regions, np.unique(regions[mask])) for mask in (keep, remove, unselected)
        )
        keep |= in_keep & ~in_remove & ~in_unselected
        remove |= in_remove & ~in_keep & ~in_unselected
        return FrameSelection(keep, remove, unselected | (shadow & ~in_keep & ~in_remove))

    def get_protection(self, time: float, matte: np.ndarray) -> np.ndarray | None:
        """Return the upright uint8 protection at working size, 255 where shadows are kept; None if none is."""
        keeps_unselected = self.default_action == "keep"
        default_protection = _FULL_PROTECTION if keeps_unselected else None
        if not any(self._may_cover(key, time) for key in self._keys):
            return default_protection
        keep, remove, unselected = self.select_pixels(time, matte)
        exceptions, remainder = (remove, keep) if keeps_unselected else (keep, remove)
        if not exceptions.any():
            return default_protection
        distance = compute_distance(exceptions)
        weight = np.clip(0.5 + (compute_distance(remainder | unselected) - distance) / 3, 0, 1)
        weight *= np.clip((MARGIN_RANGE[1] - distance) / (MARGIN_RANGE[1] - MARGIN_RANGE[0]), 0, 1)
        return cv2.convertScaleAbs(1 - weight if keeps_unselected else weight, alpha=255)

    def close(self) -> None:
        self._analysis.close()
        self._store.close()

    def _get_pending_keys(self) -> list[TrackKey]:
        return [key for key in self._keys if not (key in self._tracks and self._tracks[key].is_complete)]

    def _may_cover(self, key: TrackKey, time: float) -> bool:
        track = self._tracks.get(key)
        start, end = (track.start_time, track.end_time) if track else (key.click.time, key.click.time)
        return start - TIME_TOLERANCE_SECONDS <= time <= end + TIME_TOLERANCE_SECONDS

    def _read_labels(self, key: TrackKey, time: float, shadow: np.ndarray) -> np.ndarray | None:
        if not self._may_cover(key, time):
            return None
        track, tolerance = self._tracks.get(key), TIME_TOLERANCE_SECONDS / 4
        if track and (rows := self._store.read_values(track.group_id, time - tolerance, time + tolerance)):
            return cv2.resize(rows[0], shadow.shape[::-1], interpolation=cv2.INTER_NEAREST)
        # Until the analysis reaches a new click, the preview selects from the clicked frame's own matte.
        return create_label_map(shadow, select_shadow(shadow, key.click.point, key.excluded_points))

    def _advance_track(self, key: TrackKey) -> None:
        if key not in self._tracks:
            self._tracks[key] = ClickTrack(len(self._tracks), key.click.time, key.click.time)
            self._jobs[key] = self._track_click(key, self._tracks[key])
        try:
            next(self._jobs[key])
        except StopIteration:
            self._tracks[key].is_complete = True
            del self._jobs[key]

    def _track_click(self, key: TrackKey, track: ClickTrack) -> Generator[None]:
        """Track forward and backward in turn, yielding after each block."""
        click = key.click
        times = [*self._time_limits, *(other.time for other in key.conflicting_clicks)]
        seed_frame = None
        for frame in self._analysis.iter_block(get_block_index(click.time)):
            seed_frame = frame
            if frame.next_time > click.time + TIME_TOLERANCE_SECONDS:
                break
        assert seed_frame is not None, "every block of a clip shows a frame"
        selected = select_shadow(seed_frame.shadow, click.point, key.excluded_points)
        has_found_shadow = bool(selected.any())
        if not has_found_shadow:
            # The matte can miss a shadow on one frame, and show it on the next.
            height, width = selected.shape
            center = int(click.x * (width - 1)), int(click.y * (height - 1))
            selected = cv2.circle(selected.view(np.uint8), center, CLICK_RADIUS // 2, 1, -1).view(bool)
        self._store.write_value(track.group_id, seed_frame.time, create_label_map(seed_frame.shadow, selected))
        track.start_time = track.end_time = seed_frame.time
        directions = [
            self._track_direction(key, track, seed_frame, selected, step, limit)
            for step, limit in ((1, max(times)), (-1, min(times)))
        ]
        for _ in itertools.zip_longest(*directions):
            yield
        if not has_found_shadow:
            log.warning("no shadow is detected at the click at %g s (x %g, y %g)", click.time, click.x, click.y)

    def _track_direction(
        self, key: TrackKey, track: ClickTrack, seed_frame: AnalyzedFrame, selected: np.ndarray, step: int, limit: float
    ) -> Generator[None]:
        """Track from `seed_frame` to a cut, the time `limit` or the loss of the shadow. `step` is 1 or -1."""
        tracker, previous = ShadowTracker(seed_frame.shadow, selected), seed_frame
        for block_index in itertools.count(get_block_index(key.click.time), step):
            is_at_end = previous.next_time == math.inf if step > 0 else previous.starts_shot or block_index < 0
            if is_at_end or step * (previous.time - limit) >= 0:
                return
            for frame in self._iter_frames_after(previous.time, block_index, step):
                later = frame if step > 0 else previous
                if later.starts_shot or frame.shadow.shape != previous.shadow.shape:
                    return
                tracker.track_frame(frame.shadow, step * later.camera_shift, abs(frame.time - previous.time))
                if tracker.is_lost:
                    return
                selection = tracker.get_selection()
                if any(
                    frame.is_shown_at(click.time) and _covers_point(selection, frame.shadow, click.point)
                    for click in key.conflicting_clicks
                ):
                    # The correction then applies from its own frame away from the click that it contradicts.
                    setattr(track, "end_time" if step > 0 else "start_time", seed_frame.time)
                    return
                self._store.write_value(track.group_id, frame.time, create_label_map(frame.shadow, selection))
                track.start_time, track.end_time = min(track.start_time, frame.time), max(track.end_time, frame.time)
                previous = frame
                self._tracked_frame_count += 1
                if step * (frame.time - limit) >= 0:
                    return
            yield

    def _iter_frames_after(self, time: float, block_index: int, step: int) -> Iterable[AnalyzedFrame]:
        frames = self._analysis.iter_block(block_index)
        if step > 0:
            return (frame for frame in frames if frame.time > time)
        return reversed(list(itertools.takewhile(lambda frame: frame.time < time, frames)))


_FULL_PROTECTION = np.full((1, 1), 255, np.uint8)


def _iter_track_keys(clicks: tuple[Click, ...]) -> Iterator[TrackKey]:
    def is_same_frame(first: Click, second: Click) -> bool:
        return abs(first.time - second.time) <= TIME_TOLERANCE_SECONDS

    effective_clicks = [
        click
        for index, click in enumerate(clicks)
        if not any(
            is_same_frame(click, later) and math.dist(click.point, later.point) < SAME_POINT_DISTANCE
            for later in clicks[index + 1 :]
        )
    ]
    for index, click in enumerate(effective_clicks):
        opposites = [(i, other) for i, other in enumerate(effective_clicks) if other.action != click.action]
        yield TrackKey(
            click,
            tuple(other.point for _, other in opposites if is_same_frame(click, other)),
            tuple(other for i, other in opposites if i < index and not is_same_frame(click, other)),
        )


def _covers_point(selection: np.ndarray, shadow: np.ndarray, point: Point) -> bool:
    """Return whether a click at `point` would pick the `selection` part of `shadow`."""
    height, width = selection.shape
    pixel = int(point[1] * (height - 1)), int(point[0] * (width - 1))
    return bool(compute_distance(selection)[pixel] <= min(CLICK_RADIUS, compute_distance(shadow & ~selection)[pixel]))
