"""Keeps a run within its wall-clock budget, also when other processes compete for the CPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

THREAD_PROBE_INTERVAL = 60
"""Measurements between two trials of the thread counts that are not in use."""


class TimeBudget:
    """`seconds` of wall-clock time from `start_time`, a value of `time.monotonic`."""

    def __init__(self, seconds: float, start_time: float | None = None) -> None:
        self.seconds = seconds
        self._start_time = time.monotonic() if start_time is None else start_time

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self.elapsed_seconds

    @property
    def is_exhausted(self) -> bool:
        return self.remaining_seconds <= 0

    def allocate_fraction(self, fraction: float) -> "TimeBudget":
        """Return a budget that starts now and lasts `fraction` of the remaining time."""
        return TimeBudget(fraction * max(self.remaining_seconds, 0))

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude the block's duration from `elapsed_seconds`."""
        pause_time = time.monotonic()
        try:
            yield
        finally:
            self._start_time += time.monotonic() - pause_time


class ThreadCountSelector:
    """Sets torch's thread count to whichever of 1, half of `max_count` and `max_count` last ran a workload fastest.

    OpenMP threads spin at every barrier, so with one core taken by another process a full pool is many times slower
    than a smaller one.
    """

    def __init__(self, max_count: int) -> None:
        self._durations = dict.fromkeys(sorted({1, max(max_count // 2, 1), max_count}), 0.0)
        self._measurement_count = 0
        self._thread_count = 1
        self.apply_thread_count()

    def record_duration(self, seconds: float) -> None:
        """Record that one unit of work took `seconds` at the current thread count, and set the count for the next."""
        self._durations[self._thread_count] = seconds
        self._measurement_count += 1
        # The first unit includes one-time initialization, so it is measured again.
        if self._measurement_count == 1 or self._measurement_count % THREAD_PROBE_INTERVAL == 0:
            # A count that was far slower is retried less often, which bounds the time lost to trials.
            for count, duration in self._durations.items():
                self._durations[count] = 0 if duration <= 3 * seconds else duration / 2
        self._thread_count = min(self._durations, key=self._durations.__getitem__)
        self.apply_thread_count()

    def apply_thread_count(self) -> None:
        torch.set_num_threads(self._thread_count)


@contextmanager
def use_single_thread() -> Iterator[int]:
    """Set torch's thread count to 1, yield the previous count, and restore it on exit."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield thread_count
    finally:
        torch.set_num_threads(thread_count)


def order_coarse_to_fine(count: int) -> list[int]:
    """Return range(`count`) in bit-reversed order, so that work which stops early has still covered the whole range."""
    return sorted(range(count), key=lambda index: f"{index:032b}"[::-1])
