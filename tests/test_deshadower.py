from fractions import Fraction

import cv2
import media_helpers
import numpy as np
import pytest
import synthetic_scenes
from PIL import Image
from vidshadow_kernels import apply_residual

from vidshadow import Deshadower, VidshadowError
from vidshadow.config import Settings
from vidshadow.engine.estimator import Estimator
from vidshadow.files import DEMO_CLIP
from vidshadow.image import PlanarImage
from vidshadow.media.reader import read_frames

pytestmark = pytest.mark.usefixtures("prepared_cache")

SHADED, LIT, SHAPE = media_helpers.create_scene((640, 360))


def test_the_shadow_is_removed_and_nothing_outside_the_matte_changes():
    deshadow, input_frame = Deshadower(order="rgb"), SHADED.copy()
    output = deshadow(input_frame)
    assert np.array_equal(input_frame, SHADED)
    assert synthetic_scenes.compute_removal_ratio(SHADED, output, LIT, SHAPE) > 0.8
    assert (output == SHADED)[deshadow.matte == 0].all()
    assert (deshadow.matte[SHAPE < 0.001] > 0).mean() < 0.1


def test_an_image_without_shadows_is_unchanged():
    assert np.array_equal(
        Deshadower(order="rgb")(synthetic_scenes.create_page((640, 360))), synthetic_scenes.create_page((640, 360))
    )


def test_frames_are_bgr_by_default():
    assert np.array_equal(Deshadower()(SHADED[..., ::-1])[..., ::-1], Deshadower(order="rgb")(SHADED))


def test_strength_scales_the_change():
    none, half, full = (
        Deshadower(order="rgb", strength=strength)(SHADED).astype(int) - SHADED for strength in (0, 0.5, 1)
    )
    assert not none.any()
    assert np.abs(2 * half - full).max() <= 1


def test_16_bit_alpha_and_grayscale_frames_keep_their_format():
    expected = Deshadower(order="rgb")(SHADED)
    alpha = np.arange(SHAPE.size, dtype=np.uint16).reshape(SHAPE.shape)
    output_16_bit = Deshadower(order="rgb")(np.dstack([SHADED * np.uint16(257), alpha]))
    assert np.abs(output_16_bit[..., :3] / 257 - expected).mean() < 0.2
    assert np.array_equal(output_16_bit[..., 3], alpha)
    gray_output = Deshadower()(cv2.cvtColor(SHADED, cv2.COLOR_RGB2GRAY))
    assert synthetic_scenes.compute_removal_ratio(SHADED, np.dstack([gray_output] * 3), LIT, SHAPE) > 0.7


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 3000, 3), (900, 3, 3), (33, 17, 1)])
def test_the_frame_shape_may_be_extreme_and_change_between_frames(shape):
    deshadow, frame = Deshadower(), np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    assert [deshadow(input_frame).shape for input_frame in (frame, frame, SHADED, frame)] == [
        shape,
        shape,
        SHADED.shape,
        shape,
    ]


