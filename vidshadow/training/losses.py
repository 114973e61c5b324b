"""The losses that a recipe's `[terms]` table can weight."""

from collections.abc import Callable

import cv2
import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.models.color import rgb_to_ycbcr
from vidshadow.models.grid import AFFINE_STRIDE, PATCH_SIZE, PLATE_STRIDE
from vidshadow.training.batch import Batch, GeneratorOutput, split_branches

LossFunction = Callable[[Batch, GeneratorOutput], Tensor]

CONTACT_WEIGHT = 6
"""The extra weight of object pixels with ground just below or beside them: feet, hooves and tyres."""


def compute_output_similarity_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """S3R-Net's L1 distance between the outputs of the two branches."""
    branch_a, branch_b = split_branches(batch, output.native_output)
    return ((branch_a - branch_b).abs() * batch.overlap_mask).mean()


def compute_shadow_free_region_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """S3R-Net's squared change outside the Otsu mask of the brightening, except where the target is valid."""
    row_count = 2 * len(batch.overlap_mask)
    deltas = ((output.relit.detach() - batch.image)[:row_count].mean(1) * 255).clamp(0, 255).byte().cpu().numpy()
    lit_mask = torch.stack(
        [torch.from_numpy(delta <= cv2.threshold(delta, 0, 1, cv2.THRESH_OTSU)[0]) for delta in deltas]
    )
    change = (output.native_output - output.native_input)[:row_count]
    weight = lit_mask[:, None].to(change.device) * (1 - batch.target_valid_mask[:row_count])
    return 2 * (change.square() * weight).mean()


def compute_identity_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """S3R-Net's L1 change of the shadow-free rows."""
    change = output.native_output[batch.is_shadow_free] - output.native_input[batch.is_shadow_free]
    return change.abs().sum() / max(change.numel(), 1)


def compute_l1_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """L1 error from the target at full and quarter resolution, plus that of the gradient, which penalizes outlines."""
    error = (output.relit - batch.target) * (batch.target_valid_mask * _compute_shadow_weight(batch))
    coarse_error = F.avg_pool2d(error, 4)
    gradient_error = coarse_error.diff(dim=2).abs().mean() + coarse_error.diff(dim=3).abs().mean()
    return error.abs().mean() + coarse_error.abs().mean() + 0.5 * gradient_error


def compute_rmse_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """Each image's root mean square error from the target, since L1 tolerates a few large errors."""
    squared_error = (output.relit - batch.target).square() * batch.target_valid_mask
    return squared_error.mean((1, 2, 3)).add(1e-4).sqrt().mean()


def compute_chroma_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """L1 error of Cb and Cr at half resolution. In RGB, a visible stain costs little beside the luma error."""
    error = (output.relit - batch.target) * (batch.target_valid_mask * _compute_shadow_weight(batch))
    return rgb_to_ycbcr(F.avg_pool2d(error, 2))[:, 1:].abs().mean()


def compute_matte_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    weight = batch.matte_valid_mask * _compute_shadow_weight(batch) * (1 + batch.matte)
    return F.binary_cross_entropy_with_logits(output.matte_logit, batch.matte, weight)


def compute_object_damage_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """Cross-entropy of the matte on unshadowed objects: a damaged object is worse than a missed shadow."""
    row_count = 2 * len(batch.overlap_mask)
    if batch.object_mask.numel() > 1:
        object_weight = ((batch.object_mask > 0.75) * _compute_contact_weight(batch))[:row_count]
    else:
        object_weight = (1 - batch.overlap_mask).repeat_interleave(2, 0)
    lit_weight = (batch.matte_valid_mask * (batch.matte == 0) * _compute_shadow_weight(batch))[:row_count]
    return (F.softplus(output.matte_logit[:row_count]) * lit_weight * object_weight).mean()


