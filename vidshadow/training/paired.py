"""Training batches from a dataset with the ISTD or SRD layout."""

import functools
import math
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import torch

from vidshadow.errors import VidshadowError
from vidshadow.media.images import read_image
from vidshadow.models.grid import PLATE_STRIDE
from vidshadow.training.batch import EMPTY_TENSOR, Batch, uint8_to_tensor
from vidshadow.training.features import FeatureExtractor, dequantize_features
from vidshadow.training.recipe import Recipe

MIN_SCENE_CORRELATION = 0.9
"""The correlation of high-pass thumbnails from which two shadow-free images show the same scene."""

MAX_VALIDATION_SCENES = 32
CACHE_BYTES = 1 << 30


class PairedDataset:
    """The ground-truth images group the inputs into scenes, and are the shadow-free references of other scenes.

    Only a supervised term, such as `truth`, compares an output with its own ground truth.
    """

    def __init__(self, paths: list[tuple[Path, Path]], recipe: Recipe, extractor: FeatureExtractor | None) -> None:
        self._paths, self._size, self._seed = paths, recipe.size, recipe.seed
        self._is_supervised = any(recipe.loss_weights.get(name) for name in ("truth", "glaring", "chroma"))
        cache = functools.lru_cache(CACHE_BYTES // (8 * math.prod(recipe.size)))
        self._get_image = cache(self._read_image)
        self._get_features = cache(lambda path: extractor(self._get_image(path))) if extractor else None
        scenes = group_by_scene(self._get_image(ground_truth_path) for _, ground_truth_path in paths)
        # The smallest scenes give the fewest pairs, so holding them out costs the least.
        scenes.sort(key=len)
        validation_count = min(max(len(scenes) // 10, 1), MAX_VALIDATION_SCENES)
        self._validation_indices = [scene[0] for scene in scenes[:validation_count]]
        self._scenes = scenes[validation_count:]
        pair_counts = np.array([math.comb(len(scene), 2) for scene in self._scenes])
        self.pair_count = int(pair_counts.sum())
        if len(self._scenes) < 2 or not self.pair_count:
            raise VidshadowError("training needs at least three scenes, and several shadowed images of one of them")
        self._scene_probabilities = pair_counts / self.pair_count

    def load_batch(self, batch_index: int, pair_count: int) -> Batch:
        rng, pairs, references = np.random.default_rng([self._seed, batch_index]), [], []
        for scene_index in rng.choice(len(self._scenes), pair_count, p=self._scene_probabilities):
            pairs += [self._paths[index] for index in rng.choice(self._scenes[scene_index], 2, replace=False)]
            other_scene = self._scenes[(scene_index + rng.integers(1, len(self._scenes))) % len(self._scenes)]
            references.append((self._paths[rng.choice(other_scene)][1],) * 2)
        return self._collate_rows([*pairs, *references], pair_count)

    def load_validation_batch(self) -> Batch:
        return self._collate_rows([self._paths[index] for index in self._validation_indices], 0)

    def _collate_rows(self, rows: list[tuple[Path, ...]], pair_count: int) -> Batch:
        """Each of `rows` is an input path and its ground-truth path."""
        image, target = (
            uint8_to_tensor(torch.from_numpy(np.stack([self._get_image(path) for path in paths])))
            for paths in zip(*rows, strict=True)
        )
        features = EMPTY_TENSOR
        if self._get_features:
            features = dequantize_features(np.stack([self._get_features(row[0]) for row in rows]))
        full_mask, (width, height) = torch.ones_like(image[:, :1]), self._size
        return Batch(
            image=image,
            is_shadow_free=torch.tensor([row[0] == row[1] for row in rows]),
            overlap_mask=full_mask[:pair_count],
            features=features,
            plate=torch.zeros(len(rows), 4, height // PLATE_STRIDE, width // PLATE_STRIDE),
            target=target,
            target_valid_mask=full_mask * self._is_supervised,
        )

    def _read_image(self, path: Path) -> np.ndarray:
        return cv2.resize(read_image(path).to_rgb_array(), self._size, interpolation=cv2.INTER_AREA)


def group_by_scene(images: Iterable[np.ndarray]) -> list[list[int]]:
    """Return the indices of the shadow-free `images`, grouped by the scene that they show."""
    scenes: list[list[int]] = []
    scene_descriptors = np.empty((0, 48 * 36), np.float32)
    for index, image in enumerate(images):
        thumbnail = cv2.resize(image.mean(2, dtype=np.float32), (48, 36), interpolation=cv2.INTER_AREA)
        descriptor = (thumbnail - cv2.blur(thumbnail, (7, 7))).ravel()
        descriptor /= np.linalg.norm(descriptor) + 1e-6
        if scenes and (correlations := scene_descriptors @ descriptor).max() > MIN_SCENE_CORRELATION:
            scenes[correlations.argmax()].append(index)
        else:
            scenes.append([index])
            scene_descriptors = np.vstack([scene_descriptors, descriptor])
    return scenes
