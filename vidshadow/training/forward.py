"""The training forward pass of each generator architecture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.models.base import ShadowGenerator
from vidshadow.models.color import lab_to_rgb, rgb_to_lab
from vidshadow.models.generator import GuidedGenerator
from vidshadow.models.grid import KEYFRAME_STRIDE
from vidshadow.models.residual import relight_rgb
from vidshadow.models.s3r import PaperGenerator
from vidshadow.training.batch import Batch, GeneratorOutput

SWAPPED_CONTEXT_PROBABILITY = 0.13
"""For an image to get the other branch's context, as when an object enters between two key frames."""

WARPED_CONTEXT_PROBABILITY = 0.3
"""For an image to get a context with a random flow error."""


def forward(generator: ShadowGenerator, batch: Batch) -> GeneratorOutput:
    return FORWARD_FUNCTIONS[generator.architecture](generator, batch)


def create_autocast(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled on hardware that would emulate it."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.bfloat16, torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.autocast("cpu", torch.bfloat16, bool(torch.cpu.get_capabilities().get("avx512_bf16")))


def _forward_paper(generator: PaperGenerator, batch: Batch) -> GeneratorOutput:
    lab_input = rgb_to_lab(batch.image)
    lab_output = generator(lab_input).float()
    return GeneratorOutput(lab_to_rgb(lab_output), lab_input, lab_output)


def _forward_guided(generator: GuidedGenerator, batch: Batch) -> GeneratorOutput:
    """In training mode the context is often stale, as it is in the engine."""
    context = generator.head(batch.features, batch.image).float()
    frame_context, keyframe = context, F.avg_pool2d(batch.image, KEYFRAME_STRIDE)
    if generator.training:
        rows = torch.arange(len(context), device=context.device)
        random_values = torch.rand(len(rows), device=rows.device)
        rows = rows ^ ((random_values < SWAPPED_CONTEXT_PROBABILITY) & (rows < 2 * len(batch.overlap_mask)))
        is_warped = (random_values > 1 - WARPED_CONTEXT_PROBABILITY).view(-1, 1, 1, 1)
        flow = 0.03 * torch.randn(len(rows), 2, 4, 5, device=rows.device) * is_warped
        frame_context, keyframe = (_warp_by_flow(tensor[rows], flow) for tensor in (context, keyframe))
    residual, matte_logit, object_logit = generator.unet(batch.image, frame_context, keyframe, batch.plate)
    relit = relight_rgb(batch.image, residual)
    return GeneratorOutput(
        relit, batch.image, relit, matte_logit, context, residual.depth, residual.offset, object_logit
    )


def _warp_by_flow(tensor: Tensor, flow: Tensor) -> Tensor:
    """`flow` is (B, 2, h, w) at any resolution, in `grid_sample`'s normalized coordinates."""
    with torch.autocast(tensor.device.type, enabled=False):
        identity = torch.eye(2, 3, device=tensor.device).expand(len(tensor), 2, 3)
        grid = F.affine_grid(identity, list(tensor.shape), align_corners=False)
        grid = grid + F.interpolate(flow, size=tensor.shape[2:], mode="bilinear").permute(0, 2, 3, 1)
        return F.grid_sample(tensor, grid, padding_mode="border", align_corners=False)


FORWARD_FUNCTIONS: dict[str, Callable[[Any, Batch], GeneratorOutput]] = {
    GuidedGenerator.architecture: _forward_guided,
    PaperGenerator.architecture: _forward_paper,
}
