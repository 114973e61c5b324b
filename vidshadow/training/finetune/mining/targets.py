"""Derives each frame's shadow-free target from all frames of its scene."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.training.batch import to_uint8
from vidshadow.training.finetune.imaging import (
    CHANGE_RANGE,
    LOG_OFFSET,
    MAX_TINT_RATIO,
    compute_attenuation,
    compute_channel_max,
    compute_luma,
    compute_tint_ratio,
    dilate_mask,
    downsample_area,
    erode_mask,
    linear_step,
    match_textures,
    resize_like,
    to_float,
)
from vidshadow.training.finetune.inference import ImagePrediction, predict_image
from vidshadow.training.finetune.mining.scenes import SampledFrame
from vidshadow.training.finetune.mining.static_regions import create_stored_plate, find_static_regions
from vidshadow.training.finetune.mining.teacher import OBJECT_THRESHOLD, Teacher, TeacherPrediction
from vidshadow.training.finetune.plate import STATISTICS_STRIDE, assemble_plate, estimate_exposures

WALL_OBJECT_THRESHOLD = 0.7
"""The object mask spills onto a caster's shadow on a wall, and no foot is at risk there."""

WIDE_OBJECT_THRESHOLD = 0.5
FOREIGN_OBJECT_THRESHOLD = 0.25
CONFIDENT_OBJECT_THRESHOLD = 0.85
"""The object probability that overrules a matte. A deep shadow can have a lower one."""

MAX_NARROW_COVERAGE = 0.75
"""Of a row of 41 working pixels."""

FOOT_MARGIN = 3
MIN_UNRECOGNIZED_ATTENUATION = 0.25
MAX_GROWTH_STEPS = 20
MAX_UNEXPLAINED_FRACTION, MAX_NEVER_LIT_FRACTION = 0.12, 0.02
"""Of the pixels: those that differ from the plate and are no shadow or object, and those without a target."""


class MinedSample(NamedTuple):
    """One frame and its labels. Images are (H, W, 3) uint8 and masks (H, W) uint8."""

    image: np.ndarray
    target: np.ndarray
    matte: np.ndarray
    valid_mask: np.ndarray
    """Where `target` and `matte` are known."""
    surface_mask: np.ndarray
    """Where the frame shows the plate's surface, lit or shadowed, and no moving object."""
    object_mask: np.ndarray
    """1 or 0 where the comparison with the plate decides it, else the teacher's probability."""
    exposure: np.ndarray
    """(3,) gain against the plate."""
    features: np.ndarray
    ground_probability: np.ndarray
    """The teacher's, per patch."""


class FrameLabels(NamedTuple):
    """The fields of MinedSample with the same names, as floats."""

    target: np.ndarray
    matte: np.ndarray
    valid_mask: np.ndarray
    surface_mask: np.ndarray
    object_mask: np.ndarray


@dataclass(frozen=True)
class MinedScene:
    frames: list[SampledFrame]
    teacher_object_masks: list[np.ndarray]
    """Per frame, uint8. No mined label enters them, so validation may use them."""
    samples: list[MinedSample]
    plate: MinedSample
    """The scene without any shadow."""
    background: np.ndarray
    """The float image that the engine's background model converges to. It includes static shadows."""
    stored_plate: np.ndarray
    """`background` as `create_initial_state` takes it. Static shadows and objects are unknown."""
    moving_shadows: np.ndarray
    """(N, H / 8, W / 8): each frame's shadow coverage on pixels that other frames show lit."""

    @property
    def is_video(self) -> bool:
        return any(frame.time is not None for frame in self.frames)

    @cached_property
    def is_timelapse(self) -> bool:
        """Whether one plate cannot stand for the scene: the light itself changes, or much of it is never lit."""
        pairs = zip(self.samples, self.teacher_object_masks, strict=True)
        unexplained = np.mean([(np.maximum(sample.surface_mask, objects) < 128).mean() for sample, objects in pairs])
        never_lit = (self.plate.valid_mask == 0).mean()
        return bool(unexplained > MAX_UNEXPLAINED_FRACTION or never_lit > MAX_NEVER_LIT_FRACTION)


