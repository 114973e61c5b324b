"""Reads and writes single OpenEXR images."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from vidshadow.media.headers import list_exr_channels
from vidshadow.media.linear import LinearPixels, create_float_video, has_float_samples


def read_exr(path: Path, max_pixels: int) -> LinearPixels:
    """Raise `ValueError` if the file cannot be decoded."""
    decoder = av.VideoCodecContext.create("exr", "r")
    decoder.options = {"max_pixels": str(max_pixels)}
    try:
        (video,) = decoder.decode(av.Packet(path.read_bytes()))
    except av.FFmpegError as error:
        raise ValueError("it is corrupt, too large, or uses an unsupported OpenEXR feature") from error
    if not has_float_samples(video):
        raise ValueError("OpenEXR with integer samples is not supported")
    return LinearPixels.from_video(video)


def write_exr(path: Path, values: np.ndarray, *, is_half: bool) -> None:
    """Write linear premultiplied (3 or 4, H, W) `values`."""
    video, encoder = create_float_video(values), av.VideoCodecContext.create("exr", "w")
    encoder.width, encoder.height, encoder.pix_fmt = video.width, video.height, video.format.name
    encoder.time_base = Fraction(1, 25)
    encoder.options = {"compression": "zip16", "format": "half" if is_half else "float"}
    path.write_bytes(b"".join(map(bytes, [*encoder.encode(video), *encoder.encode(None)])))


def list_channel_notes(path: Path) -> list[str]:
    """Return a note if the file has channels that are not read."""
    names = [name for name in list_exr_channels(path) if name.upper() not in ("R", "G", "B", "A", "Y")]
    return [f"the OpenEXR channels {', '.join(names)} are dropped"] if names else []
