"""Image operations shared by mining and validation.

An image is (H, W, 3) gamma-encoded RGB and a map is (H, W). Both are float32 in 0..1 unless a docstring says uint8.
"""

import cv2
import numpy as np

LOG_OFFSET = 0.03
"""Added before a logarithm, so that noise near black does not dominate a ratio."""

CHANGE_RANGE = 0.08, 0.16
"""Absolute log ratios to the plate: a pixel is unchanged up to the first and changed from the second."""

MAX_TINT_RATIO = 1.8
"""No shadow exceeds this result of `compute_tint_ratio`."""

MIN_TEXTURE_CORRELATION = 0.6


def to_float(uint8_array: np.ndarray) -> np.ndarray:
    return uint8_array / np.float32(255)


def compute_luma(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def linear_step(values: np.ndarray, start: float, end: float) -> np.ndarray:
    """Map `start` to 0 and `end` to 1, linearly, and clip to that range. `start` may exceed `end`."""
    return np.clip((values - start) * (1 / (end - start)), 0, 1)


def downsample_area(array: np.ndarray, factor: int) -> np.ndarray:
    return cv2.resize(array, (array.shape[1] // factor, array.shape[0] // factor), interpolation=cv2.INTER_AREA)


def resize_like(array: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return cv2.resize(array, reference.shape[1::-1])


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate a boolean `mask` with a square of side 2 * `radius` + 1."""
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)) > 0


def erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    return ~dilate_mask(~mask, radius)


def compute_attenuation(image: np.ndarray, plate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return log(`plate` / `image`) after a 3x3 blur, in luma and per channel. It is positive in a shadow."""
    image, plate = (cv2.GaussianBlur(array, (3, 3), 0) + LOG_OFFSET for array in (image, plate))
    return np.log(compute_luma(plate) / compute_luma(image)), np.log(plate / image)


def compute_tint_ratio(attenuation: np.ndarray, channel_attenuation: np.ndarray) -> np.ndarray:
    """Return the change of chromaticity, as a multiple of what typical sky light can cause at this `attenuation`."""
    return compute_channel_max(np.abs(channel_attenuation - attenuation[..., None])) / (
        0.1 + 0.25 * attenuation.clip(0)
    )


def compute_channel_max(image: np.ndarray) -> np.ndarray:
    # About ten times faster than a reduction over the innermost axis.
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def compute_texture(image: np.ndarray) -> np.ndarray:
    """Return band-passed log luma over its local magnitude. Shading cancels, and a shadow's edge has bounded weight."""
    log_luma = cv2.log(compute_luma(image) + np.float32(12 / 255))
    band = cv2.GaussianBlur(log_luma, (0, 0), 0.7) - cv2.GaussianBlur(log_luma, (0, 0), 2)
    return band / (cv2.blur(np.abs(band), (7, 7)) + 0.004)


def correlate_textures(texture: np.ndarray, reference: np.ndarray, window_size: int) -> np.ndarray:
    """Return the local correlation of two results of `compute_texture`. It is near 0 where either is featureless."""
    products = texture * reference, texture * texture, reference * reference
    covariance, variance, reference_variance = (cv2.blur(product, (window_size,) * 2) for product in products)
    return covariance / np.sqrt((variance + 0.05) * (reference_variance + 0.05))


def match_textures(image: np.ndarray, plate: np.ndarray) -> np.ndarray:
    """Return where `image` shows the surface of `plate`, however it is lit. It is False on featureless surfaces."""
    return correlate_textures(compute_texture(image), compute_texture(plate), 9) > MIN_TEXTURE_CORRELATION
