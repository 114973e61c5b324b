"""Weight files. The fixtures were written by release 0.1.0, in format 1."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import synthetic_scenes
import torch
from safetensors.numpy import load_file, save_file

from vidshadow import VidshadowError
from vidshadow.models.dinov2 import Dinov2Encoder
from vidshadow.models.hub import get_encoder_checkpoint
from vidshadow.models.residual import relight_rgb
from vidshadow.models.weights import find_weights, load_generator, read_metadata, save_generator

FIXTURES = Path(__file__).with_name("fixtures")
RELEASE_PSNR = 39.64
"""What release 0.1.0's networks score on the test's scene with the guided fixture. The input scores 21.43."""


@pytest.fixture(autouse=True)
def _temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDSHADOW_CACHE", str(tmp_path / "cache"))


@torch.no_grad()
def test_format_1_guided_weights_score_as_they_did_in_the_release():
    expected = synthetic_scenes.create_paving((192, 128))
    shadowed = synthetic_scenes.apply_shadow(expected, synthetic_scenes.create_hand_mask((192, 128), (0.5, 0.45)))
    image = torch.tensor(shadowed).permute(2, 0, 1)[None] / 255
    generator = load_generator(FIXTURES / "weights-format1-guided.safetensors")
    context = generator.head(Dinov2Encoder(get_encoder_checkpoint(None))(image), image)
    keyframe, plate = torch.nn.functional.avg_pool2d(image, 8), torch.zeros(1, 4, 64, 96)
    residual, object_mask = generator.predict_frame(image, context, keyframe, plate)
    actual = (relight_rgb(image, residual)[0].clamp(0, 1).permute(1, 2, 0) * 255).round().byte().numpy()
    assert cv2.PSNR(actual, expected) == pytest.approx(RELEASE_PSNR, abs=0.3)
    assert object_mask.max() < 1e-4


def test_format_1_s3r_weights_keep_every_tensor_and_their_reduction():
    path = FIXTURES / "weights-format1-s3r.safetensors"
    generator = load_generator(path)
    assert generator.reduction == 2
    for name, expected in load_file(path).items():
        assert np.array_equal(generator.state_dict()[name], expected)
    assert read_metadata(path)["vidshadow_format"] == "1"


@pytest.mark.parametrize("name", ["default", "s3r"])
def test_bundled_weights_survive_saving_and_need_no_migration(tmp_path, name):
    save_generator(load_generator(find_weights(name)), path := tmp_path / "copy.safetensors")
    assert find_weights(path) == path
    assert not list(tmp_path.glob("cache/*"))
    actual, expected = load_file(path), load_file(find_weights(name))
    assert all(np.array_equal(actual[key], tensor) for key, tensor in expected.items())


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a vidshadow weights"),
        ({"vidshadow_format": "3"}, "upgrade"),
        ({"vidshadow_format": "2", "architecture": "other"}, "not a vidshadow weights"),
        ({"vidshadow_format": "2", "architecture": "guided"}, "does not hold the layers"),
    ],
)
def test_foreign_and_newer_weights_are_refused(tmp_path, metadata, message):
    save_file({"x": np.zeros(1)}, tmp_path / "w.safetensors", metadata)
    with pytest.raises(VidshadowError, match=message):
        load_generator(tmp_path / "w.safetensors")
