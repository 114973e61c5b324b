"""The self-contained HTML report of `vidshadow finetune`."""

import numpy as np

from vidshadow.html_report import render_report
from vidshadow.training.curves import render_loss_curves
from vidshadow.training.finetune.mining.pairs import ScenePairSampler
from vidshadow.training.finetune.sampling import select_evenly
from vidshadow.training.finetune.validation.metrics import ValidationCase, ValidationResult
from vidshadow.training.finetune.validation.verdict import Verdict

EXAMPLE_COUNT = 4


def render_finetune_report(
    weights_name: str,
    verdict: Verdict,
    cases: list[ValidationCase],
    before: ValidationResult,
    after: ValidationResult,
    history: list[dict[str, float]],
    samplers: list[ScenePairSampler],
) -> str:
    indices = select_evenly(list(range(len(cases))), EXAMPLE_COUNT)
    frame_rows = [(cases[i].sample.image, before.outputs[i], after.outputs[i], cases[i].sample.target) for i in indices]
    probe_rows = [(cases[i].probes.image, before.probe_outputs[i], after.probe_outputs[i]) for i in indices[::2]]
    scenes = [
        {
            "source": sampler.scene.frames[0].source,
            "frame_count": len(sampler.scene.frames),
            "rows": _select_example_pairs(sampler),
        }
        for sampler in samplers
    ]
    return render_report(
        "training/finetune/report.html",
        weights_name=weights_name,
        verdict=verdict,
        frame_rows=frame_rows,
        probe_rows=probe_rows,
        curves=render_loss_curves(history),
        scenes=scenes,
    )


def _select_example_pairs(sampler: ScenePairSampler) -> list[tuple[np.ndarray, ...]]:
    """Return rows of branch A, the most differently lit branch B, their overlap mask and the plate."""
    scene = sampler.scene
    rows: list[tuple[np.ndarray, ...]] = []
    for index in select_evenly(np.argsort(-scene.moving_shadows.sum((1, 2))).tolist(), EXAMPLE_COUNT):
        branch_a, branch_b = scene.samples[index], scene.samples[sampler.lighting_changes[index].argmax()]
        overlap_mask = np.minimum(branch_a.surface_mask, branch_b.surface_mask)
        rows.append((branch_a.image, branch_b.image, np.dstack([overlap_mask] * 3), scene.plate.image))
    return rows
