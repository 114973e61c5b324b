"""Numbered image sequences, named with FFmpeg's patterns: frame_%04d.png."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vidshadow.errors import VidshadowError
from vidshadow.files import check_output, temporary_directory, translate_write_errors

NUMBER_PATTERN = re.compile(r"%(0\d+)?d")


class ImageSequence:
    def __init__(self, pattern: Path) -> None:
        self.pattern = pattern
        self._prefix, padding, self._suffix = NUMBER_PATTERN.split(pattern.name, maxsplit=1)
        self._padding = padding or ""

    @staticmethod
    def is_pattern(path: Path) -> bool:
        return bool(NUMBER_PATTERN.search(path.name))

    def get_path(self, number: int) -> Path:
        return self.pattern.with_name(f"{self._prefix}{number:{self._padding}d}{self._suffix}")

    def list_numbers(self) -> list[int]:
        """Return the numbers of the existing files, in ascending order."""
        name_pattern = re.compile(rf"{re.escape(self._prefix)}([0-9]+){re.escape(self._suffix)}")
        matches = (name_pattern.fullmatch(path.name) for path in self.pattern.parent.glob("*"))
        return sorted(int(match[1]) for match in matches if match and self.get_path(int(match[1])).name == match[0])

    def list_paths(self) -> list[Path]:
        return [self.get_path(number) for number in self.list_numbers()]

    def get_first_number(self) -> int:
        """Return the lowest number. Raise `VidshadowError` for a missing or empty file, where FFmpeg would stop."""
        numbers = self.list_numbers()
        if not numbers:
            raise VidshadowError(f"no images match {self.pattern}")
        for number in range(numbers[0], numbers[0] + len(numbers)):
            if not (path := self.get_path(number)).is_file():
                raise VidshadowError(f"{path} is missing from the middle of the sequence")
            if not path.stat().st_size:
                raise VidshadowError(f"{path} is empty")
        return numbers[0]

    def get_ffmpeg_pattern(self) -> str:
        """Return the absolute pattern, with every other percent sign escaped."""
        prefix = str(self.pattern.absolute().parent / "x")[:-1] + self._prefix
        return f"{prefix.replace('%', '%%')}%{self._padding}d{self._suffix.replace('%', '%%')}"

    @contextmanager
    def stage_files(self, *, overwrite: bool, number_offset: int = 0) -> Iterator["ImageSequence"]:
        """Yield a sequence in a temporary directory. On success, move its files here and add `number_offset`."""
        with translate_write_errors(self.pattern):
            self.pattern.parent.mkdir(parents=True, exist_ok=True)
        with temporary_directory(self.pattern) as directory:
            yield (staged := ImageSequence(directory / self.pattern.name))
            moves = {staged.get_path(number): self.get_path(number + number_offset) for number in staged.list_numbers()}
            for target in moves.values():
                check_output(target, overwrite=overwrite)
            with translate_write_errors(self.pattern):
                for source, target in moves.items():
                    source.replace(target)


def is_sequence(path: Path) -> bool:
    """Return whether `path` is a pattern, and not a file whose name contains one."""
    return ImageSequence.is_pattern(path) and not path.exists()
