import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import media_helpers
import numpy as np
import pytest
import synthetic_scenes
from media_helpers import TIMEOUT_SECONDS, assert_refused, decode_frames, get_planes, run_cli, to_rgb
from PIL import Image

import vidshadow
from vidshadow.pipeline.paths import get_default_output

pytestmark = pytest.mark.usefixtures("prepared_cache")


def test_the_default_job_writes_beside_the_input_and_preserves_audio_and_timestamps(clip):
    completed = run_cli("process", clip, "--json", "--backend=cpu")
    output, summary = clip.with_name("clip.deshadowed.mp4"), json.loads(completed.stdout)
    assert completed.returncode == 0
    assert "10 frames; processing speed" in completed.stderr
    assert sorted(clip.parent.iterdir()) == [output, clip]
    assert (summary["output"], summary["frames"], summary["backend"]) == (str(output), 10, "cpu")
    assert media_helpers.read_frame_times(output) == media_helpers.read_frame_times(clip)
    assert media_helpers.read_packets(output, audio=0) == media_helpers.read_packets(clip, audio=0)
    assert (
        synthetic_scenes.compute_removal_ratio(
            to_rgb(decode_frames(clip)[0]), to_rgb(decode_frames(output)[0]), *media_helpers.create_scene(at=0.3)[1:]
        )
        > 0.7
    )


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj420p", "yuv422p10le", "yuv444p", "gray"])
def test_planes_are_untouched_at_strength_zero_and_always_outside_the_matte(tmp_path, pix_fmt):
    source = media_helpers.write_video(tmp_path / "in.mkv", 8, pix_fmt=pix_fmt)
    vidshadow.process(source, tmp_path / "zero.mkv", strength=0, lossless=True)
    vidshadow.process(source, tmp_path / "full.mkv", lossless=True, matte=tmp_path / "matte.mkv")
    for before, zero, full, matte in zip(
        *(decode_frames(tmp_path / f"{n}.mkv") for n in ("in", "zero", "full", "matte")), strict=True
    ):
        lit = get_planes(matte)[0] == 0
        assert 0.5 < lit.mean() < 0.97
        assert (get_planes(before)[0] != get_planes(full)[0]).any()
        for old, same, new in zip(get_planes(before), get_planes(zero), get_planes(full), strict=True):
            assert np.array_equal(old, same)
            assert (old == new)[lit.reshape(len(old), len(lit) // len(old), old.shape[1], -1).all((1, 3))].all()


def test_compare_puts_before_and_after_side_by_side(clip, tmp_path):
    vidshadow.process(clip, tmp_path / "both.mkv", compare=True, lossless=True)
    vidshadow.process(clip, tmp_path / "after.mkv", lossless=True)
    for frames in zip(
        decode_frames(tmp_path / "both.mkv"), decode_frames(clip), decode_frames(tmp_path / "after.mkv"), strict=True
    ):
        for both, before, after in zip(*map(get_planes, frames), strict=True):
            assert np.array_equal(both, np.hstack([before, after]))


def test_start_and_duration_cut_to_the_frame_and_keep_audio_in_sync(long_clip, tmp_path):
    output = tmp_path / "part.mkv"
    assert (
        run_cli(
            "process", long_clip, "-o", output, "--start=0:03.2", "--duration=0.4", "--strength=0", "--lossless"
        ).returncode
        == 0
    )
    assert media_helpers.read_frame_times(output) == pytest.approx(np.arange(10) * 0.04)
    assert np.array_equal(to_rgb(decode_frames(output)[0]), to_rgb(decode_frames(long_clip)[80]))
    expected = [
        (time - 3.2, data) for time, data in media_helpers.read_packets(long_clip, audio=0) if 3.2 <= time < 3.6
    ]
    assert media_helpers.read_packets(output, audio=0) == [
        (pytest.approx(time, abs=0.0015), data) for time, data in expected
    ]


def test_encoder_options_reach_the_encoder(clip, tmp_path):
    fine, coarse = (
        vidshadow.process(clip, tmp_path / f"{crf}.mp4", codec="hevc", crf=crf, preset="ultrafast") for crf in (5, 45)
    )
    assert fine.encoder == coarse.encoder == "libx265"
    assert (tmp_path / "5.mp4").stat().st_size > 2 * (tmp_path / "45.mp4").stat().st_size


def test_a_terminal_gets_a_progress_bar_with_the_remaining_time(long_clip, tmp_path):
    reader, writer = pty.openpty()
    with media_helpers.start_cli(
        "process",
        long_clip,
        "-o",
        tmp_path / "o.mp4",
        "--duration=3",
        stderr=writer,
        env=os.environ | {"TERM": "xterm"},
    ):
        os.close(writer)
        terminal_output = b""
        while b"Wrote" not in terminal_output:
            terminal_output += os.read(reader, 4096)
    os.close(reader)
    assert b" frames, " in terminal_output.partition(b"Wrote")[0] and b" left" in terminal_output


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.mp4", None, "No such file"),
        ("empty.mp4", b"", "is empty"),
        ("junk.mp4", b"\x07junk" * 999, "not a video"),
        ("notes.txt", b"Some notes.\n" * 999, "no video"),
        ("line\nbreak\x1b[2J.mp4", None, r"line\nbreak\x1b[2J"),
    ],
    ids=range(5),
)
def test_bad_input_is_one_clear_line(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert_refused(run_cli("process", tmp_path / name), cause)
    assert len(list(tmp_path.iterdir())) == (content is not None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dst": "missing/out.mp4"}, "No such file"),
        ({"dst": "out.xyz"}, "use .mp4"),
        ({"dst": "out.mp3"}, "use .mp4"),
        ({"dst": "out.jpg"}, "%05d"),
        ({"dst": "."}, "not a regular file"),
        ({"dst": "out.mp4", "matte": "OUT.mp4"}, "different names"),
        ({"codec": "nonesuch"}, "no video encoder"),
        ({"codec": "aac"}, "no video encoder"),
        ({"preset": "nonesuch"}, "preset nonesuch"),
        ({"dst": "out.mov", "codec": "prores", "crf": 10}, "crf 10"),
        ({"dst": "out.mov", "codec": "prores", "lossless": True}, "losslessly"),
        ({"start": 60}, "no frame"),
        ({"duration": 0}, "above 0"),
        ({"start": -1}, "start must be"),
        ({"start": float("nan")}, "start must be"),
        ({"duration": float("inf")}, "duration must be"),
        ({"fps": float("nan")}, "fps must be"),
        ({"crf": "18"}, "crf must be"),
        ({"codec_options": "profile=lt"}, "codec_options must"),
        ({"dst": "rtmp://127.0.0.1/live"}, "is a URL"),
    ],
)
def test_invalid_requests_are_refused_and_leave_no_file(clip, monkeypatch, options, cause):
    monkeypatch.chdir(clip.parent)
    with pytest.raises(vidshadow.VidshadowError, match=cause):
        vidshadow.process(clip, **options)
    assert list(clip.parent.iterdir()) == [clip]


