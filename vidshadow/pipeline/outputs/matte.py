"""The full-size matte as a grayscale frame."""

from typing import Any

from vidshadow.media.compositing import create_matte_frame
from vidshadow.pipeline.outputs.base import FrameResult, WriterOutput


class MatteOutput(WriterOutput):
    needs_matte = True

    def write(self, result: FrameResult[Any]) -> None:
        self.writer.write(create_matte_frame(result.frame, result.matte)[0])
