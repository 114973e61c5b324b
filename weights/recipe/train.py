"""Trains the default weights: `python -m recipe.train CORPUS TEACHER RUN`.

TEACHER labels real shadows, and is the starting point unless --weights names another. The same command resumes a
run, and RUN/weights.safetensors is always the latest.
"""

import argparse
import functools
import logging
import os
from pathlib import Path

import torch

from recipe.pool import ReplayBuffer, create_worker_pool, synthesize_pair
from vidshadow.models.generator import GuidedGenerator
from vidshadow.models.migration import ADDED_LAYERS
from vidshadow.models.weights import load_generator, save_generator
from vidshadow.training.recipe import Recipe
from vidshadow.training.run_directory import train_with_checkpoints
from vidshadow.training.trainer import Trainer


def write_initial_weights(source: Path, path: Path, seed: int) -> None:
    """Copy `source`, with random weights in each layer that migration filled with zeros, which would not learn."""
    torch.manual_seed(seed)
    generator, untrained = load_generator(source), GuidedGenerator()
    for name in ADDED_LAYERS:
        if not generator.get_parameter(f"{name}.weight").any():
            generator.get_submodule(name).load_state_dict(untrained.get_submodule(name).state_dict())
    save_generator(generator, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "teacher", "run"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--recipe", type=Path, default=Path(__file__).with_name("default.toml"))
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--stop-step", type=int)
    arguments = parser.parse_args()

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level=logging.INFO)
    torch.set_flush_denormal(True)
    recipe = Recipe.read(arguments.recipe)
    arguments.run.mkdir(exist_ok=True)
    initial_weights = arguments.run / "initial.safetensors"
    write_initial_weights(arguments.weights or arguments.teacher, initial_weights, recipe.seed)
    trainer = Trainer(recipe, initial_weights)
    trainer.compile()
    create_pair = functools.partial(synthesize_pair, arguments.corpus, arguments.teacher, recipe.seed)
    with create_worker_pool(max((os.cpu_count() or 1) - 1, 1)) as executor:
        buffer = ReplayBuffer(arguments.run / "pool.bin", create_pair, executor, recipe.seed)
        print(
            train_with_checkpoints(
                arguments.run, trainer, buffer.load_batch, recipe.steps, stop_step=arguments.stop_step
            )
        )
        executor.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
