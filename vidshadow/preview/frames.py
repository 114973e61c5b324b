"""Estimates any frame of a clip on request: at once as a draft, then with the temporal state of a full render."""

import math
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from vidshadow.config import Settings
from vidshadow.editing.clip import TIME_TOLERANCE_SECONDS, Clip, ClipFrame, FrameCursor
from vidshadow.engine.estimate import Estimate
from vidshadow.engine.estimator import Estimator
from vidshadow.pipeline.loop import get_preroll_seconds

DRAFT_DECODE_TIMEOUT_SECONDS = 0.45
"""After decoding for this long towards a distant frame, the last frame reached is the draft."""

MAX_STEP_SECONDS = 0.15
"""Up to this far ahead, continuing the refined run is about as fast as a draft."""

MAX_DRAFT_SKIP_SECONDS = 1
MAX_CACHE_BYTES = 400 << 20
ESTIMATE_BYTES = 3 << 20


class EstimatedFrame(NamedTuple):
    frame: ClipFrame
    """Planar, and never modified."""
    estimate: Estimate
    next_time: float
    """The time of the next frame; infinite for the last."""
    is_refined: bool

    def is_shown_at(self, time: float) -> bool:
        return self.frame.time <= time + TIME_TOLERANCE_SECONDS < self.next_time


class FrameEstimator:
    """Not thread-safe. Times must be at least the clip's `start_time`."""

    def __init__(self, clip: Clip, settings: Settings) -> None:
        self._clip, self._preroll_seconds = clip, get_preroll_seconds(settings)
        self._estimator = Estimator(settings)
        self._draft_cursor: FrameCursor | None = None
        self._draft: EstimatedFrame | None = None
        self._draft_time = math.inf
        self._cursor: FrameCursor | None = None
        self._refined_start = math.inf
        """The time from which the frames of `_cursor` have had a full pre-roll."""
        self._cache: deque[EstimatedFrame] = deque()

    def get_draft(self, time: float) -> EstimatedFrame:
        """Return the best frame that is quick to get. It precedes `time` if decoding timed out: then call again."""
        if cached := self._find_cached(time):
            return cached
        if self._cursor and time >= self._refined_start and self._cursor.can_continue_to(time, MAX_STEP_SECONDS):
            return self._run_until(time, lambda: False) or self._cache[-1]
        deadline = monotonic() + DRAFT_DECODE_TIMEOUT_SECONDS
        cursor, max_seconds = self._draft_cursor, math.inf if time == self._draft_time else MAX_DRAFT_SKIP_SECONDS
        # A cursor omits frames before the time that it was opened for.
        if cursor is None or time < self._draft_time or not cursor.can_continue_to(time, max_seconds):
            cursor = self._draft_cursor = self._clip.seek_cursor(time)
        self._draft_time = time
        for _ in cursor.iter_until(time):
            if monotonic() > deadline:
                break
        assert cursor.frame is not None
        frame, image = cursor.frame.make_writable_planar()
        estimate = self._estimator.estimate_still(image, is_video_frame=not self._clip.is_photo)
        # Before `time` the cursor omits frames, so it does not show how long this one lasts.
        next_time = cursor.next_time if cursor.has_reached(time) else frame.time
        self._draft = EstimatedFrame(frame, estimate, next_time, self._clip.is_photo)
        return self._draft

    def get_refined(self, time: float, is_cancelled: Callable[[], bool]) -> EstimatedFrame | None:
        """Return the frame as an excerpt starting there renders it, or None if cancelled. Progress is kept."""
        if self._clip.is_photo:
            return self.get_draft(time)
        if (cached := self._find_cached(time)) and cached.is_refined:
            return cached
        can_continue = self._cursor and self._cursor.can_continue_to(time, 2 * self._preroll_seconds)
        if not can_continue or time < self._refined_start:
            self._cursor = self._clip.open_cursor(time, self._preroll_seconds)
            self._refined_start = 0 if time <= self._preroll_seconds else time
            self._estimator.reset()
            self._cache.clear()
        return self._run_until(time, is_cancelled)

    def close(self) -> None:
        for cursor in (self._cursor, self._draft_cursor):
            if cursor:
                cursor.close()

    def _find_cached(self, time: float) -> EstimatedFrame | None:
        return next((item for item in (*self._cache, self._draft) if item and item.is_shown_at(time)), None)

    def _run_until(self, time: float, is_cancelled: Callable[[], bool]) -> EstimatedFrame | None:
        assert self._cursor is not None
        for decoded in self._cursor.iter_until(time):
            frame, image = decoded.make_writable_planar()
            estimate, next_time = self._estimator.estimate_frame(image, frame.time), self._cursor.next_time
            self._cache.append(EstimatedFrame(frame, estimate, next_time, next_time > self._refined_start))
            frame_bytes = sum(plane.nbytes for plane in image.planes) + ESTIMATE_BYTES
            while len(self._cache) > max(MAX_CACHE_BYTES // frame_bytes, 1):
                self._cache.popleft()
            if is_cancelled():
                return None
        return self._cache[-1]
