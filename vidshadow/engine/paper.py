"""Adjusts the residual on a page or a whiteboard, so that its paper comes out in the color of its lit part.

The eye sees any blotch on paper, and the generator's depth and color are only approximate.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.engine.filters import (
    blend_maps,
    compute_mean,
    compute_weighted_mean,
    dilate_map,
    downsample_map,
    encode_log,
    erode_map,
    linear_step,
    spread_sums,
    upsample_map,
)
from vidshadow.engine.matte import zero_faint_matte
from vidshadow.engine.state import MIN_PAPER_FRACTION, PAPER_CHANNEL, PAPER_LOGIT_RANGE
from vidshadow.models.color import compute_luma, rgb_to_ycbcr
from vidshadow.models.residual import MAX_DEPTH, relight_planes

SHADED_FRACTION_RANGE = 0.003, 0.02
"""Of the paper. An evenly lit page is left alone."""

INK_CONTRAST = 0.06
"""In log luma below the brightest pixels nearby."""

PICTURE_CONTRAST = 0.3
PICTURE_CHROMA = 0.04
"""What differs this much from the lit paper, in log luma or in chroma, is a printed picture or a highlighter."""

LUMA_STRENGTH = 0.8
"""The fraction of the error in log luma that is corrected. The rest is mostly the lamp's falloff."""

CHROMA_DAMPING = 0.005


def even_out_paper(
    image: Tensor, context: Tensor, matte: Tensor, depth: Tensor, offset: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the adjusted matte, depth and offset. They are unchanged without paper."""
    paper = linear_step(context[:, PAPER_CHANNEL, None], *PAPER_LOGIT_RANGE)
    is_page = linear_step(compute_mean(paper), MIN_PAPER_FRACTION, 2 * MIN_PAPER_FRACTION)
    # The closing fills printed pictures and deep shadows, which the context is unsure of.
    paper = upsample_map(erode_map(dilate_map(paper, 7), 7), 8)
    planes, half_matte = rgb_to_ycbcr(downsample_map(image, 2)), downsample_map(matte, 2)
    strength = paper * is_page * linear_step(compute_weighted_mean(half_matte, paper), *SHADED_FRACTION_RANGE)
    half_depth, half_offset = upsample_map(torch.cat([depth, offset], 1), 2).split(3, 1)
    relit = relight_planes(planes, half_matte, half_depth, half_offset).clamp(max=1.0)
    is_blank, is_lit = _find_blank_paper(relit, paper, half_matte)
    lit_luma, lit_chroma = compute_weighted_mean(relit, is_lit).split([1, 2], 1)

    # The luma offset becomes depth, since only a gain restores the ink's contrast.
    luma_depth = (half_depth[:, :1] + half_offset[:, :1] / (lit_luma + 0.01)).clamp(0.0, MAX_DEPTH)
    luma_depth = downsample_map(luma_depth, 2)
    old_transmittance = 1 - matte * upsample_map(luma_depth, 4)
    # Maxima, because between small letters only single pixels show blank paper.
    level = dilate_map(encode_log(F.max_pool2d(compute_luma(image) / old_transmittance, 2)), 3)
    error = LUMA_STRENGTH * (level - compute_weighted_mean(level, is_lit))
    lit_factor, shaded_factor = (
        _fit_locally(error, is_blank * weight, 0).exp() for weight in (1 - half_matte, half_matte)
    )
    new_depth = torch.maximum(luma_depth, 1 - (1 - luma_depth) * shaded_factor).clamp(0.1, MAX_DEPTH)
    factor = blend_maps(upsample_map(lit_factor, 4), upsample_map(shaded_factor, 4), matte)
    new_matte = ((1 - old_transmittance * factor) / upsample_map(new_depth, 4)).clamp(0.0, 1.0)

    # Least squares for the offset that gives blank paper the lit chroma. Ink and pictures get less, as they are darker.
    half_matte = downsample_map(new_matte, 2)
    chroma_error = lit_chroma * (1 - half_matte * upsample_map(new_depth, 2)) - planes[:, 1:]
    chroma_offset = _fit_locally(chroma_error / (half_matte + 1e-3), is_blank * half_matte * half_matte, CHROMA_DAMPING)
    chroma_offset = chroma_offset * (downsample_map(relit[:, :1], 2) / (lit_luma + 0.01)).clamp(0.0, 1.0)
    new_offset = torch.cat([0 * new_depth, chroma_offset], 1)

    small_strength = downsample_map(strength, 2)
    return (
        zero_faint_matte(blend_maps(matte, new_matte, upsample_map(strength, 2))),
        blend_maps(depth, new_depth, small_strength),
        blend_maps(offset, new_offset, small_strength),
    )


def _find_blank_paper(relit: Tensor, paper: Tensor, matte: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight for the unprinted pixels of the YCbCr `relit`, and one for those of them that are lit."""
    log_luma = encode_log(relit[:, :1].relu())
    paper_level = erode_map(dilate_map(log_luma, 9), 9)
    is_blank = paper * linear_step(paper_level - log_luma, INK_CONTRAST, 0)
    is_lit = is_blank * (linear_step(matte, 0.2, 0) + 0.01)
    # The first mean includes printed pictures, which are darker.
    is_lit = is_lit * linear_step(log_luma - compute_weighted_mean(log_luma, is_lit), -0.1, 0)
    lit_color = compute_weighted_mean(relit, is_lit)
    darkening = encode_log(lit_color[:, :1].relu()) - log_luma
    # In a shadow, the generator's own error adds to the distance.
    chroma_distance = (relit[:, 1:] - lit_color[:, 1:]).abs().amax(1, keepdim=True) / (1 + 2 * matte)
    is_blank = is_blank * linear_step(darkening, PICTURE_CONTRAST, PICTURE_CONTRAST / 2)
    return is_blank * linear_step(chroma_distance, PICTURE_CHROMA, PICTURE_CHROMA / 2), is_lit


def _fit_locally(values: Tensor, weight: Tensor, damping: float) -> Tensor:
    """Return the weighted mean of the nearest `values`, at half their resolution. `damping` pulls it towards 0."""
    sums = spread_sums(downsample_map(torch.cat([values * weight, weight], 1), 2))
    return sums[:, :-1] / (sums[:, -1:] + damping + 1e-4)
