"""The implementation of `vidshadow train`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch

from vidshadow.errors import VidshadowError
from vidshadow.models.registry import ARCHITECTURES
from vidshadow.models.weights import find_weights
from vidshadow.training.datasets import find_pairs
from vidshadow.training.features import FeatureExtractor
from vidshadow.training.losses import GUIDED_ONLY
from vidshadow.training.paired import PairedDataset
from vidshadow.training.recipe import Recipe
from vidshadow.training.run_directory import check_run_directory, train_with_checkpoints
from vidshadow.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    data_directory: Path,
    run_directory: Path,
    recipe: Recipe,
    initial_weights: str | None = None,
    backbone_directory: Path | None = None,
    progress: Callable[[int, float], None] | None = None,
) -> Path:
    """Start or resume the run in `run_directory`, and return the path of its best weights."""
    if matte_terms := [name for name in GUIDED_ONLY if recipe.loss_weights.get(name)]:
        raise VidshadowError(f"the term {matte_terms[0]} needs mattes, which a dataset of image pairs does not have")
    if not (recipe.steps or recipe.epochs):
        raise VidshadowError("the recipe sets neither steps nor epochs")
    paths = find_pairs(data_directory)
    check_run_directory(run_directory)
    torch.set_flush_denormal(True)
    trainer = Trainer(recipe, find_weights(initial_weights) if initial_weights else None)
    needs_features = ARCHITECTURES[trainer.generator.architecture].has_context_head
    extractor = FeatureExtractor(backbone_directory, os.process_cpu_count() or 1) if needs_features else None
    dataset = PairedDataset(paths, recipe, extractor)
    step_count = recipe.steps or max(recipe.epochs * dataset.pair_count // recipe.pairs_per_batch, 1)
    device_name = trainer.device.type.upper()
    log.info("%d images give %d pairs; %d steps on the %s", len(paths), dataset.pair_count, step_count, device_name)
    validation_batch = dataset.load_validation_batch()
    return train_with_checkpoints(
        run_directory, trainer, dataset.load_batch, step_count, validation_batch=validation_batch, progress=progress
    )
