"""Color matrices, orientations and transfer functions, against the values in their standards."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from vidshadow.image import ColorSpec, Orientation


@pytest.mark.parametrize(
    ("color", "codes"),
    [
        # Pure red, from the standards' own tables.
        (ColorSpec(8, (0.299, 0.114), False), (81, 90, 240)),
        (ColorSpec(8, (0.2126, 0.0722), False), (63, 102, 240)),
        (ColorSpec(10, (0.2126, 0.0722), False), (250, 409, 960)),
        (ColorSpec(10, (0.2627, 0.0593), False), (294, 387, 960)),
        (ColorSpec(8, (0.299, 0.114), True), (76, 85, 255)),
        (ColorSpec(16), (65535, 0, 0)),
    ],
)
def test_rgb_matrix_matches_the_standards(color, codes):
    assert color.get_rgb_matrix(3) @ [*codes, 1] == pytest.approx([1, 0, 0], abs=0.005)


@pytest.mark.parametrize("code", range(1, 9))
def test_orientations_are_those_of_exif(code):
    stored = np.arange(12, dtype=np.uint8).reshape(3, 4)
    image = Image.fromarray(stored)
    image.getexif()[274] = code
    orientation = Orientation.from_exif(code)
    assert np.array_equal(orientation.to_display(stored), ImageOps.exif_transpose(image))
    assert np.array_equal(orientation.to_storage(orientation.to_display(stored)), stored)
