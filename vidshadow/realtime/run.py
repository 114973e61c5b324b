"""A whole live job: one session and all its outputs."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from vidshadow.config import Encoding, Settings
from vidshadow.editing.masks import list_mask_files
from vidshadow.errors import VidshadowError
from vidshadow.files import check_output, translate_write_errors
from vidshadow.media.network import get_scheme
from vidshadow.media.recording import select_recording_container
from vidshadow.realtime.outputs import LiveOutput, Recorder, VirtualCamera
from vidshadow.realtime.preview import LivePreview
from vidshadow.realtime.session import LiveSession

log = logging.getLogger(__name__)


def check_destinations(destinations: Sequence[str], source: str | None, settings: Settings, *, overwrite: bool) -> None:
    """Refuse a recording that would replace an input, another recording, or any file without `overwrite`."""
    paths = [Path(destination) for destination in destinations if not get_scheme(destination)]
    if len({str(path.resolve()).casefold() for path in paths}) < len(paths):
        raise VidshadowError("two recordings have the same path")
    input_paths = list_mask_files(settings) + ([Path(source)] if source and not get_scheme(source) else [])
    for path in paths:
        check_output(path, *input_paths, overwrite=overwrite)
        select_recording_container(path)


def run_live(
    session: LiveSession,
    destinations: Sequence[str],
    encoding: Encoding,
    *,
    virtual_camera: bool = False,
    preview_port: int | None = None,
    on_frame: Callable[[], None] = lambda: None,
) -> tuple[dict[str, Any], Exception | None]:
    """Run until the source ends or Ctrl-C. Return the summary, and the error of the first output that failed."""
    targets = [destination if get_scheme(destination) else Path(destination) for destination in destinations]
    outputs: list[LiveOutput] = [VirtualCamera(session.reader)] if virtual_camera else []
    outputs += [Recorder(target, session.reader, encoding) for target in targets]
    # An exit before the first frame closes the outputs, and then restores the recordings' paths.
    with ExitStack() as rollback_stack, ExitStack() as stack:
        preview = None if preview_port is None else stack.enter_context(closing(LivePreview(session, preview_port)))
        for path in (target for target in targets if isinstance(target, Path)):
            rollback_stack.enter_context(_restore_if_unused(path, session))
        for output in outputs:
            stack.callback(output.close)
            output.open()
        active_outputs = outputs.copy()
        with suppress(KeyboardInterrupt):
            log.info("%s (Ctrl-C stops)", f"Preview: {preview.url}" if preview else "Running")
            for result in session:
                rollback_stack.close()
                for failed_output in [output for output in active_outputs if output.error]:
                    log.warning("%s", failed_output.error)
                    active_outputs.remove(failed_output)
                if outputs and not active_outputs and not preview:
                    break
                for output in active_outputs:
                    output.write(result.frame)
                if preview:
                    preview.write(result)
                on_frame()
        summary = session.create_summary()
    summary["outputs"] = [
        {"name": output.name, "frames": output.frame_count, "dropped": summary["frames_out"] - output.frame_count}
        for output in outputs
    ]
    return summary, next((output.error for output in outputs if output.error), None)


@contextmanager
def _restore_if_unused(path: Path, session: LiveSession) -> Iterator[None]:
    """Move an existing file to a backup name. If `session` has produced no frame on exit, put it back, or delete the
    new file.

    A recording must have its final name from the start to survive a kill, and Windows cannot rename an open file.
    """
    target_path = path.resolve()
    backup_path = target_path.with_name(f"{target_path.name[:40]}.{secrets.token_hex(4)}.bak")
    with translate_write_errors(path), suppress(FileNotFoundError):
        target_path.rename(backup_path)
    try:
        yield
    finally:
        if session.statistics.frame_count:
            backup_path.unlink(missing_ok=True)
        elif backup_path.exists():
            backup_path.replace(target_path)
        elif target_path.exists():
            target_path.unlink()
