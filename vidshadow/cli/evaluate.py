from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vidshadow.cli.console import print_json, print_message, print_table, show_progress
from vidshadow.cli.options import Json, Overwrite, expand_option_groups
from vidshadow.config import Settings
from vidshadow.files import atomic_write, check_output, translate_write_errors

if TYPE_CHECKING:
    from vidshadow.evaluation.evaluate import EvaluationResult

DATA_HELP = "Directories of pairs (ISTD or SRD), clips with NAME.labels.mkv or NAME.objects.mkv, or shadow-free clips."


@expand_option_groups
def evaluate(
    data: Annotated[list[Path], Argument(help=DATA_HELP)],
    settings: Settings,
    adjust: Annotated[
        bool, Option("--adjust", help="Correct the exposure of each pair's ground truth, as ISTD+ does.")
    ] = False,
    sheet: Annotated[Path, Option(metavar="FILE", help="The contact sheet of the worst frames.")] = Path(
        "evaluation.png"
    ),
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Measure shadow removal, color error and damage to objects."""
    from vidshadow.evaluation.contact_sheet import create_contact_sheet
    from vidshadow.evaluation.evaluate import check_evaluation_input, evaluate_input
    from vidshadow.media.images import StillImage, select_image_format, write_image

    image_format = select_image_format(sheet)
    check_output(sheet, *data, overwrite=overwrite)
    for path in data:
        check_evaluation_input(path)
    with atomic_write(sheet, overwrite=overwrite) as temporary_path:
        with show_progress() as progress:
            results = [evaluate_input(path, settings, adjust=adjust, progress=progress) for path in data]
        # The scores come first, so that a sheet that exceeds its format's size limit does not discard them.
        _print_results(results, sheet, json=json)
        rgb = create_contact_sheet([(result.name, example) for result in results for example in result.examples])
        with translate_write_errors(sheet):
            write_image(StillImage(tuple(rgb.transpose(2, 0, 1))), temporary_path, image_format)
    print_message(f"Wrote {sheet}")


def _print_results(results: list[EvaluationResult], sheet: Path, *, json: bool) -> None:
    if json:
        entries = []
        for result in results:
            worst = [{"label": e.label, "metric": e.metric, "value": e.value} for e in result.examples]
            entries.append({"name": result.name, "count": result.count, **result.scores, "worst": worst})
        print_json({"results": entries, "sheet": str(sheet)})
        return
    rows = [
        (*((result.name, result.count) if index == 0 else ("", "")), name, f"{score:.4g}")
        for result in results
        for index, (name, score) in enumerate(result.scores.items())
    ]
    print_table(["input", "images", "metric", "value"], rows)
