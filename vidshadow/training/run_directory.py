"""Runs a trainer in a directory that holds its checkpoint, weights, loss curves and sample sheet."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import cv2
import torch

from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, translate_write_errors
from vidshadow.models.weights import save_generator
from vidshadow.training.batch import Batch, BatchLoader
from vidshadow.training.curves import average_metrics, render_loss_curves
from vidshadow.training.trainer import Trainer

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_STEPS = 100
SAMPLE_COUNT = 6
VALIDATION_ERROR_KEY = "held-out error"


def check_run_directory(directory: Path) -> None:
    """Raise VidshadowError if a new run in `directory` would overwrite files that it did not write."""
    if not (directory / "checkpoint.pt").exists():
        for name in ("weights.safetensors", "curves.svg", "samples.jpg"):
            if (directory / name).exists():
                raise VidshadowError(f"{directory} contains {name} but no checkpoint.pt: choose another directory")


def train_with_checkpoints(
    directory: Path,
    trainer: Trainer,
    load_batch: BatchLoader,
    step_count: int,
    *,
    validation_batch: Batch | None = None,
    stop_step: int | None = None,
    progress: Callable[[int, float], None] | None = None,
) -> Path:
    """Start or resume a run of `step_count` steps, and pause it at `stop_step` if that is earlier.

    Return the path of the weights: the best on `validation_batch`, or without one the latest.
    """
    checkpoint_path, weights_path = directory / "checkpoint.pt", directory / "weights.safetensors"
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    if checkpoint_path.exists():
        trainer.load_checkpoint(checkpoint_path)
    else:
        trainer.save_checkpoint(checkpoint_path)
    last_step, recent_losses = min(stop_step or step_count, step_count), []
    with closing(trainer.iter_steps(load_batch, lambda step: step / step_count if step < last_step else 1)) as steps:
        for losses in steps:
            recent_losses.append(losses)
            if progress:
                progress(trainer.step, trainer.step / step_count)
            if trainer.step % CHECKPOINT_INTERVAL_STEPS and trainer.step < last_step:
                continue
            metrics = average_metrics(recent_losses)
            if validation_batch:
                metrics[VALIDATION_ERROR_KEY] = _run_validation(trainer, validation_batch, directory / "samples.jpg")
            log.info("step %d: %s", trainer.step, ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
            error = metrics.get(VALIDATION_ERROR_KEY, 0)
            if all(error <= row.get(VALIDATION_ERROR_KEY, 1) for row in trainer.history):
                save_generator(trainer.generator, weights_path)
            trainer.history.append({"step": trainer.step, **metrics})
            trainer.save_checkpoint(checkpoint_path)
            _write_file(directory / "curves.svg", render_loss_curves(trainer.history).encode())
            recent_losses.clear()
    return weights_path


def _run_validation(trainer: Trainer, batch: Batch, sheet_path: Path) -> float:
    """Write rows of input, output and ground truth to `sheet_path`, and return the mean absolute error."""
    rows = (
        Batch(*(tensor[[index]] if len(tensor) > 1 else tensor for tensor in batch))
        for index in range(len(batch.image))
    )
    relit = torch.cat([trainer.predict_batch(row).relit for row in rows]).clamp(0, 1)
    sheet = torch.cat(list(torch.cat([batch.image, relit, batch.target], 3)[:SAMPLE_COUNT]), 1)
    _write_file(sheet_path, cv2.imencode(".jpg", (sheet.flip(0).permute(1, 2, 0) * 255).byte().numpy())[1].tobytes())
    return (relit - batch.target).abs().mean().item()


def _write_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary_path, translate_write_errors(path):
        temporary_path.write_bytes(content)