def mine_scene(frames: list[TeacherPrediction], teacher: Teacher, report_progress: Callable[[], None]) -> MinedScene:
    """Label the registered `frames` of one scene."""
    images = [frame.frame.image for frame in frames]
    ground_probabilities = np.stack([frame.prediction.ground_probability for frame in frames])
    # A patch that is ground in most frames but not in this one is occluded. Format 1 weights have no other object cue.
    occlusions = linear_step(np.quantile(ground_probabilities, 0.8, 0) - ground_probabilities, 0.25, 0.6)
    relit_images, weights = zip(*map(_prepare_plate_input, frames, occlusions), strict=True)
    exposures = estimate_exposures(images, relit_images)
    plate, background = (assemble_plate(stack, exposures, np.stack(weights)) for stack in (relit_images, images))
    static_regions = find_static_regions(frames, exposures, background)
    plate += (background - plate) * cv2.blur(static_regions.dark_surfaces.astype(np.float32), (3, 3))[..., None]

    samples, moving_shadows = [], []
    for frame, exposure, occlusion in zip(frames, exposures, occlusions, strict=True):
        image, exposed_plate = to_float(frame.frame.image), (plate * exposure).clip(0, 1)
        guided = predict_image(teacher.generator, frame.frame.image, frame.features, exposed_plate)
        is_occluded = resize_like(occlusion * (frame.prediction.ground_probability < 0.15), image) > 0.8
        labels = label_frame(image, exposed_plate, frame.prediction, guided, is_occluded)
        uint8_labels = (to_uint8(label) for label in labels)
        sample = MinedSample._make(
            [frame.frame.image, *uint8_labels, exposure, frame.features, guided.ground_probability]
        )
        report_progress()
        samples.append(sample)
        attenuation = compute_attenuation(image, background * exposure)[0]
        coverage = linear_step(attenuation, CHANGE_RANGE[1], 2 * CHANGE_RANGE[1]) * to_float(sample.surface_mask)
        moving_shadows.append(downsample_area(coverage, 8))
    # A pixel without a label in most frames is never lit, so the plate is no target there either.
    is_valid = np.mean([sample.valid_mask > 0 for sample in samples], 0) > 0.5
    plate_sample = create_shadow_free_sample(to_uint8(plate), teacher)._replace(valid_mask=to_uint8(is_valid))
    static_regions = static_regions._replace(shadows=static_regions.shadows | dilate_mask(~is_valid, 2))
    stored_plate = create_stored_plate(background, static_regions, plate_sample.ground_probability)
    return MinedScene(
        frames=[frame.frame for frame in frames],
        teacher_object_masks=[frame.prediction.object_mask for frame in frames],
        samples=samples,
        plate=plate_sample,
        background=background,
        stored_plate=stored_plate,
        moving_shadows=np.stack(moving_shadows),
    )


def create_shadow_free_sample(image: np.ndarray, teacher: Teacher) -> MinedSample:
    """Return the sample whose target is the uint8 `image` itself."""
    features, full_mask = teacher.extract_features(image), np.full(image.shape[:2], 255, np.uint8)
    prediction = predict_image(teacher.generator, image, features)
    return MinedSample(
        image=image,
        target=image,
        matte=0 * full_mask,
        valid_mask=full_mask,
        surface_mask=full_mask,
        object_mask=prediction.object_mask,
        exposure=np.ones(3, np.float32),
        features=features,
        ground_probability=prediction.ground_probability,
    )


