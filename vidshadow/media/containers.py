"""Container formats: the muxer for a file extension, and what each muxer supports."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
from av.container import OutputContainer
from av.stream import Stream

from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError

QUICKTIME = ("mp4", "mov")
CONTAINERS_WITH_DISPLAY_MATRIX = (*QUICKTIME, "matroska", "webm")
"""These also store chapters and color tags."""

PROGRAM_STREAMS = ("mpeg", "vob", "svcd", "dvd")
ANIMATIONS = ("gif", "webp", "apng")
UNDELAYED_CONTAINERS = ("avi", "mxf", "dv")
"""Every stream in these starts at time 0, and their audio has no timestamps."""

MAX_WEBP_SIDE = 16383
SUGGESTED_SUFFIXES = {"matroska": ".mkv", "mov": ".mov", "mp4": ".mp4"}

# FFmpeg maps .m4v to the restricted iPod muxer, and does not know the other two.
MUXER_OVERRIDES = {"m4v": "mp4", "ps": "vob", "qt": "mov"}


@dataclass(frozen=True)
class OutputFormat:
    container: str
    suffix: str
    encoding: Encoding
    live: bool = False
    muxer: str | None = None
    """Overrides `container` for the real output. RTSP cannot be probed in memory, so it is planned as MPEG-TS."""
    on_gpu: bool = False
    """Whether the frames are GPU surfaces. The encoder must then not open before it receives one."""


def find_container(extension: str) -> str | None:
    """Return the name of FFmpeg's video muxer for `extension`, or None if there is none."""
    extension = extension.lower().removeprefix(".")
    if extension in MUXER_OVERRIDES:
        return MUXER_OVERRIDES[extension]
    try:
        # No file is created until a stream is added.
        with av.open(f"file:x.{extension}", "w") as output:
            is_file = not output.format.no_file or output.format.name == "image2"
            # Audio formats default to PNG, for cover art.
            is_video = output.default_video_codec not in ("none", "png")
            return output.format.name if is_file and is_video else None
    except ValueError:
        return None


def select_container(path: Path, extension: str | None = None) -> str:
    if container := find_container(extension or path.suffix):
        return container
    raise VidshadowError(f"cannot write video as '{extension or path.suffix}': use .mp4, .mov, .mkv or .webm")


def open_memory_container(container: str) -> tuple[io.BytesIO, OutputContainer]:
    """Open a muxer on a buffer, for probing: the codec lists that muxers publish are inexact."""
    buffer = io.BytesIO()
    return buffer, av.open(buffer, "w", "image2pipe" if container == "image2" else container)


def create_decoder(stream: Stream) -> Any:
    """Return a new decoder with the parameters of `stream`, independent of the stream's own."""
    return open_memory_container("null")[1].add_stream_from_template(stream, opaque=True).cctx


def get_muxer_flags(container: str) -> av.format.Flags:
    return av.format.Flags(av.ContainerFormat(container, "w").flags)


def requires_constant_rate(container: str) -> bool:
    """Return whether players derive the time of a frame in `container` by counting frames."""
    is_untimed = av.format.Flags.no_timestamps in get_muxer_flags(container)
    return is_untimed or container in (*PROGRAM_STREAMS, "dv", "yuv4mpegpipe", "ogg", "ogv", "swf", "gxf")
