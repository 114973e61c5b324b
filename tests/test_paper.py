"""The stage that gives a page's paper one color."""

import cv2
import numpy as np
import pytest
import torch
from synthetic_scenes import apply_shadow, create_hand_mask, create_page
from torch.nn import functional as F

from vidshadow.engine.paper import even_out_paper
from vidshadow.engine.state import PAPER_CHANNEL
from vidshadow.models.grid import CONTEXT_CHANNELS
from vidshadow.models.residual import Residual, relight_rgb

WIDTH, HEIGHT = SIZE = 384, 208
SHADOW_MASK = create_hand_mask(SIZE, (0.5, 0.45), 3).astype(np.float32)
PICTURE = np.s_[20:70, 280:360]


def to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None] / 255


def create_lit_page():
    page = cv2.resize(create_page((2 * WIDTH, 2 * HEIGHT)), SIZE, interpolation=cv2.INTER_AREA)
    page[PICTURE] = 60, 110, 150
    return page


def run_stage(image, matte, depth, paper_logit=6):
    """Return the residual before and after the stage."""
    context = torch.zeros(1, CONTEXT_CHANNELS, HEIGHT // 16, WIDTH // 16)
    context[:, PAPER_CHANNEL] = paper_logit
    depth = torch.full((1, 3, HEIGHT // 4, WIDTH // 4), depth)
    residual = Residual(torch.from_numpy(matte)[None, None], depth, 0 * depth)
    return residual, Residual(*even_out_paper(image, context, *residual))


@pytest.mark.parametrize("depth_error", [-0.05, 0.05])
def test_an_inexact_residual_is_corrected_to_the_lit_paper_and_a_picture_is_kept(depth_error):
    page = create_lit_page()
    expected, image = to_tensor(page), to_tensor(apply_shadow(page, SHADOW_MASK, (0.34, 0.3, 0.26)))
    umbra = SHADOW_MASK > 0.99
    depth = 1 - float(image[0, 1, umbra].mean() / expected[0, 1, umbra].mean()) + depth_error
    before, after = (relight_rgb(image, residual) - expected for residual in run_stage(image, SHADOW_MASK, depth))
    before, after = (F.avg_pool2d(error, 5, 1, 2)[0].abs() for error in (before, after))
    assert after[:, umbra].mean() < 0.5 * before[:, umbra].mean()
    assert after[:, *PICTURE].max() < 3 / 255


@pytest.mark.parametrize(("paper_logit", "matte"), [(-3, SHADOW_MASK * (SHADOW_MASK > 0.01)), (6, 0 * SHADOW_MASK)])
def test_the_residual_is_unchanged_without_paper_or_without_a_shadow(paper_logit, matte):
    image = to_tensor(create_lit_page()) * torch.linspace(0.8, 1, WIDTH)
    for before, after in zip(*run_stage(image, matte, 0.5, paper_logit), strict=True):
        assert torch.equal(before, after)
