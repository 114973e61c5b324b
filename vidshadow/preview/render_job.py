"""Runs the full render in the background, with progress and cancellation."""

import threading
from time import monotonic
from typing import Any, Literal

from vidshadow.errors import VidshadowError
from vidshadow.pipeline.process import run_job
from vidshadow.pipeline.request import Request

CANCEL_TIMEOUT_SECONDS = 20


class RenderCancelledError(Exception):
    pass


class RenderJob:
    def __init__(self, request: Request) -> None:
        self._request, self._cancel_event = request, threading.Event()
        self._status: Literal["running", "done", "cancelled", "failed"] = "running"
        self._message, self._frame_count = "", 0
        self._fraction: float | None = None
        self._first_progress: tuple[float, float] | None = None
        """The clock time and fraction at the first frame, after tracking and any resumed part."""
        self._thread = threading.Thread(target=self._run_request, name="vidshadow-render", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._status == "running"

    def get_state(self) -> dict[str, Any]:
        remaining_seconds = None
        if self._first_progress and self._fraction and (completed := self._fraction - self._first_progress[1]) > 0:
            remaining_seconds = (monotonic() - self._first_progress[0]) * (1 - self._fraction) / completed
        return {
            "status": self._status,
            "message": self._message,
            "frame_count": self._frame_count,
            "fraction": self._fraction,
            "remaining_seconds": remaining_seconds,
        }

    def request_cancellation(self) -> None:
        self._cancel_event.set()

    def close(self) -> None:
        self.request_cancellation()
        self._thread.join(CANCEL_TIMEOUT_SECONDS)

    def _record_progress(self, frame_count: int, fraction: float | None) -> None:
        if self._cancel_event.is_set():
            raise RenderCancelledError
        self._frame_count, self._fraction = frame_count, fraction
        if self._first_progress is None and fraction is not None:
            self._first_progress = monotonic(), fraction

    def _run_request(self) -> None:
        try:
            summary = run_job(self._request, self._record_progress)
        except RenderCancelledError:
            self._message, self._status = "Render cancelled", "cancelled"
        except Exception as error:
            self._message, self._status = str(error), "failed"
            if not isinstance(error, VidshadowError | OSError):
                raise
        else:
            self._message, self._status = "\n".join([f"Wrote {summary.output}", *summary.notes]), "done"
