"""Replays a network's kernel launches as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WARM_UP_CALL_COUNT = 3

Network = Callable[..., Sequence[Tensor]]


class CapturedGraph:
    """`network`, captured for the shapes of `examples`. It has one set of buffers, so calls must not overlap."""

    def __init__(self, network: Network, examples: Sequence[Tensor]) -> None:
        # The graph refers to the network's weights by address only.
        self._network = network
        self._inputs = [example.clone() for example in examples]
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # TF32 would round the FP32 filters of flow and edge statistics to 10 bits.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            # cuDNN, cuBLAS and TensorRT initialize on first use, which cannot be captured.
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_CALL_COUNT):
                    network(*self._inputs)
            # The decoder's and encoder's threads may call CUDA during the capture.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = network(*self._inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Enqueue one replay, and return copies of its outputs, which stay valid after later calls."""
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
