"""Measures how time and memory scale with a clip's length, a photo's size and the number of files in a batch.

python benchmarks/scaling.py CLIP [long] [photo] [batch] [tree]
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av

from vidshadow.media.baseline_transcode import transcode_baseline

COMMAND = [sys.executable, "-m", "vidshadow"]


def measure_command(*arguments):
    """Return the wall-clock seconds and the peak resident megabytes of `vidshadow ARGUMENTS`."""
    start_time = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def transcode_in_subprocess(*arguments):
    """Keep this process small, because a child's `ru_maxrss` starts at its parent's."""
    process = multiprocessing.Process(target=transcode_baseline, args=arguments)
    process.start()
    process.join()


def measure_long_clip(clip, directory):
    for repeat_count in (2, 20):
        transcode_in_subprocess(clip, path := directory / f"{repeat_count}.mp4", (1920, 1080), repeat_count)
        seconds, megabytes = measure_command("process", path)
        print(f"1080p, the clip {repeat_count} times: {seconds:.1f} s, {megabytes:.0f} MB")


def measure_large_photo(clip, directory):
    with av.open(clip) as container:
        next(container.decode(video=0)).to_image().resize((4000, 3000)).save(directory / "photo.jpg", quality=92)
    seconds, megabytes = measure_command("process", directory / "photo.jpg")
    print(f"12-megapixel photo: {seconds:.1f} s, {megabytes:.0f} MB")


def measure_batch_overhead(clip, directory):
    (directory / "in").mkdir()
    transcode_in_subprocess(clip, directory / "in/0.mp4", (640, 360))
    transcode_in_subprocess(clip, directory / "all.mp4", (640, 360), 100)
    for index in range(1, 100):
        shutil.copy(directory / "in/0.mp4", directory / f"in/{index}.mp4")
    batch_seconds, _ = measure_command("batch", directory / "in", "-o", directory / "out")
    single_seconds, _ = measure_command("process", directory / "all.mp4")
    ratio = batch_seconds / single_seconds
    print(f"100 clips: {batch_seconds:.1f} s; the same frames in one clip: {single_seconds:.1f} s; ratio {ratio:.2f}")


def measure_large_tree(clip, directory):
    shutil.copy(clip, directory / "clip.mp4")
    for index in range(10_000):
        (directory / f"in/{index // 100}").mkdir(parents=True, exist_ok=True)
        (directory / f"in/{index // 100}/{index}.mp4").hardlink_to(directory / "clip.mp4")
    start_time, command = time.perf_counter(), [*COMMAND, "batch", directory / "in", "-o", directory / "out"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not any(directory.glob("out/.vidshadow/*.work/progress")):
            assert process.poll() is None, "batch exited before it processed a frame"
            time.sleep(0.05)
        print(f"10,000 files: the first frame is complete after {time.perf_counter() - start_time:.1f} s")
        process.terminate()


PARTS = {
    "long": measure_long_clip,
    "photo": measure_large_photo,
    "batch": measure_batch_overhead,
    "tree": measure_large_tree,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            PARTS[name](Path(sys.argv[1]), Path(temporary_directory))
