"""A training image under construction, with its labels."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe.corpus import LabelledImage, SegmentationClass
from recipe.shapes import Point, Size, create_noise, sample_log_uniform

SIZE = (288, 224)
UNDERBODY_HEIGHT = 3
PAIR_OBJECT_PRIOR = 0.15
"""The object label of a real pair's lit pixels, which mostly show a surface."""

GROUND_BY_CLASS = np.array([0.5, 0.5, 1, 0, 0.5], np.float32)
OBJECT_BY_CLASS = np.array([0.5, 0, 0, 1, 0], np.float32)


@dataclass(frozen=True)
class Illumination:
    """The effect of an umbra on RGB: `shadowed = lit * (1 - depth) - offset`."""

    depth: np.ndarray
    offset: np.ndarray

    @classmethod
    def sample_random(
        cls, rng: Random, min_transmission: float = 0.1, tint_std: float = 0.02, max_transmission: float = 0.88
    ) -> Self:
        transmission = rng.uniform(min_transmission, 0.6) if rng.random() < 0.68 else rng.uniform(0.6, 0.88)
        transmission *= max_transmission / 0.88
        sky_tint = rng.uniform(-0.13, 0.26) if rng.random() < 0.8 else rng.uniform(0.2, 0.55)
        tint = 1 + np.array([-0.6 * sky_tint, 0, sky_tint]) + rng.normal(0, tint_std, 3)
        black_offset = rng.uniform(-0.02, 0.09) * (1 - transmission)
        depth = 1 - transmission ** (1 / tint) - black_offset
        return cls(depth.astype(np.float32), np.full(3, black_offset, np.float32))

    @classmethod
    def estimate_from(cls, scene: "Scene") -> Self:
        """Return the illumination of the real shadows in `scene`, so that synthetic ones match them."""
        umbra = scene.matte[..., 0] > 0.8
        transmission = (scene.image[umbra].sum(0) + 3) / (scene.target[umbra].sum(0) + 6)
        return cls((1 - transmission).clip(0.1, 0.85), np.zeros(3, np.float32))


