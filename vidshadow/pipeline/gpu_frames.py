"""Keeps a job's frames on the GPU between NVDEC and NVENC, where the backend and the outputs allow it."""

from typing import NamedTuple

from vidshadow.backends import Wait
from vidshadow.errors import VidshadowError
from vidshadow.media.frames import Frame
from vidshadow.media.outputs import select_output_format
from vidshadow.media.reader import VideoReader
from vidshadow.pipeline.job import VideoJob
from vidshadow.pipeline.loop import WritableFrame, get_preroll_seconds
from vidshadow.pipeline.request import Request


class GpuFrames(NamedTuple):
    reader: VideoReader
    """Replaces the job's reader once the writers are open."""
    encoder: str | None
    """The encoder that takes GPU surfaces, if there is one."""


def open_gpu_frames(job: VideoJob, request: Request, skipped: list[str]) -> GpuFrames | None:
    """Switch the job's frame loop to GPU surfaces, or return None. Append each reason for a fallback to `skipped`."""
    container = select_output_format(request.output, request.encoding, request.format).container
    estimator = job.loop.estimator
    if not estimator.backend.transfer.uploads_frames:
        return None
    if request.compare or request.matte or request.layer:
        skipped.append("nvdec: --compare, --matte and --layer are composited on the CPU")
        return None

    from vidshadow.backends.device_transfer import CudaTransfer
    from vidshadow.media.surfaces import SurfaceCodec

    # A back end fails when it compiles for a size, and the CPU could not take over frames that are on the GPU.
    _, first_image = job.source.tracks[0].first_frame.copy().make_writable_planar()
    estimator.estimate_batch([(first_image, 0)] * estimator.backend.batch_size)
    estimator.reset()
    if not (isinstance(transfer := estimator.backend.transfer, CudaTransfer) and transfer.uploads_frames):
        return None
    try:
        codec = SurfaceCodec(job.source, get_preroll_seconds(request.settings))
    except VidshadowError as error:
        skipped.append(f"nvdec: {error}")
        return None
    if reason := codec.select_encoder(request.encoding, container):
        skipped.append(f"nvenc: {reason}")

    def make_writable_on_gpu(frame: Frame) -> WritableFrame:
        surface, image = codec.create_surface(frame)

        def get_frame() -> tuple[Frame, Wait | None]:
            output_surface, wait = (surface, None) if codec.encoder_name else transfer.start_download(surface)
            return codec.wrap_surface(frame, output_surface), wait

        return WritableFrame(image, get_frame, lambda: frame)

    job.loop.make_writable = make_writable_on_gpu
    job.decoder_name += " (on the GPU)"
    return GpuFrames(codec.reader, codec.encoder_name)
