import json

import cv2
import media_helpers
import numpy as np
import pytest
import synthetic_scenes
from PIL import Image

from vidshadow.config import Settings
from vidshadow.errors import VidshadowError
from vidshadow.evaluation import speed, video_metrics
from vidshadow.evaluation.contact_sheet import CAPTION_HEIGHT, select_worst_frames
from vidshadow.evaluation.evaluate import evaluate_input
from vidshadow.evaluation.image_metrics import PairMetrics, compute_image_scores

RED_LAB = (53.24, 80.09, 67.20)
"""sRGB (255, 0, 0) under D65."""


def create_view(luma, rgb=None):
    luma = np.atleast_2d(np.float32(luma))
    return video_metrics.FrameView(luma, lambda: np.uint8(np.dstack([luma] * 3) if rgb is None else rgb))


def select_scores(scores, expected):
    return {name: scores[name] for name in expected}


def write_labels(path, labels):
    frames = [np.dstack([np.uint8(frame)] * 3) for frame in labels]
    media_helpers.write_video(path, frames, codec="ffv1", pix_fmt="gray", color_range=2)


def test_image_scores_match_analytic_values():
    black = np.zeros((300, 400, 3), np.uint8)
    assert compute_image_scores(black, black + 10)["psnr"] == pytest.approx(20 * np.log10(25.5))
    assert compute_image_scores(black, black + 255)["lab_error"] == pytest.approx(100, abs=0.1)


def test_pair_metrics_split_lab_error_by_region():
    truth, shadow_mask = np.zeros((10, 40, 3), np.uint8), np.tile(np.arange(40) < 10, (10, 1))
    output = np.where(shadow_mask[..., None], np.uint8([255, 0, 0]), truth)
    metrics = PairMetrics(adjust=False)
    metrics.add_pair(truth, output, truth, shadow_mask)
    error = sum(RED_LAB)
    expected = {"lab_error_shadow": error, "lab_error_lit": 0, "lab_error_all": error / 4, "lab_error_edge": error / 2}
    expected |= {"chroma_error": np.hypot(*RED_LAB[1:]) / 4, "input_chroma_error": 0}
    assert select_scores(metrics.get_scores(), expected) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("offset", "has_mask"), [(20, True), (0, False)])
def test_adjust_corrects_the_exposure_of_the_ground_truth(offset, has_mask):
    shaded, lit, mask = media_helpers.create_scene((96, 64))
    truth = np.rint(lit * [0.7, 0.8, 0.9] + offset).astype(np.uint8)
    unadjusted, adjusted = (
        PairMetrics(adjust=adjust).add_pair(shaded, lit, truth, mask > 0 if has_mask else None)[0]
        for adjust in (False, True)
    )
    assert unadjusted["psnr"] < 25
    assert adjusted["psnr"] > 48
    assert adjusted["psnr_gain"] > 20


def test_labeled_clip_luma_scores_match_analytic_values():
    # The four pixels are bright ground, dark ground, a shadow and an object.
    frames = [
        ([200, 100, 150, 150], [201, 100, 150, 150], [0, 0, 0, 0]),
        ([200, 100, 50, 30], [203, 100, 125, 36], [0, 0, 50, 255]),
    ]
    scores = video_metrics.measure_labeled_clip(lambda: [tuple(map(create_view, frame)) for frame in frames]).scores
    expected = {"removed": 0.75, "object_change": 6, "lit_change": 2, "flicker": 1}
    assert select_scores(scores, expected) == pytest.approx(expected)


def test_color_error_detects_a_stain_that_has_the_correct_luma():
    white, black, labels = np.full((10, 10), 255), np.zeros((10, 10)), np.full((10, 10), 50)
    stained = create_view(white, np.full((10, 10, 3), (255, 0, 0)))
    frames = [tuple(map(create_view, (white, white, black))), (create_view(black), stained, create_view(labels))]
    result = video_metrics.measure_labeled_clip(lambda: frames)
    expected = {"removed": 1, "removed_p10": 1, "input_delta_e": 100, "input_chroma_error": 0}
    expected |= {"chroma_error": np.hypot(*RED_LAB[1:]), "delta_e": np.linalg.norm(np.subtract(RED_LAB, (100, 0, 0)))}
    assert select_scores(result.scores, expected) == pytest.approx(expected, abs=0.3)
    assert list(result.frame_scores["chroma_error"]) == [1]


def test_damage_is_measured_per_object_contact_zone_and_frame():
    source, mask = np.full((80, 80), 100), np.zeros((80, 80))
    mask[10:60, 10:42] = 255  # 50 rows. Its interior is 48 x 30, of which rows 50 to 58 are the contact zone.
    output = source.copy()
    output[50:70, 10:42] += 21
    frames = [tuple(map(create_view, (source, frame, mask))) for frame in (source + 20, output)]
    scores = video_metrics.measure_object_clip(frames).scores
    expected = {"object_damage": 100 * 9 / 48 / 2, "contact_damage": 50, "worst_frame_damage": 20}
    expected["relit_area"] = 100 * 320 / (6400 - 1600) / 2
    assert select_scores(scores, expected) == pytest.approx(expected)