def test_a_file_is_replaced_only_when_asked_and_the_input_never(clip, tmp_path):
    original, existing = clip.read_bytes(), tmp_path / "taken.mp4"
    existing.write_text("mine")
    assert_refused(run_cli("process", clip, "-o", existing), "--overwrite")
    assert existing.read_text() == "mine"
    (tmp_path / "soft.mp4").symlink_to(clip)
    (tmp_path / "hard.mp4").hardlink_to(clip)
    for options in ({"dst": clip}, {"dst": tmp_path / "soft.mp4"}, {"dst": tmp_path / "hard.mp4"}, {"matte": clip}):
        with pytest.raises(vidshadow.VidshadowError, match="never replaced"):
            vidshadow.process(clip, overwrite=True, **options)
    assert clip.read_bytes() == original
    assert vidshadow.process(clip, existing, overwrite=True).frames == len(decode_frames(existing)) == 10


def test_a_file_that_appears_during_the_job_is_not_replaced(clip, tmp_path):
    existing = tmp_path / "taken.mp4"
    with pytest.raises(vidshadow.VidshadowError, match="already exists"):
        vidshadow.process(clip, existing, progress=lambda *_: existing.write_text("mine"))
    assert existing.read_text() == "mine"


def test_a_file_redirected_to_stdin_or_stdout_counts_as_the_input(clip):
    original = clip.read_bytes()
    with clip.open("r+b") as file:
        assert_refused(run_cli("process", "-", "-o", clip, "--overwrite", stdin=file), "never replaced")
        streams = {"capture_output": False, "stdout": file, "stderr": subprocess.PIPE}
        assert_refused(run_cli("process", clip, "-o", "-", **streams), "never replaced")
    assert clip.read_bytes() == original


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_terminated_job_leaves_no_file(long_clip, tmp_path, signal_name):
    signal_number = signal.Signals[signal_name]

    def restore_default_handler():
        signal.signal(signal_number, signal.SIG_DFL)

    arguments = "process", long_clip, "-o", tmp_path / "out.mkv", "--quality=best"
    with media_helpers.start_cli(*arguments, preexec_fn=restore_default_handler) as job:
        media_helpers.wait_until(lambda: any(tmp_path.glob("*.part")))
        time.sleep(0.5)
        job.send_signal(signal_number)
        assert "Traceback" not in job.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert job.returncode == 130
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_a_clear_error(clip, tmp_path):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    completed = run_cli("process", clip, "--lossless", preexec_fn=limit_file_size)
    completed.stderr = re.sub(r"progress: .*\n", "", completed.stderr)  # A slow machine logs progress first.
    assert_refused(completed, "cannot write")
    assert list(tmp_path.iterdir()) == [clip]


