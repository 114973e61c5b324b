"""The step with its state and its outputs in one flat tensor each, so that a frame needs few copies around a graph."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from vidshadow.engine.state import StepOutput, get_state_shapes
from vidshadow.engine.step import Step


class PackedStep(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(
        self, image: Tensor, context: Tensor, elapsed: Tensor, options: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the packed fields of `StepOutput`, and the next packed `state`."""
        results = self.step(image, context, elapsed, options, *unpack_state(state, (image.shape[2], image.shape[3])))
        output_count = len(StepOutput._fields)
        return pack_tensors(results[:output_count]), pack_tensors(results[output_count:])


def create_packed_state(size: tuple[int, int], device: torch.device) -> Tensor:
    """Return the state that starts a shot, for the (height, width) working `size`."""
    return torch.zeros(sum(map(math.prod, get_state_shapes(*size).values())), device=device)


def unpack_state(state: Tensor, size: tuple[int, int]) -> list[Tensor]:
    return unpack_tensors(state, list(get_state_shapes(*size).values()))


def pack_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def unpack_tensors(packed: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Return views of `packed`."""
    parts = packed.split([math.prod(shape) for shape in shapes])
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]
