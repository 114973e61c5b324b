"""Renders a time-lapse of a yard with exact ground truth. Buildings and trees shadow part of every frame."""

import cv2
import numpy as np
import synthetic_scenes

SKY_LIGHT = (0.13, 0.17, 0.27)
"""The fraction of linear light that remains in a shadow."""

BUILDINGS = (((0.0, -0.1, 0.42, 0.0), 0.75), ((0.6, -0.1, 1.05, 0.0), 0.55), ((-0.15, 0.3, 0.0, 0.6), 0.5))
"""Footprint (left, top, right, bottom) as fractions of the image's size, and height as a fraction of its height."""

TREES = ((0.52, 0.35), (0.15, 0.7), (0.85, 0.62))


def create_yard(size):
    """Return the fully lit (H, W, 3) uint8 scene: paving, a lawn, and asphalt with markings."""
    (width, height), rng = size, np.random.default_rng(1)
    yard = synthetic_scenes.create_paving(size, 1, (176, 150, 128)).astype(np.float32)
    grain = cv2.GaussianBlur(rng.normal(1, 0.3, (height, width)), (0, 0), 0.8)[..., None]
    lawn, asphalt = np.s_[: height * 2 // 5, width * 3 // 5 :], np.s_[height * 3 // 5 :]
    yard[lawn], yard[asphalt] = (grain**1.5 * (96, 132, 58))[lawn], (grain * (118, 116, 114))[asphalt]
    for x in range(width // 12, width, width // 6):
        cv2.line(yard, (x, height * 2 // 3), (x - width // 30, height), (225, 222, 205), max(width // 150, 1))
    return yard.clip(0, 255).astype(np.uint8)


def create_shadow_mask(size, day_fraction, length_scale=1):
    """Return the shadows' (H, W) coverage at `day_fraction` in 0..1, as the sun crosses 120 degrees of azimuth."""
    azimuth, rng = np.radians(120 * day_fraction - 60), np.random.default_rng(2)
    length = length_scale * size[1] * (0.8 + 0.5 * abs(np.sin(azimuth)))
    direction, mask = length * np.array([np.sin(azimuth), np.cos(azimuth)]), np.zeros(size[::-1], np.uint8)
    for (left, top, right, bottom), height in BUILDINGS:
        corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) * size
        outline = cv2.convexHull(np.vstack([corners, corners + height * direction]).astype(np.int32))
        cv2.fillPoly(mask, [outline], 255, cv2.LINE_AA)
    for position in TREES:
        for offset in rng.normal(0, 0.055 * size[1], (22, 2)):
            center = np.multiply(position, size) + 0.3 * direction + offset
            cv2.circle(mask, center.astype(int).tolist(), int(rng.uniform(0.015, 0.04) * size[1]), 255, cv2.FILLED)
    return cv2.GaussianBlur(mask / np.float32(255), (0, 0), size[1] / 180)


def render_timelapse(size, frame_count, length_scale=1, seed=0):
    """Return `frame_count` uint8 frames of one day, and their ground truth. `length_scale` sets the season."""
    yard, rng = create_yard(size), np.random.default_rng(seed)
    masks = (create_shadow_mask(size, fraction, length_scale) for fraction in np.linspace(0, 1, frame_count))
    return [
        synthetic_scenes.add_noise(synthetic_scenes.apply_shadow(yard, mask, SKY_LIGHT), rng) for mask in masks
    ], yard
