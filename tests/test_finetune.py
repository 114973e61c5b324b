"""`finetune` end to end, and its validation and time budget."""

import json
import signal
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import cv2
import media_helpers
import numpy as np
import pytest
import synthetic_scenes
import torch
from safetensors.torch import load_file

from vidshadow import Deshadower, VidshadowError
from vidshadow.models.generator import GuidedGenerator
from vidshadow.models.weights import find_weights, read_metadata, read_scene_plate
from vidshadow.training.features import FeatureExtractor
from vidshadow.training.finetune import budget, tuning
from vidshadow.training.finetune.mining.targets import MinedSample
from vidshadow.training.finetune.run import finetune
from vidshadow.training.finetune.validation.metrics import ValidationCase, classify_regions, evaluate_weights
from vidshadow.training.finetune.validation.probes import insert_probes
from vidshadow.training.finetune.validation.verdict import MIN_STEP_COUNT, ValidationMetrics, decide_verdict
from vidshadow.training.recipe import BUNDLED_RECIPE_DIRECTORY
from vidshadow.training.trainer import Trainer

SIZE = (384, 208)
LIT = synthetic_scenes.create_paving(SIZE)
INITIAL_METRICS = ValidationMetrics(
    shadow_removed=60, object_damage=2, probe_damage=3, contact_damage=20, lit_change=0.4
)


def create_shadowed_image(position):
    """The sky light is bluer than the shipped weights expect, which leaves something to learn."""
    mask = synthetic_scenes.create_hand_mask(SIZE, (position, 0.45))
    return synthetic_scenes.apply_shadow(LIT, mask, (0.1, 0.2, 0.45)), mask


def assert_holds_shipped_weights(path):
    torch.testing.assert_close(load_file(path), load_file(find_weights(None)), rtol=0, atol=0, check_dtype=False)


@pytest.fixture
def photo_directory(tmp_path, prepared_cache):
    directory = tmp_path / "<b>desk"
    directory.mkdir()
    for index, position in enumerate(np.linspace(0.1, 0.95, 6)):
        cv2.imwrite(str(directory / f"{index}.png"), create_shadowed_image(position)[0][..., ::-1])
    (directory / ".DS_Store").write_text("x")
    return directory


def copy_plate(strength, image, _features, plate):
    """Brighten every pixel that is darker than the plate: the failure that mined targets cannot reveal."""
    return np.maximum(image, strength * plate)


def test_validation_rejects_a_generator_that_erases_whatever_is_dark():
    image, mask = create_shadowed_image(0.3)
    image[30:90, 280:330] = (20, 30, 110)
    background = LIT / np.float32(255)
    regions = classify_regions(image / np.float32(255), background, np.zeros(mask.shape, bool))
    assert regions.objects[33:87, 283:327].all()
    assert regions.shadow[mask > 0.9].mean() > 0.5
    assert not regions.objects[mask > 0].any()
    assert not regions.lit[mask > 0.5].any()
    # The target is the bare background, as if mining had mistaken the object for a shadow.
    sample = MinedSample(image, LIT, *[np.full(mask.shape, 255, np.uint8)] * 4, None, None, None)
    probes = insert_probes(np.random.default_rng(0), image, regions.lit)
    case = ValidationCase(sample, background, None, False, regions, probes, None)
    before, after = (evaluate_weights(partial(copy_plate, strength), LIT, [case]) for strength in (0, 1))
    assert vars(before.metrics) == pytest.approx(dict.fromkeys(vars(INITIAL_METRICS), 0), abs=1e-3)
    assert after.target_error < before.target_error
    assert after.metrics.shadow_removed > 30
    assert min(after.metrics.object_damage, after.metrics.probe_damage, after.metrics.contact_damage) > 50
    assert decide_verdict(before.metrics, after.metrics, 100).outcome == "damage"


