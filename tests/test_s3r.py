"""The paper's networks, its checkpoints, and the residual that is fitted to its output."""

from pathlib import Path

import cv2
import media_helpers
import numpy as np
import pytest
import torch

from vidshadow import Deshadower, VidshadowError
from vidshadow.models.residual import fit_residual, relight_rgb
from vidshadow.models.s3r import Critic, PaperGenerator
from vidshadow.models.weights import find_weights


def to_tensor(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255


def test_the_networks_have_the_papers_sizes():
    with torch.device("meta"):
        generator, critic = (sum(p.numel() for p in network().parameters()) for network in (PaperGenerator, Critic))
    assert generator == 21_995_267
    assert round(critic / 1e6, 2) == 5.53
    assert find_weights("s3r").stat().st_size < 5e6


def test_a_residual_fitted_to_the_ground_truth_reproduces_it():
    shadowed, expected, mask = media_helpers.create_scene((320, 192))
    residual = fit_residual(to_tensor(shadowed), to_tensor(expected), [48, 80])
    assert (relight_rgb(to_tensor(shadowed), residual) - to_tensor(expected))[0, :, mask > 0.2].abs().mean() < 0.012
    assert not residual.matte[0, 0, cv2.dilate(mask, np.ones((5, 5))) == 0].any()


def test_the_authors_checkpoint_runs_through_the_engine(tmp_path, prepared_cache):
    """Its layers are all zero except the last bias, which raises Lab's L to tanh(L + 0.5)."""
    shapes = {"1": (2, 3, 7), "4": (4, 2, 3), "7": (8, 4, 3), "10": (16, 8, 3), "27": (3, 2, 7)}
    shapes |= {f"{block}.conv_block.{index}": (16, 16, 3) for block in range(13, 17) for index in (1, 5)}
    transposed = {"17": (16, 8, 3), "20": (8, 4, 3), "23": (4, 2, 3)}
    state = {}
    for key, shape in (shapes | transposed).items():
        state[f"model.{key}.weight"] = torch.zeros(*shape, shape[2])
        state[f"model.{key}.bias"] = torch.zeros(shape[key in transposed])
    state["model.27.bias"][0] = 0.5
    torch.save({"epoch": 3, "model_state_dict": state}, tmp_path / "best.pth")
    output = Deshadower(weights=tmp_path / "best.pth", backend="cpu")(np.full((96, 128, 3), 119, np.uint8))
    lightness = cv2.cvtColor(output / np.float32(255), cv2.COLOR_BGR2Lab)[48, 64, 0]
    assert lightness == pytest.approx(50 + 50 * np.tanh(0.5), abs=1)


def test_a_checkpoints_pickle_is_never_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model_state_dict": Payload()}, tmp_path / "best.pth")
    with pytest.raises(VidshadowError, match="plain tensors"):
        find_weights(tmp_path / "best.pth")
    assert not (tmp_path / "ran").exists()
