"""Each loss against an independently computed value. The batch is one pair and one reference, all uniform gray."""

import numpy as np
import pytest
import torch

from vidshadow.models.grid import CONTEXT_CHANNELS
from vidshadow.training.batch import Batch, GeneratorOutput
from vidshadow.training.critic import CriticTrainer
from vidshadow.training.losses import LOSS_FUNCTIONS
from vidshadow.training.perceptual import Vgg


def fill_rows(*values, channels=1, side=32):
    return torch.tensor(values).float().view(-1, 1, 1, 1).expand(3, channels, side, side).clone()


IMAGE, RELIT = fill_rows(0.5, channels=3), fill_rows(0.5, 0.7, 0.6, channels=3)
BATCH = Batch(
    IMAGE,
    torch.tensor([False, False, True]),
    fill_rows(1)[:1],
    target=IMAGE,
    target_valid_mask=fill_rows(1),
    matte=fill_rows(0),
    matte_valid_mask=fill_rows(1),
    ground_mask=fill_rows(0.5),
)
AFFINE = fill_rows(0.5, channels=3, side=8)
OUTPUT = GeneratorOutput(
    RELIT,
    IMAGE,
    RELIT,
    fill_rows(0),
    fill_rows(0, channels=CONTEXT_CHANNELS, side=2),
    AFFINE,
    AFFINE,
    fill_rows(0, side=16),
)
MEAN_INVERSE_STD = np.mean(1 / np.array([0.229, 0.224, 0.225]))
LOG_2 = np.log(2)


def compute_loss(name, batch=BATCH, output=OUTPUT):
    return LOSS_FUNCTIONS[name](batch, output).item()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("output_similarity", 0.2), ("identity", 0.1), ("truth", 0.2), ("matte", LOG_2), ("context", LOG_2 / 2)],
)
def test_losses_on_uniform_images(name, expected):
    assert compute_loss(name) == pytest.approx(expected)


def test_output_similarity_ignores_pixels_outside_the_overlap():
    overlap_mask = fill_rows(1)[:1]
    overlap_mask[..., :24] = 0
    assert compute_loss("output_similarity", BATCH._replace(overlap_mask=overlap_mask)) == pytest.approx(0.05)


def test_flatness_is_the_luma_that_the_offset_adds():
    assert compute_loss("flatness", BATCH._replace(matte=fill_rows(0.3))) == pytest.approx(0.3)


def test_chroma_loss_counts_a_tint_and_not_a_luma_error():
    tinted = IMAGE.clone()
    tinted[:, 2] += 0.1
    assert compute_loss("chroma") == pytest.approx(0, abs=1e-6)
    # BT.601: blue adds 0.5 to Cb and -0.0813 to Cr.
    assert compute_loss("chroma", output=OUTPUT._replace(relit=tinted)) == pytest.approx(0.1 * 0.5813 / 2, rel=1e-3)


def test_the_shadow_free_region_is_outside_the_otsu_mask():
    relit = fill_rows(0.6, channels=3)
    relit[..., :16] = 0.9
    batch, output = BATCH._replace(target_valid_mask=fill_rows(0)), OUTPUT._replace(relit=relit, native_output=relit)
    assert compute_loss("shadow_free_region", batch, output) == pytest.approx(2 * 0.1**2 / 2, rel=1e-4)


def test_perceptual_loss_sums_five_scales_and_feature_loss_both_branches(vgg):
    network = Vgg(str(vgg))
    assert network.compute_perceptual_loss(BATCH, OUTPUT).item() == pytest.approx(5 * 0.2 * MEAN_INVERSE_STD, rel=1e-4)
    assert network.compute_feature_loss(BATCH, OUTPUT).item() == pytest.approx(0.2 * MEAN_INVERSE_STD, rel=1e-4)


def test_adversarial_losses_with_a_linear_critic():
    critic = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 1, bias=False))
    torch.nn.init.constant_(critic[1].weight, 0.01)
    trainer, gradient_penalty = CriticTrainer(critic, 1e-3), (0.01 * 3072**0.5 - 1) ** 2
    assert trainer.compute_generator_loss(BATCH, OUTPUT).item() == pytest.approx(-30.72 * 0.6, rel=1e-4)
    expected = 30.72 * 0.2 + 10 * gradient_penalty
    assert trainer.compute_critic_loss(RELIT[1:2], IMAGE[:1]).item() == pytest.approx(expected, rel=1e-4)


def test_object_damage_without_labels_counts_unshadowed_pixels_outside_the_overlap():
    overlap_mask, matte = torch.ones(1, 1, 16, 16), torch.zeros(2, 1, 16, 16)
    overlap_mask[..., :8], matte[1, :, :, :4] = 0, 1
    batch = BATCH._replace(overlap_mask=overlap_mask, matte=matte, matte_valid_mask=torch.ones_like(matte))
    # A logit of 0 costs log 2, on half of the first branch and a quarter of the second.
    assert compute_loss("things", batch, OUTPUT._replace(matte_logit=0 * matte)) == pytest.approx(LOG_2 * 3 / 8)


def test_object_damage_weighs_feet_seven_times():
    object_mask = fill_rows(0)
    object_mask[:, :, :24] = 1
    batch = BATCH._replace(object_mask=object_mask, ground_mask=1 - object_mask)
    # Rows 16 to 23 have ground 8 pixels below them, and the weight extends 4 rows further up.
    assert compute_loss("things", batch) == pytest.approx(LOG_2 * (12 + 7 * 12) / 32)


def test_object_mask_loss_ignores_unlabelled_pixels():
    object_mask = fill_rows(0)
    object_mask[..., :16] = 0.5
    assert compute_loss("object_mask", BATCH._replace(object_mask=object_mask)) == pytest.approx(1.5 * LOG_2 / 2)


def test_rmse_loss_is_higher_for_a_concentrated_error():
    uniform, concentrated = torch.full((1, 3, 4, 4), 1 / 16), torch.zeros(1, 3, 4, 4)
    concentrated[..., 0, 0] = 1
    batch = BATCH._replace(target=torch.zeros(1, 3, 4, 4), target_valid_mask=torch.ones(1, 1, 4, 4))
    actual = [compute_loss("glaring", batch, OUTPUT._replace(relit=relit)) for relit in (uniform, concentrated)]
    assert actual == pytest.approx([1 / 16, 1 / 4], abs=1e-3)
