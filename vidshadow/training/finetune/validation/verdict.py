"""Decides from validation metrics whether tuned weights may be returned."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

MIN_STEP_COUNT = 20
MIN_RELATIVE_IMPROVEMENT = 0.03
"""The fraction of the initial weights' residual shadow that tuning must remove."""

Outcome = Literal["improved", "too_short", "damage", "no_improvement"]


@dataclass(frozen=True)
class ValidationMetrics:
    """METRIC_DEFINITIONS describes each field."""

    shadow_removed: float
    object_damage: float
    probe_damage: float
    contact_damage: float
    lit_change: float


class MetricDefinition(NamedTuple):
    label: str
    unit: str
    description: str
    max_increase: float | None = None
    """A damage metric that rises by more than this, in its own unit, rejects the weights."""


METRIC_DEFINITIONS = {
    "shadow_removed": MetricDefinition(
        "shadow removed",
        "%",
        "How much of the difference between moving shadows and the same pixels in lit frames is gone.",
    ),
    "object_damage": MetricDefinition(
        "object damage", "%", "The pixels of moving objects in the footage that change by more than 20 levels.", 0.5
    ),
    "probe_damage": MetricDefinition(
        "probe damage",
        "%",
        "The same for probes: dark pedestrians and cars drawn into the frames, with exact masks.",
        1,
    ),
    "contact_damage": MetricDefinition(
        "contact damage", "%", "The same in the lowest fifth of each probe, where shoes and tires meet a shadow.", 2
    ),
    "lit_change": MetricDefinition(
        "lit change",
        " levels",
        "The mean change of the brighter half of the background. 255 levels span black to white.",
        0.3,
    ),
}


@dataclass(frozen=True)
class Verdict:
    use_weights: bool
    """False if the output holds the initial weights."""
    outcome: Outcome
    message: str
    steps: int
    before: ValidationMetrics
    after: ValidationMetrics
    """Of the returned weights if `use_weights`, else of the last tuned weights, which were discarded."""

    def format_metrics(self) -> list[tuple[MetricDefinition, str, str]]:
        """Return each metric's definition with its values before and after tuning, as text with units."""
        return [
            (definition, *(f"{getattr(metrics, name):.1f}{definition.unit}" for metrics in (self.before, self.after)))  # type: ignore[misc]
            for name, definition in METRIC_DEFINITIONS.items()
        ]


def find_regressions(before: ValidationMetrics, after: ValidationMetrics) -> list[str]:
    """Return the label of each damage metric that rose by more than its limit, or is NaN."""
    return [
        definition.label
        for name, definition in METRIC_DEFINITIONS.items()
        if definition.max_increase is not None
        and not getattr(after, name) <= getattr(before, name) + definition.max_increase
    ]


def decide_verdict(before: ValidationMetrics, after: ValidationMetrics, step_count: int) -> Verdict:
    """Judge weights that score `after` following `step_count` optimizer steps from weights that score `before`."""
    outcome: Outcome
    if step_count < MIN_STEP_COUNT:
        outcome = "too_short"
        reason = f"the run was too short to learn anything ({MIN_STEP_COUNT} steps are the minimum). Raise --minutes"
    elif regressions := find_regressions(before, after):
        outcome, reason = "damage", f"tuning increased {' and '.join(regressions)}"
    elif not 100 - after.shadow_removed < (1 - MIN_RELATIVE_IMPROVEMENT) * (100 - before.shadow_removed):
        outcome, reason = "no_improvement", "tuning removed no more shadow. Give it more footage or raise --minutes"
    else:
        message = "Use these weights: they remove more shadow, and pass the checks for damage."
        return Verdict(True, "improved", message, step_count, before, after)
    return Verdict(False, outcome, f"Do not use these weights: {reason}.", step_count, before, after)
