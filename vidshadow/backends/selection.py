"""Selects the fastest back end that works, and records why each faster one was skipped."""

import logging
from collections.abc import Callable

from vidshadow.backends import Backend, BackendUnavailableError, FrameTransfer
from vidshadow.backends.driver import get_driver_error
from vidshadow.config import Settings
from vidshadow.errors import VidshadowError

log = logging.getLogger(__name__)


class FallbackBackend:
    """Engines are built per size, so a back end can fail late. Then `auto` falls back, and a named one is an error."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self._settings, self._threads = settings, threads
        self._remaining_names = ["tensorrt", "cuda", "cpu"] if settings.backend == "auto" else [settings.backend]
        self.skipped_backends: list[str] = []
        """One "name: reason" for each faster back end that is not in use."""
        self._backend = self._open_next_backend()

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def batch_size(self) -> int:
        return self._backend.batch_size

    @property
    def transfer(self) -> FrameTransfer:
        return self._backend.transfer

    def call_with_fallback[Result](self, function: Callable[[Backend], Result]) -> Result:
        """Return `function(backend)`, repeated with the next back end after each `BackendUnavailableError`."""
        while True:
            try:
                return function(self._backend)
            except BackendUnavailableError as error:
                self._record_failure(self.name, error)
                log.warning("%s: continuing with a slower back end", self.skipped_backends[-1])
                self._backend = self._open_next_backend()

    def _open_next_backend(self) -> Backend:
        while True:
            name = self._remaining_names.pop(0)
            try:
                return self._open_backend(name)
            except BackendUnavailableError as error:
                self._record_failure(name, error)

    def _record_failure(self, name: str, error: BackendUnavailableError) -> None:
        if not self._remaining_names:
            raise VidshadowError(f"the {name} back end cannot run: {error}; try --backend auto") from error
        self.skipped_backends.append(f"{name}: {error}")

    def _open_backend(self, name: str) -> Backend:
        if name == "cpu":
            from vidshadow.backends.cpu import CpuBackend

            return CpuBackend(self._settings, self._threads)
        if reason := get_driver_error():
            raise BackendUnavailableError(reason)

        from vidshadow.backends.gpu import open_gpu_backend

        backend = open_gpu_backend(name, self._settings)
        self.skipped_backends += backend.warnings
        return backend
