"""Applies an estimate to a frame's own full-size planes."""

import numpy as np
from vidshadow_kernels import apply_residual

from vidshadow.backends import Wait
from vidshadow.engine.estimate import Estimate, copy_to_host
from vidshadow.engine.preprocess import get_sample_format, orient_for_storage
from vidshadow.engine.state import Array
from vidshadow.image import PlanarImage


def render_estimate(
    image: PlanarImage,
    estimate: Estimate,
    strength: float,
    editable_mask: np.ndarray | None = None,
    matte_output: np.ndarray | None = None,
) -> None:
    """Relight `image` in place.

    `editable_mask` is (H, W) uint8 in storage orientation and scales the matte, 255 being full effect. `matte_output`
    is (H, W) uint8 zeros that receive the full-size matte.
    """
    start_render(image, estimate, strength, editable_mask, matte_output)()


def start_render(
    image: PlanarImage,
    estimate: Estimate,
    strength: float,
    editable_mask: np.ndarray | None = None,
    matte_output: np.ndarray | None = None,
) -> Wait:
    """Do `render_estimate` without waiting for a GPU. Call the result, on any thread, before reading host arrays."""
    output = estimate.output

    def apply_to_planes(target: PlanarImage, mask: Array | None, matte: Array | None) -> None:
        maps = [array[0] for array in (output.matte_coefficients, output.depth, output.offset)]
        if isinstance(target.planes[0], np.ndarray):
            maps = [copy_to_host(array) for array in maps]
        coefficients, depth, offset = (orient_for_storage(array, target.orientation) for array in maps)
        apply_residual(target.planes, get_sample_format(target), coefficients, depth, offset, strength, mask, matte)

    uploaded = estimate.upload[1] if estimate.upload and estimate.upload[0] is image else None
    return estimate.transfer.start_render(image, uploaded, apply_to_planes, editable_mask, matte_output)
