"""Runs the decoding and encoding stages on their own threads, behind bounded queues."""

import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

QUEUE_SIZE = 6
JOIN_TIMEOUT_SECONDS = 2
_END = object()


def lower_thread_priority() -> None:
    """Add 10 to the calling thread's nice value. No-op outside Linux, where os.nice affects the whole process."""
    if sys.platform == "linux":
        os.nice(10)


@contextmanager
def read_ahead[Item](items: Iterable[Item], close: Callable[[], None]) -> Iterator[Iterator[Item]]:
    """Iterate over `items` on a thread, which then calls `close`. The consumer receives the first exception."""
    buffer: queue.Queue[Any] = queue.Queue(QUEUE_SIZE)
    stop_event = threading.Event()

    def produce_items() -> None:
        errors: list[BaseException] = []
        try:
            for item in items:
                buffer.put(item)
                if stop_event.is_set():
                    break
        except BaseException as error:
            errors.append(error)
        try:
            close()
        except BaseException as error:
            errors.append(error)
        buffer.put(errors[0] if errors else _END)

    def consume_items() -> Iterator[Item]:
        while (item := buffer.get()) is not _END:
            if isinstance(item, BaseException):
                raise item
            yield item

    # A daemon, because a blocking read from a pipe cannot be interrupted.
    thread = threading.Thread(target=produce_items, name="vidshadow-decode", daemon=True)
    thread.start()
    try:
        yield consume_items()
    finally:
        stop_event.set()
        with suppress(queue.Empty):
            while True:
                buffer.get_nowait()
        thread.join(JOIN_TIMEOUT_SECONDS)


@contextmanager
def write_behind() -> Iterator[Callable[..., None]]:
    """Yield `submit_call(function, *arguments)`, which runs calls in order on one thread and re-raises their errors."""
    pending: deque[Future[None]] = deque()
    executor = ThreadPoolExecutor(1, "vidshadow-encode")

    def run_call(previous: Future[None] | None, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if previous:
            previous.result()  # After a failed write, later writes must not reach the output.
        function(*arguments)

    def submit_call(function: Callable[..., None], *arguments: Any) -> None:
        pending.append(executor.submit(run_call, pending[-1] if pending else None, function, arguments))
        if len(pending) > QUEUE_SIZE:
            pending.popleft().result()

    try:
        yield submit_call
        for future in pending:
            future.result()
    finally:
        executor.shutdown(cancel_futures=True)
