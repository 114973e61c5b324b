"""Lists cameras with identities that survive a replug, and selects one by index, name or device."""

import os
import re
import struct
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.device import DeviceInfo

from vidshadow.errors import VidshadowError

DEVICE_FORMAT = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")

# From linux/videodev2.h. The layout skips `driver` and `version` of struct v4l2_capability.
VIDIOC_QUERYCAP = 0x80685600
V4L2_CAPABILITY = struct.Struct("16x32s32s4xII12x")
V4L2_CAP_VIDEO_CAPTURE_ANY = 0x1 | 0x1000
V4L2_CAP_DEVICE_CAPS = 0x80000000

AVFOUNDATION_DESCRIPTION = re.compile(r"(?P<name>.*?)(?:\s+\[(?P<uid>uid:.*?)\](?: \[serial:.*\])?)?")


@dataclass(frozen=True)
class CameraInfo:
    name: str
    device: str
    """What FFmpeg opens: a device node, a DirectShow moniker or an AVFoundation index. A replug can change it."""
    identity: str
    """The same after a replug into the same port, and different for every other camera."""


@dataclass(frozen=True)
class CameraListing:
    cameras: list[CameraInfo]
    denied_devices: list[str] = field(default_factory=list)
    """Device nodes that this user has no permission to open."""

    def format_permission_error(self) -> str:
        return (
            f"no permission to open {', '.join(self.denied_devices)}: "
            "run `sudo usermod -aG video $USER` and log in again"
        )

    def select_camera(self, selector: str) -> CameraInfo:
        """Return the camera whose index, device, name or part of whose name is `selector`."""
        if selector.isdecimal():
            matches = self.cameras[int(selector) : int(selector) + 1]
        else:
            devices, name = (selector, os.path.realpath(selector)), selector.casefold()
            matches = [c for c in self.cameras if c.device in devices or c.name.casefold() == name]
            matches += [c for c in self.cameras if name in c.name.casefold()]
        if matches:
            return matches[0]
        if selector.isdecimal():
            problem = f"there is no camera {selector}"
        elif os.path.realpath(selector) in self.denied_devices:
            problem = f"cannot open {selector}"
        elif Path(selector).is_char_device():
            problem = f"{selector} is not a video capture device"
        else:
            problem = f"{selector} is not a file, URL or camera"
        advice = "`vidshadow live --list` shows the cameras" if self.cameras else "no camera is connected"
        if self.denied_devices:
            advice = self.format_permission_error()
        raise VidshadowError(f"{problem}: {advice}")


def list_cameras() -> CameraListing:
    if DEVICE_FORMAT == "v4l2":
        return _list_v4l2_cameras()
    try:
        devices = av.enumerate_input_devices(DEVICE_FORMAT)
    except av.FFmpegError:  # DirectShow reports an I/O error when there is no device.
        devices = []
    devices = [device for device in devices if not device.media_types or "video" in device.media_types]
    if DEVICE_FORMAT == "dshow":
        return CameraListing([CameraInfo(device.description, device.name, device.name) for device in devices])
    return CameraListing(_parse_avfoundation_devices(devices))


def _parse_avfoundation_devices(devices: Iterable[DeviceInfo]) -> list[CameraInfo]:
    """AVFoundation lists the screens after the cameras, in the same index range. They are never returned."""
    cameras = []
    for device in devices:
        match = AVFOUNDATION_DESCRIPTION.fullmatch(device.description)
        if match and not re.fullmatch(r"Capture screen \d+", match["name"]):
            cameras.append(CameraInfo(match["name"], device.name, match["uid"] or match["name"]))
    return cameras


def _list_v4l2_cameras() -> CameraListing:
    """FFmpeg's own listing tests the whole device's capabilities, so it includes metadata nodes, and it omits
    inaccessible nodes silently. This one tests each node's `device_caps`."""
    import fcntl

    listing, node_counts = CameraListing([]), Counter[bytes]()
    nodes = [str(path) for path in Path("/dev").iterdir() if re.fullmatch(r"video\d+", path.name)]
    for node in sorted(nodes, key=lambda node: (len(node), node)):
        try:
            with Path(node).open("r+b", buffering=0) as file:
                reply = fcntl.ioctl(file, VIDIOC_QUERYCAP, bytes(V4L2_CAPABILITY.size))
        except PermissionError:
            listing.denied_devices.append(node)
            continue
        except OSError:
            continue
        device_name, bus, capabilities, node_capabilities = V4L2_CAPABILITY.unpack(reply)
        if (node_capabilities if capabilities & V4L2_CAP_DEVICE_CAPS else capabilities) & V4L2_CAP_VIDEO_CAPTURE_ANY:
            name, port = (text.partition(b"\0")[0].decode(errors="replace") for text in (device_name, bus))
            # One USB device can have several sensors with the same name, such as color and infrared.
            node_counts[device_name + bus] += 1
            listing.cameras.append(CameraInfo(name, node, f"{name}@{port}#{node_counts[device_name + bus]}"))
    return listing
