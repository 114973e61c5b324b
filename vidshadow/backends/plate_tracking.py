"""Decides on which frames the CPU locates the plate."""

from collections.abc import Sequence

import numpy as np

from vidshadow.backends.regions import Stage
from vidshadow.engine.state import MIN_TRACKED_SECONDS, TIME_TOLERANCE_SECONDS, UPDATE_INTERVAL_SECONDS

CHANGE_THRESHOLD = 0.008
MAX_CHANGED_FRACTION = 0.15
"""Shake or a change of exposure alters more of the frame than this, by more than the threshold in green."""


class PlateTracker:
    """Runs the stage `track_plate` only for updates while the camera is still, or while the plate is too new to use."""

    def __init__(self, track_plate: Stage) -> None:
        self._track_plate = track_plate
        self._reference: np.ndarray | None = None
        """The green of the last tracked frame, if the plate was usable there."""
        self._skipped_seconds = 0.0

    def __call__(
        self, frame: np.ndarray, starts_shot: np.ndarray, elapsed: np.ndarray, options: np.ndarray, *state: np.ndarray
    ) -> Sequence[np.ndarray]:
        _, transform, exposure, timers = state
        tracked_seconds, _, update_age = timers.ravel()
        elapsed, zero = elapsed + self._skipped_seconds, np.zeros_like(starts_shot)
        is_due = starts_shot.item() or update_age + elapsed.item() > UPDATE_INTERVAL_SECONDS - TIME_TOLERANCE_SECONDS
        if not is_due and (tracked_seconds + elapsed.item() <= MIN_TRACKED_SECONDS or self._is_still(frame)):
            self._skipped_seconds = elapsed.item()
            return transform, exposure, timers, zero + (self._reference is not None), zero, zero
        result = self._track_plate(frame, starts_shot, elapsed, options, *state)
        self._reference, self._skipped_seconds = frame[0, 1] if result[3].item() else None, 0
        return result

    def _is_still(self, frame: np.ndarray) -> bool:
        if self._reference is None:
            return False
        return bool((np.abs(frame[0, 1] - self._reference) > CHANGE_THRESHOLD).mean() < MAX_CHANGED_FRACTION)
