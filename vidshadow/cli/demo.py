from pathlib import Path
from typing import Annotated

from typer import Option

import vidshadow
from vidshadow.cli.console import print_message, show_progress
from vidshadow.cli.options import BackboneDirectory, Overwrite
from vidshadow.files import DEMO_CLIP


def demo(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE")] = Path("vidshadow-demo.mp4"),
    encoder: BackboneDirectory = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a before/after video of a built-in rendered clip."""
    with show_progress() as progress:
        vidshadow.process(DEMO_CLIP, output, compare=True, encoder=encoder, overwrite=overwrite, progress=progress)
    print_message(f"Wrote {output}: before on the left, after on the right. Now try `vidshadow process YOUR_VIDEO`.")
