"""Clusters frames into scenes, each one view of a stationary camera, and registers them."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from vidshadow.training.finetune.imaging import compute_texture, to_float

MIN_CORRELATION = 0.28
"""The texture correlation that remains between two frames when only lighting and moving objects differ."""

MAX_SHIFT_FRACTION = 0.05
"""The largest displacement that registration corrects, as a fraction of the width."""

MIN_FRAME_COUNT = 3
MIN_STATIONARY_SECONDS = 2
CANDIDATE_CLUSTER_COUNT = 6
"""A frame is matched against this many of the most recently extended clusters."""

MIN_RELATIVE_BRIGHTNESS = 0.4
"""A frame whose median level is below this fraction of its scene's median is night, and is dropped."""


@dataclass(frozen=True)
class SampledFrame:
    image: np.ndarray
    """(H, W, 3) uint8 RGB at the working size."""
    source: str
    time: float | None
    """In seconds. None for a still image."""


class SceneCluster:
    def __init__(self, frame: SampledFrame, texture: np.ndarray) -> None:
        # Shadow edges average out of the sum, which leaves the scene's own texture to register on.
        self.frames, self._texture_sum = [frame], texture
        self._energy_sum = float((texture**2).sum())

    def try_add(self, frame: SampledFrame, texture: np.ndarray) -> bool:
        """Register `frame` to the cluster and add it. Return False, changing nothing, if it shows another view."""
        if texture.shape != self._texture_sum.shape:
            return False
        height, width = texture.shape
        window = cv2.createHanningWindow((width, height), cv2.CV_32F)
        shift = cv2.phaseCorrelate(self._texture_sum * window, texture * window)[0]
        transform: np.ndarray = np.column_stack([np.eye(2), shift]).astype(np.float32)
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 1e-3)
        try:
            correlation, transform = cv2.findTransformECC(  # type: ignore[call-overload]
                self._texture_sum, texture, transform, cv2.MOTION_EUCLIDEAN, criteria, None, 3
            )
        except cv2.error:  # Raised for uncorrelated images.
            return False
        displacement = np.abs((transform - np.eye(2, 3)) @ [[0, width, 0], [0, 0, height], [1, 1, 1]]).max()
        if not (correlation > MIN_CORRELATION and displacement < MAX_SHIFT_FRACTION * width):
            return False
        image = frame.image
        if displacement > 0.2:
            flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
            image, texture = (
                cv2.warpAffine(array, transform, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
                for array in (image, texture)
            )
        self._texture_sum = self._texture_sum + texture
        self._energy_sum += float((texture**2).sum())
        self.frames.append(replace(frame, image=image))
        return True

    @property
    def is_stationary(self) -> bool:
        """Neighbouring frames of a pan also match, so this requires a duration and a mean pairwise correlation."""
        if len(self.frames) < MIN_FRAME_COUNT:
            return False
        pairwise_correlation = ((self._texture_sum**2).sum() / self._energy_sum - 1) / (len(self.frames) - 1)
        times = [frame.time for frame in self.frames if frame.time is not None]
        is_one_video = len(times) == len(self.frames) and len({frame.source for frame in self.frames}) == 1
        is_long_enough = not is_one_video or max(times) - min(times) >= MIN_STATIONARY_SECONDS
        return pairwise_correlation > MIN_CORRELATION and is_long_enough


def split_into_scenes(frames: list[SampledFrame]) -> list[list[SampledFrame]]:
    """Return the registered daylight frames of each stationary view."""
    clusters: list[SceneCluster] = []
    for frame in frames:
        texture = compute_texture(to_float(frame.image))
        candidates = reversed(clusters[-CANDIDATE_CLUSTER_COUNT:])
        match = next((cluster for cluster in candidates if cluster.try_add(frame, texture)), None)
        clusters = [*(cluster for cluster in clusters if cluster is not match), match or SceneCluster(frame, texture)]
    scenes = [_drop_night_frames(cluster.frames) for cluster in clusters if cluster.is_stationary]
    return [scene for scene in scenes if len(scene) >= MIN_FRAME_COUNT]


def _drop_night_frames(frames: list[SampledFrame]) -> list[SampledFrame]:
    levels = np.array([np.median(frame.image[::4, ::4]) for frame in frames])
    return [frames[index] for index in np.flatnonzero(levels >= MIN_RELATIVE_BRIGHTNESS * np.median(levels))]
