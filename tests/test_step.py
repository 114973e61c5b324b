"""The step's stages on synthetic scenes, with a scripted generator in place of the networks."""

import cv2
import numpy as np
import pytest
import torch
from synthetic_scenes import add_noise, apply_shadow, create_hand_mask, create_page, create_paving

from vidshadow.config import Settings
from vidshadow.engine.filters import create_pyramid
from vidshadow.engine.hdr import ToneMapper
from vidshadow.engine.motion import BlockMatcher, estimate_motion
from vidshadow.engine.state import PAPER_CHANNEL, StepOutput, StepState, create_options, get_state_shapes
from vidshadow.engine.step import Step
from vidshadow.models.base import FramePrediction, ShadowGenerator
from vidshadow.models.grid import CONTEXT_CHANNELS
from vidshadow.models.residual import Residual, relight_rgb

WIDTH, HEIGHT = SIZE = 256, 144
WORLD = cv2.resize(create_paving((1280, 720)), None, fx=0.53, fy=0.53, interpolation=cv2.INTER_AREA)
# Stains, because on strictly periodic paving a shift by one stone is no motion.
STAINS = cv2.resize(np.random.default_rng(0).uniform(0.85, 1.1, (24, 42)), WORLD.shape[1::-1])
WORLD = (WORLD * STAINS[..., None]).astype(np.uint8)
HAND = create_hand_mask(SIZE, (0.5, 0.45))
NO_MASK = np.zeros_like(HAND)


def render_view(x=0.0, y=0.0, gain=1.0):
    """Return WORLD as seen by a camera that has moved by (x, y) pixels."""
    view = cv2.warpAffine(WORLD, np.array([[1, 0, -100.0 - x], [0, 1, -100.0 - y]]), SIZE)
    return cv2.convertScaleAbs(view, alpha=gain)


GROUND = render_view()


def to_tensor(array):
    if array.ndim == 2:
        return torch.tensor(array, dtype=torch.float32)[None, None]
    return torch.tensor(array).permute(2, 0, 1)[None].contiguous() / 255


def downsample_image(image):
    return create_pyramid(to_tensor(image))[0]


