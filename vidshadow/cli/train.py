from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vidshadow.cli.console import print_message, show_progress
from vidshadow.cli.options import BackboneDirectory, Size, parse_size


def train(
    data: Annotated[Path, Argument(help="A dataset directory with the ISTD or SRD layout.")],
    recipe: Annotated[str, Option(metavar="NAME", help="paper, or a TOML file.")] = "paper",
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIRECTORY", help="The run directory. An existing run is resumed.")
    ] = Path("vidshadow-run"),
    weights: Annotated[str | None, Option(metavar="FILE", help="The initial weights.")] = None,
    width: Annotated[int | None, Option(metavar="N", help="Channels of the first layer; the paper has 64.")] = None,
    size: Size = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Overrides the recipe's length.")] = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="Overrides the recipe's random seed.")] = None,
    perceptual: Annotated[
        str | None, Option(metavar="MODEL", help="The VGG of the perceptual loss: a hub name or a file.")
    ] = None,
    encoder: BackboneDirectory = None,
) -> None:
    """Train a generator on images of scenes under several shadows."""
    from vidshadow.training.recipe import Recipe
    from vidshadow.training.train import train

    configuration = Recipe.read(recipe).apply_overrides(
        width=width, size=parse_size(size), steps=steps, seed=seed, perceptual_backbone=perceptual
    )
    with show_progress("steps") as progress:
        weights_path = train(data, output, configuration, weights, encoder, progress)
    print_message(f"Wrote {weights_path}, with curves.svg and samples.jpg beside it")
