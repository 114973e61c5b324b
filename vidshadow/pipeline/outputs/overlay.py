"""The frame with its matte drawn on it in magenta."""

from typing import Any

import cv2
import numpy as np

from vidshadow.image import PlanarImage
from vidshadow.media.images import StillImage
from vidshadow.pipeline.outputs.base import FrameResult, Writer, WriterOutput

MARKER_RGB = np.array([1, 0.1, 0.8])
"""Magenta, which is rare in ground surfaces."""


class OverlayOutput(WriterOutput):
    """Blends a matte at half opacity. With `draws_lines`, draws one-pixel lines opaque and wide enough to see."""

    needs_matte = True

    def __init__(self, writer: Writer, *, draws_lines: bool) -> None:
        super().__init__(writer)
        self._draws_lines = draws_lines

    def write(self, result: FrameResult[Any]) -> None:
        assert result.matte is not None
        if self._draws_lines:
            line_width = max(result.matte.shape) // 600 + 2
            opacity = cv2.dilate(result.matte, np.ones((line_width, line_width)))
        else:
            opacity = result.matte // 2
        frame = result.frame.copy()
        frame, image = (frame, frame.image) if isinstance(frame, StillImage) else frame.make_writable_planar()
        blend_marker(image, opacity)
        self.writer.write(frame)


def blend_marker(image: PlanarImage, opacity: np.ndarray) -> None:
    """Blend `MARKER_RGB` (white in a grayscale image) into `image`. `opacity` is (H, W) uint8."""
    to_rgb = image.color.get_rgb_matrix(3)
    is_gray = len(image.planes) == 1
    codes = [image.color.max_code_value] if is_gray else np.linalg.solve(to_rgb[:, :3], MARKER_RGB - to_rgb[:, 3])
    for plane, code in zip(image.planes, codes, strict=True):
        alpha = cv2.resize(opacity, plane.shape[::-1], interpolation=cv2.INTER_AREA)
        covered = alpha > 0
        plane[covered] = plane[covered] + (float(code) - plane[covered]) * (alpha[covered] / 255) + 0.5
