"""Runs a generator on one working-size image, by itself or inside the step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vidshadow.config import Settings
from vidshadow.engine.scene_plate import create_initial_state
from vidshadow.engine.state import GROUND_CHANNEL, STILL_ELAPSED_SECONDS, StepOutput, create_options
from vidshadow.engine.step import Step
from vidshadow.models.base import ShadowGenerator
from vidshadow.models.grid import KEYFRAME_STRIDE, PLATE_STRIDE
from vidshadow.models.residual import Residual, relight_rgb
from vidshadow.training.batch import to_uint8, uint8_to_tensor
from vidshadow.training.features import dequantize_features
from vidshadow.training.finetune.imaging import downsample_area, resize_like


class ImagePrediction(NamedTuple):
    relit: np.ndarray
    """(H, W, 3) uint8."""
    matte: np.ndarray
    """(H, W) uint8."""
    object_mask: np.ndarray
    """(H, W) uint8."""
    ground_probability: np.ndarray
    """(H / PATCH_SIZE, W / PATCH_SIZE) float32."""


@torch.no_grad()
def predict_image(
    generator: ShadowGenerator, image: np.ndarray, features: np.ndarray, plate: np.ndarray | None = None
) -> ImagePrediction:
    """Relight the uint8 `image`, given its quantized encoder `features` and optionally a float `plate`."""
    device = next(generator.parameters()).device
    tensor = uint8_to_tensor(torch.from_numpy(image[None])).to(device)
    context = generator.get_submodule("head")(dequantize_features(features[None]).to(device), tensor)
    valid_mask = np.full(image.shape[:2], plate is not None)
    plate_input = create_plate_input(0 * image if plate is None else plate, valid_mask)[None].to(device)
    residual, object_mask = generator.predict_frame(tensor, context, F.avg_pool2d(tensor, KEYFRAME_STRIDE), plate_input)
    relit, matte, object_probability, ground_probability = (
        output.nan_to_num().cpu().contiguous().numpy()
        for output in (
            relight_rgb(tensor, residual)[0].permute(1, 2, 0),
            residual.matte[0, 0],
            object_mask[0, 0],
            context[0, GROUND_CHANNEL].sigmoid(),
        )
    )
    return ImagePrediction(
        to_uint8(relit), to_uint8(matte), to_uint8(resize_like(object_probability, image)), ground_probability
    )


@torch.no_grad()
def relight_image(
    step: Step, context_head: nn.Module, image: np.ndarray, features: np.ndarray, scene_plate: np.ndarray | None
) -> np.ndarray:
    """Return the uint8 `image` after all of the engine's stages, as a first frame that starts from `scene_plate`."""
    device = next(step.parameters()).device
    tensor = uint8_to_tensor(torch.from_numpy(image[None])).to(device)
    context = context_head(dequantize_features(features[None]).to(device), tensor)
    arrays = (
        np.array([STILL_ELAPSED_SECONDS], np.float32),
        create_options(Settings(), 1),
        *create_initial_state(image.shape[:2], scene_plate),
    )
    outputs = step(tensor, context, *(torch.from_numpy(array).to(device) for array in arrays))
    output = StepOutput(*outputs[: len(StepOutput._fields)])
    # At the working size the coefficients have no slope, so the intercept is the matte.
    relit = relight_rgb(tensor, Residual(output.matte_coefficients[:, :1].clamp(0, 1), output.depth, output.offset))
    return to_uint8(relit[0].permute(1, 2, 0).nan_to_num().cpu().contiguous().numpy())


def create_plate_input(plate: np.ndarray, valid_mask: np.ndarray) -> Tensor:
    """Return the generator's (4, H / PLATE_STRIDE, W / PLATE_STRIDE) plate input."""
    planes = downsample_area(np.dstack([plate, valid_mask]).astype(np.float32), PLATE_STRIDE)
    return torch.from_numpy(planes).permute(2, 0, 1).clamp(0, 1)
