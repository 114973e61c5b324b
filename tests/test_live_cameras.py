"""Cameras: FFmpeg's V4L2 demuxer on simulated devices, and the macOS and Windows choices on simulated listings."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import synthetic_scenes
from av.device import DeviceInfo
from live_helpers import start_live
from media_helpers import SIZE, assert_refused, create_scene, decode_frames, run_cli, to_rgb

from vidshadow.errors import VidshadowError
from vidshadow.media import camera_listing
from vidshadow.media.capture import Capture

I420_FRAME_BYTES = SIZE[0] * SIZE[1] * 3 // 2


@pytest.fixture(scope="module")
def shim_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    path = tmp_path_factory.mktemp("shim") / "v4l2_shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("v4l2_shim.c")], check=True)
    return path


class SimulatedDevices:
    """The directory that v4l2_shim.c presents as /dev."""

    def __init__(self, directory, shim_library):
        directory.mkdir()
        self.directory = directory
        self.env = os.environ | {"LD_PRELOAD": str(shim_library), "V4L2_SHIM_DIRECTORY": str(directory)}

    def plug_in(self, node, device_type, bus="usb-1", name="Webcam", image=None):
        if image is not None:
            yuyv = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_YUY2)
            data = yuyv if device_type == "YUYV" else cv2.imencode(".jpg", image[..., ::-1])[1]
            (self.directory / f"{node}.frame").write_bytes(data.tobytes())
        (self.directory / "staged").write_text(f"{device_type} {bus} {name}")
        (self.directory / "staged").rename(self.directory / node)


@pytest.fixture
def devices(tmp_path, shim_library):
    return SimulatedDevices(tmp_path / "dev", shim_library)


@pytest.mark.parametrize("fourcc", ["YUYV", "MJPG"])
def test_v4l2_camera_survives_unplug_replug_and_stall(devices, fourcc, tmp_path, prepared_cache):
    shaded, lit, shadow_mask = create_scene()
    devices.plug_in("video0", fourcc, image=shaded)
    devices.plug_in("video1", "META")
    devices.plug_in("video9", "LOOP", "platform", "Loopback")
    virtual_camera_path, recording_path = devices.directory / "video9.frame", tmp_path / "out.mkv"
    with start_live("--virtual-camera", "-o", recording_path, "--no-preview", env=devices.env) as job:

        def wait_for_new_frames():
            expected_size = virtual_camera_path.stat().st_size + 3 * I420_FRAME_BYTES
            job.wait_until(lambda: virtual_camera_path.stat().st_size >= expected_size)

        wait_for_new_frames()
        # The camera is unplugged, and another of the same model takes its node and its index.
        devices.plug_in("video0", fourcc, "usb-2", image=np.zeros_like(shaded))
        job.wait_for_message("has stopped")
        devices.plug_in("video2", fourcc, image=shaded)
        job.wait_for_message("is reconnected")
        wait_for_new_frames()
        (devices.directory / "stall").touch()
        job.wait_for_message("has stopped", count=2)
        (devices.directory / "stall").unlink()
        job.wait_for_message("is reconnected", count=2)
        wait_for_new_frames()
        summary = job.send_interrupt()

    assert summary["reconnections"] == 2
    i420_frames = np.fromfile(virtual_camera_path, np.uint8).reshape(-1, SIZE[1] * 3 // 2, SIZE[0])
    recorded_frames = decode_frames(recording_path)
    assert [len(i420_frames), len(recorded_frames)] == [output["frames"] for output in summary["outputs"]]
    frame_intervals = np.diff([frame.time for frame in recorded_frames])
    assert frame_intervals.min() > 0 and frame_intervals.max() > 3.9
    images = [cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_I420) for frame in i420_frames]
    for image in [*images, *map(to_rgb, recorded_frames)]:
        assert synthetic_scenes.compute_removal_ratio(shaded, image, lit, shadow_mask) > 0.4
        assert image[shadow_mask < 0.01].mean(0) == pytest.approx(lit[shadow_mask < 0.01].mean(0), abs=5)


def test_v4l2_listing_omits_metadata_nodes_and_names_denied_ones(devices):
    for node, device_type, bus, name in [
        ("video0", "MJPG", "usb-1", "Webcam"),
        ("video1", "META", "usb-1", "Webcam"),
        ("video10", "YUYV", "usb-2", "Document Camera"),
        ("video11", "META", "usb-2", "Document Camera"),
        ("video4", "DENY", "usb-3", "Locked"),
    ]:
        devices.plug_in(node, device_type, bus, name)
    process = run_cli("live", "--list", "--json", env=devices.env)
    assert json.loads(process.stdout)["cameras"] == [
        {"index": 0, "name": "Webcam", "device": "/dev/video0"},
        {"index": 1, "name": "Document Camera", "device": "/dev/video10"},
    ]
    assert "no permission to open /dev/video4" in process.stderr


def test_camera_without_permission_is_reported_as_such(devices):
    devices.plug_in("video0", "DENY")
    assert_refused(run_cli("live", env=devices.env), "no permission to open /dev/video0")


def test_virtual_camera_error_keeps_the_reason_from_pyvirtualcam(devices, clip, prepared_cache):
    devices.plug_in("video0", "DENY")
    process = run_cli("live", clip, "--virtual-camera", "--no-preview", env=devices.env)
    assert_refused(process, "Could not access /dev/video0 due to missing permissions")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("2", "there is no camera 2"),
        ("No Such Cam", "not a file, URL or camera"),
        (os.devnull, "not a video capture device"),
    ],
)
def test_unknown_camera_is_refused_with_advice(selector, expected):
    listing = camera_listing.CameraListing([camera_listing.CameraInfo("Webcam", "/dev/video0", "usb-1")])
    with pytest.raises(VidshadowError, match=f"{expected}.*--list"):
        listing.select_camera(selector)


class SimulatedPlatform:
    """Replaces PyAV's device listing and `av.open`, which logs `mode_log` for a mode query and fails every open."""

    def __init__(self, monkeypatch, device_format, devices, mode_log):
        self.devices, self._mode_log, self._attempts = devices, mode_log, []
        monkeypatch.setattr(camera_listing, "DEVICE_FORMAT", device_format)
        monkeypatch.setattr(av, "enumerate_input_devices", self._list_devices)
        monkeypatch.setattr(av, "open", self._open_device)

    def _list_devices(self, _):
        return [DeviceInfo(name, description, False, [media_type]) for name, description, media_type in self.devices]

    def _open_device(self, url, _mode, _format, options, timeout):
        if "list_options" in options or options.get("video_size") == "1x1":
            for message in self._mode_log:
                av.logging.log(av.logging.INFO, "device", message)
        else:
            self._attempts.append(options | {"url": url})
        raise av.FFmpegError(errno.EIO, "Input/output error")

    def get_open_options(self, capture):
        """Return the URL and options of the first attempt to open the camera."""
        self._attempts.clear()
        with pytest.raises(VidshadowError, match="cannot open the camera"):
            capture.connect()
        return self._attempts[0]


