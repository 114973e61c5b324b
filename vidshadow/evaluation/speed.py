"""Times the whole `process` command against a plain transcode of the same clip, in one run."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from vidshadow.config import Settings
from vidshadow.errors import VidshadowError
from vidshadow.media.baseline_transcode import transcode_baseline
from vidshadow.media.reader import read_frames
from vidshadow.pipeline.loop import FrameLoop
from vidshadow.pipeline.paths import classify_input

ENGINE_FRAME_COUNT = 150


def benchmark_clip(clip: Path, settings: Settings, run_count: int) -> dict[str, float]:
    """Return the figures of `vidshadow bench`, from the fastest of `run_count` runs of each side."""
    if classify_input(clip) != "video":
        raise VidshadowError(f"{clip} is not a video file")
    engine_fps = measure_engine_fps(clip, settings)  # First, so that the timed commands find the caches filled.
    with tempfile.TemporaryDirectory() as directory:
        output_path, frame_counts = Path(directory) / "output.mp4", []
        arguments = ["process", f"--output={output_path}", "--overwrite", "--codec=h264", *format_flags(settings)]
        workloads = {
            "transcode": lambda: frame_counts.append(transcode_baseline(clip, output_path)),
            "process": lambda: run_command([*arguments, "--", str(clip)]),
        }
        seconds = measure_interleaved(workloads, run_count)
    return {
        "frames": frame_counts[0],
        "transcode_fps": frame_counts[0] / seconds["transcode"],
        "process_fps": frame_counts[0] / seconds["process"],
        "ratio": seconds["transcode"] / seconds["process"],
        "engine_fps": engine_fps,
    }


def measure_interleaved(workloads: Mapping[str, Callable[[], object]], run_count: int) -> dict[str, float]:
    """Return each workload's minimum time in seconds. They alternate, so that system load affects them equally."""
    runs = [{name: measure_seconds(workload) for name, workload in workloads.items()} for _ in range(run_count)]
    return {name: min(run[name] for run in runs) for name in workloads}


def measure_seconds(workload: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def measure_engine_fps(clip: Path, settings: Settings) -> float:
    """Return the frame rate without decoding and encoding. The first frame loads the networks, and is excluded."""
    durations = []
    with FrameLoop(settings, batching=False) as loop, closing(read_frames(clip)) as frames:
        if settings.edits:
            loop.mask.check_input(clip)
        for frame in islice(frames, ENGINE_FRAME_COUNT + 1):
            results = loop.iter_results([frame.make_writable_planar()[0]])
            durations.append(measure_seconds(results.__next__))
    if len(durations) < 2:
        raise VidshadowError(f"{clip} has one frame: timing needs at least two")
    return len(durations[1:]) / sum(durations[1:])


def format_flags(settings: Settings) -> list[str]:
    """Return the command-line flags that reproduce `settings`."""
    values = asdict(settings)
    plate_flags = [] if values.pop("plate") else ["--no-plate"]
    return plate_flags + [f"--{name}={value}" for name, value in values.items() if value is not None]


def run_command(arguments: list[str], environment: Mapping[str, str] | None = None) -> None:
    """Run `vidshadow ARGUMENTS` in a new process, and raise its error message as `VidshadowError`."""
    command = [sys.executable, "-P", "-m", "vidshadow", *arguments]
    completed = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if completed.returncode:
        raise VidshadowError(completed.stderr.strip().rpartition("\n")[2].removeprefix("error: "))
