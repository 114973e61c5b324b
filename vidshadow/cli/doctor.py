from typing import Annotated

from typer import Option

from vidshadow.cli.console import print_json, print_table
from vidshadow.cli.options import BackboneDirectory, BackendChoice, Json
from vidshadow.config import Settings


def doctor(
    fetch: Annotated[bool, Option("--fetch", help="Download the encoder and fill the caches now.")] = False,
    backend: BackendChoice = Settings.backend,
    encoder: BackboneDirectory = None,
    json: Json = False,
) -> None:
    """Show the installed versions and back ends, and run a self-test."""
    from vidshadow.diagnostics import collect_diagnostics

    diagnostics = collect_diagnostics(Settings(encoder=encoder, backend=backend), fetch=fetch)
    if json:
        print_json(diagnostics)
    else:
        print_table(["part", "state"], diagnostics.items())
