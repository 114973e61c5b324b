"""The job behind `vidshadow process` and `vidshadow.process`."""

import logging
import math
import time
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from vidshadow.config import FULL_RANGE, Encoding, Settings, TimeRange
from vidshadow.errors import DamagedInput, VidshadowError
from vidshadow.media.compositing import create_side_by_side
from vidshadow.pipeline.gpu_frames import open_gpu_frames
from vidshadow.pipeline.job import ImageJob, VideoJob, open_job
from vidshadow.pipeline.outputs.base import Output, WriterOutput
from vidshadow.pipeline.outputs.comparison import ComparisonOutput
from vidshadow.pipeline.outputs.layer import open_layer_output
from vidshadow.pipeline.outputs.matte import MatteOutput
from vidshadow.pipeline.outputs.relit import RelitOutput
from vidshadow.pipeline.outputs.thumbnail import ThumbnailCallback, ThumbnailOutput
from vidshadow.pipeline.paths import (
    PathLike,
    check_outputs,
    classify_input,
    get_default_output,
    parse_optional_path,
    parse_path,
)
from vidshadow.pipeline.request import Request
from vidshadow.pipeline.resume import JobCheckpoint, discard_checkpoint, is_resumable
from vidshadow.pipeline.summary import Progress, Summary

log = logging.getLogger(__name__)


def process(
    src: PathLike,
    dst: PathLike | None = None,
    *,
    compare: bool = False,
    matte: PathLike | None = None,
    layer: PathLike | None = None,
    start: float = 0,
    duration: float | None = None,
    fps: float = 25,
    format: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Write the video or photo `src` without its shadows to `dst`, by default NAME.deshadowed.EXT beside it.

    The keywords are the options of `vidshadow process`; `options` are the fields of `Settings` and `Encoding`.
    Raises `VidshadowError`, or its subclass `DamagedInput` after writing every readable frame.
    """
    encoding = Encoding(**{field.name: options.pop(field.name) for field in fields(Encoding) if field.name in options})
    source = parse_path(src)
    request = Request(
        source=source,
        output=get_default_output(source) if dst is None else parse_path(dst),
        settings=Settings(**options),
        encoding=encoding,
        compare=compare,
        matte=parse_optional_path(matte),
        layer=parse_optional_path(layer),
        time_range=TimeRange(start, duration),
        fps=fps,
        format=format,
        overwrite=overwrite,
    )
    return run_job(request, progress)


def run_job(request: Request, progress: Progress | None = None, thumbnail: ThumbnailCallback | None = None) -> Summary:
    """Process one input. An exception raised by `progress` cancels the job."""
    start_time = time.perf_counter()
    if classify_input(request.source) == "image" and request.time_range != FULL_RANGE:
        raise VidshadowError(f"{request.source} is a still image: --start and --duration are for video")
    check_outputs(request.output_paths, request.source, request.settings, overwrite=request.overwrite)
    summary = _write_outputs(request, progress, thumbnail)
    discard_checkpoint(request.output)
    summary.seconds = time.perf_counter() - start_time
    summary.fps = (summary.frames - summary.resumed_frames) / summary.seconds
    if summary.damage:
        raise DamagedInput(f"{summary.damage}; the {summary.frames} readable frames are in {summary.output}", summary)
    return summary


def _write_outputs(request: Request, progress: Progress | None, thumbnail: ThumbnailCallback | None) -> Summary:
    summary = Summary(str(request.source), str(request.output))
    with open_job(
        request.source,
        request.settings,
        request.time_range,
        overwrite=request.overwrite,
        fps=request.fps,
        threads=request.threads,
        progress=progress,
    ) as job:
        loop, checkpoint = job.loop, None
        if isinstance(job, VideoJob) and is_resumable(request, job.source.duration):
            # Entered before the writers, so that it is deleted only after they are committed.
            checkpoint = job.enter_context(JobCheckpoint(request))
        writer_outputs = _open_outputs(job, request, checkpoint, summary.skipped)
        loop.resume_time = _get_resume_time(writer_outputs)
        if math.isfinite(loop.resume_time):
            log.info("Resuming at %s of the input", timedelta(seconds=int(max(loop.resume_time, 0))))
        outputs: list[Output] = [checkpoint] if checkpoint else []
        job.run([*outputs, *writer_outputs, *([ThumbnailOutput(thumbnail)] if thumbnail else [])], progress)
        restored_sum = checkpoint.sum_shadow_fractions(loop.restored_frame_count) if checkpoint else 0

    writer, backend = writer_outputs[0].writer, loop.estimator.backend
    summary.frames, summary.resumed_frames = loop.frame_count, loop.restored_frame_count
    summary.shadow_share = loop.get_shadow_fraction(restored_sum)
    summary.decoder, summary.backend, summary.encoder = job.decoder_name, backend.name, writer.encoder_name
    summary.skipped[:0] = backend.skipped_backends
    summary.notes, summary.damage = list(writer.notes), job.corruption_message
    return summary


def _open_outputs(
    job: ImageJob | VideoJob, request: Request, checkpoint: JobCheckpoint | None, skipped: list[str]
) -> list[WriterOutput]:
    """Open the main output, then the matte and the layer. Append the reasons for not using a GPU to `skipped`."""

    def get_packet_path(name: str) -> Path | None:
        return checkpoint.get_packet_path(name) if checkpoint else None

    gpu_frames = open_gpu_frames(job, request, skipped) if isinstance(job, VideoJob) else None
    if isinstance(job, ImageJob) and request.settings.backend == "auto":
        skipped.append("gpu: its start-up takes longer than a photo does on the CPU")
    gpu_encoder = gpu_frames.encoder if gpu_frames else None
    writer = job.open_writer(
        request.output,
        Encoding(codec=gpu_encoder) if gpu_encoder else request.encoding,
        extension=request.format,
        transform=(lambda frame: create_side_by_side(frame, frame)) if request.compare else None,
        on_gpu=bool(gpu_encoder),
        checkpoint_path=get_packet_path("output"),
    )
    if gpu_frames and isinstance(job, VideoJob):
        job.set_source(gpu_frames.reader)
    outputs: list[WriterOutput] = [ComparisonOutput(writer) if request.compare else RelitOutput(writer)]
    if request.matte:
        writer = job.open_matte_writer(request.matte, request.encoding, checkpoint_path=get_packet_path("matte"))
        outputs.append(MatteOutput(writer))
    if request.layer:
        layer_output = open_layer_output(
            request.layer, job.source, overwrite=request.overwrite, checkpoint_path=get_packet_path("layer")
        )
        outputs.append(job.enter_context(layer_output))
    return outputs


def _get_resume_time(outputs: list[WriterOutput]) -> float:
    """Return the time of the last frame that every writer has stored, or -inf."""
    return min(-math.inf if output.writer.resume_time is None else output.writer.resume_time for output in outputs)
