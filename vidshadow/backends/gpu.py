"""The back ends `cuda` and `tensorrt`. After a size's first frame, nothing here waits for the GPU or reads from it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vidshadow.backends import BackendUnavailableError
from vidshadow.backends.device_transfer import CudaTransfer, check_triton_kernels
from vidshadow.backends.gpu_networks import GpuNetworks
from vidshadow.backends.onnx_cache import compute_content_key
from vidshadow.backends.tensorrt_engines import EngineCache, get_first_line
from vidshadow.config import Settings
from vidshadow.engine.state import STILL_ELAPSED_SECONDS, StepOutput, StepState
from vidshadow.errors import VidshadowError
from vidshadow.image import Transfer
from vidshadow.models.hub import get_encoder_checkpoint, get_encoder_digest
from vidshadow.models.weights import find_weights

BATCH_SIZE = 8
OUT_OF_MEMORY_MESSAGE = "the GPU is out of memory (close other programs that use it, or run fewer jobs)"


class GpuBackend:
    def __init__(self, name: str, networks: GpuNetworks) -> None:
        self.name, self.networks, self.batch_size = name, networks, BATCH_SIZE
        self.warnings: list[str] = []
        try:
            check_triton_kernels(networks.device)
        except Exception as error:  # Triton may be missing, or lack a C compiler or support for this GPU.
            self.warnings.append(f"triton: {get_first_line(error)}")
        with self.translate_errors():
            self.transfer = CudaTransfer(networks.device, uploads_frames=not self.warnings)

    def create_stepper(
        self, state: StepState, transfer_function: Transfer, options: np.ndarray, executor: Executor | None
    ) -> "GpuStepper":
        with self.translate_errors():
            packed_state = self.transfer.to_device(np.concatenate([array.ravel() for array in state]))
            return GpuStepper(self, transfer_function, self.transfer.to_device(options), packed_state)

    def compute_contexts(self, images: Sequence[Tensor], transfer_function: Transfer) -> list[Tensor]:
        """Return the context of each (1, 3, H, W) image. `batch_size` is halved while the GPU lacks the memory."""
        while True:
            try:
                batches = itertools.batched(images, self.batch_size)
                return [context for batch in batches for context in self._run_batch(batch, transfer_function)]
            except torch.OutOfMemoryError:
                if self.batch_size == 1 or len(images) == 1:
                    raise
                self.batch_size //= 2

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Report a failure of the GPU or of a compiler as `BackendUnavailableError`, so that `auto` falls back."""
        try:
            yield
        except VidshadowError:
            raise
        except Exception as error:  # Torch-TensorRT reports errors through assertions and many exception types.
            self.networks.release_graphs()
            reason = OUT_OF_MEMORY_MESSAGE if isinstance(error, torch.OutOfMemoryError) else get_first_line(error)
            raise BackendUnavailableError(reason) from error

    def _run_batch(self, images: Sequence[Tensor], transfer_function: Transfer) -> Sequence[Tensor]:
        """Pad a partial batch, so that there are only two graphs: for `batch_size` images, and for one."""
        padding = [images[-1]] * (self.batch_size - len(images)) if len(images) > 1 else []
        return self.networks.compute_contexts(torch.cat([*images, *padding]), transfer_function).split(1)[: len(images)]


class GpuStepper:
    """Keeps the state on the GPU, and runs the context network on every frame."""

    def __init__(self, backend: GpuBackend, transfer_function: Transfer, options: Tensor, state: Tensor) -> None:
        self._backend, self._transfer_function, self._options, self._state = backend, transfer_function, options, state

    def run_steps(
        self, images: Sequence[Tensor], elapsed: Sequence[float], encoder_interval_seconds: float
    ) -> list[StepOutput]:
        outputs = []
        with self._backend.translate_errors():
            contexts = self._backend.compute_contexts(images, self._transfer_function)
            for image, context, seconds in zip(images, contexts, elapsed, strict=True):
                # A fill kernel takes its value as a launch argument, whereas a copy from the host would block.
                inputs = image, context, image.new_full((1,), seconds), self._options, self._state
                output, self._state = self._backend.networks.run_step(self._transfer_function, *inputs)
                outputs.append(output)
        return outputs

    def compute_context(self, image: Tensor) -> Tensor:
        with self._backend.translate_errors():
            return self._backend.compute_contexts([image], self._transfer_function)[0]

    def run_still(self, image: Tensor, context: Tensor) -> StepOutput:
        inputs = image, context, image.new_full((1,), STILL_ELAPSED_SECONDS), self._options, self._state
        with self._backend.translate_errors():
            return self._backend.networks.run_step(self._transfer_function, *inputs)[0]


def open_gpu_backend(name: str, settings: Settings) -> GpuBackend:
    weights, encoder = find_weights(settings.weights), None if settings.encoder is None else Path(settings.encoder)
    content_key = compute_content_key(weights, get_encoder_digest(encoder))
    return GpuBackend(name, _load_networks(name, get_cuda_device(), weights, encoder, content_key))


def get_cuda_device() -> torch.device:
    if not torch.cuda.is_available():
        raise BackendUnavailableError(f"torch {torch.__version__} cannot use the GPU (install a build for its CUDA)")
    return torch.device("cuda")


@functools.lru_cache(2)
def _load_networks(
    name: str, device: torch.device, weights: Path, encoder: Path | None, content_key: str
) -> GpuNetworks:
    """Cached, so that all tracks and files of a process share the compiled graphs."""
    engine_cache = EngineCache(content_key) if name == "tensorrt" else None
    return GpuNetworks(get_encoder_checkpoint(encoder), weights, device, engine_cache)
