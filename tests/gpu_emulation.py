"""Replaces torch's CUDA API, so that the GPU back end's own code runs on the CPU device or the meta device."""

import threading
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vidshadow.backends import cuda_graph, device_transfer, gpu, selection
from vidshadow.backends.driver import count_gpus

aten = torch.ops.aten
SYNCHRONIZING_OPERATORS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.lift_fresh}
"""These read a tensor's values on the host, or create a tensor from host data."""

PRODUCT_OPERATORS = {aten.addmm, aten.mm, aten.bmm, aten.convolution, aten._scaled_dot_product_flash_attention_for_cpu}


def run_operator(operator, arguments, keywords):
    """Accumulate FP16 products in FP32, as tensor cores do. The CPU's own FP16 kernels are also very slow."""
    if operator.overloadpacket not in PRODUCT_OPERATORS or arguments[0].dtype != torch.float16:
        return operator(*arguments, **keywords)
    assert all(tensor.dtype == torch.float16 for tensor in arguments if isinstance(tensor, torch.Tensor))
    result = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments), **keywords)
    return tree_map_only(torch.Tensor, torch.Tensor.half, result)


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays the recorded operators on the same buffers, and refuses to synchronize."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.overloadpacket in SYNCHRONIZING_OPERATORS:
            raise RuntimeError(f"{operator} is not permitted when the stream is capturing")
        result = run_operator(operator, arguments, keywords or {})
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]
        if outputs and not operator.is_view:
            self._calls.append((operator, arguments, keywords or {}, outputs))
        return result

    def replay(self):
        for *call, outputs in self._calls:
            result = run_operator(*call)
            for output, value in zip(outputs, result if isinstance(result, tuple | list) else [result], strict=True):
                output.copy_(value)


class EmulatedStream:
    def wait_stream(self, stream):
        """Operators run in program order, so there is nothing to wait for."""

    def record_event(self, event):
        return event


def emulate_gpu(monkeypatch, device_type="cpu"):
    """Make the back end `cuda` use `device_type`. Return a list that receives the thread of each blocking call."""
    triton_support = pytest.importorskip("vidshadow_kernels.triton_support")
    blocking_calls = []

    class EmulatedEvent:
        def __init__(self, blocking):
            pass

        def synchronize(self):
            blocking_calls.append(threading.current_thread())

    replacements = {
        "Stream": EmulatedStream,
        "current_stream": EmulatedStream,
        "stream": lambda _: nullcontext(),
        "Event": EmulatedEvent,
        "CUDAGraph": EmulatedGraph,
        "graph": lambda graph, **_: graph,
        "synchronize": lambda: blocking_calls.append(threading.current_thread()),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(device_transfer, "_allocate_pinned", lambda shape, dtype: torch.empty(shape, dtype=dtype))
    monkeypatch.setattr(cuda_graph, "WARM_UP_CALL_COUNT", 0)
    monkeypatch.setattr(selection, "get_driver_error", lambda: None)
    monkeypatch.setattr(gpu, "get_cuda_device", lambda: torch.device(device_type))
    # The time of Triton's interpreter is proportional to the number of blocks.
    monkeypatch.setattr(triton_support, "BLOCK_SIZE", 1 << 14)
    return blocking_calls


@pytest.fixture
def cuda_backend(monkeypatch):
    """The back end `cuda`: on the GPU if there is one, and otherwise emulated."""
    if not count_gpus():
        emulate_gpu(monkeypatch)
    return "cuda"


@pytest.fixture(params=["cuda", "tensorrt"])
def gpu_backend(request):
    if request.param == "cuda":
        return request.getfixturevalue("cuda_backend")
    if not (count_gpus() and find_spec("torch_tensorrt")):
        pytest.skip("needs a GPU and the tensorrt extra")
    return request.param
