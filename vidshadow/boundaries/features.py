"""Computes features that compare the two sides of each boundary."""

import cv2
import numpy as np

from vidshadow.boundaries.candidates import SCALES, Boundaries, compute_gradient

TEXTON_COUNT = 16
TAP_OFFSETS = np.array([0.5, 1.25, 2.2], np.float32)
"""Where the positive half of a Gaussian's derivative is sampled, in standard deviations from the boundary."""

TAP_CLEARANCE_PIXELS = 1
"""Added to each offset, because a watershed line lies on one side of its edge."""


class SideSampler:
    """Samples feature maps on the darker and on the brighter side of each boundary pixel."""

    def __init__(self, boundaries: Boundaries, gray: np.ndarray) -> None:
        self._boundaries = boundaries
        x, y = boundaries.points.T
        gradients = np.column_stack(
            [derivative[y, x] for derivative in compute_gradient(cv2.GaussianBlur(gray, (0, 0), 1.2))]
        )
        self._normals = gradients / (np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-6)

    def sample_at_distance(self, feature_maps: np.ndarray, distance: float) -> np.ndarray:
        """Return (2, P, C) samples of (h, w, C) `feature_maps` at `distance` image pixels along the normals."""
        coordinates = self._boundaries.points + 0.5 + self._normals * np.array([-distance, distance])[:, None, None]
        height, width = self._boundaries.shape
        x, y = coordinates[..., 0] * (feature_maps.shape[1] / width), coordinates[..., 1] * (len(feature_maps) / height)
        index = y.clip(0, len(feature_maps) - 1).astype(int) * feature_maps.shape[1] + x.clip(
            0, feature_maps.shape[1] - 1
        ).astype(int)
        return feature_maps.reshape(len(feature_maps) * feature_maps.shape[1], -1).take(index, 0)

    def sample_filtered(self, feature_maps: np.ndarray, scale: float) -> np.ndarray:
        """Return (2, P, C) samples weighted by the positive half of an oriented Gaussian derivative."""
        blurred = cv2.GaussianBlur(feature_maps, (0, 0), 0.6 * scale)
        return np.average(
            [self.sample_at_distance(blurred, TAP_CLEARANCE_PIXELS + tap * scale) for tap in TAP_OFFSETS],
            0,
            TAP_OFFSETS * np.exp(-(TAP_OFFSETS**2) / 2),
        )

    def average_columns(self, columns: list[np.ndarray]) -> np.ndarray:
        return np.column_stack([self._boundaries.average_per_boundary(column) for column in np.column_stack(columns).T])


def compute_features(rgb: np.ndarray, boundaries: Boundaries, textons: np.ndarray) -> np.ndarray:
    """Return (count, 48): at each of four scales, nine color ratios, texture distance, skewness and darkness."""
    image = rgb / np.float32(255)
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    sampler, columns = SideSampler(boundaries, gray), []
    responses = compute_texture_responses(gray)
    texton_indices = (responses @ textons.T - (textons**2).sum(1) / 2).argmax(2)
    one_hot_textons = np.eye(len(textons), dtype=np.float32)[texton_indices]
    moments = cv2.resize(
        cv2.merge([gray, gray**2, gray**2 * gray]), texton_indices.shape[::-1], interpolation=cv2.INTER_AREA
    )
    for scale in SCALES:
        colors = sampler.sample_filtered(image, scale).astype(np.float32)
        lab = cv2.cvtColor(colors, cv2.COLOR_RGB2Lab) + np.array([0, 128, 128])
        color_channels = np.dstack([colors, lab / 100, colors / (colors.sum(2, keepdims=True) + 0.02)]) + 0.01
        window = (2 * round(1.5 * scale) + 1,) * 2
        dark, bright = sampler.sample_at_distance(cv2.blur(one_hot_textons, window), window[0] + 1)
        mean, square, cube = sampler.sample_at_distance(cv2.blur(moments, window), window[0] + 1).transpose(2, 0, 1)
        skewness = (cube - 3 * mean * square + 2 * mean**3) / (np.abs(square - mean**2) + 1e-4) ** 1.5
        columns += [
            color_channels.min(0) / color_channels.max(0),
            ((dark - bright) ** 2 / (dark + bright + 1e-6)).sum(1) / 2,
            np.tanh(np.abs(skewness[0] - skewness[1]) / 4),
            colors.mean(2).min(0),
        ]
    return sampler.average_columns(columns)


def compute_guide_features(
    rgb: np.ndarray, boundaries: Boundaries, matte: np.ndarray, ground_probability: np.ndarray
) -> np.ndarray:
    """Return (count, 11): `ground_probability` on the boundary and per side, and `matte` per side at four scales."""
    sampler = SideSampler(boundaries, cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32))
    ground_probability = cv2.resize(ground_probability, rgb.shape[1::-1])
    matte_columns = [side for scale in (1, 2, 4, 8) for side in sampler.sample_filtered(matte, scale)]
    return sampler.average_columns(
        [
            sampler.sample_at_distance(ground_probability, 0)[0],
            *matte_columns,
            *sampler.sample_at_distance(ground_probability, 20),
        ]
    )


def compute_texture_responses(gray: np.ndarray) -> np.ndarray:
    """Return (H / 2, W / 2, 6) Sobel and Laplacian responses at two scales, on log luma for shadow invariance."""
    log_luma, responses = cv2.log(gray + 0.05), []
    size = (max(gray.shape[1] // 2, 1), max(len(gray) // 2, 1))
    for scale in (0.7, 1.6):
        blurred = cv2.GaussianBlur(log_luma, (0, 0), scale)
        responses += [
            np.abs(response) * scale for response in (*compute_gradient(blurred), 4 * cv2.Laplacian(blurred, -1))
        ]
    return np.sqrt(np.dstack([cv2.resize(response, size, interpolation=cv2.INTER_AREA) for response in responses]))
