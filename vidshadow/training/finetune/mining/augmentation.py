"""Augments mined samples: moves the scene's real shadows, and inserts dark occluders that are not shadows."""

import cv2
import numpy as np

from vidshadow.training.batch import to_uint8
from vidshadow.training.finetune.imaging import dilate_mask, to_float
from vidshadow.training.finetune.mining.targets import MinedSample

MIN_UMBRA_PIXELS = 20
MIN_CUTOUT_PIXELS = 150
SHAPE_MARGIN = 2
"""Without it, the matte learns to touch objects, and spills onto real ones. A cutout's label already has a margin."""


def fit_shadow_model(sample: MinedSample) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the (3,) depth and offset of `shadowed = lit * (1 - depth) - offset` in the umbra, or None without one."""
    umbra = (sample.matte > 200) & (sample.valid_mask > 200) & (sample.surface_mask > 200)
    if umbra.sum() < MIN_UMBRA_PIXELS:
        return None
    lit, shadowed = to_float(sample.target[umbra]), to_float(sample.image[umbra])
    ratio = shadowed.mean(0) / (lit.mean(0) + 1e-3)
    # On a uniform surface the regression fits only noise, so it is regularized towards a pure gain.
    gain = (((lit - lit.mean(0)) * shadowed).mean(0) + 1e-3 * ratio) / (lit.var(0) + 1e-3)
    return 1 - gain, gain * lit.mean(0) - shadowed.mean(0)


def transfer_shadow(rng: np.random.Generator, donor: MinedSample, sample: MinedSample) -> MinedSample:
    """Return `sample` with the shadows of `donor` added under a random transform. Its features are not updated."""
    if (shadow_model := fit_shadow_model(donor)) is None:
        return sample
    depth, offset = shadow_model
    shape = _warp_randomly(rng, to_float(donor.matte) * to_float(donor.surface_mask), flips_vertically=True)
    coverage = shape * to_float(np.minimum(sample.surface_mask, sample.valid_mask)) * (1 - to_float(sample.matte))
    image = to_float(sample.image) * (1 - coverage[..., None] * depth) - coverage[..., None] * offset
    return sample._replace(image=to_uint8(image), matte=to_uint8(to_float(sample.matte) + coverage))


def insert_occluder(rng: np.random.Generator, donor: MinedSample, sample: MinedSample) -> MinedSample:
    """Return `sample` with the moving objects of `donor` pasted in and darkened, or random shapes if it has none.

    Without these, "darker than the background" would be enough to predict every target. Features are not updated.
    """
    alpha = ((donor.object_mask > 160) & (donor.surface_mask < 128) & (donor.matte == 0)).astype(np.float32)
    if alpha.sum() >= MIN_CUTOUT_PIXELS and rng.random() < 0.7:
        color = to_float(donor.image) * (rng.uniform(0.3, 1) * rng.uniform(0.85, 1.1, 3)).astype(np.float32)
        layer, margin = _warp_randomly(rng, np.dstack([color, alpha]), flips_vertically=False), 0
    else:
        layer, margin = _draw_random_shapes(rng, *sample.matte.shape), SHAPE_MARGIN
    color, alpha = layer[..., :3], cv2.GaussianBlur(layer[..., 3], (0, 0), 0.5)
    image = to_uint8(to_float(sample.image) * (1 - alpha[..., None]) + color * alpha[..., None])
    is_kept = dilate_mask(alpha > 0.3, margin)
    return sample._replace(
        image=image,
        target=np.where(is_kept[..., None], image, sample.target),
        matte=sample.matte * ~is_kept,
        valid_mask=np.maximum(sample.valid_mask, to_uint8(is_kept)),
        surface_mask=sample.surface_mask * ~is_kept,
        object_mask=np.maximum(sample.object_mask, to_uint8(is_kept)),
    )


def _warp_randomly(rng: np.random.Generator, array: np.ndarray, *, flips_vertically: bool) -> np.ndarray:
    height, width = array.shape[:2]
    center = width / 2, height / 2
    transform: np.ndarray = cv2.getRotationMatrix2D(center, rng.normal(0, 15), rng.uniform(0.8, 1.25))
    transform[:, 2] += rng.normal(0, 0.2, 2) * (width, height)
    flipped = array[:: rng.choice([1, 1, -1]) if flips_vertically else 1, :: rng.choice([1, -1])]
    return cv2.warpAffine(flipped, transform, (width, height), borderMode=cv2.BORDER_REFLECT)


def _draw_random_shapes(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Return an (H, W, 4) straight-alpha layer with clusters of mostly dark, smoothly shaded ellipses."""
    layer = np.zeros((height, width, 4), np.float32)
    layer[..., :3] = 0.15
    for _ in range(rng.integers(3, 7)):
        center, radius = rng.uniform(0.1, 0.9, 2) * (width, height), rng.uniform(0.05, 0.16) * height
        for _ in range(rng.integers(2, 6)):
            color = (rng.uniform(0.25, 0.7) ** 2 * rng.uniform(0.7, 1.3, 3)).tolist()
            box = (
                (center + rng.normal(0, 0.5 * radius, 2)).tolist(),
                (radius * rng.uniform((0.15, 0.6), (0.9, 2.2))).tolist(),
            )
            cv2.ellipse(layer, (*box, rng.normal(0, 40)), (*color, 1), cv2.FILLED)
    shading = cv2.resize(rng.normal(1, 0.15, (height // 8, width // 8)).astype(np.float32), (width, height))
    layer[..., :3] *= shading[..., None]
    return layer
