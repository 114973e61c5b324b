"""Simulates a camera's tone curve, optics, noise and video compression."""

from dataclasses import dataclass
from typing import Any, Self

import av
import cv2
import numpy as np
from numpy.random import Generator as Random

from recipe.shapes import create_noise, sample_log_uniform
from vidshadow.training.batch import to_uint8


@dataclass(frozen=True)
class CameraSimulator:
    gain: np.ndarray
    gamma: float
    contrast: float
    black_level: np.ndarray
    saturation: float
    blur_sigma: float
    motion_blur_kernel: np.ndarray | None
    sharpening: float
    noise_std: float
    quantizer: int
    """H.264's QP, or 0 for no compression."""

    @classmethod
    def sample_random(cls, rng: Random, variation: float) -> Self:
        """`variation` is about 1 for ordinary footage, and higher for night or stage light."""
        is_monochrome = rng.random() < 0.02 * variation
        is_graded = rng.random() < 0.35 * variation and not is_monochrome
        return cls(
            gain=np.exp(variation * (rng.normal(0, 0.035, 3) + rng.normal(-0.02, 0.13))).astype(np.float32),
            gamma=float(np.exp(rng.normal(0, 0.12 * variation))),
            contrast=rng.uniform(0, 0.8) * is_graded,
            black_level=(rng.uniform(-0.04, 0.05) * variation + rng.normal(0, 0.025, 3) * is_graded).astype(np.float32),
            saturation=0 if is_monochrome else float(np.exp(rng.normal(0, 0.18 * variation))),
            blur_sigma=rng.uniform(0.4, 1.3) if rng.random() < 0.3 * variation else 0,
            motion_blur_kernel=create_motion_blur_kernel(rng) if rng.random() < 0.1 * variation else None,
            sharpening=rng.uniform(0, 0.8) if rng.random() < 0.3 * variation else 0,
            noise_std=sample_log_uniform(rng, 0.001, 0.012),
            quantizer=int(rng.integers(20, 36)) if rng.random() < 0.7 * variation else 0,
        )

    def expose_image(self, image: np.ndarray) -> np.ndarray:
        """Apply the deterministic part: color, tone curve, blur and sharpening."""
        matrix = self.saturation * np.eye(3) + (1 - self.saturation) * np.array([0.3, 0.59, 0.11])
        image = cv2.pow(cv2.transform(image, matrix * self.gain).clip(1e-4, 1), self.gamma)
        if self.contrast:
            image += self.contrast * image * (1 - image) * (2 * image - 1)
        image = self.blur_image(
            cv2.transform(image, np.column_stack([np.diag(1 - self.black_level), self.black_level]))
        )
        if self.sharpening:
            image = image + self.sharpening * (image - cv2.GaussianBlur(image, (0, 0), 1.2))
        return image.clip(0, 1)

    def blur_image(self, image: np.ndarray) -> np.ndarray:
        if self.motion_blur_kernel is not None:
            image = cv2.filter2D(image, -1, self.motion_blur_kernel).reshape(image.shape)
        return cv2.GaussianBlur(image, (0, 0), self.blur_sigma).reshape(image.shape) if self.blur_sigma else image

    def record_image(self, rng: Random, image: np.ndarray) -> np.ndarray:
        """Add sensor noise and compression artifacts."""
        size = image.shape[1], image.shape[0]
        image = image + self.noise_std * rng.standard_normal((*image.shape[:2], 1), np.float32)
        if not self.quantizer:
            return to_uint8(image) / np.float32(255)
        if self.saturation:
            # Predicted frames keep chroma from earlier ones, which one intra frame does not show.
            planes = cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)
            chroma = cv2.GaussianBlur(np.ascontiguousarray(planes[..., 1:]), (0, 0), sample_log_uniform(rng, 0.3, 2.5))
            chroma_noise = np.dstack([create_noise(rng, size, sample_log_uniform(rng, 4, 24)) for _ in range(2)])
            planes[..., 1:] = chroma + rng.uniform(0, 0.006) * chroma_noise
            image = cv2.cvtColor(planes, cv2.COLOR_YCrCb2RGB)
        scale = sample_log_uniform(rng, 0.8, 1.8)
        coded = cv2.resize(
            to_uint8(image), [2 * round(side * scale / 2) for side in size], interpolation=cv2.INTER_CUBIC
        )
        decoded = _round_trip_h264(coded, self.quantizer)
        interpolation = cv2.INTER_AREA if scale > 1 else cv2.INTER_LINEAR
        return cv2.resize(decoded, size, interpolation=interpolation) / np.float32(255)


def _round_trip_h264(image: np.ndarray, quantizer: int) -> np.ndarray:
    """Encode and decode uint8 RGB as one 4:2:0 intra frame."""
    encoder: Any = av.CodecContext.create("libx264", "w")
    decoder: Any = av.CodecContext.create("h264", "r")
    encoder.height, encoder.width = image.shape[:2]
    encoder.pix_fmt, encoder.options = "yuv420p", {"qp": str(quantizer), "preset": "superfast"}
    encoder.thread_count = decoder.thread_count = 1
    # OpenCV's conversions are unbiased, while swscale's fast ones darken by about a level.
    frame = av.VideoFrame.from_ndarray(cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420), "yuv420p")
    packets = [*encoder.encode(frame), *encoder.encode(None), None]
    (decoded,) = [frame for packet in packets for frame in decoder.decode(packet)]
    return cv2.cvtColor(decoded.to_ndarray(), cv2.COLOR_YUV2RGB_I420)


def create_motion_blur_kernel(rng: Random) -> np.ndarray:
    kernel, endpoint = np.zeros((9, 9), np.float32), rng.integers(-4, 5, 2)
    cv2.line(kernel, (4 - endpoint).tolist(), (4 + endpoint).tolist(), 1)
    return kernel / kernel.sum()
