import json

import media_helpers
import numpy as np
import pytest
from media_helpers import decode_frames, read_frame_times, read_packets, to_rgb

import vidshadow
from vidshadow.pipeline import resume

pytestmark = pytest.mark.usefixtures("prepared_cache")

FRAME_COUNT = 62
OPTIONS = {"quality": "fast", "preset": "ultrafast"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """62 seconds at one frame a second, which is long enough for a checkpoint."""
    frames = media_helpers.create_frames(FRAME_COUNT, (128, 72))
    path, times = tmp_path_factory.mktemp("resume") / "in.mp4", [1000 * index for index in range(FRAME_COUNT)]
    return media_helpers.write_video(path, frames, times=times, prepare=media_helpers.with_audio(seconds=62))


def interrupt_job(source, output, frame_count, **options):
    """Run a job until it has written `frame_count` frames or more, and return the first count that it reported."""
    counts = []

    def record_progress(count, fraction):
        counts.append(count)
        if count >= frame_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vidshadow.process(source, output, progress=record_progress, **OPTIONS | options)
    return counts[0]


def test_a_killed_job_resumes_with_the_frames_timestamps_and_audio_of_a_whole_run(source, tmp_path):
    output, matte = tmp_path / "out.mp4", tmp_path / "matte.mkv"
    arguments = "process", source, "-o", output, "--matte", matte, "--quality=fast", "--preset=ultrafast", "--json"
    fractions_path = resume.get_checkpoint_directory(output) / "shadow_fractions"
    with media_helpers.start_cli(*arguments) as job:
        media_helpers.wait_until(lambda: fractions_path.exists() and fractions_path.stat().st_size >= 4 * 40)
        job.kill()
    assert not output.exists()
    summary = json.loads(media_helpers.run_cli(*arguments).stdout)
    assert sorted(tmp_path.iterdir()) == [matte, output]
    assert summary["resumed_frames"] >= 10

    expected = vidshadow.process(source, whole := tmp_path / "whole.mp4", **OPTIONS)
    assert summary["frames"] == expected.frames == FRAME_COUNT
    assert summary["shadow_share"] == pytest.approx(expected.shadow_share, rel=0.05)
    assert read_frame_times(output) == read_frame_times(matte) == read_frame_times(whole)
    assert read_packets(output, audio=0) == read_packets(whole, audio=0)
    for frames in zip(decode_frames(output), decode_frames(whole), strict=True):
        assert np.abs(np.subtract(*map(to_rgb, frames), dtype=int)).mean() < 2


@pytest.mark.parametrize("change", ["nothing", "strength", "input", "format version", "corrupt state"])
def test_a_checkpoint_is_used_only_for_the_same_job(source, tmp_path, monkeypatch, change):
    source, output = source.copy_into(tmp_path), tmp_path / "out.mkv"
    assert interrupt_job(source, output, 16) == 1
    if change == "input":
        with source.open("ab") as file:
            file.write(b"\0\0\0\x08free")
    elif change == "format version":
        monkeypatch.setattr(resume, "FORMAT_VERSION", 2)
    elif change == "corrupt state":
        (resume.get_checkpoint_directory(output) / "state.json").write_bytes(b"\xff")
    first_count = interrupt_job(source, output, 1, strength=0.5 if change == "strength" else 1)
    assert (first_count > 1) == (change == "nothing")


def test_a_short_job_writes_no_checkpoint_and_deletes_an_earlier_one(source, tmp_path):
    output = tmp_path / "out.mkv"
    interrupt_job(source, output, 1, duration=60)
    assert not list(tmp_path.iterdir())
    interrupt_job(source, output, 12)
    assert list(tmp_path.iterdir()) == [resume.get_checkpoint_directory(output)]
    vidshadow.process(source, output, duration=1)
    assert list(tmp_path.iterdir()) == [output]


def test_a_second_job_for_the_same_output_is_refused(source, tmp_path):
    def start_second_job(count, fraction):
        vidshadow.process(source, tmp_path / "out.mkv")

    with pytest.raises(vidshadow.VidshadowError, match="another vidshadow job"):
        vidshadow.process(source, tmp_path / "out.mkv", progress=start_second_job)
