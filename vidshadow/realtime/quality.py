"""Selects the quality preset of a live session from its load and latency."""

import logging
from collections.abc import Callable

import numpy as np

from vidshadow.config import QUALITY_PRESETS, QualityPreset

log = logging.getLogger(__name__)

MIN_PRESET = QUALITY_PRESETS["fast"]._replace(patch_count=120, encoder_interval_seconds=0.5)
WINDOW_SECONDS = 2
MAX_LOAD, IDLE_LOAD = 0.9, 0.4
MAX_INITIAL_LOAD = 0.5
"""The warm-up has the machine to itself, and a frame takes about 1.5 times as long beside the other threads."""
MIN_LATENCY_BUDGET_SECONDS = 0.040
LATENCY_BUDGET_FRAMES = 1.2
"""The budget for the 95th percentile in frame intervals, where that exceeds the minimum: 40 ms at 30 fps."""
IDLE_LATENCY_FRACTION = 0.7
MIN_IDLE_WINDOWS, MAX_IDLE_WINDOWS = 5, 150


class AdaptiveQualityController:
    """Steps `preset` down after a window of high load or latency, and up after several idle windows.

    Load is the processing time that every input frame would have needed, as a fraction of the window.
    """

    def __init__(self, requested_preset: QualityPreset) -> None:
        cheaper_presets = (QUALITY_PRESETS["fast"], MIN_PRESET)
        self._presets = [requested_preset]
        self._presets += [preset for preset in cheaper_presets if preset.patch_count < requested_preset.patch_count]
        self._preset_index = self._idle_window_count = self._input_frame_count = 0
        self._required_idle_windows, self._has_stepped_up = MIN_IDLE_WINDOWS, False
        self._busy_seconds = self._window_start = 0.0
        self._latencies: list[float] = []

    def select_initial_preset(self, warm_up: Callable[[QualityPreset], float], frame_interval: float) -> None:
        """Start at the best preset that leaves time for decoding and outputs. `warm_up` returns seconds per frame.

        Every preset is warmed up, so that a later change does not stall.
        """
        loads = [warm_up(preset) / frame_interval for preset in self._presets]
        self._preset_index = next(
            (index for index, load in enumerate(loads) if load < MAX_INITIAL_LOAD), len(loads) - 1
        )

    @property
    def preset(self) -> QualityPreset:
        return self._presets[self._preset_index]

    def record_frame(
        self, frame_time: float, processing_seconds: float, latency_seconds: float, input_frame_count: int
    ) -> None:
        """`input_frame_count` counts this frame and those dropped since the previous call."""
        self._busy_seconds += processing_seconds * input_frame_count
        self._input_frame_count += input_frame_count
        self._latencies.append(latency_seconds)
        window_seconds = frame_time - self._window_start
        if window_seconds < WINDOW_SECONDS:
            return
        frame_interval = window_seconds / max(self._input_frame_count, 1)
        latency_budget = max(MIN_LATENCY_BUDGET_SECONDS, LATENCY_BUDGET_FRAMES * frame_interval)
        # "lower" ignores a single outlier, such as a shot's first frame, even in a window of few frames.
        latency_p95 = float(np.percentile(self._latencies, 95, method="lower"))
        self._update_preset(self._busy_seconds / window_seconds, latency_p95 / latency_budget)
        self._busy_seconds, self._input_frame_count, self._latencies, self._window_start = 0, 0, [], frame_time

    def _update_preset(self, load: float, latency_fraction: float) -> None:
        is_idle = load < IDLE_LOAD and latency_fraction < IDLE_LATENCY_FRACTION
        self._idle_window_count = self._idle_window_count + 1 if is_idle else 0
        if (load > MAX_LOAD or latency_fraction > 1) and self._preset_index + 1 < len(self._presets):
            self._preset_index += 1
            if self._has_stepped_up:  # Exponential back-off, so that the preset does not oscillate.
                self._required_idle_windows = min(2 * self._required_idle_windows, MAX_IDLE_WINDOWS)
            self._has_stepped_up = False
            log.info("Reducing the working size to stay in real time")
        elif self._idle_window_count >= self._required_idle_windows and self._preset_index:
            self._preset_index, self._idle_window_count, self._has_stepped_up = self._preset_index - 1, 0, True
