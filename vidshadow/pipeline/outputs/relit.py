"""The frames without their shadows."""

from typing import Any

from vidshadow.pipeline.outputs.base import FrameResult, WriterOutput


class RelitOutput(WriterOutput):
    def write(self, result: FrameResult[Any]) -> None:
        self.writer.write(result.frame)
