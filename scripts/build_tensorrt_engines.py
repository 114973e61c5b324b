"""Builds the TensorRT engine of every network with full compilation, on a machine without a GPU. See .ci/tensorrt.

The export, the conversion and TensorRT's builder are real. Only the device queries and the deserialization of the
finished engine, which need a driver, are replaced. Arguments select builds by a substring of their names.
"""

import itertools
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from vidshadow.backends.gpu import BATCH_SIZE
from vidshadow.backends.gpu_networks import create_step_inputs
from vidshadow.backends.inference_modules import ContextNet, convert_to_fp16
from vidshadow.backends.packed_step import PackedStep
from vidshadow.backends.tensorrt_engines import build_engine
from vidshadow.config import QUALITY_PRESETS
from vidshadow.engine.state import CONTEXT_CHANNELS
from vidshadow.engine.step import Step
from vidshadow.image import Transfer
from vidshadow.models.grid import PATCH_SIZE, compute_working_size
from vidshadow.models.hub import get_encoder_checkpoint
from vidshadow.models.weights import find_weights, load_generator

WEIGHT_NAMES = "default", "s3r"
MIN_ENGINE_BYTES = 1_000_000


class EngineBuild(NamedTuple):
    network: str
    """One of WEIGHT_NAMES for the step with those weights, or "context"."""
    size: tuple[int, int]
    transfer: Transfer
    batch_size: int

    def __str__(self) -> str:
        name = self.network if self.network == "context" else f"step-{self.network}"
        return f"{name} {self.size[0]}x{self.size[1]} {self.transfer}"


def list_builds() -> list[EngineBuild]:
    """Return each network for landscape SDR files and for a portrait HDR camera."""
    landscape = compute_working_size(16 / 9, QUALITY_PRESETS["balanced"].patch_count), "sdr", BATCH_SIZE
    portrait = compute_working_size(3 / 4, QUALITY_PRESETS["fast"].patch_count), "pq", 1
    pairs = itertools.product((*WEIGHT_NAMES, "context"), (landscape, portrait))
    return [EngineBuild(network, *video_format) for network, video_format in pairs]


def replace_driver_calls() -> None:
    torch.cuda.current_device = lambda: 0
    torch.cuda.mem_get_info = lambda: (1, 1)
    torch.cuda.get_device_capability = lambda *_: (8, 6)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=8, minor=6, name="no GPU")
    logging.disable(logging.WARNING)

    import torch_tensorrt

    def deserialize_engine(plan: Any) -> SimpleNamespace:
        return SimpleNamespace(serialize=lambda: plan, get_aliased_input_tensor=lambda _: None)

    sys.modules["tensorrt"].Runtime = lambda _: SimpleNamespace(deserialize_cuda_engine=deserialize_engine)
    torch_tensorrt.Device.to = lambda *_, **__: torch.device("cpu")
    module_class = torch_tensorrt.runtime.TorchTensorRTModule
    module_class.setup_engine = module_class.set_output_tensors_as_unowned = lambda *_: None


def run_build(build: EngineBuild) -> str:
    start_time, (width, height) = time.process_time(), build.size
    if build.network == "context":
        module = ContextNet(get_encoder_checkpoint(None), find_weights(None), build.transfer)
        examples = [torch.rand(build.batch_size, 3, height, width)]
    else:
        module = PackedStep(Step(load_generator(find_weights(build.network)), build.transfer))
        context = torch.rand(1, CONTEXT_CHANNELS, height // PATCH_SIZE, width // PATCH_SIZE)
        examples = create_step_inputs(torch.rand(1, 3, height, width), context)
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        compiled = build_engine(convert_to_fp16(module), examples, Path(directory, "timings.bin"))
    byte_count = len(compiled.get_submodule("_run_on_acc_0").serialized_engine)
    if byte_count < MIN_ENGINE_BYTES:
        raise RuntimeError(f"the engine {build} has {byte_count} bytes, too few to hold its weights")
    return f"{build}: {byte_count / 1e6:.1f} MB in {time.process_time() - start_time:.0f} CPU seconds"


def main(patterns: list[str]) -> None:
    builds = [build for build in list_builds() if any(pattern in str(build) for pattern in patterns or [""])]
    if not builds:
        sys.exit(f"no build matches {patterns}; the builds are {', '.join(map(str, list_builds()))}")
    get_encoder_checkpoint(None)
    worker_count = min(len(builds), os.process_cpu_count() or 1)
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), replace_driver_calls) as executor:
        for result in executor.map(run_build, builds):
            print(result, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
