"""Creates scenes without synthetic shadows: crops of photos, ground, pages and portraits."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe import shapes
from recipe.corpus import Corpus, LabelledImage, SegmentationClass
from recipe.scene import SIZE, Scene
from recipe.shapes import sample_log_uniform
from vidshadow.training.batch import to_uint8


@dataclass(frozen=True)
class BackgroundFactory:
    corpus: Corpus
    rng: Random

    def crop_images(self, images: list[LabelledImage], min_scale: float) -> list[LabelledImage]:
        """Return the same random crop and flip of each image, at SIZE. Crops favor the bottom, where feet are."""
        rng = self.rng
        height, width = images[0].image.shape[:2]
        aspect = SIZE[0] / SIZE[1] * sample_log_uniform(rng, 0.87, 1.15)
        crop_width = min(width, height * aspect) * min(1, rng.uniform(min_scale, 1.15))
        crop_height = crop_width / aspect
        x, y = int(rng.random() * (width - crop_width)), int(rng.random() ** 0.4 * max(height - crop_height, 0))
        x_step = rng.choice([-1, 1])

        def crop_array(array: np.ndarray, interpolation: int) -> np.ndarray:
            array = cv2.resize(array, (width, height)) if array.shape[:2] != (height, width) else array
            region = array[y : y + int(crop_height), x : x + int(crop_width)][:, ::x_step]
            return cv2.resize(region, SIZE, interpolation=interpolation)

        interpolation = cv2.INTER_AREA if crop_width > SIZE[0] else cv2.INTER_CUBIC
        return [
            LabelledImage(
                crop_array(labelled.image, interpolation),
                None if labelled.target is None else crop_array(labelled.target, interpolation),
                np.dstack(
                    [
                        crop_array(labelled.labels[..., :2], cv2.INTER_AREA),
                        crop_array(labelled.labels[..., 2], cv2.INTER_NEAREST_EXACT),
                    ]
                ),
            )
            for labelled in images
        ]

    def sample_photo(self, source: str, min_scale: float = 0.7) -> Scene:
        return Scene.from_labelled_image(self.crop_images([self.corpus.sample_image(self.rng, source)], min_scale)[0])

    def sample_distant_photo(self, source: str) -> Scene:
        """Return a whole photo, reduced and mirrored to fill SIZE, so that feet are as small as they are in footage."""
        rng, labelled = self.rng, self.corpus.sample_image(self.rng, source)
        height, width = labelled.image.shape[:2]
        scale = SIZE[1] / height * rng.uniform(0.6, 1.1)
        size = round(width * scale), round(height * scale)
        translation = np.array([[1, 0, round(rng.random() * (SIZE[0] - size[0]))], [0, 1, SIZE[1] - size[1]]], float)
        image, labels = (
            cv2.warpAffine(
                cv2.resize(array, size, interpolation=mode), translation, SIZE, borderMode=cv2.BORDER_REFLECT
            )
            for array, mode in ((labelled.image, cv2.INTER_AREA), (labelled.labels, cv2.INTER_NEAREST_EXACT))
        )
        return Scene.from_labelled_image(LabelledImage(image, None, labels))

    def create_texture_layer(
        self, alpha: np.ndarray | None = None, *, is_horizontal: bool = True, is_outdoor: bool = False
    ) -> np.ndarray:
        """Return a premultiplied layer of shadow-free surface, in perspective if `is_horizontal`."""
        rng = self.rng
        alpha = np.ones((*SIZE[::-1], 1), np.float32) if alpha is None else alpha
        labelled = self.corpus.sample_image(rng, "srd" if is_outdoor or rng.random() < 0.7 else "textures")
        tile, scale = labelled.image if labelled.target is None else labelled.target, sample_log_uniform(rng, 0.25, 0.9)
        tile = cv2.resize(tile, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        angle = rng.uniform(0, 360 if is_horizontal else 15)
        rotation = np.vstack([cv2.getRotationMatrix2D((0, 0), angle, 1), [0, 0, 1]])
        perspective = [[1, 0, -SIZE[0] / 2], [0, rng.uniform(1, 1.6), 0], [0, rng.uniform(0, 0.006) * is_horizontal, 1]]
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        image = cv2.warpPerspective(tile, rotation @ perspective, SIZE, flags=flags, borderMode=cv2.BORDER_REFLECT)
        image = image * np.float32(rng.uniform(0.6, 1.35) / 255)
        image += (np.float32(cv2.mean(image)[:3]) - image) * rng.uniform(0, 0.8)
        return np.dstack([image.clip(0, 1) * alpha, alpha])

    def create_rough_ground(self) -> Scene:
        """Return grass, gravel or litter: the most textured of several surfaces."""
        candidates = [self.create_texture_layer(is_outdoor=True)[..., :3] for _ in range(5)]
        image = max(candidates, key=lambda image: np.median(np.abs(np.diff(image[::4, :, 1], axis=1))))
        return _create_uniform_scene(image, SegmentationClass.GROUND)

    def create_ground(self) -> Scene:
        """Return ground of several materials, so that a dark surface beside a light one is not taken for shadow."""
        rng = self.rng
        scene = _create_uniform_scene(self.create_texture_layer()[..., :3], SegmentationClass.GROUND)
        for _ in range(rng.integers(3)):
            region = shapes.draw_structure(rng, SIZE, tuple(rng.uniform(0, SIZE)))[..., None]
            layer = self.create_texture_layer(region)
            if region.mean() < 0.08 and rng.random() < 0.7:
                layer[..., :3] = region * rng.choice([[0.9, 0.9, 0.9], [0.85, 0.7, 0.2]])
            elif region.mean() > 0.08 and rng.random() < 0.6:
                scene = scene.composite_layer(self._create_curb_layer(region), is_surface=True)
            scene = scene.composite_layer(layer, is_surface=True)
        y, x = np.ogrid[: SIZE[1], : SIZE[0]]
        elevation = rng.uniform(40, 160) + (x - SIZE[0] / 2) * rng.uniform(-0.45, 0.45) - y
        upper_mask = elevation.clip(0, 1)[..., None].astype(np.float32)
        if rng.random() < 0.3:
            scene = scene.composite_layer(self._create_curb_layer(upper_mask), is_surface=True)
        if (random_value := rng.random()) < 0.25:
            backdrop = self.sample_photo("voc")
            scene = scene.composite_layer(np.dstack([backdrop.image * upper_mask, upper_mask]))
            object_mask, valid_mask = upper_mask * backdrop.object_mask, 1 - upper_mask * backdrop.non_object_mask
            scene = replace(scene, object_mask=object_mask, pasted_mask=0 * valid_mask)
            return replace(scene, matte_valid_mask=valid_mask, target_valid_mask=valid_mask)
        if random_value < 0.75:
            scene = scene.composite_layer(self._create_wall_layer(elevation), is_surface=True)
            return replace(scene, ground_mask=1 - upper_mask)
        return scene.composite_layer(self.create_texture_layer(upper_mask), is_surface=True)

    def add_bush(self, scene: Scene) -> Scene:
        """Add dark foliage at the border, and the ambient shade around it, which is not a cast shadow."""
        rng = self.rng
        y, x = np.ogrid[: SIZE[1], : SIZE[0]]
        distance = np.hypot((x - rng.uniform(-20, SIZE[0] + 20)) / rng.uniform(1, 2), y - rng.uniform(-20, 20))
        depth = rng.uniform(30, 90) - distance + 5 * shapes.create_noise(rng, SIZE, 7)
        shade = 1 - rng.uniform(0.3, 0.7) * np.exp(depth.clip(None, 0) / rng.uniform(20, 70))
        shade = shapes.blur_widely(shade.astype(np.float32), 8)[..., None]
        scene = replace(scene, image=scene.image * shade, target=scene.target * shade)
        alpha = (depth / rng.uniform(2, 14)).clip(0, 1).astype(np.float32)[..., None]
        foliage = self.sample_photo("forest", 0.3).image * np.float32(rng.uniform(0.4, 1.1))
        scene = scene.composite_layer(np.dstack([foliage * alpha, alpha]), is_surface=True)
        return replace(
            scene, receiver_mask=scene.receiver_mask * (1 - alpha), ground_mask=scene.ground_mask * (1 - alpha)
        )

    def create_page(self) -> Scene:
        """Return print or marker pen on paper, which may lie on a desk."""
        rng = self.rng
        sheet = self.corpus.sample_image(rng, "pages").image if rng.random() < 0.25 else self._draw_text_sheet()
        paper_color = rng.uniform(0.5, 0.9) * np.exp(-np.abs(rng.normal(0, rng.choice([0.01, 0.06]), 3)))
        page = cv2.resize(
            np.rot90(sheet, rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])), SIZE, interpolation=cv2.INTER_AREA
        ) * (paper_color / 255).astype(np.float32)
        page *= 1 + 0.02 * shapes.create_noise(rng, SIZE, 200)[..., None]
        is_close_up = rng.random() < 0.55
        layer = (
            np.dstack([page, np.ones_like(page[..., 0])]) if is_close_up else self.warp_sheet(page, rng.uniform(0.6, 1))
        )
        desk = _create_uniform_scene(self.create_texture_layer()[..., :3], SegmentationClass.SURFACE)
        return replace(desk.composite_layer(layer, is_surface=True), paper_mask=layer[..., 3:])

    def warp_sheet(self, sheet: np.ndarray, scale: float) -> np.ndarray:
        transform = cv2.getRotationMatrix2D(tuple(self.rng.uniform(0, SIZE)), self.rng.normal(0, 12), scale)
        return cv2.warpAffine(np.dstack([sheet, np.ones_like(sheet[..., 0])]), transform, SIZE)

    def create_portrait(self) -> tuple[Scene, tuple[float, float], float]:
        """Return a tightly cropped face with hair and shoulders drawn around it, and the face's center and size."""
        rng = self.rng
        face = self.corpus.sample_image(rng, "faces").image[:, :: rng.choice([-1, 1])] / np.float32(255)
        face_size = rng.uniform(90, 250)
        center = SIZE[0] / 2 + rng.normal(0, 25), SIZE[1] / 2 + rng.normal(0, 12)
        transform = cv2.getRotationMatrix2D((100, 100), rng.normal(0, 7), face_size / 200)
        transform[:, 2] += np.subtract(center, 100)

        def draw_ellipse(y: int, axes: tuple[int, int], sigma: float) -> np.ndarray:
            canvas = cv2.ellipse(
                np.zeros(SIZE[::-1], np.float32),
                (transform @ (100, y, 1), np.multiply(axes, face_size / 100), 0),
                1,
                -1,
            )
            return cv2.GaussianBlur(canvas, (0, 0), sigma)[..., None]

        scene = self.sample_photo("voc") if rng.random() < 0.7 else self.create_ground()
        scene = replace(scene, receiver_mask=0 * scene.matte)
        hair = self.create_texture_layer(draw_ellipse(int(rng.integers(50, 90)), (108, 125), 1.2))
        hair[..., :3] *= np.float32(sample_log_uniform(rng, 0.08, 0.7) * np.array([1, 0.8, 0.65]))
        neck_alpha, face_alpha = draw_ellipse(215, (55, 70), 1), draw_ellipse(98, (92, 100), face_size / 90)
        neck = np.dstack(
            [np.median(face[110:140, 50:150], axis=(0, 1)) * rng.uniform(0.6, 0.95) * neck_alpha, neck_alpha]
        )
        warped_face = cv2.warpAffine(face, transform, SIZE, borderMode=cv2.BORDER_REFLECT) * np.float32(
            rng.uniform(0.6, 1.15) if rng.random() < 0.8 else rng.uniform(0.3, 0.6)
        )
        shoulders = self.create_texture_layer(draw_ellipse(340, (230, 115), 1))
        for layer in (shoulders, hair, neck, np.dstack([warped_face.clip(0, 1) * face_alpha, face_alpha])):
            scene = scene.composite_layer(layer.astype(np.float32))
        return replace(scene, receiver_mask=scene.pasted_mask, pasted_mask=0 * scene.matte), center, face_size

    def create_overlay_layer(self) -> np.ndarray:
        """Return black bars, or a translucent caption box with text. Neither is a shadow."""
        rng = self.rng
        layer = np.zeros((*SIZE[::-1], 4), np.float32)
        if rng.random() < 0.4:
            bars, thickness = layer if rng.random() < 0.5 else layer.swapaxes(0, 1), rng.integers(8, 50)
            bars[:thickness, :, 3] = bars[-thickness:, :, 3] = 1
            return layer
        height, left = int(rng.integers(12, 40)), int(rng.integers(0, 80))
        top = int(rng.choice([rng.integers(0, 20), SIZE[1] - height - rng.integers(0, 35)], p=[0.2, 0.8]))
        layer[top : top + height, left : SIZE[0] - left, 3] = rng.uniform(0.3, 0.8)
        text = np.zeros((2 * SIZE[1], 2 * SIZE[0]), np.uint8)
        origin = 2 * left + int(rng.integers(6, 90)), 2 * top + int(1.35 * height)
        cv2.putText(text, self._create_words(rng.integers(10, 26)), origin, 0, height / 36, 255, 2, cv2.LINE_AA)
        text_alpha = cv2.resize(text, SIZE, interpolation=cv2.INTER_AREA)[..., None] * (layer[..., 3:] > 0) / 255
        return (layer * (1 - text_alpha) + text_alpha).astype(np.float32)

    def _create_words(self, length: int) -> str:
        return "".join(self.rng.choice(list("etaoinshrdlucmwyAT=2     "), length))

    def _draw_text_sheet(self) -> np.ndarray:
        rng = self.rng
        sheet = np.full((672, 864, 3), 255, np.uint8)
        scale, font, y = sample_log_uniform(rng, 0.35, 3), int(rng.integers(8)), rng.uniform(30, 200)
        while y < 672:
            ink = rng.integers(0, 170, 3).tolist() if rng.random() < 0.35 else [int(rng.integers(70))] * 3
            origin = (int(rng.integers(20, 90)), int(y))
            if rng.random() < 0.06:
                cv2.rectangle(sheet, origin, (int(rng.integers(200, 800)), int(y + rng.uniform(5, 120))), ink, -1)
            if rng.random() < 0.08:
                marker_color = rng.permutation([255, rng.integers(120, 255), rng.integers(60, 160)]).tolist()
                corner = int(rng.integers(300, 860)), int(y - rng.choice([1, 1, 4]) * 30 * scale)
                cv2.rectangle(sheet, origin, corner, marker_color, -1)
            words = self._create_words(int(rng.integers(5, 90) / min(scale, 1)))
            cv2.putText(sheet, words, origin, font, scale, ink, max(1, round(scale * 1.6)), cv2.LINE_AA)
            y += 36 * scale * rng.choice([1, 1, 1, 3])
        for _ in range(rng.choice([0, 0, 1, 3])):
            width, height = (np.array(SIZE) * rng.uniform(0.35, 1)).astype(int)
            x, y = rng.integers(0, (864 - width, 672 - height))
            picture = cv2.resize(self.sample_photo("voc").image, (width, height), interpolation=cv2.INTER_AREA)
            sheet[y : y + height, x : x + width] = to_uint8(picture if rng.random() < 0.5 else picture[..., 1:2] ** 1.5)
        return sheet

    def _create_curb_layer(self, region: np.ndarray) -> np.ndarray:
        """Return a dark layer a little wider than `region`, which shows as a strip between two materials."""
        rng = self.rng
        alpha = cv2.GaussianBlur(cv2.dilate(region, np.ones((rng.integers(4, 16), 3))), (0, 0), 0.7)
        layer = self.create_texture_layer(alpha[..., None])
        layer[..., :3] = layer[..., :3].mean(2, keepdims=True) * rng.uniform(0.25, 0.7) * rng.uniform(0.92, 1.08, 3)
        return layer

    def _create_wall_layer(self, elevation: np.ndarray) -> np.ndarray:
        """Return a wall where `elevation` is positive, with doors, windows and posts as dark as shadows."""
        rng = self.rng
        layer = self.create_texture_layer(elevation.clip(0, 1)[..., None].astype(np.float32), is_horizontal=False)
        for _ in range(rng.integers(10)):
            bottom = rng.choice([0, rng.uniform(5, 60)])
            columns = (sample_log_uniform(rng, 2, 30) - np.abs(np.arange(SIZE[0]) - rng.uniform(0, SIZE[0]))).clip(0, 1)
            rows = np.minimum(elevation - bottom, bottom + rng.uniform(30, 160) - elevation).clip(0, 1)
            if rng.random() < 0.3:
                color = self.sample_photo("coco", 0.4).image * rng.uniform(0.15, 0.8)
            else:
                color = (rng.uniform(0.03, 0.9) * rng.uniform(0.85, 1.1, 3)).reshape(1, 1, 3)
            layer[..., :3] += (color - layer[..., :3]) * (columns * rows)[..., None]
        return layer


def _create_uniform_scene(image: np.ndarray, label: SegmentationClass) -> Scene:
    labels = np.full(image.shape, (0, 255, label), np.uint8)
    return Scene.from_labelled_image(LabelledImage(to_uint8(image), None, labels))
