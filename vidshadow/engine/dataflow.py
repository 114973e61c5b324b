"""The order of the step's stages and the arrays between them. This module does not import torch.

`Step` runs it over torch functions, which gives one static graph. The CPU back end runs it over one ONNX Runtime
session per stage, so that it can schedule the encoder after `estimate_motion` and skip stages that have no effect.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vidshadow.engine.state import Array, StepOutput, StepState

type StageRunner = Callable[..., Sequence[Array]]
"""Takes the name of a stage in `Step.stages`, then its arguments."""


class FramePyramid(NamedTuple):
    coded: Array
    """The working image in the frame's own transfer function. The other fields are SDR, at strides 1, 2, 4 and 8."""
    full: Array
    half: Array
    quarter: Array
    eighth: Array


class Motion(NamedTuple):
    """The result of the stage `estimate_motion`."""

    frame: Array
    flow: Array
    starts_shot: Array
    change: Array


class Prediction(NamedTuple):
    """What `run_prediction` passes to `run_refinement`."""

    context: Array
    matte: Array
    half_matte: Array
    depth: Array
    offset: Array
    object_mask: Array
    aligned_plate: Array
    plate_input: Array
    plate_labels: Array
    restarts: Array


def create_frame_pyramid(run: StageRunner, coded: Array) -> FramePyramid:
    (image,) = run("map_to_sdr", coded)
    return FramePyramid(coded, image, *run("create_pyramid", image))


def run_step(
    run: StageRunner,
    pyramid: FramePyramid,
    motion: Motion,
    context: Array,
    keyframe: Array,
    elapsed: Array,
    options: Array,
    state: StepState,
) -> tuple[StepOutput, StepState]:
    """Run the stages after `estimate_motion`."""
    prediction, state = run_prediction(run, pyramid, motion, context, keyframe, elapsed, options, state)
    return run_refinement(run, pyramid, motion, prediction, elapsed, options, state)


def run_prediction(
    run: StageRunner,
    pyramid: FramePyramid,
    motion: Motion,
    context: Array,
    keyframe: Array,
    elapsed: Array,
    options: Array,
    state: StepState,
) -> tuple[Prediction, StepState]:
    """Run the generator, and advance the context and the plate. It reads no state that `run_refinement` writes."""
    _, image, half, quarter, _ = pyramid
    frame, flow, starts_shot, change = motion
    (context,) = run("smooth_context", context, state.context, flow, starts_shot, change, elapsed, options)
    tracking_state = state.plate, state.plate_transform, state.plate_exposure, state.plate_timers
    transform, exposure, timers, is_usable, update_seconds, restarts = run(
        "track_plate", quarter, starts_shot, elapsed, options, *tracking_state
    )
    aligned_plate, plate_labels, ghost = run(
        "align_plate", half, quarter, context, state.plate, transform, exposure, is_usable
    )
    (plate_input,) = run("gate_plate", aligned_plate, context)
    matte, half_matte, depth, offset, object_mask = run("predict_residual", image, context, keyframe, plate_input)
    observation = half, context, half_matte, object_mask, ghost
    plate, candidate = run(
        "update_plate", *observation, state.plate, state.plate_candidate, transform, exposure, update_seconds, restarts
    )
    prediction = Prediction(
        context, matte, half_matte, depth, offset, object_mask, aligned_plate, plate_input, plate_labels, restarts
    )
    return prediction, state._replace(
        previous_frame=frame,
        context=context,
        plate=plate,
        plate_candidate=candidate,
        plate_transform=transform,
        plate_exposure=exposure,
        plate_timers=timers,
    )


def run_refinement(
    run: StageRunner,
    pyramid: FramePyramid,
    motion: Motion,
    prediction: Prediction,
    elapsed: Array,
    options: Array,
    state: StepState,
) -> tuple[StepOutput, StepState]:
    """Correct and smooth `prediction`. It reads no state that `run_prediction` writes."""
    context, matte, half_matte, depth, offset, object_mask, aligned_plate, plate_input, plate_labels, restarts = (
        prediction
    )
    half, flow, starts_shot = pyramid.half, motion.flow, motion.starts_shot
    maps = half_matte, depth, offset, object_mask, plate_input, plate_labels
    statistics = state.attenuation * (1 - restarts), state.deep_shadow_seconds * (1 - restarts)
    *residual, attenuation, deep_seconds = run("correct_with_plate", half, context, *maps, *statistics, elapsed)
    histories = state.matte_history, state.affine_history
    *residual, matte_history, affine_history = run(
        "smooth_residual", half, matte, half_matte, *residual, *histories, flow, starts_shot, elapsed, options
    )
    return _create_output(run, pyramid, context, residual, aligned_plate, starts_shot, options), state._replace(
        attenuation=attenuation,
        deep_shadow_seconds=deep_seconds,
        matte_history=matte_history,
        affine_history=affine_history,
    )


def run_still(run: StageRunner, pyramid: FramePyramid, context: Array, options: Array) -> StepOutput:
    """Return what `run_step` does from zero state, without running its temporal stages."""
    empty_plate = 0 * pyramid.half[:, [0, 1, 2, 0]]
    matte, _, depth, offset, _ = run("predict_residual", pyramid.full, context, pyramid.eighth, empty_plate)
    return _create_output(run, pyramid, context, (matte, depth, offset), empty_plate, 1 + 0 * options[:1], options)


def _create_output(
    run: StageRunner,
    pyramid: FramePyramid,
    context: Array,
    residual: Sequence[Array],
    plate: Array,
    starts_shot: Array,
    options: Array,
) -> StepOutput:
    matte, depth, offset = run("even_out_paper", pyramid.full, context, *residual)
    (matte,) = run("restrict_matte", pyramid.half, context, matte, plate, options)
    coefficients, depth, offset = run(
        "compute_coefficients", pyramid.coded, pyramid.full, matte, depth, offset, options
    )
    return StepOutput(
        pyramid.full, context, matte, coefficients, depth, offset, matte.mean().reshape(1), starts_shot.reshape(1)
    )
