"""NVDEC and NVENC frames as torch tensors, through DLPack.

A surface is one (H * 3 / 2, W) tensor in NV12 or P010, because NVENC is given only the address of the first plane.
FFmpeg's decoder and encoder use the default CUDA stream, as the kernels do, so no frame needs a synchronization.
"""

from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
import torch
from av.codec.hwaccel import HWAccel
from av.video.frame import CudaContext
from av.video.reformatter import VideoReformatter
from torch import Tensor
from torch.nn import functional as F

from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError
from vidshadow.image import ColorSpec, PlanarImage
from vidshadow.media.containers import CONTAINERS_WITH_DISPLAY_MATRIX
from vidshadow.media.frames import Frame
from vidshadow.media.pixel_formats import copy_properties
from vidshadow.media.reader import VideoReader, open_video_reader

SURFACE_FORMATS = {"yuv420p": "nv12", "yuvj420p": "nv12", "yuv420p10le": "p010le"}
NVENC_ENCODERS = {"nv12": "h264_nvenc", "p010le": "hevc_nvenc"}
DISPENSABLE_SIDE_DATA = {"DISPLAYMATRIX", "SEI_UNREGISTERED"}
HARDWARE_ERRORS = (av.FFmpegError, VidshadowError, RuntimeError, ValueError, TypeError, BufferError)
MAX_DECODER_ERROR_LEVELS, MAX_ENCODER_ERROR_LEVELS = 0.5, 2


