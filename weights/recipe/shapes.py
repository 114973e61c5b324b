"""Masks of synthetic shadows and occluders. Each is (H, W) float32: 1 in the umbra and 0 in the light."""

import cv2
import numpy as np
from numpy.random import Generator as Random

Size = tuple[int, int]
"""Width and height."""

Point = tuple[float, float]
"""x and y."""


def sample_log_uniform(rng: Random, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def dilate_mask(mask: np.ndarray, kernel_size: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((kernel_size, kernel_size))) > 0


def create_noise(rng: Random, size: Size, cell_height: float, aspect: float = 1) -> np.ndarray:
    """Return smooth noise of about unit variance, whose cells are `aspect` times as wide as they are high."""
    grid_shape = int(size[1] / cell_height) + 2, int(size[0] / cell_height / aspect) + 2
    return cv2.resize(rng.standard_normal(grid_shape, np.float32), size, interpolation=cv2.INTER_CUBIC)


def warp_randomly(
    rng: Random, mask: np.ndarray, size: Size, center: Point, length: float, min_foreshortening: float = 0.14
) -> np.ndarray:
    """Return `mask` rotated and foreshortened at random, about `length` pixels long and centered on `center`."""
    scale = length / max(mask.shape)
    if scale < 0.6:
        mask, scale = cv2.resize(mask, None, fx=scale * 1.5, fy=scale * 1.5, interpolation=cv2.INTER_AREA), 1 / 1.5
    angle = rng.uniform(0, 2 * np.pi)
    linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear[1] *= sample_log_uniform(rng, min_foreshortening, 1)
    translation = np.array(center) - linear @ np.array(mask.shape[::-1]) / 2
    return cv2.warpAffine(mask, np.column_stack([linear, translation]), size)


def foreshorten_mask(mask: np.ndarray, row: float, scale: float) -> np.ndarray:
    """Return `mask` scaled vertically by `scale` around `row`, as on distant ground."""
    band = cv2.resize(mask, None, fx=1, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.warpAffine(band, np.array([[1, 0, 0], [0, 1, row * (1 - scale)]]), mask.shape[::-1])


def draw_foliage(rng: Random, size: Size, center: Point) -> np.ndarray:
    aspect, cell_height = sample_log_uniform(rng, 1, 8), sample_log_uniform(rng, 1.5, 9)
    y, x = np.ogrid[: size[1], : size[0]]
    crown = 2.2 - 3 * np.hypot(x - center[0], (y - center[1]) * aspect**0.7) / rng.uniform(30, 180)
    leaves = 0.7 * (create_noise(rng, size, cell_height, aspect) + create_noise(rng, size, cell_height * 3, aspect))
    return ((crown.clip(None, rng.uniform(0.3, 2)) + leaves) * rng.uniform(1.5, 5)).clip(0, 1).astype(np.float32)


def draw_structure(rng: Random, size: Size, center: Point) -> np.ndarray:
    """Return the shadow of a pole, a railing or a building."""
    canvas = np.zeros(size[::-1], np.uint8)
    angle = rng.uniform(0, np.pi)
    tangent = np.array([np.cos(angle), np.sin(angle) * rng.uniform(0.3, 1)])
    normal = np.array([-tangent[1], tangent[0]]) / np.hypot(*tangent)
    if rng.random() < 0.5:
        width, length = sample_log_uniform(rng, 2, 14), rng.uniform(50, 300)
        for bar_index in range(rng.choice([1, 1, 2, 6])):
            midpoint = center + normal * bar_index * width * 4
            endpoints = np.array([midpoint - tangent * length, midpoint + tangent * length])
            cv2.polylines(canvas, [endpoints.astype(np.int32)], False, 255, int(width), cv2.LINE_AA)
    else:
        positions = np.repeat(np.sort(np.append(rng.uniform(-200, 200, rng.integers(4)), [-500, 500])), 2)[1:-1]
        heights = np.repeat(rng.uniform(-25, 25, len(positions) // 2), 2)
        outline = np.array([*zip(positions, heights, strict=True), (500, 600), (-500, 600)])
        vertices = center + outline[:, :1] * tangent + outline[:, 1:] * normal * rng.choice([-1, 1])
        cv2.fillPoly(canvas, [vertices.astype(np.int32)], 255, cv2.LINE_AA)
    return canvas / np.float32(255)


def draw_half_plane(rng: Random, size: Size) -> np.ndarray:
    angle, (x, y) = rng.uniform(0, 2 * np.pi), rng.uniform(0.2, 0.8, 2) * size
    rows, columns = np.ogrid[: size[1], : size[0]]
    return ((columns - x) * np.cos(angle) + (rows - y) * np.sin(angle)).clip(0, 1).astype(np.float32)


def draw_hand(rng: Random) -> np.ndarray:
    """Return a forearm and hand with the palm at the center, sometimes holding a pen or a phone."""
    canvas = np.zeros((600, 600), np.uint8)
    cv2.line(canvas, (300, 300), (300 + int(rng.integers(-40, 40)), 640), 255, int(rng.integers(38, 56)))
    cv2.ellipse(canvas, (300, 295), (34, 42), 0, 0, 360, 255, -1)
    finger_angle = rng.uniform(0.12, 0.4)
    for position in (-4, -1.5, -0.5, 0.5, 1.5):
        length, angle = rng.choice([rng.uniform(80, 105), rng.uniform(45, 60)], p=[0.7, 0.3]), position * finger_angle
        tip = (int(300 + position * 7 + length * np.sin(angle)), int(290 - length * np.cos(angle)))
        cv2.line(canvas, (int(300 + max(position, -1.5) * 15), 290), tip, 255, 15)
    if (random_value := rng.random()) < 0.25:
        cv2.line(canvas, (320, 290), (int(rng.integers(200, 300)), 160), 255, 6)
    elif random_value < 0.45:
        cv2.rectangle(canvas, (262, 170), (338, 310), 255, -1)
    return canvas / np.float32(255)


def draw_legged_figure(rng: Random) -> np.ndarray:
    """Return a body on two to four thin legs, seen from the side."""
    canvas = np.zeros((200, 140), np.uint8)
    hip, thickness = (70, int(rng.integers(70, 120))), int(rng.integers(5, 16))
    cv2.ellipse(canvas, (70, hip[1] // 2), (int(rng.integers(8, 45)), hip[1] // 2 + 6), 0, 0, 360, 255, -1)
    for foot_x in rng.integers(15, 125, rng.integers(2, 5)):
        cv2.line(canvas, hip, (int(foot_x), int(rng.integers(184, 198))), 255, thickness)
    return canvas / np.float32(255)


def draw_trunk(rng: Random) -> np.ndarray:
    """Return a pole or a tree trunk that may widen at its base."""
    half_width, rows = max(2, 40 * rng.random() ** 1.5), np.linspace(0, 1, 224)
    profile = half_width * (1 + rng.uniform(0, 0.6) * rows**8 + 0.03 * create_noise(rng, (1, 224), 25)[:, 0])
    profile *= ((1 - rows) * 900 / half_width + 0.3).clip(0, 1)
    columns = np.abs(np.arange(-int(profile.max()) - 1, int(profile.max()) + 2))
    return (profile[:, None] - columns).clip(0, 1).astype(np.float32)


def blur_widely(mask: np.ndarray, sigma: float) -> np.ndarray:
    """Return the Gaussian blur of `mask` for a `sigma` of at least 4, computed at a quarter of the size."""
    small = cv2.GaussianBlur(cv2.resize(mask, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA), (0, 0), sigma / 4)
    return cv2.resize(small, mask.shape[::-1])


def add_penumbra(rng: Random, mask: np.ndarray, max_sigma: float) -> np.ndarray:
    """Blur `mask` by a sigma that varies over the image. The larger `max_sigma` is, the less often it stays sharp."""
    if rng.random() < 0.6 / max_sigma**0.7:
        return mask
    sigma = sample_log_uniform(rng, 0.4, max_sigma)
    narrow = cv2.GaussianBlur(mask, (0, 0), sigma)
    wide = cv2.GaussianBlur(narrow, (0, 0), sigma * rng.uniform(0.3, 1.6))
    blend_weight = (0.5 + 0.5 * create_noise(rng, mask.shape[::-1], 150)).clip(0, 1)
    return (narrow + (wide - narrow) * blend_weight).clip(0, 1)
