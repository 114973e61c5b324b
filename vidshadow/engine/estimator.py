"""Estimates the shadows in the frames of one video. It changes no image."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from time import perf_counter
from typing import NamedTuple

from vidshadow.backends import Backend, Stepper
from vidshadow.backends.selection import FallbackBackend
from vidshadow.config import QUALITY_PRESETS, Settings
from vidshadow.engine.estimate import Estimate, copy_to_host
from vidshadow.engine.photo_context import merge_contexts
from vidshadow.engine.preprocess import create_working_image
from vidshadow.engine.renderer import render_estimate
from vidshadow.engine.scene_plate import create_initial_state
from vidshadow.engine.state import Array, StepOutput, create_options
from vidshadow.image import PlanarImage, Transfer
from vidshadow.models.grid import PATCH_SIZE, compute_working_size
from vidshadow.models.weights import find_weights, read_scene_plate

MAX_THREADS = 4
PHOTO_PATCH_RATIO = 1.8
MAX_ELAPSED_SECONDS = 60.0
WARM_UP_TIMES = (0.0, 0.3, 0.6, 0.9)
"""Long enough for the plate to become usable, so that every stage runs."""

# Python 3.12, which GPU machines may have, lacks process_cpu_count.
_count_cpus = getattr(os, "process_cpu_count", os.cpu_count)


class FrameFormat(NamedTuple):
    """A change of any of these starts a shot."""

    working_size: tuple[int, int]
    transfer_function: Transfer
    pixel_count: int


class Estimator:
    """Causal: no result depends on a later frame. `preset` may be changed between frames.

    With an `executor`, the CPU back end runs the encoder there, and frames use an older context until it finishes.
    """

    def __init__(self, settings: Settings, *, threads: int | None = None, executor: Executor | None = None) -> None:
        self.settings, self.preset = settings, QUALITY_PRESETS[settings.quality]
        self.backend = FallbackBackend(settings, threads or min(_count_cpus() or 1, MAX_THREADS))
        self._executor = executor
        self._scene_plate = read_scene_plate(find_weights(settings.weights)) if settings.plate else None
        self.reset()

    def reset(self) -> None:
        """Forget all earlier frames."""
        self._stepper: Stepper | None = None
        self._stepper_key: tuple[Backend, FrameFormat] | None = None
        self._time = 0.0

    def warm_up(self, image: PlanarImage) -> float:
        """Do the compilation that the first frames would wait for, and return the seconds of the fastest estimate.

        Overwrites `image`, and calls `reset`.
        """
        durations = []
        for time in WARM_UP_TIMES:
            start_time = perf_counter()
            estimate = self.estimate_frame(image, time)
            durations.append(perf_counter() - start_time)
        render_estimate(image, estimate, 1)
        self.reset()
        return min(durations)

    def estimate_frame(self, image: PlanarImage, time: float) -> Estimate:
        """Estimate the shadows in the next frame. `time` is in seconds; if it decreases, a shot starts."""
        return self.estimate_batch([(image, time)])[0]

    def estimate_batch(self, frames: Sequence[tuple[PlanarImage, float]]) -> list[Estimate]:
        """Return `estimate_frame` of each frame in turn. It is fastest with `backend.batch_size` frames."""
        return list(self.start_batch(frames))

    def start_batch(self, frames: Sequence[tuple[PlanarImage, float]]) -> Iterator[Estimate]:
        """Start `estimate_batch`, which iterating finishes. Batches must be finished in the order they were started."""
        times = [self._time, *(time for _, time in frames)]
        shot_indices = itertools.accumulate(int(later < earlier) for earlier, later in itertools.pairwise(times))
        groups = []
        for _, group in itertools.groupby(
            zip(frames, shot_indices, strict=True),
            lambda item: (_get_format(item[0][0], self.preset.patch_count), item[1]),
        ):
            groups.append(self.backend.call_with_fallback(partial(self._start_group, [frame for frame, _ in group])))
        return itertools.chain(*groups)

    def estimate_still(self, image: PlanarImage, *, is_video_frame: bool = False) -> Estimate:
        """Estimate the shadows in a photo, without the temporal stages. The state of the video is unchanged.

        A photo gets a larger working size than a video frame does, as far as it has the pixels.
        """
        patch_count = self.preset.patch_count
        if not is_video_frame:
            available_count = math.prod(image.planes[0].shape) // PATCH_SIZE**2
            patch_count = min(max(available_count, patch_count), round(PHOTO_PATCH_RATIO * patch_count))

        def estimate_on(backend: Backend) -> Estimate:
            uploaded, working_image = _upload_image(backend, image, patch_count)
            stepper = self._create_stepper(backend, _get_format(image, patch_count))
            context = stepper.compute_context(working_image)
            if patch_count > self.preset.patch_count:
                coarse_stepper = self._create_stepper(backend, _get_format(image, self.preset.patch_count))
                coarse = coarse_stepper.compute_context(_upload_image(backend, uploaded, self.preset.patch_count)[1])
                context = backend.transfer.to_device(merge_contexts(copy_to_host(context), copy_to_host(coarse)))
            return _create_estimate(stepper.run_still(working_image, context), backend, image, uploaded)

        return self.backend.call_with_fallback(estimate_on)

    def _start_group(self, frames: Sequence[tuple[PlanarImage, float]], backend: Backend) -> Iterator[Estimate]:
        """Start to estimate frames of one format whose times do not decrease."""
        images, times = zip(*frames, strict=True)
        key = backend, _get_format(images[0], self.preset.patch_count)
        if self._stepper is None or key != self._stepper_key or times[0] < self._time:
            self._stepper, self._stepper_key, self._time = self._create_stepper(*key), key, times[0]
        elapsed = [min(end - start, MAX_ELAPSED_SECONDS) for start, end in itertools.pairwise([self._time, *times])]
        uploads, working_images = zip(
            *(_upload_image(backend, image, self.preset.patch_count) for image in images), strict=True
        )
        outputs = self._stepper.run_steps(working_images, elapsed, self.preset.encoder_interval_seconds)
        self._time = times[-1]
        return (
            _create_estimate(output, backend, image, uploaded)
            for output, image, uploaded in zip(outputs, images, uploads, strict=True)
        )

    def _create_stepper(self, backend: Backend, frame_format: FrameFormat) -> Stepper:
        size, transfer_function, pixel_count = frame_format
        options = create_options(self.settings, math.sqrt(pixel_count / math.prod(size)))
        state = create_initial_state(size, self._scene_plate)
        return backend.create_stepper(state, transfer_function, options, self._executor)


def _get_format(image: PlanarImage, patch_count: int) -> FrameFormat:
    width, height = compute_working_size(image.aspect, patch_count)
    return FrameFormat((height, width), image.color.transfer, math.prod(image.planes[0].shape))


def _upload_image(backend: Backend, image: PlanarImage, patch_count: int) -> tuple[PlanarImage, Array]:
    """Return `image` on the back end's device, and its working image."""
    uploaded = backend.transfer.upload_image(image)
    return uploaded, backend.transfer.to_device(create_working_image(uploaded, patch_count))


def _create_estimate(output: StepOutput, backend: Backend, image: PlanarImage, uploaded: PlanarImage) -> Estimate:
    return Estimate(output, backend.transfer, None if uploaded is image else (image, uploaded))
