"""The interface that every generator architecture implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

from torch import Tensor, nn

from vidshadow.models.residual import Residual


class FramePrediction(NamedTuple):
    residual: Residual
    object_mask: Tensor
    """(B, 1, H / PLATE_STRIDE, W / PLATE_STRIDE): the probability of a person, animal, vehicle or other object."""


class ShadowGenerator(nn.Module, ABC):
    architecture: ClassVar[str]
    """The key in `vidshadow.models.registry.ARCHITECTURES`."""

    @abstractmethod
    def predict_frame(self, image: Tensor, context: Tensor, keyframe: Tensor, plate: Tensor) -> FramePrediction:
        """Predict the residual of one frame. An architecture may ignore every argument except `image`.

        image     (B, 3, H, W) gamma-encoded RGB in 0..1; H and W are multiples of PATCH_SIZE
        context   (B, CONTEXT_CHANNELS, H / PATCH_SIZE, W / PATCH_SIZE)
        keyframe  the RGB frame of `context` at KEYFRAME_STRIDE; where it differs from `image`, the context is stale
        plate     (B, 4, H / PLATE_STRIDE, W / PLATE_STRIDE): the background's RGB, then 1 where that is valid
        """

    def get_metadata(self) -> dict[str, str]:
        """Return the constructor's arguments that the tensors' shapes do not give, for the weight file's header."""
        return {}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], state_dict: Mapping[str, Tensor]) -> Self:
        """Create an untrained generator into which a weight file's `state_dict` loads."""
        return cls()

    @classmethod
    def from_recipe(cls, width: int, image_size: tuple[int, int]) -> Self:
        """Create an untrained generator for a recipe's `width` and (width, height) `image_size`."""
        return cls()
