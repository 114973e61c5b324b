"""Adds synthetic shadows, and the objects that cast them, to a scene."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe import shapes
from recipe.backgrounds import BackgroundFactory
from recipe.corpus import Corpus
from recipe.projection import Occluder, Sun
from recipe.scene import SIZE, Illumination, Scene
from recipe.shapes import Point, sample_log_uniform
from recipe.trunks import paint_trunk

OCCLUDER_KINDS = ("person", "animal", "vehicle", "other", "trunk")
MIN_DAPPLE_DEPTH = 0.42
"""Fainter dapple looks like the mottling of rough ground."""


@dataclass(frozen=True)
class ShadowSynthesizer:
    corpus: Corpus
    rng: Random
    illumination: Illumination

    def add_offscreen_shadow(self, scene: Scene) -> Scene:
        """Add a shadow whose occluder is out of view."""
        rng = self.rng
        if (center := scene.sample_point(rng)) is None:
            return scene
        mask = self._create_random_mask(center, allow_dapple=self.illumination.depth[1] > MIN_DAPPLE_DEPTH)
        if rng.random() < 0.3:
            mask = shapes.foreshorten_mask(mask, center[1], sample_log_uniform(rng, 0.15, 0.5))
        return self._add_received_shadow(scene, shapes.add_penumbra(rng, mask, 4), max_coverage=0.7)

    def add_page_shadow(self, scene: Scene) -> Scene:
        """Add the shadow of a hand, a phone or a head, sometimes with a second one from another lamp."""
        rng = self.rng
        center = tuple(rng.uniform(30, 200, 2))
        hand = shapes.warp_randomly(rng, shapes.draw_hand(rng), SIZE, center, rng.uniform(400, 1400), 0.4)
        is_hand = rng.random() < 0.65
        mask = shapes.add_penumbra(rng, hand if is_hand else self._create_random_mask(center), 14)
        if is_diffuse := rng.random() < 0.35:
            mask = shapes.blur_widely(mask, rng.uniform(8, 28))
        if rng.random() < 0.25:
            second_mask = cv2.warpAffine(mask, np.column_stack([np.eye(2), rng.normal(0, 25, 2)]), SIZE)
            mask = mask + (second_mask - mask) * np.float32(rng.uniform(0.2, 0.5))
        if rng.random() < 0.45:
            # The reader's body dims a side of the page gradually.
            falloff = shapes.blur_widely(shapes.draw_half_plane(rng, SIZE), rng.uniform(15, 60))
            if rng.random() < 0.2:
                mask, is_diffuse = 0 * mask, True
            mask = mask + (1 - mask) * falloff * np.float32(rng.uniform(0.15, 0.9))
        scene = self._add_received_shadow(scene, mask, max_coverage=0.85)
        scene = scene.saturate_matte() if is_diffuse else scene
        if is_hand and rng.random() < 0.25:
            alpha = cv2.warpAffine(hand, np.column_stack([np.eye(2), rng.normal(0, 35, 2)]), SIZE)[..., None]
            skin_color = np.array([0.88, 0.66, 0.54]) * rng.uniform(0.35, 1)
            shading = 0.55 + 0.45 * cv2.GaussianBlur(alpha, (0, 0), 5)[..., None]
            scene = scene.composite_layer(np.dstack([skin_color * shading * alpha, alpha]).astype(np.float32))
        return scene

    def add_face_shadow(self, scene: Scene, center: Point, face_size: float) -> Scene:
        """Add a shadow that follows the relief of the face and leaves a part of it lit."""
        rng = self.rng
        y, x = np.mgrid[: SIZE[1], : SIZE[0]].astype(np.float32)
        radius_squared = ((x - center[0]) ** 2 + (y - center[1]) ** 2) / np.float32(face_size / 2) ** 2
        relief = np.sqrt((1.3 - radius_squared).clip(0)) + 0.3 * np.exp(-25 * radius_squared)
        shift_x, shift_y = rng.normal(0, 0.12 * face_size, 2).astype(np.float32)
        for _ in range(8):
            mask = self._create_random_mask(tuple(center + rng.normal(0, face_size / 4, 2)), min_foreshortening=0.5)
            mask = cv2.remap(
                mask, x + shift_x * relief, y + shift_y * relief, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
            )
            if 0.15 < mask[radius_squared < 0.6].mean() < 0.8:
                mask = shapes.add_penumbra(rng, cv2.GaussianBlur(mask, (0, 0), 0.8), 6)
                return self._add_received_shadow(scene, mask, max_coverage=0.95)
        return scene

    def add_close_up_shadow(self, scene: Scene) -> Scene:
        """Add a shadow across the upper part of a photo's large object, where a person's face is."""
        object_mask = 1 - scene.non_object_mask
        y, x = np.nonzero(object_mask[..., 0] > 0.5)
        is_upper = y <= np.median(y)
        center = float(x[is_upper].mean()), float(y[is_upper].mean())
        return self.add_face_shadow(replace(scene, receiver_mask=object_mask), center, 0.8 * len(y) ** 0.5)

    def add_backdrop_shadow(self, scene: Scene) -> Scene:
        """Project the scene's objects onto what is behind them, as onto a wall: right beside their outline."""
        rng, backdrop = self.rng, scene.non_object_mask[..., 0]
        silhouette = (scene.object_mask[..., 0] > 0.75).astype(np.float32)
        shift = rng.choice([-1, 1]) * sample_log_uniform(rng, 6, 45), rng.uniform(-4, 25)
        mask = cv2.warpAffine(silhouette, np.column_stack([np.eye(2), shift]), SIZE)
        mask = shapes.add_penumbra(rng, cv2.GaussianBlur(mask, (0, 0), 0.6), 4) * cv2.blur(backdrop, (2, 2))
        return scene.add_shadow(rng, mask * (backdrop > 0.25), self.illumination)

    def add_labelled_object_shadows(self, scene: Scene) -> Scene:
        """Give the photo's own objects shadows, so that real feet touch a shadow with no compositing artifact."""
        rng = self.rng
        sun = Sun.sample_random(rng, behind_camera=False)
        object_mask = (scene.object_mask[..., 0] > 0.75).astype(np.uint8)
        _, components, statistics, _ = cv2.connectedComponentsWithStats(object_mask)
        mask, occlusion = np.zeros((2, *SIZE[::-1]), np.float32)
        for index, (x, y, width, height, area) in enumerate(statistics[1:], 1):
            ground_below = scene.ground_mask[y + height : y + height + 8, x : x + width]
            if area < 100 or height < 14 or not ground_below.size or (ground_below > 0.75).mean() < 0.3:
                continue
            silhouette = (components[y : y + height, x : x + width] == index).astype(np.float32)
            occluder = Occluder(silhouette, (x + width / 2, y + height))
            if area > 0.62 * width * height and width > height:
                shadow, object_occlusion = occluder.project_volume(rng, sun)
                occlusion = np.maximum(occlusion, object_occlusion)
            else:
                shadow = occluder.project_from_feet(rng, sun)
            mask = np.maximum(mask, shadow)
        mask = shapes.add_penumbra(rng, mask, 1.5) * cv2.blur(scene.receiver_mask, (2, 2))
        return scene.add_shadow(rng, mask, self.illumination, occlusion)

    def add_occluders(self, scene: Scene, *, with_shadows: bool) -> Scene:
        """Paste people, animals, vehicles and trunks, each standing on its own shadow."""
        rng = self.rng
        receiver, is_ground = scene.receiver_mask[..., 0], scene.ground_mask[..., 0] > 0.75
        has_wall = min((receiver * ~is_ground).mean(), is_ground.mean()) > 0.1
        is_indoors, faces_wall = rng.random() < 0.18, rng.random() < (0.65 if has_wall else 0.15)
        sun = Sun.sample_random(rng, behind_camera=faces_wall)
        person_height = sample_log_uniform(rng, *((50, 150) if faces_wall else (35, 200)))
        probabilities = [0.8, 0.05, 0.1, 0.02, 0.03] if faces_wall else [0.35, 0.25, 0.24, 0.05, 0.11]
        # A door, a pillar or a hedge behind the occluder receives its shadow as a wall does.
        backdrop = scene.non_object_mask[..., 0] if is_indoors or rng.random() < 0.35 else receiver
        mask, occlusion = np.zeros((2, *SIZE[::-1]), np.float32)
        layers = []
        for kind in rng.choice(OCCLUDER_KINDS, rng.integers(2, 6 if faces_wall else 5), p=probabilities):
            scale = (1 if kind == "person" else 0.75) * rng.uniform(0.75, 1.25)
            cutout = self._create_cutout(kind, rng.uniform(130, 330) if kind == "trunk" else person_height * scale)
            height, width = cutout.shape[:2]
            base = self._sample_base(scene, sun if faces_wall else None, height, on_ground=not is_indoors)
            if base and kind in ("person", "animal") and rng.random() < 0.45:
                cutout = self._match_feet_to_shadow(cutout, scene.image[int(base[1]), int(base[0])])
            fallback_base = rng.uniform(0, SIZE[0]), rng.uniform(0, SIZE[1]) + height / 2
            occluder = Occluder(np.ascontiguousarray(cutout[..., 3]), base or fallback_base)
            layers.append((occluder.base[1], occluder.translate_layer(cutout)))
            if not (with_shadows and base):
                continue
            x, y = sun.shadow_vector
            if is_indoors:
                shift = np.copysign(0.2 + 0.6 * abs(x), x) * width, abs(y) * height * 0.2
                shadow = occluder.translate_layer(occluder.silhouette, shift) * backdrop
            elif kind == "vehicle":
                shadow, vehicle_occlusion = occluder.project_volume(rng, sun)
                shadow, occlusion = shadow * receiver, np.maximum(occlusion, vehicle_occlusion)
            elif wall_fraction := sun.find_wall_fraction(scene, base, height):
                wall_shadow = occluder.project_on_wall(rng, sun, wall_fraction) * backdrop
                shadow = np.where(is_ground, occluder.project_from_feet(rng, sun), wall_shadow)
            else:
                shadow = occluder.project_from_feet(rng, sun) * receiver
            mask = np.maximum(mask, shadow)
        mask = shapes.add_penumbra(rng, mask, float(rng.choice([1.2, 1.2, 4]))) * scene.non_object_mask[..., 0]
        scene = scene.add_shadow(rng, mask, self.illumination, occlusion)
        combined = np.zeros((*SIZE[::-1], 4), np.float32)
        for _, layer in sorted(layers, key=lambda entry: entry[0]):
            combined = combined * (1 - layer[..., 3:]) + layer
        return scene.composite_layer(combined)

    def add_entering_vehicle(self, scene: Scene) -> Scene:
        """Paste a near, dark and blurred vehicle, of which only a part is inside the frame. It is no shadow."""
        rng = self.rng
        cutout = self.corpus.sample_cutout(rng, "vehicle")[:, :: rng.choice([-1, 1])]
        luma = cutout[..., :3].mean(2, keepdims=True)
        color = (luma + (cutout[..., :3] - luma) * rng.uniform(0.1, 1)) * sample_log_uniform(rng, 0.12, 0.9)
        scale = rng.uniform(130, 330) / cutout.shape[1]
        cutout = cv2.resize(np.dstack([color * cutout[..., 3:], cutout[..., 3]]), None, fx=scale, fy=scale)
        cutout = cv2.blur(np.pad(cutout, ((6, 6), (6, 6), (0, 0))), rng.integers(1, 10, 2).tolist())
        (height, width), visible = cutout.shape[:2], rng.uniform(20, 110)
        base = [
            (visible - width / 2, rng.uniform(0.5, 1.2) * SIZE[1]),
            (SIZE[0] - visible + width / 2, rng.uniform(0.5, 1.2) * SIZE[1]),
            (rng.uniform(0, SIZE[0]), SIZE[1] - visible + height),
            (rng.uniform(0, SIZE[0]), 0.6 * visible),
        ][rng.integers(4)]
        occluder = Occluder(np.ascontiguousarray(cutout[..., 3]), base)
        shadow, occlusion = occluder.project_volume(rng, Sun.sample_random(rng, behind_camera=False))
        scene = scene.add_shadow(rng, shadow * scene.receiver_mask[..., 0], self.illumination, occlusion)
        return scene.composite_layer(occluder.translate_layer(cutout))

    def _match_feet_to_shadow(self, cutout: np.ndarray, ground_color: np.ndarray) -> np.ndarray:
        """Give the lowest rows the luma of the shadow on `ground_color`, so that only hue and shape separate them."""
        rng = self.rng
        weight = ((np.linspace(0, 1, len(cutout)) - rng.uniform(0.65, 0.9)) * 12).clip(0, 1)[:, None, None]
        alpha, luma = cutout[..., 3:], cutout[..., :3].mean(2, keepdims=True)
        relief = ((luma + 0.02) / ((luma * weight).sum() / ((alpha * weight).sum() + 1e-3) + 0.02)) ** 0.3
        shadow_color = (ground_color * (1 - self.illumination.depth)).clip(0.03) * rng.uniform(0.7, 1.15)
        tint = np.exp(rng.uniform(0.08, 0.3) * np.array([1, 0, -1]) + rng.normal(0, 0.03, 3))
        color = cutout[..., :3] + ((relief * shadow_color * tint).clip(0, 1) * alpha - cutout[..., :3]) * weight
        return np.dstack([color, alpha]).astype(np.float32)

    def _sample_base(self, scene: Scene, wall_sun: Sun | None, height: int, *, on_ground: bool) -> Point | None:
        """With `wall_sun`, prefer a point near a wall, where a shadow is hardest to tell from a sleeve."""
        points = [scene.sample_point(self.rng, on_ground=on_ground) for _ in range(12 if wall_sun else 2)]
        points = [point for point in points if point and point[1] > 0.6 * height] or points[:1]
        return min(
            points, key=lambda point: (point and wall_sun and wall_sun.find_wall_fraction(scene, point, height)) or 1
        )

    def _add_received_shadow(self, scene: Scene, mask: np.ndarray, max_coverage: float) -> Scene:
        """Skip a shadow that covers over `max_coverage` of the receivers: its lit brightness would be unknowable."""
        mask = mask * scene.receiver_mask[..., 0]
        if mask.sum() > max_coverage * scene.receiver_mask.sum():
            return scene
        return scene.add_shadow(self.rng, mask, self.illumination)

    def _create_random_mask(
        self, center: Point, min_foreshortening: float = 0.14, *, allow_dapple: bool = True
    ) -> np.ndarray:
        rng = self.rng
        if (random_value := rng.uniform(0 if allow_dapple else 0.25, 1)) < 0.25:
            return shapes.draw_foliage(rng, SIZE, center)
        if random_value < 0.55:
            return shapes.draw_structure(rng, SIZE, center)
        if random_value < 0.8:
            real_matte = self.corpus.sample_image(rng, "srd").labels[..., 0] / np.float32(255)
            mask, length = (real_matte * 1.3 - 0.15).clip(0, 1), sample_log_uniform(rng, 80, 400)
        else:
            cutout = self.corpus.sample_cutout(rng, str(rng.choice(["person", "animal", "other"])))
            mask, length = cutout[..., 3], sample_log_uniform(rng, 50, 300)
        return shapes.warp_randomly(rng, mask, SIZE, center, length, min_foreshortening)

    def _create_cutout(self, kind: str, height: float) -> np.ndarray:
        """Return a premultiplied cutout, often darkened, since dark clothes and cars are mistaken for shadows."""
        rng = self.rng
        if kind == "trunk":
            cutout = paint_trunk(BackgroundFactory(self.corpus, rng), shapes.draw_trunk(rng))
        else:
            cutout = self.corpus.sample_cutout(rng, kind)[:, :: rng.choice([-1, 1])]
            if (random_value := rng.random()) < 0.08:
                blurred = cv2.GaussianBlur(cutout[..., 3], (0, 0), rng.uniform(1, 4))
                cutout = self._paint_untextured(((blurred - rng.uniform(0.45, 0.7)) * 6).clip(0, 1))
            elif random_value < 0.15 and kind != "vehicle":
                cutout = self._paint_untextured(shapes.draw_legged_figure(rng))
        max_exposure = 1.6 if kind == "vehicle" else 1.1
        exposure = rng.uniform(0.1, 0.5) if rng.random() < 0.2 else rng.uniform(0.7, max_exposure)
        cutout[..., :3] = (cutout[..., :3] * exposure * rng.uniform(0.92, 1.08, 3)).clip(0, 1) * cutout[..., 3:]
        if rng.random() < (0.6 if kind == "vehicle" else 0.4):
            # Feet, hooves and tyres are often dark, or in their own object's shadow.
            rows = (np.linspace(0, 1, len(cutout)) - rng.uniform(0.7, 0.93)) * rng.uniform(8, 60)
            cutout[..., :3] *= (1 - rng.uniform(0.4, 0.85) * rows.clip(0, 1))[:, None, None]
        size = (int(np.clip(cutout.shape[1] * height / cutout.shape[0], 3, 260)), int(height))
        return cv2.resize(cutout, size, interpolation=cv2.INTER_AREA)

    def _paint_untextured(self, silhouette: np.ndarray) -> np.ndarray:
        """Return a smoothly shaded RGBA figure in three bands of color. Like a shadow, it has no texture."""
        rng = self.rng
        colors = rng.uniform(0.03, 0.8, (3, 1)) * np.exp(rng.normal(0, 0.5, (3, 3)) * rng.uniform(0, 1.3, (3, 1)))
        colors[2] *= rng.choice([1, 0.2])
        bands = np.searchsorted(np.sort(rng.uniform(0, 0.7, 2)), np.linspace(0, 1, len(silhouette)))
        height_map = cv2.GaussianBlur(np.pad(silhouette, 20), (0, 0), rng.uniform(3, 8))
        shading = np.roll(height_map, rng.integers(-7, 8, 2), (0, 1))[20:-20, 20:-20, None]
        return np.dstack([colors[bands, None] * (0.3 + 0.8 * shading**2), silhouette]).astype(np.float32)
