"""The frozen guided generator whose predictions seed the targets."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vidshadow.models.weights import load_generator
from vidshadow.training.features import FeatureExtractor
from vidshadow.training.finetune.budget import TimeBudget, order_coarse_to_fine
from vidshadow.training.finetune.inference import ImagePrediction, predict_image
from vidshadow.training.finetune.mining.scenes import MIN_FRAME_COUNT, SampledFrame

MIN_ANALYZED_FRAMES = 6
OBJECT_THRESHOLD = 0.4


class TeacherPrediction(NamedTuple):
    frame: SampledFrame
    features: np.ndarray
    prediction: ImagePrediction
    """Without a plate."""


class Teacher:
    def __init__(self, weights_path: Path, extract_features: FeatureExtractor) -> None:
        self.extract_features = extract_features
        self.generator = load_generator(weights_path).to(memory_format=torch.channels_last)

    def analyze_frame(self, frame: SampledFrame) -> TeacherPrediction:
        features = self.extract_features(frame.image)
        return TeacherPrediction(frame, features, predict_image(self.generator, frame.image, features))


def analyze_scenes(
    scenes: list[list[SampledFrame]], teacher: Teacher, budget: TimeBudget, report_progress: Callable[[], None]
) -> list[list[TeacherPrediction]]:
    """Analyze as many frames as `budget` allows, evenly spread over time, and drop the scenes left with too few.

    Scenes get their first MIN_ANALYZED_FRAMES in order of size, and the largest gets them whatever the budget.
    """
    scenes = sorted(scenes, key=len, reverse=True)
    queue = sorted(
        (rank / len(scene) if rank >= MIN_ANALYZED_FRAMES else 0, scene_index, rank, frame_index)
        for scene_index, scene in enumerate(scenes)
        for rank, frame_index in enumerate(order_coarse_to_fine(len(scene)))
    )
    results: list[dict[int, TeacherPrediction]] = [{} for _ in scenes]
    for _, scene_index, rank, frame_index in queue:
        if budget.is_exhausted and (scene_index or rank >= MIN_ANALYZED_FRAMES):
            break
        results[scene_index][frame_index] = teacher.analyze_frame(scenes[scene_index][frame_index])
        report_progress()
    return [[frames[index] for index in sorted(frames)] for frames in results if len(frames) >= MIN_FRAME_COUNT]
