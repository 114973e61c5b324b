"""The stages of `finetune` before training: sampling, scene clustering, the plate and the targets."""

import cv2
import media_helpers
import numpy as np
import pytest
import synthetic_scenes
import timelapse

from vidshadow.models.weights import find_weights
from vidshadow.training.features import FeatureExtractor
from vidshadow.training.finetune import sampling
from vidshadow.training.finetune.budget import TimeBudget
from vidshadow.training.finetune.inference import ImagePrediction
from vidshadow.training.finetune.mining import targets
from vidshadow.training.finetune.mining.scenes import SampledFrame, split_into_scenes
from vidshadow.training.finetune.mining.static_regions import StaticRegions, create_stored_plate, find_static_regions
from vidshadow.training.finetune.mining.teacher import Teacher, TeacherPrediction, analyze_scenes
from vidshadow.training.finetune.plate import assemble_plate, estimate_exposures

SIZE = (256, 144)
LIT = synthetic_scenes.create_paving(SIZE)


def create_shadowed_image(position):
    mask = synthetic_scenes.create_hand_mask(SIZE, (position, 0.45))
    return synthetic_scenes.apply_shadow(LIT, mask), mask


def sample_video(path, max_count, seconds):
    return sampling.sample_footage([str(path)], max_count, None, TimeBudget(seconds), 1, lambda: None)


@pytest.fixture(scope="module")
def teacher(prepared_cache):
    return Teacher(find_weights(None), FeatureExtractor(None))


def test_views_are_separated_and_camera_shake_is_registered():
    def shift_image(image, shift):
        transform = np.array([[1, 0, shift], [0, 1, -shift / 2]])
        return cv2.warpAffine(image, transform, SIZE, borderMode=cv2.BORDER_REFLECT)

    page = synthetic_scenes.create_page((2 * SIZE[0], 2 * SIZE[1]))[: SIZE[1], : SIZE[0]]
    images = [shift_image(create_shadowed_image(0.1 + i / 10)[0] if i % 2 else page, i - 1.0) for i in range(8)]
    scenes = split_into_scenes([SampledFrame(image, str(index), None) for index, image in enumerate(images)])
    assert [[frame.source for frame in scene] for scene in scenes] == [list("0246"), list("1357")]
    assert np.abs(scenes[1][-1].image - create_shadowed_image(0.8)[0].astype(int))[10:-10, 10:-10].mean() < 1.5


@pytest.mark.parametrize("interval_milliseconds", [200, 5000])
def test_video_gives_a_bounded_and_even_sample(tmp_path, interval_milliseconds):
    times = range(0, 720 * interval_milliseconds, interval_milliseconds)
    path = media_helpers.write_video(tmp_path / "long.mkv", [LIT[:64, :96]] * 720, times=times, gop_size=3)
    sampled_times = [1000 * frame.time for frame in sample_video(path, 24, 3600)]
    assert len(sampled_times) == 24
    assert np.diff([0, *sampled_times, times.stop]).max() < times.stop / 12


def test_exhausted_budget_still_samples_beyond_the_decoded_part(tmp_path):
    path = media_helpers.write_video(
        tmp_path / "a.mkv", [LIT[:64, :96]] * 100, times=range(0, 100_000, 1000), gop_size=2
    )
    times = [frame.time for frame in sample_video(path, 24, 0)]
    assert 6 <= len(times) < 12
    assert times[-1] > 60


def test_plate_is_assembled_from_a_timelapse_with_no_lit_frame_and_changing_exposure():
    frames, yard = timelapse.render_timelapse(SIZE, 30)
    masks = np.stack([timelapse.create_shadow_mask(SIZE, fraction) for fraction in np.linspace(0, 1, 30)])
    assert masks.mean((1, 2)).min() > 0.25
    gains = np.random.default_rng(0).permutation(np.geomspace(0.9, 1 / 0.9, 30))
    images = [(frame * gain).round().clip(0, 255).astype(np.uint8) for frame, gain in zip(frames, gains, strict=True)]
    exposures = estimate_exposures(images, images)
    np.testing.assert_allclose(exposures[:, 1], gains, rtol=0.03)
    error = np.abs(255 * assemble_plate(images, exposures) - yard).mean(2)
    lit_fraction = (masks < 0.02).mean(0)
    assert error[lit_fraction > 0.35].mean() < 2
    assert np.median(error[(lit_fraction > 0.1) & (lit_fraction < 0.25)]) < 4


def test_stored_plate_of_a_timelapse_omits_what_no_frame_shows_lit(teacher):
    images, ground_truth = timelapse.render_timelapse((384, 208), 12)
    frames = [teacher.analyze_frame(SampledFrame(image, "", None)) for image in images]
    scene = targets.mine_scene(frames, teacher, lambda: None)
    assert scene.is_timelapse
    is_known = scene.stored_plate[3] > 0
    is_never_lit = np.max(images, 0).mean(2) < 0.6 * ground_truth.mean(2)
    assert is_never_lit.mean() > 0.03
    assert is_known[is_never_lit].mean() < 0.1
    assert is_known[~is_never_lit].mean() > 0.7


