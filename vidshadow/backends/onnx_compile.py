"""Writes ONNX graphs that take any working size. Run as a module with the arguments PART, SOURCE and OUTPUT."""

import io
import sys
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from vidshadow.backends.sessions import get_dimension_names
from vidshadow.engine.dataflow import Motion, create_frame_pyramid, run_step
from vidshadow.engine.state import StepOptions, StepState, get_state_shapes
from vidshadow.engine.step import StepStages, predict_residual
from vidshadow.image import Transfer
from vidshadow.models.dinov2 import Dinov2Encoder
from vidshadow.models.grid import FEATURE_CHANNELS, KEY_VALUE_SHAPE, PATCH_SIZE
from vidshadow.models.weights import get_architecture, load_generator

ROWS, COLUMNS = 5, 7
HEIGHT, WIDTH = ROWS * PATCH_SIZE, COLUMNS * PATCH_SIZE


class FunctionModule(nn.Module):
    """Exports `function` with the weights of `owner`, which are named "owner.<key>" in the graph."""

    def __init__(self, function: Callable[..., Tensor | Sequence[Tensor]], owner: nn.Module | None = None) -> None:
        super().__init__()
        self.owner, self._call = owner, lambda *inputs: function(*inputs)

    def forward(self, *inputs: Tensor) -> Tensor | Sequence[Tensor]:
        return self._call(*inputs)


def export_graph(module: FunctionModule, examples: Sequence[Tensor], *, fold_weights: bool = False) -> onnx.ModelProto:
    """Trace `module`. Without `fold_weights`, its weights keep their names, so that another file's can replace them."""
    input_names = [f"input_{index}" for index in range(len(examples))]
    dynamic_axes = {}
    for name, example in zip(input_names, examples, strict=True):
        if not example.is_floating_point():
            dynamic_axes[name] = {0: "patches"}
        elif example.shape[::2] == KEY_VALUE_SHAPE:
            dynamic_axes[name] = {1: "other_patches"}
        elif example.ndim == 4 and example.shape[3] == FEATURE_CHANNELS:
            dynamic_axes[name] = {1: "feature_rows", 2: "feature_columns"}
        elif example.ndim == 4 and example.shape[2] > 1:
            dynamic_axes[name] = dict(enumerate(get_dimension_names(HEIGHT // example.shape[2]), 2))
    buffer = io.BytesIO()
    # With symbolic sizes, the exporter based on torch.export takes about 30 times as long as the tracing one.
    torch.onnx.export(
        module.eval(),
        tuple(example.clone() for example in examples),
        buffer,  # type: ignore[arg-type]
        input_names=input_names,
        dynamic_axes=dynamic_axes,
        opset_version=20,
        dynamo=False,
        do_constant_folding=fold_weights,
        keep_initializers_as_inputs=True,
    )
    model = onnx.load_from_string(buffer.getvalue())
    for value in [value for value in model.graph.input if value.name not in input_names]:
        model.graph.input.remove(value)
    return model


def write_encoder(checkpoint: str, output: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    encoder = Dinov2Encoder(Path(checkpoint))
    other_key_values = torch.rand(KEY_VALUE_SHAPE)[:, None].expand(-1, ROWS * COLUMNS - 3, -1)
    examples = torch.rand(1, 3, HEIGHT, WIDTH), torch.arange(3), other_key_values
    model = export_graph(FunctionModule(encoder.encode_patches, encoder), examples, fold_weights=True)
    # Seven-bit weights, because eight overflow on processors without VNNI.
    quantize_dynamic(model, output, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)


def write_generator(weights: str, output: Path) -> None:
    generator = load_generator(Path(weights))
    examples = record_stage_inputs(StepStages("sdr"))["predict_residual"]
    graphs: dict[str, Any] = {"predict_residual": (partial(predict_residual, generator), examples)}
    if get_architecture(Path(weights)).has_context_head:
        graphs["context_head"] = generator.head, (torch.rand(1, ROWS, COLUMNS, FEATURE_CHANNELS), examples[0])
    with zipfile.ZipFile(output, "w") as archive:
        for name, (function, inputs) in graphs.items():
            archive.writestr(name, export_graph(FunctionModule(function, generator), inputs).SerializeToString())


def write_stages(transfer: Transfer, output: Path) -> None:
    stages = StepStages(transfer)
    with zipfile.ZipFile(output, "w") as archive:
        for name, inputs in record_stage_inputs(stages).items():
            if name != "predict_residual":
                model = export_graph(FunctionModule(partial(stages.run_stage, name), stages), inputs)
                archive.writestr(name, model.SerializeToString())


def record_stage_inputs(stages: StepStages) -> dict[str, Sequence[Tensor]]:
    """Return example inputs for every stage, by running them all once with a zero residual."""
    inputs_by_stage: dict[str, Sequence[Tensor]] = {}
    state = StepState(*map(torch.zeros, get_state_shapes(HEIGHT, WIDTH).values()))
    image = torch.rand(1, 3, HEIGHT, WIDTH)

    def run(name: str, *inputs: Tensor) -> Sequence[Tensor]:
        inputs_by_stage[name] = inputs
        if name == "predict_residual":
            half_mask = state.matte_history[:, :1]
            return 0 * image[:, :1], half_mask, *state.affine_history[:, :6].split(3, 1), half_mask
        return stages.run_stage(name, *inputs)

    pyramid = create_frame_pyramid(run, image)
    motion = Motion(*run("estimate_motion", pyramid.quarter, state.previous_frame))
    keyframe = pyramid.eighth
    keyframe_flow, *_ = run("track_keyframe", keyframe, motion.flow, keyframe, 0 * keyframe[:, :2])
    (context,) = run("warp_context", state.context, keyframe_flow)
    run_step(run, pyramid, motion, context, keyframe, torch.zeros(1), torch.zeros(len(StepOptions._fields)), state)
    return inputs_by_stage


WRITERS: dict[str, Callable[..., None]] = {
    "encoder": write_encoder,
    "generator": write_generator,
    "stages": write_stages,
}

if __name__ == "__main__":
    part, source, output_path = sys.argv[1:]
    with torch.no_grad():
        WRITERS[part](source, Path(output_path))
