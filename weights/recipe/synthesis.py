"""Synthesizes training pairs: one scene under two sets of shadows, as a video camera records it."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe import shapes
from recipe.aerial import add_buildings, cast_height_shadows
from recipe.backgrounds import BackgroundFactory
from recipe.camera import CameraSimulator, create_motion_blur_kernel
from recipe.corpus import Corpus, LabelledImage
from recipe.scene import SIZE, Illumination, Scene
from recipe.shadows import ShadowSynthesizer
from recipe.teacher import ShadowLabeller
from recipe.trunks import add_backlight, create_trunk_scene
from vidshadow.models.grid import FEATURE_CHANNELS, PATCH_SIZE, PLATE_STRIDE
from vidshadow.training.batch import to_uint8
from vidshadow.training.features import FeatureExtractor

SOURCE_PROBABILITIES = {
    "srd": 0.25,
    "ground": 0.11,
    "rough_ground": 0.05,
    "trunk": 0.06,
    "page": 0.06,
    "faces": 0.11,
    "lit_faces": 0.04,
    "aerial": 0.03,
    "masked": 0.01,
    "voc": 0.16,
    "camvid": 0.05,
    "coco": 0.03,
    "clothing": 0.04,
}
AMBIENT_SHADE_PROBABILITY = 0.3
MOTTLING_PROBABILITY = 0.1
BACKDROP_SHADOW_PROBABILITY = 0.25
DISTANT_PROBABILITIES = {"voc": 0.55, "coco": 0.3, "clothing": 0.75}
LAYER_CHANNELS = {
    "image": 3,
    "target": 3,
    "matte": 1,
    "matte_valid_mask": 1,
    "target_valid_mask": 1,
    "ground_mask": 1,
    "object_mask": 1,
    "paper_mask": 1,
    "pasted_mask": 1,
}
SAMPLE_DTYPE = np.dtype(
    [
        ("layers", np.uint8, (SIZE[1], SIZE[0], sum(LAYER_CHANNELS.values()))),
        ("plate", np.uint8, (SIZE[1] // PLATE_STRIDE, SIZE[0] // PLATE_STRIDE, 3)),
        ("features", np.int8, (SIZE[1] // PATCH_SIZE, SIZE[0] // PATCH_SIZE, FEATURE_CHANNELS)),
    ]
)
"""One branch of a pair. `layers` holds the fields of `Scene` in LAYER_CHANNELS."""

Branch = tuple[Scene, Scene]
"""A scene, and the background that a fixed camera would learn for it."""


class PairSynthesizer:
    def __init__(
        self, corpus: Corpus, extract_features: FeatureExtractor, labeller: ShadowLabeller, rng: Random
    ) -> None:
        self._corpus, self._extract_features, self._labeller, self._rng = corpus, extract_features, labeller, rng
        self._backgrounds = BackgroundFactory(corpus, rng)

    def synthesize_pair(self) -> np.ndarray:
        """Return two records of SAMPLE_DTYPE."""
        rng = self._rng
        source = str(rng.choice(list(SOURCE_PROBABILITIES), p=list(SOURCE_PROBABILITIES.values())))
        photo_features = None
        match source:
            case "srd":
                branches = self._create_real_pair()
            case "ground":
                branches = self._create_ground_pair()
            case "rough_ground":
                branches = self._create_rough_ground_pair()
            case "trunk":
                branches = self._create_trunk_pair()
            case "page":
                branches = self._create_page_pair()
            case "faces":
                branches = self._create_portrait_pair()
            case "lit_faces":
                branches = [self._create_lit_face() for _ in range(2)]
            case "aerial":
                branches = self._create_aerial_pair()
            case _:
                is_distant = rng.random() < DISTANT_PROBABILITIES.get(source, 0)
                scene = (self._backgrounds.sample_distant_photo if is_distant else self._backgrounds.sample_photo)(
                    source
                )
                photo_features = self._extract_features(to_uint8(scene.image))
                scene = scene if source == "masked" else self._labeller.label_scene(scene, photo_features)
                scene = scene.add_ambient_shade(rng) if rng.random() < AMBIENT_SHADE_PROBABILITY else scene
                scene = scene.add_mottling(rng) if rng.random() < MOTTLING_PROBABILITY else scene
                branches = self._create_photo_pair(scene)
        variation = 0.45 if source in ("srd", "faces") else float(rng.choice([1, 2.2], p=[0.93, 0.07]))
        camera = CameraSimulator.sample_random(rng, variation)
        if source == "rough_ground" and rng.random() < 0.5:
            camera = replace(camera, motion_blur_kernel=create_motion_blur_kernel(rng))
        overlay = self._backgrounds.create_overlay_layer() if rng.random() < 0.06 else None
        pair = np.empty(2, SAMPLE_DTYPE)
        for index, branch in enumerate(branches):
            scene, background = branch if overlay is None else (part.composite_layer(overlay) for part in branch)
            pair[index]["layers"] = layers = self._record_scene(scene.keep_underbody_shadows(), camera)
            pair[index]["plate"] = self._create_plate(background, camera)
            # The encoder is the slowest part, and the camera simulation changes its features little.
            if index == 0 and photo_features is not None and overlay is None:
                pair[index]["features"] = photo_features
            else:
                pair[index]["features"] = self._extract_features(layers[..., :3])
        return pair

    def _create_shadow_synthesizer(self, illumination: Illumination | None = None) -> ShadowSynthesizer:
        return ShadowSynthesizer(self._corpus, self._rng, illumination or Illumination.sample_random(self._rng))

    def _create_real_pair(self) -> list[Branch]:
        rng = self._rng
        row = self._corpus.sample_row(rng, "srd")
        names = [row["name"], rng.choice(row["partners"] or [row["name"]])]
        crops = self._backgrounds.crop_images([self._corpus.read_image("srd", name) for name in names], 0.75)
        branches = []
        for index, scene in enumerate(map(Scene.from_labelled_image, crops)):
            shadow_free = replace(scene, image=scene.target, matte=0 * scene.matte)
            background = shadow_free if rng.random() < 0.5 else scene
            if index and rng.random() < 0.08:
                scene = shadow_free
            elif index and (names[0] == names[1] or rng.random() < 0.2):
                shadows = self._create_shadow_synthesizer(Illumination.estimate_from(scene))
                if rng.random() < 0.3:
                    scene = shadows.add_entering_vehicle(scene)
                else:
                    scene = shadows.add_occluders(scene, with_shadows=rng.random() < 0.6)
            branches.append((scene, background))
        return branches

    def _create_ground_pair(self) -> list[Branch]:
        rng, shadows, background = self._rng, self._create_shadow_synthesizer(), self._backgrounds.create_ground()
        if rng.random() < AMBIENT_SHADE_PROBABILITY:
            background = background.add_ambient_shade(rng)
        if rng.random() < 0.35:
            background = shadows.add_offscreen_shadow(background)
        scenes = [shadows.add_offscreen_shadow(background) if rng.random() < 0.3 else background for _ in range(2)]
        scenes = [shadows.add_occluders(scene, with_shadows=rng.random() < 0.9) for scene in scenes]
        return [(shadows.add_entering_vehicle(s) if rng.random() < 0.3 else s, background) for s in scenes]

    def _create_rough_ground_pair(self) -> list[Branch]:
        """The first branch is under an overcast sky, and has no cast shadow."""
        rng, shadows = self._rng, self._create_shadow_synthesizer()
        background = self._backgrounds.create_rough_ground().add_mottling(rng)
        background = self._backgrounds.add_bush(background) if rng.random() < 0.6 else background
        background = background.add_ambient_shade(rng) if rng.random() < 0.6 else background
        overcast = shadows.add_occluders(background, with_shadows=False) if rng.random() < 0.6 else background
        sunlit = shadows.add_offscreen_shadow(background) if rng.random() < 0.4 else background
        return [(overcast, background), (shadows.add_occluders(sunlit, with_shadows=True), background)]

    def _create_trunk_pair(self) -> list[Branch]:
        lit = create_trunk_scene(self._backgrounds)
        backlit = add_backlight(self._rng, lit)
        # The branches differ on the trunk, so it is excluded from the two-branch loss as pasted objects are.
        other = add_backlight(self._rng, lit) if self._rng.random() < 0.7 else lit
        return [(replace(scene, pasted_mask=lit.object_mask), scene) for scene in (backlit, other)]

    def _create_page_pair(self) -> list[Branch]:
        shadows = self._create_shadow_synthesizer(Illumination.sample_random(self._rng, 0.22, tint_std=0.06))
        page = self._backgrounds.create_page()
        return [(shadows.add_page_shadow(page) if self._rng.random() < 0.88 else page, page) for _ in range(2)]

    def _create_skin_shadow_synthesizer(self) -> ShadowSynthesizer:
        illumination = Illumination.sample_random(self._rng, 0.25)
        # Light scattered inside skin keeps a shadow on it warmer than the sky would make it.
        depth = (
            illumination.depth + (illumination.depth.mean() * np.array([0.93, 1.03, 1.05]) - illumination.depth) * 0.85
        )
        return self._create_shadow_synthesizer(Illumination(depth.astype(np.float32), illumination.offset / 3))

    def _create_portrait_pair(self) -> list[Branch]:
        shadows = self._create_skin_shadow_synthesizer()
        portrait, center, face_size = self._backgrounds.create_portrait()
        scenes = [shadows.add_face_shadow(portrait, center, face_size) for _ in range(2)]
        scenes[1] = scenes[1] if self._rng.random() < 0.4 else portrait
        if self._rng.random() < BACKDROP_SHADOW_PROBABILITY:
            scenes[1] = shadows.add_backdrop_shadow(scenes[1])
        return [(scene, portrait) for scene in scenes]

    def _create_lit_face(self) -> Branch:
        """Return a face that fills the frame, often underexposed. Dark skin is no shadow."""
        rng, face = self._rng, self._corpus.sample_image(self._rng, "faces")
        face = LabelledImage(cv2.resize(face.image, SIZE), None, cv2.resize(face.labels, SIZE))
        scene = Scene.from_labelled_image(face)
        image = scene.image * np.float32(rng.uniform(0.45, 1.1))
        scene = replace(scene, image=image, target=image, pasted_mask=1 - scene.pasted_mask)
        scene = scene.add_ambient_shade(rng) if rng.random() < AMBIENT_SHADE_PROBABILITY else scene
        return scene, scene

    def _create_aerial_pair(self) -> list[Branch]:
        rng = self._rng
        scene, heights = add_buildings(self._corpus, rng, self._backgrounds.sample_photo("aerial", 0.5))
        illumination = Illumination.sample_random(rng, max_transmission=0.5)
        masks = [cast_height_shadows(rng, heights) for _ in range(2)]
        return [(scene.add_shadow(rng, mask, illumination), scene) for mask in masks]

    def _create_photo_pair(self, photo: Scene) -> list[Branch]:
        """The first branch is the photo itself."""
        rng, shadows = self._rng, self._create_shadow_synthesizer()
        scene = shadows.add_labelled_object_shadows(photo) if rng.random() < 0.85 else photo
        if (1 - photo.non_object_mask).mean() > 0.25 and rng.random() < 0.6:
            # Otherwise only the composited portraits would have shadows on them, and real faces would be left alone.
            scene = self._create_skin_shadow_synthesizer().add_close_up_shadow(scene)
        elif rng.random() < BACKDROP_SHADOW_PROBABILITY:
            scene = shadows.add_backdrop_shadow(scene)
        elif rng.random() < 0.3:
            scene = shadows.add_offscreen_shadow(scene)
        if scene.matte.sum() < photo.matte.sum() + 100 or rng.random() < 0.08:
            scene = shadows.add_occluders(scene, with_shadows=rng.random() < 0.9)
        # The photo's objects and their shadows may have just arrived.
        holes = cv2.dilate(np.maximum(1 - photo.non_object_mask, photo.matte), np.ones((5, 5))) > 0.1
        small_size = SIZE[0] // 4, SIZE[1] // 4
        small_holes = cv2.resize(holes.astype(np.uint8) * 255, small_size, interpolation=cv2.INTER_AREA)
        small_image = cv2.resize(to_uint8(photo.image), small_size, interpolation=cv2.INTER_AREA)
        fill = cv2.resize(cv2.inpaint(small_image, small_holes, 2, cv2.INPAINT_TELEA), SIZE) / np.float32(255)
        empty = replace(photo, image=np.where(holes[..., None], fill, photo.image))
        return [(branch, empty if rng.random() < 0.55 else photo) for branch in (photo, scene)]

    def _record_scene(self, scene: Scene, camera: CameraSimulator) -> np.ndarray:
        """The target is clean inside shadows, so that the gain falls where it would only amplify noise."""
        clean_image, matte = camera.expose_image(scene.image), camera.blur_image(scene.matte)
        image = camera.record_image(self._rng, clean_image)
        target = camera.expose_image(scene.target) + (image - clean_image) * (1 - 5 * matte).clip(0)
        recorded = replace(scene, image=image, target=target, matte=matte)
        return np.dstack([to_uint8(getattr(recorded, name)) for name in LAYER_CHANNELS])

    def _create_plate(self, background: Scene, camera: CameraSimulator) -> np.ndarray:
        """Return an imperfect plate: shifted, off in exposure, and sometimes holding objects that have left."""
        rng = self._rng
        if (random_value := rng.random()) < 0.15:
            background = self._create_shadow_synthesizer().add_occluders(background, with_shadows=rng.random() < 0.5)
        elif random_value < 0.22:
            page = self._backgrounds.create_page().image
            background = background.composite_layer(self._backgrounds.warp_sheet(page, rng.uniform(0.2, 0.7)))
        elif random_value < 0.28:
            silhouette = self._corpus.sample_cutout(rng, "other")[..., 3]
            alpha = shapes.warp_randomly(rng, silhouette, SIZE, tuple(rng.uniform(0, SIZE)), rng.uniform(30, 150))
            color = (rng.uniform(0.6, 1) + rng.normal(0, 0.2, 3)).clip(0, 1)
            background = background.composite_layer(alpha[..., None] * np.append(color, 1))
        translation = np.column_stack([np.eye(2), rng.normal(0, rng.choice([0.2, 0.2, 0.2, 1, 2]), 2)])
        plate = replace(camera, motion_blur_kernel=None).expose_image(background.image.astype(np.float32))
        plate = cv2.warpAffine(plate, translation, SIZE, borderMode=cv2.BORDER_REPLICATE)
        plate *= 1 + rng.normal(0, 0.015) + rng.uniform(0, 0.025) * shapes.create_noise(rng, SIZE, 80)[..., None]
        return to_uint8(cv2.resize(plate, None, fx=1 / PLATE_STRIDE, fy=1 / PLATE_STRIDE, interpolation=cv2.INTER_AREA))
