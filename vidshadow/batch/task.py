"""Processes one file of a batch. A task may be killed at any point, and may run concurrently with a duplicate."""

import logging
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from vidshadow.batch.options import Options
from vidshadow.batch.records import (
    FileResult,
    FileSignature,
    OutputStatePaths,
    Record,
    compute_input_fingerprint,
    read_record,
    write_record,
)
from vidshadow.config import FULL_RANGE
from vidshadow.engine.estimator import Estimator
from vidshadow.errors import DamagedInput, VidshadowError
from vidshadow.files import remove_path
from vidshadow.html_report import encode_jpeg_base64
from vidshadow.pipeline.loop import FrameLoop
from vidshadow.pipeline.process import run_job
from vidshadow.pipeline.request import Request

MAX_PREVIOUS_SIGNATURES = 8
PROGRESS_INTERVAL_SECONDS = 0.5
OTHER_BUILD_NOTE = "written by another version of vidshadow: --overwrite processes it again"


@dataclass(frozen=True, kw_only=True)
class Task:
    request: Request
    """Its `source` and `output` are the two directories. If `matte` is set, each file gets a matte."""
    options: Options
    build_id: str
    source: Path
    """Relative to the input directory."""
    output: Path
    """Relative to the output directory."""
    is_image: bool = False

    @property
    def state_paths(self) -> OutputStatePaths:
        return OutputStatePaths(self.request.output, self.output)

    @property
    def source_path(self) -> Path:
        return self.request.source / self.source

    @property
    def output_paths(self) -> list[Path]:
        """The output, then the matte if it is requested."""
        output_path = self.request.output / self.output
        matte_path = output_path.with_name(f"{output_path.name}.matte{'.png' if self.is_image else '.mkv'}")
        return [output_path, matte_path] if self.request.matte else [output_path]

    def convert_to_image_task(self) -> Task:
        """Return this task for a photo, to which --start and --duration do not apply."""
        request = replace(self.request, time_range=FULL_RANGE)
        return replace(self, request=request, options=self.options | asdict(FULL_RANGE), is_image=True)

    def create_failure(self, error: BaseException | str) -> FileResult:
        reason = error.strerror if isinstance(error, OSError) else None
        return FileResult(self.source.as_posix(), self.output.as_posix(), "failed", reason or str(error) or repr(error))

    def check_ownership(self, record: Record | None) -> None:
        """Raise `VidshadowError` unless each of `output_paths` is free or is a file that `record` describes."""
        if record and record.result.source != self.source.as_posix():
            raise VidshadowError(f"{self.output} is the output of {record.result.source}")
        signatures = [*record.signatures, *record.previous_signatures] if record else []
        for path in self.output_paths:
            if path.exists(follow_symlinks=False) and not any(signature.matches_file(path) for signature in signatures):
                raise VidshadowError(f"{path} was not written by this batch, or has been changed since: move it away")

    def get_cached_result(self, record: Record | None) -> FileResult | None:
        """Return the stored result if the outputs are up to date. Raises as `check_ownership` does."""
        self.check_ownership(record)
        if (
            record is None
            or self.request.overwrite
            or not record.matches_options(self.options)
            or record.input_fingerprint != compute_input_fingerprint(self.source_path)
            or not all(map(FileSignature.matches_file, record.signatures, self.output_paths, strict=False))
        ):
            return None
        result = record.result
        if record.build_id != self.build_id:
            result = replace(result, notes=[*result.notes, OTHER_BUILD_NOTE])
        # A corrupt input gives the same partial output on every run, and remains a failure.
        return replace(result, state="skipped") if result.state == "done" else result


def check_environment(request: Request) -> None:
    """Raise the errors that would fail every file on this machine, such as an unavailable backend or mask."""
    for directory in (request.source, request.output):
        if not directory.is_dir():
            raise VidshadowError(
                f"{directory} does not exist on the worker: mount it at the same path on every machine"
            )
    with FrameLoop(request.settings):
        Estimator(request.settings, threads=1)


def run_task(task: Task) -> FileResult:
    """Process one file. Every exception becomes a failed result, so that the other files continue."""
    logging.getLogger("vidshadow").setLevel(logging.ERROR)
    state_paths = task.state_paths
    try:
        with FileLock(state_paths.lock):
            try:
                record = read_record(state_paths.record)
                return task.get_cached_result(record) or _process_file(task, record)
            finally:
                remove_path(state_paths.staging_directory)
    except Exception as error:
        return task.create_failure(error)


def _process_file(task: Task, previous_record: Record | None) -> FileResult:
    state_paths = task.state_paths
    # The directory of a killed worker is reused, because it holds the checkpoint from which a long video resumes.
    state_paths.staging_directory.mkdir(exist_ok=True)
    staged_paths = [state_paths.staging_directory / f"{i}{path.suffix}" for i, path in enumerate(task.output_paths)]
    request = replace(
        task.request,
        source=task.source_path,
        output=staged_paths[0],
        matte=staged_paths[1] if task.request.matte else None,
        format=None,
        overwrite=True,
    )
    input_fingerprint, observer = compute_input_fingerprint(task.source_path), TaskObserver(state_paths.progress)
    try:
        summary = run_job(request, observer.write_progress, observer.update_thumbnail)
    except DamagedInput as error:
        summary = error.summary
    result = FileResult(
        source=task.source.as_posix(),
        output=task.output.as_posix(),
        state="failed" if summary.damage else "done",
        reason=f"{summary.damage}; the readable frames were written" if summary.damage else "",
        frames=summary.frames,
        seconds=summary.seconds,
        shadow_share=summary.shadow_share,
        notes=summary.notes,
        thumbnail=observer.thumbnail,
    )
    task.check_ownership(previous_record)  # Another program may have created the output during the job.
    previous = [*previous_record.signatures, *previous_record.previous_signatures] if previous_record else []
    record = Record(
        result=result,
        input_fingerprint=input_fingerprint,
        options=task.options,
        build_id=task.build_id,
        signatures=list(map(FileSignature.from_file, staged_paths)),
        previous_signatures=previous[:MAX_PREVIOUS_SIGNATURES],
    )
    # The record precedes the renames, so that a kill between them leaves no output without a signature.
    write_record(state_paths.record, record)
    for staged_path, output_path in zip(staged_paths, task.output_paths, strict=True):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        staged_path.replace(output_path)
    return result


class TaskObserver:
    """Writes progress to a file on the shared storage, and keeps the thumbnail with the highest shadow fraction."""

    def __init__(self, progress_path: Path) -> None:
        self._progress_path, self._last_write_time, self._max_shadow_fraction = progress_path, 0.0, -1.0
        self.thumbnail = ""

    def write_progress(self, frame_count: int, progress_fraction: float | None) -> None:
        if time.monotonic() - self._last_write_time > PROGRESS_INTERVAL_SECONDS:
            self._last_write_time = time.monotonic()
            self._progress_path.write_text(f"{progress_fraction or 0:.3f}")

    def update_thumbnail(self, rgb: np.ndarray, shadow_fraction: float) -> None:
        if shadow_fraction > self._max_shadow_fraction:
            self._max_shadow_fraction, self.thumbnail = shadow_fraction, encode_jpeg_base64(rgb)
