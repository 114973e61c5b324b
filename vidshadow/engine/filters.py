"""Fixed filters and resampling for (1, C, H, W) float32 tensors.

Each uses the operator that ONNX Runtime executes fastest: depthwise convolution rather than stride-1 average pooling,
zero padding in `grid_sample`, and multiplication by a mask rather than `where`.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidshadow.models.color import compute_luma
from vidshadow.models.layers import downsample_2x

LOG_OFFSET = 0.05
"""Added before a logarithm or a division, so that noise in dark pixels is no large ratio."""

MAX_DETAIL = 0.02
DETAIL_NOISE_POWER = 3e-5
GAIN_BIN_WIDTH = 0.05
GAIN_BIN_RADIUS = 16


def linear_step(tensor: Tensor, start: float, end: float) -> Tensor:
    """Return 0 at `start` and 1 at `end`, clamped. `start` may be the greater."""
    return ((tensor - start) * (1 / (end - start))).clamp(0.0, 1.0)


def blend_maps(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    return first + (second - first) * weight


def blur_map(tensor: Tensor, size: int) -> Tensor:
    """Return the mean over `size` x `size` windows, with replicated borders."""
    channel_count = int(tensor.shape[1])
    kernel = torch.full((channel_count, 1, size, size), 1 / size**2, device=tensor.device)
    return F.conv2d(F.pad(tensor, [size // 2] * 4, mode="replicate"), kernel, groups=channel_count)


def dilate_map(tensor: Tensor, size: int) -> Tensor:
    return F.max_pool2d(tensor, size, 1, size // 2)


def erode_map(tensor: Tensor, size: int) -> Tensor:
    return -dilate_map(-tensor, size)


def compute_local_range(tensor: Tensor) -> Tensor:
    """Return the morphological gradient over 3 x 3 windows."""
    return dilate_map(tensor, 3) + dilate_map(-tensor, 3)


def downsample_map(tensor: Tensor, factor: int) -> Tensor:
    """Return block means for a `factor` that is a power of 2."""
    for _ in range(factor.bit_length() - 1):
        tensor = downsample_2x(tensor)
    return tensor


def create_pyramid(image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `image` at strides 2, 4 and 8."""
    half = downsample_map(image, 2)
    quarter = downsample_map(half, 2)
    return half, quarter, downsample_map(quarter, 2)


def upsample_map(tensor: Tensor, factor: int) -> Tensor:
    return F.interpolate(tensor, scale_factor=float(factor), mode="bilinear")


def compute_mean(tensor: Tensor) -> Tensor:
    """Return the spatial mean of each channel, (1, C, 1, 1)."""
    return tensor.mean((2, 3), keepdim=True)


def compute_weighted_mean(tensor: Tensor, weight: Tensor) -> Tensor:
    return compute_mean(tensor * weight) / (compute_mean(weight) + 1e-6)


def spread_sums(sums: Tensor) -> Tensor:
    """Blur weighted sums with a heavy-tailed kernel, so that their ratio is that of the nearest weighted pixels."""
    middle = blur_map(downsample_map(sums, 2), 3)
    return blur_map(sums, 3) + upsample_map(middle + 0.2 * blur_map(middle, 7) + 0.01 * compute_mean(middle), 2)


def compute_channel_max(rgb: Tensor) -> Tensor:
    red, green, blue = rgb.split(1, 1)
    return torch.maximum(torch.maximum(red, green), blue)


def encode_log(luma: Tensor) -> Tensor:
    return (luma + LOG_OFFSET).log()


def compute_log_luma(rgb: Tensor) -> Tensor:
    return encode_log(compute_luma(rgb))


def compute_smooth_luma(rgb: Tensor) -> Tensor:
    """Return low-passed luma for registration, which the aliasing of a block mean would bias."""
    return blur_map(compute_luma(rgb), 3)


