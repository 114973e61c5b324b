"""The estimator's result for one frame."""

from dataclasses import dataclass

import numpy as np

from vidshadow.backends import FrameTransfer
from vidshadow.engine.state import GROUND_CHANNEL, Array, StepOutput
from vidshadow.image import PlanarImage


@dataclass(frozen=True)
class Estimate:
    """The methods return upright host arrays at working size, and so wait for a GPU. The fields are the renderer's."""

    output: StepOutput
    transfer: FrameTransfer
    upload: tuple[PlanarImage, PlanarImage] | None = None
    """The frame and its copy on the device, if one was made."""

    @property
    def shadow_fraction(self) -> Array:
        """The mean of the matte: a float, or on a GPU a 0-d tensor."""
        fraction = self.output.shadow_fraction
        return fraction.item() if isinstance(fraction, np.ndarray) else fraction[0]

    def get_matte(self) -> np.ndarray:
        """Return the (H, W) float32 matte in 0..1."""
        return copy_to_host(self.output.matte[0, 0])

    def get_working_rgb(self) -> np.ndarray:
        """Return the (3, H, W) float32 SDR RGB image in 0..1."""
        return copy_to_host(self.output.rgb[0])

    def get_context(self) -> np.ndarray:
        """Return the (CONTEXT_CHANNELS, H / 16, W / 16) float32 context."""
        return copy_to_host(self.output.context[0])

    def get_ground_probability(self) -> np.ndarray:
        """Return the (H / 16, W / 16) float32 probability of ground."""
        return 0.5 + 0.5 * np.tanh(self.get_context()[GROUND_CHANNEL] / 2)

    def get_starts_shot(self) -> bool:
        """Return whether this is a first frame, or the first after a cut."""
        return bool(self.output.starts_shot.item())


def copy_to_host(array: Array) -> np.ndarray:
    """Return a tensor as a NumPy array. A NumPy array is returned as it is."""
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()
