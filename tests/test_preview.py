"""`vidshadow preview`: the page in headless Chromium, and the session behind it."""

import base64
import json
import re
import shlex
import signal

import cv2
import numpy as np
import pytest
from editing_helpers import (
    LEFT,
    RIGHT,
    create_click,
    create_shadow_mask,
    create_shot,
    get_shadow_position,
    read_luma,
    write_edits,
    write_lossless_video,
)
from media_helpers import TIMEOUT_SECONDS, assert_refused, run_cli, start_cli, write_video
from PIL import Image
from playwright.sync_api import expect

from vidshadow import VidshadowError
from vidshadow.config import Encoding, Settings
from vidshadow.editing.clip import Clip
from vidshadow.editing.edits import Click
from vidshadow.media.reader import read_frames
from vidshadow.pipeline.request import Request
from vidshadow.preview.command import format_command
from vidshadow.preview.history import EditHistory
from vidshadow.preview.session import PreviewSession

FRAME_COUNT = 8
TIMEOUT_MILLISECONDS = 1000 * TIMEOUT_SECONDS


@pytest.fixture
def source(tmp_path):
    return write_lossless_video(tmp_path / "two <b>shadows.mkv", create_shot(FRAME_COUNT))


def open_session(source, **options):
    settings = Settings(quality="fast", **options)
    return PreviewSession(
        Request(source=source, output=source.with_stem("out"), settings=settings, encoding=Encoding())
    )


def decode_luma(base64_text):
    return cv2.imdecode(np.frombuffer(base64.b64decode(base64_text), np.uint8), cv2.IMREAD_GRAYSCALE).astype(int)


def measure_canvas_luma(page, side, index):
    data_url = page.evaluate("document.querySelector('canvas').toDataURL()")
    return decode_luma(data_url.partition(",")[2])[create_shadow_mask(side, index) > 0.9].mean()


def wait_until_settled(page, time):
    """Wait until the refined frame at `time` is drawn, with all edits tracked."""
    canvas = page.locator("canvas")
    expect(page.locator("#clicks")).not_to_contain_text("tracking")
    expect(canvas).to_have_attribute("data-time", str(time))
    expect(canvas).to_have_attribute("data-revision", str(page.request.get(f"{page.url}state").json()["revision"]))
    expect(canvas).to_have_attribute("data-refined", "true")


def test_scrub_click_undo_reload_and_render(source, browser, prepared_cache):
    process = start_cli("preview", source, "--quality", "fast", "--lossless")
    page, page_errors = browser.new_page(viewport={"width": 1366, "height": 680}), []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.set_default_timeout(TIMEOUT_MILLISECONDS)
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    edits_path = source.with_name(f"{source.name}.edits.json")
    try:
        page.goto(next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line))))
        expect(page.locator("h1")).to_have_text(source.name)
        timeline = page.locator("#scrubber").bounding_box()
        page.mouse.click(timeline["x"] + 0.58 * timeline["width"], timeline["y"] + 10)
        wait_until_settled(page, 0.8)
        page.keyboard.press("ArrowRight")
        wait_until_settled(page, 1)
        page.keyboard.press("1")
        shadow_luma = [measure_canvas_luma(page, side, 5) for side in (LEFT, RIGHT)]
        page.keyboard.press("3")

        def list_removed_sides():
            wait_until_settled(page, 1)
            return [side for side in (LEFT, RIGHT) if measure_canvas_luma(page, side, 5) > shadow_luma[side] + 10]

        def click_picture(x, y):
            box = page.locator("canvas").bounding_box()
            page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])

        assert list_removed_sides() == [LEFT, RIGHT]
        click_picture(0.97, 0.04)
        expect(page.locator("#message")).to_contain_text("No shadow")
        assert not edits_path.exists()
        for click_count, side in enumerate((LEFT, RIGHT), 1):
            click_picture(*get_shadow_position(side, 5))
            expect(page.locator("#clicks li")).to_have_count(click_count)
        assert list_removed_sides() == []

        page.keyboard.press("Control+z")
        expect(page.locator("#clicks li")).to_have_count(1)
        assert list_removed_sides() == [RIGHT]
        assert json.loads(edits_path.read_text())["clicks"] == [pytest.approx(create_click(LEFT, 5), abs=0.01)]

        page.reload()
        expect(page.locator("#clicks li")).to_have_count(1)
        expect(page.locator("#redo")).to_be_enabled()
        page.keyboard.press("3")
        assert list_removed_sides() == [RIGHT]

        page.keyboard.press("Space")
        for time in ("1.4", "0", "1.4"):
            page.wait_for_selector(f"canvas[data-time='{time}']")
        page.keyboard.press("Space")

        page.locator("[name=smooth]").fill("0.2")
        page.keyboard.press("Enter")
        expect(page.locator("#command")).to_contain_text("--smooth 0.2")
        output = source.with_name(f"{source.stem}.deshadowed.mkv")
        assert shlex.split(page.locator("#command").text_content()) == [
            *("vidshadow", "process", str(source), "-o", str(output), "--quality", "fast", "--smooth", "0.2"),
            *("--edits", str(edits_path), "--lossless"),
        ]
        page.locator("#render").click()
        expect(page.locator("#render-status")).to_contain_text("Wrote")
        page.locator("#render").click()
        expect(page.locator("#message")).to_contain_text("already exists")
    finally:
        page.close()
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert (process.returncode, page_errors) == (0, []), stderr
    for index, change in enumerate(read_luma(output) - read_luma(source)):
        assert (change[create_shadow_mask(LEFT, index) > 0.05] == 0).mean() >= 0.95
        assert change[create_shadow_mask(RIGHT, index) > 0.9].mean() > 15


