"""The live preview page: its frames and its strength control."""

import json
import re
import threading
import time
from http import HTTPStatus
from importlib.resources import files

import cv2
import numpy as np

from vidshadow.errors import VidshadowError
from vidshadow.loopback_server import HttpRequest, HttpResponse, LoopbackServer
from vidshadow.media.compositing import create_matte_frame
from vidshadow.pipeline.outputs.base import FrameResult
from vidshadow.pipeline.threads import lower_thread_priority
from vidshadow.realtime.session import LiveSession

MAX_SIDE = 960
MAX_STRENGTH_PERCENT = 200
FRAME_TIMEOUT_SECONDS = 1
VIEWER_TIMEOUT_SECONDS = 2
"""The original and the matte are produced only for this long after a request, so an idle preview costs nothing."""


class LivePreview:
    def __init__(self, session: LiveSession, port: int) -> None:
        self._session = session
        self._result: FrameResult | None = None
        self._has_new_result = threading.Condition()
        self._last_request_time = float("-inf")
        self._server = LoopbackServer(self._handle_request, port)
        self.url = self._server.url

    def write(self, result: FrameResult) -> None:
        loop = self._session.loop
        loop.needs_original = loop.needs_matte = time.monotonic() - self._last_request_time < VIEWER_TIMEOUT_SECONDS
        if result.original is not None:
            with self._has_new_result:
                self._result = result
                self._has_new_result.notify_all()

    def close(self) -> None:
        self._server.close()

    def _handle_request(self, request: HttpRequest) -> HttpResponse:
        lower_thread_priority()
        match request.method, request.path.split("/"):
            case "GET", [""]:
                page = files(__package__).joinpath("preview.html").read_bytes()
                return HttpResponse(body=page, content_type="text/html")
            case "GET", ["frame"]:
                return self._create_frame_response()
            case "POST", ["strength", percent]:
                if not re.fullmatch(r"[0-9]{1,3}", percent) or int(percent) > MAX_STRENGTH_PERCENT:
                    raise VidshadowError(f"strength must be an integer from 0 to {MAX_STRENGTH_PERCENT}")
                self._session.loop.strength = int(percent) / 100
                return HttpResponse(HTTPStatus.NO_CONTENT)
        return HttpResponse(HTTPStatus.NOT_FOUND)

    def _create_frame_response(self) -> HttpResponse:
        """Wait for the next frame, and return its original, result and matte stacked vertically in one JPEG."""
        self._last_request_time = time.monotonic()
        with self._has_new_result:
            result = self._result if self._has_new_result.wait(FRAME_TIMEOUT_SECONDS) else None
        if result is None or result.original is None:
            return HttpResponse(HTTPStatus.NO_CONTENT)
        frames = result.original, result.frame, create_matte_frame(result.frame, result.matte)[0]
        image = np.vstack([frame.to_rgb_array(MAX_SIDE, "bgr") for frame in frames])
        state = {
            "fps": self._session.statistics.recent_fps,
            "latency": self._session.statistics.recent_latency_ms,
            "strength": self._session.loop.strength,
            "dropped": self._session.reader.frames.dropped_count,
        }
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
        return HttpResponse(body=jpeg, content_type="image/jpeg", headers={"X-State": json.dumps(state)})
