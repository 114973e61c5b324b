"""The trained ground-shadow boundary classifier: textons and boosted trees, stored as JSON."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np

from vidshadow.boundaries.candidates import find_boundaries
from vidshadow.boundaries.contours import split_contours, trace_contours
from vidshadow.boundaries.features import compute_features, compute_guide_features
from vidshadow.errors import VidshadowError
from vidshadow.models.weights import BUNDLED_WEIGHTS_DIRECTORY

if TYPE_CHECKING:
    from lightgbm import Booster

MAX_SIDE = 800
"""The longer side of the training photos. Larger inputs are downscaled to it."""

LOGIT_BIAS = 0.8
"""Added to the trees' logits. It lowers the decision threshold to a probability of 0.31, which raises the F-measure."""


def import_lightgbm() -> ModuleType:
    """Import LightGBM, whose wheels link against an OpenMP runtime that they do not include."""
    try:
        import lightgbm
    except OSError as error:
        if "libomp" in str(error):
            reason = "the OpenMP runtime libomp is missing; install it with `brew install libomp`"
        elif "libgomp" in str(error):
            reason = "the OpenMP runtime libgomp is missing; install it, for example with `apt install libgomp1`"
        else:
            reason = " ".join(str(error).split())
        raise VidshadowError(f"--method boundaries cannot load LightGBM: {reason}") from error
    return lightgbm


@dataclass(frozen=True)
class GroundBoundaryClassifier:
    textons: np.ndarray
    trees: Booster

    @classmethod
    def load_bundled(cls) -> Self:
        stored = json.loads((BUNDLED_WEIGHTS_DIRECTORY / "ground.json").read_text())
        trees = import_lightgbm().Booster(model_str="\n".join(stored["trees"]))
        return cls(np.array(stored["textons"], np.float32), trees)

    def save(self, path: Path) -> None:
        trees = self.trees.model_to_string().splitlines()
        path.write_text(json.dumps({"textons": self.textons.tolist(), "trees": trees}, indent=0))

    def find_contours(
        self, get_rgb: Callable[[int], np.ndarray], matte: np.ndarray, ground_probability: np.ndarray
    ) -> list[np.ndarray]:
        """Return polylines in pixels of the uint8 `matte`. `get_rgb(max_side)` returns the downscaled frame."""
        rgb = get_rgb(MAX_SIDE)
        small_matte = cv2.resize(matte, rgb.shape[1::-1], interpolation=cv2.INTER_AREA) / np.float32(255)
        scale = np.divide(matte.shape, small_matte.shape)[::-1]
        polylines = trace_contours(self._draw_shadow_boundaries(rgb, small_matte, ground_probability))
        return [((polyline + 0.5) * scale).astype(np.int32) for polyline in polylines]

    def predict_logits(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self.trees.predict(features, raw_score=True, num_threads=1))

    def _draw_shadow_boundaries(self, rgb: np.ndarray, matte: np.ndarray, ground_probability: np.ndarray) -> np.ndarray:
        """Return (H, W) uint8 lines for uint8 `rgb`, its `matte` in 0..1, and `ground_probability` of any size."""
        boundaries = find_boundaries(rgb)
        if not boundaries.count:
            return np.zeros(rgb.shape[:2], np.uint8)
        features = compute_features(rgb, boundaries, self.textons)
        guide_features = compute_guide_features(rgb, boundaries, matte, ground_probability)
        logits = self.predict_logits(np.hstack([features, guide_features])) + LOGIT_BIAS
        return boundaries.draw_lines(split_contours(logits, features, boundaries.find_adjacent_pairs()))