def test_scene_whose_light_changes_color_is_a_timelapse(teacher):
    images = [create_shadowed_image(position)[0] for position in np.linspace(0.1, 0.95, 6)]
    for image in images[::2]:
        image[:, : SIZE[0] // 2, 2] //= 2
    frames = [teacher.analyze_frame(SampledFrame(image, "", None)) for image in images]
    assert targets.mine_scene(frames, teacher, lambda: None).is_timelapse


def test_exposure_ignores_pixels_that_only_one_frame_shows_lit():
    left_mask = np.zeros(SIZE[::-1], np.float32)
    left_mask[:, : SIZE[0] * 2 // 5] = 1
    images = [synthetic_scenes.apply_shadow(LIT, mask) for mask in [left_mask] * 7 + [0 * left_mask]]
    np.testing.assert_allclose(estimate_exposures(images, images), 1, atol=0.03)


def test_bright_object_that_lingers_stays_out_of_the_plate():
    images = [LIT // 2 for _ in range(20)]
    for image in images[:4]:
        image[40:90, 60:140] = synthetic_scenes.create_page((400, 300))[100:150, 100:180]
    assert np.abs(255 * assemble_plate(images, estimate_exposures(images, images)) - LIT // 2).max() < 3


def test_shadows_get_the_lit_scene_as_target_and_moving_objects_themselves(teacher):
    images, box = [create_shadowed_image(position)[0] for position in np.linspace(0.1, 0.95, 7)], np.s_[15:50, 165:220]
    images[0][box] = (200, 30, 30)
    frames = [teacher.analyze_frame(SampledFrame(image, "", None)) for image in images]
    scene = targets.mine_scene(frames, teacher, lambda: None)
    assert not scene.is_timelapse
    assert np.abs(scene.plate.image - LIT.astype(int)).mean() < 1.5
    sample, umbra = scene.samples[0], create_shadowed_image(0.1)[1] > 0.5
    assert not sample.surface_mask[box].any()
    assert np.abs(sample.target[box].astype(int) - (200, 30, 30)).mean() < 1
    assert sample.surface_mask[umbra].mean() > 240
    assert np.abs(sample.target - LIT.astype(int))[umbra].mean() < 4


def test_object_mask_overrides_a_wrong_matte_and_texture_overrides_a_missing_one():
    trousers, shadow = np.s_[30:110, 40:70], np.s_[30:110, 150:220]
    plate = LIT / np.float32(255)
    image, matte, object_mask = plate.copy(), np.zeros(SIZE[::-1], np.uint8), np.zeros(SIZE[::-1], np.uint8)
    image[trousers], image[shadow] = 0.5 * plate.mean((0, 1)), 0.5 * plate[shadow]
    matte[trousers] = object_mask[trousers] = 255
    prediction = ImagePrediction(LIT, matte, object_mask, np.ones((9, 16), np.float32))
    labels = targets.label_frame(image, plate, prediction, prediction, np.zeros(SIZE[::-1], bool))
    np.testing.assert_array_equal(labels.target[trousers], image[trousers])
    assert labels.valid_mask[trousers].all()
    assert not labels.matte[trousers].any()
    assert not labels.surface_mask[trousers].any()
    assert labels.surface_mask[shadow].mean() > 0.95
    assert labels.valid_mask[shadow].mean() < 0.05


def test_exhausted_budget_analyzes_a_minimal_even_subset_of_the_largest_scene(teacher):
    scenes = [
        [SampledFrame(LIT[:64, :64], name, index) for index in range(count)] for name, count in [("a", 8), ("b", 64)]
    ]
    (frames,) = analyze_scenes(scenes, teacher, TimeBudget(0), lambda: None)
    assert [(item.frame.source, item.frame.time) for item in frames] == [("b", time) for time in (0, 8, 16, 32, 40, 48)]


def test_dark_surface_is_told_from_a_static_shadow_by_whether_passing_shadows_darken_it():
    stain, static_shadow = np.s_[40:70, 40:80], np.s_[40:70, 170:210]
    static_mask, frames = np.zeros(SIZE[::-1], np.float32), []
    static_mask[static_shadow] = 1
    stained = LIT.copy()
    stained[stain] //= 2
    for top in (0, 25, 80, 100, 110):
        mask = static_mask.copy()
        mask[top : top + 60 if top == 25 else top + 20] = 1
        matte = (255 * mask).astype(np.uint8)
        matte[stain] = 255
        frame = SampledFrame(synthetic_scenes.apply_shadow(stained, mask), "", None)
        frames.append(TeacherPrediction(frame, None, ImagePrediction(LIT, matte, 0 * matte, None)))
    background = synthetic_scenes.apply_shadow(stained, static_mask) / np.float32(255)
    regions = find_static_regions(frames, np.ones((len(frames), 3), np.float32), background)
    assert regions.dark_surfaces[stain].all()
    assert regions.shadows[static_shadow].all()
    known_mask = create_stored_plate(background, regions, np.ones((9, 16), np.float32))[3]
    assert known_mask[stain].all()
    assert not known_mask[static_shadow].any()


def test_stored_plate_does_not_show_a_person_who_stands_still():
    person, background = np.s_[30:110, 40:70], LIT / np.float32(255)
    empty_mask, object_mask = np.zeros((2, *SIZE[::-1]), bool)
    background[person], object_mask[person] = (1, 0, 0), True
    plate = create_stored_plate(background, StaticRegions(empty_mask, empty_mask, object_mask), np.ones((9, 16)))
    assert not plate[3][person].any()
    assert plate[:3].transpose(1, 2, 0)[person].mean((0, 1)) == pytest.approx(LIT.mean((0, 1)), abs=30)
