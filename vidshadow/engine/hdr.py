"""An invertible tone mapping between HDR (PQ or HLG, BT.2020) and the SDR that the networks were trained on.

HDR reference white (203 cd/m2, ITU-R BT.2408) maps to about SDR white, and a soft shoulder compresses brighter values.
"""

import torch
from torch import Tensor, nn

from vidshadow.engine.filters import downsample_map, upsample_map
from vidshadow.image import Transfer
from vidshadow.models.color import apply_matrix, compute_luma, rgb_to_ycbcr, ycbcr_to_rgb
from vidshadow.models.grid import AFFINE_STRIDE
from vidshadow.models.residual import Residual, relight_planes

BT2020_TO_BT709 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
BT709_TO_BT2020 = ((0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.0880, 0.8956))
REFERENCE_WHITE_NITS = 203
SDR_GAMMA = 2.4
KNEE = 0.85

# ITU-R BT.2100
PQ_M1, PQ_M2, PQ_C1, PQ_C2, PQ_C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
HLG_A, HLG_B, HLG_C, HLG_GAMMA = 0.17883277, 0.28466892, 0.55991073, 1.2
PEAK_NITS = {"pq": 10000, "hlg": 1000}


class ToneMapper(nn.Module):
    """Maps (B, 3, H, W) RGB in the transfer function `transfer` to SDR. For "sdr" every method is the identity."""

    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self.transfer = transfer

    def forward(self, coded: Tensor) -> Tensor:
        if self.transfer == "sdr":
            return coded
        signal = _raise_to_power(apply_matrix(BT2020_TO_BT709, self._decode_light(coded)), 1 / SDR_GAMMA)
        excess = (signal - KNEE).relu()
        return signal - excess + excess / (1 + excess / (1 - KNEE))

    def convert_residual(self, rgb: Tensor, residual: Residual) -> Residual:
        """Return the residual that does to coded values what `residual` does to their SDR image `rgb`."""
        if self.transfer == "sdr":
            return residual
        # Locally the mapping is a line through two anchors, one darker and one brighter than the shadow.
        shaded = downsample_map(rgb, AFFINE_STRIDE)
        anchors = torch.cat([0.85 * shaded + 0.01, 1.15 * shaded + 0.02])
        relit = ycbcr_to_rgb((rgb_to_ycbcr(anchors) + residual.offset) / (1 - residual.depth))
        dark, bright, relit_dark, relit_bright = rgb_to_ycbcr(self._encode_rgb(torch.cat([anchors, relit]))).split(1)
        transmittance = (((bright - dark)[:, :1] + 1e-4) / ((relit_bright - relit_dark)[:, :1].abs() + 1e-4)).clamp(
            0.1, 2.0
        )
        transmittance = transmittance * (1 - residual.depth) / (1 - residual.depth[:, :1])
        depth, offset = 1 - transmittance, 0.5 * ((relit_dark + relit_bright) * transmittance - dark - bright)

        # Half a shadow is not half the step in coded values, so the matte is solved again from luma.
        parameters = torch.cat([residual.depth[:, :1], residual.offset[:, :1], depth[:, :1], offset[:, :1]], 1)
        sdr_depth, sdr_offset, coded_depth, coded_offset = upsample_map(parameters, AFFINE_STRIDE).split(1, 1)
        luma = compute_luma(rgb)
        before = self._encode_light(_expand_sdr(luma))
        after = self._encode_light(_expand_sdr(relight_planes(luma, residual.matte, sdr_depth, sdr_offset)))
        matte = ((after - before) / (after * coded_depth + coded_offset).clamp(min=1e-3)).clamp(0.0, 1.0)
        return Residual(matte * (residual.matte > 0).float(), depth, offset)

    def _encode_rgb(self, rgb: Tensor) -> Tensor:
        return self._encode_light(apply_matrix(BT709_TO_BT2020, _expand_sdr(rgb)))

    def _decode_light(self, coded: Tensor) -> Tensor:
        """Return display light, with reference white at 1."""
        if self.transfer == "pq":
            root = _raise_to_power(coded, 1 / PQ_M2)
            light = _raise_to_power((root - PQ_C1) / (PQ_C2 - PQ_C3 * root), 1 / PQ_M1)
        else:
            low, high = coded.clamp(max=0.5), coded.clamp(min=0.5)
            scene = low * low / 3 + (((high - HLG_C) / HLG_A).exp() + HLG_B - 1) / 12
            light = _raise_to_power(scene, HLG_GAMMA)
        return light * (PEAK_NITS[self.transfer] / REFERENCE_WHITE_NITS)

    def _encode_light(self, light: Tensor) -> Tensor:
        light = (light * (REFERENCE_WHITE_NITS / PEAK_NITS[self.transfer])).clamp(max=1.0)
        if self.transfer == "pq":
            root = _raise_to_power(light, PQ_M1)
            return _raise_to_power((PQ_C1 + PQ_C2 * root) / (1 + PQ_C3 * root), PQ_M2)
        scene = 12 * _raise_to_power(light, 1 / HLG_GAMMA)
        return 0.5 * scene.clamp(max=1.0).sqrt() + HLG_A * (scene.clamp(min=1.0) - HLG_B).log() + (HLG_C - 0.5)


def _expand_sdr(rgb: Tensor) -> Tensor:
    """Undo the shoulder and the gamma."""
    rgb = rgb.clamp(0.0, 0.99)
    excess = (rgb - KNEE).relu()
    return _raise_to_power(rgb - excess + excess / (1 - excess / (1 - KNEE)), SDR_GAMMA)


def _raise_to_power(base: Tensor, exponent: float) -> Tensor:
    """Return `base ** exponent` for a base clamped above 0. ONNX Runtime's Pow is three times slower than this."""
    return (base.clamp(min=1e-12).log() * exponent).exp()
