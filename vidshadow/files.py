"""Atomic file writes, temporary files that do not outlive their process, and the per-user cache."""

import functools
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from vidshadow.errors import VidshadowError

DEMO_CLIP = Path(__file__).with_name("demo.mp4")
"""Rendered by scripts/render_demo.py."""

TOKEN_BYTES = 6
UNLOCKED_ORPHAN_SECONDS = 24 * 3600


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into a `VidshadowError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise VidshadowError(f"cannot write {path}: {error.strerror or error}") from error


def check_output(path: Path, *inputs: Path, overwrite: bool) -> None:
    """Raise `VidshadowError` if `path` is one of `inputs`, is not a regular file, or exists without `overwrite`."""
    with translate_write_errors(path):
        if not path.exists():
            return
        if any(source.exists() and path.samefile(source) for source in inputs):
            raise VidshadowError(f"{path} is an input, and an input is never replaced: choose another output")
        if not path.is_file():
            raise VidshadowError(f"{path} is not a regular file: give the output a file name")
    if not overwrite:
        raise VidshadowError(f"{path} already exists: use --overwrite to replace it")


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree. Errors are ignored, and symbolic links are not followed."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@functools.lru_cache(maxsize=1024)
def remove_orphaned_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`. Each directory is scanned once.

    A process holds NAME.lock for as long as NAME.part exists, and the operating system releases it at exit. Version
    0.1 took no lock and may still be running, so a file without one is deleted only after `UNLOCKED_ORPHAN_SECONDS`.
    """
    from filelock import FileLock

    for path in directory.glob(f".vidshadow-{'[0-9a-f]' * 2 * TOKEN_BYTES}.part"):
        with suppress(OSError):  # Includes filelock.Timeout: the owner is still running.
            lock_path = path.with_suffix(".lock")
            if lock_path.exists() or time.time() - path.stat().st_mtime > UNLOCKED_ORPHAN_SECONDS:
                with FileLock(lock_path, timeout=0):
                    remove_path(path)
                remove_path(lock_path)


@contextmanager
def reserve_temporary_path(beside: Path) -> Iterator[Path]:
    """Yield an unused hidden path in the directory of `beside`, and delete whatever is at that path on exit."""
    from filelock import FileLock

    remove_orphaned_files(beside.absolute().parent)
    path = beside.with_name(f".vidshadow-{secrets.token_hex(TOKEN_BYTES)}.part")
    lock_path = path.with_suffix(".lock")
    lock = FileLock(lock_path, thread_local=False)
    try:
        with translate_write_errors(beside):
            lock_path.touch(exist_ok=False)
        with suppress(OSError):  # Without lock support, remove_orphaned_files() cannot acquire it either.
            lock.acquire()
        yield path
    finally:
        remove_path(path)
        lock.release()
        remove_path(lock_path)


@contextmanager
def temporary_directory(beside: Path) -> Iterator[Path]:
    """Yield a new hidden directory on the file system of `beside`, and delete it on exit."""
    with reserve_temporary_path(beside) as directory:
        with translate_write_errors(beside):
            directory.mkdir()
        yield directory


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file, which is renamed to `path` if the block raises no exception."""
    with reserve_temporary_path(path) as temporary_path:
        with translate_write_errors(path):
            temporary_path.touch(exist_ok=False)
        yield temporary_path
        # Another program may have created `path` during a long job.
        check_output(path, overwrite=overwrite)
        with translate_write_errors(path):
            temporary_path.replace(path)


def get_cache_directory() -> Path:
    directory = Path(os.environ.get("VIDSHADOW_CACHE") or platformdirs.user_cache_path("vidshadow"))
    with _translate_cache_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def is_cached(name: str) -> bool:
    """Return whether the cache file `name` exists and matches its checksum."""
    directory = get_cache_directory()
    try:
        return (directory / f"{name}.sha256").read_bytes() == compute_sha256(directory / name).encode()
    except OSError:
        return False


def get_cached_file(name: str, create: Callable[[Path], object]) -> Path:
    """Return the path of the cache file `name`. If it is missing or corrupt, `create(temporary_path)` builds it first.

    A hit writes nothing, so a populated cache may be read-only. Concurrent processes build a file once.
    """
    path = get_cache_directory() / name
    if is_cached(name):
        return path

    from filelock import FileLock

    with _translate_cache_errors(path.parent), FileLock(path.with_name(f"{name}.lock")):
        if not is_cached(name):
            if path.is_dir():
                remove_path(path)
            with atomic_write(path) as temporary_path:
                create(temporary_path)
            with atomic_write(path.with_name(f"{name}.sha256")) as temporary_path:
                temporary_path.write_text(compute_sha256(path))
    return path


@contextmanager
def _translate_cache_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise VidshadowError(
            f"cannot write to the cache {directory}: {reason}; set VIDSHADOW_CACHE to a writable directory"
        ) from error
