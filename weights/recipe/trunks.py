"""Paints tree trunks and poles, whose shaded side is as dark as the shadow that continues from it."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe import shapes
from recipe.backgrounds import BackgroundFactory
from recipe.scene import SIZE, Illumination, Scene


def paint_trunk(backgrounds: BackgroundFactory, alpha: np.ndarray) -> np.ndarray:
    """Return the silhouette `alpha` as straight RGBA, in bark or in another material from the corpus."""
    rng, (height, width) = backgrounds.rng, alpha.shape
    if rng.random() < 0.85:
        bark = backgrounds.corpus.sample_image(rng, "bark").image
        scale = max(alpha.sum(1).max(), 12) * rng.uniform(0.7, 1.6) / bark.shape[1]
        bark = cv2.resize(bark, None, fx=scale, fy=scale * rng.uniform(1, 1.5), interpolation=cv2.INTER_AREA)
        color = cv2.copyMakeBorder(bark, 0, height, 0, width, cv2.BORDER_REFLECT)[:height, :width] / 255
    else:
        color = cv2.resize(backgrounds.create_texture_layer(is_horizontal=False)[:110, :width, :3], (width, height))
    return np.dstack([color * np.linspace(*rng.uniform(0.3, 0.9, 2), width)[:, None], alpha]).astype(np.float32)


def create_trunk_scene(backgrounds: BackgroundFactory) -> Scene:
    """Return evenly lit ground with a trunk that rises out of the frame: a painted one, or one in a photo."""
    rng = backgrounds.rng
    if rng.random() < 0.5:
        scene = backgrounds.create_rough_ground()
        alpha = _draw_rising_trunk(rng)
    else:
        scene = _sample_trunk_photo(backgrounds)
        alpha = scene.object_mask[..., 0] * (rng.random() < 0.6)
    color = paint_trunk(backgrounds, alpha)[..., :3] ** rng.uniform(1, 1.8)
    color = (color * (rng.uniform(0.3, 0.6) / color.mean())).clip(0, 1)
    return scene.composite_layer(np.dstack([color * alpha[..., None], alpha]).astype(np.float32))


def add_backlight(rng: Random, scene: Scene) -> Scene:
    """Put the sun behind the scene's objects. Their own shade stays in the target, and their shadows do not."""
    silhouette, shear = scene.object_mask[..., 0], rng.normal(0, 0.4)
    mask = silhouette * (np.arange(SIZE[1]) > np.flatnonzero(silhouette.max(1) > 0.5)[-1] - 20)[:, None]
    for distance in 2.0 ** np.arange(8):
        mask = np.maximum(mask, cv2.warpAffine(mask, np.array([[1, 0, shear * distance], [0, 1, distance]]), SIZE))
    illumination = Illumination.sample_random(rng, min_transmission=0.2, max_transmission=0.7)
    scene = scene.add_shadow(rng, np.maximum(shapes.add_penumbra(rng, mask, 2), silhouette), illumination)
    shade = 1 - np.float32(rng.uniform(0, 0.45)) * cv2.GaussianBlur(scene.object_mask, (0, 0), 3)[..., None]
    image = scene.image * shade
    target = scene.target + (image - scene.target) * scene.object_mask
    return replace(scene, image=image, target=target, matte=scene.matte * (1 - scene.object_mask))


def _sample_trunk_photo(backgrounds: BackgroundFactory) -> Scene:
    """Return the photo reduced, with other ground around it."""
    rng = backgrounds.rng
    photo, scale = Scene.from_labelled_image(backgrounds.corpus.sample_image(rng, "trunks")), rng.uniform(0.2, 0.6)
    (width, height), size = photo.size, (round(photo.size[0] * scale), round(photo.size[1] * rng.uniform(scale, 0.7)))
    border = np.minimum(np.minimum(np.arange(width), np.arange(width)[::-1]), np.arange(height)[::-1, None])
    alpha = (border / np.float32(70)).clip(0, 1)[..., None]
    maps = cv2.resize(np.dstack([photo.image * alpha, alpha]).astype(np.float32), size, interpolation=cv2.INTER_AREA)
    x_step, x = rng.choice([-1, 1]), round(rng.uniform(0.2, 0.8) * SIZE[0] - size[0] / 2)
    layer, object_mask = (
        cv2.warpAffine(array[:, ::x_step], np.array([[1.0, 0, x], [0, 1, 0]]), SIZE)
        for array in (maps, cv2.resize(photo.object_mask, size, interpolation=cv2.INTER_AREA))
    )
    scene = backgrounds.create_rough_ground().composite_layer(layer, is_surface=True)
    return replace(scene, object_mask=object_mask[..., None])


def _draw_rising_trunk(rng: Random) -> np.ndarray:
    base_x, base_y = rng.uniform(0.15, 0.85) * SIZE[0], rng.uniform(0.25, 0.8) * SIZE[1]
    rows, columns = np.ogrid[: SIZE[1], : SIZE[0]]
    half_width, height, roughness = rng.uniform(6, 45), base_y - rows, 0.5 * shapes.create_noise(rng, SIZE, 7)
    across = np.abs(columns - base_x - height * rng.normal(0, 0.06)) / half_width
    flare = 1 + rng.uniform(0, 0.45) * np.exp(-height.clip(0) / (0.7 * half_width))
    sides = ((flare - across) * half_width + roughness).clip(0, 1)
    return sides * ((height - 0.3 * half_width * across**2) / rng.uniform(2, 9) + roughness).clip(0, 1)
