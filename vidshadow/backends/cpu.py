"""Runs the step on ONNX Runtime, one session per stage, and skips the stages that would have no effect."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.backends import FrameTransfer
from vidshadow.backends.incremental_encoder import IncrementalEncoder
from vidshadow.backends.keyframes import Keyframe, KeyframeScheduler
from vidshadow.backends.onnx_cache import get_encoder_graph, get_generator_archive, get_stage_archive, read_graph
from vidshadow.backends.plate_tracking import PlateTracker
from vidshadow.backends.regions import Region, RegionPredictor, find_nonzero_patches, run_on_region
from vidshadow.backends.sessions import GraphFunction
from vidshadow.config import Settings
from vidshadow.engine.dataflow import (
    FramePyramid,
    Motion,
    Prediction,
    create_frame_pyramid,
    run_prediction,
    run_refinement,
    run_step,
    run_still,
)
from vidshadow.engine.state import (
    MIN_PAPER_FRACTION,
    PAPER_CHANNEL,
    PAPER_LOGIT_RANGE,
    STILL_ELAPSED_SECONDS,
    StepOptions,
    StepOutput,
    StepState,
)
from vidshadow.image import Transfer
from vidshadow.models.grid import PLATE_STRIDE
from vidshadow.models.weights import find_weights, get_architecture, get_context_weights

PARALLEL_BATCH_SIZE = 8
"""Frames per call with several threads, where the encoder and the generator work ahead of the calling thread."""

MAX_REUSE_SECONDS = 0.15
NOISE_THRESHOLD = 0.012
"""While no local mean of green differs by this much from the last stepped frame, its output is reused."""

SIZE_INDEPENDENT_STAGES = ("map_to_sdr", "create_pyramid", "restrict_matte", "compute_coefficients")
"""These gain nothing from a session per working size."""


class ScheduledFrame(NamedTuple):
    pyramid: FramePyramid
    motion: Motion
    keyframe: Keyframe
    is_keyframe: bool
    """Whether this is the first frame that uses `keyframe`."""
    elapsed: np.ndarray
    time: float


class CpuBackend:
    name = "cpu"

    def __init__(self, settings: Settings, threads: int) -> None:
        self.batch_size = PARALLEL_BATCH_SIZE if threads > 1 else 1
        self.transfer = FrameTransfer()
        self._threads = threads
        weights = find_weights(settings.weights)
        encoder_graph = get_encoder_graph(None if settings.encoder is None else Path(settings.encoder))
        self._encoder_graph = _open_encoder(encoder_graph, threads)
        self._generator_archive = get_generator_archive(weights)
        # The paper's generator normalizes by the statistics of its whole input.
        self._can_crop = get_architecture(weights).has_context_head
        head_archive = get_generator_archive(get_context_weights(weights))
        self._context_head = _open_graph(head_archive, "context_head", threads, None)
        self._get_stage_archive = functools.cache(get_stage_archive)

    def create_stepper(
        self, state: StepState, transfer_function: Transfer, options: np.ndarray, executor: Executor | None
    ) -> "CpuStepper":
        stage_archive = self._get_stage_archive(transfer_function)
        size = PLATE_STRIDE * state.plate.shape[2], PLATE_STRIDE * state.plate.shape[3]

        @functools.cache
        def get_graph(name: str) -> GraphFunction:
            if name == "predict_residual":
                return _open_graph(self._generator_archive, name, self._threads, None)
            # The other stages are too small to gain from threads.
            return _open_graph(stage_archive, name, 1, None if name in SIZE_INDEPENDENT_STAGES else size)

        compute_context = functools.partial(self.compute_context, IncrementalEncoder(self._encoder_graph, size))
        return CpuStepper(
            get_graph,
            compute_context,
            state,
            transfer_function,
            options,
            executor,
            can_crop=self._can_crop,
            is_pipelined=self._threads > 1 and executor is None,
        )

    def compute_context(
        self, encoder: IncrementalEncoder, image: np.ndarray, patch_mask: np.ndarray | None
    ) -> np.ndarray:
        """Return the context of the (1, 3, H, W) SDR `image`, after `encoder.encode_patches`."""
        return self._context_head(encoder.encode_patches(image, patch_mask), image)[0]


class CpuStepper:
    def __init__(
        self,
        get_graph: Callable[[str], GraphFunction],
        compute_context: Callable[[np.ndarray, np.ndarray | None], np.ndarray],
        state: StepState,
        transfer_function: Transfer,
        options: np.ndarray,
        executor: Executor | None,
        *,
        can_crop: bool,
        is_pipelined: bool,
    ) -> None:
        self._get_graph, self._compute_context = get_graph, compute_context
        self._is_sdr, self._options = transfer_function == "sdr", options
        self._executor = executor or ThreadPoolExecutor(1, "vidshadow-context")
        self._prediction_executor = ThreadPoolExecutor(1, "vidshadow-predict") if is_pipelined else None
        self._state = self._refinement_state = state
        """The two halves of the step advance separate fields, each in its own copy."""
        self._scheduler = KeyframeScheduler(self._run_stage, allow_lag=executor is not None)
        self._predictor, self._can_crop = RegionPredictor(get_graph("predict_residual")), can_crop
        self._plate_tracker = PlateTracker(lambda *inputs: get_graph("track_plate")(*inputs))
        self._time = 0.0
        self._last_scheduled: ScheduledFrame | None = None
        self._last_output: StepOutput

    def run_steps(
        self, images: Sequence[np.ndarray], elapsed: Sequence[float], encoder_interval_seconds: float
    ) -> Iterator[StepOutput]:
        # Motion and the key frame schedule depend only on the images, so they run now and the encoder starts early.
        pyramids = [create_frame_pyramid(self._run_stage, image) for image in images]
        frames = [
            self._schedule_frame(pyramid, seconds, encoder_interval_seconds)
            for pyramid, seconds in zip(pyramids, elapsed, strict=True)
        ]
        return map(self._finish_frame, pyramids, frames, [frame and self._start_prediction(frame) for frame in frames])

    def _start_prediction(self, frame: ScheduledFrame) -> Callable[[], Prediction]:
        """Return a function that returns the prediction. A pipelined stepper computes it meanwhile, on a thread."""
        if self._prediction_executor:
            return self._prediction_executor.submit(self._predict_frame, frame).result
        return functools.partial(self._predict_frame, frame)

    def _finish_frame(
        self, pyramid: FramePyramid, frame: ScheduledFrame | None, get_prediction: Callable[[], Prediction] | None
    ) -> StepOutput:
        if frame is None or get_prediction is None:
            return self._last_output._replace(rgb=pyramid.full, starts_shot=np.zeros(1, np.float32))
        inputs = pyramid, frame.motion, get_prediction(), frame.elapsed, self._options
        self._last_output, self._refinement_state = run_refinement(self._run_stage, *inputs, self._refinement_state)
        return self._last_output

    def _schedule_frame(self, pyramid: FramePyramid, elapsed: float, interval_seconds: float) -> ScheduledFrame | None:
        """Return None if the frame differs from the last scheduled one only by noise."""
        self._time += elapsed
        last, previous_frame = self._last_scheduled, self._state.previous_frame
        if last:
            elapsed, previous_frame = self._time - last.time, last.motion.frame
            difference = cv2.blur(pyramid.half[0, 1] - last.pyramid.half[0, 1], (3, 3))
            if elapsed < MAX_REUSE_SECONDS and np.abs(difference).max() < NOISE_THRESHOLD:
                return None
        motion = Motion(*self._run_stage("estimate_motion", pyramid.quarter, previous_frame))
        submit = functools.partial(self._executor.submit, self._compute_context)  # type: ignore[call-arg]
        keyframe = self._scheduler.select_keyframe(pyramid, motion, self._time, interval_seconds, submit)
        is_keyframe = not last or keyframe.context is not last.keyframe.context
        self._last_scheduled = ScheduledFrame(
            pyramid, motion, keyframe, is_keyframe, np.array([elapsed], np.float32), self._time
        )
        return self._last_scheduled

    def _predict_frame(self, frame: ScheduledFrame) -> Prediction:
        pyramid, motion, keyframe, is_keyframe, elapsed, _ = frame
        self._predictor.advance_time(elapsed.item(), is_keyframe=is_keyframe or not self._can_crop)
        (context,) = self._run_stage("warp_context", keyframe.context.result(), keyframe.flow)
        inputs = pyramid, motion, context, keyframe.warped_image, elapsed, self._options
        prediction, self._state = run_prediction(self._run_stage, *inputs, self._state)
        return prediction

    def compute_context(self, image: np.ndarray) -> np.ndarray:
        return self._compute_context(self._run_stage("map_to_sdr", image)[0], None)

    def run_still(self, image: np.ndarray, context: np.ndarray) -> StepOutput:
        pyramid, state = create_frame_pyramid(self._run_stage, image), self._state
        if not state.plate_timers.any():
            return run_still(self._run_stage, pyramid, context, self._options)
        motion = Motion(*self._run_stage("estimate_motion", pyramid.quarter, state.previous_frame))
        elapsed = np.array([STILL_ELAPSED_SECONDS], np.float32)
        return run_step(self._run_stage, pyramid, motion, context, pyramid.eighth, elapsed, self._options, state)[0]

    def _run_stage(self, name: str, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if name == "map_to_sdr" and self._is_sdr:
            return inputs
        if (result := get_trivial_result(name, inputs)) is not None:
            return result
        graph = self._get_graph(name)
        match name, inputs:
            case "predict_residual", _:
                return self._predictor(*inputs)
            case "track_plate", _:
                return self._plate_tracker(*inputs)
            case "compute_coefficients", [_, _, matte, depth, offset, _]:
                defaults = np.zeros((1, 2, *matte.shape[2:]), np.float32), depth, offset
                return run_on_region(graph, Region.from_patches(find_nonzero_patches(matte[0, 0]), 1), inputs, defaults)
        return graph(*inputs)


def get_trivial_result(name: str, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray] | None:
    """Return the result of the stage `name` if it follows from `inputs` without running the stage, else None."""
    match name, inputs:
        case "warp_context", [context, flow] if not flow.any():
            return (context,)
        case "track_plate", [_, starts_shot, _, options, _, *state] if not StepOptions(*options).use_plate:
            return *state, *[np.zeros_like(starts_shot)] * 3
        case "align_plate", [*_, plate, _, _, is_usable] if not is_usable.item():
            return np.split(np.zeros((1, 7, *plate.shape[2:]), np.float32), [4, 6], 1)
        case "update_plate", [*_, plate, candidate, _, _, seconds, _] if not seconds.item():
            return plate, candidate
        case "correct_with_plate", [*_, matte, depth, offset, _, plate, _, attenuation, deep_seconds, _]:
            is_needed = deep_seconds.item() or (matte.any() and plate[:, 3].any())
            return None if is_needed else (matte, depth, offset, attenuation, deep_seconds)
        case "even_out_paper", [_, context, *residual]:
            return None if (context[0, PAPER_CHANNEL] > PAPER_LOGIT_RANGE[0]).mean() > MIN_PAPER_FRACTION else residual
        case "restrict_matte", [_, _, matte, _, options]:
            flags = StepOptions(*options)
            return None if flags.moving_only or flags.ground_only else (matte,)
    return None


# Graphs are named by their content and sessions are stateless, so all estimators in a process share them.
_open_encoder = functools.lru_cache(2)(GraphFunction)


@functools.lru_cache(64)
def _open_graph(archive: Path, name: str, threads: int, size: tuple[int, int] | None) -> GraphFunction:
    return GraphFunction(read_graph(archive, name), threads, size)
