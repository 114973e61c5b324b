"""The shipped weights' data synthesis and training, on a generated corpus."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import media_helpers
import numpy as np
import pytest
import torch
from recipe import pool
from recipe.camera import CameraSimulator
from recipe.corpus import Corpus, LabelledImage, SegmentationClass, write_labelled_image
from recipe.prepare import fill_voc_void
from recipe.projection import Occluder, Sun
from recipe.scene import Scene
from recipe.synthesis import SOURCE_PROBABILITIES, PairSynthesizer
from recipe.teacher import ShadowLabeller
from recipe.trunks import add_backlight
from safetensors.torch import load_file

from vidshadow.training.recipe import Recipe
from vidshadow.training.run_directory import train_with_checkpoints
from vidshadow.training.trainer import Trainer

TEACHER_WEIGHTS = Path(__file__).with_name("fixtures") / "weights-format1-guided.safetensors"


@pytest.fixture(scope="module")
def synthesize_pair(tmp_path_factory):
    """Map a seed to a pair. The features are zeros, which keeps the encoder out of the test."""
    directory, (shadowed, lit, mask) = tmp_path_factory.mktemp("corpus"), media_helpers.create_scene((400, 300))
    sources = [*SOURCE_PROBABILITIES, "textures", "pages", "forest", "bark", "trunks"]
    for source in sources:
        labels = np.full(lit.shape, (0, 255, SegmentationClass.GROUND), np.uint8)
        labels[..., 0] = mask * 255 * (source == "srd")
        if source == "trunks":
            labels[:150, 130:270, 2] = SegmentationClass.OBJECT
        labelled = LabelledImage(shadowed, lit, labels) if source == "srd" else LabelledImage(lit, None, labels)
        write_labelled_image(directory / source, "a", labelled)
    for kind in ("person", "animal", "vehicle", "other"):
        (directory / "cutouts" / kind).mkdir(parents=True)
        cv2.imwrite(str(directory / "cutouts" / kind / "a.png"), np.full((90, 40, 4), (30, 60, 90, 255), np.uint8))
    (directory / "index.json").write_text(json.dumps({source: [{"name": "a", "partners": []}] for source in sources}))
    inputs = Corpus(directory), lambda image: np.zeros((14, 18, 1152), np.int8), ShadowLabeller(TEACHER_WEIGHTS)
    return functools.cache(lambda seed: PairSynthesizer(*inputs, np.random.default_rng(seed)).synthesize_pair())


def test_images_differ_from_their_targets_only_around_the_matte(synthesize_pair):
    shadowed_count = 0
    for seed in range(30):
        for layers in synthesize_pair(seed)["layers"]:
            brightening, matte = layers[..., 3:6].mean(2) - layers[..., :3].mean(2), layers[..., 6]
            is_lit = cv2.dilate(matte, np.ones((13, 13))) == 0
            assert np.abs(brightening[is_lit]).sum() <= 0.5 * is_lit.sum()
            if (umbra := matte > 200).sum() > 100:
                shadowed_count += 1
                assert brightening[umbra].mean() > 2
    assert shadowed_count > 20


def test_compression_adds_artifacts_without_shifting_the_mean_luma():
    image = media_helpers.create_scene((288, 224))[0] / np.float32(255)
    camera = replace(CameraSimulator.sample_random(np.random.default_rng(0), 0), quantizer=34, noise_std=0)
    error = 255 * (camera.record_image(np.random.default_rng(0), image) - image)
    assert np.abs(error).mean() > 1
    assert abs(error.mean((0, 1)) @ [0.299, 0.587, 0.114]) < 0.5


def test_an_object_label_overrules_the_teacher(monkeypatch):
    image, labels = np.full((64, 96, 3), 200, np.uint8), np.full((64, 96, 3), (0, 255, 4), np.uint8)
    image[20:40, 20:70], labels[20:40, 20:40, 2] = (60, 70, 90), SegmentationClass.OBJECT
    stained = np.full(image.shape, (0.65, 0.8, 0.7), np.float32)
    prediction = (image[..., 0] < 100).astype(np.float32), stained, np.ones((64, 96), np.float32)
    monkeypatch.setattr(ShadowLabeller, "_predict_scene", lambda *_: prediction)
    scene = Scene.from_labelled_image(LabelledImage(image, None, labels))
    scene = ShadowLabeller(TEACHER_WEIGHTS).label_scene(scene, None)
    assert (scene.matte[30, 30, 0], scene.matte[30, 55, 0]) == (0, 1)
    assert (255 * scene.target[30, 30]).tolist() == pytest.approx([60, 70, 90], abs=0.1)
    assert (255 * scene.target[30, 55]).tolist() == pytest.approx([200, 200, 200], abs=2)


def test_a_ground_shadow_runs_from_the_base_along_the_shadow_vector():
    occluder = Occluder(np.ones((80, 10), np.float32), (100, 120))
    y, x = np.nonzero(occluder.project_on_ground(Sun(np.array([1.0, 0.25]), 0.5), 0) > 0.5)
    assert (x.min(), x.max(), y.mean()) == pytest.approx((100, 180, 130), abs=4)


def test_backlight_keeps_a_trunk_dark_in_the_target_and_lifts_its_shadow():
    image, labels = np.full((224, 288, 3), 180, np.uint8), np.full((224, 288, 3), (0, 255, 2), np.uint8)
    labels[:100, 110:180, 2] = SegmentationClass.OBJECT
    scene = add_backlight(np.random.default_rng(0), Scene.from_labelled_image(LabelledImage(image, None, labels)))
    trunk, shadow = (50, 145), (110, 145)
    assert max(scene.image[trunk].max(), scene.image[shadow].max()) < 0.6
    assert scene.target[trunk] == pytest.approx(scene.image[trunk]) and scene.matte[trunk] == 0
    assert scene.target[shadow] == pytest.approx(180 / 255) and scene.matte[shadow] == pytest.approx(1)


def test_the_voc_void_band_is_split_at_its_middle():
    indices = np.array([[0, 0, 255, 255, 255, 255, 7, 7]] * 3, np.uint8)
    assert fill_voc_void(indices).tolist() == [[0, 0, 0, 0, 7, 7, 7, 7]] * 3


def test_a_resumed_run_ends_exactly_where_an_uninterrupted_one_does(synthesize_pair, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "CAPACITY", 8)
    monkeypatch.setattr(pool, "INITIAL_PAIR_COUNT", 2)
    monkeypatch.setattr(pool, "PREFETCH_PAIR_COUNT", 1)
    recipe = Recipe.read(Path(pool.__file__).with_name("default.toml"))
    recipe, results = replace(recipe, pairs_per_batch=2, warmup_steps=1, ema_decay=0), []
    for name, stop_steps in (("uninterrupted", [None]), ("resumed", [1, None]), ("stopped", [1])):
        (directory := tmp_path / name).mkdir()
        for stop_step in stop_steps:
            with ThreadPoolExecutor(1) as executor:
                load_batch = pool.ReplayBuffer(directory / "pool", synthesize_pair, executor, 0).load_batch
                weights = train_with_checkpoints(directory, Trainer(recipe), load_batch, 2, stop_step=stop_step)
        results.append(torch.cat([tensor.flatten().float() for tensor in load_file(weights).values()]))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
