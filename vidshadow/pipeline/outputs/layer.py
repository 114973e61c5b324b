"""The correction as a layer with straight alpha, which gives the normal output when composited over the input."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from vidshadow.errors import VidshadowError
from vidshadow.media.compositing import attach_alpha
from vidshadow.media.images import StillImage
from vidshadow.media.outputs import open_layer_writer
from vidshadow.media.reader import VideoReader
from vidshadow.pipeline.outputs.base import FrameResult, WriterOutput
from vidshadow.pipeline.outputs.image_writer import ImageWriter

PHOTO_SUFFIXES = (".png", ".tif", ".tiff", ".exr")

ALPHA_GAIN = 16
"""The relit pixels already hold the matte, so alpha saturates at a matte of 1/16 instead of applying it twice."""


class LayerOutput(WriterOutput):
    """The color is the whole relit frame, so that an editor can also grow the alpha."""

    needs_matte = True

    def write(self, result: FrameResult[Any]) -> None:
        assert result.matte is not None
        # Subsampled chroma changes up to one pixel outside the matte.
        alpha = cv2.dilate(cv2.convertScaleAbs(result.matte, alpha=ALPHA_GAIN), np.ones((3, 3), np.uint8))
        self.writer.write(attach_alpha(result.frame, alpha))


@contextmanager
def open_layer_output(
    path: Path, source: VideoReader | StillImage, *, overwrite: bool, checkpoint_path: Path | None = None
) -> Iterator[LayerOutput]:
    if isinstance(source, StillImage):
        if path.suffix.lower() not in PHOTO_SUFFIXES:
            raise VidshadowError(f"the layer {path} needs a lossless format with alpha: {', '.join(PHOTO_SUFFIXES)}")
        with ExitStack() as stack:
            yield LayerOutput(ImageWriter(stack, path, overwrite=overwrite))
    else:
        with open_layer_writer(path, source, overwrite=overwrite, checkpoint_path=checkpoint_path) as writer:
            yield LayerOutput(writer)
