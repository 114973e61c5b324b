"""S3R-Net's own networks (Kubiak et al., 2024): the generator, and the critic that trains it."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vidshadow.models.base import FramePrediction, ShadowGenerator
from vidshadow.models.color import lab_to_rgb, rgb_to_lab
from vidshadow.models.grid import AFFINE_STRIDE, PLATE_STRIDE
from vidshadow.models.residual import fit_residual

PAPER_WIDTH = 64
MAX_HALF_SIZE_WIDTH = 224
"""A generator trained on images no wider than this gets the working image at half size."""


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_block = nn.Sequential(
            *(nn.ReflectionPad2d(1), nn.Conv2d(width, width, 3), *_create_activation(width)),
            *(nn.ReflectionPad2d(1), nn.Conv2d(width, width, 3), _create_norm(width)),
        )

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor + self.conv_block(tensor)


class PaperGenerator(ShadowGenerator):
    """Its layers are numbered as in the authors' checkpoints. Sides must be multiples of 8.

    `reduction` is the factor by which the working image is downscaled to the scale of its training images.
    """

    architecture = "s3r"

    def __init__(self, width: int = PAPER_WIDTH, reduction: int = 1) -> None:
        super().__init__()
        self.reduction = reduction
        widths = [width, 2 * width, 4 * width]
        layers = [nn.ReflectionPad2d(3), nn.Conv2d(3, width, 7), *_create_activation(width)]
        for channels in widths:
            layers += [nn.Conv2d(channels, 2 * channels, 3, 2, 1), *_create_activation(2 * channels)]
        layers += [ResidualBlock(8 * width) for _ in range(4)]
        for channels in reversed(widths):
            layers += [
                nn.ConvTranspose2d(2 * channels, channels, 3, 2, 1, output_padding=1),
                *_create_activation(channels),
            ]
        self.model = nn.Sequential(*layers, nn.ReflectionPad2d(3), nn.Conv2d(width, 3, 7))

    def forward(self, lab: Tensor) -> Tensor:
        """Scaled Lab to the same. Because of the tanh, a zero residual is not the identity."""
        return torch.tanh(lab + self.model(lab))

    def translate_rgb(self, image: Tensor) -> Tensor:
        """Return the paper's own output for an RGB `image`."""
        return lab_to_rgb(self(rgb_to_lab(image)))

    def predict_frame(self, image: Tensor, context: Tensor, keyframe: Tensor, plate: Tensor) -> FramePrediction:
        height, width = image.shape[2:]
        reduced = F.avg_pool2d(image, self.reduction)
        affine_size = [height // AFFINE_STRIDE, width // AFFINE_STRIDE]
        residual = fit_residual(reduced, self.translate_rgb(reduced), affine_size)
        matte = F.interpolate(residual.matte, size=(height, width), mode="bilinear")
        return FramePrediction(residual._replace(matte=matte), 0 * F.avg_pool2d(matte, PLATE_STRIDE))

    def get_metadata(self) -> dict[str, str]:
        return {"reduction": str(self.reduction)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], state_dict: Mapping[str, Tensor]) -> Self:
        return cls(len(state_dict["model.1.bias"]), int(metadata["reduction"]))

    @classmethod
    def from_recipe(cls, width: int, image_size: tuple[int, int]) -> Self:
        return cls(width, 2 if image_size[0] <= MAX_HALF_SIZE_WIDTH else 1)


class Critic(nn.Module):
    """Two PatchGANs, one at half the size. Returns one score per image."""

    def __init__(self, width: int = PAPER_WIDTH) -> None:
        super().__init__()
        self.scales = nn.ModuleList(_create_patch_critic(width) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        half = F.avg_pool2d(images, 3, 2, 1, count_include_pad=False)
        scores = [
            scale(tensor).float().mean((1, 2, 3)) for scale, tensor in zip(self.scales, (images, half), strict=True)
        ]
        return torch.stack(scores).mean(0)


def _create_patch_critic(width: int) -> nn.Sequential:
    layers = [nn.Conv2d(3, width, 4, 2, 2), nn.LeakyReLU(0.2)]
    for channels, stride in ((width, 2), (2 * width, 2), (4 * width, 1)):
        layers += [
            nn.Conv2d(channels, 2 * channels, 4, stride, 2),
            _create_norm(2 * channels, affine=True),
            nn.LeakyReLU(0.2),
        ]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, 1, 2))


def _create_norm(width: int, *, affine: bool = False) -> nn.Module:
    return nn.InstanceNorm2d(width, affine=affine)


def _create_activation(width: int) -> tuple[nn.Module, nn.Module]:
    return _create_norm(width), nn.ReLU()