@dataclass(frozen=True)
class Scene:
    """`image` and `target` are (H, W, 3) and the rest (H, W, 1), all float32 in 0..1, as in a training `Batch`."""

    image: np.ndarray
    target: np.ndarray
    matte: np.ndarray
    matte_valid_mask: np.ndarray
    target_valid_mask: np.ndarray
    ground_mask: np.ndarray
    object_mask: np.ndarray
    paper_mask: np.ndarray
    receiver_mask: np.ndarray
    """Where a synthetic shadow may fall."""
    pasted_mask: np.ndarray
    """Where an object was composited over the photo."""

    @classmethod
    def from_labelled_image(cls, labelled: LabelledImage) -> Self:
        image = labelled.image / np.float32(255)
        matte, valid_mask = (labelled.labels[..., index, None] / np.float32(255) for index in (0, 1))
        classes = labelled.labels[..., 2:]
        object_mask = OBJECT_BY_CLASS[classes]
        if labelled.target is None:
            target, target_valid_mask = image, valid_mask * (matte == 0)
        else:
            target, target_valid_mask = labelled.target / np.float32(255), valid_mask
            # A matte derived from a pair is blurred, so only the target supervises its edges.
            valid_mask = valid_mask * ((matte < 0.03) | (matte > 0.85))
            object_mask = np.where(matte > 0.3, 0, np.float32(PAIR_OBJECT_PRIOR))
        is_receiver = (classes == SegmentationClass.GROUND) | (classes == SegmentationClass.SURFACE)
        return cls(
            image=image,
            target=target,
            matte=matte,
            matte_valid_mask=valid_mask,
            target_valid_mask=target_valid_mask,
            ground_mask=GROUND_BY_CLASS[classes],
            object_mask=object_mask,
            receiver_mask=is_receiver.astype(np.float32),
            paper_mask=np.zeros_like(matte),
            pasted_mask=np.zeros_like(matte),
        )

    @property
    def size(self) -> Size:
        return self.image.shape[1], self.image.shape[0]

    @property
    def non_object_mask(self) -> np.ndarray:
        """0 on labelled objects, and 1 elsewhere."""
        return (2 - 2 * self.object_mask).clip(0, 1)

    def sample_point(self, rng: Random, *, on_ground: bool = True) -> Point | None:
        """Return a point on the ground, or else on any receiver, or None if both cover under 6% of the image."""
        receiver = self.receiver_mask[::4, ::4, 0] > 0.5
        for region in (receiver & (self.ground_mask[::4, ::4, 0] > 0.75) & on_ground, receiver):
            y, x = np.nonzero(region)
            if len(x) > 0.06 * region.size:
                index = rng.integers(len(x))
                return 4.0 * x[index], 4.0 * y[index]
        return None

    def add_shadow(
        self, rng: Random, mask: np.ndarray, illumination: Illumination, ambient_occlusion: np.ndarray | None = None
    ) -> Self:
        """Darken the scene under `mask`. `ambient_occlusion` is the fraction of the sky hidden, as under a car."""
        # One light cannot be blocked twice, so the mask adds nothing inside an existing shadow.
        added_matte = mask[..., None] * (1 - self.matte)
        attenuation = added_matte * (1 + rng.uniform(0, 0.08) * create_noise(rng, self.size, 60)[..., None])
        image = (self.image * (1 - attenuation * illumination.depth) - attenuation * illumination.offset).clip(0, 1)
        if ambient_occlusion is not None:
            image += (np.float32(rng.uniform(0, 0.06)) - image) * (ambient_occlusion[..., None] * added_matte)
        valid_mask = (4 * added_matte).clip(0, 1)
        return replace(
            self,
            image=image,
            matte=self.matte + added_matte,
            matte_valid_mask=np.maximum(self.matte_valid_mask, valid_mask),
            target_valid_mask=np.maximum(self.target_valid_mask, valid_mask),
        )

    def add_ambient_shade(self, rng: Random) -> Self:
        """Darken the image and the target gradually, as nearby bushes or a vignette do. That is not a cast shadow."""
        noise = create_noise(rng, self.size, rng.uniform(90, 200))[..., None]
        transmission = 1 - np.float32(rng.uniform(0.2, 0.55)) / (1 + np.exp(1 - 2 * noise))
        return replace(self, image=self.image * transmission, target=self.target * transmission)

    def add_mottling(self, rng: Random) -> Self:
        """Darken soft patches of the receivers in the image and the target, as tufts, litter and damp soil do."""
        cell_height, aspect = sample_log_uniform(rng, 2.5, 9), sample_log_uniform(rng, 1, 4)
        noise = sum(create_noise(rng, self.size, cell_height * scale, aspect) for scale in (1, 2.2, 5, 15))
        density = np.logaddexp(0, noise - rng.uniform(0, 1))[..., None] * self.receiver_mask
        # Unlike a shadow, which the sky lights, these patches are neutral, green or brown.
        absorption = rng.uniform(0.06, 0.2) * np.float32([1 + rng.uniform(-0.15, 0.3), 1, 1 + rng.uniform(0, 0.35)])
        transmission = np.exp(-density * absorption).astype(np.float32)
        return replace(self, image=self.image * transmission, target=self.target * transmission)

    def saturate_matte(self) -> Self:
        """Count a faint penumbra as full shadow, so that the residual's depth carries the gradient."""
        return replace(self, matte=(3 * self.matte).clip(0, 1))

    def keep_underbody_shadows(self) -> Self:
        """Relabel near-black shadow just below a wide object as that object, since a tyre there looks the same."""
        wide_objects = cv2.morphologyEx(1 - self.non_object_mask, cv2.MORPH_OPEN, np.ones((9, 25)))
        underbody = cv2.dilate(wide_objects, np.ones((UNDERBODY_HEIGHT + 1, 1)), anchor=(0, UNDERBODY_HEIGHT))
        darkness = ((0.2 - cv2.cvtColor(self.image.astype(np.float32), cv2.COLOR_RGB2GRAY)) * 12).clip(0, 1)
        weight = cv2.GaussianBlur(underbody * darkness, (0, 0), 0.8)[..., None]
        weight = (1.4 * weight).clip(0, 1) * self.non_object_mask * (self.matte > 0)
        return replace(
            self,
            target=self.target + (self.image - self.target) * weight,
            matte=self.matte * (1 - weight),
            object_mask=np.maximum(self.object_mask, weight),
        )

    def composite_layer(self, layer: np.ndarray, *, is_surface: bool = False) -> Self:
        """Return the scene under a premultiplied (H, W, 4) `layer`: an object, or a surface that receives shadows."""
        color, alpha = layer[..., :3], layer[..., 3:]
        transparency = 1 - alpha
        return type(self)(
            image=self.image * transparency + color,
            target=self.target * transparency + color,
            matte=self.matte * transparency,
            matte_valid_mask=self.matte_valid_mask * transparency + alpha,
            target_valid_mask=self.target_valid_mask * transparency + alpha,
            ground_mask=self.ground_mask if is_surface else self.ground_mask * transparency,
            object_mask=self.object_mask * transparency + alpha * (not is_surface),
            paper_mask=self.paper_mask * transparency,
            receiver_mask=self.receiver_mask * transparency + alpha * is_surface,
            pasted_mask=self.pasted_mask if is_surface else self.pasted_mask * transparency + alpha,
        )
