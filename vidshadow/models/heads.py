"""The frame U-Net's heads for the object mask and for blending with the color of lit surfaces."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vidshadow.models.color import rgb_to_ycbcr
from vidshadow.models.layers import downsample_2x, upsample_2x
from vidshadow.models.residual import MIN_CHROMA_DEPTH

REFERENCE_COUNT = 3
BLEND_INPUT_CHANNELS = 46
ATTENTION_WIDTH = 16
ATTENTION_RADIUS_PATCHES = 4
"""The standard deviation of the attention's Gaussian prior on distance."""


class ObjectHead(nn.Module):
    """Predicts the object mask at stride 2, and how strongly it suppresses the matte.

    The caller applies `detail` together with the matte's convolution: a CPU computes eight output channels at once.

    The strength is predicted per position, because a shadow on a face is to be removed and one on a shoe is not.
    """

    def __init__(self) -> None:
        super().__init__()
        self.from16, self.from8 = nn.Conv2d(96, 16, 1), nn.Conv2d(48, 16, 1)
        self.from4, self.mix4 = nn.Conv2d(32, 16, 1), nn.Conv2d(16, 16, 3, padding=1)
        self.logit, self.detail = nn.Conv2d(16, 1, 1), nn.Conv2d(16, 1, 3, padding=1)
        self.suppression = nn.Conv2d(96, 1, 1)
        nn.init.constant_(self.logit.get_parameter("bias"), -2)

    def forward(self, at16: Tensor, at8: Tensor, at4: Tensor, detail: Tensor) -> tuple[Tensor, Tensor]:
        """Return the object logit and the amount to subtract from the matte's logit, both (B, 1, H / 2, W / 2)."""
        hidden = upsample_2x(upsample_2x(self.from16(at16)) + self.from8(at8)) + self.from4(at4)
        hidden = hidden + self.mix4(hidden.relu())
        logit = upsample_2x(self.logit(hidden.relu()).float()) + detail
        strength = F.interpolate(4 * self.suppression(at16).float().sigmoid(), scale_factor=8, mode="bilinear")
        # Detached, so that only the object labels train the mask.
        return logit, strength * F.softplus(logit.detach())


class ReferenceBlend(nn.Module):
    """Blends the relit color with smooth reference colors, where the shadow's own signal is too weak to trust.

    The references are the nearest lit color, the lit color of similar surfaces (found by attention), and the local
    mean of the relit color. Adding `weight * reference` to the offset and subtracting `weight` from the depth makes
    the residual's formula their weighted mean.
    """

    def __init__(self) -> None:
        super().__init__()
        self.query_key = nn.Conv2d(96, 2 * ATTENTION_WIDTH, 1)
        self.hidden = nn.Conv2d(BLEND_INPUT_CHANNELS + 4 * REFERENCE_COUNT, 24, 1)
        self.weight_logits = nn.Conv2d(24, REFERENCE_COUNT + 1, 1)
        nn.init.constant_(self.weight_logits.get_parameter("bias"), -4)

    def forward(
        self,
        at16: Tensor,
        features: Tensor,
        relit: Tensor,
        matte: Tensor,
        lit_sums: Tensor,
        nearest_lit: Tensor,
        depth: Tensor,
        offset: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the blended YCbCr depth and offset. All arguments except `at16` are at stride 4.

        `relit` and `nearest_lit` are RGB. `lit_sums` is the image's RGB times its lit weight, then that weight.
        `depth` has one channel and `offset` three.
        """
        shadow_sums = F.avg_pool2d(downsample_2x(torch.cat([relit, 1 + 0 * matte], 1) * (matte + 0.01)), 3, 1, 1)
        similar_lit = upsample_2x(upsample_2x(self._attend_to_lit_patches(at16, F.avg_pool2d(lit_sums, 4))))
        mean_relit = upsample_2x(shadow_sums[:, :3] / shadow_sums[:, 3:])
        references = [rgb_to_ycbcr(color) for color in (similar_lit, nearest_lit, mean_relit)]
        planes = rgb_to_ycbcr(relit)
        differences = [10 * (reference - planes) for reference in references]
        chroma_distances = [difference[:, 1:].abs().sum(1, keepdim=True) for difference in differences]
        inputs = torch.cat([features, torch.cat(differences + chroma_distances, 1).to(features.dtype)], 1)
        weights = self.weight_logits(self.hidden(inputs).relu()).float().sigmoid()

        luma_weight = weights[:, :1] * depth
        chroma_weights = (weights[:, 1:] * (-MIN_CHROMA_DEPTH / REFERENCE_COUNT)).chunk(REFERENCE_COUNT, 1)
        chroma_depth, chroma_offset = depth, offset[:, 1:]
        for weight, reference in zip(chroma_weights, references, strict=True):
            chroma_depth, chroma_offset = chroma_depth - weight, chroma_offset + weight * reference[:, 1:]
        luma_offset = offset[:, :1] + luma_weight * references[0][:, :1]
        blended_depth = torch.cat([depth - luma_weight, chroma_depth, chroma_depth], 1)
        return blended_depth, torch.cat([luma_offset, chroma_offset], 1)

    def _attend_to_lit_patches(self, at16: Tensor, lit_sums: Tensor) -> Tensor:
        """Return (B, 3, h, w): for each patch, the mean lit RGB of the patches that it attends to."""
        query, key = self.query_key(at16).float().flatten(2).chunk(2, 1)
        rows, columns = (torch.arange(size, device=at16.device).float() for size in at16.shape[2:])
        y, x = (rows[:, None] + 0 * columns).flatten(), (0 * rows[:, None] + columns).flatten()
        prior = ((y[:, None] - y) ** 2 + (x[:, None] - x) ** 2) * (-0.5 / ATTENTION_RADIUS_PATCHES**2)
        lit_sums = lit_sums.flatten(2)
        lit_weight = lit_sums[:, 3:] + 1e-5
        with torch.autocast(at16.device.type, enabled=False):
            scores = query.transpose(1, 2) @ key * ATTENTION_WIDTH**-0.5 + prior + 2 * lit_weight.log()
            colors = (lit_sums[:, :3] / lit_weight) @ scores.softmax(2).transpose(1, 2)
        return colors.unflatten(2, at16.shape[2:])
