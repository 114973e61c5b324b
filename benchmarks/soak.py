"""Runs `live` on a looped clip with a recording, and prints memory and latency for each tenth of the run.

python benchmarks/soak.py CLIP [MINUTES [FPS]]
"""

import math
import sys
import tempfile
import threading
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil

from vidshadow.config import Encoding, Settings
from vidshadow.media.capture import Capture
from vidshadow.realtime.run import run_live
from vidshadow.realtime.session import LiveSession

MAX_REORDER_DELAY_FRAMES = 8


def write_looped_clip(clip_path, output_path, seconds, fps):
    """Repeat the clip's video packets at `fps` for at least `seconds`, without re-encoding."""
    with av.open(clip_path) as source, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        display_indices = np.argsort(np.argsort([packet.pts for packet in packets]))
        for output_index in range(math.ceil(seconds * fps / len(packets)) * len(packets)):
            loop_index, index = divmod(output_index, len(packets))
            packet = av.Packet(bytes(packets[index]))
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, fps), packets[index].is_keyframe
            packet.pts = loop_index * len(packets) + int(display_indices[index])
            packet.dts = output_index - MAX_REORDER_DELAY_FRAMES
            output.mux(packet)


def print_statistics(session, seconds):
    for interval_index in range(10):
        latencies = []
        for _ in range(10):
            time.sleep(seconds / 102)
            latencies.append(session.statistics.recent_latency_ms)
        megabytes = psutil.Process().memory_info().rss / 1e6
        print(f"{interval_index + 1}/10: {megabytes:.0f} MB, median {np.median(latencies):.1f} ms", flush=True)


def main(clip_path, minutes=20, fps=30):
    seconds = float(minutes) * 60
    with tempfile.TemporaryDirectory() as directory:
        write_looped_clip(clip_path, source_path := Path(directory) / "in.mp4", seconds, int(fps))
        with LiveSession(Capture(str(source_path)), Settings(), seconds) as session:
            threading.Thread(target=print_statistics, args=(session, seconds), daemon=True).start()
            print(run_live(session, [f"{directory}/out.mkv"], Encoding(), preview_port=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
