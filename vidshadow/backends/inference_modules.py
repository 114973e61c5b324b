"""The context network as a GPU compiles it, and the conversion of a network to FP16."""

from pathlib import Path

import torch
from torch import Tensor, nn

from vidshadow.engine.hdr import ToneMapper
from vidshadow.image import Transfer
from vidshadow.models.dinov2 import Dinov2Encoder
from vidshadow.models.weights import get_context_weights, load_generator


class ContextNet(nn.Module):
    """Maps (B, 3, H, W) working images in the transfer function `transfer` to their contexts."""

    def __init__(self, encoder_checkpoint: Path, weights: Path, transfer: Transfer = "sdr") -> None:
        super().__init__()
        self.tone_mapper = ToneMapper(transfer)
        self.encoder = Dinov2Encoder(encoder_checkpoint)
        self.head = load_generator(get_context_weights(weights)).get_submodule("head")
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor]:
        rgb = self.tone_mapper(images)
        return (self.head(self.encoder(rgb), rgb).float(),)


def convert_to_fp16(network: nn.Module) -> nn.Module:
    """Convert the learned layers to FP16 in place. Logarithms, ratios, statistics and fixed filters stay FP32.

    The casts are explicit because TensorRT takes each operator's precision from the graph.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.BatchNorm2d):
            layer.half().register_forward_pre_hook(lambda _, inputs: inputs[0].to(torch.float16))
        elif isinstance(layer, nn.InstanceNorm2d | nn.LayerNorm):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return network.requires_grad_(False).eval()
