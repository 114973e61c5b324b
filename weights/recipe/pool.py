"""A replay buffer of synthetic pairs. Each pair is used several times, since it costs more than a training step."""

import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from recipe.corpus import Corpus
from recipe.synthesis import LAYER_CHANNELS, SAMPLE_DTYPE, PairSynthesizer
from recipe.teacher import ShadowLabeller
from vidshadow.training.batch import Batch, uint8_to_tensor
from vidshadow.training.features import FeatureExtractor, dequantize_features

CAPACITY = 3000
INITIAL_PAIR_COUNT = 100
PREFETCH_PAIR_COUNT = 64
PLATE_PROBABILITY = 0.4


def synthesize_pair(corpus_directory: Path, teacher_weights: Path, seed: int, pair_index: int) -> np.ndarray:
    rng = np.random.default_rng([seed, pair_index])
    return PairSynthesizer(*_load_inputs(corpus_directory, teacher_weights), rng).synthesize_pair()


@functools.cache
def _load_inputs(corpus_directory: Path, teacher_weights: Path) -> tuple[Corpus, FeatureExtractor, ShadowLabeller]:
    return Corpus(corpus_directory), FeatureExtractor(None), ShadowLabeller(teacher_weights)


def create_worker_pool(worker_count: int) -> Executor:
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker)


def _initialize_worker() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)


class ReplayBuffer:
    """Each step adds one pair and samples several. It is stored at `path`, so that a resumed run finds it full."""

    def __init__(self, path: Path, create_pair: Callable[[int], np.ndarray], executor: Executor, seed: int) -> None:
        self._create_pair, self._executor, self._seed = create_pair, executor, seed
        self._pairs = np.memmap(path, SAMPLE_DTYPE, "r+" if path.exists() else "w+", shape=(CAPACITY, 2))
        self._pending: dict[int, Future[np.ndarray]] = {}

    def load_batch(self, step: int, pair_count: int) -> Batch:
        last_index = INITIAL_PAIR_COUNT + step
        first_index = last_index if step else 0
        for index in range(first_index, last_index + PREFETCH_PAIR_COUNT):
            if index not in self._pending:
                self._pending[index] = self._executor.submit(self._create_pair, index)
        for index in range(first_index, last_index + 1):
            self._pairs[index % CAPACITY] = self._pending.pop(index).result()

        rng = np.random.default_rng([self._seed, step, 1])
        # The newest pair is always used, so that none is synthesized in vain.
        indices = [last_index % CAPACITY, *rng.choice(min(last_index, CAPACITY), pair_count - 1, replace=False)]
        records = self._pairs[indices].reshape(-1)
        layers, plate, features = (torch.from_numpy(records[name].copy()) for name in SAMPLE_DTYPE.names or ())
        if rng.random() < 0.5:
            layers, plate, features = layers.flip(2), plate.flip(2), features.flip(2)
        fields = dict(
            zip(LAYER_CHANNELS, map(uint8_to_tensor, layers.split([*LAYER_CHANNELS.values()], 3)), strict=True)
        )
        has_plate = torch.from_numpy(rng.random((len(records), 1, 1, 1)) < PLATE_PROBABILITY)
        # The engine's plate has holes where an object has always stood.
        hole_noise = torch.from_numpy(rng.random((len(records), 1, 7, 9), np.float32))
        has_plate = has_plate & (F.interpolate(hole_noise, size=plate.shape[1:3], mode="bilinear") < 0.8)
        photo_mask = 1 - fields.pop("pasted_mask")
        return Batch(
            is_shadow_free=(fields["matte"].amax((1, 2, 3)) == 0) & (fields["matte_valid_mask"].mean((1, 2, 3)) > 0.99),
            overlap_mask=photo_mask[0::2] * photo_mask[1::2],
            features=dequantize_features(features.numpy()),
            plate=F.pad(uint8_to_tensor(plate), (0, 0, 0, 0, 0, 1), value=1) * has_plate,
            **fields,
        )
