"""Adds buildings and trees to a top-down photo, and casts their shadows from a height map."""

import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe.corpus import Corpus
from recipe.scene import SIZE, Scene
from recipe.shapes import create_noise, sample_log_uniform


def add_buildings(corpus: Corpus, rng: Random, scene: Scene) -> tuple[Scene, np.ndarray]:
    """Return the scene with roofs and crowns, and their (H, W) heights in pixels. Dark roofs are not shadows."""
    scale, angle = sample_log_uniform(rng, 6, 40), rng.uniform(0, 90)
    heights, color = np.zeros(SIZE[::-1], np.float32), np.zeros((*SIZE[::-1], 3), np.float32)
    for _ in range(int(rng.uniform(0.2, 1) * 2600 / scale**1.45)):
        center, height = rng.uniform(0, SIZE), scale * sample_log_uniform(rng, 0.3, 2.5)
        if rng.random() < 0.2:
            radii = rng.uniform(0.25, 0.5, 14) * scale
            directions = np.linspace(0, 2 * np.pi, 14, endpoint=False)
            outline = center + radii[:, None] * np.column_stack([np.cos(directions), np.sin(directions)])
            paint, height = np.array([0.27, 0.36, 0.2]) * rng.uniform(0.6, 1.3), 0.4 * height
        else:
            outline = cv2.boxPoints((tuple(center), tuple(rng.uniform(0.5, 1.5, 2) * scale), angle))
            paint = rng.uniform(0.25, 1) ** 0.6 * np.exp(rng.normal(0, rng.choice([0.02, 0.02, 0.12]), 3))
        polygon = [outline.round().astype(np.int32)]
        cv2.fillPoly(heights, polygon, height)
        cv2.fillPoly(color, polygon, paint.tolist())
    detail = cv2.resize(corpus.sample_image(rng, "aerial").image, SIZE, interpolation=cv2.INTER_AREA).mean(2)
    relief = ((detail + 20) / (cv2.blur(detail, (9, 9)) + 20)).clip(0.7, 1.3) + 0.03 * create_noise(rng, SIZE, 3)
    layer = np.dstack([(color * relief[..., None]).clip(0, 1), heights > 0]).astype(np.float32)
    return scene.composite_layer(cv2.GaussianBlur(layer, (0, 0), 0.5), is_surface=True), heights


def cast_height_shadows(rng: Random, heights: np.ndarray) -> np.ndarray:
    """Return the mask of what `heights` hides from a random sun."""
    azimuth, drop_per_pixel = rng.uniform(0, 2 * np.pi), sample_log_uniform(rng, 0.6, 2)
    direction, shadow_heights = np.array([np.cos(azimuth), np.sin(azimuth)]), heights
    for distance in 2.0 ** np.arange(7):
        transform = np.column_stack([np.eye(2), distance * direction])
        shifted = cv2.warpAffine(shadow_heights, transform, SIZE, flags=cv2.INTER_NEAREST)
        shadow_heights = np.maximum(shadow_heights, shifted - np.float32(distance * drop_per_pixel))
    return cv2.GaussianBlur((shadow_heights > heights + 0.5).astype(np.float32), (0, 0), rng.uniform(0.4, 0.9))
