"""Temporal behavior of the whole pipeline with the shipped weights, on synthetic clips with known ground truth."""

import cv2
import numpy as np
import pytest
from synthetic_scenes import (
    add_noise,
    apply_shadow,
    compute_luma,
    compute_removal_ratio,
    create_hand_mask,
    create_page,
    create_paving,
)

from vidshadow import Deshadower
from vidshadow.backends import regions

pytestmark = pytest.mark.usefixtures("prepared_cache")

SIZE = (480, 270)
WORLD = create_paving((960, 540))
GROUND = WORLD[:270, :480]


def render_view(world, shift=0.0, zoom=1.0):
    transform = np.array([[zoom, 0, 240 - zoom * (400 + shift)], [0, zoom, 135 - zoom * 250]])
    return cv2.warpAffine(world, transform, SIZE)


def render_static_shadow(**camera):
    """Return the lit image and the shadow mask, as every function in CLIPS does."""
    mask = np.zeros((540, 960), np.float32)
    mask[130:400, 200:680] = create_hand_mask(SIZE, (0.5, 0.45))
    return render_view(WORLD, **camera), render_view(mask, **camera)


def render_moving_shadow(index, speed=0.012, gain=1):
    return cv2.convertScaleAbs(GROUND, alpha=gain), create_hand_mask(SIZE, (0.15 + speed * index, 0.45))


CLIPS = {
    "pan": lambda index: render_static_shadow(shift=4.0 * index),
    "zoom": lambda index: render_static_shadow(zoom=1 + 0.012 * index),
    "shake": lambda index: render_static_shadow(shift=5 * np.sin(index * 1.9)),
    "slow shadow": lambda index: (GROUND, create_hand_mask(SIZE, (0.4 + 0.002 * index, 0.45), blur=8)),
    "fast shadow": lambda index: render_moving_shadow(index % 9, speed=0.08),
    "flash": lambda index: render_moving_shadow(index, gain=1.4 if index == 20 else 1),
    "exposure step": lambda index: render_moving_shadow(index, gain=0.7 if index >= 20 else 1),
}


def process_clip(render_frame, frame_count=26, **settings):
    """Yield the input, the output, the lit image and the shadow mask of each frame."""
    deshadower, rng = Deshadower(order="rgb", **settings), np.random.default_rng(0)
    for index in range(frame_count):
        lit, mask = render_frame(index)
        shaded = apply_shadow(lit := add_noise(lit, rng), mask)
        yield shaded, deshadower(shaded), lit, mask


@pytest.mark.parametrize("name", CLIPS)
def test_the_shadow_is_removed_in_every_frame_without_a_trail_or_a_pulse(name):
    visited, errors = np.zeros(SIZE[::-1], bool), []
    for shaded, output, lit, mask in process_clip(CLIPS[name]):
        assert compute_removal_ratio(shaded, output, lit, mask) > 0.6
        vacated = visited & (cv2.dilate(mask, np.ones((7, 7))) < 0.01)
        if vacated.sum() > 200:
            assert (compute_luma(output) - compute_luma(shaded))[vacated].mean() < 1
        visited |= mask > 0.5
        errors.append((compute_luma(output) - compute_luma(lit))[mask > 0.5].mean())
    if name in ("pan", "zoom"):
        assert np.abs(np.diff(errors[5:])).max() < 1.5


def test_smoothing_halves_the_flicker_of_the_matte(monkeypatch):
    monkeypatch.setattr(regions, "CHANGE_THRESHOLD", 0)  # Otherwise most predictions are reused, and cannot flicker.

    def measure_flicker(**settings):
        deshadower, rng = Deshadower(order="rgb", **settings), np.random.default_rng(0)
        shaded, mattes = apply_shadow(*render_static_shadow()), []
        for _ in range(24):
            deshadower(add_noise(shaded, rng, 6))
            mattes.append(cv2.blur(deshadower.matte.astype(float), (5, 5)))
        return np.abs(np.diff(mattes[8:], axis=0)).mean()

    assert measure_flicker() < 0.5 * measure_flicker(smooth=0)


def test_the_first_frame_after_a_cut_equals_a_fresh_start():
    deshadower, page = Deshadower(order="rgb"), apply_shadow(create_page(SIZE), create_hand_mask(SIZE, (0.6, 0.5)))
    for index in range(18):
        deshadower(apply_shadow(*render_moving_shadow(index)))
    assert np.array_equal(deshadower(page), Deshadower(order="rgb")(page))


@pytest.mark.parametrize("content", [245, create_page((190, 140))], ids=["bright object", "page"])
@pytest.mark.parametrize("has_shadow", [False, True])
def test_a_departed_object_leaves_no_ghost(content, has_shadow):
    occupied, mask = GROUND.copy(), create_hand_mask(SIZE, (0.5, 0.45)) * has_shadow
    occupied[60:200, 150:340] = content
    frames = list(process_clip(lambda index: (occupied, 0 * mask) if index < 12 else (GROUND, mask), 16, fps=10))
    ghost = (compute_luma(occupied) - compute_luma(GROUND)).ravel()
    # A fresh start has never seen the object, so the generator's own error cancels.
    expected = Deshadower(order="rgb")(frames[12][0])
    for _, output, _, _ in frames[12:]:
        error = (compute_luma(output) - compute_luma(expected)).ravel()
        assert error @ ghost / (ghost @ ghost) < 0.01
