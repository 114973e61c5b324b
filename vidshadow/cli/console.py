"""Console output. Messages and progress go to stderr, so that stdout holds only results."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from vidshadow.errors import redact_credentials
from vidshadow.pipeline.summary import Progress

PROGRESS_INTERVAL_SECONDS = 10


def escape_control_characters(text: object) -> str:
    """Redact credentials, and escape the line breaks and terminal sequences that a file name can contain."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in redact_credentials(str(text)))


def print_message(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]], *, stderr: bool = False) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    console = Console(stderr=stderr)
    console.width = console.width if console.is_terminal else 1000
    console.print(table)


class MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # After SIGHUP the terminal is gone, and cleanup must still run.
            print_message(("note: " if record.levelno >= logging.WARNING else "") + record.getMessage())


class ProgressLog:
    """Progress lines for log files: one per `PROGRESS_INTERVAL_SECONDS`, and none if stderr is a terminal."""

    def __init__(self) -> None:
        self._is_enabled = not sys.stderr.isatty()
        self._last_time: float | None = None

    def report(self, format_line: Callable[[], str]) -> None:
        """Print `format_line()` if the interval has elapsed. The first call only starts the timer."""
        now = time.monotonic()
        if self._last_time is None:
            self._last_time = now
        elif self._is_enabled and now - self._last_time >= PROGRESS_INTERVAL_SECONDS:
            self._last_time = now
            with suppress(OSError):  # A closed log pipe must not abort the job.
                print_message(f"progress: {format_line()}")


class ProgressMeter:
    """Measures speed and remaining time from the first update, whose count is not 0 in a resumed job."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._baseline: tuple[float, int, float] | None = None

    def format_status(self, count: int, fraction: float | None) -> str:
        now = time.monotonic()
        if self._baseline is None or count < self._baseline[1]:
            self._baseline = now, count, fraction or 0
        start_time, start_count, start_fraction = self._baseline
        elapsed, parts = now - start_time, [f"{count} {self._unit}"]
        if elapsed and count > start_count:
            parts.append(f"{(count - start_count) / elapsed:.1f} {self._unit}/s")
        if fraction is not None and fraction > start_fraction:
            remaining_seconds = elapsed * max(1 - fraction, 0) / (fraction - start_fraction)
            parts.append(f"{timedelta(seconds=round(min(remaining_seconds, 1e9)))} left")
        return ", ".join(parts)


@contextmanager
def show_progress(unit: str = "frames") -> Iterator[Progress]:
    """Yield a progress callback that draws a bar on a terminal, and prints periodic lines anywhere else."""
    meter = ProgressMeter(unit)
    if not sys.stderr.isatty():
        progress_log = ProgressLog()

        def log_progress(count: int, fraction: float | None) -> None:
            status = meter.format_status(count, fraction)
            progress_log.report(lambda: status if fraction is None else f"{fraction:.0%}, {status}")

        yield log_progress
        return

    from rich import progress as rich
    from rich.console import Console

    columns = rich.BarColumn(), rich.TaskProgressColumn(), "{task.description}"
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=None)

        def update_bar(count: int, fraction: float | None) -> None:
            total = None if fraction is None else 1
            bar.update(task, total=total, completed=fraction or 0, description=meter.format_status(count, fraction))

        yield update_bar
