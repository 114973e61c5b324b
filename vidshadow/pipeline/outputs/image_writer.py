"""Writes a photo through the same interface as a video."""

import logging
from contextlib import ExitStack
from pathlib import Path

from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, translate_write_errors
from vidshadow.media.images import StillImage, select_image_format, write_image
from vidshadow.media.reader import PIPE

log = logging.getLogger(__name__)


class ImageWriter:
    """Encodes one photo to a temporary file, which takes the name `path` when `stack` closes without an error."""

    resume_time = None

    def __init__(self, stack: ExitStack, path: Path, *, lossless: bool = False, overwrite: bool) -> None:
        if path == PIPE:
            raise VidshadowError("a photo cannot be written to standard output: pipes are for video")
        self._path, self._lossless = path, lossless
        self._image_format = select_image_format(path, lossless=lossless)
        self._temporary_path = stack.enter_context(atomic_write(path, overwrite=overwrite))
        self.encoder_name = self._image_format.lower()
        self.notes: list[str] = []

    def write(self, still: StillImage) -> None:
        with translate_write_errors(self._path):
            self.notes = write_image(still, self._temporary_path, self._image_format, lossless=self._lossless)
        for note in self.notes:
            log.warning("%s", note)