@pytest.mark.parametrize(
    ("changes", "step_count", "outcome"),
    [
        ({}, 100, "improved"),
        ({}, MIN_STEP_COUNT - 1, "too_short"),
        ({"shadow_removed": 60.5}, 100, "no_improvement"),
        ({"object_damage": 3}, 100, "damage"),
        ({"probe_damage": 5}, 100, "damage"),
        ({"contact_damage": 34}, 100, "damage"),
        ({"lit_change": 1}, 100, "damage"),
        ({"lit_change": float("nan")}, 100, "damage"),
    ],
)
def test_verdict_needs_enough_steps_less_shadow_and_no_damage(changes, step_count, outcome):
    verdict = decide_verdict(INITIAL_METRICS, replace(INITIAL_METRICS, **{"shadow_removed": 80} | changes), step_count)
    assert (verdict.outcome, verdict.use_weights) == (outcome, outcome == "improved")
    assert verdict.message.startswith("Use" if outcome == "improved" else "Do not use")


def test_thread_count_follows_the_load():
    def run_steps(seconds_by_thread_count):
        thread_counts = []
        for _ in range(200):
            thread_counts.append(torch.get_num_threads())
            selector.record_duration(seconds_by_thread_count[thread_counts[-1]])
        return thread_counts

    with budget.use_single_thread():
        selector = budget.ThreadCountSelector(2)
        assert run_steps({1: 0.3, 2: 0.2}).count(2) > 190
        assert run_steps({1: 0.3, 2: 5}).count(2) <= 2


@pytest.mark.usefixtures("prepared_cache")
def test_budget_is_kept_on_a_simulated_slow_machine(tmp_path, monkeypatch):
    """The clock advances only in network calls. At these costs, mining all 40 frames would exceed the budget."""
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = lambda: clock.seconds

    def add_cost(owner, name, seconds):
        function = getattr(owner, name)

        def call_with_cost(*arguments):
            clock.seconds += seconds
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_with_cost)

    for module in (budget, tuning):
        monkeypatch.setattr(module, "time", clock)
    add_cost(FeatureExtractor, "__call__", 2)
    add_cost(GuidedGenerator, "predict_frame", 0.7)
    add_cost(Trainer, "_run_step", 6)
    frames = [create_shadowed_image(position)[0] for position in np.linspace(0.1, 0.9, 40)]
    video_path = media_helpers.write_video(tmp_path / "a.mp4", frames, times=range(0, 40_000, 1000))
    fractions = []
    result = finetune(
        [str(video_path)],
        tmp_path / "a.safetensors",
        minutes=2,
        progress=lambda _, fraction: fractions.append(fraction),
    )
    assert clock.seconds == pytest.approx(120, rel=0.15)
    assert 6 <= result.pictures < 12
    assert result.steps > 0
    assert result.verdict.outcome == "too_short"
    assert np.diff([0, *fractions, 1]).max() < 0.3


def test_interrupt_returns_weights_that_do_better_on_a_new_shadow(photo_directory, tmp_path, browser):
    def interrupt_after_70_steps(step_count, _fraction):
        if step_count == 70:
            signal.raise_signal(signal.SIGINT)

    weights_path = tmp_path / "scene.safetensors"
    result = finetune([str(photo_directory)], weights_path, minutes=60, progress=interrupt_after_70_steps)
    assert (result.steps, result.verdict.outcome) == (70, "improved")
    assert result.error_after < result.error_before
    assert np.abs(read_scene_plate(weights_path)[:3].transpose(1, 2, 0) - LIT.astype(int)).mean() < 2
    image, mask = create_shadowed_image(0.52)
    before, after = (
        np.abs(Deshadower(order="rgb", weights=weights, backend="cpu")(image) - LIT.astype(int))
        for weights in (None, weights_path)
    )
    assert after[mask > 0.2].mean() < 0.8 * before[mask > 0.2].mean()
    assert after[mask == 0].mean() < 0.2

    page = browser.new_page()
    page.goto((tmp_path / "scene.html").as_uri())
    assert page.inner_text("body").startswith("Use these weights")
    assert "<b>desk" in page.inner_text("h3")
    assert page.locator("polyline").count() > 1
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 8


