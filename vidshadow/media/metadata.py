"""Container and stream tags: which are copied, and how timecodes and creation times are written."""

import mmap
import re
import struct
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path

from vidshadow.media.headers import map_file

STALE_TAG_PREFIXES = (
    *("encoder", "duration", "bps", "number_of_", "_statistics_", "alpha_mode", "vendor_id"),
    *("major_brand", "minor_version", "compatible_brands"),
)
QUICKTIME_TAGS = {
    *("title", "artist", "album_artist", "composer", "album", "date", "comment", "genre", "copyright", "description"),
    *("synopsis", "show", "episode_id", "network", "keywords", "grouping", "lyrics", "track", "disc"),
    *("creation_time", "timecode", "location", "location-eng"),
}
"""The tags that MP4 has boxes for. Any other requires Apple's key list, which excludes cover art."""

QUICKTIME_EPOCH = datetime(1904, 1, 1, tzinfo=UTC)
TIMECODE_PATTERN = re.compile(r"(\d+):(\d+):(\d+)([:;.])(\d+)")


def filter_stale_metadata(tags: Mapping[str, str]) -> dict[str, str]:
    """Return `tags` without those that describe the input's encoding."""
    filtered = {key: value for key, value in tags.items() if not key.lower().startswith(STALE_TAG_PREFIXES)}
    if "creation_time" in filtered:
        # FFmpeg joins the values of the movie header and of the key list.
        filtered["creation_time"] = filtered["creation_time"].partition(";")[0]
    return filtered


def advance_timecode(timecode: str, frame_count: int, frame_rate: Fraction) -> str:
    """Return the SMPTE `timecode` that is `frame_count` frames later. A string of another form is returned as is."""
    if not (match := TIMECODE_PATTERN.fullmatch(timecode)):
        return timecode
    hours, minutes, seconds, frames = (int(match[group]) for group in (1, 2, 3, 5))
    rate, minutes = max(round(frame_rate), 1), 60 * hours + minutes
    # Drop-frame timecode skips the first numbers of every minute that is not a multiple of ten.
    skipped_count = 0 if match[4] == ":" else rate // 15
    index = (60 * minutes + seconds) * rate + frames - skipped_count * (minutes - minutes // 10) + frame_count
    ten_minute_count, remainder = divmod(index, 600 * rate - 9 * skipped_count)
    index += skipped_count * (9 * ten_minute_count + max(remainder - skipped_count, 0) // (60 * rate - skipped_count))
    seconds, frames = divmod(index, rate)
    return f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{match[4]}{frames:02}"


def parse_creation_time(text: str) -> int | None:
    """Return an ISO 8601 time as QuickTime's seconds since 1904, or None if it is invalid or out of range."""
    try:
        seconds = int((datetime.fromisoformat(text).astimezone(UTC) - QUICKTIME_EPOCH).total_seconds())
    except (ValueError, OverflowError):
        return None
    return seconds if 0 <= seconds < 2**32 else None


def write_creation_time(path: Path, seconds: int) -> None:
    """Set the creation and modification times in the movie, track and media headers of an MP4 or MOV file."""
    with map_file(path, writable=True) as data:
        for position in _find_header_boxes(data, 0, len(data)):
            is_64_bit = data[position] == 1
            struct.pack_into(">2Q" if is_64_bit else ">2I", data, position + 4, seconds, seconds)


def _find_header_boxes(data: mmap.mmap, position: int, end: int) -> Iterator[int]:
    """Yield the payload position of each header box between `position` and `end`."""
    while position + 8 <= end:
        size, box_type = struct.unpack_from(">I4s", data, position)
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, position + 8)
        if box_type in (b"moov", b"trak", b"mdia"):
            yield from _find_header_boxes(data, position + 8, position + size)
        elif box_type in (b"mvhd", b"tkhd", b"mdhd"):
            yield position + 8
        position += size or end
