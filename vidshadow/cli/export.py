from pathlib import Path
from typing import Annotated

from typer import Option

from vidshadow.cli.console import print_message
from vidshadow.cli.options import BackboneDirectory, Overwrite, QualityLevel, Size, Weights, parse_size
from vidshadow.config import Settings
from vidshadow.errors import VidshadowError


def export(
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="[default: vidshadow.onnx]")] = None,
    weights: Weights = None,
    size: Size = "1920x1080",
    quality: QualityLevel = Settings.quality,
    video: Annotated[
        bool, Option("--video", help="Include the temporal stages, with their state as inputs and outputs.")
    ] = False,
    tensorrt: Annotated[
        bool, Option("--tensorrt", help="Instead, build and cache the TensorRT engines for that size.")
    ] = False,
    encoder: BackboneDirectory = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the model as ONNX, or build TensorRT engines."""
    frame_size = parse_size(size)
    assert frame_size
    settings = Settings(weights=weights, encoder=encoder, quality=quality)
    if tensorrt and output:
        raise VidshadowError("TensorRT engines are written to the cache, so --tensorrt takes no --output")

    from vidshadow.backends import onnx_export

    if tensorrt:
        onnx_export.build_engines(settings, frame_size)
        print_message(f"The engines for {size} are in the cache")
        return
    output = output or Path("vidshadow.onnx")
    onnx_export.write_onnx(settings, frame_size, output, video=video, overwrite=overwrite)
    inputs, outputs = (", elapsed, state_*", ", next_state_*") if video else ("", "")
    shape = 1, 3, *frame_size[::-1]
    print_message(f"Wrote {output}. Inputs: picture {shape} RGB in 0..1{inputs}. Outputs: relit, matte{outputs}.")
