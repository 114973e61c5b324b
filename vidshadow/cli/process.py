from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vidshadow
from vidshadow.cli.console import print_json, print_message, show_progress
from vidshadow.cli.options import Compare, Duration, Json, Overwrite, Start, expand_option_groups
from vidshadow.config import Encoding, Settings
from vidshadow.pipeline.summary import Summary, format_shadow_fraction


@expand_option_groups
def process(
    source: Annotated[
        Path, Argument(metavar="INPUT", help="A video, a photo, frames like f_%04d.png, or - for stdin.")
    ],
    settings: Settings,
    encoding: Encoding,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="- is stdout. [default: NAME.deshadowed.EXT]")
    ] = None,
    compare: Compare = False,
    matte: Annotated[Path | None, Option(metavar="FILE", help="Also write the shadow matte, in grayscale.")] = None,
    layer: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write the correction with alpha: .mov, or a PNG or EXR sequence."),
    ] = None,
    start: Start = None,
    duration: Duration = None,
    fps: Annotated[float, Option(metavar="N", help="The frame rate of an image sequence.")] = 25,
    format: Annotated[
        str | None, Option(metavar="EXT", help="The container. [default: by the output's extension]")
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Remove the shadows from a video or photo. Rerun an interrupted job to resume it."""
    if json and Path("-") in (output, matte, layer):
        raise vidshadow.VidshadowError("--json and a video cannot both go to stdout")
    try:
        with show_progress() as progress:
            summary = vidshadow.process(
                source,
                output,
                compare=compare,
                matte=matte,
                layer=layer,
                start=start or 0,
                duration=duration,
                fps=fps,
                format=format,
                overwrite=overwrite,
                progress=progress,
                **asdict(settings),
                **asdict(encoding),
            )
    except vidshadow.DamagedInput as error:
        if json:
            print_json(asdict(error.summary))
        raise
    if json:
        print_json(asdict(summary))
    print_message(format_summary(summary))


def format_summary(summary: Summary) -> str:
    timing = f"processed in {summary.seconds:.1f} s"
    if summary.frames > 1:
        resumed = f", {summary.resumed_frames} from the interrupted run" if summary.resumed_frames else ""
        timing = f"{summary.frames} frames{resumed}; processing speed {summary.fps:.1f} fps"
    stages = f"{summary.decoder} > {summary.backend} > {summary.encoder}"
    return f"Wrote {summary.output} ({timing}; {format_shadow_fraction(summary.shadow_share)}; {stages})"
