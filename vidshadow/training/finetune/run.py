"""The stages of `vidshadow finetune`: sampling, mining, tuning with validation, and the report."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, check_output, translate_write_errors
from vidshadow.models.weights import find_weights, get_context_weights, read_metadata, read_scene_plate, save_generator
from vidshadow.training.features import FeatureExtractor
from vidshadow.training.finetune import sampling
from vidshadow.training.finetune.budget import TimeBudget, use_single_thread
from vidshadow.training.finetune.mining.pairs import MIN_LIGHTING_CHANGE, MinedDataset, ScenePairSampler
from vidshadow.training.finetune.mining.scenes import SampledFrame, split_into_scenes
from vidshadow.training.finetune.mining.targets import mine_scene
from vidshadow.training.finetune.mining.teacher import Teacher, analyze_scenes
from vidshadow.training.finetune.report import render_finetune_report
from vidshadow.training.finetune.tuning import ValidatedTuner
from vidshadow.training.finetune.validation.metrics import create_validation_cases
from vidshadow.training.finetune.validation.verdict import Verdict
from vidshadow.training.recipe import Recipe
from vidshadow.training.trainer import Trainer, select_supported_terms

log = logging.getLogger(__name__)

FRAMES_PER_MINUTE = 60
FRAME_COUNT_RANGE = 24, 200
MAX_REFERENCE_COUNT = 24
MAX_VALIDATION_CASES = 12
FRAMES_PER_VALIDATION_CASE = 6

SAMPLING_TIME_FRACTION = 0.15
ANALYSIS_TIME_FRACTION = 0.17
"""Of the time that remains when each stage starts. Labelling then takes about as long as the analysis did."""

RECORDING_ADVICE = "record with a fixed camera while shadows move, as people or a hand pass or the sun moves"


@dataclass(frozen=True)
class FinetuneResult:
    """The fields are those of the JSON summary, which docs/finetune.md describes."""

    verdict: Verdict
    output: str
    report: str
    scenes: int
    pictures: int
    steps: int
    seconds: float
    error_before: float
    error_after: float
    history: list[dict[str, float]]


def finetune(
    footage: list[str],
    output_path: Path,
    *,
    minutes: float = 3,
    weights: str | None = None,
    recipe: str | Path = "finetune",
    references: list[Path] | None = None,
    record_seconds: float | None = None,
    backbone_directory: Path | None = None,
    overwrite: bool = False,
    progress: Callable[[int, float], None] | None = None,
    start_time: float | None = None,
) -> FinetuneResult:
    """Write tuned weights to `output_path` if they pass validation, else the initial weights, and a report beside them.

    `minutes` counts from `start_time`, a value of `time.monotonic` that defaults to now. It excludes recording and
    the encoder's one-time download. `progress` receives the step count and the fraction of the budget that is used.
    """
    if not 0 < minutes < 1e6:
        raise VidshadowError(f"minutes must be above 0 and below 1000000, not {minutes:g}")
    if output_path.suffix != ".safetensors":
        raise VidshadowError(f"the output's name must end in .safetensors, not {output_path.name}")
    budget, report_path = TimeBudget(60 * minutes, start_time), output_path.with_suffix(".html")
    initial_weights = find_weights(weights)
    for path in (output_path, report_path):
        check_output(path, initial_weights, Path(weights or initial_weights), overwrite=overwrite)
    with atomic_write(report_path, overwrite=overwrite) as temporary_report_path, use_single_thread() as thread_count:
        torch.set_flush_denormal(True)
        trainer = Trainer(_load_recipe(recipe, initial_weights), initial_weights)

        def report_progress() -> None:
            if progress:
                progress(trainer.step, min(budget.elapsed_seconds / budget.seconds, 1))

        frame_count = int(np.clip(round(minutes * FRAMES_PER_MINUTE), *FRAME_COUNT_RANGE))
        reference_images = sampling.read_references(
            references or [], MAX_REFERENCE_COUNT, budget.allocate_fraction(0.05)
        )
        frames = sampling.sample_footage(
            footage, frame_count, record_seconds, budget, SAMPLING_TIME_FRACTION, report_progress
        )
        with budget.pause_clock():
            extractor = FeatureExtractor(backbone_directory, thread_count)
        teacher = Teacher(get_context_weights(initial_weights), extractor)
        samplers = _mine_footage(frames, reference_images, teacher, budget, report_progress)
        frame_count = sum(len(sampler.scene.samples) for sampler in samplers)
        log.info("Tuning on %d frames of %d scene(s); Ctrl-C stops early", frame_count, len(samplers))

        case_count = min(frame_count // FRAMES_PER_VALIDATION_CASE, MAX_VALIDATION_CASES)
        cases = create_validation_cases(samplers, case_count, extractor)
        reduction = int(trainer.generator.get_metadata().get("reduction", 1))
        uses_critic = bool(trainer.recipe.loss_weights.get("adversarial"))
        dataset = MinedDataset(samplers, trainer.recipe.seed, reduction, uses_critic=uses_critic)
        initial_plate = read_scene_plate(initial_weights)
        main_scene = max((sampler.scene for sampler in samplers), key=lambda scene: len(scene.samples))
        tuned_plate = None if main_scene.is_timelapse else main_scene.stored_plate
        tuner = ValidatedTuner(trainer, teacher, cases, initial_plate, tuned_plate)
        verdict = tuner.run(dataset.load_batch, budget, thread_count, report_progress)

        scene_plate = tuned_plate if verdict.use_weights else initial_plate
        save_generator(trainer.generator, output_path, scene_plate=scene_plate, overwrite=overwrite)
        before, after = tuner.initial_result, tuner.final_result
        page = render_finetune_report(output_path.name, verdict, cases, before, after, trainer.history, samplers)
        with translate_write_errors(report_path):
            temporary_report_path.write_text(page, "utf-8", "replace")
    return FinetuneResult(
        verdict=verdict,
        output=str(output_path),
        report=str(report_path),
        scenes=len(samplers),
        pictures=frame_count,
        steps=trainer.step,
        seconds=budget.elapsed_seconds,
        error_before=before.target_error,
        error_after=(after if verdict.use_weights else before).target_error,
        history=trainer.history,
    )


def _load_recipe(source: str | Path, initial_weights: Path) -> Recipe:
    """Read the recipe, without the terms that the architecture of `initial_weights` does not support."""
    recipe = Recipe.read(source)
    names = select_supported_terms(list(recipe.loss_weights), read_metadata(initial_weights)["architecture"])
    return recipe.apply_overrides(loss_weights={name: recipe.loss_weights[name] for name in names})


def _mine_footage(
    frames: list[SampledFrame],
    reference_images: list[np.ndarray],
    teacher: Teacher,
    budget: TimeBudget,
    report_progress: Callable[[], None],
) -> list[ScenePairSampler]:
    """Return a sampler for each scene whose lighting changes. Raise VidshadowError if there is none."""
    scenes = split_into_scenes(frames)
    if not scenes:
        raise VidshadowError(f"the camera is never stationary for two seconds or three photos: {RECORDING_ADVICE}")
    analyzed_scenes = analyze_scenes(scenes, teacher, budget.allocate_fraction(ANALYSIS_TIME_FRACTION), report_progress)
    samplers = [
        ScenePairSampler(mine_scene(scene, teacher, report_progress), teacher, reference_images)
        for scene in analyzed_scenes
    ]
    samplers = [sampler for sampler in samplers if sampler.lighting_changes.max() >= MIN_LIGHTING_CHANGE]
    if not samplers:
        analyzed_count = sum(map(len, analyzed_scenes))
        advice = (
            RECORDING_ADVICE if analyzed_count == sum(map(len, scenes)) else f"raise --minutes, or {RECORDING_ADVICE}"
        )
        raise VidshadowError(f"the lighting never changes in the {analyzed_count} frames analyzed: {advice}")
    return samplers
