"""All copies between the host and the GPU: through pinned memory, on an upload stream and a download stream.

Kernels run on the default stream, which is also the one that FFmpeg's decoder and encoder use. No method blocks the
host, except the `wait` callables that it returns.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vidshadow_kernels import apply_residual, downscale_to_rgb

from vidshadow.backends import ApplyCallback, BackendUnavailableError, FrameTransfer, Wait
from vidshadow.backends.self_test import create_test_image
from vidshadow.engine.preprocess import get_sample_format
from vidshadow.engine.state import Array
from vidshadow.image import ColorSpec, PlanarImage


class CudaTransfer(FrameTransfer):
    """With `uploads_frames` off, full-size planes stay with the CPU's kernels, and only working images are copied."""

    def __init__(self, device: torch.device, *, uploads_frames: bool = True) -> None:
        self.device, self.uploads_frames = device, uploads_frames
        self._upload_stream, self._download_stream = torch.cuda.Stream(), torch.cuda.Stream()
        self._last_mask: tuple[np.ndarray, Tensor] | None = None

    def to_device(self, array: Array) -> Tensor:
        if isinstance(array, Tensor):
            return array
        pinned = _allocate_pinned(array.shape, getattr(torch, array.dtype.name))
        pinned.numpy()[...] = array
        with torch.cuda.stream(self._upload_stream):
            tensor = pinned.to(self.device, non_blocking=True)
        _order_streams(tensor, self._upload_stream, torch.cuda.current_stream())
        return tensor

    def start_download(self, tensor: Tensor) -> tuple[Tensor, Wait]:
        """Return a host tensor, and a callable that returns once it holds a copy of `tensor`."""
        pinned = _allocate_pinned(tensor.shape, tensor.dtype)
        _order_streams(tensor, torch.cuda.current_stream(), self._download_stream)
        with torch.cuda.stream(self._download_stream):
            pinned.copy_(tensor, non_blocking=True)
        # A blocking event sleeps instead of spinning on a core that the video encoder needs.
        return pinned, self._download_stream.record_event(torch.cuda.Event(blocking=True)).synchronize

    def upload_image(self, image: PlanarImage) -> PlanarImage:
        """Return `image` itself if it is on the GPU already, or if the GPU has no memory for it."""
        if not self.uploads_frames or isinstance(image.planes[0], Tensor):
            return image
        try:
            planes: Any = tuple(map(self.to_device, image.planes))
        except torch.OutOfMemoryError:
            return image
        return replace(image, planes=planes)

    def start_render(
        self,
        image: PlanarImage,
        uploaded: PlanarImage | None,
        apply: ApplyCallback,
        editable_mask: np.ndarray | None,
        matte_output: np.ndarray | None,
    ) -> Wait:
        target = uploaded or self.upload_image(image)
        if not isinstance(first_plane := target.planes[0], Tensor):
            return super().start_render(image, None, apply, editable_mask, matte_output)
        matte = None if matte_output is None else torch.zeros_like(first_plane, dtype=torch.uint8)
        apply(target, None if editable_mask is None else self._upload_mask(editable_mask), matte)
        pairs: list[tuple[Any, Any]] = [] if target is image else list(zip(image.planes, target.planes, strict=True))
        if matte is not None:
            pairs.append((matte_output, matte))
        downloads = [(array, *self.start_download(tensor)) for array, tensor in pairs]

        def wait_and_copy() -> None:
            for array, pinned, wait in downloads:
                wait()
                array[...] = pinned.numpy()

        return wait_and_copy

    def _upload_mask(self, mask: np.ndarray) -> Tensor:
        """Upload `mask` unless it is the same array object as last time, as a still mask is."""
        if self._last_mask is None or self._last_mask[0] is not mask:
            self._last_mask = mask, self.to_device(mask)
        return self._last_mask[1]


@functools.cache
def check_triton_kernels(device: torch.device) -> None:
    """Raise `BackendUnavailableError` unless Triton's kernels agree with Numba's on the test image."""
    luma = (create_test_image(96, 160)[0] * 255).astype(np.uint8)
    planes = luma, luma[::2, ::2] // 2 + 64, 192 - luma[::2, ::2] // 2
    results = []
    for transfer in (FrameTransfer(), CudaTransfer(device)):
        image = PlanarImage(tuple(plane.copy() for plane in planes), ColorSpec(8, (0.2126, 0.0722), False), (1, 1))
        transfer.start_render(image, None, _apply_test_residual, None, None)()
        results.append(np.concatenate([plane.ravel() for plane in image.planes], dtype=int))
    if (max_error := np.abs(results[0] - results[1]).max()) > 1:
        raise BackendUnavailableError(f"its kernels differ from the CPU's by {max_error} levels on the test image")


def _apply_test_residual(image: PlanarImage, *_: Array) -> None:
    """Run both kernels: the downscaled image serves as the matte, the depth and the offset."""
    sample_format = get_sample_format(image)
    rgb = downscale_to_rgb(image.planes, sample_format, (24, 40))
    apply_residual(image.planes, sample_format, rgb[:2] * 0.5, rgb * 0.5, rgb * 0.1)


def _allocate_pinned(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    # torch caches freed pinned blocks, and reuses one only after the copies that involve it have finished.
    return torch.empty(shape, dtype=dtype, pin_memory=True)


def _order_streams(tensor: Tensor, producer: torch.cuda.Stream, consumer: torch.cuda.Stream) -> None:
    """Order `consumer` after `producer`, and keep the allocator from reusing `tensor` before `consumer` is done."""
    consumer.wait_stream(producer)
    tensor.record_stream(consumer)
