import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

from typer import Argument, Exit, Option

from vidshadow.cli.console import ProgressLog, escape_control_characters, print_json, print_message, print_table
from vidshadow.cli.options import Compare, Duration, Json, Start, expand_option_groups
from vidshadow.config import Encoding, Settings, TimeRange
from vidshadow.pipeline.summary import format_shadow_fraction

if TYPE_CHECKING:
    from vidshadow.batch.records import FileResult
    from vidshadow.batch.runner import StatusCallback

CORES_PER_JOB = 4


@expand_option_groups
def batch(
    directory: Annotated[Path, Argument(help="The input directory. Subdirectories are included.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIRECTORY", help="Receives the same tree of files.")],
    settings: Settings,
    encoding: Encoding,
    jobs: Annotated[
        int | None, Option(min=1, metavar="N", help="Files to process concurrently. [default: by core and GPU count]")
    ] = None,
    include: Annotated[list[str] | None, Option(metavar="PATTERN", help="Only matching files, like '*.mov'.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="PATTERN", help="Omit matching files or directories.")] = None,
    watch: Annotated[bool, Option("--watch", help="Keep running, and process new files once they are stable.")] = False,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler, with shared storage.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the planned work, and write nothing.")] = False,
    compare: Compare = False,
    matte: Annotated[bool, Option("--matte", help="Also write each file's shadow matte beside it.")] = False,
    start: Start = None,
    duration: Duration = None,
    format: Annotated[str | None, Option(metavar="EXT", help="One container for all videos, like mp4.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Also process files that are up to date.")] = False,
    json: Json = False,
) -> None:
    """Remove shadows from a directory of videos and photos. Run it again to resume."""
    from vidshadow.backends.driver import count_gpus
    from vidshadow.batch.report import write_report
    from vidshadow.batch.runner import BatchRunner
    from vidshadow.batch.workers import ClusterWorkers, LocalWorkers, SchedulerLostError
    from vidshadow.pipeline.request import Request

    # A second job per device uses the idle time between files.
    core_count = os.process_cpu_count() or 1
    jobs = jobs or max(core_count // CORES_PER_JOB, min(core_count, 2 * max(count_gpus(), 1)))
    request = Request(
        source=directory,
        output=output,
        settings=settings,
        encoding=encoding,
        compare=compare,
        matte=output if matte else None,
        time_range=TimeRange(start or 0, duration),
        format=format,
        overwrite=overwrite,
        threads=None if cluster else min(max(core_count // jobs, 1), CORES_PER_JOB),
    )
    runner = BatchRunner(request, tuple(include or ()), tuple(exclude or ()))

    def update_report() -> Path:
        return output / write_report(runner.request, runner.options, runner.results).name

    final_error: Exception | None = None
    if dry_run:
        runner.plan_tasks()
    else:
        with closing(ClusterWorkers(cluster) if cluster else LocalWorkers(jobs)) as workers:
            try:
                with _show_status() as on_status:
                    runner.run(workers, on_status, update_report if watch else None)
            except KeyboardInterrupt:
                final_error = None if watch else Exit(130)
            except SchedulerLostError as error:
                final_error = error
    results = sorted(runner.results.values(), key=lambda result: (result.state == "failed", result.source))
    _print_results(results, None if dry_run else update_report(), json=json)
    if final_error or any(result.state == "failed" for result in results):
        raise final_error or Exit(1)


def _print_results(results: list[FileResult], report_path: Path | None, *, json: bool) -> None:
    from vidshadow.batch.records import State
    from vidshadow.batch.report import format_state_counts

    if json:
        files = [{key: value for key, value in asdict(result).items() if key != "thumbnail"} for result in results]
        counts = dict.fromkeys(get_args(State), 0) | Counter(result.state for result in results)
        print_json({**counts, "report": report_path and str(report_path), "files": files})
    rows = [
        (
            result.source,
            result.state,
            format_shadow_fraction(result.shadow_share) if result.frames else "",
            f"{result.seconds:.1f} s" if result.frames else "",
            "; ".join(filter(None, [result.reason, *result.notes])),
        )
        for result in results
    ]
    if rows:
        print_table(["file", "result", "shadow", "processing time", "notes"], rows, stderr=True)
    summary = format_state_counts(results) or "No files were processed"
    print_message(f"{summary}. Report: {report_path}" if report_path else f"{summary}.")


@contextmanager
def _show_status() -> Iterator[StatusCallback]:
    """Yield a callback that draws one bar per running file on a terminal, and prints periodic lines elsewhere."""
    from rich import progress as rich
    from rich.console import Console

    progress_log = ProgressLog()
    columns = rich.BarColumn(), rich.TaskProgressColumn(), rich.TextColumn("{task.description}", markup=False)
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bars:
        total_bar, file_bars = bars.add_task("starting", total=None), dict[str, rich.TaskID]()

        def update_status(finished_count: int, total_count: int, fractions: dict[str, float]) -> None:
            description = f"{finished_count} of {total_count} files"
            completed = finished_count + sum(fractions.values())
            bars.update(total_bar, total=total_count, completed=completed, description=description)
            for name in file_bars.keys() - fractions.keys():
                bars.remove_task(file_bars.pop(name))
            for name, fraction in fractions.items():
                if name not in file_bars:
                    file_bars[name] = bars.add_task(escape_control_characters(name), total=1)
                bars.update(file_bars[name], completed=fraction)
            if fractions:
                progress_log.report(lambda: ", ".join([description, *(f"{n} {f:.0%}" for n, f in fractions.items())]))

        yield update_status
