"""Times random jumps in `vidshadow preview` over HTTP: `python benchmarks/preview.py [VIDEO]`.

Without VIDEO it generates ten minutes of 1080p H.264 at 8 Mbit/s, with x264's default of a keyframe every 250 frames.
Exits with status 1 if any jump takes a second or more to show a result.
"""

import argparse
import functools
import json
import tempfile
import time
import urllib.request
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import synthetic_scenes

from vidshadow.config import Encoding, Settings
from vidshadow.loopback_server import LoopbackServer
from vidshadow.pipeline.request import Request
from vidshadow.preview.routes import handle_request
from vidshadow.preview.session import PreviewSession

WIDTH, HEIGHT, FRAME_RATE = 1920, 1080, 25
GOP_FRAME_COUNT, GOP_COUNT = 250, 60
DISPLAY_SIDE = 1280


def write_long_video(path: Path) -> None:
    """Encode one group of pictures of a pan over a shadow, with sensor noise, and repeat its packets."""
    size, rng = (WIDTH + 2 * GOP_FRAME_COUNT, HEIGHT), np.random.default_rng(0)
    scene = synthetic_scenes.apply_shadow(
        synthetic_scenes.create_paving(size), synthetic_scenes.create_hand_mask(size, (0.5, 0.45))
    )
    noisy_scenes = [synthetic_scenes.add_noise(scene, rng, 3) for _ in range(5)]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast", "b": "8M", "sc_threshold": "0"})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        packets = []
        for index in range(GOP_FRAME_COUNT):
            frame = av.VideoFrame.from_ndarray(
                noisy_scenes[index % 5][:, 2 * index : 2 * index + WIDTH].copy(), "rgb24"
            )
            frame.pts, frame.time_base = index, Fraction(1, FRAME_RATE)
            packets += stream.encode(frame)
        packets += stream.encode()
        for offset in range(0, GOP_COUNT * GOP_FRAME_COUNT, GOP_FRAME_COUNT):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                copy.pts, copy.dts, copy.duration = packet.pts + offset, packet.dts + offset, 1
                container.mux(copy)


def measure_jump(url: str, target_time: float) -> list[float]:
    """Request frames as the page does. Return the seconds until the first result, the exact frame and the refined."""

    def fetch_frame(is_refined: bool) -> dict[str, Any]:
        body = json.dumps({"time": target_time, "is_refined": is_refined, "max_side": DISPLAY_SIDE}).encode()
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}frame", body) as response:
            return json.load(response)

    start = time.perf_counter()
    frame = fetch_frame(False)
    first_seconds = time.perf_counter() - start
    while not frame["is_exact"]:
        frame = fetch_frame(False)
    exact_seconds = time.perf_counter() - start
    assert fetch_frame(True)["time"] == frame["time"]
    return [first_seconds, exact_seconds, time.perf_counter() - start]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path)
    parser.add_argument("--jumps", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        source = arguments.video or directory / "long.mp4"
        if not arguments.video:
            write_long_video(source)
        settings = Settings(edits=directory / "edits.json")
        request = Request(source=source, output=directory / "out.mp4", settings=settings, encoding=Encoding())
        with PreviewSession(request) as session, LoopbackServer(functools.partial(handle_request, session)) as server:
            times = np.random.default_rng(0).uniform(0, session.get_state()["clip"]["end_time"], arguments.jumps)
            seconds = np.array([measure_jump(server.url, target_time) for target_time in times])
    for name, column in zip(("first result", "exact frame", "refined frame"), seconds.T, strict=True):
        print(f"{name}: median {np.median(column):.2f} s, maximum {column.max():.2f} s")
    raise SystemExit(int(seconds[:, 0].max() >= 1))


if __name__ == "__main__":
    main()
