"""The original frame on the left and the relit frame on the right."""

from typing import Any

from vidshadow.media.compositing import create_side_by_side
from vidshadow.pipeline.outputs.base import FrameResult, WriterOutput


class ComparisonOutput(WriterOutput):
    needs_original = True

    def write(self, result: FrameResult[Any]) -> None:
        assert result.original is not None
        self.writer.write(create_side_by_side(result.original, result.frame))
