"""Times whole commands against a plain transcode and, optionally, another checkout. All sides run interleaved.

    python benchmarks/speed.py CLIP... [--baseline CHECKOUT] [--only PART]... [--runs N] [--frames N]

Parts: hd (1080p at two qualities), small (360p and 180p), large (10-bit 1080p, and 2160p), api (`vidshadow.process`),
photo, first-run (empty caches) and paper (against the S3R-Net generator). The last four use the first clip only.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

from PIL import Image

import vidshadow
from vidshadow.evaluation.speed import measure_interleaved, run_command
from vidshadow.media.baseline_transcode import transcode_baseline
from vidshadow.media.reader import read_frames

VIDEO_CASES = {
    "hd": [((1920, 1080), "yuv420p", "balanced"), ((1920, 1080), "yuv420p", "fast")],
    "small": [((640, 360), "yuv420p", "balanced"), ((320, 180), "yuv420p", "balanced")],
    "large": [((1920, 1080), "yuv420p10le", "balanced"), ((3840, 2160), "yuv420p", "balanced")],
}
"""Size, pixel format and `--quality`, by part."""


def create_environment(checkout):
    """Return an environment in which Python imports vidshadow from `checkout`, and verify that it does."""
    checkout = checkout.resolve()
    python_path = os.pathsep.join(str(checkout / name) for name in ("", "kernels", "weights"))
    environment = os.environ | {"PYTHONPATH": python_path}
    code = "import vidshadow; print(vidshadow.__file__)"
    imported_path = subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True).strip()
    if Path(imported_path).parents[1] != checkout:
        sys.exit(f"{checkout} is not a vidshadow checkout: Python imports {imported_path}")
    return environment


class SpeedBenchmark:
    def __init__(self, options, directory):
        self.clips, self.run_count, self.min_frame_count = options.clips, options.runs, options.frames
        self.directory = directory
        self.environments = {"current": create_environment(Path(__file__).parents[1])}
        if options.baseline:
            self.environments["baseline"] = create_environment(options.baseline)

    def create_commands(self, *arguments):
        """Return a workload per checkout that runs `vidshadow ARGUMENTS`."""
        arguments = list(map(str, arguments))
        return {name: partial(run_command, arguments, environment) for name, environment in self.environments.items()}

    def create_video(self, clip, size, pixel_format="yuv420p"):
        """Scale `clip`, and repeat it to at least `min_frame_count` frames. Return the path and the frame count."""
        repeat_count = math.ceil(self.min_frame_count / sum(1 for _ in read_frames(clip)))
        path = self.directory / "input.mp4"
        return path, transcode_baseline(clip, path, size, repeat_count, pixel_format)

    def create_photo(self, size):
        path = self.directory / f"photo-{size[0]}.jpg"
        Image.fromarray(next(read_frames(self.clips[0])).to_rgb_array()).resize(size).save(path)
        return path

    def print_comparison(self, title, workloads, frame_count=None, run_count=None):
        """Print each workload's time, and the speed of "current" as a multiple of each other workload's."""
        seconds = measure_interleaved(workloads, run_count or self.run_count)
        times = [
            f"{name} {frame_count / value:.1f} fps" if frame_count else f"{name} {value:.2f} s"
            for name, value in seconds.items()
        ]
        ratios = [f"{value / seconds['current']:.2f}x {name}" for name, value in seconds.items() if name != "current"]
        print(f"{title}: {'; '.join(filter(None, [', '.join(times), ', '.join(ratios)]))}", flush=True)

    def measure_videos(self, cases):
        output = self.directory / "output.mp4"
        for clip in self.clips:
            for size, pixel_format, quality in cases:
                source, frame_count = self.create_video(clip, size, pixel_format)
                arguments = ["process", source, "-o", output, "--overwrite", "--codec=h264", f"--quality={quality}"]
                for warm_up in self.create_commands(*arguments, "--duration=0.2").values():
                    warm_up()
                workloads = self.create_commands(*arguments) | {
                    "transcode": partial(transcode_baseline, source, output)
                }
                title = f"{clip.name}, {frame_count} frames of {size[0]}x{size[1]} {pixel_format}, {quality}"
                self.print_comparison(title, workloads, frame_count)

    def measure_api(self):
        output = self.directory / "output.mp4"
        for size in ((640, 360), (1920, 1080)):
            source, frame_count = self.create_video(self.clips[0], size)
            process = partial(vidshadow.process, source, output, codec="h264", overwrite=True)
            process(duration=0.2)
            workloads = {"current": process, "transcode": partial(transcode_baseline, source, output)}
            self.print_comparison(f"vidshadow.process, {size[0]}x{size[1]}", workloads, frame_count)

    def measure_photos(self):
        large, small = self.create_photo((1920, 1080)), self.create_photo((640, 480))
        start_python = partial(subprocess.run, [sys.executable, "-c", ""], check=True)
        for title, workloads in {
            "--help": self.create_commands("--help") | {"python": start_python},
            "process, 1080p photo": self.create_commands("process", large, "--overwrite"),
            "vidshadow.process, 1080p photo": {"current": partial(vidshadow.process, large, overwrite=True)},
            "detect boundaries, 640x480": self.create_commands("detect", small, "--method=boundaries", "--json"),
            "vidshadow.detect boundaries, 640x480": {"current": partial(vidshadow.detect, small, method="boundaries")},
        }.items():
            measure_interleaved(workloads, 1)  # Fills the caches.
            self.print_comparison(title, workloads)

    def measure_first_run(self):
        """Time a short clip with empty model and kernel caches. The encoder's download stays cached."""
        arguments = ["process", str(self.clips[0]), "-o", str(self.directory / "output.mp4"), "--duration=0.2"]
        workloads = {}
        for name, environment in self.environments.items():
            caches = {key: str(self.directory / name / key) for key in ("VIDSHADOW_CACHE", "NUMBA_CACHE_DIR")}
            workloads[name] = partial(run_command, [*arguments, "--overwrite"], environment | caches)
        self.print_comparison("first run", workloads, run_count=1)

    def measure_paper_generator(self):
        import torch

        from vidshadow.models.s3r import PaperGenerator

        source, _ = self.create_video(self.clips[0], (640, 480))
        frames = [frame.to_rgb_array() for frame in islice(read_frames(source), 150)]
        deshadower, generator = vidshadow.Deshadower(order="rgb", fps=25), PaperGenerator().eval()
        workloads = {
            "deshadower": lambda: [deshadower(frame).shape for frame in frames],
            "paper": torch.no_grad()(lambda: generator(torch.zeros(1, 3, 480, 640))),
        }
        seconds = measure_interleaved(workloads, self.run_count)
        fps, paper_fps = len(frames) / seconds["deshadower"], 1 / seconds["paper"]
        print(f"640x480: Deshadower {fps:.1f} fps, S3R-Net generator {paper_fps:.2f} fps; {fps / paper_fps:.0f}x")


def main():
    parts = {name: partial(SpeedBenchmark.measure_videos, cases=cases) for name, cases in VIDEO_CASES.items()} | {
        "api": SpeedBenchmark.measure_api,
        "photo": SpeedBenchmark.measure_photos,
        "first-run": SpeedBenchmark.measure_first_run,
        "paper": SpeedBenchmark.measure_paper_generator,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path, nargs="+", metavar="CLIP")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another checkout to compare with")
    parser.add_argument("--only", choices=parts, action="append", help="run this part; repeatable (default: all)")
    parser.add_argument("--runs", type=int, default=2, help="the fastest of this many runs is reported (default: 2)")
    parser.add_argument("--frames", type=int, default=290, help="repeat a clip up to this many frames (default: 290)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = SpeedBenchmark(options, Path(directory))
        for name in options.only or parts:
            parts[name](benchmark)


if __name__ == "__main__":
    main()
