"""The directed two-branch loss: the shadowed branch learns from the lit one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.models.color import compute_luma
from vidshadow.training.batch import Batch, GeneratorOutput, split_branches

MIN_LOG_RATIO = 0.08
"""The log luma ratio of the two inputs from which one counts as lit and the other as shadowed."""

MATTE_WEIGHT = 0.2


def compute_lit_agreement_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """Return the L1 distance, per pixel, from the darker input's output to the brighter input's detached output.

    `output_similarity` is symmetric, so it is also minimized by darkening the lit branch or flattening both. This
    loss is not, and it needs no target: every pixel that is lit in either branch supervises the other.
    """
    input_a, input_b = split_branches(batch, F.avg_pool2d(compute_luma(batch.image), 3, 1, 1) + 0.03)
    log_ratio = (input_a / input_b).log()
    is_a_lit = log_ratio > 0
    weight = batch.overlap_mask * (log_ratio.abs() / MIN_LOG_RATIO - 1).clamp(0, 1)
    output_a, output_b = split_branches(batch, output.relit)
    shadowed, lit = torch.where(is_a_lit, output_b, output_a), torch.where(is_a_lit, output_a, output_b).detach()
    error = (shadowed - lit).abs().mean(1, keepdim=True)
    if output.matte_logit.numel() > 1:
        # The matte is clamped to 0 on a missed shadow, where only its logit has a gradient.
        logit_a, logit_b = split_branches(batch, output.matte_logit)
        deficit = (1 - (compute_luma(shadowed.detach()) + 0.03) / (compute_luma(lit) + 0.03)).clamp(0, 1)
        error = error + MATTE_WEIGHT * deficit * F.softplus(-torch.where(is_a_lit, logit_b, logit_a))
    return (error * weight).mean()
