"""The live outputs. Each has its own thread and queue, so a slow one drops only its own frames."""

import logging
import sys
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2

from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError, format_missing_extra, redact_credentials
from vidshadow.media.frames import Frame, StreamPacket
from vidshadow.media.recording import open_recording, open_stream
from vidshadow.media.writer import VideoWriter
from vidshadow.pipeline.threads import lower_thread_priority
from vidshadow.realtime.queues import DropOldestQueue, iter_backoff_delays
from vidshadow.realtime.reader import LiveReader

log = logging.getLogger(__name__)

CLOSE_TIMEOUT_SECONDS = 30
STREAM_QUEUE_SIZE, FILE_QUEUE_SIZE, PACKET_QUEUE_SIZE = 8, 30, 2000
DRIVER_INSTRUCTIONS = {
    "linux": "the driver is loaded with `sudo modprobe v4l2loopback devices=1 exclusive_caps=1`",
    "darwin": "the driver comes with OBS Studio: start and stop its virtual camera once",
}


class LiveOutput(ABC):
    """`open` raises the errors of `_open_destination`. A later error is stored in `error`."""

    def __init__(self, name: str, queue_size: int) -> None:
        self.name, self.frame_count = name, 0
        self.error: Exception | None = None
        self._queue: DropOldestQueue[Frame] = DropOldestQueue(queue_size)
        self._opened: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="vidshadow-output", daemon=True)

    def open(self) -> None:
        self._thread.start()
        self._opened.result()

    def write(self, frame: Frame) -> None:
        """Queue `frame` without blocking."""
        self._queue.put(frame)

    def close(self) -> None:
        self._queue.close()
        if self._thread.is_alive():
            self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _run(self) -> None:
        lower_thread_priority()
        try:
            self._open_destination()
            self._opened.set_result(None)
            self._write_queued_frames()
        except Exception as error:
            if self._opened.done():
                self.error = error
            else:
                self._opened.set_exception(error)

    @abstractmethod
    def _open_destination(self) -> None: ...

    @abstractmethod
    def _write_queued_frames(self) -> None:
        """Write until the queue is closed, then close the destination."""


class Recorder(LiveOutput):
    """Encodes to a file (a `Path`) or a stream URL (a `str`). A URL that drops is reconnected."""

    def __init__(self, destination: Path | str, reader: LiveReader, encoding: Encoding) -> None:
        queue_size = FILE_QUEUE_SIZE if isinstance(destination, Path) else STREAM_QUEUE_SIZE
        super().__init__(redact_credentials(str(destination)), queue_size)
        self._destination, self._reader, self._encoding = destination, reader, encoding
        self._packets: DropOldestQueue[StreamPacket] = DropOldestQueue(PACKET_QUEUE_SIZE)
        self._writer: VideoWriter
        reader.packet_listeners.append(self._packets.put)

    def _open_destination(self) -> None:
        with self._reader.lock_video_reader() as video_reader:
            self._track_index = video_reader.tracks[0].index
            if isinstance(self._destination, Path):
                self._writer = open_recording(self._destination, video_reader, self._encoding)
            else:
                self._writer = open_stream(self._destination, video_reader, self._encoding)

    def _write_queued_frames(self) -> None:
        while True:
            try:
                with self._writer as writer:
                    for frame in self._queue:
                        writer.write(replace(frame, track_index=self._track_index))
                        for packet in self._packets.drain():
                            writer.write(packet)
                        self.frame_count += 1
                return
            except VidshadowError as error:
                if isinstance(self._destination, Path):
                    raise
                log.warning("%s: reconnecting", error)
            if not self._reconnect_destination():
                return

    def _reconnect_destination(self) -> bool:
        """Discard frames until the destination opens again. Return False if the queue is closed first."""
        delays, next_attempt_time = iter_backoff_delays(), 0.0
        for _ in self._queue:
            self._packets.drain()
            if time.monotonic() > next_attempt_time:
                with suppress(VidshadowError):
                    self._open_destination()
                    return True
                next_attempt_time = time.monotonic() + next(delays)
        return False


class VirtualCamera(LiveOutput):
    def __init__(self, reader: LiveReader) -> None:
        super().__init__("the virtual camera", queue_size=1)
        self._track = reader.track

    def _open_destination(self) -> None:
        try:
            import pyvirtualcam
        except ImportError as error:
            raise VidshadowError(format_missing_extra("--virtual-camera", "camera")) from error
        height, width = self._track.first_frame.to_rgb_array().shape[:2]
        try:
            self._camera = pyvirtualcam.Camera(width & ~1, height & ~1, float(self._track.frame_rate))
        except RuntimeError as error:
            reason = "; ".join(str(error).splitlines())  # One line per pyvirtualcam backend.
            instructions = DRIVER_INSTRUCTIONS.get(sys.platform, "the driver comes with OBS Studio")
            raise VidshadowError(f"cannot open a virtual camera: {reason} ({instructions})") from error
        log.info("Virtual camera: %s", self._camera.device)

    def _write_queued_frames(self) -> None:
        with self._camera as camera:
            for frame in self._queue:
                camera.send(cv2.resize(frame.to_rgb_array(), (camera.width, camera.height)))
                self.frame_count += 1
