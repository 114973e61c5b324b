"""The protocol between the estimator and the runtimes that execute the step."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Protocol

import numpy as np

from vidshadow.engine.state import Array, StepOutput, StepState
from vidshadow.errors import VidshadowError
from vidshadow.image import PlanarImage, Transfer

type ApplyCallback = Callable[[PlanarImage, Array | None, Array | None], None]
"""Takes the image to relight in place, the editable mask and the matte output, all on one device."""

type Wait = Callable[[], None]
"""Blocks until the result of an asynchronous call is in host memory."""


class BackendUnavailableError(VidshadowError):
    """This back end cannot run on this machine or at this size, though another may."""


class FrameTransfer:
    """Moves frames between the host and the back end's device. This base class leaves them on the host."""

    uploads_frames = False

    def upload_image(self, image: PlanarImage) -> PlanarImage:
        if not isinstance(image.planes[0], np.ndarray):
            raise VidshadowError("the GPU failed while it was decoding the video: run again with --backend cpu")
        return image

    def to_device(self, array: Array) -> Array:
        """Return a working image as the array type that the back end's stepper takes."""
        return array

    def start_render(
        self,
        image: PlanarImage,
        uploaded: PlanarImage | None,
        apply: ApplyCallback,
        editable_mask: np.ndarray | None,
        matte_output: np.ndarray | None,
    ) -> Wait:
        """Call `apply` on the device. Its results are in `image` and `matte_output` once the returned callable returns.

        `uploaded` is the result of an earlier `upload_image(image)`, if there is one.
        """
        apply(image, editable_mask, matte_output)
        return lambda: None


class Stepper(Protocol):
    """Owns the state of one video at one working size. Images are as `Step.forward` takes them."""

    def run_steps(
        self, images: Sequence[Array], elapsed: Sequence[float], encoder_interval_seconds: float
    ) -> Iterable[StepOutput]:
        """Start the step on each of `images` in order. The outputs stay valid after later calls.

        Iterating may do the remaining work, so the results of successive calls are to be consumed in that order.
        """

    def compute_context(self, image: Array) -> Array:
        """Return the context of `image` by itself. This is not for a stepper that also runs a video."""

    def run_still(self, image: Array, context: Array) -> StepOutput:
        """Return the output of one step on a photo, and leave the state unchanged."""


class Backend(Protocol):
    name: str
    batch_size: int
    """The number of frames per `run_steps` call that is fastest. It does not affect the result."""

    @property
    def transfer(self) -> FrameTransfer: ...

    def create_stepper(
        self, state: StepState, transfer_function: Transfer, options: np.ndarray, executor: Executor | None
    ) -> Stepper:
        """`state` is the initial one, on the host. With an `executor`, the encoder may run there and lag the frames."""
