"""Live writers: a file that stays playable if the process is killed, or a stream URL."""

from pathlib import Path

from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError, redact_credentials
from vidshadow.media import network
from vidshadow.media.containers import OutputFormat, select_container
from vidshadow.media.frames import Frame
from vidshadow.media.reader import VideoReader
from vidshadow.media.writer import VideoWriter

CRASH_SAFE_CONTAINERS = ("mp4", "mov", "matroska", "webm", "mpegts", "flv")
"""Containers that are readable without their trailer."""
UDP_PAYLOAD_BYTES = 7 * 188
"""Whole MPEG-TS packets in one Ethernet frame. FFmpeg's default of 1472 splits them across datagrams."""


def select_recording_container(path: Path) -> str:
    container = select_container(path, None)
    if container not in CRASH_SAFE_CONTAINERS:
        raise VidshadowError(f"a {path.suffix} recording would be lost in a crash: use .mp4, .mkv or .ts")
    return container


def open_recording(path: Path, reader: VideoReader, encoding: Encoding) -> VideoWriter:
    container = select_recording_container(path)
    options = {"cluster_time_limit": "500"} if container in ("matroska", "webm") else {}
    output_format = OutputFormat(container, path.suffix, encoding, live=True)
    return _open_writer(f"file:{path}", str(path), output_format, reader, options)


def open_stream(url: str, reader: VideoReader, encoding: Encoding) -> VideoWriter:
    scheme = network.get_scheme(url) or ""
    container = "flv" if scheme.startswith("rtmp") else "mpegts"
    muxer = {"rtsp": "rtsp", "rtsps": "rtsp", "rtp": "rtp_mpegts"}.get(scheme)
    timeout_microseconds = str(network.STALL_TIMEOUT_SECONDS * 10**6)
    if muxer == "rtsp":
        options = {"timeout": timeout_microseconds, "rtsp_transport": "tcp"}
    else:
        options = {"rw_timeout": timeout_microseconds}
    if scheme in ("udp", "srt"):
        options["pkt_size"] = str(UDP_PAYLOAD_BYTES)
    if scheme in ("https", "rtsps", "rtmps"):
        options |= network.get_tls_options()
    output_format = OutputFormat(container, "a stream", encoding, live=True, muxer=muxer)
    with network.translate_connection_errors("write", url, is_input=False):
        return _open_writer(network.normalize_scheme(url), redact_credentials(url), output_format, reader, options)


def _open_writer(
    url: str, name: str, output_format: OutputFormat, reader: VideoReader, options: dict[str, str]
) -> VideoWriter:
    # Without this limit the muxer would buffer ten seconds of video whenever the audio stops.
    options = options | {"max_interleave_delta": "500000"}
    transform = None if output_format.encoding.lossless else Frame.convert_to_yuv420p
    return VideoWriter(url, output_format, reader, name=name, transform=transform, options=options)