@pytest.mark.parametrize("size", [(1920, 1080), (3840, 2160)])
def test_a_hard_edge_gets_a_weaker_outline_than_plain_interpolation_would_give(size, monkeypatch):
    lit = cv2.resize(synthetic_scenes.create_paving((960, 540)), size, interpolation=cv2.INTER_CUBIC)
    shape = synthetic_scenes.create_hand_mask(size, (0.5, 0.45), blur=0.3)
    shaded, edge_band = (
        synthetic_scenes.apply_shadow(lit, shape),
        np.abs(cv2.blur(shape, (size[1] // 90,) * 2) - 0.5) < 0.48,
    )

    def measure_outline():
        return np.abs(
            synthetic_scenes.compute_luma(Deshadower(order="rgb")(shaded)) - synthetic_scenes.compute_luma(lit)
        )[edge_band].mean()

    guided = measure_outline()
    matte = Estimator(Settings(backend="cpu")).estimate_frame(PlanarImage(cv2.split(shaded)), 0).get_matte()
    interpolated_matte = np.stack([matte, 0 * matte])
    monkeypatch.setattr(
        "vidshadow.engine.renderer.apply_residual",
        lambda planes, sample_format, _, *rest: apply_residual(planes, sample_format, interpolated_matte, *rest),
    )
    assert guided < 0.8 * measure_outline()


@pytest.mark.parametrize("style", ["white on black", "0 and 1", "jpeg", "paint on transparent"])
def test_protected_pixels_never_change_however_the_mask_was_saved(tmp_path, style):
    left = np.zeros((90, 160), np.uint8)
    left[:, :80] = 1 if style == "0 and 1" else 255
    image = Image.fromarray(np.dstack([0 * left] * 3 + [left]) if style == "paint on transparent" else left)
    image.save(path := tmp_path / ("mask.jpg" if style == "jpeg" else "mask.png"))
    changed = (Deshadower(order="rgb", protect=path)(SHADED) != SHADED).any(2)
    assert not changed[:, :320].any()
    assert changed[:, 322:][SHAPE[:, 322:] > 0.9].all()


@pytest.mark.parametrize(
    "frame", [None, np.zeros((4, 4, 3)), np.zeros((4, 4, 2), np.uint8), np.zeros((0, 4, 3), np.uint8)]
)
def test_an_invalid_frame_is_refused(frame):
    with pytest.raises(VidshadowError, match="a frame is"):
        Deshadower()(frame)


@pytest.mark.parametrize(
    "options",
    [
        {"quality": "top"},
        {"strength": float("nan")},
        {"smooth": -1},
        {"smooth": "1"},
        {"plate": "false"},
        {"fps": float("inf")},
        {"order": "gbr"},
        {"shadows": "moving", "plate": False},
        {"protect": "no.png"},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(VidshadowError):
        Deshadower(**options)


@pytest.mark.parametrize("times", [[Fraction(n, 8) for n in range(4)], [0, float("nan"), None, np.float32(0.375)]])
def test_fractions_and_missing_times_give_the_same_frames_as_floats(times):
    actual, expected = Deshadower(fps=8), Deshadower()
    for index, (frame, time) in enumerate(zip(media_helpers.create_frames(4), times, strict=True)):
        assert np.array_equal(actual(frame, time), expected(frame, index / 8))
    assert actual.matte.max() > 200


@pytest.mark.parametrize("time", [float("inf"), "1.5"])
def test_an_invalid_time_is_refused_and_leaves_the_state_usable(time):
    deshadow = Deshadower(order="rgb")
    with pytest.raises(VidshadowError, match="time must be"):
        deshadow(SHADED, time)
    assert synthetic_scenes.compute_removal_ratio(SHADED, deshadow(SHADED), LIT, SHAPE) > 0.8


def create_street_scene():
    """Return a house with a hand's shadow on its wall, under a sky, above the demo clip's ground and shadows."""
    scene = next(read_frames(DEMO_CLIP)).to_rgb_array()
    scene[:270] = np.linspace([70, 130, 220], [190, 215, 245], 360)[:270, None]
    scene[60:270, 120:520] = synthetic_scenes.create_paving((640, 360), color=(190, 120, 95))[60:270, 120:520]
    for x, y in [(150, 80), (150, 170), (440, 80), (440, 170)]:
        scene[y : y + 55, x : x + 45] = 235
        scene[y + 4 : y + 51, x + 4 : x + 41] = 40, 60, 80
    shadow = np.zeros_like(SHAPE)
    shadow[65:245, 160:480] = cv2.resize(SHAPE, (320, 180))
    return synthetic_scenes.apply_shadow(scene, shadow)


def test_region_ground_removes_the_shadows_on_the_ground_and_keeps_the_one_on_a_wall():
    scene = create_street_scene()
    ground_change, full_change = (
        np.abs(Deshadower(order="rgb", region=region)(scene) - scene.astype(int)) for region in ("ground", "all")
    )
    wall_rows, ground_rows = slice(60, 200), slice(280, None)
    assert min(full_change[wall_rows].mean(), full_change[ground_rows].mean()) > 0.5
    assert ground_change[wall_rows].sum() < 0.1 * full_change[wall_rows].sum()
    assert ground_change[ground_rows].sum() > 0.9 * full_change[ground_rows].sum()
