"""Header fields that FFmpeg does not report or does not write correctly."""

import mmap
import struct
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

ANIMATION_DEMUXERS = ("gif", "apng", "webp_anim")
ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
MAX_OGG_PAGE_BYTES = 65307


@contextmanager
def map_file(path: Path, *, writable: bool = False) -> Iterator[mmap.mmap]:
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    with path.open("r+b" if writable else "rb") as file, mmap.mmap(file.fileno(), 0, access=access) as data:
        yield data


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether a file is incomplete, for the formats whose demuxers report a normal end of file."""
    check = {
        "asf": _is_asf_truncated,
        "gif": _is_gif_truncated,
        "ogg": _is_ogg_truncated,
        "apng": lambda data: data.rfind(b"\0\0\0\0IEND") < 0,
        "webp_anim": lambda data: struct.unpack_from("<I", data, 4)[0] + 8 > len(data),
    }.get(format_name)
    if check is None:
        return False
    with map_file(path) as data:
        try:
            return check(data)
        except (IndexError, struct.error):
            return True


def get_play_count(path: Path) -> int:
    """Return how many times an animated GIF, PNG or WebP plays. 0 means indefinitely."""
    with Image.open(path) as image:
        loop_count = image.info.get("loop")
        if loop_count is None:
            return 1
        # GIF counts the repetitions after the first play.
        return loop_count + 1 if loop_count and image.format == "GIF" else loop_count


def is_lossless_webp(path: Path) -> bool:
    """Return whether every frame of a WebP file is coded losslessly."""
    with map_file(path) as data:
        return all(name != b"VP8 " for name, _ in _iter_webp_chunks(data))


def write_webp_duration(path: Path, milliseconds: int) -> None:
    """Set the last frame's duration so that an animated WebP lasts `milliseconds`. Its encoder uses the average."""
    with map_file(path, writable=True) as data:
        fields = [slice(start + 12, start + 15) for name, start in _iter_webp_chunks(data) if name == b"ANMF"]
        if fields:
            remainder = milliseconds - sum(int.from_bytes(data[field], "little") for field in fields[:-1])
            data[fields[-1]] = min(max(remainder, 1), 2**24 - 1).to_bytes(3, "little")


def write_apng_final_delay(path: Path, seconds: Fraction) -> None:
    """Set the last frame's duration in an animated PNG. Its muxer repeats the previous frame's."""
    denominator_limit = min(0xFFFF, int(0xFFFF / max(seconds, Fraction(1)))) or 1
    delay = min(seconds, Fraction(0xFFFF)).limit_denominator(denominator_limit)
    with map_file(path, writable=True) as data:
        position, control_position = 8, None
        while position < len(data):
            size, name = struct.unpack_from(">I4s", data, position)
            control_position = position if name == b"fcTL" else control_position
            position += size + 12
        if control_position:
            struct.pack_into(">2H", data, control_position + 28, delay.numerator, delay.denominator)
            checksum = zlib.crc32(data[control_position + 4 : control_position + 34])
            struct.pack_into(">I", data, control_position + 34, checksum)


def list_exr_channels(path: Path) -> list[str]:
    """Return the channel names of the first part of an OpenEXR file."""
    attribute, names = b"channels\0chlist\0", []
    with map_file(path) as data:
        position = data.find(attribute) + len(attribute) + 4
        while (end := data.find(b"\0", position)) > position:
            names.append(data[position:end].decode(errors="replace"))
            position = end + 17
    return names


def _iter_webp_chunks(data: mmap.mmap) -> Iterator[tuple[bytes, int]]:
    """Yield the name and payload position of each chunk, including those inside animation frames."""
    position = 12
    while position + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, position)
        yield name, position + 8
        position += 8 + (16 if name == b"ANMF" else size + size % 2)


def _is_asf_truncated(data: mmap.mmap) -> bool:
    position = data.find(ASF_FILE_PROPERTIES, 0, struct.unpack_from("<Q", data, 16)[0])
    file_size, flags = struct.unpack_from("<Q40xI", data, position + 40)
    is_broadcast = flags & 1  # Its size field is not valid.
    return position >= 0 and not is_broadcast and file_size > len(data)


def _is_ogg_truncated(data: mmap.mmap) -> bool:
    position = data.rfind(b"OggS\0", max(len(data) - MAX_OGG_PAGE_BYTES, 0))
    payload_start = position + 27 + data[position + 26]
    return position >= 0 and payload_start + sum(data[position + 27 : payload_start]) > len(data)


def _is_gif_truncated(data: mmap.mmap) -> bool:
    def get_palette_size(flags: int) -> int:
        return 3 * (2 << (flags & 7)) if flags & 0x80 else 0

    position = 13 + get_palette_size(data[10])
    # Some encoders omit the trailer, so the file may end between two blocks.
    while position < len(data) and data[position] in b",!":
        position += 11 + get_palette_size(data[position + 9]) if data[position] == ord(",") else 2
        while sub_block_size := data[position]:
            position += sub_block_size + 1
        position += 1
    return False
