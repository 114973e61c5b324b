"""Combines `--protect`, `--only` and `--edits` into one mask per frame.

The modules behind moving masks and edits import PyAV and pydantic, so they are imported only when they are used.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from vidshadow.config import FULL_RANGE, Settings, TimeRange
from vidshadow.editing.still_mask import convert_to_editable_mask, read_still_coverage
from vidshadow.engine.estimate import Estimate
from vidshadow.errors import VidshadowError
from vidshadow.image import PlanarImage
from vidshadow.media.sequence import ImageSequence, is_sequence

if TYPE_CHECKING:
    from vidshadow.editing.edits import Edits
    from vidshadow.editing.moving_mask import MovingMask
    from vidshadow.editing.selection import ShadowSelection


def list_mask_files(settings: Settings) -> list[Path]:
    """Return the files behind `protect`, `only` and `edits`, with sequences expanded."""
    paths = [Path(path) for path in (settings.protect, settings.only, settings.edits) if path is not None]
    return [file for path in paths for file in (ImageSequence(path).list_paths() if is_sequence(path) else [path])]


class EditableMask:
    """The masks of one video track. `fps` is the frame rate of numbered sequences that have no other clock."""

    def __init__(self, settings: Settings, fps: float = 25) -> None:
        self._settings, self._fps = settings, fps
        self._protect, self._only = (_open_mask(path, fps) for path in (settings.protect, settings.only))
        self._edits: Edits | None = None
        if settings.edits is not None:
            from vidshadow.editing.edits import read_edits

            self._edits = read_edits(Path(settings.edits))
        self.selection: ShadowSelection | None = None
        """Set by `check_input`, or by a caller that does its own tracking."""
        self._cache_key: tuple[object, ...] = ()
        self._cached_inputs: list[np.ndarray | None] = []
        self._cached_mask: np.ndarray | None = None

    def check_input(
        self, path: Path, time_range: TimeRange = FULL_RANGE, progress: Callable[[int, None], None] | None = None
    ) -> None:
        """Raise `VidshadowError` unless the masks and edits fit `time_range` of the input; then track the clicks.

        `progress` receives the number of frames tracked, and None for the unknown fraction.
        """
        moving_masks = self._get_moving_masks()
        if not moving_masks and self._edits is None:
            return
        from vidshadow.editing.clip import Clip, is_seekable_input
        from vidshadow.editing.edits import check_edits_match_clip
        from vidshadow.editing.selection import ShadowSelection

        if not is_seekable_input(path):
            self._check_selection()
            return
        clip = Clip(path, self._fps)
        for mask in moving_masks:
            mask.align_to_input(clip, time_range)
        if self._edits is not None:
            check_edits_match_clip(self._edits, Path(self._settings.edits or ""), clip)
            self.selection = ShadowSelection(clip, self._settings, self._edits)
            self.selection.track_clicks(
                time_range.start, time_range.start + (time_range.duration or math.inf), progress
            )

    def get_mask(self, image: PlanarImage, time: float, estimate: Estimate) -> np.ndarray | None:
        """Return the (H, W) uint8 mask in storage orientation, 255 being full effect, or None for no restriction.

        `time` is in seconds from the start of the input. An unchanged mask is returned as the same array object.
        """
        self._check_selection()
        protect, only = (
            mask if mask is None or isinstance(mask, np.ndarray) else mask.get_coverage(time)
            for mask in (self._protect, self._only)
        )
        kept = self.selection.get_protection(time, estimate.get_matte()) if self.selection else None
        key = (*map(id, (protect, only, kept)), image.planes[0].shape, image.orientation, image.chroma_shifts)
        if key != self._cache_key:
            protections = protect, None if only is None else cv2.bitwise_not(only), kept
            masks = [convert_to_editable_mask(array, image) for array in protections if array is not None]
            # Holding the inputs keeps their ids from being reused.
            self._cache_key, self._cached_inputs = key, [protect, only, kept]
            self._cached_mask = functools.reduce(np.minimum, masks) if masks else None
        return self._cached_mask

    def close(self) -> None:
        for mask in self._get_moving_masks():
            mask.close()
        if self.selection and self._edits is not None:
            self.selection.close()

    def _get_moving_masks(self) -> list[MovingMask]:
        return [mask for mask in (self._protect, self._only) if mask is not None and not isinstance(mask, np.ndarray)]

    def _check_selection(self) -> None:
        if self._edits is not None and self.selection is None:
            raise VidshadowError(
                "edits are tracked backward as well as forward, so they need an input file, not a pipe or live frames"
            )


def _open_mask(name: str | Path | None, fps: float) -> np.ndarray | MovingMask | None:
    """Return a still mask's coverage, or the reader of a moving one."""
    if name is None:
        return None
    from vidshadow.media.images import is_still_image

    path = Path(name)
    if not is_sequence(path) and (not path.is_file() or is_still_image(path)):
        return read_still_coverage(path)
    from vidshadow.editing.moving_mask import MovingMask

    return MovingMask(path, fps)
