"""Reads a live source on its own thread, on one continuous timeline, and reconnects when it drops."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple, Self

from vidshadow.config import TimeRange
from vidshadow.errors import VidshadowError
from vidshadow.media.capture import Capture, Connection
from vidshadow.media.frames import Frame, StreamPacket
from vidshadow.media.reader import VideoReader
from vidshadow.realtime.queues import DropOldestQueue, iter_backoff_delays

log = logging.getLogger(__name__)

MAX_PACING_SECONDS = 10
"""A longer interval between two frames of an endless source is a timestamp discontinuity."""


class CapturedFrame(NamedTuple):
    frame: Frame
    arrival_time: float
    """By `time.monotonic`."""


class LiveReader:
    """Connects on construction, and fills `frames` from `start` on. Frame times start at 0; an outage leaves a gap.

    Before `start`, an endless source's frames are discarded, so that warm-up neither counts against `duration` nor
    builds a backlog. A finite source waits.
    """

    def __init__(self, capture: Capture, duration: float | None = None) -> None:
        self._capture, self._duration = capture, TimeRange(duration=duration).duration or math.inf
        self._connection: Connection | None = capture.connect()
        self.track = self._connection.reader.tracks[0]
        self.frames: DropOldestQueue[CapturedFrame] = DropOldestQueue()
        self.packet_listeners: list[Callable[[StreamPacket], None]] = []
        """Each is called, on the reader's thread, with the packets of the audio and other passthrough streams."""
        self.frame_count = self.reconnection_count = 0
        self.error: Exception | None = None
        self._stream_layout = self._connection.reader.stream_layout
        self._connection_lock = threading.Lock()
        self._started, self._stopped = threading.Event(), threading.Event()
        self._clock_origin = time.monotonic()
        """The monotonic time that corresponds to frame time 0, as of the latest frame."""
        self._thread = threading.Thread(target=self._run, name="vidshadow-capture", daemon=True)
        self._thread.start()

    def start(self) -> None:
        self._clock_origin = time.monotonic()
        self._started.set()

    def close(self) -> None:
        self._stopped.set()
        self._started.set()
        self.frames.close()
        self._thread.join(1)  # A read from a silent source ends only at its own timeout.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def lock_video_reader(self) -> Iterator[VideoReader]:
        """Yield the current connection's reader, which stays open until the block ends."""
        with self._connection_lock:
            if self._connection is None:
                raise VidshadowError(f"{self._capture.name} is not connected")
            yield self._connection.reader

    def _run(self) -> None:
        try:
            while connection := self._connection:
                if connection.is_finite:
                    self._started.wait()
                self._read_connection(connection)
                self._close_connection()
                corruption_message = connection.reader.corruption_message
                if self._stopped.is_set() or (connection.is_finite and not corruption_message):
                    return
                if not connection.can_reconnect:
                    raise VidshadowError(corruption_message)
                self._reconnect_source()
        except Exception as error:
            self.error = error
        finally:
            self._close_connection()
            self.frames.close()

    def _read_connection(self, connection: Connection) -> None:
        reader, track = connection.reader, connection.reader.tracks[0]
        pacing_origin = time.monotonic() - track.first_frame.time
        time_offset = self._compute_time_offset(track.first_frame) if connection.is_finite else None
        # The writers' streams were planned for the first connection.
        listeners = self.packet_listeners if reader.stream_layout == self._stream_layout else []
        for item in reader:
            if isinstance(item, StreamPacket):
                if time_offset is not None and item.timestamp is not None and item.timestamp + time_offset >= 0:
                    for listener in listeners:
                        listener(item.shift_time(time_offset))
            elif item.track_index == track.index:
                if connection.needs_pacing:
                    if not connection.is_finite and pacing_origin + item.time > time.monotonic() + MAX_PACING_SECONDS:
                        pacing_origin = time.monotonic() - item.time
                    end_time = math.inf if time_offset is None else self._duration - time_offset
                    self._stopped.wait(max(pacing_origin + min(item.time, end_time) - time.monotonic(), 0))
                if self._started.is_set():
                    time_offset = self._compute_time_offset(item) if time_offset is None else time_offset
                    # A finite source's frame is due at its timestamp, so slow decoding counts as latency.
                    arrival_time = pacing_origin + item.time if connection.is_finite else time.monotonic()
                    self._publish_frame(item.shift_time(time_offset), arrival_time)
            if self._stopped.is_set():
                return

    def _compute_time_offset(self, first_frame: Frame) -> Fraction:
        """Return the shift in seconds that puts a connection's first frame at 0, or after the outage."""
        elapsed_milliseconds = round(1000 * (time.monotonic() - self._clock_origin)) if self.frame_count else 0
        return Fraction(elapsed_milliseconds, 1000) - first_frame.timestamp

    def _publish_frame(self, frame: Frame, arrival_time: float) -> None:
        if frame.time >= self._duration:
            self._stopped.set()
        if not self._stopped.is_set():
            self._clock_origin = arrival_time - frame.time
            self.frame_count += 1
            self.frames.put(CapturedFrame(frame, arrival_time))

    def _close_connection(self) -> None:
        with self._connection_lock:
            if self._connection:
                self._connection.reader.close()
            self._connection = None

    def _reconnect_source(self) -> None:
        log.warning("%s has stopped: reconnecting", self._capture.name)
        for delay in iter_backoff_delays():
            elapsed = time.monotonic() - self._clock_origin if self._started.is_set() else 0
            if elapsed > self._duration or self._stopped.wait(delay):
                return
            try:
                self._connection = self._capture.connect()
            except VidshadowError:
                continue
            self.reconnection_count += 1
            log.info("%s is reconnected", self._capture.name)
            return
