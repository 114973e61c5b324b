"""Reads a mask image, and converts any mask to the size and orientation of a frame."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from PIL import Image, ImageOps

from vidshadow.errors import VidshadowError
from vidshadow.image import PlanarImage

MAX_LABEL_VALUE = 31
"""A gray mask whose maximum is at most this holds class labels (0 and 1, say) and not opacities."""

MAX_GRAY_SATURATION = 24
"""The largest difference between the channels of the brightest pixel at which a mask counts as gray."""

_DEAD_ZONE_TABLE = np.interp(np.arange(256), [32, 64, 191, 223], [0, 64, 191, 255]).round().astype(np.uint8)
"""Snaps values near black and white, where lossy codecs leave ringing, and is the identity for mid-grays."""


@dataclass(frozen=True)
class MaskEncoding:
    """How the pixels of a mask file map to coverage."""

    uses_alpha: bool
    peak: int
    """The maximum of the channel that holds the mask."""
    is_binary: bool
    """Whether the values are labels or colors, which are thresholded at half of `peak`."""

    @classmethod
    def from_rgba(cls, rgba: np.ndarray) -> Self:
        """Infer the encoding from an (H, W, 4) uint8 image. Paint on a transparent layer counts in any color."""
        alpha = rgba[..., 3]
        if alpha.min() < 128:
            return cls(uses_alpha=True, peak=int(alpha.max()), is_binary=False)
        _, peak, _, (x, y) = cv2.minMaxLoc(cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY))
        is_binary = peak <= MAX_LABEL_VALUE or np.ptp(rgba[y, x, :3]) > MAX_GRAY_SATURATION
        return cls(uses_alpha=False, peak=int(peak), is_binary=bool(is_binary))

    def decode_coverage(self, rgba: np.ndarray) -> np.ndarray:
        """Return the (H, W) uint8 coverage of `rgba`: 255 inside the mask and 0 outside."""
        if self.uses_alpha:
            # Translucent paint counts in full, so that only its edges are soft.
            return cv2.LUT(cv2.convertScaleAbs(rgba[..., 3], alpha=255 / self.peak), _DEAD_ZONE_TABLE)
        luma = cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY)
        if self.is_binary:
            return cv2.threshold(luma, self.peak // 2, 255, cv2.THRESH_BINARY)[1]
        return cv2.LUT(luma, _DEAD_ZONE_TABLE)


def create_empty_mask_error(path: Path) -> VidshadowError:
    return VidshadowError(f"the mask {path} is empty: paint its regions in white, or on a transparent layer")


def read_still_coverage(path: Path) -> np.ndarray:
    """Return the upright (H, W) uint8 coverage of the mask image at `path`."""
    try:
        with Image.open(path) as file:
            image, is_jpeg = ImageOps.exif_transpose(file), file.format == "JPEG"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise VidshadowError(f"cannot read the mask {path}: {error}") from error
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion to 8 bits clips instead of scaling.
        values = np.asarray(image, np.float32)
        scale = 1 / 257 if values.max() > 255 else 255 if image.mode == "F" and values.max() <= 1 else 1
        image = Image.fromarray(cv2.convertScaleAbs(values.clip(0), alpha=scale))
    rgba = np.asarray(image.convert("RGBA"))
    encoding = MaskEncoding.from_rgba(rgba)
    if not encoding.peak:
        raise create_empty_mask_error(path)
    coverage = encoding.decode_coverage(rgba)
    return _remove_jpeg_ringing(coverage) if is_jpeg else coverage


def _remove_jpeg_ringing(coverage: np.ndarray) -> np.ndarray:
    """Threshold `coverage` within one 8x8 block of a hard edge, where ringing can exceed the dead zone."""
    contrast = cv2.morphologyEx(coverage, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_near_edge = cv2.dilate(contrast, np.ones((17, 17), np.uint8)) > 160
    return np.where(is_near_edge, cv2.threshold(coverage, 127, 255, cv2.THRESH_BINARY)[1], coverage)


def convert_to_editable_mask(protection: np.ndarray, image: PlanarImage) -> np.ndarray:
    """Invert the upright uint8 `protection`, of any size, into an (H, W) uint8 mask for `image`'s stored planes.

    A pixel that overlaps a fully protected (255) pixel of `protection` is 0, and so are those that share its chroma.
    """
    stored = np.ascontiguousarray(image.orientation.to_storage(protection))
    height, width = image.planes[0].shape
    if stored.shape != (height, width):
        is_full = cv2.resize(cv2.inRange(stored, 255, 255), (width, height), interpolation=cv2.INTER_AREA)
        interpolation = cv2.INTER_LINEAR if stored.shape[1] < width else cv2.INTER_AREA
        stored = cv2.resize(stored, (width, height), interpolation=interpolation)
        stored = cv2.max(stored, cv2.threshold(is_full, 0, 255, cv2.THRESH_BINARY)[1])
    chroma_footprint = np.ones([2 * 2**shift - 1 for shift in image.chroma_shifts], np.uint8)
    return cv2.bitwise_not(cv2.dilate(stored, chroma_footprint))
