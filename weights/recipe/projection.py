"""Projects an occluder's silhouette onto the ground and walls. Masks are (H, W) float32, 1 in the umbra."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe.scene import SIZE, Scene
from recipe.shapes import Point, sample_log_uniform

VERTICAL_SUPERSAMPLING = 4
"""With less, a foreshortened shadow breaks into dashes."""


@dataclass(frozen=True)
class Sun:
    shadow_vector: np.ndarray
    """From an occluder's base to the tip of its shadow: x and y, in occluder heights."""
    foreshortening: float
    """The ground's vertical scale, which is smaller the lower the camera is."""

    @classmethod
    def sample_random(cls, rng: Random, *, behind_camera: bool) -> Self:
        foreshortening = sample_log_uniform(rng, 0.25 if behind_camera else 0.12, 0.7)
        angle = rng.choice([-1, 1]) * rng.uniform(0.5, 1.35) - np.pi / 2 if behind_camera else rng.uniform(0, 2 * np.pi)
        length = sample_log_uniform(rng, 0.9 if behind_camera else 0.25, 2.2)
        vector = length * np.array([np.cos(angle), foreshortening * np.sin(angle)])
        vector[1] = np.copysign(max(abs(vector[1]), 0.07), vector[1])
        return cls(vector, foreshortening)

    def find_wall_fraction(self, scene: Scene, base: Point, height: float) -> float | None:
        """Return the fraction of an occluder's `height` at which its shadow reaches a wall, or None if it does not."""
        fractions = np.linspace(0, 0.8, 11)
        points = np.array(base) + fractions[:, None] * height * self.shadow_vector
        x, y = points.clip(0, np.array(scene.size) - 1).astype(int).T
        index = (scene.ground_mask[y, x, 0] < 0.75).argmax()
        is_wall = index and self.shadow_vector[1] < 0 and scene.object_mask[y[index], x[index], 0] < 0.75
        return float(fractions[index]) if is_wall else None


@dataclass(frozen=True)
class Occluder:
    silhouette: np.ndarray
    base: Point
    """The middle of its bottom edge in the scene."""

    def translate_layer(self, layer: np.ndarray, shift: np.ndarray | Point = (0, 0), y_scale: float = 1) -> np.ndarray:
        """Return `layer`, which has the silhouette's size, in the scene at `base + shift`."""
        (height, width), (x, y) = self.silhouette.shape, np.add(self.base, shift)
        transform = np.array([[1, 0, round(x - width / 2)], [0, y_scale, round(y - height * y_scale)]], float)
        return cv2.warpAffine(layer, transform, SIZE)

    def project_on_ground(self, sun: Sun, contact_fraction: float) -> np.ndarray:
        """The shadow starts `contact_fraction` of the occluder's height above its base."""
        (height, width), (x, y) = self.silhouette.shape, sun.shadow_vector
        # The occluder's width projects at right angles, on the ground, to the shadow's direction.
        width_axis = np.array([-y / sun.foreshortening, x * sun.foreshortening]) * -np.sign(y)
        width_axis /= np.hypot(x, y / sun.foreshortening)
        origin = self.base + (sun.shadow_vector - (0, contact_fraction)) * height - width_axis * width / 2
        transform = np.column_stack([width_axis, -sun.shadow_vector, origin]) * [[1], [VERTICAL_SUPERSAMPLING]]
        shadow = cv2.warpAffine(self.silhouette, transform, (SIZE[0], SIZE[1] * VERTICAL_SUPERSAMPLING))
        thickness = np.ones((max(round(height * 0.04 * sun.foreshortening * VERTICAL_SUPERSAMPLING), 1), 1))
        return cv2.resize(cv2.dilate(shadow, thickness), SIZE, interpolation=cv2.INTER_AREA)

    def project_from_feet(self, rng: Random, sun: Sun) -> np.ndarray:
        """Return the ground shadow, joined to every foot by the shadow of the silhouette's lowest rows."""
        height = len(self.silhouette)
        feet = self.silhouette * (np.arange(height) > height * rng.uniform(0.86, 0.95))[:, None]
        shifts = np.linspace(0.3, 1, 3)[:, None] * (sun.shadow_vector * rng.uniform(0.03, 0.15) + (0, 0.02)) * height
        contact_shadows = [self.translate_layer(feet, shift, 0.8) for shift in shifts]
        return np.max([self.project_on_ground(sun, rng.uniform(0.02, 0.07)), *contact_shadows], 0)

    def project_on_wall(self, rng: Random, sun: Sun, wall_fraction: float) -> np.ndarray:
        """Return the shadow of the part above `wall_fraction` of the height. An oblique wall widens and shears it."""
        height, width = self.silhouette.shape
        x, y = self.base + sun.shadow_vector * wall_fraction * height
        x_scale, shear = sample_log_uniform(rng, 0.8, 1.9), rng.uniform(-0.5, 0.5)
        top = y - (1 - wall_fraction) * height - shear * width / 2
        return cv2.warpAffine(self.silhouette, np.array([[x_scale, 0, x - x_scale * width / 2], [shear, 1, top]]), SIZE)

    def project_volume(self, rng: Random, sun: Sun) -> tuple[np.ndarray, np.ndarray]:
        """Return a vehicle's shadow, which also lies beneath and beside it, and its ambient occlusion."""
        height, high_sun = len(self.silhouette), Sun(0.6 * sun.shadow_vector, sun.foreshortening)
        beneath = self.translate_layer(self.silhouette, (0, height * rng.uniform(0.05, 0.24)), 0.6)
        beside = [
            self.translate_layer(self.silhouette, (high_sun.shadow_vector * distance + (0, 0.04)) * height, 0.6)
            for distance in (0.15, 0.3, 0.45)
        ]
        shadow = np.max([self.project_on_ground(high_sun, 0.12), beneath, *beside], 0)
        occlusion = cv2.GaussianBlur(np.maximum(beneath, beside[0]), (0, 0), height * rng.uniform(0.03, 0.09))
        return shadow, (occlusion * rng.uniform(0.5, 1.6)).clip(0, 0.95)
