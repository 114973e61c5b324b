"""The HTML report of an output directory. It covers the current run and the files of earlier runs."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from vidshadow.batch.options import MASK_OPTION_NAMES, Options
from vidshadow.batch.records import STATE_DIRECTORY, FileResult, Record, iter_record_paths, read_record
from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, translate_write_errors
from vidshadow.html_report import render_report
from vidshadow.pipeline.request import Request
from vidshadow.pipeline.summary import format_shadow_fraction

UNPROCESSED_FORMAT_VERSION = 1
UNPROCESSED_STATES = ("failed", "ignored")
FILE_OPTION_NAMES = ("weights", *MASK_OPTION_NAMES)
HASH_DISPLAY_LENGTH = 12


@dataclass(frozen=True)
class ReportRow:
    result: FileResult
    is_from_earlier_run: bool
    source_url: str | None
    output_url: str | None
    other_options: dict[str, str] | None
    """The options of the output that differ from this run's, or None if its record does not hold them."""


def format_state_counts(results: Iterable[FileResult]) -> str:
    """Return a summary like "3 done, 1 failed"."""
    return ", ".join(f"{count} {state}" for state, count in Counter(result.state for result in results).items())


def write_report(request: Request, options: Options, results: dict[str, FileResult]) -> Path:
    """Write the report under the first name that is free or holds an earlier report, and return its path."""
    state_directory = request.output / STATE_DIRECTORY
    with translate_write_errors(state_directory), FileLock(state_directory / "report.lock"):
        records = _read_records(request.output)
        all_results = {record.result.source: record.result for record in records.values()}
        all_results |= _update_unprocessed_results(state_directory / "unprocessed.json", request.source, results)
        all_results |= results
        rows = [
            _create_row(request, options, result, records.get(result.output), result.source not in results)
            for result in sorted(all_results.values(), key=lambda r: (r.state not in UNPROCESSED_STATES, r.source))
        ]
        file_options = {name: str(path) for name in FILE_OPTION_NAMES if (path := getattr(request.settings, name))}
        html = render_report(
            "batch/report.html",
            request=request,
            rows=rows,
            state_counts=format_state_counts(row.result for row in rows),
            options=_format_options(options) | file_options,
            format_shadow_fraction=format_shadow_fraction,
        )
        paths = (request.output / f"vidshadow-report{number or ''}.html" for number in itertools.count())
        path = next(path for path in paths if not path.exists() or _has_first_line(path, html.partition("\n")[0]))
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(html, "utf-8", "replace")
    return path


def _read_records(output_directory: Path) -> dict[str, Record]:
    """Return the records whose output exists, by output name, oldest first."""
    records = {}
    for path in sorted(iter_record_paths(output_directory), key=lambda path: path.stat().st_mtime_ns):
        with suppress(VidshadowError):  # A newer record format; the run reports it if it selects that file.
            if (record := read_record(path)) and (output_directory / record.result.output).is_file():
                records[record.result.output] = record
    return records


def _update_unprocessed_results(
    path: Path, input_directory: Path, results: dict[str, FileResult]
) -> dict[str, FileResult]:
    """Merge `results` into the stored list of failed and ignored files, which have no record, and return it."""
    stored_results = {}
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["format"] == UNPROCESSED_FORMAT_VERSION:
            stored_results = {fields["source"]: FileResult(**fields) for fields in stored["results"]}
    unprocessed = {
        source: result
        for source, result in (stored_results | results).items()
        if result.state in UNPROCESSED_STATES and os.path.lexists(input_directory / source)
    }
    with atomic_write(path) as temporary_path:
        stored = {"format": UNPROCESSED_FORMAT_VERSION, "results": list(map(asdict, unprocessed.values()))}
        temporary_path.write_text(json.dumps(stored))
    return unprocessed


def _create_row(
    request: Request, options: Options, result: FileResult, record: Record | None, is_from_earlier_run: bool
) -> ReportRow:
    source_path = request.source / result.source
    output_url = None
    other_options: dict[str, str] | None = {}
    if record and result.frames:
        output_url = quote(os.fsencode(result.output))
        if is_from_earlier_run and not record.matches_options(options):
            other_options = None if isinstance(record.options, str) else _format_options(record.options, options)
    source_url = source_path.as_uri() if os.path.lexists(source_path) else None
    return ReportRow(result, is_from_earlier_run, source_url, output_url, other_options)


def _format_options(options: Options, baseline: Options | None = None) -> dict[str, str]:
    """Format the `options` that differ from `baseline`, or without `baseline` those that have a value."""
    formatted = {}
    for name, value in options.items():
        if value != baseline.get(name) if baseline else value not in (None, {}):
            text = value if isinstance(value, str) else json.dumps(value)
            is_hash = name in FILE_OPTION_NAMES and len(text) > HASH_DISPLAY_LENGTH
            formatted[name] = f"SHA-256 {text[:HASH_DISPLAY_LENGTH]}" if is_hash else text
    return formatted


def _has_first_line(path: Path, line: str) -> bool:
    with path.open("rb") as file:
        return file.readline(100).strip() == line.encode()
