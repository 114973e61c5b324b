"""TIFF tags and sample layouts that Pillow does not preserve."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

# Without a handler, Python prints these libraries' warnings about malformed tags to stderr.
logging.getLogger("tifffile").addHandler(logging.NullHandler())
logging.getLogger("PIL").addHandler(logging.NullHandler())

DESCRIPTION, ORIENTATION, SOFTWARE, XMP, SUBFILE_TYPE = 270, 274, 305, 700, 254
TEXT_TAGS = {269, DESCRIPTION, 271, 272, 285, SOFTWARE, 306, 315, 316, 33432}
SUBDIRECTORY_TAGS = {ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo}
GEO_TAG_TYPES = {
    **dict.fromkeys((33550, 33922, 34264, 34736, 50844), TiffTags.DOUBLE),
    34735: TiffTags.SHORT,
    **dict.fromkeys((34737, 42112, 42113), TiffTags.ASCII),
}
"""GeoTIFF's tags, and GDAL's for rational polynomial coefficients, metadata and the no-data value."""
OVERVIEW_OR_MASK = 0b101


def count_main_pages(image: TiffImageFile) -> int:
    """Return the number of pages that are not overviews or masks of another page."""
    page_count = 0
    for index in reversed(range(image.n_frames)):
        image.seek(index)
        page_count += not image.tag_v2.get(SUBFILE_TYPE, 0) & OVERVIEW_OR_MASK
    return page_count


def read_geo_tags(image: TiffImageFile) -> dict[int, Any]:
    return {tag: _restore_bytes(image.tag_v2[tag]) for tag in GEO_TAG_TYPES if tag in image.tag_v2}


def read_exif(image: TiffImageFile) -> bytes:
    """Return the tags that describe the photo, and not the storage of its pixels, as an EXIF block."""
    exif = Image.Exif()
    exif.update(_select_descriptive_tags(image.getexif()))
    return exif.tobytes()


def read_planar_channels(path: Path) -> list[np.ndarray]:
    """Return the R, G, B and optional alpha planes of a 16-bit TIFF that stores each color separately."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        if file.pages.first.compression != tifffile.COMPRESSION.LZW:
            return list(file.pages.first.asarray())

    # tifffile has no LZW decoder of its own.
    import av

    from vidshadow.media.pixel_formats import get_planes

    decoder = av.VideoCodecContext.create("tiff", "r")
    return [plane.copy() for plane in get_planes(decoder.decode(av.Packet(path.read_bytes()))[0])]


def build_directory(metadata: Mapping[str, Any], geo_tags: Mapping[int, Any]) -> ImageFileDirectory_v2:
    """Return the tags to write for Pillow's `metadata`."""
    exif, directory = Image.Exif(), ImageFileDirectory_v2()
    exif.load(metadata.get("exif", b""))
    for tag, value in geo_tags.items():
        directory.tagtype[tag] = GEO_TAG_TYPES[tag]
        directory[tag] = value
    directory.update(_select_descriptive_tags(exif))
    if "xmp" in metadata:
        directory[XMP] = metadata["xmp"]
    return directory


def write_16_bit_tiff(
    path: Path, channels: list[np.ndarray], metadata: Mapping[str, Any], geo_tags: Mapping[int, Any]
) -> list[str]:
    """Write gray or RGB `channels`, with optional alpha. Return notes on what is not preserved."""
    import tifffile

    directory = build_directory(metadata, geo_tags)
    extra_tags = []
    for tag in directory.keys() - SUBDIRECTORY_TAGS - {DESCRIPTION, SOFTWARE}:
        value = directory[tag]
        count = len(value) if isinstance(value, tuple | bytes) else 1
        extra_tags.append((tag, directory.tagtype[tag], count, value, True))
    tifffile.imwrite(
        path,
        np.dstack(channels) if len(channels) > 1 else channels[0],
        photometric="rgb" if len(channels) > 2 else "minisblack",
        extrasamples=["unassalpha"] if len(channels) in (2, 4) else None,
        iccprofile=metadata.get("icc_profile"),
        resolution=metadata.get("dpi") and tuple(map(float, metadata["dpi"])),
        description=directory.get(DESCRIPTION),
        software=directory.get(SOFTWARE, False),
        metadata=None,
        extratags=extra_tags,
    )
    has_subdirectory = SUBDIRECTORY_TAGS & directory.keys()
    return ["the exposure and GPS parts of the EXIF are dropped: .png can hold them"] if has_subdirectory else []


def _select_descriptive_tags(exif: Image.Exif) -> dict[int, Any]:
    tags = {tag: _restore_bytes(exif[tag]) for tag in {*TEXT_TAGS, ORIENTATION} & set(exif)}
    for tag in SUBDIRECTORY_TAGS & set(exif):
        tags[tag] = {key: _restore_bytes(value) for key, value in exif.get_ifd(tag).items()}
    return tags


def _restore_bytes(value: Any) -> Any:
    """Return a text tag's original bytes. Pillow decodes them as Latin-1, and would write non-ASCII ones as "?"."""
    return value.encode("latin-1", "replace") if isinstance(value, str) and not value.isascii() else value
