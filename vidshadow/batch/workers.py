"""Runs a batch's tasks in local processes or on a Dask cluster, behind one interface."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, Protocol

from vidshadow.backends.driver import count_gpus
from vidshadow.errors import VidshadowError, format_missing_extra

log = logging.getLogger(__name__)

WAIT_TIMEOUT_SECONDS = 0.3
CONNECT_TIMEOUT_SECONDS = 10


class SchedulerLostError(VidshadowError):
    """The connection to the Dask scheduler closed during a batch."""


class Workers(Protocol):
    def get_capacity(self) -> int:
        """Return how many calls to keep submitted."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...

    def wait_for_any(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        """Return the completed `futures`, after waiting at most `WAIT_TIMEOUT_SECONDS` for one."""

    def run_check(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function` on a machine that runs tasks, and propagate its exception."""

    def close(self) -> None: ...


class LocalWorkers:
    """One single-process pool per worker, so that a crash fails only the task that caused it."""

    def __init__(self, worker_count: int) -> None:
        self._pools: list[ProcessPoolExecutor | None] = [None] * worker_count
        self._futures: list[Future[Any] | None] = [None] * worker_count
        self._context = multiprocessing.get_context("spawn")
        self._pipe_reader, self._pipe_writer = self._context.Pipe(duplex=False)

    def get_capacity(self) -> int:
        return len(self._pools)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        index = next(index for index, future in enumerate(self._futures) if future is None or future.done())
        pool = self._pools[index] or ProcessPoolExecutor(
            1, self._context, _initialize_worker, (self._pipe_reader, _select_gpu(index))
        )
        try:
            self._pools[index], self._futures[index] = pool, (future := pool.submit(function, *arguments))
        except BrokenProcessPool:
            self._pools[index] = None
            return self.submit(function, *arguments)
        return future

    def wait_for_any(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        return wait(futures, WAIT_TIMEOUT_SECONDS, FIRST_COMPLETED).done

    def run_check(self, function: Callable[..., None], *arguments: Any) -> None:
        function(*arguments)

    def close(self) -> None:
        self._pipe_writer.close()
        for pool in filter(None, self._pools):
            pool.shutdown(cancel_futures=True)


def _select_gpu(worker_index: int) -> str | None:
    """Return the worker's `CUDA_VISIBLE_DEVICES`, in round-robin order, or None with fewer than two GPUs."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count_gpus())))
    return visible_devices.split(",")[worker_index % count_gpus()] if count_gpus() > 1 else None


def _initialize_worker(parent_pipe: Connection, gpu: str | None) -> None:
    """Make the worker exit when `parent_pipe` closes, which also happens if the coordinator is killed."""

    def exit_with_parent() -> None:
        parent_pipe.poll(None)
        os._exit(0)

    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


class ClusterWorkers:
    """A Dask client. Dask reschedules the task of a lost worker. Methods may raise `SchedulerLostError`."""

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise VidshadowError(format_missing_extra("--cluster", "cluster")) from error
        # Dask logs a lost connection with tracebacks; `SchedulerLostError` reports it in one line.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        try:
            self._client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise VidshadowError(f"cannot reach a Dask scheduler at {address}") from error
        self._executor: Executor = self._client.get_executor(pure=False)
        self._address, self._had_workers = address, True

    def get_capacity(self) -> int:
        return max(self._count_threads(), 1)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        with self._translate_connection_errors():
            return self._executor.submit(function, *arguments)

    def wait_for_any(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        completed = wait(futures, WAIT_TIMEOUT_SECONDS, FIRST_COMPLETED).done
        if any(future.cancelled() for future in completed):  # The client cancels every future when it disconnects.
            raise self._create_lost_error()
        if not completed:
            self._count_threads()
        return completed

    def run_check(self, function: Callable[..., None], *arguments: Any) -> None:
        future = self.submit(function, *arguments)
        while not self.wait_for_any([future]):
            pass
        if error := future.exception():
            cause = error if isinstance(error, VidshadowError) else repr(error)
            raise VidshadowError(f"on a Dask worker: {cause}") from error

    def close(self) -> None:
        self._client.close()

    def _count_threads(self) -> int:
        """Return the number of worker threads in the cluster, and log a warning each time that it drops to 0."""
        with self._translate_connection_errors():
            thread_count: int = sum(self._client.nthreads().values())
        if self._had_workers and not thread_count:
            log.warning("the cluster has no workers; waiting for `dask worker %s --nthreads 1`", self._address)
        self._had_workers = thread_count > 0
        return thread_count

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        if self._client.status != "running":
            raise self._create_lost_error()
        try:
            yield
        except Exception as error:
            # The exception type depends on how far the client's own thread has got with closing.
            if isinstance(error, OSError) or self._client.status != "running":
                raise self._create_lost_error() from error
            raise

    def _create_lost_error(self) -> SchedulerLostError:
        return SchedulerLostError(f"lost the Dask scheduler at {self._address}: run the command again to resume")
