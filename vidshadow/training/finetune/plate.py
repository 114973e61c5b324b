"""Assembles a scene's lit appearance across time. No single frame has to be fully lit."""

from collections.abc import Sequence

import cv2
import numpy as np

from vidshadow.training.finetune.imaging import (
    compute_attenuation,
    compute_luma,
    compute_texture,
    correlate_textures,
    downsample_area,
    linear_step,
    resize_like,
    to_float,
)

LIT_QUANTILE = 0.7
"""The temporal quantile of a pixel's luma that is taken as lit. A higher one is more often a bright passing object."""

BRIEFLY_LIT_QUANTILE = 0.93
"""Replaces LIT_QUANTILE where it is much brighter and shows the same texture: a surface that is mostly in shadow."""

STATISTICS_STRIDE = 2
"""Working pixels per side of one pixel of the temporal statistics and their weights."""

EXPOSURE_TOLERANCE = 0.05
"""The half-width, in log luma, of the cluster of pixels that sets a frame's exposure."""


def estimate_exposures(images: Sequence[np.ndarray], relit_images: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (N, 3) gain of each registered uint8 image against the scene, measured on its lit pixels.

    `relit_images` are `images` with as much shadow removed as is known. They give the reference to compare with.
    """
    log_images, log_relit = (
        np.log(np.stack([to_float(downsample_area(image, 8)).reshape(-1, 3) for image in sequence]) + 0.01)
        for sequence in (images, relit_images)
    )
    log_highlights = np.quantile(log_relit.mean(2), 0.9, 1)
    log_highlights -= np.median(log_highlights)
    log_exposures = log_highlights[:, None].repeat(3, 1)
    for _ in range(2):
        reference = np.quantile(log_relit - log_exposures[:, None], 0.75, 0)
        log_exposures = np.stack(list(map(_find_lit_mode, log_images - reference, log_highlights)))
        log_exposures -= np.median(log_exposures, 0)
    return np.exp(log_exposures).clip(0.2, 5).astype(np.float32)


def assemble_plate(
    images: Sequence[np.ndarray], exposures: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the float image whose every pixel is the mean of the uint8 `images` that show it lit, at exposure 1.

    `weights` is (N, H / STATISTICS_STRIDE, W / STATISTICS_STRIDE), positive, and uniform by default.
    """
    lumas = np.stack(
        [
            cv2.blur(compute_luma(to_float(downsample_area(image, STATISTICS_STRIDE)) / exposure), (3, 3))
            for image, exposure in zip(images, exposures, strict=True)
        ]
    )
    weights = np.ones_like(lumas) if weights is None else weights
    order = lumas.argsort(0)
    cumulative_weights = np.cumsum(np.take_along_axis(weights, order, 0), axis=0)

    def average_near_quantile(quantile: float) -> np.ndarray:
        rank = (cumulative_weights < quantile * cumulative_weights[-1]).sum(0, keepdims=True)
        level = np.take_along_axis(lumas, np.take_along_axis(order, rank, 0), 0)
        kernel = weights * np.exp(-(((lumas - level) / (0.04 * level + 0.005)) ** 2).clip(max=30))
        kernel /= kernel.sum(0)
        total = np.zeros(images[0].shape, np.float32)
        for image, exposure, weight in zip(images, exposures, kernel, strict=True):
            total += (
                cv2.transform(image.astype(np.float32), np.diag(1 / (255 * exposure)))
                * (resize_like(weight, image)[..., None])
            )
        return total

    typical, brightest = average_near_quantile(LIT_QUANTILE), average_near_quantile(BRIEFLY_LIT_QUANTILE)
    is_brighter = linear_step(compute_attenuation(typical, brightest)[0], 0.15, 0.3)
    # Pixels that are equal in both images would correlate, and validate the outline of a bright object.
    correlation = correlate_textures(
        compute_texture(typical) * is_brighter, compute_texture(brightest) * is_brighter, 15
    )
    # The dilation includes the penumbra around the briefly lit region.
    blend = cv2.blur(cv2.dilate(is_brighter * linear_step(correlation, 0.35, 0.5), np.ones((9, 9))), (5, 5))
    return typical + (brightest - typical) * blend[..., None]


def _find_lit_mode(log_ratios: np.ndarray, log_highlight_ratio: float) -> np.ndarray:
    """Return the brightest well-populated mode of (N, 3) `log_ratios`. The median fails in a mostly shadowed frame.

    A mode far above `log_highlight_ratio` is ignored: it comes from pixels that are shadowed in the reference.
    """
    levels = log_ratios.mean(1)
    candidates = np.minimum(np.quantile(levels, np.linspace(0.3, 0.95, 14)), log_highlight_ratio + 0.3)
    distances = np.abs(levels - candidates[:, None])
    counts = (distances < EXPOSURE_TOLERANCE).sum(1)
    distance = distances[np.flatnonzero(counts >= 0.3 * counts.max())[-1]]
    return np.median(log_ratios[distance <= max(2 * EXPOSURE_TOLERANCE, distance.min())], 0)
