import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import media_helpers
import numpy as np
import psutil
import pytest
from media_helpers import TIMEOUT_SECONDS, decode_frames, wait_until
from PIL import Image

from vidshadow.batch.options import serialize_options
from vidshadow.batch.records import KEY_LENGTH
from vidshadow.batch.runner import BatchRunner
from vidshadow.config import Encoding, Settings
from vidshadow.models.weights import find_weights
from vidshadow.pipeline.request import Request

FORMAT_1_DIRECTORY = Path(__file__).parent / "fixtures/batch_format_1"
"""Written by version 0.1.0: defaults/ from input/ with no options, and options/ with `FORMAT_1_FLAGS`."""
FORMAT_1_FLAGS = str.split(
    "--include=*.mp4 --weights=s3r --strength=0.5 --no-plate --crf=30 --start=0.04 --duration=0.08 --matte"
    " --protect=input/photo.jpg"
)
FORMAT_1_INPUT_MTIME = 1_700_000_000


@pytest.fixture
def tree(prepared_cache, tmp_path, clip):
    (tmp_path / "in/day 1").mkdir(parents=True)
    shutil.copy(clip, tmp_path / "in/a.mp4")
    shutil.copy(clip, tmp_path / "in/day 1/b.MOV")
    Image.fromarray(media_helpers.create_scene()[0]).save(tmp_path / "in/day 1/c.jpg")
    return tmp_path / "in"


@pytest.fixture
def long_tree(prepared_cache, tmp_path, long_clip):
    (tmp_path / "in").mkdir()
    for name in "ab":
        shutil.copy(long_clip, tmp_path / f"in/{name}.mp4")
    return tmp_path / "in"


@pytest.fixture
def format_1_batch(tmp_path):
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "input").iterdir():
        os.utime(path, (FORMAT_1_INPUT_MTIME, FORMAT_1_INPUT_MTIME))  # Git does not store modification times.
    return tmp_path


@pytest.fixture
def start_dask(tmp_path):
    """A function that starts a `dask` subcommand on the loopback interface. The processes are killed afterwards."""
    with ExitStack() as stack:

        def start_process(*arguments):
            flags = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *arguments, *flags]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path))
            stack.callback(process.kill)
            return process

        yield start_process


def build_arguments(tree, *flags, output=None):
    return ["batch", tree, "-o", output or tree.with_name("out"), "--json", "--quality=fast", "--jobs=1", *flags]


def parse_states(stdout):
    return {file["source"]: file["state"] for file in json.loads(stdout)["files"]}


def run_batch(tree, *flags, exit_status=0, output=None):
    completed = media_helpers.run_cli(*build_arguments(tree, *flags, output=output))
    assert completed.returncode == exit_status, completed.stderr
    return parse_states(completed.stdout)