def _prepare_plate_input(frame: TeacherPrediction, occlusion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame's uint8 contribution to the plate, and its weight per pixel.

    Relit pixels are estimates, and objects hide the surface, so each counts only where few frames offer better. An
    object keeps its own pixels: otherwise a parked car that the teacher brightens would be faded in the plate too.
    """
    object_probability = to_float(frame.prediction.object_mask)
    is_object = object_probability > OBJECT_THRESHOLD
    relit = np.where(
        (object_probability > CONFIDENT_OBJECT_THRESHOLD)[..., None], frame.frame.image, frame.prediction.relit
    )
    matte, object_coverage = (
        downsample_area(array, STATISTICS_STRIDE)
        for array in (to_float(frame.prediction.matte), dilate_mask(is_object, 2).astype(np.float32))
    )
    occlusion = resize_like(cv2.dilate(occlusion, np.ones((3, 3))), matte)
    return relit, ((1 - matte) ** 4 + 0.08) * (1.01 - np.maximum(occlusion, object_coverage))


def label_frame(
    image: np.ndarray,
    plate: np.ndarray,
    unguided: ImagePrediction,
    guided: ImagePrediction,
    is_occluded: np.ndarray,
) -> FrameLabels:
    """Label the float `image` by comparing it with `plate`, which has the same exposure.

    `unguided` and `guided` are the teacher's predictions without and with `plate`. A pixel is one of:
    a shadow, whose target is the plate; an object or a lit pixel, whose target is itself; a darker pixel with the
    plate's texture that the teacher does not recognize, which only the two-branch loss supervises; or ambiguous, and
    then its target is the teacher's output, so that tuning does not move it. A pixel that no frame shows lit, and that
    the teacher does not relight, has no target.
    """
    predicted_matte = to_float(np.maximum(unguided.matte, guided.matte))
    object_probability = to_float(np.maximum(unguided.object_mask, guided.object_mask))
    attenuation, channel_attenuation = compute_attenuation(image, plate)
    change = linear_step(compute_channel_max(np.abs(channel_attenuation)), *CHANGE_RANGE)
    texture_matches = match_textures(image, plate)
    shadow_score = _score_shadow(predicted_matte, attenuation, channel_attenuation)

    # The object mask is no veto on a static object: a shadow that crosses one leaves its texture.
    is_wall = resize_like(cv2.dilate(guided.ground_probability, np.ones((3, 1))), image) < 0.3
    is_narrow = cv2.dilate(cv2.blur(object_probability, (41, 1)), np.ones((25, 25))) < MAX_NARROW_COVERAGE
    threshold = np.select([is_wall, is_narrow], [WALL_OBJECT_THRESHOLD, OBJECT_THRESHOLD], WIDE_OBJECT_THRESHOLD)
    may_be_object = (object_probability > threshold) & ~erode_mask(texture_matches, 1)
    is_object = may_be_object & ((object_probability > CONFIDENT_OBJECT_THRESHOLD) | (predicted_matte < 0.5))
    # The teacher takes soles for shadow. Below a wide object, the same margin would be most of a vehicle's shadow.
    extended = cv2.dilate(object_probability, np.ones((FOOT_MARGIN + 1, 3)), anchor=(1, FOOT_MARGIN))
    is_foot = is_narrow & (extended > FOREIGN_OBJECT_THRESHOLD) & ~is_wall & ~erode_mask(texture_matches, 1)
    is_near_object = may_be_object | (dilate_mask(may_be_object, 1) & is_narrow) | is_foot
    # A region far darker than the shadows around it may be a shoe or a tire.
    umbra = ((shadow_score > 0.5) & (attenuation > CHANGE_RANGE[1]) & ~is_object).astype(np.float32)
    local_attenuation = cv2.blur(attenuation * umbra, (41, 41)) / (cv2.blur(umbra, (41, 41)) + 1e-6)
    is_outlier = is_occluded | (attenuation > 1.5 * local_attenuation + CHANGE_RANGE[0])
    is_shadow = (shadow_score > 0.5) & ~is_near_object & ~(is_outlier & (predicted_matte < 0.9) & ~texture_matches)

    is_plausible = (attenuation > CHANGE_RANGE[0]) & (
        compute_tint_ratio(attenuation, channel_attenuation) < MAX_TINT_RATIO
    )
    is_plausible &= ~is_near_object & ~is_shadow
    # A shadow's edge breaks the correlation, so the region grows from its interior by the window's radius.
    seeds = erode_mask(is_plausible & texture_matches & (attenuation > MIN_UNRECOGNIZED_ATTENUATION), 1)
    is_unrecognized = dilate_mask(seeds, 6) & is_plausible
    # What has changed and is no shadow is an object, even where the teacher is unsure of it.
    is_likely = object_probability > np.where(is_narrow, FOREIGN_OBJECT_THRESHOLD, WIDE_OBJECT_THRESHOLD)
    is_suspect = is_foot | (is_likely & (predicted_matte < 0.5))
    is_foreign = is_suspect & (change > 0.5) & ~is_shadow & ~is_unrecognized
    is_object |= is_foreign
    is_unshadowed = is_object | ((shadow_score < 0.1) & ((predicted_matte < 0.15) | (change == 0)))
    is_ambiguous = ~is_shadow & ~is_unshadowed

    deficit = (1 - (compute_luma(image) + LOG_OFFSET) / (compute_luma(plate) + LOG_OFFSET)) * is_shadow
    umbra_deficit = cv2.blur(cv2.dilate(cv2.blur(deficit, (3, 3)), np.ones((31, 31))), (15, 15))
    matte = (cv2.GaussianBlur(deficit, (0, 0), 0.5) / np.maximum(0.9 * umbra_deficit, 0.2)).clip(0, 1) * ~is_object
    matte = np.where(is_ambiguous, to_float(guided.matte), matte)
    target = np.where(is_shadow[..., None], plate, np.where(is_ambiguous[..., None], to_float(guided.relit), image))
    is_shadowed_surface = is_shadow | is_unrecognized
    surface_mask = np.maximum(is_shadowed_surface, cv2.erode(1 - change * ~is_shadowed_surface, np.ones((3, 3))))
    umbra_mask = is_shadowed_surface & (attenuation > MIN_UNRECOGNIZED_ATTENUATION)
    is_never_lit = _grow_by_color(image, umbra_mask, (change < 0.5) & (object_probability < OBJECT_THRESHOLD))
    valid_mask = ~is_unrecognized & ~(is_never_lit & ~is_shadow)
    is_background = umbra_mask | ((change == 0) & (object_probability < OBJECT_THRESHOLD))
    object_mask = np.maximum(object_probability * ~is_background, is_foreign)
    return FrameLabels(target, matte, valid_mask.astype(np.float32), surface_mask, object_mask)


def _grow_by_color(image: np.ndarray, seeds: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the `candidates` that connect to `seeds` through pixels with the color of the seed that they start from.

    A shadow that continues, with no edge, into pixels that equal the plate is a shadow in the plate too.
    """
    log_colors = np.log(cv2.blur(downsample_area(image, 4), (3, 3)) + LOG_OFFSET)
    is_seed = erode_mask(downsample_area(seeds.astype(np.float32), 4) > 0.9, 1)
    is_allowed = downsample_area((seeds | dilate_mask(candidates, 4)).astype(np.float32), 4) > 0.5
    # The padding stops growth from wrapping around the borders.
    log_colors, is_allowed = np.pad(log_colors, ((1, 1), (1, 1), (0, 0))), np.pad(is_allowed, 1)
    is_reached, seed_colors = np.pad(is_seed, 1), log_colors.copy()
    for _ in range(MAX_GROWTH_STEPS):
        reached_count = is_reached.sum()
        for axis, shift in ((0, 1), (0, -1), (1, 1), (1, -1)):
            neighbor_colors = np.roll(seed_colors, shift, axis)
            is_similar = compute_channel_max(np.abs(log_colors - neighbor_colors)) < CHANGE_RANGE[1]
            is_added = np.roll(is_reached, shift, axis) & ~is_reached & is_allowed & is_similar
            seed_colors[is_added], is_reached = neighbor_colors[is_added], is_reached | is_added
        if is_reached.sum() == reached_count:
            break
    grown = is_reached[1:-1, 1:-1] & (downsample_area(candidates.astype(np.float32), 4) > 0.9)
    return dilate_mask(resize_like(grown.astype(np.float32), image) > 0.5, 4) & ~seeds


def _score_shadow(matte: np.ndarray, attenuation: np.ndarray, channel_attenuation: np.ndarray) -> np.ndarray:
    """Return, in 0..1, where the teacher's `matte` and the attenuation against the plate agree on a shadow.

    A weak matte suffices where the attenuation has the color of the confident shadows' and is not much deeper.
    """
    score = linear_step(matte, 0.3, 0.7) * (attenuation > 0)
    confident = score * (attenuation > CHANGE_RANGE[1])
    if confident.sum() >= 4:
        direction = np.einsum("hwc,hw->c", channel_attenuation, confident) / confident.sum()
        depth = np.einsum("hwc,c->hw", channel_attenuation, direction / (direction @ direction))
        color_error = compute_channel_max(np.abs(channel_attenuation - depth[..., None] * direction))
        hint = linear_step(matte, 0.02, 0.1) * linear_step(depth, 1.6, 1.25) * linear_step(color_error, 0.25, 0.12)
        score = np.maximum(score, hint)
    # A penumbra is too faint for either test, but adjoins pixels that passed one.
    adjoins_umbra = cv2.dilate(linear_step(score, 0.5, 0.8) * (attenuation > CHANGE_RANGE[1]), np.ones((7, 7)))
    is_faint = linear_step(attenuation, 2 * CHANGE_RANGE[1], CHANGE_RANGE[1]) * (attenuation > -CHANGE_RANGE[0])
    return np.maximum(score, adjoins_umbra * is_faint)
