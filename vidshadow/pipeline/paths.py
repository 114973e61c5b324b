"""Classifies a job's input, and names and guards its outputs."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from vidshadow.config import Settings
from vidshadow.editing.masks import list_mask_files
from vidshadow.errors import VidshadowError
from vidshadow.files import check_output
from vidshadow.media.containers import find_container
from vidshadow.media.images import IMAGE_FORMATS, is_animated_image, is_still_image
from vidshadow.media.reader import PIPE
from vidshadow.media.sequence import ImageSequence, is_sequence

PathLike = str | os.PathLike[str]
InputKind = Literal["image", "video", "sequence", "pipe"]

STDIN_DESCRIPTOR, STDOUT_DESCRIPTOR = 0, 1
URL_SCHEME = re.compile(r"[a-z][a-z0-9+]+:/", re.IGNORECASE)


def parse_path(value: PathLike) -> Path:
    """Convert an input or output argument to a `Path`, and refuse a URL."""
    path = Path(value)
    if URL_SCHEME.match(os.fspath(value)) and not os.path.lexists(path.parts[0]):
        raise VidshadowError(f"{os.fspath(value)} is a URL: use `vidshadow live` for streams")
    return path


def parse_optional_path(value: PathLike | None) -> Path | None:
    return None if value is None else parse_path(value)


def classify_input(source: Path) -> InputKind:
    """Classify `source` by its content. Raise `VidshadowError` if it is missing, empty or a directory."""
    if source == PIPE:
        return "pipe"
    try:
        if is_sequence(source):
            return "sequence"
        status = source.stat()
    except OSError as error:
        raise VidshadowError(f"cannot read {source}: {error.strerror}") from error
    if stat.S_ISDIR(status.st_mode):
        raise VidshadowError(f"{source} is a directory: use `vidshadow batch` for directories")
    if not stat.S_ISREG(status.st_mode):
        return "pipe"  # Probing a FIFO would consume its first bytes.
    if not status.st_size:
        raise VidshadowError(f"{source} is empty")
    return "image" if is_still_image(source) else "video"


def get_output_suffix(source: Path) -> str:
    """Return the suffix of `source` if its kind of content can be written under it, or else .png or .mkv."""
    input_kind, suffix = classify_input(source), source.suffix
    if input_kind == "image":
        return suffix if suffix.lower() in IMAGE_FORMATS else ".png"
    if input_kind == "video" and suffix.lower() == ".png" and is_animated_image(source):
        return suffix
    container = find_container(suffix)
    return suffix if container and (container != "image2" or input_kind == "sequence") else ".mkv"


def get_default_output(source: Path, label: str = "deshadowed") -> Path:
    """Return NAME.`label`.EXT in the directory of `source`."""
    if source == PIPE:
        raise VidshadowError("standard input has no name: give an output with -o")
    suffix = get_output_suffix(source)
    return source.with_name(f"{source.stem}.{label}{suffix}")


def list_input_files(source: Path) -> list[Path]:
    return ImageSequence(source).list_paths() if is_sequence(source) else [source]


def check_outputs(paths: Iterable[Path | None], source: Path, settings: Settings, *, overwrite: bool) -> None:
    """Refuse outputs that share a name, would replace any input of the job, or exist without `overwrite`."""
    outputs = [path for path in paths if path]
    if len({str(path.resolve()).casefold() for path in outputs}) < len(outputs):
        raise VidshadowError("the outputs need different names")
    inputs = [*list_input_files(source), *list_mask_files(settings), *([settings.weights] if settings.weights else [])]
    input_ids = {_get_file_id(STDIN_DESCRIPTOR if path == PIPE else path) for path in inputs} - {None}
    for output in outputs:
        for path in [output, *(ImageSequence(output).list_paths() if ImageSequence.is_pattern(output) else [])]:
            if _get_file_id(STDOUT_DESCRIPTOR if path == PIPE else path) in input_ids:
                name = "standard output" if path == PIPE else path
                raise VidshadowError(f"{name} is an input, and an input is never replaced: choose another output")
            if path != PIPE:
                check_output(path, overwrite=overwrite)


def _get_file_id(file: PathLike | int) -> tuple[int, int] | None:
    """Return the device and inode of a path or file descriptor, or None unless it is a regular file."""
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None
