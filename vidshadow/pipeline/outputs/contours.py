"""The shadows of each frame as polylines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from vidshadow.config import Method
from vidshadow.media.frames import Frame, StreamPacket
from vidshadow.pipeline.outputs.base import FrameResult, Output


@dataclass
class Detection:
    time: float
    shadow_share: float
    """The mean of the matte."""
    contours: list[list[list[int]]]
    """Polylines of [x, y] in pixels of the upright frame: closed outlines of the matte, or open boundaries."""


class ContourOutput(Output):
    """Collects a `Detection` per frame, then passes the result on to `outputs`.

    With `method` "boundaries", those outputs receive the boundary lines as the result's matte.
    """

    needs_matte = True

    def __init__(self, method: Method, outputs: Sequence[Output], *, keeps_contours: bool) -> None:
        self.detections: list[Detection] = []
        self.height = self.width = 0
        self._outputs, self._keeps_contours, self._classifier = outputs, keeps_contours, None
        if method == "boundaries":
            from vidshadow.boundaries.detector import GroundBoundaryClassifier

            self._classifier = GroundBoundaryClassifier.load_bundled()

    def write(self, result: FrameResult[Any]) -> None:
        orientation = result.frame.orientation
        matte = np.ascontiguousarray(orientation.to_display(result.matte))
        self.height, self.width = matte.shape
        polylines: list[np.ndarray] = []
        if self._classifier:
            ground_probability = result.estimate.get_ground_probability()
            polylines = self._classifier.find_contours(result.frame.to_rgb_array, matte, ground_probability)
            lines = cv2.polylines(np.zeros_like(matte), polylines, False, 255)
            result = replace(result, matte=np.ascontiguousarray(orientation.to_storage(lines)))
        elif self._keeps_contours:
            outlines = cv2.findContours((matte > 127).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            polylines = [cv2.approxPolyDP(outline, 1, True)[:, 0] for outline in outlines]
        contours = [polyline.tolist() for polyline in polylines if self._keeps_contours]
        self.detections.append(Detection(result.time, float(result.estimate.shadow_fraction), contours))
        for output in self._outputs:
            output.write(result)

    def write_packet(self, packet: StreamPacket | Frame) -> None:
        for output in self._outputs:
            output.write_packet(packet)
