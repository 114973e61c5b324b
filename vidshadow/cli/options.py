"""The options that several commands share, each defined once."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from vidshadow.config import BackendName, Encoding, Quality, Region, Settings, Shadows

Json = Annotated[bool, Option("--json", help="Print one summary object to stdout.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Compare = Annotated[bool, Option("--compare", help="Write before and after side by side.")]
Weights = Annotated[
    str | None,
    Option(metavar="FILE", help="From finetune or train, an S3R-Net checkpoint, or s3r for the paper's model."),
]
QualityLevel = Annotated[Quality, Option(help="Trades speed for quality.")]
BackendChoice = Annotated[BackendName, Option(help="The inference backend; auto is the fastest available.")]
BackboneDirectory = Annotated[
    Path | None,
    Option(
        metavar="DIRECTORY", envvar="VIDSHADOW_ENCODER", help="A copy of facebook/dinov2-small, for offline machines."
    ),
]


def build_settings(
    weights: Weights = None,
    quality: QualityLevel = Settings.quality,
    strength: Annotated[float, Option(metavar="X", help="0 changes nothing, 1 removes shadows.")] = Settings.strength,
    smooth: Annotated[
        float, Option(metavar="SECONDS", help="The time constant of temporal smoothing.")
    ] = Settings.smooth,
    no_smooth: Annotated[bool, Option("--no-smooth", help="Disable temporal smoothing.")] = False,
    no_plate: Annotated[bool, Option("--no-plate", help="Disable the background model of a fixed camera.")] = False,
    shadows: Annotated[Shadows, Option(help="'moving' keeps a fixed camera's static shadows.")] = Settings.shadows,
    region: Annotated[Region, Option(help="'ground' keeps shadows on walls and objects.")] = Settings.region,
    protect: Annotated[
        Path | None, Option(metavar="MASK", help="An image, video or sequence; white regions stay unchanged.")
    ] = None,
    only: Annotated[
        Path | None, Option(metavar="MASK", help="The inverse of --protect: only white regions change.")
    ] = None,
    edits: Annotated[Path | None, Option(metavar="FILE", help="Shadows to keep or remove, saved by preview.")] = None,
    backend: BackendChoice = Settings.backend,
    encoder: BackboneDirectory = None,
) -> Settings:
    return Settings(
        weights=weights,
        encoder=encoder,
        quality=quality,
        strength=strength,
        smooth=0 if no_smooth else smooth,
        plate=not no_plate,
        shadows=shadows,
        region=region,
        protect=protect,
        only=only,
        edits=edits,
        backend=backend,
    )


def build_encoding(
    codec: Annotated[
        str | None, Option(metavar="NAME", help="h264, hevc, vp9, av1, prores or an FFmpeg encoder.")
    ] = None,
    crf: Annotated[
        float | None, Option(metavar="N", help="The encoder's quality; lower is better. [default: 18]")
    ] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="The encoder's speed preset.")] = None,
    lossless: Annotated[bool, Option("--lossless", help="Encode without loss.")] = False,
    codec_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An FFmpeg encoder option, like profile=lt; repeatable.")
    ] = None,
) -> Encoding:
    codec_options = dict(map(parse_codec_option, codec_option or ()))
    return Encoding(codec=codec, crf=crf, preset=preset, lossless=lossless, codec_options=codec_options)


def parse_codec_option(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not (key and separator):
        raise typer.BadParameter(f"expected KEY=VALUE, not {text!r}", param_hint="--codec-option")
    return key, value


OPTION_GROUPS: dict[str, Callable[..., Any]] = {"settings": build_settings, "encoding": build_encoding}


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `settings` and `encoding` parameters of `command` with the parameters of their builders."""
    declared = inspect.signature(command).parameters
    groups = {name: inspect.signature(build).parameters for name, build in OPTION_GROUPS.items() if name in declared}

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        built = {name: OPTION_GROUPS[name](**{key: values.pop(key) for key in group}) for name, group in groups.items()}
        command(**values, **built)

    parameters = [parameter for name, parameter in declared.items() if name not in groups]
    parameters += [parameter for group in groups.values() for parameter in group.values()]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def parse_duration(text: str) -> float:
    """Convert [[HH:]MM:]SS[.fraction] to seconds."""
    parts = text.split(":")
    try:
        if len(parts) > 3 or "-" in text:
            raise ValueError(text)
        return sum(float(part) * 60**index for index, part in enumerate(reversed(parts)))
    except ValueError:
        raise typer.BadParameter("expected seconds, or a time like 1:30") from None


Start = Annotated[
    float | None, Option(metavar="T", parser=parse_duration, help="The start time: seconds, or like 1:30.")
]
Duration = Annotated[
    float | None, Option(metavar="T", parser=parse_duration, help="The duration: seconds, or like 1:30.")
]
Size = Annotated[str | None, Option(metavar="WxH", help="The image width and height, like 640x480.")]


def parse_size(size: str | None) -> tuple[int, int] | None:
    if size is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", size)):
        raise typer.BadParameter("expected WIDTHxHEIGHT, like 640x480", param_hint="--size")
    return int(match[1]), int(match[2])
