"""Measures shadow removal and damage on held-out frames.

The regions come from the raw frames' temporal statistics and from drawn probes. No mined target, matte or plate
enters them, so a mistake that training has learned from the targets is not rewarded here. The teacher's object mask
is used only to count more pixels as objects, and its matte only to leave out static shadows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vidshadow.training.finetune.imaging import (
    CHANGE_RANGE,
    MAX_TINT_RATIO,
    compute_attenuation,
    compute_channel_max,
    compute_luma,
    compute_tint_ratio,
    dilate_mask,
    erode_mask,
    match_textures,
    to_float,
)
from vidshadow.training.finetune.mining.pairs import ScenePairSampler
from vidshadow.training.finetune.mining.targets import MinedSample
from vidshadow.training.finetune.plate import assemble_plate
from vidshadow.training.finetune.validation.probes import ProbeImage, insert_probes
from vidshadow.training.finetune.validation.verdict import ValidationMetrics

type Relighter = Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]
"""`relight_image` with its networks bound."""

DAMAGE_THRESHOLD_LEVELS = 20
MIN_CASE_COUNT = 3
"""With fewer held-out frames than this, frames are repeated with other probes."""

MIN_OBJECT_FRACTION = 0.01
"""Object damage is relative to at least this fraction of the pixels, so a few misclassified ones cannot dominate it."""

SHADOW_ATTENUATION_RANGE = 0.2, 1.8


class RegionMasks(NamedTuple):
    shadow: np.ndarray
    objects: np.ndarray
    lit: np.ndarray


class ValidationCase(NamedTuple):
    sample: MinedSample
    background: np.ndarray
    """The float composite of the raw frames, at this frame's exposure."""
    learned_plate: np.ndarray | None
    """Stands for the plate that the engine has learned some time into a video, whatever the weights."""
    is_after_cut: bool
    """Whether the engine has no plate at all."""
    regions: RegionMasks
    probes: ProbeImage
    probe_features: np.ndarray


class ValidationResult(NamedTuple):
    metrics: ValidationMetrics
    target_error: float
    """The mean absolute error from the mined targets, in levels. It is reported, and decides nothing."""
    outputs: list[np.ndarray]
    probe_outputs: list[np.ndarray]


