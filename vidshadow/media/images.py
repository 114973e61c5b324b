"""Reads and writes still images, with their bit depth, alpha, EXIF and color profile."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, TiffImageFile

from vidshadow.errors import VidshadowError
from vidshadow.image import ColorSpec, Orientation, PlanarImage, fit_size
from vidshadow.media import exr, tiff
from vidshadow.media.containers import MAX_WEBP_SIDE
from vidshadow.media.headers import is_lossless_webp
from vidshadow.media.linear import LinearPixels, encode_srgb, linearize_planes
from vidshadow.media.native_logs import capture_native_logs

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# The XMP edit history of a PNG can exceed the default of 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

MAX_PIXELS = 120_000_000
IMAGE_FORMATS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), "JPEG"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    **dict.fromkeys((".heic", ".heif"), "HEIF"),
    ".png": "PNG",
    ".webp": "WEBP",
    ".avif": "AVIF",
    ".bmp": "BMP",
    ".ppm": "PPM",
    ".pgm": "PPM",
    ".exr": "EXR",
}
FORMATS_WITHOUT_METADATA = ("BMP", "PPM", "EXR")
MAX_SIDES = {"WEBP": MAX_WEBP_SIDE, "HEIF": 16384, "AVIF": 32768, "JPEG": 65500}
MAX_JPEG_METADATA_BYTES = {"xmp": 65504, "exif": 65533, "comment": 65533}
DEFAULT_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"quality": 95, "exact": True},
    "AVIF": {"quality": 90, "speed": 8},
    "HEIF": {"quality": 70, "enc_params": {"preset": "veryfast"}},
    "PNG": {"compress_level": 3},
}
CODEC_ERRORS = (OSError, ValueError, SyntaxError, RuntimeError, EOFError)
EXR_SIGNATURE = b"\x76\x2f\x31\x01"
PNG_XMP_KEY = "XML:com.adobe.xmp"


@dataclass(frozen=True)
class StillImage:
    planes: tuple[np.ndarray, ...]
    """R, G and B, or gray alone: (H, W) uint8 or uint16, in storage orientation."""
    alpha: np.ndarray | None = None
    orientation: Orientation = field(default_factory=Orientation)
    metadata: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for Pillow's `save`."""
    image_format: str = ""
    save_options: dict[str, Any] = field(default_factory=dict)
    """The compression options that reproduce the input, when saving in `image_format`."""
    cmyk: np.ndarray | None = None
    """The (4, H, W) uint8 planes of a CMYK input."""
    linear: LinearPixels | None = None
    """The pixels of a floating-point input, of which `planes` are the editable proxy."""
    geo_tags: dict[int, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What the input has that was not read."""

    @property
    def image(self) -> PlanarImage:
        """A view of `planes`, so edits change this image."""
        color = ColorSpec(8 * self.planes[0].itemsize, transfer="pq" if self.linear else "sdr")
        return PlanarImage(self.planes, color, orientation=self.orientation)

    def copy(self) -> Self:
        return replace(self, planes=tuple(plane.copy() for plane in self.planes))

    def to_rgb_array(self, max_side: int | None = None) -> np.ndarray:
        """Return (H, W, 3) uint8 RGB in display orientation."""
        planes = encode_srgb(self.linear.apply_edit(self.planes))[:3] if self.linear else self.planes
        size = fit_size(planes[0].shape[1], planes[0].shape[0], max_side)
        scaled = (cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in planes)
        upright = [self.orientation.to_display(plane) >> 8 * (plane.itemsize - 1) for plane in scaled]
        return np.dstack(upright * (3 // len(upright))).astype(np.uint8)


def is_still_image(path: Path) -> bool:
    """Return whether the content of `path` is a supported image that is not animated."""
    try:
        if _is_exr(path):
            return True
        with _open_image(path) as image:
            return not _is_animated(image)
    except CODEC_ERRORS:
        return False


def is_animated_image(path: Path) -> bool:
    """Return whether the content of `path` is an animated PNG, WebP or AVIF."""
    try:
        with _open_image(path) as image:
            return _is_animated(image)
    except CODEC_ERRORS:
        return False


def read_image(path: Path) -> StillImage:
    try:
        if _is_exr(path):
            linear, notes = exr.read_exr(path, MAX_PIXELS), tuple(exr.list_channel_notes(path))
            return StillImage(tuple(linear.proxy.copy()), image_format="EXR", linear=linear, notes=notes)
        with _open_image(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _create_size_error(path)
            if isinstance(image, TiffImageFile) and tiff.count_main_pages(image) > 1:
                raise VidshadowError(f"{path} has several pages: save each as a separate file")
            # libtiff and OpenCV's libpng print their warnings.
            with capture_native_logs() if image.format == "TIFF" or _is_16_bit(image) else nullcontext():
                return _decode_image(image, path)
    except UnidentifiedImageError as error:
        raise VidshadowError(f"cannot read {path}: it is not an image") from error
    except CODEC_ERRORS as error:
        raise VidshadowError(f"cannot read {path}: {' '.join(str(error).split())}") from error


def select_image_format(path: Path, *, lossless: bool = False) -> str:
    image_format = IMAGE_FORMATS.get(path.suffix.lower())
    if image_format is None:
        raise VidshadowError(f"cannot write an image as '{path.suffix}': use .png, .jpg, .tif, .webp, .avif or .heic")
    if lossless and image_format in ("JPEG", "AVIF", "HEIF"):
        raise VidshadowError(f"{path.suffix} cannot be written losslessly: use .png")
    return image_format


def write_image(still: StillImage, path: Path, image_format: str, *, lossless: bool = False) -> list[str]:
    """Write `still` to `path`, whatever its suffix. Return notes on what is not preserved."""
    height, width = still.planes[0].shape
    if max(width, height) > (max_side := MAX_SIDES.get(image_format, 2**31)):
        raise VidshadowError(
            f"cannot write a {width}x{height} image as {image_format}, whose limit is {max_side} per side: use .png"
        )
    notes, metadata = list(still.notes), _select_metadata(still, image_format)
    notes += _list_metadata_notes(still, metadata, image_format)
    channels = [*still.planes, *([] if still.alpha is None else [still.alpha])]
    if "exif" not in metadata:
        channels = [still.orientation.to_display(channel) for channel in channels]
    if image_format == "EXR":
        exr.write_exr(path, _get_linear_values(still, channels), is_half=not still.linear or still.linear.is_half)
        return notes
    if still.linear:
        channels = list(encode_srgb(still.linear.apply_edit(still.planes)))
        notes.append("linear values are converted to sRGB and clipped at 1: .exr keeps them")
    if len(channels) in (2, 4) and image_format in ("JPEG", *FORMATS_WITHOUT_METADATA):
        channels.pop()
        notes.append("the alpha is dropped: .png can hold it")
    if channels[0].dtype == np.uint16:
        if image_format == "TIFF":
            return notes + tiff.write_16_bit_tiff(path, channels, metadata, still.geo_tags)
        if image_format == "PNG":
            _write_16_bit_png(path, channels, metadata)
            return notes
        notes += [] if still.linear else ["16 bits are reduced to 8: .png can hold them"]
        channels = [cv2.convertScaleAbs(channel, alpha=1 / 257) for channel in channels]
    if still.cmyk is not None and image_format in ("JPEG", "TIFF") and channels[0].shape == still.cmyk.shape[1:]:
        image = _update_cmyk(channels, still.cmyk)
    else:
        image = Image.merge(("L", "LA", "RGB", "RGBA")[len(channels) - 1], list(map(Image.fromarray, channels)))
        if still.cmyk is not None:
            metadata.pop("icc_profile", None)
            notes.append("CMYK is converted to RGB: .jpg and .tif can hold it")
    options = DEFAULT_SAVE_OPTIONS.get(image_format, {}) | ({"lossless": True} if lossless else {})
    options |= still.save_options if image_format == still.image_format else {}
    if image_format == "TIFF":
        options["tiffinfo"] = tiff.build_directory(metadata, still.geo_tags)
    try:
        image.save(path, image_format, **options, **metadata)
    except (ValueError, RuntimeError) as error:
        raise VidshadowError(f"cannot encode the image as {image_format}: {' '.join(str(error).split())}") from error
    return notes


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile]:
    Image.init()
    with warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=sorted(set(IMAGE_FORMATS.values()) - {"EXR"})) as image:
                yield image
        except Image.DecompressionBombError as error:
            raise _create_size_error(path) from error


def _create_size_error(path: Path) -> VidshadowError:
    return VidshadowError(f"{path} is too large: the limit for an image is {MAX_PIXELS // 10**6} megapixels")


def _is_exr(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(EXR_SIGNATURE)) == EXR_SIGNATURE


def _is_animated(image: ImageFile) -> bool:
    return image.format in ("PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)


def _is_16_bit(image: ImageFile) -> bool:
    if isinstance(image, TiffImageFile):
        return max(image.tag_v2.get(BITSPERSAMPLE, (1,))) > 8
    return image.format != "BMP" and (image.mode.startswith("I") or any(";16" in str(t.args) for t in image.tile))


def _decode_image(image: ImageFile, path: Path) -> StillImage:
    if image.mode == "F":
        raise ValueError("floating-point samples are supported only in OpenEXR")
    image_format, save_options = image.format or "", dict[str, Any]()
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        image_format = "JPEG"
        save_options = {
            "quality": -1,
            "qtables": image.quantization,
            "subsampling": JpegImagePlugin.get_sampling(image),
        }
    elif image_format == "WEBP" and is_lossless_webp(path):
        save_options = {"lossless": True}
    if _is_16_bit(image):
        channels = _read_16_bit_channels(image, path)
    else:
        image.load()
        mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
        channels = [np.array(band) for band in (image if image.mode == mode else image.convert(mode)).split()]
    alpha = channels.pop() if len(channels) in (2, 4) else None
    metadata, notes = _read_metadata(image)
    return StillImage(
        planes=tuple(channels),
        alpha=alpha,
        orientation=Orientation.from_exif(image.getexif().get(ExifTags.Base.Orientation, 1)),
        metadata=metadata,
        image_format=image_format,
        save_options=save_options,
        cmyk=np.asarray(image).transpose(2, 0, 1) if image.mode == "CMYK" else None,
        geo_tags=tiff.read_geo_tags(image) if isinstance(image, TiffImageFile) else {},
        notes=tuple(notes),
    )


def _read_16_bit_channels(image: ImageFile, path: Path) -> list[np.ndarray]:
    """Decode without Pillow, which reduces 16-bit color to 8 bits."""
    is_tiff = isinstance(image, TiffImageFile)
    if is_tiff and image.tag_v2.get(PLANAR_CONFIGURATION) == 2 and image.mode in ("RGB", "RGBA"):  # type: ignore[attr-defined]
        channels = tiff.read_planar_channels(path)
    else:
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise ValueError("it is truncated or corrupt")
        channels = list(cv2.split(pixels))
        channels[:3] = channels[:3][::-1]
        if is_tiff:
            image.getexif().pop(ExifTags.Base.Orientation, None)  # OpenCV has applied it.
    if channels[0].dtype != np.uint16 or image.mode == "CMYK":
        raise ValueError("its sample format is not supported")
    return channels


def _read_metadata(image: ImageFile) -> tuple[dict[str, Any], list[str]]:
    """Return the keyword arguments that save the metadata of `image`, and notes on what is not read."""
    png_text = image.text if isinstance(image, PngImagePlugin.PngImageFile) else {}
    metadata = {key: image.info[key] for key in ("icc_profile", "exif", "xmp", "dpi", "comment") if image.info.get(key)}
    metadata |= {"png_text": {key: text for key, text in png_text.items() if key != PNG_XMP_KEY}} if png_text else {}
    notes, has_other_images = [], getattr(image, "n_frames", 1) > 1
    if image.info.get("bit_depth", 8) > 8:
        notes.append(f"the image's {image.info['bit_depth']} bits are reduced to 8")
    if isinstance(image, TiffImageFile):
        metadata["exif"] = tiff.read_exif(image)
        notes += ["the TIFF's overviews, thumbnails and mask pages are dropped"] * has_other_images
    elif has_other_images or any(key in metadata.get("xmp", b"") for key in (b"MotionPhoto", b"MicroVideo", b"hdrgm:")):
        # The XMP would refer to data that is not written.
        metadata.pop("xmp", None)
        notes.append("only the main image is kept, not the motion clip, gain map or other images stored with it")
    return metadata, notes


def _select_metadata(still: StillImage, image_format: str) -> dict[str, Any]:
    """Return the metadata of `still` that `image_format` can store, as keyword arguments for Pillow's `save`."""
    if image_format in FORMATS_WITHOUT_METADATA:
        return {key: value for key, value in still.metadata.items() if key == "dpi"}
    metadata = dict(still.metadata)
    png_text = metadata.pop("png_text", {})
    if image_format == "JPEG":
        for key, max_bytes in MAX_JPEG_METADATA_BYTES.items():
            if len(metadata.get(key, b"")) > max_bytes:
                del metadata[key]
    elif image_format == "PNG":
        chunks = metadata["pnginfo"] = PngImagePlugin.PngInfo()
        for key, text in png_text.items():
            chunks.add_text(key, text)
        if "xmp" in metadata:
            chunks.add_itxt(PNG_XMP_KEY, metadata["xmp"])
    return metadata


def _list_metadata_notes(still: StillImage, written_metadata: dict[str, Any], image_format: str) -> list[str]:
    labels = {"exif": "EXIF", "xmp": "XMP", "icc_profile": "color profile"}
    dropped = [label for key, label in labels.items() if key in still.metadata and key not in written_metadata]
    reason = "too large for JPEG" if image_format == "JPEG" else f"not supported in {image_format}"
    notes = [f"the {label} is dropped, as it is {reason}: .png can hold it" for label in dropped]
    if still.geo_tags and image_format != "TIFF":
        notes.append("the georeferencing is dropped: .tif can hold it")
    return notes


def _get_linear_values(still: StillImage, channels: list[np.ndarray]) -> np.ndarray:
    if still.linear:
        return still.linear.apply_edit(still.planes)
    return linearize_planes(_expand_gray(channels))


def _expand_gray(channels: list[np.ndarray]) -> list[np.ndarray]:
    return channels if len(channels) > 2 else [channels[0]] * 3 + channels[1:]


def _update_cmyk(channels: list[np.ndarray], original_cmyk: np.ndarray) -> Image.Image:
    """Return the original separation, recomputed only for the changed pixels and without adding black."""
    rgb, cmyk = np.dstack(channels), np.dstack(list(original_cmyk))
    is_changed = (rgb != np.asarray(Image.fromarray(cmyk, "CMYK").convert("RGB"))).any(2)
    inverse_black = np.maximum(255 - cmyk[is_changed, 3], rgb[is_changed].max(1)).clip(1)[:, None]
    cmyk[is_changed] = 255 - np.hstack([rgb[is_changed] * 255.0 / inverse_black, inverse_black]).round()
    return Image.fromarray(cmyk, "CMYK")


def _write_16_bit_png(path: Path, channels: list[np.ndarray], metadata: dict[str, Any]) -> None:
    types = {"exif": cv2.IMAGE_METADATA_EXIF, "icc_profile": cv2.IMAGE_METADATA_ICCP, "xmp": cv2.IMAGE_METADATA_XMP}
    blocks = {types[k]: np.frombuffer(metadata[k].removeprefix(b"Exif\0\0"), np.uint8) for k in types if k in metadata}
    channels = _expand_gray(channels) if len(channels) == 2 else channels  # OpenCV cannot write gray with alpha.
    pixels = np.dstack(channels[:3][::-1] + channels[3:])
    with capture_native_logs():
        data = cv2.imencodeWithMetadata(".png", pixels, list(blocks), list(blocks.values()))[1]
    path.write_bytes(data.tobytes())
