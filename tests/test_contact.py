"""The rules that keep the matte off objects: contact outliers, brightened regions and unconfirmed shadows."""

import pytest
import torch

from vidshadow.engine.contact import find_contact_outliers
from vidshadow.engine.context import find_brightened_regions
from vidshadow.engine.matte import suppress_weak_regions
from vidshadow.engine.plate_correction import correct_with_plate
from vidshadow.models.grid import CONTEXT_CHANNELS
from vidshadow.models.residual import Residual

HEIGHT, WIDTH = 48, 64
LIT, SHADOWED, BROWN = (0.85, 0.78, 0.7), (0.48, 0.48, 0.52), (0.55, 0.44, 0.38)
SHADOW, LEG, TOE = (slice(20, 34), slice(6, 58)), (slice(0, 26), slice(28, 31)), (slice(24, 27), slice(31, 34))
BODY = slice(0, 16), slice(20, 40)


def create_map(background, *regions):
    """Return a (1, C, HEIGHT, WIDTH) map. Each of `regions` is a pair of slices and their value."""
    tensor = torch.tensor(background, dtype=torch.float32).repeat(HEIGHT, WIDTH, 1)
    for region, value in regions:
        tensor[region] = torch.tensor(value, dtype=torch.float32)
    return tensor.permute(2, 0, 1)[None]


def create_context(ground_logit):
    return torch.full((1, CONTEXT_CHANNELS, HEIGHT // 8, WIDTH // 8), ground_logit)


def find_outliers(toe_color, *, object_probability=1, ground_logit=3.0, plate=None):
    """The object mask covers the leg and misses its toe, and the matte covers the toe."""
    frame = create_map(LIT, (SHADOW, SHADOWED), (LEG, BROWN), (TOE, toe_color))
    matte, object_mask = (
        create_map([0], (SHADOW, [1]), (LEG, [0])),
        create_map([0], (LEG, [object_probability]), (BODY, [object_probability])),
    )
    plate = create_map([0] * 4) if plate is None else plate
    return find_contact_outliers(frame, create_context(ground_logit), plate, matte, object_mask)[0, 0]


@pytest.mark.parametrize("toe_color", [BROWN, (0.2, 0.2, 0.22)])
def test_a_toe_of_another_hue_or_far_darker_than_the_shadow_is_an_outlier(toe_color):
    outliers = find_outliers(toe_color)
    assert outliers[TOE].min() > 0.9
    assert outliers[20:34, 36:].max() == outliers[20:34, :26].max() == 0


def test_a_sole_with_the_color_of_the_shadow_is_an_outlier():
    outliers = find_outliers(SHADOWED)
    assert outliers[26:28, 28:31].min() > 0.9
    assert outliers[TOE].max() == outliers[28:].max() == 0


@pytest.mark.parametrize("options", [{"object_probability": 0.5}, {"ground_logit": -5.0}])
def test_there_is_no_outlier_without_a_certain_object_or_without_ground(options):
    assert find_outliers(BROWN, **options).max() == 0


def test_the_plate_explains_a_shadow_on_another_surface():
    lit_brown = [color * lit / shadowed for color, lit, shadowed in zip(BROWN, LIT, SHADOWED, strict=True)]
    assert find_outliers(BROWN, plate=create_map([*LIT, 1], (TOE, [*lit_brown, 1])))[TOE].max() == 0


def test_only_a_wide_brightening_since_the_keyframe_counts():
    region, line = (slice(22, 32), slice(10, 20)), (slice(22, 32), 40)
    keyframe = create_map(LIT, (SHADOW, SHADOWED))
    frame = create_map(LIT, (SHADOW, SHADOWED), (region, LIT), (line, LIT), ((slice(0, 9), slice(0, 9)), SHADOWED))
    brightened = find_brightened_regions(frame, keyframe)[0, 0]
    assert brightened[23:31, 11:19].min() == 1
    assert brightened[line].max() < 0.2
    assert brightened[:12].max() == 0


@pytest.mark.parametrize(("color", "expected_delay_frames"), [(SHADOWED, 0), ((0.08, 0.08, 0.09), 4)])
def test_a_near_black_region_is_relit_only_once_it_has_lasted(color, expected_delay_frames):
    frame, matte = create_map(LIT, (SHADOW, color)), create_map([0], (SHADOW, [1]))
    depth, offset = (torch.full((1, 3, HEIGHT // 2, WIDTH // 2), value) for value in (0.5, 0.0))
    inputs = (
        frame,
        create_context(3.0),
        matte,
        depth,
        offset,
        create_map([0.01]),
        create_map([*LIT, 1]),
        create_map([0.95, 0]),
    )
    state, levels = (torch.zeros(1, 5, 1, 1), torch.zeros(1, 1, 1, 1)), []
    for _ in range(8):
        corrected, _, _, *state = correct_with_plate(*inputs, *state, torch.tensor([0.1]))
        levels.append(corrected[0, 0, 27, 32].item())
    assert sum(level < 0.05 for level in levels) == expected_delay_frames
    assert levels[-1] > 0.6


@pytest.mark.parametrize(
    ("object_probability", "depth", "is_kept"), [(1, 0.25, False), (1, 0.65, True), (0, 0.25, True)]
)
def test_a_shadow_inside_a_large_object_is_kept_only_if_it_is_deep(object_probability, depth, is_kept):
    frame, matte = torch.full((1, 3, 24, 32), 0.3), torch.ones(1, 1, 96, 128)
    residual = Residual(matte, torch.full_like(frame, depth), torch.zeros_like(frame))
    actual = suppress_weak_regions(frame, residual, torch.full((1, 1, 48, 64), float(object_probability)))
    assert actual.mean().item() == pytest.approx(float(is_kept), abs=1e-3)
