"""The frozen encoder's features of training images, quantized to int8 for storage."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vidshadow.backends.incremental_encoder import IncrementalEncoder
from vidshadow.backends.onnx_cache import get_encoder_graph
from vidshadow.backends.sessions import GraphFunction

QUANTIZATION_SCALE = 20


class FeatureExtractor:
    """Runs the same int8 graph as the CPU back end."""

    def __init__(self, backbone_directory: Path | None, threads: int = 1) -> None:
        self._graph = GraphFunction(get_encoder_graph(backbone_directory), threads)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Map (H, W, 3) uint8 RGB to (H / PATCH_SIZE, W / PATCH_SIZE, FEATURE_CHANNELS) int8."""
        encoder = IncrementalEncoder(self._graph, image.shape[:2])
        features = encoder.encode_patches(image.transpose(2, 0, 1)[None] / np.float32(255))[0]
        return (features * QUANTIZATION_SCALE).round().clip(-127, 127).astype(np.int8)


def dequantize_features(features: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(features)) / QUANTIZATION_SCALE