FACETIME = "FaceTime HD Camera  [uid:47B4B64B-7067-4B9C-AD2B-AE273A71F4B5]"
CAM_LINK = "Cam Link 4K  [uid:0x2000000fd90066] [serial:0004550EAE000]"


@pytest.fixture
def macos(monkeypatch):
    devices = [("0", FACETIME, "video"), ("1", CAM_LINK, "video"), ("2", "Capture screen 0", "video")]
    mode_log = [
        "Supported modes:\n",
        "  640x480@[1.000000 25.000000]fps\n",
        "  1920x1080@[50.000000 50.000000]fps\n",
        "  1920x1080@[59.940180 59.940180]fps\n",
        "  1280x720@[1.000000 60.000240]fps\n",
        "  1280x720@[1.000000 25.000000]fps\n",
    ]
    return SimulatedPlatform(monkeypatch, "avfoundation", [*devices, ("0", "Microphone", "audio")], mode_log)


@pytest.mark.parametrize(
    ("size", "fps", "expected"),
    [
        (None, None, ("1280x720", "25")),
        ("1920x1080", None, ("1920x1080", "50")),
        ("1920x1080", 60, ("1920x1080", "59.9402")),
        (None, 50, ("1920x1080", "50")),
        ("640x480", 10, ("640x480", "25")),
    ],
)
def test_macos_frame_rate_is_always_a_modes_maximum(macos, size, fps, expected):
    options = macos.get_open_options(Capture("Cam Link", size, fps))
    assert (options["video_size"], options["framerate"]) == expected


