import os
import subprocess
import sys

import pytest

from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, get_cached_file, remove_orphaned_files

WRITER_CODE = """
import sys, pathlib
from vidshadow.files import atomic_write, temporary_directory
path = pathlib.Path(sys.argv[1])
with atomic_write(path), temporary_directory(path) as directory:
    (directory / "frame.png").touch()
    print("ready", flush=True)
    input()
"""


def test_temporary_files_are_removed_only_after_their_process_is_killed(tmp_path):
    command = [sys.executable, "-c", WRITER_CODE, tmp_path / "first"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        remove_orphaned_files(tmp_path)
        assert len(list(tmp_path.glob("*.part"))) == 2
        writer.kill()
    remove_orphaned_files.cache_clear()
    (tmp_path / "download.part").touch()
    with atomic_write(tmp_path / "second"):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["download.part", "second"]


def test_a_temporary_file_without_a_lock_is_removed_only_when_old(tmp_path):
    recent, old = (tmp_path / f".vidshadow-{digit * 12}.part" for digit in "01")
    recent.touch()
    old.touch()
    os.utime(old, (0, 0))
    remove_orphaned_files(tmp_path)
    assert list(tmp_path.iterdir()) == [recent]


@pytest.mark.parametrize("corrupt_name", ["graph", "graph.sha256"])
def test_a_cache_file_is_built_once_and_rebuilt_when_corrupt(tmp_path, monkeypatch, corrupt_name):
    monkeypatch.setenv("VIDSHADOW_CACHE", str(tmp_path))
    builds = []

    def create_file(path):
        builds.append(path.write_text("content"))

    assert get_cached_file("graph", create_file) == get_cached_file("graph", create_file)
    assert len(builds) == 1
    (tmp_path / corrupt_name).write_bytes(b"cont\xffnt")
    assert get_cached_file("graph", create_file).read_text() == "content"
    assert len(builds) == 2


def test_an_unwritable_cache_names_the_environment_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VIDSHADOW_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(VidshadowError, match="set VIDSHADOW_CACHE"):
        get_cached_file("graph", lambda path: path.touch())
