"""Synthetic scenes with ground truth, for tests and benchmarks. They share no code or font with the training data.

Images are (H, W, 3) uint8 RGB, masks are (H, W) float32 in 0..1, and `size` is (width, height).
"""

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

WORDS = str.split("the light falls across a page and every line of print keeps its weight while 27 hands pass over it")
# fmt: off
HAND_POLYGON = np.array([
    (-18, 260), (-15, 40), (-34, 8), (-52, -14), (-47, -22), (-24, -6), (-25, -72), (-15, -74), (-11, -28), (-7, -86),
    (4, -86), (4, -28), (14, -78), (24, -75), (17, -22), (33, -56), (41, -50), (28, 6), (17, 42), (24, 260),
])
# fmt: on


def create_paving(size, seed=0, color=(172, 160, 146)):
    """Return an image of 74x40 px paving stones with a noise texture."""
    rng, (width, height) = np.random.default_rng(seed), size
    y, x = np.mgrid[:height, :width]
    x = x + y // 40 % 2 * 37
    stones = rng.normal(1, 0.035, (height // 40 + 1, width // 74 + 2))[y // 40, x // 74]
    texture = sum(cv2.GaussianBlur(rng.normal(0, std, y.shape), (0, 0), blur) for std, blur in ((0.1, 0.8), (0.3, 5)))
    joints = cv2.GaussianBlur(np.where((y % 40 < 2) | (x % 74 < 2), 0.65, 1), (0, 0), 0.7)
    return (((stones + texture) * joints)[..., None] * color).clip(0, 255).astype(np.uint8)


def create_page(size, seed=0):
    """Return an image of printed text. A higher `seed` also gives a smaller font."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", size, (226, 224, 216))
    draw, line_height = ImageDraw.Draw(image), size[1] // (22 + 4 * seed)
    for y in range(2 * line_height, size[1] - 2 * line_height, line_height):
        if rng.random() < 0.85:
            line = " ".join(rng.choice(WORDS, rng.integers(18, 30)))
            draw.text((size[0] // 14, y), line, (35, 35, 38), ImageFont.load_default(line_height * 0.7))
    return np.array(image)


def create_whiteboard(size, seed=0):
    """Return an image of a whiteboard with text and lines in four colors."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", size, (212, 217, 220))
    draw, unit = ImageDraw.Draw(image), size[1] // 9
    for row, color in enumerate([(20, 40, 150), (170, 30, 30), (20, 20, 20), (20, 110, 60)]):
        text = " ".join(rng.choice(WORDS, 4))
        draw.text((unit, unit * (1 + 1.9 * row)), text, color, ImageFont.load_default(unit * 0.8))
        points = rng.uniform((size[0] * 0.65, unit), np.array(size) - unit, (3, 2))
        draw.line(list(map(tuple, points)), color, unit // 14)
    return np.array(image)


def create_hand_mask(size, position, blur=3.0):
    """Return the mask of a hand and forearm.

    `position` is the palm's (x, y) as fractions of `size`. `blur` is the Gaussian sigma in pixels at a height of 360.
    """
    scale, rotation = size[1] / 300, np.array([[0.9, -0.44], [0.44, 0.9]])
    mask = np.zeros(size[::-1], np.uint8)
    vertices = (HAND_POLYGON @ rotation * scale + np.multiply(position, size)) * 16
    cv2.fillPoly(mask, [vertices.astype(np.int32)], 255, cv2.LINE_AA, 4)
    return cv2.GaussianBlur(mask / np.float32(255), (0, 0), blur * size[1] / 360)


def apply_shadow(lit, mask, ambient=(0.2, 0.22, 0.27)):
    """Return `lit` attenuated in linear light, to the `ambient` fraction per channel where `mask` is 1."""
    transmittance = 1 - mask[..., None] * (1 - np.float32(ambient))
    return (lit * transmittance ** np.float32(1 / 2.2) + 0.5).astype(np.uint8)


def add_noise(image, rng, std=1.5):
    """Return `image` with Gaussian luma noise of `std` 8-bit levels."""
    noise = std * rng.standard_normal((*image.shape[:2], 1), np.float32)
    return (image + noise + 0.5).clip(0, 255).astype(np.uint8)


def compute_luma(image):
    return cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY)


def compute_removal_ratio(shaded, output, lit, mask):
    """Return 1 - (luma error of `output`) / (luma error of `shaded`) against `lit`, where `mask` exceeds 0.2."""
    output_error, input_error = (
        np.abs(compute_luma(image) - compute_luma(lit))[mask > 0.2].mean() for image in (output, shaded)
    )
    return 1 - output_error / input_error
