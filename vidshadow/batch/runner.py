"""Creates a task for each file of a tree, submits the tasks to workers, and collects the results."""

import hashlib
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vidshadow.batch.options import MASK_OPTION_NAMES, compute_build_id, serialize_options
from vidshadow.batch.records import STATE_DIRECTORY, FileResult, OutputStatePaths, read_record
from vidshadow.batch.task import Task, check_environment, run_task
from vidshadow.batch.walk import InputTree
from vidshadow.batch.workers import SchedulerLostError, Workers
from vidshadow.config import Settings
from vidshadow.errors import VidshadowError
from vidshadow.files import translate_write_errors
from vidshadow.media.containers import select_container
from vidshadow.models.weights import BUNDLED_WEIGHT_NAMES
from vidshadow.pipeline.paths import classify_input, get_output_suffix
from vidshadow.pipeline.request import Request

DEBOUNCE_SECONDS = 3.0
"""How long the size and modification time of a watched file must stay constant before it is queued."""

POLL_INTERVAL_SECONDS = 1.0

StatusCallback = Callable[[int, int, dict[str, float]], None]
"""Receives the number of finished files, the total number, and the progress fraction of each running file."""


class BatchRunner:
    """`request.source` and `request.output` are the two directories. Its other fields apply to each file."""

    def __init__(self, request: Request, include: tuple[str, ...] = (), exclude: tuple[str, ...] = ()) -> None:
        input_directory, output_directory = request.source.resolve(), request.output.resolve()
        if not input_directory.is_dir():
            raise VidshadowError(f"{request.source} is not a directory")
        if input_directory.is_relative_to(output_directory):
            raise VidshadowError("the output directory must not be the input directory or contain it")
        if request.format:
            select_container(output_directory, request.format)
        settings = _resolve_paths(request.settings)
        self.request = replace(request, source=input_directory, output=output_directory, settings=settings)
        self.options = serialize_options(self.request)
        self.results: dict[str, FileResult] = {}
        self._build_id = compute_build_id(self.options)
        self._tree = InputTree(input_directory, include, exclude)
        self._source_by_output_key: dict[str, Path] = {}
        self._queue: deque[Path] = deque()
        self._running: dict[Future[FileResult], tuple[Task, bool]] = {}
        """Each submitted task, and whether it is a retry."""
        self._observations: dict[Path, tuple[object, float | None]] = {}
        """The size and modification time of each file, and when they were first seen; None once it is queued."""
        self._is_environment_checked = False

    def plan_tasks(self) -> None:
        """Fill `results` without writing anything."""
        self._scan_tree(debounce_seconds=0)
        while task := self._get_next_task():
            self._add_result(FileResult(task.source.as_posix(), task.output.as_posix(), "planned"))
            self._queue.popleft()

    def run(self, workers: Workers, on_status: StatusCallback, on_idle: Callable[[], object] | None = None) -> None:
        """Process every file. With `on_idle`, keep watching the tree, and call it whenever the queue has drained."""
        with translate_write_errors(self.request.output):
            (self.request.output / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        try:
            self._run_loop(workers, on_status, on_idle)
        except SchedulerLostError:
            reason = "not finished: the Dask scheduler was lost"
            for running_task, _ in self._running.values():
                self._add_result(running_task.create_failure(reason))
            while task := self._get_next_task():
                self._add_result(task.create_failure(reason))
                self._queue.popleft()
            raise

    def _run_loop(self, workers: Workers, on_status: StatusCallback, on_idle: Callable[[], object] | None) -> None:
        self._scan_tree(DEBOUNCE_SECONDS if on_idle else 0)
        last_scan_time, reported_results = time.monotonic(), None
        while self._queue or self._running or on_idle:
            self._submit_tasks(workers)
            finished_count = len(self.results)
            on_status(finished_count, finished_count + len(self._queue) + len(self._running), self._read_progress())
            if on_idle and not self._running:
                if reported_results != self.results:
                    reported_results = dict(self.results)
                    on_idle()
                time.sleep(POLL_INTERVAL_SECONDS)
            self._collect_results(workers)
            if on_idle and time.monotonic() - last_scan_time > POLL_INTERVAL_SECONDS:
                self._scan_tree(DEBOUNCE_SECONDS)
                last_scan_time = time.monotonic()

    def _submit_tasks(self, workers: Workers) -> None:
        while self._queue and len(self._running) < workers.get_capacity() and (task := self._get_next_task()):
            if not self._is_environment_checked:
                workers.run_check(check_environment, self.request)
                self._is_environment_checked = True
            self._running[workers.submit(run_task, task)] = task, False
            self._queue.popleft()

    def _collect_results(self, workers: Workers) -> None:
        for future in workers.wait_for_any(self._running):
            task, is_retry = self._running[future]
            if future.exception() is None:
                self._add_result(future.result())
            elif is_retry:
                self._add_result(task.create_failure("the worker process died twice, possibly out of memory"))
            else:
                self._running[workers.submit(run_task, task)] = task, True
            del self._running[future]

    def _scan_tree(self, debounce_seconds: float) -> None:
        """Queue each new or changed media file that has been stable for `debounce_seconds`."""
        now = time.monotonic()
        # An ignored file may be gone by now, like the temporary file of a download.
        self.results = {name: result for name, result in self.results.items() if result.state != "ignored"}
        for entry in self._tree.iter_entries(self.request.output):
            if isinstance(entry, FileResult):
                self._add_result(entry)
                continue
            state: object = None
            with suppress(OSError):
                state = (status := (self.request.source / entry).stat()).st_size, status.st_mtime_ns
            previous_state, stable_since = self._observations.get(entry, (state, now))
            stable_since = stable_since if previous_state == state else now
            if stable_since is not None and now - stable_since >= debounce_seconds:
                self._queue.append(entry)
                stable_since = None
            self._observations[entry] = state, stable_since

    def _get_next_task(self) -> Task | None:
        """Dequeue the files that need no worker. Return the task of the first that does, and leave it in the queue."""
        while self._queue:
            task_or_result = self._create_task(self._queue[0])
            if isinstance(task_or_result, Task):
                return task_or_result
            self._add_result(task_or_result)
            self._queue.popleft()
        return None

    def _create_task(self, source: Path) -> Task | FileResult:
        """Return the task for `source`, or its result if it is up to date or cannot be processed."""
        task = Task(request=self.request, options=self.options, build_id=self._build_id, source=source, output=source)
        try:
            input_kind = classify_input(task.source_path)
            if input_kind not in ("image", "video"):
                raise VidshadowError(f"{task.source_path} is not a regular file")
            if input_kind == "image":
                task = task.convert_to_image_task()
            task = replace(task, output=self._select_output_name(task))
            output_parent = task.output_paths[0].parent
            real_parent = output_parent.resolve()
            if real_parent.is_relative_to(self.request.source) and not real_parent.is_relative_to(self.request.output):
                raise VidshadowError(f"{output_parent} is a link into the input directory")
            if task.state_paths.staging_directory.exists():
                return task  # Another run may be renaming the outputs: only the holder of the lock can check them.
            return task.get_cached_result(read_record(task.state_paths.record)) or task
        except (VidshadowError, OSError) as error:
            return task.create_failure(error)

    def _select_output_name(self, task: Task) -> Path:
        """Return the source's name, or a longer one if another source already owns that output."""
        source, video_format = task.source, None if task.is_image else self.request.format
        suffix = f".{video_format.lstrip('.')}" if video_format else get_output_suffix(task.source_path)
        path_hash = hashlib.sha256(bytes(source)).hexdigest()[:8]
        for stem in (
            source.stem,
            source.stem if suffix == source.suffix else source.name,
            f"{source.stem}-{path_hash}",
        ):
            output = source.with_name(stem + suffix)
            state_paths = OutputStatePaths(self.request.output, output)
            record = read_record(state_paths.record)
            owner = Path(record.result.source) if record else source
            if self._source_by_output_key.setdefault(state_paths.key, owner) == source:
                break
        return output

    def _read_progress(self) -> dict[str, float]:
        fractions = {}
        for task, _ in self._running.values():
            fractions[task.source.as_posix()] = 0.0
            with suppress(OSError, ValueError):
                fractions[task.source.as_posix()] = float(task.state_paths.progress.read_text())
        return fractions

    def _add_result(self, result: FileResult) -> None:
        self.results[result.source] = result


def _resolve_paths(settings: Settings) -> Settings:
    """Make the paths in `settings` absolute, because a worker may have another working directory."""
    names = ["encoder", *MASK_OPTION_NAMES, *([] if settings.weights in BUNDLED_WEIGHT_NAMES else ["weights"])]
    paths: dict[str, Any] = {name: Path(path).resolve() for name in names if (path := getattr(settings, name))}
    return replace(settings, **paths)