def compute_object_mask_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """Cross-entropy of the object mask, in the U-Net and in the context, weighted towards contact regions."""
    if batch.object_mask.numel() == 1:
        return 0 * output.object_logit.mean()
    valid_mask = (2 * batch.object_mask - 1).abs()
    labels = torch.cat([batch.object_mask, valid_mask * _compute_contact_weight(batch), valid_mask], 1)
    fine, coarse = F.avg_pool2d(labels, PLATE_STRIDE), F.avg_pool2d(labels, PATCH_SIZE)
    fine_loss = F.binary_cross_entropy_with_logits(output.object_logit, fine[:, :1], fine[:, 1:2])
    return fine_loss + 0.5 * F.binary_cross_entropy_with_logits(output.context[:, 2:3], coarse[:, :1], coarse[:, 2:])


def compute_offset_penalty(batch: Batch, output: GeneratorOutput) -> Tensor:
    """The luma added by the offset. L1 favors an offset, but only a gain restores ink and texture."""
    added_luma = output.offset[:, :1].relu() / (1 - output.depth[:, :1].detach())
    return (F.avg_pool2d(batch.matte, AFFINE_STRIDE) * added_luma).mean()


def compute_context_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """Cross-entropy of the context's shadow and ground channels."""
    ground_valid_mask = (2 * batch.ground_mask - 1).abs()
    labels = torch.cat([batch.matte, batch.ground_mask, batch.matte_valid_mask, ground_valid_mask], 1)
    patches = F.avg_pool2d(labels, PATCH_SIZE)
    return F.binary_cross_entropy_with_logits(output.context[:, :2].float(), patches[:, :2], patches[:, 2:])


def compute_paper_loss(batch: Batch, output: GeneratorOutput) -> Tensor:
    """Cross-entropy of the context's paper channel."""
    if batch.paper_mask.numel() == 1:
        return 0 * output.context.mean()
    return F.binary_cross_entropy_with_logits(output.context[:, -1:], F.avg_pool2d(batch.paper_mask, PATCH_SIZE))


LOSS_FUNCTIONS: dict[str, LossFunction] = {
    "output_similarity": compute_output_similarity_loss,
    "shadow_free_region": compute_shadow_free_region_loss,
    "identity": compute_identity_loss,
    "truth": compute_l1_loss,
    "glaring": compute_rmse_loss,
    "chroma": compute_chroma_loss,
    "matte": compute_matte_loss,
    "things": compute_object_damage_loss,
    "object_mask": compute_object_mask_loss,
    "flatness": compute_offset_penalty,
    "context": compute_context_loss,
    "paper_mask": compute_paper_loss,
}
"""By their keys in a recipe's `[terms]` table."""

GUIDED_ONLY = ("matte", "things", "object_mask", "flatness", "context", "paper_mask")


def _compute_shadow_weight(batch: Batch) -> Tensor:
    """Return a per-pixel weight of 1 to 4 that is higher around an image's shadows the smaller they are."""
    if batch.matte.numel() == 1:
        return torch.ones_like(batch.matte)
    near_shadow = (F.avg_pool2d(F.avg_pool2d(batch.matte, 8), 3, stride=1, padding=1) > 0.01).float()
    extra_weight = (0.4 / (near_shadow.mean((2, 3), keepdim=True) + 0.1) - 1).clamp(min=0)
    return F.interpolate(1 + near_shadow * extra_weight, scale_factor=8)


def _compute_contact_weight(batch: Batch) -> Tensor:
    """Return 1, plus CONTACT_WEIGHT within about 8 pixels of where an object has ground or shadow below it."""
    objects = F.avg_pool2d(batch.object_mask, 4) > 0.6
    ground = F.avg_pool2d(torch.maximum(batch.ground_mask, batch.matte), 4) > 0.6
    contact = objects & F.pad(ground[:, :, 2:] & ~objects[:, :, 2:], (0, 0, 0, 2))
    return F.interpolate(1 + CONTACT_WEIGHT * F.max_pool2d(contact.float(), 3, 1, 1), scale_factor=4)
