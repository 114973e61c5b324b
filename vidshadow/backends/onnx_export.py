"""The jobs behind `vidshadow export`: self-contained ONNX graphs, and TensorRT engines for the cache."""

import io
import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vidshadow_kernels.sample_format import MIN_MATTE

from vidshadow.backends.inference_modules import ContextNet
from vidshadow.config import QUALITY_PRESETS, Settings
from vidshadow.engine.dataflow import create_frame_pyramid, run_still
from vidshadow.engine.estimator import MAX_ELAPSED_SECONDS, Estimator
from vidshadow.engine.state import StepOutput, create_options, get_state_shapes
from vidshadow.engine.step import Step
from vidshadow.files import atomic_write, check_output, translate_write_errors
from vidshadow.image import PlanarImage
from vidshadow.models.color import compute_luma, rgb_to_ycbcr, ycbcr_to_rgb
from vidshadow.models.grid import compute_working_size
from vidshadow.models.hub import get_encoder_checkpoint
from vidshadow.models.residual import relight_planes
from vidshadow.models.weights import find_weights, load_generator

OPSET_VERSION = 20


class EndToEndNet(nn.Module):
    """Downscaling, the context network, the step and rendering, for SDR RGB images of the (width, height) `size`."""

    def __init__(self, encoder_checkpoint: Path, weights: Path, settings: Settings, size: tuple[int, int]) -> None:
        super().__init__()
        self.context_net, self.step = ContextNet(encoder_checkpoint, weights), Step(load_generator(weights))
        width, height = size
        working_width, working_height = compute_working_size(
            width / height, QUALITY_PRESETS[settings.quality].patch_count
        )
        self.shape, self.working_shape = (height, width), (working_height, working_width)
        scale_factor = math.sqrt(width * height / (working_width * working_height))
        self.options = nn.Buffer(torch.from_numpy(create_options(settings, scale_factor)))
        self.eval()

    def forward(self, image: Tensor, elapsed: Tensor | None = None, *state: Tensor) -> tuple[Tensor, ...]:
        """Return the relit image, the matte and the next state. Without `elapsed`, `image` is a stateless photo."""
        working_image = self._downscale_image(image)
        (context,) = self.context_net(working_image)
        if elapsed is None:
            pyramid = create_frame_pyramid(self.step.run_stage, working_image)
            return self._render_image(image, run_still(self.step.run_stage, pyramid, context, self.options))
        results = self.step(working_image, context, elapsed.clamp(0.0, MAX_ELAPSED_SECONDS), self.options, *state)
        output_count = len(StepOutput._fields)
        return *self._render_image(image, StepOutput(*results[:output_count])), *results[output_count:]

    def _downscale_image(self, image: Tensor) -> Tensor:
        """Approximate an area mean with operators that every runtime has."""
        factors = [math.ceil(full / working) for full, working in zip(self.shape, self.working_shape, strict=True)]
        shape = [working * factor for working, factor in zip(self.working_shape, factors, strict=True)]
        return F.avg_pool2d(F.interpolate(image, size=shape, mode="bilinear"), factors)

    def _render_image(self, image: Tensor, output: StepOutput) -> tuple[Tensor, Tensor]:
        """Do what `vidshadow_kernels.apply_residual` does to RGB planes."""
        coefficients, depth, offset = (
            F.interpolate(maps, size=self.shape, mode="bilinear")
            for maps in (output.matte_coefficients, output.depth, output.offset)
        )
        luma, planes = compute_luma(image), rgb_to_ycbcr(image)
        matte = (coefficients[:, :1] + coefficients[:, 1:] * luma).clamp(max=1.0)
        matte = matte * (matte > MIN_MATTE).float()
        delta = relight_planes(planes, matte, depth, offset) - planes
        delta = torch.cat([torch.minimum(delta[:, :1], 1 - luma).relu(), delta[:, 1:]], 1)
        return (image + ycbcr_to_rgb(delta)).clamp(0.0, 1.0), matte


def write_onnx(settings: Settings, size: tuple[int, int], output: Path, *, video: bool, overwrite: bool) -> None:
    """Write the graph for images of the (width, height) `size`. With `video` it has temporal state."""
    weights = find_weights(settings.weights)
    encoder_checkpoint = get_encoder_checkpoint(None if settings.encoder is None else Path(settings.encoder))
    # `weights` is a converted copy in the cache if the given file has an older format.
    check_output(output, Path(settings.weights or weights), weights, encoder_checkpoint, overwrite=overwrite)
    with atomic_write(output, overwrite=overwrite) as temporary_path:
        model = _export_model(EndToEndNet(encoder_checkpoint, weights, settings, size), video=video)
        with translate_write_errors(output):
            temporary_path.write_bytes(model.SerializeToString())


def build_engines(settings: Settings, size: tuple[int, int]) -> None:
    """Estimate blank SDR frames singly and in a batch, which builds, verifies and caches each engine."""
    estimator = Estimator(replace(settings, backend="tensorrt"))
    image = PlanarImage((np.zeros(size[::-1], np.uint8),))
    for frame_count in (1, estimator.backend.batch_size):
        estimator.estimate_batch([(image, 0)] * frame_count)


def _export_model(network: EndToEndNet, *, video: bool) -> onnx.ModelProto:
    input_shapes: dict[str, tuple[int, ...]] = {"picture": (1, 3, *network.shape)}
    output_shapes: dict[str, tuple[int, ...]] = {"relit": (1, 3, *network.shape), "matte": (1, 1, *network.shape)}
    if video:
        state_shapes = {f"state_{name}": shape for name, shape in get_state_shapes(*network.working_shape).items()}
        input_shapes |= {"elapsed": (1,), **state_shapes}
        output_shapes |= {f"next_{name}": shape for name, shape in state_shapes.items()}
    buffer = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(map(torch.zeros, input_shapes.values())),
            buffer,  # type: ignore[arg-type]
            input_names=list(input_shapes),
            output_names=list(output_shapes),
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    # The exporter leaves symbolic dimensions on outputs whose shape it cannot infer.
    for value in model.graph.output:
        value.CopyFrom(
            onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, output_shapes[value.name])
        )
    return model
