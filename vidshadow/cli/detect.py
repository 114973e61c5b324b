from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vidshadow
from vidshadow.cli.console import print_json, print_message, show_progress
from vidshadow.cli.options import Duration, Json, Overwrite, Start, expand_option_groups
from vidshadow.config import Method, Settings
from vidshadow.pipeline.summary import format_shadow_fraction


@expand_option_groups
def detect(
    source: Annotated[Path, Argument(metavar="INPUT", help="A video or a photo.")],
    settings: Settings,
    method: Annotated[
        Method, Option(help="A soft matte of all shadows, or the edges of those on the ground.")
    ] = "matte",
    mask: Annotated[
        Path | None, Option(metavar="FILE", help="Write the matte or the boundaries, in grayscale.")
    ] = None,
    overlay: Annotated[
        Path | None, Option(metavar="FILE", help="Draw them on the input. [default: NAME.shadows.EXT]")
    ] = None,
    start: Start = None,
    duration: Duration = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Find the shadows in a video or photo."""
    from vidshadow.pipeline.paths import get_default_output, parse_path

    if json and Path("-") in (mask, overlay):
        raise vidshadow.VidshadowError("--json and a video cannot both go to stdout")
    if not (mask or overlay or json):
        overlay = get_default_output(parse_path(source), "shadows")
    with show_progress() as progress:
        detections = vidshadow.detect(
            source,
            method=method,
            mask=mask,
            overlay=overlay,
            contours=json,
            start=start or 0,
            duration=duration,
            overwrite=overwrite,
            progress=progress,
            **asdict(settings),
        )
    if json:
        print_json(vars(detections) | {"frames": [vars(frame) for frame in detections.frames]})
    description = format_shadow_fraction(detections.shadow_share)
    written = " and ".join(str(path) for path in (mask, overlay) if path)
    print_message(f"Wrote {written} ({description})" if written else description.capitalize())
    if detections.damage:
        raise vidshadow.VidshadowError(detections.damage)
