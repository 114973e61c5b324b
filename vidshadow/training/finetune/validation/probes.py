"""Draws pedestrians and cars into a held-out frame, so that damage to them can be measured against exact masks.

Training never sees these shapes.
"""

from typing import NamedTuple

import cv2
import numpy as np

from vidshadow.training.batch import to_uint8
from vidshadow.training.finetune.imaging import erode_mask, to_float

PROBE_COUNT = 4
SUPERSAMPLING = 4
CONTACT_HEIGHT_FRACTION = 0.2

DARK_COLORS = ((28, 28, 30), (30, 36, 58), (52, 52, 56), (58, 44, 34), (44, 58, 84), (70, 72, 76))
LIGHT_COLORS = ((150, 40, 36), (60, 96, 150), (190, 190, 185), (70, 100, 66))
SKIN_COLORS = ((196, 150, 124), (120, 82, 62))

Color = tuple[int, int, int]
Polygon = tuple[Color, list[tuple[float, float]]]
"""Vertices are in units of the object's height, with the origin at its ground contact and y pointing up."""


class ProbeImage(NamedTuple):
    image: np.ndarray
    """(H, W, 3) uint8."""
    object_mask: np.ndarray
    """(H, W) bool: the probes' interior."""
    contact_mask: np.ndarray
    """The lowest CONTACT_HEIGHT_FRACTION of each probe: shoes and tires."""


def insert_probes(rng: np.random.Generator, image: np.ndarray, lit_mask: np.ndarray) -> ProbeImage:
    """Return the uint8 `image` with PROBE_COUNT objects that stand on pixels of `lit_mask` and cast shadows."""
    height, width = lit_mask.shape
    canvas, contact_mask = (
        np.zeros((height * SUPERSAMPLING, width * SUPERSAMPLING, 4), np.uint8),
        np.zeros_like(lit_mask),
    )
    shadow = np.zeros(canvas.shape[:2], np.uint8)
    shadow_direction = np.array([rng.choice([-1, 1]) * rng.uniform(0.5, 1), rng.uniform(-0.3, 0.3)])
    for index, columns in enumerate(np.array_split(np.arange(width), PROBE_COUNT)):
        is_car = index == rng.integers(PROBE_COUNT)
        scale = min(height, width) * (rng.uniform(0.13, 0.2) if is_car else rng.uniform(0.25, 0.42))
        rows = np.arange(int(scale), height - 2)
        probabilities = lit_mask[np.ix_(rows, columns)].ravel() + 1e-3
        row, column = divmod(rng.choice(len(probabilities), p=probabilities / probabilities.sum()), len(columns))
        origin = np.array([columns[column], rows[row]])
        footprint = np.zeros(lit_mask.shape, np.uint8)
        for color, vertices in _create_car(rng) if is_car else _create_pedestrian(rng):
            x, y = np.array(vertices).T * scale
            outline = origin + np.column_stack([x, -y])
            shadow_outline = origin + np.column_stack([x, 0 * y]) + y[:, None] * shadow_direction
            cv2.fillPoly(canvas, [(outline * SUPERSAMPLING).astype(np.int32)], (*color, 255))
            cv2.fillPoly(shadow, [(shadow_outline * SUPERSAMPLING).astype(np.int32)], (255,))
            cv2.fillPoly(footprint, [outline.astype(np.int32)], (1,))
        contact_mask |= (footprint > 0) & (np.arange(height) >= origin[1] - CONTACT_HEIGHT_FRACTION * scale)[:, None]
    layer, shadow = (
        cv2.GaussianBlur(to_float(cv2.resize(array, (width, height), interpolation=cv2.INTER_AREA)), (0, 0), sigma)
        for array, sigma in ((canvas, 0.5), (shadow, 0.9))
    )
    folds = cv2.GaussianBlur(rng.normal(1, 0.5, (height, width)).astype(np.float32), (0, 0), 1, sigmaY=2.5)
    shadowed = to_float(image) * (1 - shadow[..., None] * np.array([0.55, 0.52, 0.45], np.float32))
    composite = shadowed * (1 - layer[..., 3:]) + layer[..., :3] * folds[..., None]
    object_mask = erode_mask(layer[..., 3] > 0.5, 1)
    return ProbeImage(to_uint8(composite), object_mask, contact_mask & object_mask)


def _choose_color(rng: np.random.Generator, colors: tuple[Color, ...]) -> Color:
    return colors[rng.integers(len(colors))]


def _create_ellipse(x: float, y: float, radius_x: float, radius_y: float) -> list[tuple[float, float]]:
    return [(x + radius_x * np.cos(angle), y + radius_y * np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 16)]


def _create_pedestrian(rng: np.random.Generator) -> list[Polygon]:
    trousers, shoes, hair = (_choose_color(rng, DARK_COLORS) for _ in range(3))
    jacket, skin = _choose_color(rng, DARK_COLORS + LIGHT_COLORS), _choose_color(rng, SKIN_COLORS)
    polygons: list[Polygon] = []
    for side in (-1, 1):
        foot, hand = side * rng.uniform(0.05, 0.18), side * rng.uniform(0.14, 0.2)
        polygons += [
            (trousers, [(0, 0.52), (side * 0.11, 0.52), (foot + side * 0.04, 0.04), (foot - side * 0.04, 0.04)]),
            (shoes, _create_ellipse(foot + 0.02, 0.035, 0.075, 0.035)),
            (jacket, [(side * 0.06, 0.83), (side * 0.14, 0.81), (hand + side * 0.03, 0.5), (hand - side * 0.03, 0.5)]),
            (skin, _create_ellipse(hand, 0.47, 0.028, 0.04)),
        ]
    torso = [(-0.11, 0.5), (0.11, 0.5), (0.12, 0.82), (0, 0.86), (-0.12, 0.82)]
    head = [(hair, _create_ellipse(0, 0.94, 0.058, 0.06)), (skin, _create_ellipse(0.01, 0.91, 0.048, 0.06))]
    return [*polygons, (jacket, torso), *head]


def _create_car(rng: np.random.Generator) -> list[Polygon]:
    body = [(-1.4, 0.15), (1.4, 0.15), (1.38, 0.52), (0.8, 0.64), (0.4, 1), (-0.7, 1), (-1.1, 0.66), (-1.4, 0.6)]
    windows = [(-0.92, 0.66), (0.64, 0.66), (0.34, 0.93), (-0.64, 0.93)]
    polygons: list[Polygon] = [(_choose_color(rng, DARK_COLORS + LIGHT_COLORS), body), ((86, 102, 116), windows)]
    for x in (-0.85, 0.85):
        polygons += [((22, 22, 24), _create_ellipse(x, 0.23, 0.23, 0.23))]
        polygons += [((150, 152, 156), _create_ellipse(x, 0.23, 0.1, 0.1))]
    return polygons
