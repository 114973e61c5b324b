"""The default generator: a context head for key frames and a U-Net for every frame.

`vidshadow.models.base.ShadowGenerator.predict_frame` describes the inputs. A tensor named `atN` has stride N.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vidshadow.models.base import FramePrediction, ShadowGenerator
from vidshadow.models.grid import CONTEXT_CHANNELS, FEATURE_CHANNELS
from vidshadow.models.heads import ObjectHead, ReferenceBlend
from vidshadow.models.layers import create_conv_block, downsample_2x, encode_log, upsample_2x
from vidshadow.models.residual import (
    MAX_DEPTH,
    Residual,
    convert_rgb_affine,
    logit_to_matte,
    preserve_monochrome,
    relight_planes,
)

HEAD_COUNT = 4
OFFSET_SCALE = 0.05


class UNetOutput(NamedTuple):
    residual: Residual
    matte_logit: Tensor
    object_logit: Tensor


class AttentionBlock(nn.Module):
    """Self-attention over patches, by which a shadowed patch finds the same surface lit anywhere in the image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = (width / HEAD_COUNT) ** -0.5
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.local = nn.Sequential(create_conv_block(width, width), nn.Conv2d(width, width, 1))

    def forward(self, patches: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(patches.flatten(2).transpose(1, 2)))
        query, key, value = qkv.unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        # Written out because at this size torch's fused attention trains several times slower on a CPU.
        attention = (query * self.scale @ key.transpose(2, 3)).softmax(3)
        mixed = self.mix((attention @ value).transpose(1, 2).flatten(2))
        patches = patches + mixed.transpose(1, 2).reshape(patches.shape)
        return patches + self.local(patches)