def compute_relative_difference(first: Tensor, second: Tensor) -> Tensor:
    """Return the largest difference between two RGB images' channels, relative to their mean. One channel."""
    return 2 * compute_channel_max((first - second).abs() / (first + second + 0.16))


def compute_gradients(tensor: Tensor) -> Tensor:
    """Return the central differences of one channel along x and y, per pixel."""
    # A convolution, because TensorRT's fusion pass crashes on differences of slices in Lucas-Kanade.
    taps = torch.arange(-1, 2, device=tensor.device).float()
    horizontal = 0.5 * (1 - taps.abs())[:, None] * taps
    kernels = torch.stack([horizontal, horizontal.T]).view(2, 1, 3, 3)
    return F.conv2d(F.pad(tensor, [1] * 4, mode="replicate"), kernels)


def extract_detail(log_luma: Tensor) -> Tensor:
    """Return a high-pass of `log_luma`, which illumination leaves unchanged. Clamped, so that no one edge dominates."""
    return (log_luma - blur_map(log_luma, 5)).clamp(-MAX_DETAIL, MAX_DETAIL)


def correlate_detail(first: Tensor, second: Tensor) -> Tensor:
    """Return the normalized correlation of two `extract_detail` results. It tends to 1 if both are featureless."""
    energy = compute_mean(first * first) + compute_mean(second * second)
    return (2 * compute_mean(first * second) + DETAIL_NOISE_POWER) / (energy + DETAIL_NOISE_POWER)


def estimate_log_gain(image: Tensor, reference: Tensor) -> Tensor:
    """Return the (1, 3, 1, 1) log gain that maps most of the RGB `reference` to `image`.

    It is the mode of the log ratio. A gain near 1 counts double, so that a large shadow is no change of exposure.
    """
    log_ratio = ((image + 0.02) / (reference + 0.02)).log()
    green = log_ratio[:, 1:2]
    bins = torch.arange(-GAIN_BIN_RADIUS, GAIN_BIN_RADIUS + 1, device=image.device).float().view(1, -1, 1, 1)
    votes = compute_mean((1.5 - (green * (1 / GAIN_BIN_WIDTH) - bins).abs()).relu())
    votes = votes * (1 + linear_step(bins.abs(), 3, 1))
    mode = ((votes * 50).softmax(1) * bins).sum(1, keepdim=True) * GAIN_BIN_WIDTH
    return mode + compute_weighted_mean(log_ratio - mode, linear_step((green - mode).abs(), 0.12, 0.04))


def create_coordinates(like: Tensor) -> Tensor:
    """Return the (1, 2, H, W) x and y of the pixel centers of `like`, where the image spans -1..1."""
    height, width = like.shape[2], like.shape[3]
    x = ((torch.arange(width, device=like.device).float() * 2 + 1) / width - 1).view(1, 1, 1, -1)
    y = ((torch.arange(height, device=like.device).float() * 2 + 1) / height - 1).view(1, 1, -1, 1)
    return torch.cat([x + 0 * y, y + 0 * x], 1)


def get_pixel_size(coordinates: Tensor) -> Tensor:
    """Return the (1, 2, 1, 1) width and height of one pixel of a `create_coordinates` result."""
    return 2 * (coordinates[:, :, :1, :1] + 1)


def sample_map(tensor: Tensor, coordinates: Tensor, mode: str = "bilinear") -> Tensor:
    """Interpolate `tensor` at `coordinates`. Outside the image it is 0."""
    return F.grid_sample(tensor, coordinates.permute(0, 2, 3, 1), mode, "zeros", align_corners=False)


def warp_map(tensor: Tensor, flow: Tensor) -> Tensor:
    """Interpolate `tensor` at each pixel plus `flow`, which is in units of `create_coordinates`. Borders replicate."""
    coordinates = create_coordinates(tensor)
    first_center = coordinates[:, :, :1, :1]
    return sample_map(tensor, torch.minimum(torch.maximum(coordinates + flow, first_center), -first_center))