@contextmanager
def start_batch(tree, *flags, env=None):
    """Yield the running command, and kill it on exit so that a failed assertion cannot hang the test."""
    with media_helpers.start_cli(*build_arguments(tree, *flags), env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def list_outputs(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith((".vidshadow/", "vidshadow-report")))


def wait_until_started(process, tree, file_count=1):
    def has_started():
        assert process.poll() is None, process.stderr.read()
        return len(list(tree.with_name("out").glob(".vidshadow/*.work/progress"))) >= file_count

    wait_until(has_started)


def assert_outputs_complete(tree):
    output_directory = tree.with_name("out")
    assert list_outputs(output_directory) == list_outputs(tree)
    assert [len(decode_frames(output_directory / name)) for name in list_outputs(tree)] == [200] * 2
    assert not list(output_directory.glob(".vidshadow/*.work"))


def start_scheduler(start_dask):
    """Return the process and the address of a new scheduler, once it accepts clients."""
    from distributed import Client

    port = media_helpers.find_free_port()
    scheduler, address = start_dask("scheduler", f"--port={port}"), f"tcp://127.0.0.1:{port}"
    Client(address, timeout=TIMEOUT_SECONDS).close()
    return scheduler, address


def test_tree_is_mirrored_and_every_file_except_sidecars_is_listed(tree):
    (tree / "bad.mp4").write_text("not a video")
    (tree / ".cache").mkdir()
    ignored_names = ["day 1/d.DNG", "notes.txt", "VID001", ".hidden.mp4"]
    for name in (".DS_Store", "._a.mp4", "a.xmp", "day 1/b.THM", ".cache/e.mp4", *ignored_names):
        (tree / name).write_text("x")
    completed = media_helpers.run_cli(*build_arguments(tree))
    assert completed.returncode == 1
    assert parse_states(completed.stdout) == {
        **dict.fromkeys(["a.mp4", "day 1/b.MOV", "day 1/c.jpg"], "done"),
        **dict.fromkeys([".cache", *ignored_names], "ignored"),
        "bad.mp4": "failed",
    }
    assert "camera raw" in next(line for line in completed.stderr.splitlines() if line.startswith("day 1/d.DNG"))
    assert "not a video" in next(line for line in completed.stderr.splitlines() if line.startswith("bad.mp4"))
    assert list_outputs(tree.with_name("out")) == ["a.mp4", "day 1/b.MOV", "day 1/c.jpg"]
    assert (tree.with_name("out") / "vidshadow-report.html").read_text().count("data:image/jpeg") == 3


def test_file_is_skipped_only_if_input_options_and_output_are_unchanged(tree, tmp_path):
    run_batch(tree)
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    assert set(run_batch(tree, output=tmp_path / "copy").values()) == {"skipped"}
    media_helpers.write_video(tree / "a.mp4", 3)
    (tmp_path / "out/day 1/c.jpg").unlink()
    assert run_batch(tree) == {"a.mp4": "done", "day 1/b.MOV": "skipped", "day 1/c.jpg": "done"}
    assert len(decode_frames(tmp_path / "out/a.mp4")) == 3
    assert set(run_batch(tree, "--strength=0.5", "--dry-run").values()) == {"planned"}
    assert set(run_batch(tree, "--matte").values()) == {"done"}
    assert len(decode_frames(tmp_path / "out/a.mp4.matte.mkv")) == 3


def test_modified_weights_file_invalidates_outputs(tree, tmp_path):
    shutil.copy(find_weights(None), weights := tmp_path / "w.safetensors")
    run_batch(tree, "--weights", weights, "--include=*.jpg")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert run_batch(tree, "--weights", weights, "--include=*.jpg", "--dry-run") == {"day 1/c.jpg": "planned"}


def test_a_dry_run_with_patterns_writes_nothing(tree):
    assert list(run_batch(tree, "--dry-run", "--include=*.mov", "--include=a.*")) == ["a.mp4", "day 1/b.MOV"]
    assert list(run_batch(tree, "--dry-run", "--exclude=day 1/")) == ["a.mp4"]
    assert not tree.with_name("out").exists()


def test_files_without_a_matching_record_are_never_replaced(tree, tmp_path):
    run_batch(tree, "--include=*.jpg")
    user_paths = [tmp_path / "out" / name for name in ("a.mp4", "day 1/c.jpg", "vidshadow-report.html")]
    for path in user_paths:
        path.write_text("user data")
    assert run_batch(tree, "--overwrite", exit_status=1) == {
        "day 1/b.MOV": "done",
        "a.mp4": "failed",
        "day 1/c.jpg": "failed",
    }
    assert [path.read_text() for path in user_paths] == ["user data"] * 3


def test_colliding_names_get_distinct_stable_outputs(prepared_cache, tmp_path):
    (tree := tmp_path / "in").mkdir()
    media_helpers.write_video(tree / "a.mp4", 1)
    run_batch(tree, "--format=mp4")
    media_helpers.write_video(tree / "a.mov", 2)
    media_helpers.write_video(tree / "A.mp4", 3)
    files = json.loads(media_helpers.run_cli(*build_arguments(tree, "--format=mp4")).stdout)["files"]
    frame_counts = {file["source"]: len(decode_frames(tmp_path / "out" / file["output"])) for file in files}
    assert frame_counts == {"a.mp4": 1, "a.mov": 2, "A.mp4": 3}
    assert len({file["output"].lower() for file in files}) == 3
    assert set(run_batch(tree, "--format=mp4").values()) == {"skipped"}


def test_nested_output_directory_and_symlink_cycles_are_not_traversed(tree):
    (tree / "day 1/loop").symlink_to(tree)
    (tree / "results").symlink_to(tree / "out")
    for state in ("done", "skipped"):
        assert list(run_batch(tree, output=tree / "out").values()) == [state] * 3
    for output in (tree, tree.parent):
        media_helpers.assert_refused(
            media_helpers.run_cli(*build_arguments(tree, output=output)), "must not be the input directory"
        )


def test_file_names_are_escaped_in_terminal_and_report(prepared_cache, tmp_path, browser):
    (tree := tmp_path / "in").mkdir()
    name = "<img src=x onerror=alert(1)> [bold]\x1b[2J.mp4"
    (tree / name).write_text("x")
    (tree / os.fsdecode(b"caf\xe9.mp4")).write_text("x")
    completed = media_helpers.run_cli(*build_arguments(tree))
    assert r"[bold]\x1b[2J.mp4" in completed.stderr and "\x1b" not in completed.stderr
    page = browser.new_page()
    page.goto((tmp_path / "out/vidshadow-report.html").as_uri())
    assert page.locator("img").count() == 0
    assert "<img src=x onerror=alert(1)>" in page.inner_text("table")


def test_killed_coordinator_leaves_no_workers_and_rerun_completes(long_tree):
    with start_batch(long_tree, "--jobs=2") as first_run:
        wait_until_started(first_run, long_tree)
        workers = psutil.Process(first_run.pid).children()
        first_run.kill()
    wait_until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
    run_batch(long_tree)
    assert_outputs_complete(long_tree)


def test_killed_worker_and_concurrent_run_process_each_file_once(long_tree):
    with start_batch(long_tree, "--jobs=2") as first_run:
        wait_until_started(first_run, long_tree, 2)
        next(child for child in psutil.Process(first_run.pid).children() if "spawn_main" in str(child.cmdline())).kill()
        second_states = run_batch(long_tree)
        all_states = [
            *parse_states(first_run.communicate(timeout=TIMEOUT_SECONDS)[0]).values(),
            *second_states.values(),
        ]
    assert sorted(all_states) == ["done"] * 2 + ["skipped"] * 2
    assert_outputs_complete(long_tree)


def test_watch_processes_a_file_once_its_size_is_stable(prepared_cache, tmp_path, clip):
    (tree := tmp_path / "in").mkdir()
    data, output = clip.read_bytes(), tmp_path / "out"
    with start_batch(tree, "--watch") as process:
        wait_until((output / "vidshadow-report.html").exists)
        with (tree / "new.mp4").open("wb", buffering=0) as file:
            for start in range(0, len(data), len(data) // 10):
                file.write(data[start : start + len(data) // 10])
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                assert not list(output.glob(f".vidshadow/{'?' * KEY_LENGTH}.*"))
        wait_until(lambda: "1 done" in (output / "vidshadow-report.html").read_text())
        process.send_signal(signal.SIGINT)
        assert parse_states(process.communicate(timeout=TIMEOUT_SECONDS)[0]) == {"new.mp4": "done"}
    assert (process.returncode, len(decode_frames(output / "new.mp4"))) == (0, 10)


def test_animated_png_is_a_video_and_time_range_does_not_apply_to_photos(prepared_cache, tmp_path):
    (tree := tmp_path / "in").mkdir()
    images = list(map(Image.fromarray, media_helpers.create_frames(5, (96, 64))))
    images[0].save(tree / "animation.png", save_all=True, append_images=images[1:], duration=100)
    images[0].save(tree / "photo.png")
    assert run_batch(tree, "--duration=0.3", "--matte") == {"animation.png": "done", "photo.png": "done"}
    assert Image.open(tmp_path / "out/animation.png").n_frames == 3
    assert len(decode_frames(tmp_path / "out/animation.png.matte.mkv")) == 3
    assert np.array(Image.open(tmp_path / "out/photo.png.matte.png")).shape == (64, 96)
    assert run_batch(tree, "--matte", "--dry-run") == {"animation.png": "planned", "photo.png": "skipped"}


def test_report_keeps_earlier_runs_and_has_links_settings_and_unbroken_headers(tree, tmp_path, browser):
    (tree / "a.mp4").rename(tree / "a #1?.mp4")
    (tree / "bad.mp4").write_text("not a video")
    (tree / "raw.dng").write_text("x")
    run_batch(tree, "--exclude=*.mov", exit_status=1)
    assert run_batch(tree, "--include=*.jpg", "--strength=0.5") == {"day 1/c.jpg": "done"}
    page = browser.new_page(viewport={"width": 600, "height": 800})
    page.goto((tmp_path / "out/vidshadow-report.html").as_uri())
    assert "1 failed, 1 ignored, 2 done" in page.inner_text("p")
    assert "strength\n0.5" in page.inner_text("dl")
    assert "with strength 1.0" in page.inner_text("tr:has-text('a #1?.mp4')")
    urls = page.eval_on_selector_all("td a", "links => links.map(link => link.href)")
    expected_names = ["in/bad.mp4", "in/raw.dng", "in/a #1?.mp4", "out/a #1?.mp4", "in/day 1/c.jpg", "out/day 1/c.jpg"]
    assert [Path(url2pathname(urlsplit(url).path)) for url in urls] == [tmp_path / name for name in expected_names]
    count_lines = "cell => { const r = new Range(); r.selectNodeContents(cell); return r.getClientRects().length }"
    assert [header.evaluate(count_lines) for header in page.locator("th").all()] == [1] * 6


@pytest.mark.parametrize(
    ("name", "flags", "frame_counts"), [("defaults", [], [4, 1]), ("options", FORMAT_1_FLAGS, [2])]
)
def test_batch_finished_in_format_1_is_not_processed_again(format_1_batch, name, flags, frame_counts):
    completed = media_helpers.run_cli("batch", "input", "-o", name, "--json", *flags, cwd=format_1_batch)
    files = json.loads(completed.stdout)["files"]
    assert [(file["state"], file["frames"]) for file in files] == [("skipped", count) for count in frame_counts]
    assert all("another version" in file["notes"][0] for file in files)
    assert (format_1_batch / name / "clip.mp4").read_bytes() == (FORMAT_1_DIRECTORY / name / "clip.mp4").read_bytes()
    assert (format_1_batch / name / "vidshadow-report.html").read_text().count("data:image/jpeg") == len(files)


@pytest.mark.parametrize(
    "change",
    [
        {"settings": Settings(strength=0.9)},
        {"settings": Settings(weights="s3r")},
        {"settings": Settings(only=FORMAT_1_DIRECTORY / "input/photo.jpg")},
        {"encoding": Encoding(codec_options={"tune": "film"})},
        {"overwrite": True},
    ],
)
def test_format_1_outputs_are_replaceable_when_an_option_changes(format_1_batch, change):
    fields = {"source": format_1_batch / "input", "output": format_1_batch / "defaults"}
    runner = BatchRunner(Request(**fields | {"settings": Settings(), "encoding": Encoding()} | change))
    runner.plan_tasks()
    assert [result.state for result in runner.results.values()] == ["planned"] * 2


def test_serialized_options_have_the_stored_names():
    """A new, renamed or removed option invalidates every stored record, unless `read_record` migrates it."""
    options = serialize_options(Request(source=Path(), output=Path(), settings=Settings(), encoding=Encoding()))
    assert json.loads(json.dumps(options)) == {
        "weights": "default",
        "quality": "balanced",
        "strength": 1,
        "smooth": 0.4,
        "plate": True,
        "shadows": "all",
        "region": "all",
        "protect": None,
        "only": None,
        "edits": None,
        "codec": None,
        "crf": None,
        "preset": None,
        "lossless": False,
        "codec_options": {},
        "start": 0,
        "duration": None,
        "compare": False,
        "matte": False,
    }


def test_cluster_completes_after_losing_a_worker(long_tree, start_dask):
    _, address = start_scheduler(start_dask)
    workers = [start_dask("worker", address, "--nthreads=1", "--no-nanny") for _ in range(2)]
    # The coordinator runs no network, so it works offline with empty caches.
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    environment |= {"VIDSHADOW_CACHE": str(long_tree.with_name("cache")), "HF_HOME": str(long_tree / "missing")}
    with start_batch(long_tree, "--cluster", address, env=environment) as process:
        wait_until_started(process, long_tree, 2)
        workers[0].kill()
        assert list(parse_states(process.communicate(timeout=TIMEOUT_SECONDS)[0]).values()) == ["done"] * 2
    assert_outputs_complete(long_tree)


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_cluster_reports_missing_workers_and_a_lost_scheduler(tree, start_dask, stop_signal):
    scheduler, address = start_scheduler(start_dask)
    with start_batch(tree, "--cluster", address, "--backend=cuda") as process:
        first_line = process.stderr.readline()
        scheduler.send_signal(stop_signal)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert f"no workers; waiting for `dask worker {address}" in first_line
    assert process.returncode == 1
    assert stderr.splitlines()[-1].startswith("error: lost the Dask scheduler")
    assert "Traceback" not in stderr, stderr
    assert list(parse_states(stdout).values()) == ["failed"] * 3
    assert "3 failed" in (tree.with_name("out") / "vidshadow-report.html").read_text()
