import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vidshadow.cli.console import print_json, print_message, print_table, show_progress
from vidshadow.cli.options import BackboneDirectory, Json, Overwrite, parse_duration


def finetune(
    footage: Annotated[list[str], Argument(help="Videos, photos or directories from a fixed camera; see --record.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The weight file. The report is written beside it.")
    ] = Path("scene.safetensors"),
    minutes: Annotated[float, Option(metavar="M", help="The wall-clock time budget.")] = 3,
    record: Annotated[
        float | None, Option(metavar="T", parser=parse_duration, help="Record a camera or stream for this long first.")
    ] = None,
    references: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A shadow-free photo, or a directory of them; repeatable.")
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="The initial weights: a file, or s3r.")] = None,
    recipe: Annotated[str, Option(metavar="NAME", help="A TOML file of loss weights and schedule.")] = "finetune",
    encoder: BackboneDirectory = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Fine-tune the model on unlabelled footage of one scene."""
    start_time = time.monotonic()  # Importing torch takes seconds, which count against --minutes.
    from vidshadow.training.finetune.run import finetune

    with show_progress("steps") as progress:
        result = finetune(
            footage,
            output,
            minutes=minutes,
            weights=weights,
            recipe=recipe,
            references=references,
            record_seconds=record,
            backbone_directory=encoder,
            overwrite=overwrite,
            progress=progress,
            start_time=start_time,
        )
    if json:
        print_json(asdict(result))
    verdict = result.verdict
    print_message(verdict.message)
    rows = [(definition.label, before, after) for definition, before, after in verdict.format_metrics()]
    print_table(("held-out frames", "before", f"after {verdict.steps} steps"), rows, stderr=True)
    if verdict.use_weights:
        print_message(f"Wrote {result.output} and {result.report}. Use it with --weights {result.output}")
        print_message("Both files can hold images of the scene.")
    else:
        print_message(f"Wrote {result.report}. {result.output} is a copy of the initial weights.")
