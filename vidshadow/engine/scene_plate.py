"""The plate that `finetune` stores with its weights, from which the step's own plate starts."""

import cv2
import numpy as np

from vidshadow.engine.state import StepState, get_state_shapes
from vidshadow.models.grid import PLATE_STRIDE

EVIDENCE_SECONDS = 2.0
"""The scene may have changed since it was stored, so this much of the video overrules it."""

TRACKED_SECONDS = 3.0
"""Makes the plate usable from the first frame that matches it."""

MATCH_TIMEOUT_SECONDS = 1.5
"""A video may start with a fade, or with a camera that is still setting its exposure."""


def create_initial_state(size: tuple[int, int], scene_plate: np.ndarray | None = None) -> StepState:
    """Return the state before a first frame, for the (height, width) working `size`.

    `scene_plate` is (5, H, W) uint8 at any resolution: RGB, a mask of the known pixels, and the ground probability.
    """
    state = StepState(*(np.zeros(shape, np.float32) for shape in get_state_shapes(*size).values()))
    if scene_plate is not None:
        plate_size = size[1] // PLATE_STRIDE, size[0] // PLATE_STRIDE
        for plane, stored_plane in zip(state.plate[0, :5], scene_plate, strict=True):
            plane[:] = cv2.resize(stored_plane / np.float32(255), plate_size, interpolation=cv2.INTER_AREA)
        state.plate[0, 3] = EVIDENCE_SECONDS * (state.plate[0, 3] > 0.5)
        state.plate_timers[0, :2, 0, 0] = TRACKED_SECONDS, -MATCH_TIMEOUT_SECONDS
        # A deep shadow in the first frame has not just appeared, so it needs no confirmation.
        state.deep_shadow_seconds[:] = TRACKED_SECONDS
    return state