def test_diverging_training_returns_the_initial_weights(photo_directory, tmp_path):
    (recipe_path := tmp_path / "recipe.toml").write_text(f"rate = 3\nsteps = {MIN_STEP_COUNT}\nterms.lit_agreement = 1")
    result = finetune([str(photo_directory)], tmp_path / "scene.safetensors", minutes=60, recipe=recipe_path)
    assert result.steps
    assert not result.verdict.use_weights
    assert_holds_shipped_weights(result.output)


def test_run_too_short_to_learn_says_so_first_in_terminal_json_and_report(photo_directory, tmp_path):
    completed = media_helpers.run_cli("finetune", photo_directory, "--minutes", 0.001, "--json", cwd=tmp_path)
    assert completed.returncode == 0
    summary = json.loads(completed.stdout)
    assert list(summary) == [
        *("verdict", "output", "report", "scenes", "pictures", "steps", "seconds"),
        *("error_before", "error_after", "history"),
    ]
    verdict = summary["verdict"]
    assert (verdict["use_weights"], verdict["outcome"], verdict["steps"]) == (False, "too_short", 0)
    assert summary["history"][0]["error kept aside"] == summary["error_before"] == summary["error_after"]
    assert verdict["message"] in completed.stderr.splitlines()
    assert "object damage" in completed.stderr
    assert "--weights" not in completed.stderr
    assert f">{verdict['message']}</h1>" in (tmp_path / "scene.html").read_text("utf-8")
    assert_holds_shipped_weights(tmp_path / "scene.safetensors")


@pytest.mark.usefixtures("prepared_cache")
def test_s3r_is_tuned_on_a_video_with_references_and_a_critic(tmp_path):
    frames = [create_shadowed_image(position)[0] for position in np.linspace(0.1, 0.9, 6)]
    video_path = media_helpers.write_video(tmp_path / "a.mp4", frames, times=range(0, 6000, 1000))
    cv2.imwrite(str(reference_path := tmp_path / "free.jpg"), synthetic_scenes.create_page((200, 300)))
    recipe = (BUNDLED_RECIPE_DIRECTORY / "finetune.toml").read_text().replace("width = 16", "width = 2")
    (recipe_path := tmp_path / "recipe.toml").write_text(f"steps = {MIN_STEP_COUNT}\n{recipe}adversarial = 0.002")
    options = {"weights": "s3r", "references": [reference_path], "recipe": recipe_path}
    result = finetune([str(video_path)], tmp_path / "scene.safetensors", minutes=60, **options)
    assert result.steps == MIN_STEP_COUNT
    assert result.history[-1]["critic"] != 0
    assert result.history[-1]["error kept aside"] < result.error_before
    assert read_metadata(tmp_path / "scene.safetensors")["architecture"] == "s3r"


@pytest.mark.usefixtures("prepared_cache")
@pytest.mark.parametrize(("pan_pixels", "cause"), [(0, "lighting never changes"), (50, "never stationary")])
def test_footage_without_moving_shadows_is_refused_with_advice(tmp_path, pan_pixels, cause):
    panorama = media_helpers.create_scene((1000, 208), 0.2)[0]
    frames = [np.ascontiguousarray(panorama[:, pan_pixels * index :][:, :384]) for index in range(6)]
    video_path = media_helpers.write_video(tmp_path / "a.mp4", frames, times=range(0, 3000, 500))
    with pytest.raises(VidshadowError, match=f"{cause}.*record with a fixed camera"):
        finetune([str(video_path)], tmp_path / "scene.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_existing_report_is_not_replaced_and_a_stream_needs_a_duration(tmp_path):
    (tmp_path / "scene.html").write_text("user data")
    with pytest.raises(VidshadowError, match="already exists"):
        finetune([str(tmp_path)], tmp_path / "scene.safetensors")
    with pytest.raises(VidshadowError, match="--record"):
        finetune(["rtsp://127.0.0.1:1/a"], tmp_path / "other.safetensors")
