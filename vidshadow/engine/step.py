"""Everything between the working image and the apply kernel, as one torch module with explicit state."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from vidshadow.engine.contact import find_contact_outliers
from vidshadow.engine.context import find_brightened_regions, smooth_context, track_keyframe, warp_context
from vidshadow.engine.dataflow import Motion, create_frame_pyramid, run_step
from vidshadow.engine.filters import create_pyramid, downsample_map, linear_step, upsample_map
from vidshadow.engine.hdr import ToneMapper
from vidshadow.engine.matte import fit_matte_coefficients, restrict_matte, suppress_weak_regions, zero_faint_matte
from vidshadow.engine.motion import BlockMatcher, estimate_motion
from vidshadow.engine.paper import even_out_paper
from vidshadow.engine.plate_alignment import align_plate, gate_plate, track_plate
from vidshadow.engine.plate_correction import correct_with_plate
from vidshadow.engine.plate_update import update_plate
from vidshadow.engine.smoothing import smooth_residual
from vidshadow.engine.state import StepState
from vidshadow.image import Transfer
from vidshadow.models.base import ShadowGenerator
from vidshadow.models.color import compute_luma
from vidshadow.models.residual import Residual


class StepStages(nn.Module):
    """The stages that have no learned weights, by the names that `vidshadow.engine.dataflow` uses."""

    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self.tone_mapper = ToneMapper(transfer)
        self.matcher = BlockMatcher()

    def run_stage(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        stages: dict[str, Callable[..., tuple[Tensor, ...]]] = {
            "map_to_sdr": lambda coded: (self.tone_mapper(coded),),
            "estimate_motion": partial(estimate_motion, self.matcher),
            "create_pyramid": create_pyramid,
            "track_keyframe": track_keyframe,
            "warp_context": warp_context,
            "smooth_context": smooth_context,
            "track_plate": partial(track_plate, self.matcher),
            "align_plate": align_plate,
            "gate_plate": gate_plate,
            "update_plate": update_plate,
            "correct_with_plate": correct_with_plate,
            "smooth_residual": smooth_residual,
            "even_out_paper": even_out_paper,
            "restrict_matte": restrict_matte,
            "compute_coefficients": self._compute_coefficients,
        }
        return stages[name](*inputs)

    def _compute_coefficients(
        self, coded: Tensor, rgb: Tensor, matte: Tensor, depth: Tensor, offset: Tensor, options: Tensor
    ) -> tuple[Tensor, ...]:
        residual = self.tone_mapper.convert_residual(rgb, Residual(matte, depth, offset))
        return fit_matte_coefficients(compute_luma(coded), *residual, options), residual.depth, residual.offset


class Step(StepStages):
    """Has no data-dependent branch and no host synchronization, so it compiles to one static graph per working size."""

    def __init__(self, generator: ShadowGenerator, transfer: Transfer = "sdr") -> None:
        super().__init__(transfer)
        self.generator = generator
        self.eval()

    def forward(
        self, image: Tensor, context: Tensor, elapsed: Tensor, options: Tensor, *state: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the fields of `StepOutput`, then those of the next `StepState`.

        image    (1, 3, H, W) upright RGB in 0..1, in the transfer function given to the constructor
        context  the context of this same frame
        elapsed  (1,) seconds since the previous frame
        options  from `create_options`
        """
        previous_state = StepState(*state)
        pyramid = create_frame_pyramid(self.run_stage, image)
        motion = Motion(*estimate_motion(self.matcher, pyramid.quarter, previous_state.previous_frame))
        output, next_state = run_step(
            self.run_stage, pyramid, motion, context, pyramid.eighth, elapsed, options, previous_state
        )
        return *output, *next_state

    def run_stage(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        if name == "predict_residual":
            return predict_residual(self.generator, *inputs)
        return super().run_stage(name, *inputs)


def predict_residual(
    generator: ShadowGenerator, image: Tensor, context: Tensor, keyframe: Tensor, plate: Tensor
) -> tuple[Tensor, ...]:
    """Return the matte, the matte at stride 2, depth, offset and the object mask."""
    prediction = generator.predict_frame(image, context, keyframe, plate)
    residual, object_mask = Residual(*(part.float() for part in prediction.residual)), prediction.object_mask.float()
    half, quarter, eighth = create_pyramid(image)
    matte = suppress_weak_regions(quarter, residual, object_mask)
    half_matte = downsample_map(matte, 2)
    outliers = find_contact_outliers(half, context, plate, half_matte, object_mask)
    brightened = upsample_map(find_brightened_regions(eighth, keyframe), 4)
    matte = zero_faint_matte(matte * upsample_map(1 - torch.maximum(outliers, brightened), 2))
    object_mask = torch.maximum(object_mask, outliers * linear_step(half_matte, 0, 0.1))
    return matte, downsample_map(matte, 2), residual.depth, residual.offset, object_mask
