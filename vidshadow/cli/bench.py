import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vidshadow.cli.console import print_json, print_table
from vidshadow.cli.options import Json, expand_option_groups
from vidshadow.config import Settings
from vidshadow.files import DEMO_CLIP

DEMO_REPEAT_COUNT = 5


@expand_option_groups
def bench(
    settings: Settings,
    clip: Annotated[Path | None, Argument(help="[default: the demo clip, enlarged to 1080p]")] = None,
    runs: Annotated[int, Option(min=1, metavar="N", help="The number of runs; the fastest is reported.")] = 2,
    json: Json = False,
) -> None:
    """Time `process` against a plain transcode of the same clip."""
    from vidshadow.evaluation.speed import benchmark_clip
    from vidshadow.media.baseline_transcode import transcode_baseline

    with tempfile.TemporaryDirectory() as directory:
        if clip is None:
            clip = Path(directory) / "demo.mp4"
            transcode_baseline(DEMO_CLIP, clip, (1920, 1080), DEMO_REPEAT_COUNT)
        metrics = benchmark_clip(clip, settings, runs)
    if json:
        print_json(metrics)
    else:
        print_table([name.replace("_", " ") for name in metrics], [[f"{value:.3g}" for value in metrics.values()]])
