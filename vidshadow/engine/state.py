"""The step's state, options and output. This module does not import torch.

Every array is float32: a torch tensor inside `Step` and on a GPU, and a NumPy array on ONNX Runtime. Maps are upright
and (1, C, H / stride, W / stride) for a working size of H x W. Scalars of the state are (1, C, 1, 1).
"""

from typing import Any, NamedTuple

import numpy as np

from vidshadow.config import Settings
from vidshadow.models.grid import AFFINE_STRIDE, CONTEXT_CHANNELS, PATCH_SIZE, PLATE_STRIDE

type Array = Any

SHADOW_CHANNEL, GROUND_CHANNEL, OBJECT_CHANNEL, PAPER_CHANNEL = 0, 1, 2, CONTEXT_CHANNELS - 1
"""The context's channels that hold logits."""

PAPER_LOGIT_RANGE = 0.0, 2.0
MIN_PAPER_FRACTION = 0.1
"""Less paper than this fraction of the frame is no page, and needs no stage `even_out_paper`."""

FLOW_STRIDE = 4

MIN_TRACKED_SECONDS = 0.5
"""How long the camera must have been still before the plate is used."""

UPDATE_INTERVAL_SECONDS = 0.1
"""Between two updates of the plate."""

TIME_TOLERANCE_SECONDS = 2e-3
"""Containers round timestamps to milliseconds."""

STILL_ELAPSED_SECONDS = 1.0
"""The step's `elapsed` for a photo, which has no later frame that could confirm a shadow."""


class StepState(NamedTuple):
    """All that the step remembers between frames. Zeros start a shot."""

    previous_frame: Array
    """RGB, low-passed luma, then a channel of ones."""
    context: Array
    plate: Array
    """In the coordinates and exposure of the plate's first frame: RGB, evidence in seconds, ground, matte."""
    plate_candidate: Array
    """The RGB that may replace the plate's, and its seconds of evidence."""
    plate_transform: Array
    """The affine displacement from the frame to the plate: the (x, y) coefficients of 1, of x and of y."""
    plate_exposure: Array
    """The log of the frame's RGB gain over the plate."""
    plate_timers: Array
    """Seconds for which the plate has been tracked, since it was last located, and since it was last updated.

    The second is negative while a stored plate waits for a frame that matches it. At 0, that plate is discarded.
    """
    attenuation: Array
    """Running sums of the RGB log attenuation of moving shadows, of its green squared, and of their weight."""
    deep_shadow_seconds: Array
    """How long a deep, wide moving shadow has been predicted."""
    matte_history: Array
    """Moving averages of log luma and of the matte."""
    affine_history: Array
    """Moving averages of depth and offset times a weight, and of that weight."""


class StepOptions(NamedTuple):
    """The elements of the step's `options` input, in order."""

    smoothing_seconds: Array
    use_plate: Array
    moving_only: Array
    ground_only: Array
    guided_upsampling: Array
    """0 if the frame is no larger than the working size, and so has no finer edges to follow; at most 1."""


class StepOutput(NamedTuple):
    rgb: Array
    """The working image in SDR."""
    context: Array
    matte: Array
    matte_coefficients: Array
    """This, `depth` and `offset` are as `vidshadow_kernels.apply_residual` takes them, in the frame's own transfer."""
    depth: Array
    offset: Array
    shadow_fraction: Array
    """(1,): the mean of `matte`."""
    starts_shot: Array
    """(1,): 1 for a first frame or the first after a cut, else 0."""


def get_state_shapes(height: int, width: int) -> dict[str, tuple[int, int, int, int]]:
    """Return the shape of each field of `StepState`, in order, for a working size."""

    def get_map_shape(channel_count: int, stride: int) -> tuple[int, int, int, int]:
        return 1, channel_count, height // stride, width // stride

    return StepState(
        previous_frame=get_map_shape(5, FLOW_STRIDE),
        context=get_map_shape(CONTEXT_CHANNELS, PATCH_SIZE),
        plate=get_map_shape(6, PLATE_STRIDE),
        plate_candidate=get_map_shape(4, PLATE_STRIDE),
        plate_transform=(1, 6, 1, 1),
        plate_exposure=(1, 3, 1, 1),
        plate_timers=(1, 3, 1, 1),
        attenuation=(1, 5, 1, 1),
        deep_shadow_seconds=(1, 1, 1, 1),
        matte_history=get_map_shape(2, PLATE_STRIDE),
        affine_history=get_map_shape(7, AFFINE_STRIDE),
    )._asdict()


def create_options(settings: Settings, scale_factor: float) -> np.ndarray:
    """Return the step's `options` input. `scale_factor` is the frame's linear size over the working size."""
    options = StepOptions(
        smoothing_seconds=settings.smooth,
        use_plate=settings.plate,
        moving_only=settings.shadows == "moving",
        ground_only=settings.region == "ground",
        guided_upsampling=min(max(scale_factor - 1, 0), 1),
    )
    return np.array(options, np.float32)
