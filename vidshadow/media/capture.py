"""Live sources: cameras, network streams, and files played in real time."""

import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from vidshadow.config import validate_frame_rate
from vidshadow.errors import VidshadowError, redact_credentials
from vidshadow.media import network
from vidshadow.media.camera_input import iter_camera_packets, open_camera
from vidshadow.media.camera_listing import CameraInfo, list_cameras
from vidshadow.media.reader import VideoReader, open_video_reader

MAX_CONTENT_LENGTH = 2**31 - 2
"""Endless HTTP streams sometimes declare the largest 32-bit length or more."""


@dataclass(frozen=True)
class Connection:
    reader: VideoReader
    is_finite: bool = False
    """The source has an end, and waits until it is read."""
    needs_pacing: bool = False
    """Frames arrive faster than real time or in bursts, so they must be released at their timestamps."""
    can_reconnect: bool = True
    """False where a new connection would replay the source from its start."""


class Capture:
    """`source` is a URL, a file, or a camera's index, name or device; None is the first camera.

    `size` ("WxH") and `fps` apply to a camera; `ca_file` and `tls_hostname` apply to a URL.
    """

    def __init__(
        self,
        source: str | None,
        size: str | None = None,
        fps: float | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        tls_hostname: str | None = None,
    ) -> None:
        self._source = source = "0" if source is None else source
        self.name = redact_credentials(source)
        self._scheme = network.get_scheme(source)
        self._is_file = not self._scheme and Path(source).is_file()
        self._camera: CameraInfo | None = None
        if not source:
            raise VidshadowError("source is empty: give a camera, a URL or a file")
        if (size, fps) != (None, None) and (self._scheme or self._is_file):
            raise VidshadowError("size and fps apply only to a camera")
        if (ca_file or tls_hostname) and not self._scheme:
            raise VidshadowError("--ca-file and --tls-hostname apply only to a source URL")
        self._size = None if size is None else _parse_size(size)
        self._frame_rate = fps
        if fps is not None:
            validate_frame_rate(fps)
        if ca_file:
            _check_ca_file(ca_file)
        self._tls_options = network.get_tls_options(Path(ca_file) if ca_file else None, tls_hostname)

    def connect(self) -> Connection:
        if self._is_file:
            reader = open_video_reader(Path(self._source))
            return Connection(reader, is_finite=True, needs_pacing=True, can_reconnect=False)
        if self._scheme:
            return self._connect_url()
        camera = self._find_camera()
        container = open_camera(camera, self._size, self._frame_rate)
        return Connection(VideoReader(container, camera.name, live=True, packets=iter_camera_packets(container)))

    def _connect_url(self) -> Connection:
        container = network.open_url(self._source, self._tls_options)
        is_http = self._scheme in ("http", "https")
        is_playlist = container.format.name in ("hls", "dash")
        has_length = is_http and not is_playlist and 0 < (container.size or 0) <= MAX_CONTENT_LENGTH
        is_finite = bool(container.duration) or has_length
        if not is_finite and not network.has_timestamps(container):
            packets = network.assign_arrival_times(container)
            return Connection(VideoReader(container, self.name, live=True, packets=packets))
        reader = VideoReader(container, self.name, live=True, packets=network.iter_network_packets(container))
        return Connection(reader, is_finite, is_finite or is_http, can_reconnect=not (is_finite and is_http))

    def _find_camera(self) -> CameraInfo:
        """Resolve the selector once. After that only the same camera matches, whatever its new index or device."""
        listing = list_cameras()
        self._camera = self._camera or listing.select_camera(self._source)
        for camera in listing.cameras:
            if camera.identity == self._camera.identity:
                return camera
        raise VidshadowError(f"the camera {self._camera.name} is not connected")


def _parse_size(size: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,4})[xX]([1-9]\d{0,4})", str(size))):
        raise VidshadowError(f"size must be WIDTHxHEIGHT, such as 1280x720, not {size!r}")
    return int(match[1]), int(match[2])


def _check_ca_file(path: str | os.PathLike[str]) -> None:
    """GnuTLS would report an unreadable file only as an untrusted server."""
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise VidshadowError(f"cannot read the CA file {path}: {cause}") from error
