"""Building blocks that the guided generator's modules share."""

from torch import Tensor, nn
from torch.nn import functional as F

LOG_BIAS = 0.04


def encode_log(image: Tensor) -> Tensor:
    """Return the log of `image`, in which a shadow subtracts about the same amount on any surface."""
    return (image + LOG_BIAS).log() + 1


def upsample_2x(tensor: Tensor) -> Tensor:
    return F.interpolate(tensor, scale_factor=2, mode="bilinear")


def downsample_2x(tensor: Tensor) -> Tensor:
    """Return 2 x 2 block means. In ONNX Runtime, bilinear halving is four times faster than pooling."""
    return F.interpolate(tensor, scale_factor=0.5, mode="bilinear")


def create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())
