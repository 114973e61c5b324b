"""The checkpoint from which an interrupted `process` job resumes.

It is a hidden directory beside the output. state.json has the format version and identifies the job, each writer
appends its encoded video packets to a file of its own, and shadow_fractions has one float32 per frame for the summary.
"""

import hashlib
import json
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from vidshadow.errors import VidshadowError
from vidshadow.files import remove_path, translate_write_errors
from vidshadow.media.reader import PIPE
from vidshadow.media.sequence import ImageSequence
from vidshadow.pipeline.fingerprint import compute_input_signature, describe_request
from vidshadow.pipeline.outputs.base import FrameResult, Output
from vidshadow.pipeline.paths import classify_input
from vidshadow.pipeline.request import Request

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MIN_DURATION_SECONDS = 60
"""A job of at most this much footage writes no checkpoint."""

FRACTION_FORMAT = struct.Struct("<f")


def is_resumable(request: Request, duration: float | None) -> bool:
    """Return whether the job is long or of unknown `duration`, and its input and outputs can be reopened."""
    is_long = duration is None or duration > MIN_DURATION_SECONDS
    has_pipe = PIPE in request.output_paths or classify_input(request.source) == "pipe"
    return request.resumable and is_long and not has_pipe


def get_checkpoint_directory(output: Path) -> Path:
    return output.with_name(f".vidshadow-{hashlib.sha256(os.fsencode(output.name)).hexdigest()[:12]}.resume")


def discard_checkpoint(output: Path) -> None:
    """Delete the checkpoint of an earlier job for `output`, unless that job is still running."""
    directory = get_checkpoint_directory(output)
    with suppress(OSError):
        if directory.is_dir():
            with FileLock(directory / "lock", timeout=0):
                pass
            remove_path(directory)


class JobCheckpoint(Output):
    """A context manager that keeps the checkpoint only if the block fails after at least one frame."""

    def __init__(self, request: Request) -> None:
        self._request, self._directory = request, get_checkpoint_directory(request.output)
        self._fractions_path = self._directory / "shadow_fractions"
        self._stack = ExitStack()

    def get_packet_path(self, name: str) -> Path:
        return self._directory / f"{name}.packets"

    def sum_shadow_fractions(self, frame_count: int) -> float:
        """Return the total shadow fraction of the first `frame_count` frames."""
        fractions = np.fromfile(self._fractions_path, FRACTION_FORMAT.format, frame_count)
        return float(np.nan_to_num(fractions).clip(0, 1).sum(dtype=np.float64))

    def write(self, result: FrameResult[Any]) -> None:
        with translate_write_errors(self._request.output):
            self._fractions_file.seek(result.index * FRACTION_FORMAT.size)
            self._fractions_file.write(FRACTION_FORMAT.pack(float(result.estimate.shadow_fraction)))

    def __enter__(self) -> Self:
        output = self._request.output
        with ExitStack() as stack, translate_write_errors(output):
            self._directory.mkdir(parents=ImageSequence.is_pattern(output), exist_ok=True)
            stack.enter_context(self._lock_directory())
            self._discard_other_state()
            self._fractions_path.touch()
            self._fractions_file = stack.enter_context(self._fractions_path.open("r+b", buffering=0))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        has_frames = os.fstat(self._fractions_file.fileno()).st_size > 0 and any(self._directory.glob("*.packets"))
        self._stack.close()
        if error_type is None or not has_frames:
            remove_path(self._directory)
        elif error_type is KeyboardInterrupt:
            log.info("Interrupted: run the same command to resume, or delete %s", self._directory)

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        lock = FileLock(self._directory / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise VidshadowError(f"another vidshadow job is writing {self._request.output}") from None
        except OSError as error:
            log.debug("Cannot lock %s: %s", self._directory, error)
        try:
            yield
        finally:
            lock.release()

    def _discard_other_state(self) -> None:
        """Empty the directory unless it holds a checkpoint of this job in this format version."""
        state_path = self._directory / "state.json"
        state = {
            "format_version": FORMAT_VERSION,
            "input": compute_input_signature(self._request.source),
            "request": describe_request(self._request),
        }
        expected = json.dumps(state, sort_keys=True, default=float).encode()
        if state_path.is_file():
            if state_path.read_bytes() == expected:
                return
            log.info("Starting from the beginning: the input or the options differ from the interrupted job's")
        for path in self._directory.iterdir():
            if path.name != "lock":
                path.unlink()
        state_path.write_bytes(expected)
