"""Model-labels the real shadows of photos that have only segmentation labels.

The teacher is an earlier generator. The segmentation overrules it on objects, and the lit ground beside a shadow gives
the target's color, so the student learns neither the teacher's erased feet nor its stains.
"""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from recipe.scene import Scene
from recipe.shapes import dilate_mask
from vidshadow.models.generator import GuidedGenerator
from vidshadow.models.grid import KEYFRAME_STRIDE, PLATE_STRIDE
from vidshadow.models.residual import relight_rgb
from vidshadow.models.weights import load_generator
from vidshadow.training.features import dequantize_features

MIN_EDGE_GRADIENT = 0.055
"""The mean fall in log luma per pixel across a region's outline, below which it is not a cast shadow."""

MIN_DETACHED_MATTE = 0.7
"""The mean matte that a region needs if it touches no object."""

UNDETECTED_WEIGHT = 0.25
"""The weight of the label "lit" on dark ground where the teacher finds no shadow."""


class ShadowLabeller:
    def __init__(self, weights: Path) -> None:
        generator = load_generator(weights)
        assert isinstance(generator, GuidedGenerator)
        self._generator = generator

    def label_scene(self, scene: Scene, features: np.ndarray) -> Scene:
        """Return `scene` with its ground, matte and target labelled. Uncertain pixels are marked invalid."""
        matte, relit, ground_probability = self._predict_scene(scene, features)
        is_object = scene.object_mask[..., 0] > 0.75
        is_false_shadow = _find_false_shadows(scene.image, matte, is_object)
        matte = matte * ~is_false_shadow
        # The teacher's ground is per patch, so it is extended up to the objects that stand on it.
        near_ground = cv2.dilate(ground_probability, np.ones((9, 17)))
        is_ground = np.where(dilate_mask(is_object, 21), near_ground, ground_probability) > 0.55
        is_ground = (is_ground & ~is_object) | (scene.ground_mask[..., 0] > 0.75)
        is_lit_ground = is_ground & ~dilate_mask((matte > 0.1) | is_object, 5)

        ground_color = _interpolate_from_mask(scene.image, is_lit_ground)
        luma, ground_luma = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + 0.02 for image in (scene.image, ground_color))
        is_dark = cv2.morphologyEx((luma < 0.85 * ground_luma).astype(np.uint8), cv2.MORPH_OPEN, np.ones((2, 5))) > 0
        is_beside_ground = dilate_mask(is_ground, 15) & ~is_object
        is_umbra = (matte > np.where(is_ground, 0.35, 0.8)) & is_beside_ground & (luma < 0.72 * ground_luma)
        is_umbra = cv2.morphologyEx(is_umbra.astype(np.uint8), cv2.MORPH_OPEN, np.ones((2, 3))) > 0
        is_uncertain = (is_beside_ground & dilate_mask(is_dark, 5)) | dilate_mask(matte > 0.5, 7)
        is_lit = is_object | is_false_shadow | ~is_uncertain
        lit_confidence = np.maximum(is_lit, UNDETECTED_WEIGHT * ~dilate_mask(matte > 0.1, 7))

        # If the teacher's result is far from the lit ground's color, that ground is probably another material.
        log_ratio = np.log((ground_color + 0.02) / (_interpolate_from_mask(relit, is_umbra) + 0.02))
        is_same_material = (np.abs(log_ratio).max(2) < 0.8) & (np.ptp(log_ratio, axis=2) < 0.45)
        is_penumbra = dilate_mask(is_umbra, 5) & ~is_umbra & is_ground & is_same_material
        relit_luma = cv2.cvtColor(relit, cv2.COLOR_RGB2GRAY)[..., None] + 0.02
        texture = np.sqrt(relit_luma / (_interpolate_from_mask(relit_luma, is_umbra, (5, 3)) + 1e-3))
        shadow_color = ground_color * np.where(is_umbra[..., None], texture, 1)
        target = np.where((is_umbra | is_penumbra)[..., None], shadow_color.clip(0, 1), scene.image)
        umbra_luma = _interpolate_from_mask(luma[..., None], is_umbra)[..., 0]
        edge_matte = ((ground_luma - luma) / np.maximum(ground_luma - umbra_luma, 0.05)).clip(0, 1)

        def convert_to_plane(mask: np.ndarray) -> np.ndarray:
            return mask.astype(np.float32)[..., None]

        return replace(
            scene,
            target=target,
            matte=convert_to_plane(np.where(is_umbra, 1, edge_matte * is_penumbra)),
            matte_valid_mask=convert_to_plane(np.maximum(lit_confidence, is_umbra | is_penumbra)),
            target_valid_mask=convert_to_plane(is_lit | is_penumbra | (is_umbra & is_same_material)),
            ground_mask=convert_to_plane(np.select([is_ground, is_object | (near_ground < 0.15)], [1, 0], 0.5)),
            object_mask=scene.object_mask * convert_to_plane(~is_ground),
            receiver_mask=np.maximum(scene.receiver_mask, convert_to_plane(is_ground)),
        )

    @torch.no_grad()
    def _predict_scene(self, scene: Scene, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (H, W) matte, the (H, W, 3) relit image and the (H, W) probability of ground."""
        image = torch.from_numpy(scene.image).permute(2, 0, 1)[None]
        context = self._generator.head(dequantize_features(features)[None], image)
        plate = torch.zeros(1, 4, *(side // PLATE_STRIDE for side in image.shape[2:]))
        residual = self._generator.predict_frame(image, context, F.avg_pool2d(image, KEYFRAME_STRIDE), plate).residual
        relit = relight_rgb(image, residual)[0].clamp(0, 1).permute(1, 2, 0).contiguous()
        return residual.matte[0, 0].numpy(), relit.numpy(), cv2.resize(context[0, 1].sigmoid().numpy(), scene.size)


def _find_false_shadows(image: np.ndarray, matte: np.ndarray, is_object: np.ndarray) -> np.ndarray:
    """Return the regions of `matte` that have no edge in `image`, or are weak and touch no object.

    They are mostly the gradual shade beside a bush, and dark patches of rough ground.
    """
    region_mask = cv2.morphologyEx((matte > 0.4).astype(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3)))
    log_luma = np.log(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + 0.05)
    luma_gradient, mask_gradient = (
        np.array(np.gradient(cv2.GaussianBlur(plane.astype(np.float32), (0, 0), 1.2)))
        for plane in (log_luma, region_mask)
    )
    mask_gradient *= ~dilate_mask(is_object, 5)
    components = cv2.connectedComponents(cv2.dilate(region_mask, np.ones((7, 7))))[1].astype(np.intp)
    total_fall = np.bincount(components.ravel(), -(luma_gradient * mask_gradient).sum(0).ravel())
    outline_length = np.bincount(components.ravel(), np.hypot(*mask_gradient).ravel())
    area, total_matte, contact_area = (
        np.bincount(components.ravel(), (region_mask * weight).ravel())
        for weight in (1, matte, dilate_mask(is_object, 9))
    )
    is_weak = (total_matte < MIN_DETACHED_MATTE * area) & (contact_area == 0)
    return (is_weak | (total_fall < MIN_EDGE_GRADIENT * outline_length))[components] & (components > 0)


def _interpolate_from_mask(values: np.ndarray, mask: np.ndarray, window: tuple[int, int] = (21, 9)) -> np.ndarray:
    """Return, for each pixel, the mean of the (H, W, C) `values` over the nearest pixels of `mask`."""
    weighted = np.dstack([values * mask[..., None], mask]).astype(np.float32)
    sums = cv2.blur(cv2.blur(weighted, window), window) + 0.05 * cv2.blur(weighted, (121, 61))
    return (sums[..., :-1] / (sums[..., -1:] + 1e-5)).clip(0)
