"""Splits mined scenes into training and held-out frames, and samples two-branch batches from the former."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.training.batch import Batch, uint8_to_tensor
from vidshadow.training.features import dequantize_features
from vidshadow.training.finetune.imaging import resize_like, to_float
from vidshadow.training.finetune.inference import create_plate_input
from vidshadow.training.finetune.mining.augmentation import insert_occluder, transfer_shadow
from vidshadow.training.finetune.mining.targets import MinedSample, MinedScene, create_shadow_free_sample
from vidshadow.training.finetune.mining.teacher import Teacher

MIN_LIGHTING_CHANGE = 0.001
"""The fraction of pixels that a shadow must enter or leave for two frames to count as differently lit."""

PLATE_PROBABILITY, TIMELAPSE_PLATE_PROBABILITY = 0.7, 0.1
"""For a training image to get a plate input. The engine has none after a cut, and a time-lapse stores none."""

REFERENCE_PROBABILITY = 0.2
"""For a batch to get a shadow-free row, which costs half as much as a pair. A critic needs one in every batch."""

AUGMENTED_PROBABILITY = 0.5
OCCLUDER_PROBABILITY = 0.85
MAX_AUGMENTED_SAMPLES = 200
SPATIAL_FIELDS = "image", "overlap_mask", "target", "target_valid_mask", "matte"
"""The fields of a Batch that are downscaled for a generator with a reduction."""


class ScenePairSampler:
    """Samples pairs of one scene. A few frames are soon memorized, so half of the rows are augmented."""

    def __init__(self, scene: MinedScene, teacher: Teacher, reference_images: Sequence[np.ndarray]) -> None:
        self.scene, self._teacher = scene, teacher
        frame_count = len(scene.samples)
        coverage = scene.moving_shadows.reshape(frame_count, -1)
        self.lighting_changes = np.stack([np.abs(coverage - row).mean(1) for row in coverage])
        """(N, N): the fraction of pixels that are shadowed in only one frame of each pair."""
        # Consecutive video frames are nearly equal, so blocks of them are held out, from much shadow to little.
        blocks = np.array_split(np.arange(frame_count), min(frame_count, 15))
        blocks.sort(key=lambda block: -coverage[block].mean())
        self.held_out_indices = np.concatenate(blocks[1::5] if frame_count >= 12 else [blocks[len(blocks) // 2]])
        self._training_indices = np.setdiff1d(np.arange(frame_count), self.held_out_indices)
        weights = np.sqrt(self.lighting_changes[np.ix_(self._training_indices, self._training_indices)]) + 1e-6
        self._pair_probabilities = (weights / weights.sum(dtype=float)).ravel()
        training_samples = [scene.samples[index] for index in self._training_indices]
        self._references = [scene.plate, *(s for s in training_samples if not s.matte.any() and s.valid_mask.all())]
        self._pending_reference_images = list(reference_images)
        self._augmented_samples: list[MinedSample] = []

    def sample_batch(self, rng: np.random.Generator, pair_count: int, *, requires_reference: bool) -> Batch:
        if len(self._augmented_samples) < MAX_AUGMENTED_SAMPLES and rng.random() < 0.5:
            self._augmented_samples.append(self._create_augmented_sample(rng))
        samples = [
            _choose_sample(rng, self._augmented_samples)
            if self._augmented_samples and rng.random() < AUGMENTED_PROBABILITY
            else self.scene.samples[index]
            for _ in range(pair_count)
            for index in self._choose_pair(rng)
        ]
        if requires_reference or rng.random() < REFERENCE_PROBABILITY:
            samples.append(self._choose_reference(rng))
        # The branches of a pair share one exposure, or their outputs could not agree.
        exposures = np.array(
            [_choose_sample(rng, self.scene.samples).exposure * rng.uniform(0.92, 1.08) for _ in range(pair_count + 1)],
            np.float32,
        ).repeat(2, 0)[: len(samples)]
        plate_probability = TIMELAPSE_PLATE_PROBABILITY if self.scene.is_timelapse else PLATE_PROBABILITY
        plates = [
            self._create_plate_input(exposure, index < 2 * pair_count and rng.random() < plate_probability)
            for index, exposure in enumerate(exposures)
        ]
        return _collate_samples(samples, exposures, plates, pair_count)

    def _create_plate_input(self, exposure: np.ndarray, is_valid: bool) -> Tensor:
        """In a video, the engine soon learns the pixels that the stored plate lacks."""
        scene = self.scene
        valid_mask = np.maximum(to_float(scene.stored_plate[3]), scene.is_video) * is_valid
        return create_plate_input(scene.background * exposure, valid_mask)

    def _choose_pair(self, rng: np.random.Generator) -> np.ndarray:
        flat_index = rng.choice(len(self._pair_probabilities), p=self._pair_probabilities)
        return self._training_indices[list(divmod(flat_index, len(self._training_indices)))]

    def _choose_reference(self, rng: np.random.Generator) -> MinedSample:
        # The user's references are encoded on first use, so that they cannot delay the first step.
        if self._pending_reference_images:
            image = cv2.resize(self._pending_reference_images.pop(), self.scene.background.shape[1::-1])
            self._references.append(create_shadow_free_sample(image, self._teacher))
            return self._references[-1]
        return _choose_sample(rng, self._references)

    def _create_augmented_sample(self, rng: np.random.Generator) -> MinedSample:
        indices = sorted(self._choose_pair(rng), key=lambda index: -self.scene.moving_shadows[index].sum())
        donor, other = (self.scene.samples[index] for index in indices)
        sample = transfer_shadow(rng, donor, _choose_sample(rng, [self.scene.plate, other]))
        if rng.random() < OCCLUDER_PROBABILITY:
            sample = insert_occluder(rng, donor, sample)
        return sample._replace(features=self._teacher.extract_features(sample.image))


class MinedDataset:
    def __init__(self, samplers: list[ScenePairSampler], seed: int, reduction: int, *, uses_critic: bool) -> None:
        """`reduction` is the factor by which the generator downscales the working image."""
        self._samplers, self._seed, self._reduction, self._uses_critic = samplers, seed, reduction, uses_critic
        frame_counts = np.array([len(sampler.scene.samples) for sampler in samplers])
        self._scene_probabilities = frame_counts / frame_counts.sum()

    def load_batch(self, batch_index: int, pair_count: int) -> Batch:
        rng = np.random.default_rng([self._seed, batch_index])
        sampler = self._samplers[rng.choice(len(self._samplers), p=self._scene_probabilities)]
        batch = sampler.sample_batch(rng, pair_count, requires_reference=self._uses_critic)
        if self._reduction == 1:
            return batch
        return batch._replace(**{name: F.avg_pool2d(getattr(batch, name), self._reduction) for name in SPATIAL_FIELDS})


def _collate_samples(samples: list[MinedSample], exposures: np.ndarray, plates: list[Tensor], pair_count: int) -> Batch:
    """Return a batch of `samples`, each scaled to its row of the (N, 3) `exposures`."""
    image, target, matte, valid_mask, surface_mask, object_mask = (
        uint8_to_tensor(torch.from_numpy(np.stack([np.atleast_3d(getattr(sample, name)) for sample in samples])))
        for name in ("image", "target", "matte", "valid_mask", "surface_mask", "object_mask")
    )
    gains = torch.from_numpy(exposures / [sample.exposure for sample in samples]).float()[..., None, None]
    ground_masks = [
        resize_like(sample.ground_probability, sample.image) * (1 - to_float(sample.object_mask)) for sample in samples
    ]
    return Batch(
        image=(image * gains).clamp(max=1),
        is_shadow_free=torch.arange(len(samples)) >= 2 * pair_count,
        overlap_mask=surface_mask[0 : 2 * pair_count : 2] * surface_mask[1 : 2 * pair_count : 2],
        features=dequantize_features(np.stack([sample.features for sample in samples])),
        plate=torch.stack(plates),
        target=(target * gains).clamp(max=1),
        target_valid_mask=valid_mask,
        matte=matte,
        matte_valid_mask=valid_mask,
        ground_mask=torch.from_numpy(np.stack(ground_masks)[:, None]),
        object_mask=object_mask,
    )


def _choose_sample(rng: np.random.Generator, samples: list[MinedSample]) -> MinedSample:
    return samples[rng.integers(len(samples))]
