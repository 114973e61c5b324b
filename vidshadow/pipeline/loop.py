"""The frame loop that every command shares: estimate, mask, render, and feed the outputs."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from vidshadow.backends import Wait
from vidshadow.config import Settings
from vidshadow.editing.masks import EditableMask
from vidshadow.engine.estimate import Estimate
from vidshadow.engine.estimator import Estimator
from vidshadow.engine.renderer import start_render
from vidshadow.image import PlanarImage
from vidshadow.media.frames import Frame, StreamPacket
from vidshadow.media.images import StillImage
from vidshadow.pipeline.outputs.base import FrameResult, Output
from vidshadow.pipeline.threads import write_behind

PLATE_PREROLL_SECONDS = 4
MIN_PREROLL_SECONDS = 1


def get_preroll_seconds(settings: Settings) -> float:
    """Return how much footage before an excerpt is estimated, so that the temporal state matches a full render's."""
    return max(PLATE_PREROLL_SECONDS if settings.plate else MIN_PREROLL_SECONDS, 3 * settings.smooth)


class WritableFrame(NamedTuple):
    """Planes that the renderer may modify, on the host or on a GPU."""

    image: PlanarImage
    get_frame: Callable[[], tuple[Any, Wait | None]]
    """Returns the frame or photo that holds the current content of `image`, and the wait for its download, if any."""
    copy_original: Callable[[], Any]
    """Called before rendering. Returns a frame or photo that rendering does not affect."""


class PendingResult(NamedTuple):
    """A result whose pixels may still be on their way from a GPU."""

    result: FrameResult[Any]
    waits: tuple[Wait | None, ...]

    def wait_for_result(self) -> FrameResult[Any]:
        for wait in filter(None, self.waits):
            wait()
        return self.result


def make_writable_on_host(frame: Frame) -> WritableFrame:
    frame, image = frame.make_writable_planar()
    return WritableFrame(image, lambda: (frame, None), frame.copy)


