"""Estimates the mattes and camera motion that tracking needs, on demand and in fixed blocks of time.

Each block starts from a reset estimator, so its result does not depend on which blocks were requested before. The
preview, an excerpt and the full render therefore track a click identically.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.config import Settings
from vidshadow.editing.clip import TIME_TOLERANCE_SECONDS, Clip
from vidshadow.editing.frame_store import FrameStore
from vidshadow.editing.tracker import MIN_MATTE
from vidshadow.engine.estimator import Estimator

BLOCK_SECONDS = 2.0
BLOCK_PREROLL_SECONDS = 0.6


class AnalyzedFrame(NamedTuple):
    time: float
    next_time: float
    """The time of the next frame; infinite for the last."""
    shadow: np.ndarray
    """(H, W) bool, upright at working size."""
    camera_shift: np.ndarray
    """The median optical flow from the previous frame: x and y in working pixels."""
    starts_shot: bool

    def is_shown_at(self, time: float) -> bool:
        return self.time <= time + TIME_TOLERANCE_SECONDS < self.next_time


def get_analysis_settings(settings: Settings) -> Settings:
    """Reset the options that only limit or scale the correction, so that a shadow is tracked whole."""
    defaults = Settings()
    names = ("strength", "smooth", "shadows", "region", "protect", "only", "edits")
    return replace(settings, **{name: getattr(defaults, name) for name in names})


def get_block_index(time: float) -> int:
    return math.floor((time + TIME_TOLERANCE_SECONDS) / BLOCK_SECONDS)


class ClipAnalysis:
    def __init__(self, clip: Clip, settings: Settings) -> None:
        self._clip, self._settings = clip, get_analysis_settings(settings)
        self._store = FrameStore[AnalyzedFrame]()
        self._complete_blocks: set[int] = set()
        self._estimator: Estimator | None = None
        self._paused_blocks: dict[int, Generator[AnalyzedFrame]] = {}
        """The block that a consumer left unfinished. There is at most one, since blocks share the estimator."""
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)

    def iter_block(self, block_index: int) -> Iterator[AnalyzedFrame]:
        """Yield the frames shown during a block, estimating only those that are consumed. One block at a time."""
        last_time = -math.inf
        for frame in self._store.read_values(block_index, -math.inf, math.inf):
            last_time = frame.time
            yield frame
        if block_index in self._complete_blocks:
            return
        frames = self._paused_blocks.get(block_index) or self._analyze_block(block_index)
        self._paused_blocks = {}
        for frame in frames:
            if frame.time > last_time:
                self._store.write_value(block_index, frame.time, frame)
                self._paused_blocks = {block_index: frames}
                yield frame
                self._paused_blocks = {}
        self._complete_blocks.add(block_index)

    def close(self) -> None:
        self._store.close()
        self._paused_blocks, self._estimator = {}, None

    def _analyze_block(self, block_index: int) -> Generator[AnalyzedFrame]:
        if self._estimator is None:
            self._estimator = Estimator(self._settings.for_stills() if self._clip.is_photo else self._settings)
        estimator = self._estimator
        estimator.reset()
        start, previous_luma = block_index * BLOCK_SECONDS, None
        with closing(self._clip.open_cursor(start, BLOCK_PREROLL_SECONDS)) as cursor:
            for frame in cursor.iter_until(start + BLOCK_SECONDS - 2 * TIME_TOLERANCE_SECONDS):
                image = frame.make_writable_planar()[1]
                estimate = (
                    estimator.estimate_still(image)
                    if self._clip.is_photo
                    else estimator.estimate_frame(image, frame.time)
                )
                luma = cv2.convertScaleAbs(estimate.get_working_rgb().mean(0), alpha=255)
                # A cursor that has not reached `start` is still in the pre-roll.
                if cursor.has_reached(start):
                    is_continuous = previous_luma is not None and not estimate.get_starts_shot()
                    shift = self._estimate_shift(previous_luma, luma) if is_continuous else np.zeros(2)
                    # Without a previous frame nothing shows a cut, and the previous block decides.
                    starts_shot = previous_luma is not None and estimate.get_starts_shot()
                    yield AnalyzedFrame(
                        frame.time, cursor.next_time, estimate.get_matte() > MIN_MATTE, shift, starts_shot
                    )
                previous_luma = luma

    def _estimate_shift(self, previous_luma: np.ndarray | None, luma: np.ndarray) -> np.ndarray:
        flow = self._flow.calc(previous_luma, luma, None)  # type: ignore[call-overload]
        return np.median(flow[::4, ::4].reshape(-1, 2), axis=0)
