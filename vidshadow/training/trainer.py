"""The training loop for the paper's recipe, the shipped weights and fine-tuning."""

import functools
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from vidshadow.errors import VidshadowError
from vidshadow.models.base import ShadowGenerator
from vidshadow.models.registry import ARCHITECTURES
from vidshadow.models.s3r import Critic
from vidshadow.models.weights import load_generator
from vidshadow.training.agreement import compute_lit_agreement_loss
from vidshadow.training.batch import Batch, BatchLoader, GeneratorOutput
from vidshadow.training.checkpoints import open_checkpoint, write_checkpoint
from vidshadow.training.critic import CriticTrainer
from vidshadow.training.forward import create_autocast, forward
from vidshadow.training.losses import GUIDED_ONLY, LOSS_FUNCTIONS, LossFunction
from vidshadow.training.optimizer import GeneratorOptimizer
from vidshadow.training.perceptual import Vgg
from vidshadow.training.recipe import Recipe

COMPILED_TERMS = {"output_similarity", "truth", "glaring", "chroma", "matte"}


class Trainer:
    """Trains a generator: seeded, resumable, and in mixed precision where the hardware supports it."""

    def __init__(self, recipe: Recipe, initial_weights: Path | None = None) -> None:
        """`initial_weights`, if given, overrides the recipe's architecture."""
        torch.manual_seed(recipe.seed)
        self.recipe, self.step = recipe, 0
        self.history: list[dict[str, float]] = []
        """Rows of metrics that the caller appends. They are stored in the checkpoint."""
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if initial_weights:
            generator = load_generator(initial_weights)
        else:
            generator = ARCHITECTURES[recipe.architecture].import_class().from_recipe(recipe.width, recipe.size)
        self._generator = self._move_module(generator).train()
        for module in self._generator.modules():
            if recipe.freeze_batch_norm and isinstance(module, nn.BatchNorm2d):
                module.eval()
        update_ema = get_ema_multi_avg_fn(recipe.ema_decay)
        self._ema = AveragedModel(self._generator, multi_avg_fn=update_ema, use_buffers=True).eval()
        self._optimizer = GeneratorOptimizer(self._generator, recipe.optimizer, recipe.learning_rate)
        self._components: dict[str, Any] = {"generator": generator, "ema": self._ema, "optimizer": self._optimizer}
        self._critic_trainer: CriticTrainer | None = None
        self._loss_functions = self._create_loss_functions()

    @property
    def generator(self) -> ShadowGenerator:
        """The exponential moving average of the weights, in evaluation mode. This is the model to save."""
        return self._ema.module  # type: ignore[return-value]

    def compile(self) -> None:
        """Apply `torch.compile`, for a long run. It needs a C++ compiler and about a minute."""
        for module in self._generator.children():
            module.compile()
        for name in self._loss_functions.keys() & COMPILED_TERMS:
            self._loss_functions[name] = torch.compile(self._loss_functions[name])

    def iter_steps(self, load_batch: BatchLoader, get_progress: Callable[[int], float]) -> Generator[dict[str, float]]:
        """Take optimizer steps and yield each one's losses, until `get_progress(self.step)` reaches 1."""
        recipe = self.recipe
        batch_count = recipe.critic_steps if self._critic_trainer else 1

        def load_batches(step: int) -> list[Batch]:
            return [load_batch(step * batch_count + index, recipe.pairs_per_batch) for index in range(batch_count)]

        with ThreadPoolExecutor(1) as executor:
            prefetch = None
            while (progress := get_progress(self.step)) < 1:
                batches = prefetch.result() if prefetch else load_batches(self.step)
                prefetch = executor.submit(load_batches, self.step + 1)
                torch.manual_seed(recipe.seed + self.step)
                lr_multiplier = recipe.get_lr_multiplier(self.step, progress)
                losses = self._run_step([self._move_batch(batch) for batch in batches], lr_multiplier)
                self.step += 1
                yield losses

    @torch.no_grad()
    def predict_batch(self, batch: Batch) -> GeneratorOutput:
        """Return the output of `self.generator`, on the CPU."""
        return GeneratorOutput(*(tensor.cpu() for tensor in forward(self.generator, self._move_batch(batch))))

    def save_checkpoint(self, path: Path) -> None:
        state = {name: component.state_dict() for name, component in self._components.items()}
        write_checkpoint(path, state | {"step": self.step, "history": self.history})

    def load_checkpoint(self, path: Path) -> None:
        with open_checkpoint(path, self.generator.architecture) as state:
            for name, component in self._components.items():
                component.load_state_dict(state[name])
            self.step, self.history = state["step"], state["history"]

    def _run_step(self, batches: list[Batch], lr_multiplier: float) -> dict[str, float]:
        """Update the critic on each of `batches`, and the generator on the last."""
        critic_metrics = {}
        for batch in batches:
            with create_autocast(self.device), torch.set_grad_enabled(batch is batches[-1]):
                output = forward(self._generator, batch)
            if self._critic_trainer:
                critic_metrics["critic"] = self._critic_trainer.update_critic(batch, output, lr_multiplier)
        with create_autocast(self.device):
            losses = {name: compute_loss(batch, output) for name, compute_loss in self._loss_functions.items()}
        self._generator.zero_grad()
        torch.stack([self.recipe.loss_weights[name] * loss for name, loss in losses.items()]).sum().backward()
        self._optimizer.step(lr_multiplier)
        self._ema.update_parameters(self._generator)
        return {name: loss.item() for name, loss in losses.items()} | critic_metrics

    def _create_loss_functions(self) -> dict[str, LossFunction]:
        """Return the function of each term with a nonzero weight. Only those terms' networks are loaded."""
        recipe, architecture = self.recipe, self._generator.architecture
        load_vgg = functools.cache(lambda source: self._move_module(Vgg(source)))
        factories: dict[str, Callable[[], LossFunction]] = {
            "adversarial": self._create_adversarial_loss,
            "perceptual": lambda: load_vgg(recipe.perceptual_backbone).compute_perceptual_loss,
            "feature": lambda: load_vgg(recipe.feature_backbone).compute_feature_loss,
        }
        functions = LOSS_FUNCTIONS | {"lit_agreement": compute_lit_agreement_loss}
        supported_names = select_supported_terms([*factories, *functions], architecture)
        names = [name for name, weight in recipe.loss_weights.items() if weight]
        if unsupported := [name for name in names if name not in supported_names]:
            raise VidshadowError(
                f"the {architecture} generator has no term {unsupported[0]}: choose from {', '.join(supported_names)}"
            )
        return {name: factories[name]() if name in factories else functions[name] for name in names}

    def _create_adversarial_loss(self) -> LossFunction:
        trainer = CriticTrainer(self._move_module(Critic(self.recipe.width)), self.recipe.learning_rate)
        self._critic_trainer = trainer
        self._components |= {"critic": trainer.critic, "critic_optimizer": trainer.optimizer}
        return trainer.compute_generator_loss

    def _move_module(self, module: Any) -> Any:
        return module.to(self.device, memory_format=torch.channels_last)

    def _move_batch(self, batch: Batch) -> Batch:
        return Batch(*(tensor.to(self.device) for tensor in batch))


def select_supported_terms(names: list[str], architecture: str) -> list[str]:
    """Return the `names` whose losses read only outputs that `architecture` has."""
    return [name for name in names if ARCHITECTURES[architecture].has_context_head or name not in GUIDED_ONLY]