class FrameLoop:
    """Processes the frames of one input in order, with separate temporal state for each video track.

    `strength`, `needs_original` and `needs_matte` may be changed between frames. With `batching` off, one frame is
    read per result. `fps` is the rate of a numbered input or mask sequence.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        threads: int | None = None,
        executor: Executor | None = None,
        batching: bool = True,
        fps: float = 25,
    ) -> None:
        self.settings, self.strength = settings, settings.strength
        self.needs_original = self.needs_matte = False
        self.make_writable = make_writable_on_host
        self.primary_track_index: int | None = None
        """The track of `estimator` and `mask`; by default that of the first frame."""
        self.resume_time = -math.inf
        """Frames up to this time are already encoded. They are passed through like packets."""
        self.frame_count = self.restored_frame_count = 0
        self.mask = EditableMask(settings, fps=fps)
        self._threads, self._executor, self._batching, self._fps = threads, executor, batching, fps
        self._secondary_tracks: dict[int, tuple[Estimator, EditableMask]] = {}
        self._outputs: Sequence[Output] = ()
        self._shadow_fraction_sum: Any = 0.0  # On a GPU this is a tensor, so that no frame synchronizes.

    @cached_property
    def estimator(self) -> Estimator:
        """Created on first use, so that invalid outputs are refused before the networks load."""
        return self._create_estimator()

    def get_shadow_fraction(self, restored_sum: float = 0) -> float:
        """Return the mean of the matte over all frames. `restored_sum` is the total of the restored frames."""
        return (float(self._shadow_fraction_sum) + restored_sum) / max(self.frame_count, 1)

    def run(
        self,
        items: Iterable[Frame | StreamPacket | StillImage],
        outputs: Sequence[Output],
        on_frame: Callable[[FrameResult[Any]], None] | None = None,
    ) -> None:
        """Feed `outputs` on an encoder thread. `on_frame` is called on this thread, and must not read pixels."""
        self._outputs = outputs
        with write_behind() as submit_call:
            for item in self._iter_pending_results(items):
                submit_call(self._write_item, item)
                if on_frame and isinstance(item, PendingResult):
                    on_frame(item.result)

    def iter_results(
        self, items: Iterable[Frame | StreamPacket | StillImage]
    ) -> Iterator[FrameResult[Any] | Frame | StreamPacket]:
        """Yield a `FrameResult` for each frame or photo, and pass packets through. Pre-roll frames yield nothing."""
        for item in self._iter_pending_results(items):
            yield item.wait_for_result() if isinstance(item, PendingResult) else item

    def _iter_pending_results(
        self, items: Iterable[Frame | StreamPacket | StillImage]
    ) -> Iterator[PendingResult | Frame | StreamPacket]:
        batches: dict[int, list[tuple[Frame, WritableFrame]]] = defaultdict(list)
        started: deque[Iterator[PendingResult]] = deque()
        first_estimated_time = self.resume_time - get_preroll_seconds(self.settings)
        for item in items:
            if isinstance(item, StillImage):
                yield self._process_still(item)
                continue
            if not isinstance(item, Frame):
                yield item
                continue
            if item.time >= first_estimated_time:
                estimator = self._get_track(item.track_index)[0]
                batches[item.track_index].append((item, self.make_writable(item)))
                batch_size = estimator.backend.batch_size if self._batching else 1
                if len(batches[item.track_index]) >= batch_size:
                    started.append(self._start_batch(batches.pop(item.track_index)))
                    # A CPU computes one batch's contexts on another thread while it finishes the batch before.
                    while len(started) > (batch_size > 1 and estimator.backend.name == "cpu"):
                        yield from started.popleft()
            if not item.is_preroll and item.time <= self.resume_time:
                self.frame_count += 1
                self.restored_frame_count += 1
                yield item
        yield from itertools.chain(*started, *map(self._start_batch, batches.values()))

    def close(self) -> None:
        for mask in (self.mask, *(mask for _, mask in self._secondary_tracks.values())):
            mask.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_estimator(self) -> Estimator:
        return Estimator(self.settings, threads=self._threads, executor=self._executor)

    def _get_track(self, track_index: int) -> tuple[Estimator, EditableMask]:
        if self.primary_track_index is None:
            self.primary_track_index = track_index
        # A live source has one track, whose index can change on reconnection.
        if track_index == self.primary_track_index or not self._batching:
            return self.estimator, self.mask
        if track_index not in self._secondary_tracks:
            mask = EditableMask(replace(self.settings, edits=None), fps=self._fps)
            self._secondary_tracks[track_index] = self._create_estimator(), mask
        return self._secondary_tracks[track_index]

    def _process_still(self, still: StillImage) -> PendingResult:
        image = still.image
        estimate = self.estimator.estimate_still(image)
        return self._render_frame(WritableFrame(image, lambda: (still, None), still.copy), 0, estimate, self.mask)

    def _start_batch(self, batch: list[tuple[Frame, WritableFrame]]) -> Iterator[PendingResult]:
        estimator, mask = self._get_track(batch[0][0].track_index)
        estimates = estimator.start_batch([(writable.image, frame.time) for frame, writable in batch])
        return (
            self._render_frame(writable, frame.time, estimate, mask)
            for (frame, writable), estimate in zip(batch, estimates, strict=True)
            if not frame.is_preroll and frame.time > self.resume_time
        )

    def _render_frame(
        self, writable: WritableFrame, time: float, estimate: Estimate, mask: EditableMask
    ) -> PendingResult:
        image, index = writable.image, self.frame_count
        needs_original = self.needs_original or any(output.needs_original_at(index) for output in self._outputs)
        needs_matte = self.needs_matte or any(output.needs_matte for output in self._outputs)
        original = writable.copy_original() if needs_original else None
        matte = np.zeros(image.planes[0].shape, np.uint8) if needs_matte else None
        wait_for_render = start_render(image, estimate, self.strength, mask.get_mask(image, time, estimate), matte)
        self.frame_count += 1
        self._shadow_fraction_sum = self._shadow_fraction_sum + estimate.shadow_fraction
        frame, wait_for_frame = writable.get_frame()
        result = FrameResult(index, time, frame, original, matte, estimate)
        return PendingResult(result, (wait_for_render, wait_for_frame))

    def _write_item(self, pending: PendingResult | Frame | StreamPacket) -> None:
        item = pending.wait_for_result() if isinstance(pending, PendingResult) else pending
        for output in self._outputs:
            if isinstance(item, FrameResult):
                output.write(item)
            else:
                output.write_packet(item)
