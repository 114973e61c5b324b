"""The shadow tracker on drawn mattes, where each shadow's pixels are known."""

import cv2
import numpy as np
import pytest

from vidshadow.editing.tracker import ShadowTracker, select_shadow

HEIGHT, WIDTH = 104, 256


def draw_ellipse(x, y, axes=(18, 7)):
    return cv2.ellipse(np.zeros((HEIGHT, WIDTH), np.uint8), (int(x), int(y)), axes, 0, 0, 360, 1, -1).view(bool)


def track_shadow(targets, others, camera_shifts=None):
    """Select `targets[0]`, and return the selection in each frame."""
    tracker = ShadowTracker(targets[0] | others[0], targets[0])
    selections = [tracker.get_selection()]
    for index in range(1, len(targets)):
        shift = np.zeros(2) if camera_shifts is None else camera_shifts[index]
        tracker.track_frame(targets[index] | others[index], shift, 1 / 25)
        selections.append(tracker.get_selection())
    return selections


@pytest.mark.parametrize(
    ("other_y", "other_axes", "other_speed"),
    [(58, (18, 7), -3), (50, (18, 7), -3), (50, (8, 30), -2), (50, (32, 22), 0), (52, (7, 4), -3)],
    ids=["touching", "coinciding", "crossing", "inside a larger one", "over a smaller one"],
)
def test_shadows_keep_their_identity_when_they_cross(other_y, other_axes, other_speed):
    targets = [draw_ellipse(30 + 3 * index, 50) for index in range(60)]
    others = [draw_ellipse(120 + other_speed * (index - 30), other_y, other_axes) for index in range(60)]
    selections = track_shadow(targets, others)
    assert np.mean([selection[target].mean() for selection, target in zip(selections, targets, strict=True)]) > 0.95
    assert np.array_equal(selections[-1], targets[-1])


def test_a_shadow_missing_from_the_matte_is_found_again_and_its_neighbor_is_not_taken():
    targets = [draw_ellipse(30 + 2 * index, 50) & (not 10 <= index < 20) for index in range(30)]
    others = [draw_ellipse(30 + 2 * index, 68) for index in range(30)]
    selections = track_shadow(targets, others)
    assert not any((selection & other).any() for selection, other in zip(selections, others, strict=True))
    assert np.array_equal(selections[-1], targets[-1])


def test_camera_shake_larger_than_the_gap_between_shadows_is_followed():
    offsets = np.random.default_rng(0).integers(-18, 19, (20, 2))
    targets, others = ([draw_ellipse(100 + x, base_y + y) for x, y in offsets] for base_y in (40, 60))
    selections = track_shadow(targets, others, np.diff(offsets, axis=0, prepend=offsets[:1]))
    assert np.array_equal(selections, targets)


def test_a_shadow_that_leaves_the_frame_is_lost():
    tracker = ShadowTracker(draw_ellipse(230, 50), draw_ellipse(230, 50))
    for index in range(1, 70):
        tracker.track_frame(draw_ellipse(230 + 4 * index, 50), np.zeros(2), 1 / 25)
    assert tracker.is_lost


def test_a_click_selects_a_shadow_with_its_fragments_but_not_its_neighbor():
    body, foot, neighbor = draw_ellipse(60, 50), draw_ellipse(37, 50, (2, 2)), draw_ellipse(60, 67)
    assert np.array_equal(select_shadow(body | foot | neighbor, (60 / WIDTH, 41 / HEIGHT)), body | foot)
    assert not select_shadow(body, (0.9, 0.9)).any()


def test_opposite_clicks_divide_touching_shadows():
    left, right = draw_ellipse(60, 50), draw_ellipse(94, 50)
    selected = select_shadow(left | right, (60 / WIDTH, 0.5), [(94 / WIDTH, 0.5)])
    assert selected[left].mean() > 0.95
    assert selected[right].mean() < 0.05


def test_a_foot_shadow_that_appears_apart_and_then_joins_the_selection_becomes_part_of_it():
    body = draw_ellipse(100, 50)
    feet = [draw_ellipse(58 + 4 * index, 50, (5, 2)) & (index > 0) for index in range(7)]
    assert np.array_equal(track_shadow([body] * 7, feet)[-1], body | feet[-1])