class ContextHead(nn.Module):
    """Maps the encoder's features and their image to a (B, CONTEXT_CHANNELS, H / 16, W / 16) context."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.feature_projection = nn.Linear(FEATURE_CHANNELS, width)
        self.color_embedding = nn.Conv2d(3, width, 4, stride=4)
        self.body = nn.Sequential(nn.BatchNorm2d(width), nn.GELU(), AttentionBlock(width), AttentionBlock(width))
        self.out = nn.Conv2d(width, CONTEXT_CHANNELS - 1, 1)
        self.paper = nn.Linear(FEATURE_CHANNELS, 1)

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        color = self.color_embedding(encode_log(downsample_2x(downsample_2x(image))))
        hidden = self.body(self.feature_projection(features).permute(0, 3, 1, 2) + color)
        return torch.cat([self.out(hidden), self.paper(features).permute(0, 3, 1, 2)], 1)


class FrameUNet(nn.Module):
    """Maps a frame, its context, its key frame and the plate to a residual and an object mask."""

    def __init__(self) -> None:
        super().__init__()
        block = create_conv_block
        self.stem = nn.Conv2d(3, 16, 4, stride=2, padding=1, bias=False)
        self.stem_plate = nn.Conv2d(4, 16, 1, bias=False)
        self.stem_norm = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU())
        self.down4 = nn.Sequential(block(16, 32, stride=2), block(32, 32))
        self.down8 = block(32, 48, stride=2)
        self.keyframe_difference_conv = nn.Conv2d(6, 48, 1)
        self.mix8 = block(48, 48)
        self.down16 = block(48, 48, stride=2)
        self.mix16 = nn.Sequential(block(48 + CONTEXT_CHANNELS - 1, 96), block(96, 96))
        self.from16, self.up8 = nn.Conv2d(96, 48, 1), nn.Sequential(block(48, 48), block(48, 48))
        self.from8, self.up4 = nn.Conv2d(48, 32, 1), block(32, 32)
        self.from4, self.up2 = nn.Conv2d(32, 16, 1), block(16, 16)
        self.matte = nn.Conv2d(16, 4, 3, padding=1)
        self.lit_weight_conv = nn.Conv2d(32, 1, 1)
        self.affine8 = nn.Sequential(block(48 + 24, 48, 1), block(48, 48), nn.Conv2d(48, 6, 1))
        self.affine4 = nn.Conv2d(32, 6, 1)
        self.affine_refinement = nn.Sequential(block(32 + 14, 32, 1), block(32, 32, 1), nn.Conv2d(32, 6, 1))
        # Last, so that the parameters of a format 1 checkpoint keep their indices.
        self.object_head = ObjectHead()
        self.reference_blend = ReferenceBlend()
        for output_layer in (self.affine8[-1], self.affine4, self.affine_refinement[-1]):
            for parameter in output_layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, image: Tensor, context: Tensor, keyframe: Tensor, plate: Tensor) -> UNetOutput:
        half = downsample_2x(image)
        quarter = downsample_2x(half)
        plate_valid = plate[:, 3:]
        plate_difference = torch.cat([4 * (encode_log(half) - encode_log(plate[:, :3])) * plate_valid, plate_valid], 1)
        keyframe_difference = 4 * (encode_log(downsample_2x(quarter)) - encode_log(keyframe))
        keyframe_difference = torch.cat([keyframe_difference, keyframe_difference.abs()], 1)

        at2 = self.stem_norm(self.stem(encode_log(image)) + self.stem_plate(plate_difference))
        at4 = self.down4(at2)
        at8 = self.mix8(self.down8(at4) + self.keyframe_difference_conv(keyframe_difference))
        at16 = self.mix16(torch.cat([self.down16(at8), context[:, :-1]], 1))
        at8 = self.up8(at8 + upsample_2x(self.from16(at16)))
        at4 = self.up4(at4 + upsample_2x(self.from8(at8)))
        at2 = self.up2(at2 + upsample_2x(self.from4(at4)))
        subpixel_logits, object_detail = _apply_together(at2, self.matte, self.object_head.detail)
        object_logit, suppression = self.object_head(at16, at8, at4, object_detail)
        subpixel_logits = (subpixel_logits - suppression).contiguous()
        matte_logit = F.pixel_shuffle(subpixel_logits, 2)
        matte = logit_to_matte(matte_logit)

        shadow = downsample_2x(subpixel_logits.detach()).mean(1, keepdim=True).sigmoid()
        lit_weight = self.lit_weight_conv(at4).float().sigmoid() * (1 - shadow) ** 4
        lit_sums = torch.cat([quarter * lit_weight, lit_weight], 1)
        contrast, nearest_lit = _compute_contrast(torch.cat([quarter * shadow**4, shadow**4, lit_sums], 1))
        affine = (upsample_2x(self.affine8(torch.cat([at8, contrast], 1))) + self.affine4(at4)).float().contiguous()

        # The refinement sees how the first estimate compares with the lit surroundings and with the plate.
        estimate = relight_planes(quarter, shadow, _logit_to_depth(affine), OFFSET_SCALE * affine[:, 3:])
        estimate = estimate.detach().clamp(0, 1)
        quarter_plate = downsample_2x(plate)
        errors = [
            3 * (upsample_2x(encode_log(nearest_lit)) - encode_log(estimate)),
            6 * (quarter_plate[:, :3] - estimate) * quarter_plate[:, 3:],
        ]
        measurements = torch.cat([*errors, encode_log(quarter), encode_log(estimate), shadow, quarter_plate[:, 3:]], 1)
        features = torch.cat([at4, measurements.to(at4.dtype)], 1)
        refinement = self.affine_refinement(features).float().contiguous()
        rgb_depth = _logit_to_depth(affine + refinement)
        rgb_offset = OFFSET_SCALE * affine[:, 3:] + 0.2 * (1 - rgb_depth) * refinement[:, 3:]

        quarter_matte = downsample_2x(downsample_2x(matte.detach()))
        relit = relight_planes(quarter, quarter_matte, rgb_depth, rgb_offset).clamp(0, 1)
        background_weight = (1 - downsample_2x(object_logit.detach()).sigmoid()) ** 2
        depth, offset = self.reference_blend(
            at16,
            features,
            relit.detach(),
            quarter_matte,
            lit_sums * background_weight,
            upsample_2x(nearest_lit),
            *convert_rgb_affine(relit, rgb_depth, rgb_offset),
        )
        return UNetOutput(Residual(matte, depth, preserve_monochrome(offset, quarter)), matte_logit, object_logit)


class GuidedGenerator(ShadowGenerator):
    architecture = "guided"

    def __init__(self) -> None:
        super().__init__()
        self.head = ContextHead()
        self.unet = FrameUNet()

    def predict_frame(self, image: Tensor, context: Tensor, keyframe: Tensor, plate: Tensor) -> FramePrediction:
        output = self.unet(image, context, keyframe, plate)
        return FramePrediction(output.residual, output.object_logit.sigmoid())


def _apply_together(tensor: Tensor, *layers: nn.Conv2d) -> tuple[Tensor, ...]:
    """Return the float32 output of each of the 3 x 3 `layers`, computed in one convolution."""
    weight, bias = (torch.cat([layer.get_parameter(name) for layer in layers]) for name in ("weight", "bias"))
    output = F.conv2d(tensor.to(weight.dtype), weight, bias, padding=1).float()
    return output.split([layer.out_channels for layer in layers], 1)


def _compute_contrast(weighted_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lit-to-shadow log ratios at four scales, and the nearest lit RGB, at half the input's resolution.

    The 8 channels of `weighted_sums` are RGB times a weight and that weight, first for shadow and then for lit pixels.
    """
    sums = F.avg_pool2d(weighted_sums, 2)
    near = F.avg_pool2d(sums, 3, stride=1, padding=1)
    middle = F.avg_pool2d(F.avg_pool2d(near, 2), 3, stride=1, padding=1)
    far = F.avg_pool2d(middle, 7, stride=1, padding=3)
    overall = sums.mean((2, 3), keepdim=True).expand_as(far)

    def compute_ratio(pooled: Tensor) -> Tensor:
        weights = pooled[:, 3::4] + 1e-3
        shadow, lit = encode_log(pooled[:, :3] / weights[:, :1]), encode_log(pooled[:, 4:7] / weights[:, 1:])
        return torch.cat([2 * (lit - shadow), weights.log() / 3 + 1, shadow[:, 1:2]], 1)

    coarse_ratios = torch.cat([compute_ratio(middle), compute_ratio(far), compute_ratio(overall)], 1)
    nearest = near[:, 4:] + upsample_2x(0.3 * middle[:, 4:] + 0.02 * far[:, 4:])
    return torch.cat([compute_ratio(near), upsample_2x(coarse_ratios)], 1), nearest[:, :3] / (nearest[:, 3:] + 1e-4)


def _logit_to_depth(affine: Tensor) -> Tensor:
    return MAX_DEPTH * affine[:, :3].sigmoid()
