"""The live session, its outputs and its preview page, with files as sources."""

import http.client
import re
import socket
import sys
import threading
from unittest.mock import Mock
from urllib.parse import urlsplit

import av
import pytest
import synthetic_scenes
from live_helpers import start_live
from media_helpers import (
    TIMEOUT_SECONDS,
    create_scene,
    decode_frames,
    read_frame_times,
    read_packets,
    to_rgb,
    wait_until,
    write_video,
)

import vidshadow
from vidshadow.config import QUALITY_PRESETS, Encoding, Settings
from vidshadow.errors import VidshadowError
from vidshadow.media.capture import Capture
from vidshadow.realtime import outputs
from vidshadow.realtime.quality import MIN_PRESET, AdaptiveQualityController
from vidshadow.realtime.queues import DropOldestQueue
from vidshadow.realtime.run import check_destinations, run_live
from vidshadow.realtime.session import LiveSession

BALANCED, FAST = QUALITY_PRESETS["balanced"], QUALITY_PRESETS["fast"]


def record_live(source, destinations, duration=None, **options):
    with LiveSession(Capture(str(source)), Settings(), duration) as session:
        return run_live(session, list(map(str, destinations)), Encoding(), **options)


def test_file_is_played_in_real_time_into_several_recordings(long_clip, tmp_path, prepared_cache):
    paths = [tmp_path / name for name in ("a.mp4", "b.mkv", "c.ts")]
    paths[0].write_text("an earlier recording")
    summary, error = record_live(long_clip, paths, duration=2)
    assert error is None and sorted(tmp_path.iterdir()) == paths
    assert summary["frames_in"] == 50 == summary["frames_out"] + summary["frames_dropped"]
    assert summary["seconds"] > 1.9 and summary["latency_p95_ms"] >= summary["latency_p50_ms"] > 0
    for path, output in zip(paths, summary["outputs"], strict=True):
        assert len(decode_frames(path)) == output["frames"]
        assert len(read_packets(path, audio=0)) > 80
    assert set(read_frame_times(paths[0])) <= set(read_frame_times(long_clip))
    last_frame = decode_frames(paths[0])[-1]
    shaded, lit, shadow_mask = create_scene(at=0.3 + 0.01 * (round(last_frame.time * 25) % 40))
    assert synthetic_scenes.compute_removal_ratio(shaded, to_rgb(last_frame), lit, shadow_mask) > 0.5


@pytest.fixture(scope="module")
def endless_clip(tmp_path_factory):
    """Ten minutes of one 640x360 frame at 2 fps."""
    path = write_video(tmp_path_factory.mktemp("endless") / "frame.mkv", [create_scene((640, 360))[0]], codec="mpeg4")
    with av.open(path) as source, av.open(path.with_name("endless.mkv"), "w") as output:
        stream, data = output.add_stream_from_template(source.streams.video[0]), bytes(next(source.demux()))
        for index in range(1200):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, source.streams.video[0].time_base, True
            packet.pts = packet.dts = 500 * index
            output.mux(packet)
    return path.with_name("endless.mkv")


def count_decodable_frames(path):
    frame_count = 0
    try:
        with av.open(path) as container:
            for _ in container.decode(video=0):
                frame_count += 1
    except av.FFmpegError:
        pass
    return frame_count


def test_recordings_are_playable_after_a_kill(endless_clip, tmp_path, prepared_cache):
    paths = tmp_path / "out.mp4", tmp_path / "out.mkv"
    with start_live(endless_clip, *(f"--output={path}" for path in paths), "--no-preview") as job:
        job.wait_until(lambda: all(count_decodable_frames(path) >= 3 for path in paths))
        job.process.kill()
        job.process.wait()
    assert all(count_decodable_frames(path) >= 3 for path in paths)


