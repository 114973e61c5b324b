"""Weights that hold a scene's plate: where the engine uses it, and where it must not."""

import cv2
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from synthetic_scenes import apply_shadow, create_hand_mask, create_page, create_paving

from vidshadow import VidshadowError
from vidshadow.config import Settings
from vidshadow.engine.estimator import Estimator
from vidshadow.engine.renderer import render_estimate
from vidshadow.image import PlanarImage
from vidshadow.models.weights import SCENE_PLATE_KEY, find_weights, load_generator, read_metadata, save_generator

pytestmark = pytest.mark.usefixtures("prepared_cache")

SIZE = (384, 208)
LIT = create_paving(SIZE)
MASK = create_hand_mask(SIZE, (0.5, 0.45))
SKY_LIGHT = (0.1, 0.2, 0.45)
"""Bluer than the shipped weights expect."""


def save_scene_weights(path, image):
    scene_plate = np.dstack([image, np.full((*image.shape[:2], 2), 255, np.uint8)]).transpose(2, 0, 1)
    save_generator(load_generator(find_weights(None)), path, scene_plate=scene_plate)
    return path


@pytest.fixture(scope="module")
def scene_weights(tmp_path_factory):
    return save_scene_weights(tmp_path_factory.mktemp("weights") / "scene.safetensors", LIT)


def relight_images(images, *, is_photo=False, **settings):
    """Return the last of `images`, relit."""
    estimator = Estimator(Settings(backend="cpu", **settings), threads=1)
    for index, rgb in enumerate(images):
        image = PlanarImage(cv2.split(rgb))
        estimate = estimator.estimate_still(image) if is_photo else estimator.estimate_frame(image, index / 10)
    render_estimate(image, estimate, 1)
    return np.dstack(image.planes).astype(int)


@pytest.mark.parametrize(("is_photo", "black_frame_count"), [(True, 0), (False, 0), (False, 3)])
def test_first_image_of_the_scene_gets_its_lit_color_despite_a_shift_and_another_exposure(
    scene_weights, is_photo, black_frame_count
):
    expected = (0.85 * np.roll(LIT, (3, -5), (0, 1))).astype(np.uint8)
    images = [*[0 * LIT] * black_frame_count, apply_shadow(expected, MASK, SKY_LIGHT)]
    without, with_plate = (
        np.abs(relight_images(images, is_photo=is_photo, weights=weights) - expected)
        for weights in (None, scene_weights)
    )
    assert with_plate[MASK > 0.2].mean() < 0.7 * without[MASK > 0.2].mean()
    assert with_plate[MASK == 0].mean() < 0.2


@pytest.mark.parametrize("is_photo", [True, False])
@pytest.mark.parametrize(
    ("background", "plate"), [(create_page(SIZE), True), (cv2.resize(LIT[:150, :280], SIZE), True), (LIT, False)]
)
def test_plate_has_no_effect_on_another_scene_or_when_disabled(scene_weights, is_photo, background, plate):
    images = [apply_shadow(background, MASK, SKY_LIGHT)]
    expected, actual = (
        relight_images(images, is_photo=is_photo, weights=weights, plate=plate) for weights in (None, scene_weights)
    )
    assert np.abs(actual - expected).mean() < 0.05


def test_object_that_has_left_the_scene_is_not_painted_into_a_shadow(tmp_path):
    stale_image = cv2.rectangle(LIT.copy(), (170, 70), (215, 120), (250, 40, 30), cv2.FILLED)
    weights = save_scene_weights(tmp_path / "stale.safetensors", stale_image)
    error = relight_images([apply_shadow(LIT, MASK)], is_photo=True, weights=weights) - LIT
    assert MASK[70:120, 170:215].mean() > 0.5
    assert np.abs(error[70:120, 170:215].mean((0, 1))).max() < 15


def test_malformed_plate_is_refused(tmp_path):
    tensors = load_file(find_weights(None)) | {SCENE_PLATE_KEY: np.zeros((3, 8), np.float32)}
    save_file(tensors, path := tmp_path / "bad.safetensors", read_metadata(find_weights(None)))
    with pytest.raises(VidshadowError, match=r"scene_plate in .* must be \(5, H, W\) uint8"):
        Estimator(Settings(backend="cpu", weights=path))