def test_macos_reconnects_to_the_same_camera_and_never_to_a_screen(macos):
    assert [camera.name for camera in camera_listing.list_cameras().cameras] == ["FaceTime HD Camera", "Cam Link 4K"]
    for selector in ("2", "Capture screen 0"):
        with pytest.raises(VidshadowError, match="--list"):
            Capture(selector).connect()
    capture = Capture("1")
    assert macos.get_open_options(capture)["video_device_id"] == "uid:0x2000000fd90066"
    macos.devices = [("0", FACETIME, "video"), ("1", "Capture screen 0", "video")]
    with pytest.raises(VidshadowError, match="Cam Link 4K is not connected"):
        capture.connect()
    macos.devices = [("0", CAM_LINK, "video"), ("1", FACETIME, "video")]
    options = macos.get_open_options(capture)
    assert (options["url"], options["video_device_id"]) == ("none:none", "uid:0x2000000fd90066")


def format_moniker(port):
    return rf"@device_pnp_\\?\usb#vid_046d&pid_082d&mi_00#6&{port}&0&0000#{{65e8773d-8f56-11d0-a3b9}}\global"


@pytest.fixture
def windows(monkeypatch):
    devices = [(format_moniker(port), "HD Pro Webcam C920", "video") for port in ("1a", "2b")]
    mode_log = []
    for pixel_format, size, max_fps in [
        ("pixel_format=yuyv422", "640x480", 30),
        ("pixel_format=yuyv422", "1280x720", 10),
        ("pixel_format=yuyv422", "1920x1080", 5),
        ("pixel_format=yuyv422", "2304x1536", 2),
        ("vcodec=mjpeg", "1280x720", 60.0002),
        ("vcodec=mjpeg", "1920x1080", 30),
    ]:
        mode_log += [f"  {pixel_format}", f"  min s={size} fps=2 max s={size} fps={max_fps}", " (tv, bt470bg)", "\n"]
    return SimulatedPlatform(monkeypatch, "dshow", [("@device_cm_{33D9}", "Microphone", "audio"), *devices], mode_log)


@pytest.mark.parametrize(
    ("size", "fps", "expected"),
    [
        (None, None, ("1280x720", "30")),
        ("1920x1080", None, ("1920x1080", "30")),
        ("2304x1536", None, ("2304x1536", "2")),
        ("1920x1080", 15, ("1920x1080", "15")),
        (None, 60, ("1280x720", "60")),
    ],
)
def test_windows_requests_a_size_with_a_rate_that_it_supports(windows, size, fps, expected):
    options = windows.get_open_options(Capture(None, size, fps))
    assert (options["video_size"], options["framerate"]) == expected
    assert 0.62 * int(options["rtbufsize"]) > 2 * 3840 * 2160 * 2


def test_windows_reconnects_by_moniker(windows):
    capture = Capture("0")
    assert windows.get_open_options(capture)["url"] == f"video={format_moniker('1a')}"
    del windows.devices[1]
    with pytest.raises(VidshadowError, match="is not connected"):
        capture.connect()