def test_failed_start_restores_earlier_recordings_and_leaves_no_new_one(clip, tmp_path, prepared_cache):
    (earlier_path := tmp_path / "earlier.mp4").write_text("an earlier recording")
    with pytest.raises(VidshadowError, match=r"cannot write .*missing"):
        record_live(clip, [earlier_path, tmp_path / "new.mkv", tmp_path / "missing/out.mp4"])
    assert earlier_path.read_text() == "an earlier recording"
    assert set(tmp_path.iterdir()) == {clip, earlier_path}


def test_interrupt_before_the_first_frame_restores_the_earlier_recording(clip, tmp_path, monkeypatch, prepared_cache):
    monkeypatch.setattr(LiveSession, "__iter__", Mock(side_effect=KeyboardInterrupt))
    (earlier_path := tmp_path / "earlier.mkv").write_text("an earlier recording")
    summary, _ = record_live(clip, [earlier_path])
    assert summary["frames_out"] == 0 and earlier_path.read_text() == "an earlier recording"


def test_unsafe_destinations_are_refused(clip, tmp_path):
    for destinations, source, overwrite, expected in [
        ([clip], clip, True, "never replaced"),
        ([clip], "0", False, "already exists"),
        ([tmp_path / "a.mkv", tmp_path / "A.mkv"], "0", False, "same path"),
        ([tmp_path / "a.avi"], "0", False, "lost in a crash"),
    ]:
        with pytest.raises(VidshadowError, match=expected):
            check_destinations(list(map(str, destinations)), str(source), Settings(), overwrite=overwrite)


@pytest.mark.parametrize(
    "options", [{"duration": 0}, {"duration": -1}, {"duration": float("nan")}, {"order": "gbr"}, {"fps": 30}]
)
def test_invalid_option_is_refused_by_name(clip, options):
    with pytest.raises(VidshadowError, match=next(iter(options))):
        next(vidshadow.live(clip, **options))


def test_missing_camera_extra_gives_the_install_command(clip, monkeypatch, prepared_cache):
    monkeypatch.setitem(sys.modules, "pyvirtualcam", None)
    with pytest.raises(VidshadowError, match=r"pip install .*vidshadow\[camera\]"):
        record_live(clip, [], virtual_camera=True)


def test_blocked_output_does_not_hold_up_the_recording(clip, tmp_path, monkeypatch, prepared_cache):
    source_ended, write_queued_frames = threading.Event(), outputs.Recorder._write_queued_frames
    create_summary = LiveSession.create_summary

    def block_stream_until_source_ends(recorder):
        assert recorder.name.endswith(".mkv") or source_ended.wait(TIMEOUT_SECONDS)
        write_queued_frames(recorder)

    monkeypatch.setattr(outputs, "STREAM_QUEUE_SIZE", 1)
    monkeypatch.setattr(outputs.Recorder, "_write_queued_frames", block_stream_until_source_ends)
    monkeypatch.setattr(LiveSession, "create_summary", lambda session: source_ended.set() or create_summary(session))
    with socket.create_server(("127.0.0.1", 0)) as server:
        summary, error = record_live(clip, [f"tcp://127.0.0.1:{server.getsockname()[1]}", tmp_path / "out.mkv"])
    assert error is None
    assert [output["frames"] for output in summary["outputs"]] == [1, summary["frames_out"]]
    assert read_frame_times(tmp_path / "out.mkv")[-1] == 0.36


def test_slow_consumer_gets_the_newest_frame(clip, prepared_cache):
    with LiveSession(Capture(str(clip)), Settings()) as session:
        frame_times = []
        for result in session:
            frame_times.append(result.time)
            wait_until(lambda: session.reader.frame_count == 10)
    assert len(frame_times) <= 3 and frame_times[-1] == pytest.approx(0.36)


def test_api_yields_corrected_frames_in_the_requested_channel_order(tmp_path, prepared_cache):
    shaded, lit, shadow_mask = create_scene()
    [frame] = vidshadow.live(write_video(tmp_path / "in.mkv", [shaded]))
    assert frame.time == 0 and frame.image[..., 2].mean() > frame.image[..., 0].mean() + 10
    assert synthetic_scenes.compute_removal_ratio(shaded, frame.image[..., ::-1], lit, shadow_mask) > 0.5