@pytest.mark.parametrize(
    "name", ["my clip 12:30.MP4", "100%d sure.mov", "影 тень.mkv", "-v.mp4", os.fsdecode(b"caf\xe9.mp4")]
)
def test_special_characters_in_file_names_are_accepted(clip, monkeypatch, name):
    monkeypatch.chdir(clip.parent)
    clip.rename(name)
    assert vidshadow.process(name).frames == 10
    assert (clip.parent / ".deshadowed.".join(name.rsplit(".", 1))).exists()


@pytest.mark.parametrize("format_options", [[], ["--format", "mp4"]])
def test_video_is_read_from_stdin_and_written_to_stdout(tmp_path, format_options):
    source = media_helpers.write_video(tmp_path / "in.mkv", prepare=media_helpers.with_audio())
    completed = run_cli("process", "-", "-o", "-", *format_options, input=source.read_bytes(), text=False)
    (tmp_path / "out").write_bytes(completed.stdout)
    assert completed.returncode == 0, completed.stderr
    assert len(decode_frames(tmp_path / "out")) == 5
    assert len(media_helpers.read_packets(tmp_path / "out", audio=0)) == len(
        media_helpers.read_packets(source, audio=0)
    )


def test_demo_needs_no_footage(tmp_path):
    assert run_cli("demo", cwd=tmp_path).returncode == 0
    before, after = np.hsplit(to_rgb(decode_frames(tmp_path / "vidshadow-demo.mp4")[30]).astype(int), 2)
    assert 0.01 < (after - before > 20).mean() < 0.1


def test_help_imports_no_numerical_or_media_library():
    code = "import sys, vidshadow.cli; print({'numpy', 'av', 'torch', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_sequence_is_written_into_a_directory_that_does_not_exist_yet(tmp_path):
    for number, frame in enumerate(media_helpers.create_frames(2), 7):
        Image.fromarray(frame).save(tmp_path / f"f_{number:04d}.png")
    vidshadow.process(tmp_path / "f_%04d.png", tmp_path / "clean/take1/f_%04d.png")
    assert sorted(path.name for path in (tmp_path / "clean/take1").iterdir()) == ["f_0007.png", "f_0008.png"]


@pytest.mark.parametrize(
    ("name", "image_format", "frame_count", "expected"),
    [
        ("a.JPG", "JPEG", 1, "a.deshadowed.JPG"),
        ("a.dat", "JPEG", 1, "a.deshadowed.png"),
        ("a.png", "PNG", 2, "a.deshadowed.png"),
        ("a.jpg", "PNG", 2, "a.deshadowed.mkv"),
    ],
)
def test_the_default_output_has_a_suffix_that_can_hold_the_content(tmp_path, name, image_format, frame_count, expected):
    first, *others = (Image.new("RGB", (16, 16), (index, 0, 0)) for index in range(frame_count))
    first.save(tmp_path / name, image_format, save_all=bool(others), append_images=others)
    assert get_default_output(tmp_path / name) == tmp_path / expected


def test_codec_options_are_parsed_and_reach_the_encoder(clip, tmp_path):
    output = tmp_path / "out.mp4"
    assert run_cli("process", clip, "-o", output, "--codec-option", "x264-params=keyint=3:scenecut=0").returncode == 0
    assert [index for index, frame in enumerate(decode_frames(output)) if frame.key_frame] == [0, 3, 6, 9]


def test_an_excerpt_matches_the_full_render_where_a_cold_start_would_not(tmp_path):
    # With shadows="moving" nothing is relit until the plate has been learned from half a second of earlier frames.
    frames = [media_helpers.create_scene()[1]] * 20 + media_helpers.create_frames(6)
    source = media_helpers.write_video(tmp_path / "in.mkv", frames)
    for name, start in (("full.mkv", 0), ("excerpt.mkv", 0.88)):
        vidshadow.process(source, tmp_path / name, start=start, shadows="moving", lossless=True)
    original, full, excerpt = (
        np.array([to_rgb(frame) for frame in decode_frames(tmp_path / name)[-4:]], int)
        for name in ("in.mkv", "full.mkv", "excerpt.mkv")
    )
    assert np.abs(full - original).mean() > 1
    assert np.abs(excerpt - full).mean() < 0.15 * np.abs(full - original).mean()