def test_warped_flicker_follows_camera_motion():
    ground = cv2.GaussianBlur(synthetic_scenes.compute_luma(synthetic_scenes.create_paving((160, 96))), (0, 0), 1)
    change = 40 * (np.indices(ground.shape)[1] // 16 % 2)

    def measure_flicker(gains):
        frames = [(ground, ground + gain * change, 0 * ground) for gain in gains]
        views = [[create_view(plane[:, 4 * i : 4 * i + 128]) for plane in frame] for i, frame in enumerate(frames)]
        return video_metrics.measure_object_clip(views).scores["warped_flicker"]

    assert measure_flicker([1, 1]) < 0.03
    assert measure_flicker([0.5, 1]) == pytest.approx(0.5, abs=0.05)


def test_harm_counts_changes_above_the_threshold():
    frames = [(create_view([0] * 4), create_view(output)) for output in ([8, -9, 9, 0], [0] * 4)]
    assert video_metrics.measure_clean_clip(frames).scores == {"harm": 0.25, "worst_frame_harm": 0.5}


def test_worst_frames_alternate_between_metrics_and_skip_neighbors():
    frame_scores = {"a": {0: 1, 20: 9, 21: 8, 40: 5, 80: 0}, "b": {22: 7, 60: 3}}
    assert select_worst_frames(frame_scores) == {20: ("a", 9), 60: ("b", 3), 40: ("a", 5), 0: ("a", 1)}


@pytest.mark.parametrize(
    "names",
    [("test_A/1.png", "test_C/1.png", "test_B/1.png"), ("shadow/1.png", "shadow_free/1_free.png", "mask/1.png")],
)
def test_pairs_are_scored_with_their_masks(prepared_cache, tmp_path, names):
    shaded, lit, mask = media_helpers.create_scene()
    for name, image in zip(names, (shaded, lit, np.uint8(255 * (mask > 0.5))), strict=True):
        (tmp_path / name).parent.mkdir()
        Image.fromarray(image).save(tmp_path / name)
    result = evaluate_input(tmp_path, Settings(), adjust=True)
    assert result.scores["psnr_gain"] > 6
    assert result.scores["lab_error_lit"] < result.scores["lab_error_shadow"]
    assert np.array_equal(result.examples[0].images[0], shaded)


def test_command_scores_each_clip_type_and_writes_full_size_frames(prepared_cache, tmp_path):
    shaded, lit, mask = media_helpers.create_scene()
    media_helpers.write_video(tmp_path / "clean.mp4", [lit] * 2)
    for name in ("fixed", "moving"):
        media_helpers.write_video(tmp_path / f"{name}.mp4", [lit, shaded], times=[0, 1000])
    write_labels(tmp_path / "fixed.labels.mkv", [0 * mask, np.select([mask > 0.5, mask > 0.01], [50, 170])])
    write_labels(tmp_path / "moving.objects.mkv", [0 * mask, 255 * (mask > 0.9)])  # The shadow, as if an object.
    completed = media_helpers.run_cli("evaluate", "fixed.mp4", "moving.mp4", "clean.mp4", "--json", cwd=tmp_path)
    fixed, moving, clean = json.loads(completed.stdout)["results"]
    assert fixed["removed"] > 0.7 and fixed["delta_e"] < fixed["input_delta_e"] / 2
    assert moving["object_damage"] > 80
    assert clean["harm"] < 0.003
    assert fixed["worst"][0]["label"] == "frame 1"
    sheet, (height, width) = np.array(Image.open(tmp_path / "evaluation.png")), mask.shape
    assert sheet.shape == (3 * (CAPTION_HEIGHT + height), 2 * width, 3)
    expected = media_helpers.to_rgb(media_helpers.decode_frames(tmp_path / "fixed.mp4")[1])
    assert cv2.absdiff(sheet[CAPTION_HEIGHT : CAPTION_HEIGHT + height, :width], expected).mean() < 2


@pytest.mark.parametrize("labels", [[np.zeros((64, 96))], [np.zeros((32, 48))] * 2])
def test_labels_of_another_size_or_length_are_refused(prepared_cache, tmp_path, labels):
    clip = media_helpers.write_video(tmp_path / "a.mp4", media_helpers.create_frames(2, (96, 64)))
    write_labels(tmp_path / "a.labels.mkv", labels)
    with pytest.raises(VidshadowError, match=r"a\.labels\.mkv does not match"):
        evaluate_input(clip, Settings())


def test_benchmark_divides_the_fastest_run_of_each_side(clip, monkeypatch):
    # Start and end times: the transcodes take 4 and 2 seconds, and the commands 8 and 10.
    timestamps, commands = iter([0, 4, 4, 12, 12, 14, 14, 24]), []
    monkeypatch.setattr(speed, "time", type("Clock", (), {"perf_counter": timestamps.__next__}))
    monkeypatch.setattr(speed, "measure_engine_fps", lambda *_: 50)
    monkeypatch.setattr(speed, "run_command", commands.append)
    metrics = speed.benchmark_clip(clip, Settings(quality="fast", plate=False), 2)
    assert metrics == {"frames": 10, "transcode_fps": 5, "process_fps": 1.25, "ratio": 0.25, "engine_fps": 50}
    assert [{"--quality=fast", "--no-plate", str(clip)} <= set(command) for command in commands] == [True] * 2


def test_bench_command_runs_process_and_reports_every_field(prepared_cache, clip):
    metrics = json.loads(media_helpers.run_cli("bench", clip, "--runs=1", "--quality=fast", "--json").stdout)
    assert metrics.pop("frames") == 10
    assert metrics.keys() == {"transcode_fps", "process_fps", "ratio", "engine_fps"}


def test_harm_on_the_clean_clips(prepared_cache, shared):
    for name in ("carphone.mp4", "intel_asl_book.mkv"):
        assert evaluate_input(shared / "clips/clean" / name, Settings()).scores["harm"] <= 0.003
