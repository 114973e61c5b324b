"""The record of each output: its source, the options that produced it, and the signatures of the written files."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from vidshadow.batch.options import Options, compute_format_1_keys
from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, compute_sha256, translate_write_errors

FORMAT_VERSION = 2
STATE_DIRECTORY = ".vidshadow"
KEY_LENGTH = 32
FINGERPRINT_SAMPLE_BYTES = 1 << 16

State = Literal["done", "skipped", "failed", "planned", "ignored"]


@dataclass(frozen=True)
class FileResult:
    """The field names are JSON keys, in `batch --json` and in records."""

    source: str
    """Relative to the input directory."""
    output: str
    """Relative to the output directory."""
    state: State
    reason: str = ""
    frames: int = 0
    seconds: float = 0
    shadow_share: float = 0
    notes: list[str] = field(default_factory=list)
    thumbnail: str = ""
    """A base64 JPEG."""


@dataclass(frozen=True)
class FileSignature:
    """Identifies a written file, by its hash if a copy has changed its modification time."""

    size: int
    mtime_ns: int
    sha256: str

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(path.stat().st_size, path.stat().st_mtime_ns, compute_sha256(path))

    def matches_file(self, path: Path) -> bool:
        if not path.is_file() or (status := path.stat()).st_size != self.size:
            return False
        return status.st_mtime_ns == self.mtime_ns or compute_sha256(path) == self.sha256


@dataclass(frozen=True, kw_only=True)
class Record:
    result: FileResult
    input_fingerprint: str
    options: Options | str
    """A string is the hash that format 1 stored instead of the values."""
    build_id: str
    """See `compute_build_id`. Empty in format 1."""
    signatures: list[FileSignature]
    """Of the output, then of the matte if there is one."""
    previous_signatures: list[FileSignature]
    """Of earlier outputs, which remain if the worker is killed between writing the record and renaming the files."""

    def matches_options(self, options: Options) -> bool:
        if isinstance(self.options, str):
            return self.options in compute_format_1_keys(options)
        return self.options == options


class OutputStatePaths:
    """The state files of one output. Names that differ only in case or Unicode normalization share them."""

    def __init__(self, output_directory: Path, output: Path) -> None:
        name = unicodedata.normalize("NFC", output.as_posix()).casefold()
        self.key = hashlib.sha256(os.fsencode(name)).hexdigest()[:KEY_LENGTH]
        self.record, self.lock, self.staging_directory = (
            output_directory / STATE_DIRECTORY / f"{self.key}.{suffix}" for suffix in ("json", "lock", "work")
        )
        self.progress = self.staging_directory / "progress"


def read_record(path: Path) -> Record | None:
    """Return the record at `path`, migrated to the current format, or None if it is missing or corrupt.

    An output without a record is never replaced, so ignoring a corrupt record loses no data.
    """
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("format")) > FORMAT_VERSION:
            raise VidshadowError(f"{path} is in record format {version}: upgrade vidshadow")
        if version == 1:
            stored = _migrate_format_1(stored)
        for name in ("signatures", "previous_signatures"):
            stored[name] = [FileSignature(**signature) for signature in stored[name]]
        return Record(**stored | {"result": FileResult(**stored["result"])})
    except FileNotFoundError, ValueError, KeyError, TypeError, AttributeError:
        return None


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    input_fingerprint, options_hash = stored["made_from"].split()
    return {
        "result": stored["outcome"],
        "input_fingerprint": input_fingerprint,
        "options": options_hash,
        "build_id": "",
        "signatures": stored["marks"],
        "previous_signatures": stored["replaced"],
    }


def write_record(path: Path, record: Record) -> None:
    with atomic_write(path) as temporary_path, translate_write_errors(path):
        temporary_path.write_text(json.dumps({"format": FORMAT_VERSION, **asdict(record)}))


def iter_record_paths(output_directory: Path) -> Iterator[Path]:
    return (output_directory / STATE_DIRECTORY).glob(f"{'?' * KEY_LENGTH}.json")


def compute_input_fingerprint(source: Path) -> str:
    """Combine the size, modification time, and first and last bytes of `source`. Records store this format."""
    status = source.stat()
    with source.open("rb") as file:
        head = file.read(FINGERPRINT_SAMPLE_BYTES)
        file.seek(max(status.st_size - FINGERPRINT_SAMPLE_BYTES, 0))
        digest = hashlib.sha256(head + file.read(FINGERPRINT_SAMPLE_BYTES)).hexdigest()[:32]
    return f"{status.st_size}:{status.st_mtime_ns}:{digest}"
