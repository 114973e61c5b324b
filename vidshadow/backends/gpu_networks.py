"""The context network and the step in FP16, compiled per shape and verified against FP32 before their first use."""

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from vidshadow.backends import BackendUnavailableError
from vidshadow.backends.cuda_graph import CapturedGraph, Network
from vidshadow.backends.inference_modules import ContextNet, convert_to_fp16
from vidshadow.backends.packed_step import PackedStep, create_packed_state, unpack_state, unpack_tensors
from vidshadow.backends.self_test import create_test_image, is_within_tolerance
from vidshadow.backends.tensorrt_engines import EngineCache
from vidshadow.config import Settings
from vidshadow.engine.state import StepOutput, create_options
from vidshadow.engine.step import Step
from vidshadow.image import Transfer
from vidshadow.models.weights import load_generator

MAX_GRAPH_COUNT = 6
"""Of each network. Every graph holds GPU memory, and a batch may have many frame sizes."""


class GpuNetworks:
    """Runs TensorRT engines if `engine_cache` is given, else torch's kernels. Safe to share between threads."""

    def __init__(
        self, encoder_checkpoint: Path, weights: Path, device: torch.device, engine_cache: EngineCache | None
    ) -> None:
        self.device, self._engine_cache = device, engine_cache
        self._generator = load_generator(weights)
        self._get_context_net = functools.cache(lambda transfer: ContextNet(encoder_checkpoint, weights, transfer))
        self._get_context_graph = functools.lru_cache(MAX_GRAPH_COUNT)(self._compile_context_net)
        self._get_step_graph = functools.lru_cache(MAX_GRAPH_COUNT)(self._compile_step)
        self._lock = threading.Lock()

    @torch.no_grad()
    def compute_contexts(self, images: Tensor, transfer: Transfer) -> Tensor:
        with self._lock:
            return self._get_context_graph(transfer, len(images), (images.shape[2], images.shape[3]))(images)[0]

    @torch.no_grad()
    def run_step(self, transfer: Transfer, image: Tensor, *inputs: Tensor) -> tuple[StepOutput, Tensor]:
        """Return the output and the next packed state, for the arguments of `PackedStep`."""
        with self._lock:
            graph, output_shapes = self._get_step_graph(transfer, (image.shape[2], image.shape[3]))
            output, next_state = graph(image, *inputs)
        return StepOutput(*unpack_tensors(output, output_shapes)), next_state

    def release_graphs(self) -> None:
        self._get_context_graph.cache_clear()
        self._get_step_graph.cache_clear()

    def _compile_context_net(self, transfer: Transfer, batch_size: int, size: tuple[int, int]) -> Network:
        network, image = self._get_context_net(transfer), torch.from_numpy(create_test_image(*size))[None]
        (expected,) = network(image)
        images = image.repeat(batch_size, 1, 1, 1).to(self.device)
        return self._compile_network(
            f"context-{transfer}", network, [images], lambda graph: _check_output("context", graph(images)[0], expected)
        )

    def _compile_step(self, transfer: Transfer, size: tuple[int, int]) -> tuple[Network, list[torch.Size]]:
        step, image = Step(self._generator, transfer), torch.from_numpy(create_test_image(*size))[None]
        inputs = create_step_inputs(image, *self._get_context_net(transfer)(image))
        # The second frame's output also depends on the state that the first one returns.
        _, state = PackedStep(step)(*inputs)
        expected = step(*inputs[:-1], *unpack_state(state, size))[: len(StepOutput._fields)]
        output_shapes = [tensor.shape for tensor in expected]
        examples = [tensor.to(self.device) for tensor in inputs]

        def check_step(graph: Network) -> None:
            output, _ = graph(*examples[:-1], graph(*examples)[1])
            for field in zip(StepOutput._fields, unpack_tensors(output, output_shapes), expected, strict=True):
                _check_output(*field)

        return self._compile_network(f"step-{transfer}", PackedStep(step), examples, check_step), output_shapes

    def _compile_network(
        self, name: str, module: nn.Module, examples: Sequence[Tensor], check: Callable[[Network], None]
    ) -> Network:
        def create_fp16_module() -> nn.Module:
            return convert_to_fp16(copy.deepcopy(module)).to(self.device)

        def capture_and_check(network: Network) -> Network:
            graph = CapturedGraph(network, examples)
            check(graph)
            return graph

        if self._engine_cache is None:
            return capture_and_check(create_fp16_module())
        return self._engine_cache.load_engine(name, create_fp16_module, examples, capture_and_check)


def create_step_inputs(image: Tensor, context: Tensor) -> list[Tensor]:
    """Return the arguments of `PackedStep` for the first frame of a 25 fps video, with the default settings."""
    options = torch.from_numpy(create_options(Settings(), scale_factor=2))
    state = create_packed_state((image.shape[2], image.shape[3]), image.device)
    return [image, context, torch.full((1,), 1 / 25), options, state]


def _check_output(name: str, actual: Tensor, expected: Tensor) -> None:
    if not is_within_tolerance(actual.cpu().numpy(), expected.numpy()):
        raise BackendUnavailableError(f"its output `{name}` differs from the FP32 model's on the test image")