class ScriptedGenerator(ShadowGenerator):
    """Returns the matte and object mask that a test sets, with a depth of 0.3, and records its plate input."""

    def predict_frame(self, image, context, keyframe, plate):
        self.plate = plate
        depth = torch.full((1, 3, HEIGHT // 4, WIDTH // 4), 0.3)
        return FramePrediction(Residual(to_tensor(self.matte), depth, 0 * depth), to_tensor(self.objects[::2, ::2]))


class StepDriver:
    def __init__(self, **settings):
        self.generator = ScriptedGenerator()
        self.step = Step(self.generator)
        self.options = torch.from_numpy(create_options(Settings(**settings), 1))
        self.state = [torch.zeros(shape) for shape in get_state_shapes(HEIGHT, WIDTH).values()]

    def run_frame(self, image, matte=NO_MASK, objects=NO_MASK, elapsed=0.1, ground_logit=4.0):
        self.generator.matte, self.generator.objects = matte, objects
        context = torch.full((1, CONTEXT_CHANNELS, HEIGHT // 16, WIDTH // 16), 4.0)
        context[:, PAPER_CHANNEL] = -4
        context[0, 1] = torch.as_tensor(ground_logit)
        outputs = self.step(to_tensor(image), context, torch.tensor([elapsed]), self.options, *self.state)
        output_count = len(StepOutput._fields)
        self.state = outputs[output_count:]
        return StepOutput(*outputs[:output_count])

    def run_frames(self, image, frame_count, **arguments):
        return [self.run_frame(image, **arguments) for _ in range(frame_count)][-1]


def relight_output(output):
    """Return the relit image as (H, W, 3) in 8-bit levels."""
    relit = relight_rgb(output.rgb, Residual(output.matte, output.depth, output.offset))
    return 255 * relit[0].permute(1, 2, 0).numpy()


def compare_frames(previous, current):
    """Return the flow in working pixels, and whether `current` starts a shot."""
    previous_frame, current_frame = (create_pyramid(to_tensor(image))[1] for image in (previous, current))
    state = torch.zeros(get_state_shapes(HEIGHT, WIDTH)["previous_frame"])
    state, *_ = estimate_motion(BlockMatcher(), previous_frame, state)
    _, flow, starts_shot, _ = estimate_motion(BlockMatcher(), current_frame, state)
    return flow[0].permute(1, 2, 0).numpy() * [WIDTH / 2, HEIGHT / 2], bool(starts_shot)


@pytest.mark.parametrize("shift", [(0, 0), (1.5, -0.5), (-9, 5), (26, 3)])
@pytest.mark.parametrize("gain", [1, 0.7])
def test_flow_recovers_a_camera_shift(shift, gain):
    flow, starts_shot = compare_frames(GROUND, render_view(*shift, gain))
    assert np.median(np.linalg.norm(flow - shift, axis=2)) < 1.2
    assert not starts_shot


@pytest.mark.parametrize("image", [create_page(SIZE), GROUND[::-1, ::-1].copy()], ids=["page", "same colors"])
def test_another_scene_starts_a_shot(image):
    assert compare_frames(GROUND, image)[1]


def test_a_large_shadow_that_jumps_across_a_page_is_no_cut():
    page, left_half = cv2.resize(create_page((640, 360)), SIZE, interpolation=cv2.INTER_AREA), NO_MASK.copy()
    left_half[:, : WIDTH // 2] = 1
    assert not compare_frames(apply_shadow(page, left_half), apply_shadow(page, 1 - left_half))[1]


def test_noise_on_a_blank_wall_is_no_cut():
    rng, wall = np.random.default_rng(0), np.full_like(GROUND, 40)
    assert not compare_frames(add_noise(wall, rng, 4), add_noise(wall, rng, 4))[1]


def test_a_cut_gives_the_output_of_zero_state():
    driver, page = StepDriver(), apply_shadow(create_page(SIZE), HAND)
    other_hand = create_hand_mask(SIZE, (0.2, 0.45))
    driver.run_frames(apply_shadow(GROUND, other_hand), 8, matte=other_hand)
    for _ in range(8):
        actual = driver.run_frame(page, HAND)
    expected = StepDriver().run_frames(page, 8, matte=HAND)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("intervals", [[0.2] * 2, [1 / 30] * 12, [0.01, 0.25, 0.04, 0.1]])
def test_smoothing_decays_in_seconds_at_any_frame_rate(intervals):
    driver = StepDriver(smooth=0.4, plate=False)
    driver.run_frame(GROUND)
    for elapsed in intervals:
        output = driver.run_frame(GROUND, 1 + NO_MASK, elapsed=elapsed)
    assert output.shadow_fraction.item() == pytest.approx(1 - np.exp(-1), abs=0.01)


def test_the_plate_follows_shake_and_exposure():
    driver = StepDriver()
    for index in range(16):
        image = render_view(6 * np.sin(index * 1.9), 3 * np.sin(index), 0.75 if index > 10 else 1)
        driver.run_frame(image)
        if index > 6:
            color, valid = driver.generator.plate.split([3, 1], 1)
            assert valid.mean() > 0.85
            assert (color - downsample_image(image)).abs().mean() < 0.015


def test_the_state_stays_finite_on_nearly_black_video():
    driver = StepDriver()
    driver.run_frame(np.zeros_like(GROUND))
    driver.run_frames(np.full_like(GROUND, 4), 12, elapsed=0.001)
    state = StepState(*driver.state)
    assert state.plate_exposure.abs().max() <= 2
    assert all(tensor.isfinite().all() for tensor in state)


def test_the_plate_is_discarded_in_a_pan():
    driver = StepDriver()
    driver.run_frames(GROUND, 8)
    assert driver.generator.plate[:, 3].mean() > 0.95
    for index in range(1, 9):
        driver.run_frame(render_view(20 * index))
    assert not driver.generator.plate[:, 3].any()


def paint_rectangle(image, color):
    """Return a copy of `image` with a rectangle over the hand's position, and that rectangle's mask."""
    image, mask = image.copy(), NO_MASK.copy()
    image[40:104, 104:152], mask[40:104, 104:152] = color, 1
    return image, mask


def test_an_object_that_stands_still_is_not_learned():
    driver, (occupied, mask) = StepDriver(), paint_rectangle(GROUND, (40, 40, 60))
    driver.run_frames(GROUND, 8)
    driver.run_frames(occupied, 20, objects=mask, elapsed=2.0)
    assert (driver.generator.plate[:, :3] - downsample_image(GROUND)).abs().max() < 0.1


def test_the_plate_is_invalid_where_an_object_has_always_stood():
    driver, (occupied, mask) = StepDriver(), paint_rectangle(GROUND, (40, 40, 60))
    driver.run_frames(occupied, 8, objects=mask)
    valid = driver.generator.plate[0, 3].numpy()
    assert not valid[mask[::2, ::2] > 0].any()
    assert valid.mean() > 0.8


@pytest.mark.parametrize("color", [(230, 40, 40), (245, 245, 245), (150, 200, 120)])
def test_a_departed_object_is_not_painted_into_a_shadow(color):
    """The object mask is zero, so the plate has learned the object."""
    driver, (occupied, mask) = StepDriver(), paint_rectangle(GROUND, color)
    driver.run_frames(occupied, 10)
    for _ in range(3):
        relit = relight_output(driver.run_frame(apply_shadow(GROUND, HAND), HAND))
        # Every acceptable color lies between the generator's own result and the true ground.
        bounds = [array[mask * HAND > 0.9].mean(0) for array in (apply_shadow(GROUND, HAND) / 0.7, GROUND)]
        actual = relit[mask * HAND > 0.9].mean(0)
        assert (np.abs(actual - actual.clip(np.min(bounds, 0), np.max(bounds, 0))) < 6).all()


def test_the_plate_corrects_the_luma_and_chroma_of_a_weak_prediction():
    driver, shaded = StepDriver(), apply_shadow(GROUND, HAND, (0.15, 0.22, 0.35))
    driver.run_frames(GROUND, 8)
    output = driver.run_frame(shaded, 0.85 * HAND)
    assert np.abs(relight_output(output) - GROUND)[HAND > 0.9].mean() < 5
    assert not output.matte[0, 0].numpy()[cv2.dilate(HAND, np.ones((7, 7))) == 0].any()


def test_the_plate_does_not_grow_the_matte_onto_an_object():
    """The object has the very color of the shadow beside it, so only the object mask tells them apart."""
    driver, mask = StepDriver(), NO_MASK.copy()
    mask[40:104, 170:200] = 1
    driver.run_frames(GROUND, 8)
    shaded = apply_shadow(GROUND, np.maximum(HAND, mask))
    output = driver.run_frames(shaded, 3, matte=np.maximum(HAND, 0.1 * mask), objects=mask)
    assert (relight_output(output) - shaded)[44:100, 174:196].max() < 8


@pytest.mark.parametrize(("object_probability", "is_completed"), [(0.01, True), (0, False)])
def test_a_weak_matte_is_completed_only_if_the_weights_have_an_object_mask(object_probability, is_completed):
    driver, weak_hand = StepDriver(), create_hand_mask(SIZE, (0.15, 0.45))
    driver.run_frames(GROUND, 8)
    shaded = apply_shadow(GROUND, np.maximum(HAND, weak_hand))
    # The weak part is beside a confident one, as `suppress_weak_regions` requires.
    matte = np.maximum(HAND, weak_hand * np.where(np.arange(HEIGHT) % 24 < 8, 1, 0.1)[:, None])
    output = driver.run_frame(shaded, matte, NO_MASK + object_probability)
    error = np.abs(relight_output(output) - GROUND)[(weak_hand > 0.9) & (matte < 0.2)].mean()
    assert (error < 15) == is_completed


def test_moving_only_keeps_a_static_shadow():
    driver, static = StepDriver(shadows="moving"), create_hand_mask(SIZE, (0.15, 0.45))
    driver.run_frames(apply_shadow(GROUND, static), 8, matte=static)
    both = np.maximum(static, HAND)
    matte = driver.run_frame(apply_shadow(GROUND, both), both).matte[0, 0].numpy()
    assert matte[HAND > 0.9].mean() > 0.8
    assert not matte[static > 0.5].any()


def test_ground_only_follows_the_ground_probability_gradually():
    driver, ground_logit = StepDriver(region="ground", plate=False), np.full((HEIGHT // 16, WIDTH // 16), 5.0)
    ground_logit[:5] = -5
    matte = driver.run_frame(GROUND, 1 + NO_MASK, ground_logit=ground_logit).matte[0, 0]
    assert not matte[:48].any()
    assert (matte[80:] == 1).all()
    corner = [driver.run_frame(GROUND, 1 + NO_MASK, elapsed=1 / 30).matte[0, 0, 0, 0].item() for _ in range(15)]
    assert corner[0] == 0
    assert corner[-1] == 1


@pytest.mark.parametrize(("transfer", "reference_white"), [("pq", 0.58), ("hlg", 0.75)])
def test_tone_mapping_maps_reference_white_near_white(transfer, reference_white):
    assert 0.9 < ToneMapper(transfer)(torch.full((1, 3, 1, 1), reference_white)).mean() < 0.95


@pytest.mark.parametrize("transfer", ["pq", "hlg"])
@pytest.mark.parametrize("matte_value", [0, 0.5, 1])
def test_an_hdr_residual_has_the_effect_of_its_sdr_residual(transfer, matte_value):
    mapper = ToneMapper(transfer)
    coded = torch.tensor([0.37, 0.36, 0.35]).view(1, 3, 1, 1).repeat(1, 1, 16, 16)
    depth = torch.tensor([0.4, -2, -2]).view(1, 3, 1, 1).repeat(1, 1, 4, 4)
    offset = torch.tensor([0.02, -0.05, 0.06]).view(1, 3, 1, 1).repeat(1, 1, 4, 4)
    residual = Residual(torch.full((1, 1, 16, 16), float(matte_value)), depth, offset)
    actual = mapper(relight_rgb(coded, mapper.convert_residual(mapper(coded), residual)))
    torch.testing.assert_close(actual, relight_rgb(mapper(coded), residual), atol=0.015, rtol=0)
