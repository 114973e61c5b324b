"""Runs the frame loop on the newest frame of a live source, and measures it."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from vidshadow.config import QualityPreset, Settings
from vidshadow.media.capture import Capture
from vidshadow.pipeline.loop import FrameLoop
from vidshadow.pipeline.outputs.base import FrameResult
from vidshadow.pipeline.threads import lower_thread_priority
from vidshadow.realtime.quality import AdaptiveQualityController
from vidshadow.realtime.reader import LiveReader

LATENCY_BIN_MS, LATENCY_BIN_COUNT = 0.25, 20_000
MOVING_AVERAGE_WEIGHT = 0.1


class LatencyStatistics:
    """A latency histogram, in fixed memory for a run of any length, and moving averages for display."""

    def __init__(self) -> None:
        self._histogram = np.zeros(LATENCY_BIN_COUNT, np.int64)
        self._previous_time = self._mean_interval = 0.0
        self.frame_count, self.recent_latency_ms = 0, 0.0

    @property
    def recent_fps(self) -> float:
        return 1 / self._mean_interval if self._mean_interval else 0

    def record_frame(self, arrival_time: float, output_time: float) -> None:
        latency_ms = 1000 * max(output_time - arrival_time, 0)
        self._histogram[min(int(latency_ms / LATENCY_BIN_MS), LATENCY_BIN_COUNT - 1)] += 1
        if self.frame_count:
            weight = max(MOVING_AVERAGE_WEIGHT, 1 / self.frame_count)
            self._mean_interval += weight * (output_time - self._previous_time - self._mean_interval)
            self.recent_latency_ms += weight * (latency_ms - self.recent_latency_ms)
        self._previous_time = output_time
        self.frame_count += 1

    def get_percentile_ms(self, percentile: float) -> float:
        bin_index = np.searchsorted(np.cumsum(self._histogram), self.frame_count * percentile / 100)
        return float(bin_index + 1) * LATENCY_BIN_MS


class LiveSession:
    """Connects and warms up on construction. Iterating starts the clock and yields each processed frame."""

    def __init__(self, capture: Capture, settings: Settings, duration: float | None = None) -> None:
        self._source_name = capture.name
        with ExitStack() as stack:
            self.reader = stack.enter_context(LiveReader(capture, duration))
            executor = ThreadPoolExecutor(1, "vidshadow-context", lower_thread_priority)
            stack.callback(executor.shutdown, cancel_futures=True)
            thread_count = min(max((os.process_cpu_count() or 1) // 2, 1), 4)
            self.loop = stack.enter_context(
                FrameLoop(settings, threads=thread_count, executor=executor, batching=False)
            )
            estimator = self.loop.estimator
            self._controller = AdaptiveQualityController(estimator.preset)
            if estimator.backend.name == "cpu":
                self._controller.select_initial_preset(self._warm_up_preset, float(1 / self.reader.track.frame_rate))
            else:
                self._warm_up_preset(estimator.preset)
            estimator.preset = self._controller.preset
            self._exit_stack = stack.pop_all()
        self.statistics = LatencyStatistics()
        self._start_time = time.monotonic()

    def __iter__(self) -> Iterator[FrameResult]:
        estimator, previous_input_count, consumer_seconds = self.loop.estimator, 0, 0.0
        self._start_time = time.monotonic()
        self.reader.start()
        for frame, arrival_time in self.reader.frames:
            input_count, start_time = self.reader.frame_count, time.monotonic()
            [result] = self.loop.iter_results([frame])
            assert isinstance(result, FrameResult)
            end_time = time.monotonic()
            self.statistics.record_frame(arrival_time, end_time)
            # A lower preset would not shorten the time that the frame waited for a slow consumer.
            latency = end_time - min(arrival_time + consumer_seconds, start_time)
            if estimator.backend.name == "cpu":  # On a GPU a new working size would stall for a new engine.
                self._controller.record_frame(
                    frame.time, end_time - start_time, latency, input_count - previous_input_count
                )
                estimator.preset = self._controller.preset
            previous_input_count = input_count
            yield result
            consumer_seconds = time.monotonic() - end_time
        if self.reader.error:
            raise self.reader.error

    def create_summary(self) -> dict[str, Any]:
        seconds, output_count = time.monotonic() - self._start_time, self.statistics.frame_count
        input_count, backend = self.reader.frame_count, self.loop.estimator.backend
        return {
            "source": self._source_name,
            "frames_in": input_count,
            "frames_out": output_count,
            "frames_dropped": input_count - output_count,
            "seconds": seconds,
            "fps": output_count / max(seconds, 1e-3),
            "latency_p50_ms": self.statistics.get_percentile_ms(50),
            "latency_p95_ms": self.statistics.get_percentile_ms(95),
            "reconnections": self.reader.reconnection_count,
            "backend": backend.name,
            "skipped": backend.skipped_backends,
        }

    def _warm_up_preset(self, preset: QualityPreset) -> float:
        self.loop.estimator.preset = preset
        return self.loop.estimator.warm_up(self.reader.track.first_frame.copy().make_writable_planar()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
