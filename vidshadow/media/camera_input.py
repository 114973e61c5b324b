"""Opens a camera through V4L2, DirectShow or AVFoundation, and reads it without blocking."""

import errno
import math
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import av
from av.container import Flags, InputContainer

from vidshadow.errors import VidshadowError
from vidshadow.media import camera_listing
from vidshadow.media.camera_listing import CameraInfo
from vidshadow.media.ffmpeg_log import capture_ffmpeg_log
from vidshadow.media.network import CONNECT_TIMEOUT_SECONDS, STALL_TIMEOUT_SECONDS

DEFAULT_SIZE, DEFAULT_FRAME_RATE = (1280, 720), 30
MIN_DEFAULT_FRAME_RATE = 24
POLL_INTERVAL_SECONDS = 0.002
DSHOW_BUFFER_BYTES = 128 << 20
"""DirectShow drops frames once its buffer is 62% full, and the default of 3 MB is less than one raw 1080p frame."""

DSHOW_MODE = re.compile(r"min s=\d+x\d+ fps=(?P<min>\S+) max s=(?P<width>\d+)x(?P<height>\d+) fps=(?P<max>[\d.]+)")
AVFOUNDATION_MODE = re.compile(r"(?P<width>\d+)x(?P<height>\d+)@\[\S+ (?P<max>[\d.]+)\]fps")


class CameraMode(NamedTuple):
    width: int
    height: int
    min_frame_rate: float
    max_frame_rate: float


def open_camera(camera: CameraInfo, size: tuple[int, int] | None, frame_rate: float | None) -> InputContainer:
    """Open `camera` in the mode nearest to `size` and `frame_rate`; None selects a default."""
    device_format = camera_listing.DEVICE_FORMAT
    # Non-blocking, because PyAV's timeout cannot interrupt a V4L2 or DirectShow read; that flag has no option name.
    # Without nobuffer, probed packets would outlive the V4L2 buffers that they point into.
    url, options = camera.device, {"fflags": f"+nobuffer+{Flags.non_block.value}"}
    requested_options = _format_mode_options(size, frame_rate)
    if device_format == "v4l2":
        # The driver selects the nearest mode. USB cameras reach their full size and rate only as MJPEG.
        candidates = [requested_options | {"input_format": "mjpeg"}, requested_options]
    else:
        if device_format == "dshow":
            url, options["rtbufsize"] = f"video={camera.device}", str(DSHOW_BUFFER_BYTES)
        elif camera.identity.startswith("uid:"):
            url, options["video_device_id"] = "none:none", camera.identity
        else:
            url = f"{camera.device}:none"
        modes = _list_modes(url, options)
        candidates = [select_mode_options(modes, size, frame_rate)] if modes else []
        candidates.append(requested_options)
    for mode_options in candidates:
        try:
            return av.open(url, "r", device_format, options | mode_options, timeout=(CONNECT_TIMEOUT_SECONDS, None))
        except av.error.ContainerTimeoutError:
            raise VidshadowError(f"the camera {camera.name} sent no frame in {CONNECT_TIMEOUT_SECONDS} s") from None
        except av.FFmpegError as error:
            reason = error.strerror
    raise VidshadowError(
        f"cannot open the camera {camera.name} ({reason}): close other programs that use it, "
        "check that this program has camera permission, and try without --size and --fps"
    )


def _list_modes(url: str, options: dict[str, str]) -> list[CameraMode]:
    """Both devices list their modes only in the log; AVFoundation does so when it rejects a size."""
    device_format = camera_listing.DEVICE_FORMAT
    is_dshow = device_format == "dshow"
    listing_options = {"list_options": "1"} if is_dshow else {"video_size": "1x1"}
    with capture_ffmpeg_log(av.logging.INFO) as entries, suppress(av.FFmpegError):
        av.open(url, "r", device_format, options | listing_options, timeout=CONNECT_TIMEOUT_SECONDS).close()
    matches = (DSHOW_MODE if is_dshow else AVFOUNDATION_MODE).finditer("".join(entry[2] for entry in entries))
    # FFmpeg's AVFoundation device accepts only a mode's maximum rate.
    return [
        CameraMode(int(m["width"]), int(m["height"]), float(m["min" if is_dshow else "max"]), float(m["max"]))
        for m in matches
    ]


def select_mode_options(
    modes: list[CameraMode], size: tuple[int, int] | None, frame_rate: float | None
) -> dict[str, str]:
    """Return the device options of the best mode. A requested value outranks a default one.

    The size and the rate are always given together. PyAV cannot select a DirectShow codec, and DirectShow takes the
    first format that matches both, which is MJPEG where raw video is too slow.
    """
    width, height = size or DEFAULT_SIZE
    target_rate = frame_rate or DEFAULT_FRAME_RATE

    def get_nearest_rate(mode: CameraMode) -> float:
        return min(max(target_rate, mode.min_frame_rate), mode.max_frame_rate)

    def compute_cost(mode: CameraMode) -> tuple[float, ...]:
        size_error = abs(math.log(mode.width / width)) + abs(math.log(mode.height / height))
        rate_error = round(abs(math.log(get_nearest_rate(mode) / target_rate)), 2)
        is_too_slow = not frame_rate and mode.max_frame_rate < MIN_DEFAULT_FRAME_RATE
        return size_error if size else 0, rate_error if frame_rate else 0, is_too_slow, size_error, rate_error

    mode = min(modes, key=compute_cost)
    return _format_mode_options((mode.width, mode.height), get_nearest_rate(mode))


def _format_mode_options(size: tuple[int, int] | None, frame_rate: float | None) -> dict[str, str]:
    options = {"video_size": f"{size[0]}x{size[1]}"} if size else {}
    return options | ({"framerate": f"{frame_rate:g}"} if frame_rate else {})


def iter_camera_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Yield packets that own their data. Raise `av.FFmpegError` after an unplug or a stall."""
    timeout = CONNECT_TIMEOUT_SECONDS
    while True:
        deadline, timeout = time.monotonic() + timeout, STALL_TIMEOUT_SECONDS
        while (packet := _read_packet_copy(container)) is None:
            if time.monotonic() > deadline:
                raise av.error.ContainerTimeoutError(errno.ETIMEDOUT, "the camera has stalled")
            time.sleep(POLL_INTERVAL_SECONDS)
        yield packet


def _read_packet_copy(container: InputContainer) -> av.Packet | None:
    """A raw V4L2 packet, and any frame decoded from it, points into a mapping that closing the device unmaps."""
    with suppress(BlockingIOError), closing(container.demux()) as packets:  # type: ignore[type-var]
        packet = next(packets)
        if packet.size:
            copy: av.Packet = av.Packet(packet.size)
            copy.update(packet)
            copy.stream, copy.time_base, copy.is_keyframe = packet.stream, packet.time_base, packet.is_keyframe
            copy.pts, copy.dts = packet.pts, packet.dts
            return copy
    return None
