"""The `vidshadow process` command line that is equivalent to a request."""

import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

from vidshadow.config import Encoding, Settings
from vidshadow.pipeline.request import Request


def list_process_arguments(request: Request) -> list[str]:
    """Return the arguments after `vidshadow`, omitting the options that have their default values."""
    source = str(request.source)
    arguments = ["process", str(Path.cwd() / source) if source.startswith("-") else source, "-o", str(request.output)]
    for options, defaults in ((request.settings, Settings()), (request.encoding, Encoding())):
        for field in fields(options):
            value = getattr(options, field.name)
            if value == getattr(defaults, field.name):
                continue
            if field.name == "codec_options":
                arguments += [part for key in value for part in ("--codec-option", f"{key}={value[key]}")]
            elif isinstance(value, bool):
                arguments.append(f"--{field.name}" if value else f"--no-{field.name}")
            else:
                arguments += [f"--{field.name}", f"{value:g}" if isinstance(value, float) else str(value)]
    if request.fps != Request.fps:
        arguments += ["--fps", str(request.fps)]
    return arguments + ["--overwrite"] * request.overwrite


def format_command(request: Request) -> str:
    quote_arguments = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return quote_arguments(["vidshadow", *list_process_arguments(request)])