def test_a_damaged_edits_file_stops_the_preview_and_is_unchanged(source, tmp_path):
    (edits_path := tmp_path / "edits.json").write_text('{"version": 1, "cli')
    assert_refused(run_cli("preview", source, "--edits", edits_path), "is damaged")
    assert edits_path.read_text() == '{"version": 1, "cli'


def test_saved_edits_reopen_for_a_renamed_clip_but_not_for_another(source, tmp_path, prepared_cache):
    with open_session(source, edits=(edits_path := tmp_path / "edits.json")) as session:
        session.add_click(Click(**create_click(LEFT, 2)))
    saved = edits_path.read_bytes()
    with open_session(source.rename(tmp_path / "renamed.mkv"), edits=edits_path) as session:
        assert session.get_state()["clicks"] == [pytest.approx(create_click(LEFT, 2))]
    with pytest.raises(VidshadowError, match="made for another clip"):
        open_session(write_lossless_video(tmp_path / "other.mkv", create_shot(FRAME_COUNT, seed=1)), edits=edits_path)
    assert edits_path.read_bytes() == saved


def test_a_photo_previews_and_invalid_changes_leave_everything_as_it_was(tmp_path, prepared_cache):
    Image.fromarray(create_shot(1)[0]).save(source := tmp_path / "photo.png")
    with open_session(source, edits=(edits_path := tmp_path / "edits.json")) as session:
        matte = decode_luma(session.render_frame(0, is_refined=False, max_side=None, shows_matte=True)["after"])
        assert matte[create_shadow_mask(LEFT, 0) > 0.9].mean() > 100 > matte.mean()
        state = session.get_state()
        for changes in ({"strength": 3}, {"protect": "missing.png"}, {"weights": "missing.safetensors"}):
            with pytest.raises(VidshadowError):
                session.update_settings(**changes)
        session.change_edits(EditHistory.undo_change)
        content = write_edits(edits_path, create_click(RIGHT, 0)).read_bytes()
        with pytest.raises(VidshadowError, match="another program has changed"):
            session.add_click(Click(**create_click(LEFT, 0)))
        assert edits_path.read_bytes() == content
        assert session.get_state() | {"revision": 0} == state | {"revision": 0}


def test_the_command_line_names_every_option_that_differs_from_its_default(tmp_path):
    settings = Settings(strength=0.75, plate=False, region="ground", only="it's.png")
    encoding = Encoding(codec="prores", codec_options={"profile": "lt"})
    request = Request(
        source="f_%04d.png", output="a b.mov", settings=settings, encoding=encoding, fps=24, overwrite=True
    )
    assert shlex.split(format_command(request)) == [
        *("vidshadow", "process", "f_%04d.png", "-o", "a b.mov", "--strength", "0.75", "--no-plate"),
        *("--region", "ground", "--only", "it's.png", "--codec", "prores", "--codec-option", "profile=lt"),
        *("--fps", "24", "--overwrite"),
    ]


def test_a_truncated_video_ends_at_its_last_readable_frame(tmp_path):
    path = write_video(tmp_path / "cut.mp4", create_shot(10) * 4, rate=5, gop_size=5, muxing={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    last_frame = list(read_frames(path))[-1]
    assert 1 < last_frame.time < 6
    assert Clip(path).end_time == pytest.approx(last_frame.time + 0.2)


def test_a_jump_that_times_out_shows_earlier_frames_and_then_the_exact_one(tmp_path, monkeypatch, prepared_cache):
    monkeypatch.setattr("vidshadow.preview.frames.DRAFT_DECODE_TIMEOUT_SECONDS", -1)
    with open_session(write_video(tmp_path / "gop.mp4", create_shot(5), options={"bf": "0"})) as session:
        drafts = [session.render_frame(0.17, is_refined=False, max_side=64) for _ in range(4)]
        assert [(draft["time"], draft["is_exact"]) for draft in drafts] == [
            *((time, False) for time in (0.04, 0.08, 0.12)),
            (0.16, True),
        ]
