"""The inputs of one training step, and the generator's outputs for them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

EMPTY_TENSOR = torch.zeros(1, 1, 1, 1)
"""The default of an absent field. It broadcasts as all zeros."""


class Batch(NamedTuple):
    """Pairs of one scene under different shadows: an even row is branch A, and the next row is its branch B.

    Any rows after the pairs are shadow-free references. Images and masks are (B, C, H, W) float32 in 0..1.
    """

    image: Tensor
    is_shadow_free: Tensor
    """(B,) bool."""
    overlap_mask: Tensor
    """(pair_count, 1, H, W): 1 where both branches show the same surface."""
    features: Tensor = EMPTY_TENSOR
    plate: Tensor = EMPTY_TENSOR
    target: Tensor = EMPTY_TENSOR
    """`image` without its shadows."""
    target_valid_mask: Tensor = EMPTY_TENSOR
    matte: Tensor = EMPTY_TENSOR
    matte_valid_mask: Tensor = EMPTY_TENSOR
    ground_mask: Tensor = EMPTY_TENSOR
    """0.5 where unlabelled."""
    object_mask: Tensor = EMPTY_TENSOR
    """0.5 where unlabelled. If it is absent, the `things` loss takes what lies outside `overlap_mask` for objects."""
    paper_mask: Tensor = EMPTY_TENSOR
    """1 on a page or a whiteboard."""


BatchLoader = Callable[[int, int], Batch]
"""Maps a batch index and a pair count to a batch, deterministically, so that a resumed run sees the same batches."""


class GeneratorOutput(NamedTuple):
    relit: Tensor
    """RGB."""
    native_input: Tensor
    native_output: Tensor
    """The image and `relit` in the generator's own color space, in which S3R-Net's losses are computed."""
    matte_logit: Tensor = EMPTY_TENSOR
    context: Tensor = EMPTY_TENSOR
    depth: Tensor = EMPTY_TENSOR
    offset: Tensor = EMPTY_TENSOR
    object_logit: Tensor = EMPTY_TENSOR


def split_branches(batch: Batch, tensor: Tensor) -> tuple[Tensor, Tensor]:
    paired_rows = tensor[: 2 * len(batch.overlap_mask)]
    return paired_rows[0::2], paired_rows[1::2]


def uint8_to_tensor(images: Tensor) -> Tensor:
    """Convert (B, H, W, C) uint8 to (B, C, H, W) float32 in 0..1."""
    return images.permute(0, 3, 1, 2).contiguous().float().div_(255)


def to_uint8(image: np.ndarray) -> np.ndarray:
    """Convert floats in 0..1 to uint8, with clipping and rounding."""
    return (image.clip(0, 1) * 255 + 0.5).astype(np.uint8)
