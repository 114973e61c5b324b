"""Trains within a time budget, and keeps the best weights that pass validation."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from vidshadow.engine.step import Step
from vidshadow.models.registry import ARCHITECTURES
from vidshadow.training.batch import BatchLoader
from vidshadow.training.curves import average_metrics
from vidshadow.training.finetune.budget import ThreadCountSelector, TimeBudget
from vidshadow.training.finetune.inference import relight_image
from vidshadow.training.finetune.mining.teacher import Teacher
from vidshadow.training.finetune.validation.metrics import ValidationCase, ValidationResult, evaluate_weights
from vidshadow.training.finetune.validation.verdict import MIN_STEP_COUNT, Verdict, decide_verdict
from vidshadow.training.trainer import Trainer

VALIDATION_COUNT = 6
INTERPOLATION_FRACTIONS = 0.7, 0.4
"""If the final weights cause damage, these fractions of their difference from the initial weights are tried in turn."""

TARGET_ERROR_KEY = "error kept aside"
"""A field of `history` in the JSON summary."""


class ValidatedTuner:
    """After `run`, `trainer.generator` holds weights that passed validation, or else the initial weights."""

    def __init__(
        self,
        trainer: Trainer,
        teacher: Teacher,
        cases: list[ValidationCase],
        initial_plate: np.ndarray | None,
        tuned_plate: np.ndarray | None,
    ) -> None:
        """The plates are those that the initial weights hold, and that the tuned ones will."""
        self._trainer, self._cases, self._tuned_plate = trainer, cases, tuned_plate
        has_head = ARCHITECTURES[trainer.generator.architecture].has_context_head
        head_owner = trainer.generator if has_head else copy.deepcopy(teacher.generator).to(trainer.device)
        step = Step(trainer.generator).to(trainer.device)
        self._relight = partial(relight_image, step, head_owner.get_submodule("head"))
        self._initial_state = self._best_state = copy.deepcopy(trainer.generator.state_dict())
        self._validation_seconds = 0.0
        self.initial_result = self._evaluate_weights(initial_plate)
        self.final_result = self.initial_result
        """Of the best weights that passed, or without any of the last weights that were trained."""
        self._has_passed = False
        self._append_history(self.initial_result, [])

    def run(
        self, load_batch: BatchLoader, budget: TimeBudget, max_thread_count: int, report_progress: Callable[[], None]
    ) -> Verdict:
        """Train until `budget` or the recipe's `steps` is used up, or until KeyboardInterrupt."""
        trainer, start_seconds = self._trainer, budget.elapsed_seconds
        recent_losses: list[dict[str, float]] = []

        def get_progress(step: int) -> float:
            # Reserve the final validation, one interpolation and the report, at the latest validation's speed.
            training_seconds = budget.seconds - start_seconds - 2.5 * self._validation_seconds
            time_fraction = (budget.elapsed_seconds - start_seconds) / training_seconds if training_seconds > 0 else 1
            return max(time_fraction, step / trainer.recipe.steps if trainer.recipe.steps else 0)

        thread_selector, validation_index = ThreadCountSelector(max_thread_count), 1
        with suppress(KeyboardInterrupt), closing(trainer.iter_steps(load_batch, get_progress)) as steps:
            step_start_time = time.monotonic()
            for losses in steps:
                thread_selector.record_duration(time.monotonic() - step_start_time)
                if not all(map(math.isfinite, losses.values())):
                    break
                recent_losses.append(losses)
                report_progress()
                scheduled_count = get_progress(trainer.step) * VALIDATION_COUNT
                if validation_index <= scheduled_count < VALIDATION_COUNT - 0.5 and trainer.step >= MIN_STEP_COUNT:
                    validation_index = int(scheduled_count) + 1
                    torch.set_num_threads(1)
                    self._validate_training_state(recent_losses)
                    thread_selector.apply_thread_count()
                step_start_time = time.monotonic()
        torch.set_num_threads(1)
        with suppress(KeyboardInterrupt):
            if trainer.step and self._validate_training_state(recent_losses).outcome == "damage":
                self._try_interpolations(budget)
        trainer.generator.load_state_dict(self._best_state)
        return self._judge_result(self.final_result)

    def _validate_training_state(self, recent_losses: list[dict[str, float]]) -> Verdict:
        result = self._evaluate_weights(self._tuned_plate)
        self._append_history(result, recent_losses)
        recent_losses.clear()
        if not self._has_passed:
            self.final_result = result
        return self._keep_if_best(result)

    def _try_interpolations(self, budget: TimeBudget) -> None:
        tuned_state = copy.deepcopy(self._trainer.generator.state_dict())
        for fraction in INTERPOLATION_FRACTIONS:
            if budget.is_exhausted:
                return
            self._trainer.generator.load_state_dict(
                {
                    name: initial.lerp(tuned_state[name], fraction) if initial.is_floating_point() else initial
                    for name, initial in self._initial_state.items()
                }
            )
            if self._keep_if_best(self._evaluate_weights(self._tuned_plate)).outcome != "damage":
                return

    def _keep_if_best(self, result: ValidationResult) -> Verdict:
        verdict = self._judge_result(result)
        is_better = not self._has_passed or result.metrics.shadow_removed > self.final_result.metrics.shadow_removed
        if verdict.use_weights and is_better:
            state = copy.deepcopy(self._trainer.generator.state_dict())
            self._best_state, self.final_result, self._has_passed = state, result, True
        return verdict

    def _judge_result(self, result: ValidationResult) -> Verdict:
        return decide_verdict(self.initial_result.metrics, result.metrics, self._trainer.step)

    def _evaluate_weights(self, stored_plate: np.ndarray | None) -> ValidationResult:
        start_time = time.monotonic()
        result = evaluate_weights(self._relight, stored_plate, self._cases)
        self._validation_seconds = time.monotonic() - start_time
        return result

    def _append_history(self, result: ValidationResult, losses: list[dict[str, float]]) -> None:
        row = {"step": self._trainer.step, **asdict(result.metrics), TARGET_ERROR_KEY: result.target_error}
        self._trainer.history.append(row | average_metrics(losses))
