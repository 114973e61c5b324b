"""The command line. Each command parses its options, calls the library and prints. Heavy imports are deferred."""

import gc
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from vidshadow.cli import batch, bench, demo, detect, doctor, evaluate, export, finetune, live, preview, process, train
from vidshadow.cli.console import MessageHandler, print_message
from vidshadow.errors import VidshadowError, redact_credentials

app = typer.Typer(
    help="Takes cast shadows out of video and photos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (process, preview, live, batch, finetune, detect, demo, train, export, evaluate, bench, doctor):
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("vidshadow"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _handle_hangup(signal_number: int, frame: object) -> None:
    # A closing terminal and its shell each send SIGHUP, and the second one would interrupt the cleanup.
    signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _install_signal_handlers() -> None:
    """Make SIGTERM and SIGHUP unwind the stack as SIGINT does. SIGHUP stays ignored under nohup."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _handle_hangup)


def main() -> None:
    # The arrays are small, so these libraries' thread pools would only take cores from the video encoder.
    for variable in ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
        os.environ.setdefault(variable, "1")
    # Imports allocate many objects and no garbage. Collecting during them and at exit slows a photo job by a fifth.
    gc.set_threshold(100_000)
    logger = logging.getLogger("vidshadow")
    logger.addHandler(MessageHandler())
    logger.setLevel(logging.INFO)
    _install_signal_handlers()
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:  # A usage error repeats the arguments, which can contain a password.
        error.message = redact_credentials(error.message)
        error.show()  # type: ignore[attr-defined]
        sys.exit(error.exit_code)
    except (VidshadowError, OSError) as error:
        print_message(f"error: {error}")
        sys.exit(1)
    finally:
        if "triton" not in sys.modules:  # Its bindings report every object that is still alive at exit.
            gc.freeze()