def test_full_queue_drops_the_oldest_item_and_counts_it():
    queue = DropOldestQueue(2)
    for number in range(5):
        queue.put(number)
    queue.close()
    assert (list(queue), queue.dropped_count) == ([3, 4], 3)


def simulate_controller(seconds, get_timings, fps=30):
    """Return the preset after each frame. `get_timings(index, preset)` is its processing time and latency in ms."""
    controller, presets = AdaptiveQualityController(BALANCED), []
    for index in range(seconds * fps):
        processing_ms, latency_ms = get_timings(index, controller.preset)
        controller.record_frame(index / fps, processing_ms / 1000, latency_ms / 1000, 1)
        presets.append(controller.preset)
    return presets


def test_preset_steps_down_under_load_and_back_up_when_idle():
    presets = simulate_controller(30, lambda index, _: (35, 35) if index < 150 else (5, 5))
    assert (presets[0], presets[70], presets[150], presets[-1]) == (BALANCED, FAST, MIN_PRESET, BALANCED)


@pytest.mark.parametrize(
    ("slow_frame_period", "fps", "expected"), [(10, 30, FAST), (30, 30, BALANCED), (2, 5, BALANCED)]
)
def test_preset_steps_down_when_the_95th_percentile_exceeds_its_budget(slow_frame_period, fps, expected):
    presets = simulate_controller(3, lambda index, _: (15, 15 if index % slow_frame_period else 90), fps)
    assert presets[-1] == expected


@pytest.mark.parametrize(("fps", "expected"), [(10, BALANCED), (25, FAST), (30, MIN_PRESET), (240, MIN_PRESET)])
def test_the_initial_preset_is_the_best_that_fits_and_every_preset_is_warmed_up(fps, expected):
    seconds, controller = {BALANCED: 0.03, FAST: 0.018, MIN_PRESET: 0.01}, AdaptiveQualityController(BALANCED)
    controller.select_initial_preset(seconds.pop, 1 / fps)
    assert (controller.preset, seconds) == (expected, {})


def test_preset_does_not_oscillate():
    presets = simulate_controller(300, lambda _, preset: (10, 50 if preset == BALANCED else 15))
    assert presets.count(BALANCED) < 0.05 * len(presets) and MIN_PRESET not in presets


def test_preview_page_shows_the_wipe_the_matte_and_the_strength(endless_clip, browser, tmp_path, prepared_cache):
    page = browser.new_page(viewport={"width": 900, "height": 480})

    def wait_for_shadow_level(min_level, max_level):
        script = "view.getContext('2d').getImageData(325, 170, 1, 1).data[1]"
        job.wait_until(lambda: min_level < page.evaluate(script) < max_level)

    def get_status(path, method="GET"):
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)
        connection.request(method, path)
        with connection.getresponse() as response:
            return response.status

    with start_live(endless_clip) as job:
        url = re.search(r"http://\S+", job.wait_for_message("Preview"))[0]
        assert (get_status("/frame"), get_status(urlsplit(url).path + "strength/999", "POST")) == (403, 400)
        page.goto(url)
        wait_for_shadow_level(115, 190)
        job.wait_until(lambda: re.fullmatch(r"\d+ fps, \d+ ms, \d+ dropped", page.inner_text("#state")))
        page.screenshot(path=tmp_path / "page.png")
        page.fill("#wipe", "90")
        wait_for_shadow_level(40, 100)
        page.fill("#wipe", "10")
        page.check("#matte")
        wait_for_shadow_level(195, 256)
        page.uncheck("#matte")
        page.fill("#strength", "0")
        wait_for_shadow_level(40, 100)
        job.send_interrupt()
    wait_until(lambda: page.inner_text("#state") == "Stopped")
    page.close()
