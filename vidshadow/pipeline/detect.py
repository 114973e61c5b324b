"""The job behind `vidshadow detect` and `vidshadow.detect`, which finds shadows without removing them."""

import logging
from dataclasses import dataclass, field
from typing import Any

from vidshadow.config import Encoding, Method, Settings, TimeRange, validate_choice
from vidshadow.pipeline.job import VideoJob, open_job
from vidshadow.pipeline.outputs.base import Output
from vidshadow.pipeline.outputs.contours import ContourOutput, Detection
from vidshadow.pipeline.outputs.matte import MatteOutput
from vidshadow.pipeline.outputs.overlay import OverlayOutput
from vidshadow.pipeline.paths import PathLike, check_outputs, parse_optional_path, parse_path
from vidshadow.pipeline.summary import Progress

log = logging.getLogger(__name__)


@dataclass
class Detections:
    input: str
    method: str
    width: int = 0
    height: int = 0
    shadow_share: float = 0
    frames: list[Detection] = field(default_factory=list)
    damage: str | None = None


def detect(
    src: PathLike,
    *,
    method: Method = "matte",
    mask: PathLike | None = None,
    overlay: PathLike | None = None,
    contours: bool = True,
    start: float = 0,
    duration: float | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Detections:
    """Return the shadows in each frame of the video or photo `src`. `options` are the fields of `Settings`."""
    validate_choice("method", method, Method)
    source, settings, time_range = parse_path(src), Settings(**options), TimeRange(start, duration)
    mask_path, overlay_path = parse_optional_path(mask), parse_optional_path(overlay)
    check_outputs([mask_path, overlay_path], source, settings, overwrite=overwrite)
    with open_job(source, settings, time_range, overwrite=overwrite, first_track_only=True, progress=progress) as job:
        job.loop.strength = 0  # Rendering then only upsamples the matte.
        outputs: list[Output] = []
        if overlay_path:
            outputs.append(OverlayOutput(job.open_writer(overlay_path, Encoding()), draws_lines=method == "boundaries"))
        if mask_path:
            outputs.append(MatteOutput(job.open_matte_writer(mask_path, Encoding())))
        output = ContourOutput(method, outputs, keeps_contours=contours)
        if isinstance(job, VideoJob) and len(job.source.tracks) > 1:
            log.warning("only the first of the %d video tracks is analyzed and written", len(job.source.tracks))
        job.run([output], progress)
    if isinstance(job, VideoJob):
        # Times are reported as the outputs' timestamps: from 0 in an excerpt, and otherwise as in the input.
        offset = -time_range.start or float(job.source.start_time)
        for detection in output.detections:
            detection.time = max(detection.time, time_range.start) + offset
    shadow_fraction = job.loop.get_shadow_fraction()
    return Detections(
        str(source), method, output.width, output.height, shadow_fraction, output.detections, job.corruption_message
    )
