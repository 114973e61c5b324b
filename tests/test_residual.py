"""The residual's formula, its color spaces, and the generator's heads."""

import cv2
import numpy as np
import pytest
import torch

from vidshadow.models.color import lab_to_rgb, rgb_to_lab, rgb_to_ycbcr, ycbcr_to_rgb
from vidshadow.models.generator import GuidedGenerator
from vidshadow.models.grid import CONTEXT_CHANNELS
from vidshadow.models.heads import BLEND_INPUT_CHANNELS, ReferenceBlend
from vidshadow.models.residual import Residual, convert_rgb_affine, relight_planes, relight_rgb

IMAGE = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def to_array(tensor):
    return tensor[0].permute(1, 2, 0).contiguous().numpy()


def fill_planes(*values, side=16):
    return torch.tensor(values).float().view(1, -1, 1, 1).expand(1, -1, side, side)


def test_ycbcr_matches_opencv_and_round_trips():
    expected = cv2.cvtColor(to_array(IMAGE), cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]] - [0, 0.5, 0.5]
    assert np.abs(to_array(rgb_to_ycbcr(IMAGE)) - expected).max() < 1e-3
    assert (ycbcr_to_rgb(rgb_to_ycbcr(IMAGE)) - IMAGE).abs().max() < 1e-5


def test_lab_matches_opencv_and_round_trips():
    expected = (cv2.cvtColor(to_array(IMAGE), cv2.COLOR_RGB2Lab) - np.array([50, -0.5, -0.5])) / [50, 127.5, 127.5]
    assert np.abs(to_array(rgb_to_lab(IMAGE)) - expected).max() < 0.01
    assert (lab_to_rgb(rgb_to_lab(IMAGE)) - IMAGE).abs().max() < 2e-3


def test_a_zero_matte_leaves_pixels_exactly_unchanged():
    residual = Residual(fill_planes(0), fill_planes(0.8, -5, -5, side=4), fill_planes(0.1, 0.2, 0.3, side=4))
    assert torch.equal(relight_rgb(IMAGE, residual), IMAGE)


def test_rgb_parameters_convert_to_the_same_result():
    matte, rgb_depth, rgb_offset = fill_planes(0.7), fill_planes(0.7, 0.6, 0.4), fill_planes(0.03, 0, -0.02)
    expected = (IMAGE + matte * rgb_offset) / (1 - matte * rgb_depth)
    depth, offset = convert_rgb_affine(expected, rgb_depth, rgb_offset)
    assert (relight_rgb(IMAGE, Residual(matte, depth.expand_as(offset), offset)) - expected).abs().max() < 1e-5


@torch.no_grad()
def test_blending_replaces_a_stain_with_the_color_of_lit_ground():
    blend, ground, stain = ReferenceBlend(), fill_planes(0.8, 0.7, 0.6), fill_planes(0.5, 0.85, 0.6)
    blend.weight_logits.weight.zero_()
    blend.weight_logits.bias.copy_(torch.tensor([-20, 20, 20, -20]))
    features = torch.zeros(1, 96, 4, 4), torch.zeros(1, BLEND_INPUT_CHANNELS, 16, 16)
    matte, lit_sums = fill_planes(1), torch.cat([ground, fill_planes(1)], 1)
    depth, offset = blend(*features, stain, matte, lit_sums, ground, fill_planes(0.8), fill_planes(0, 0, 0))
    actual = relight_planes(rgb_to_ycbcr(0.2 * stain), matte, depth, offset)
    assert actual[0, :, 8, 8].tolist() == pytest.approx([0.7169, -0.0693, 0.05], abs=0.012)


@torch.no_grad()
def test_a_monochrome_image_stays_monochrome_with_any_weights():
    torch.manual_seed(0)
    generator, image = GuidedGenerator().eval(), torch.rand(1, 1, 64, 64).expand(1, 3, 64, 64)
    for parameter in generator.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    inputs = torch.randn(1, CONTEXT_CHANNELS, 4, 4), torch.rand(1, 3, 8, 8), torch.rand(1, 4, 32, 32)
    relit = relight_rgb(image, generator.predict_frame(image, *inputs).residual)
    assert (relit - image).abs().mean() > 0.01
    assert (relit.amax(1) - relit.amin(1)).max() < 1e-5
