"""`process --edits`: clicks that keep or remove one shadow."""

import json

import numpy as np
import pytest
from editing_helpers import (
    LEFT,
    RIGHT,
    create_click,
    create_shadow_mask,
    create_shot,
    read_luma,
    render_luma,
    write_edits,
    write_lossless_video,
)
from PIL import Image

import vidshadow
from vidshadow import Deshadower, VidshadowError
from vidshadow.config import Settings
from vidshadow.editing.masks import EditableMask
from vidshadow.engine.estimator import Estimator

FRAME_COUNT = 13
"""2.6 s, which spans two blocks of analysis."""

SHADOWS = np.array([[create_shadow_mask(side, index) > 0.05 for index in range(FRAME_COUNT)] for side in (LEFT, RIGHT)])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_lossless_video(tmp_path_factory.mktemp("edits") / "two.mkv", create_shot(FRAME_COUNT))


@pytest.fixture(scope="module")
def unedited(source, prepared_cache):
    luma = render_luma(source, source.with_name("unedited.mkv"))
    for shadow in SHADOWS:
        assert (luma - read_luma(source))[shadow].mean() > 15
    return luma


def get_equal_fractions(actual, expected, shadow):
    """Return, for each frame, the fraction of the `shadow` pixels that are equal."""
    return ((actual == expected) & shadow).sum((1, 2)) / shadow.sum((1, 2))


@pytest.mark.parametrize("click", [create_click(LEFT, 6), create_click(RIGHT, 11, "remove")], ids=["keep", "remove"])
def test_one_click_separates_two_shadows_through_the_shot(source, unedited, tmp_path, click):
    actual = render_luma(source, tmp_path / "out.mkv", edits=write_edits(tmp_path / "edits.json", click))
    assert get_equal_fractions(actual, read_luma(source), SHADOWS[LEFT]).min() >= 0.95
    assert get_equal_fractions(actual, unedited, SHADOWS[RIGHT]).min() >= 0.99


def test_a_later_opposite_click_applies_from_its_own_frame(source, unedited, tmp_path):
    edits = write_edits(tmp_path / "edits.json", create_click(LEFT, 2), create_click(LEFT, 8, "remove"))
    actual = render_luma(source, tmp_path / "out.mkv", edits=edits)
    assert get_equal_fractions(actual, read_luma(source), SHADOWS[LEFT])[:8].min() >= 0.95
    assert np.array_equal(actual[8:], unedited[8:])


def test_an_excerpt_follows_a_click_outside_it(source, unedited, tmp_path):
    edits = write_edits(tmp_path / "edits.json", create_click(LEFT, 1))
    actual, original = render_luma(source, tmp_path / "out.mkv", edits=edits, start=2.2), read_luma(source)[11:]
    assert get_equal_fractions(actual, original, SHADOWS[LEFT, 11:]).min() >= 0.95
    assert (actual - original)[SHADOWS[RIGHT, 11:]].mean() > 15


def test_tracking_and_its_analysis_stop_at_a_cut(tmp_path, monkeypatch, prepared_cache):
    frames = create_shot(4) + [frame[::-1].copy() for frame in create_shot(3, seed=1, color=(120, 190, 230))] * 10
    source = write_lossless_video(tmp_path / "cut.mkv", frames)
    edits, times, estimate = write_edits(tmp_path / "edits.json", create_click(LEFT, 1)), [], Estimator.estimate_frame

    def record_estimate(estimator, image, time):
        times.append(time)
        return estimate(estimator, image, time)

    monkeypatch.setattr(Estimator, "estimate_frame", record_estimate)
    mask = EditableMask(Settings(edits=edits, quality="fast"))
    mask.check_input(source)
    assert times == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])
    matte = np.ones((90, 160), np.float32)
    assert [mask.selection.get_protection(time, matte) is not None for time in times] == [True] * 4 + [False]
    mask.close()


def test_a_click_applies_to_a_photo(tmp_path, prepared_cache):
    Image.fromarray(photo := create_shot(1)[0]).save(source := tmp_path / "photo.png")
    edits = write_edits(tmp_path / "edits.json", create_click(RIGHT, 0))
    vidshadow.process(source, tmp_path / "out.png", edits=edits, quality="fast")
    change = np.asarray(Image.open(tmp_path / "out.png"), int) - photo
    assert not change[SHADOWS[RIGHT, 0]].any()
    assert change[SHADOWS[LEFT, 0]].mean() > 15


CLICK = create_click(LEFT, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"version": 1, "clicks": [{"time": 0', "not valid JSON"),
        (b"\x89PNG\xff\xfe", "not valid JSON"),
        ([CLICK], "damaged: the top level"),
        ({"clicks": [CLICK]}, "damaged: version"),
        ({"version": 2, "strokes": []}, "version 2: upgrade"),
        ({"version": 1, "clicks": [CLICK | {"x": 160}]}, "clicks.0.x"),
        ({"version": 1, "clicks": [CLICK | {"time": float("nan")}]}, "clicks.0.time"),
        ({"version": 1, "clicks": [CLICK | {"action": "kept"}]}, "clicks.0.action"),
        ({"version": 1, "clicks": [CLICK | {"time": 60}]}, "another clip: click 1 is at 60 s"),
        ({"version": 1, "clicks": [], "clip": {"name": "other.mov", "fingerprint": "0"}}, r"another clip \(other.mov"),
    ],
)
def test_a_damaged_or_foreign_edits_file_is_refused_and_unchanged(source, tmp_path, content, message):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    (edits := tmp_path / "edits.json").write_bytes(content)
    with pytest.raises(VidshadowError, match=message):
        vidshadow.process(source, tmp_path / "out.mkv", edits=edits)
    assert list(tmp_path.iterdir()) == [edits]
    assert edits.read_bytes() == content


def test_edits_are_refused_without_an_input_file(tmp_path, prepared_cache):
    with pytest.raises(VidshadowError, match="need an input file"):
        Deshadower(edits=write_edits(tmp_path / "edits.json", CLICK))(create_shot(1)[0])