def create_validation_cases(
    samplers: list[ScenePairSampler], max_count: int, extract_features: Callable[[np.ndarray], np.ndarray]
) -> list[ValidationCase]:
    """Return between MIN_CASE_COUNT and `max_count` cases, evenly spread over the scenes' held-out frames."""
    held_out = [(scene_index, index) for scene_index, s in enumerate(samplers) for index in s.held_out_indices]
    count = max(min(len(held_out), max_count), MIN_CASE_COUNT)
    backgrounds: dict[int, np.ndarray] = {}
    rng, cases = np.random.default_rng(0), []
    for case_index in range(count):
        scene_index, index = held_out[case_index * len(held_out) // count]
        scene = samplers[scene_index].scene
        if scene_index not in backgrounds:
            exposures = np.stack([sample.exposure for sample in scene.samples])
            backgrounds[scene_index] = assemble_plate([frame.image for frame in scene.frames], exposures)
        sample = scene.samples[index]
        background = (backgrounds[scene_index] * sample.exposure).clip(0, 1)
        predicted_objects = scene.teacher_object_masks[index] > 127
        regions = classify_regions(to_float(sample.image), background, predicted_objects)
        # In a static shadow the background is no reference: a correct output is brighter, and so is swaying dapple.
        is_reference = scene.stored_plate[3] > 127
        regions = RegionMasks(
            regions.shadow & is_reference, regions.objects & (is_reference | predicted_objects), regions.lit
        )
        probes = insert_probes(rng, sample.image, regions.lit)
        # Of four video cases, two are late in a shot, one is a first frame and one follows a cut.
        has_learned = scene.is_video and not scene.is_timelapse and case_index % 2 == 0
        learned_plate = scene.stored_plate if has_learned else None
        is_after_cut, features = scene.is_video and case_index % 4 == 3, extract_features(probes.image)
        cases.append(ValidationCase(sample, background, learned_plate, is_after_cut, regions, probes, features))
    return cases


def classify_regions(image: np.ndarray, background: np.ndarray, predicted_objects: np.ndarray) -> RegionMasks:
    """Classify pixels by their ratio to `background`. A shadow darkens and barely tints; other changes are objects."""
    attenuation, channel_attenuation = compute_attenuation(image, background)
    change = compute_channel_max(np.abs(channel_attenuation))
    tint_ratio = compute_tint_ratio(attenuation, channel_attenuation)
    is_darker = (attenuation > SHADOW_ATTENUATION_RANGE[0]) & (attenuation < SHADOW_ATTENUATION_RANGE[1])
    keeps_texture = dilate_mask(erode_mask(is_darker & match_textures(image, background), 1), 3)
    is_foreign = predicted_objects | (attenuation < -CHANGE_RANGE[1]) | (tint_ratio > MAX_TINT_RATIO)
    is_object = (change > CHANGE_RANGE[1]) & is_foreign & ~keeps_texture
    is_shadow = is_darker & ((tint_ratio < 1) | keeps_texture) & ~dilate_mask(is_object | predicted_objects, 2)
    is_unchanged, luma = erode_mask(change < CHANGE_RANGE[0], 1), compute_luma(background)
    return RegionMasks(is_shadow, erode_mask(is_object, 1), is_unchanged & (luma >= np.median(luma)))


def evaluate_weights(
    relight: Relighter, stored_plate: np.ndarray | None, cases: list[ValidationCase]
) -> ValidationResult:
    """Relight each case with and without its probes, and pool the metrics over all pixels."""
    outputs, probe_outputs, target_errors = [], [], []
    sums = {name: np.zeros(2) for name in ("shadow_left", "objects", "probes", "contact", "lit")}
    for case in cases:
        sample, regions, probes = case.sample, case.regions, case.probes
        plate = None if case.is_after_cut else stored_plate if case.learned_plate is None else case.learned_plate
        outputs.append(relight(sample.image, sample.features, plate))
        probe_outputs.append(relight(probes.image, case.probe_features, plate))
        sums["shadow_left"] += [
            np.abs(to_float(image[regions.shadow]) - case.background[regions.shadow]).sum()
            for image in (outputs[-1], sample.image)
        ]
        change = _compute_luma_change(sample.image, outputs[-1])
        probe_change = _compute_luma_change(probes.image, probe_outputs[-1])
        for name, values in (
            ("lit", change[regions.lit]),
            ("objects", change[regions.objects] > DAMAGE_THRESHOLD_LEVELS),
            ("probes", probe_change[probes.object_mask] > DAMAGE_THRESHOLD_LEVELS),
            ("contact", probe_change[probes.contact_mask] > DAMAGE_THRESHOLD_LEVELS),
        ):
            sums[name] += values.sum(), values.size
        target_errors.append((np.abs(outputs[-1] - sample.target.astype(int)).mean(2) * (sample.valid_mask > 0)).mean())
    sums["objects"][1] = max(sums["objects"][1], MIN_OBJECT_FRACTION * sum(case.regions.lit.size for case in cases))
    means = {name: float(total / max(count, 1e-6)) for name, (total, count) in sums.items()}
    metrics = ValidationMetrics(
        shadow_removed=100 * (1 - means["shadow_left"]) if sums["shadow_left"][1] else 0,
        object_damage=100 * means["objects"],
        probe_damage=100 * means["probes"],
        contact_damage=100 * means["contact"],
        lit_change=means["lit"],
    )
    return ValidationResult(metrics, float(np.mean(target_errors)), outputs, probe_outputs)


def _compute_luma_change(image: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Return the absolute luma difference of two uint8 images, in levels."""
    return np.abs(compute_luma(output.astype(np.float32) - image))
