"""Decides on which frames the CPU runs the context encoder."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.backends.incremental_encoder import PatchTracker
from vidshadow.engine.dataflow import FramePyramid, Motion, StageRunner

type SubmitFunction = Callable[[np.ndarray, np.ndarray | None], Future[np.ndarray]]
"""Starts to compute the context of an image, and encodes the patches of a mask, or all of them."""

MAX_INTERVAL_SECONDS = 1.0
"""The age at which a context is replaced even if nothing has changed."""

MIN_STALE_FRACTION = 0.002
"""With more of the frame stale, the context is replaced after one interval."""

BURST_ENTERING_FRACTION = 0.012
BURST_INTERVAL_RATIO = 1 / 7
"""While that much of the frame is new at its border, its moving patches are encoded at this fraction of an interval."""

MIN_OBJECT_DISPLACEMENT = 0.02
"""In units of half the frame."""

MAX_BURST_LENGTH = 15
BURST_CREDIT_SECONDS = 0.1
"""Each context of a burst needs this much earlier time with nothing entering."""

PAN_SECONDS, PAN_STRAIGHTNESS, MIN_PAN_DISPLACEMENT = 2.0, 0.7, 0.01
"""A pan earns no bursts. Unlike shake, it displaces the frame by most of the length of its recent path."""

MIN_ABRUPT_FRACTION = 0.03
ABRUPT_RATIO = 4
"""A frame changes abruptly if its changed fraction exceeds both the minimum and this multiple of its recent mean."""


class Keyframe(NamedTuple):
    time: float
    image: np.ndarray
    context: Future[np.ndarray]
    flow: np.ndarray
    """From the current frame to this one."""
    warped_image: np.ndarray
    stale_regions: np.ndarray
    stale_fraction: float = 0
    entering_fraction: float = 0


class KeyframeScheduler:
    """The schedule depends only on the frames, unless `allow_lag` lets frames go on while the encoder runs.

    Even then, the first frame of a shot and a frame that changes abruptly wait for their own context.
    """

    def __init__(self, run_stage: StageRunner, *, allow_lag: bool) -> None:
        self._run_stage, self._allow_lag = run_stage, allow_lag
        self._current: Keyframe | None = None
        self._pending: Keyframe | None = None
        self._patch_tracker: PatchTracker
        self._mean_change: float | None = None
        self._burst_credit = self._time = 0.0
        self._displacement, self._path_length = np.zeros(2), 0.0

    def select_keyframe(
        self,
        pyramid: FramePyramid,
        motion: Motion,
        time: float,
        interval_seconds: float,
        submit: SubmitFunction,
    ) -> Keyframe:
        """Return the key frame for the next frame."""
        elapsed, self._time = time - self._time, time
        is_abrupt = self._detect_abrupt_change(motion)
        if self._current is None or motion.starts_shot.item():
            self._patch_tracker = PatchTracker(pyramid.half, time)
            self._current, self._pending = _create_keyframe(pyramid, time, submit(pyramid.full, None)), None
            return self._current
        if is_abrupt:
            self._current, self._pending = self._encode_changes(pyramid, interval_seconds, submit), None
            return self._current

        self._current = self._track_keyframe(self._current, pyramid, motion)
        self._update_burst_credit(self._current, motion, elapsed)
        if self._pending:
            self._pending = self._track_keyframe(self._pending, pyramid, motion)
        else:
            self._pending = self._renew_keyframe(self._current, pyramid, interval_seconds, submit)
        if self._pending and (not self._allow_lag or self._pending.context.done()):
            self._current, self._pending = self._pending, None
        return self._current

    def _detect_abrupt_change(self, motion: Motion) -> bool:
        if motion.starts_shot.item():
            self._mean_change = None
            return False
        change = float(motion.change.mean())
        mean_change = change if self._mean_change is None else self._mean_change
        self._mean_change = mean_change + 0.2 * (change - mean_change)
        return change > max(MIN_ABRUPT_FRACTION, ABRUPT_RATIO * mean_change)

    def _update_burst_credit(self, keyframe: Keyframe, motion: Motion, elapsed: float) -> None:
        shift, retention = np.median(motion.flow[0, :, ::4, ::4], (1, 2)), np.exp(-elapsed / PAN_SECONDS)
        self._displacement = self._displacement * retention + shift
        self._path_length = self._path_length * retention + np.hypot(*shift)
        is_panning = np.hypot(*self._displacement) > PAN_STRAIGHTNESS * self._path_length + MIN_PAN_DISPLACEMENT
        if not is_panning and keyframe.entering_fraction < BURST_ENTERING_FRACTION:
            self._burst_credit = min(self._burst_credit + elapsed / BURST_CREDIT_SECONDS, MAX_BURST_LENGTH)

    def _renew_keyframe(
        self, keyframe: Keyframe, pyramid: FramePyramid, interval_seconds: float, submit: SubmitFunction
    ) -> Keyframe | None:
        """Return the successor of `keyframe` if one is due."""
        # One millisecond of tolerance, for containers that round their timestamps.
        age, is_static = self._time - keyframe.time + 1e-3, keyframe.stale_fraction <= MIN_STALE_FRACTION
        if age >= max(interval_seconds, MAX_INTERVAL_SECONDS * is_static):
            return self._encode_changes(pyramid, interval_seconds, submit)
        is_due = keyframe.entering_fraction > BURST_ENTERING_FRACTION and age >= BURST_INTERVAL_RATIO * interval_seconds
        if is_due and self._burst_credit >= 1:
            self._burst_credit -= 1
            is_changed = self._patch_tracker.find_changed_patches(pyramid.half, self._time)
            return self._encode_patches(pyramid, is_changed & _find_moving_patches(keyframe), submit)
        return None

    def _encode_changes(self, pyramid: FramePyramid, interval_seconds: float, submit: SubmitFunction) -> Keyframe:
        """With an interval of 0, every patch counts as changed."""
        is_changed = self._patch_tracker.find_changed_patches(pyramid.half, self._time)
        return self._encode_patches(pyramid, is_changed | (interval_seconds == 0), submit)

    def _encode_patches(self, pyramid: FramePyramid, patch_mask: np.ndarray, submit: SubmitFunction) -> Keyframe:
        self._patch_tracker.record_patches(pyramid.half, self._time, patch_mask)
        return _create_keyframe(pyramid, self._time, submit(pyramid.full, patch_mask))

    def _track_keyframe(self, keyframe: Keyframe, pyramid: FramePyramid, motion: Motion) -> Keyframe:
        flow, warped_image, stale_regions, *fractions = self._run_stage(
            "track_keyframe", pyramid.eighth, motion.flow, keyframe.image, keyframe.flow
        )
        return Keyframe(*keyframe[:3], flow, warped_image, stale_regions, *(fraction.item() for fraction in fractions))


def _find_moving_patches(keyframe: Keyframe) -> np.ndarray:
    """Return the patches near what is stale or moves relative to the background. Camera shake changes all others."""
    flow = keyframe.flow[0]
    is_moving = np.hypot(*(flow - np.median(flow, (1, 2), keepdims=True))) > MIN_OBJECT_DISPLACEMENT
    is_near = cv2.dilate(np.maximum(keyframe.stale_regions[0, 0], is_moving), np.ones((5, 5)))
    return cv2.resize(is_near, None, fx=0.5, fy=0.5) > 0


def _create_keyframe(pyramid: FramePyramid, time: float, context: Future[np.ndarray]) -> Keyframe:
    image = pyramid.eighth
    return Keyframe(time, image, context, np.zeros_like(image[:, :2]), image, np.zeros_like(image[:, :1]))