class SurfaceCodec:
    """Opens the file of `reader` again with NVDEC, or raises `VidshadowError` with the reason why it cannot."""

    def __init__(self, reader: VideoReader, preroll_seconds: float) -> None:
        self._first_frame = reader.tracks[0].first_frame
        video = self._first_frame.video
        if len(reader.tracks) > 1 or not (reader.path and reader.path.is_file()):
            raise VidshadowError("it is used only for files with one video track")
        if video.format.name not in SURFACE_FORMATS or video.width % 2 or video.height % 2 or video.interlaced_frame:
            raise VidshadowError("it is used only for progressive 4:2:0 of even size, with 8 or 10 bits")
        if {side_data_type.name for side_data_type in video.side_data} - DISPENSABLE_SIDE_DATA:
            raise VidshadowError("the frames' captions or HDR metadata would be lost")
        self._surface_format = SURFACE_FORMATS[video.format.name]
        self._cuda_context: CudaContext | None = None
        self._colors: dict[tuple[int, ...], ColorSpec] = {}
        self.encoder_name: str | None = None
        """The encoder that takes surfaces on the GPU, once `select_encoder` has found one."""
        with ExitStack() as on_error:
            try:
                self.reader = on_error.enter_context(
                    open_video_reader(
                        reader.path,
                        reader.time_range,
                        preroll_seconds=preroll_seconds,
                        accelerator=create_accelerator(),
                    )
                )
                self._first_surface = self._copy_to_surface(self.reader.tracks[0].first_frame.video)
                error_levels = self._compute_error_levels(video)
            except HARDWARE_ERRORS as error:
                raise VidshadowError(f"it cannot decode this video ({_describe_error(error)})") from error
            if error_levels > MAX_DECODER_ERROR_LEVELS:
                raise VidshadowError(
                    f"its first frame differs from the software decoder's by {error_levels:.1f} levels"
                )
            on_error.pop_all()

    def select_encoder(self, encoding: Encoding, container: str) -> str | None:
        """Set `encoder_name` if NVENC encodes a trial frame correctly. Otherwise return the reason."""
        name = NVENC_ENCODERS[self._surface_format]
        is_container_supported = container in CONTAINERS_WITH_DISPLAY_MATRIX and container != "webm"
        if encoding not in (Encoding(), Encoding(codec=name)) or not is_container_supported:
            return "it is used only for MP4, MOV and MKV, when no other encoder option is given"
        try:
            self._cuda_context = create_cuda_context()
            error_levels = self._compute_error_levels(self._round_trip_first_frame(name))
        except HARDWARE_ERRORS as error:
            return f"this GPU has no encoder, or no free session ({_describe_error(error)})"
        if error_levels > MAX_ENCODER_ERROR_LEVELS:
            return f"its trial frame differs from the input by {error_levels:.1f} levels"
        self.encoder_name = name
        return None

    def create_surface(self, frame: Frame) -> tuple[Tensor, PlanarImage]:
        """Return a writable copy of a frame of `self.reader`, and an image that views its planes."""
        surface = self._copy_to_surface(frame.video)
        if surface.dtype != self._first_surface.dtype:
            raise VidshadowError(f"the bit depth changes at {frame.time:.2f} s: run again with --backend cpu")
        luma, chroma = _split_planes(surface)
        planes: Any = luma, *chroma.unbind(2)
        return surface, PlanarImage(planes, self._get_color(frame.video), (1, 1), frame.orientation, frame.pixel_aspect)

    def wrap_surface(self, frame: Frame, surface: Tensor) -> Frame:
        """Return `frame` with the memory of `surface` as its pixels: on the GPU for NVENC, otherwise on the host."""
        if self.encoder_name and surface.shape != self._first_surface.shape:
            surface = _resize_surface(surface, self._first_surface.shape)
        video = self._create_video_frame(surface)
        copy_properties(frame.video, video)
        return replace(frame, video=video)

    def _create_video_frame(self, surface: Tensor) -> av.VideoFrame:
        planes = _split_planes(surface)
        if surface.is_cuda:
            return av.VideoFrame.from_dlpack(planes, self._surface_format, cuda_context=self._cuda_context)
        # A pinned tensor reports a DLPack device type of its own, whereas its NumPy view reports the CPU.
        return av.VideoFrame.from_dlpack(tuple(plane.numpy() for plane in planes), self._surface_format)

    def _copy_to_surface(self, video: av.VideoFrame) -> Tensor:
        """Return a surface on the same device as `video`."""
        if video.format.name in SURFACE_FORMATS:
            surface_format = SURFACE_FORMATS[video.format.name]
            video = VideoReformatter().reformat(video, format=surface_format, dst_color_range=video.color_range)
        # torch.from_dlpack(plane) would pass a stream, which PyAV refuses.
        planes = [torch.from_dlpack(plane.__dlpack__()) for plane in video.planes]
        surface = planes[0].new_empty((video.height * 3 // 2, video.width))
        for target, plane in zip(_split_planes(surface), planes, strict=True):
            target.copy_(plane)
        return surface

    def _get_color(self, video: av.VideoFrame) -> ColorSpec:
        """Return the color description that a software frame with the size and tags of `video` would have."""
        key = video.width, video.height, video.colorspace, video.color_range, video.color_trc
        if key not in self._colors:
            software_video = av.VideoFrame(video.width, video.height, self._first_frame.video.format.name)
            copy_properties(video, software_video)
            self._colors[key] = replace(self._first_frame, video=software_video).make_writable_planar()[1].color
        return self._colors[key]

    def _round_trip_first_frame(self, encoder_name: str) -> av.VideoFrame:
        video = self._create_video_frame(self._first_surface)
        encoder: Any = av.VideoCodecContext.create(encoder_name, "w")
        encoder.width, encoder.height, encoder.pix_fmt = video.width, video.height, video.format.name
        encoder.color_range = video.color_range = self._first_frame.video.color_range
        encoder.time_base, encoder.options = Fraction(1, 25), {"qp": "10"}
        decoder: Any = av.VideoCodecContext.create(encoder.codec.canonical_name, "r")
        packets = [*encoder.encode(video), *encoder.encode(None), None]
        (decoded,) = [frame for packet in packets for frame in decoder.decode(packet)]
        return decoded

    def _compute_error_levels(self, video: av.VideoFrame) -> float:
        """Return the mean error of a software frame against the first surface, in 8-bit levels, for the worse plane."""
        error = (self._copy_to_surface(video).float() - self._first_surface.cpu().float()).abs()
        return max(plane.mean().item() for plane in _split_planes(error)) / 256 ** (self._first_surface.itemsize - 1)


def create_accelerator() -> HWAccel:
    # FFmpeg refuses the primary context once torch has initialized it, so it gets the one that this call makes current.
    torch.cuda.synchronize()
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    return HWAccel("cuda", torch.cuda.current_device(), False, options, is_hw_owned=True)


def create_cuda_context() -> CudaContext:
    return CudaContext(torch.cuda.current_device(), primary_ctx=False, current_ctx=True)


def _describe_error(error: Exception) -> str:
    return str(getattr(error, "strerror", error))


def _split_planes(surface: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of the (H, W) luma and the (H / 2, W / 2, 2) chroma."""
    height = len(surface) * 2 // 3
    return surface[:height], surface[height:].unflatten(1, (-1, 2))


def _resize_surface(surface: Tensor, shape: torch.Size) -> Tensor:
    resized = surface.new_empty(shape)
    for target, plane in zip(_split_planes(resized), _split_planes(surface), strict=True):
        channels = torch.atleast_3d(plane).float().permute(2, 0, 1)[None]
        channels = F.interpolate(channels, target.shape[:2], mode="bilinear", antialias=True)
        target.copy_(channels[0].permute(1, 2, 0).round().reshape(target.shape))
    return resized
