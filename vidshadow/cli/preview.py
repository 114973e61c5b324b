import functools
import sys
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vidshadow.cli.console import print_message
from vidshadow.cli.options import Overwrite, expand_option_groups
from vidshadow.config import Encoding, Settings
from vidshadow.errors import VidshadowError


@expand_option_groups
def preview(
    source: Annotated[Path, Argument(metavar="INPUT", help="A video, a photo, or frames like f_%04d.png.")],
    settings: Settings,
    encoding: Encoding,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="What Render writes. [default: NAME.deshadowed.EXT]")
    ] = None,
    fps: Annotated[float, Option(metavar="N", help="The frame rate of an image sequence.")] = 25,
    overwrite: Overwrite = False,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The page's port; 0 is any free one.")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the page's URL.")] = False,
) -> None:
    """Open a page to scrub through the result, adjust it, click shadows to keep or remove, and render."""
    from vidshadow.loopback_server import LoopbackServer
    from vidshadow.pipeline.paths import classify_input, get_default_output, parse_path
    from vidshadow.pipeline.request import Request
    from vidshadow.preview.routes import handle_request
    from vidshadow.preview.session import PreviewSession

    if classify_input(parse_path(source)) == "pipe" or output == Path("-"):
        raise VidshadowError("preview needs files, not pipes, since it seeks")
    output = parse_path(output) if output else get_default_output(source)
    request = Request(source=source, output=output, settings=settings, encoding=encoding, fps=fps, overwrite=overwrite)
    with (
        PreviewSession(request) as session,
        LoopbackServer(functools.partial(handle_request, session), port) as server,
        suppress(KeyboardInterrupt),
    ):
        print_message(f"Preview: {server.url}")
        print_message(f"Clicks are saved to {session.history.path}. Press Ctrl-C to stop.")
        if sys.stderr.isatty() and not no_browser:
            webbrowser.open(server.url)
        while True:
            time.sleep(3600)
