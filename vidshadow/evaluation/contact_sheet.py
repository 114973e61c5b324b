"""The contact sheet: the worst frames of each input, at their original size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

EXAMPLE_COUNT = 4
MIN_FRAME_DISTANCE = 10
"""Neighboring frames show the same defect, so a selected frame excludes those that are closer than this."""

CAPTION_HEIGHT, FONT_SIZE = 24, 16


@dataclass(frozen=True)
class Example:
    label: str
    """The frame index or the file name."""
    metric: str
    value: float
    images: Sequence[np.ndarray]
    """(H, W, 3) uint8 RGB: the input, the output and, for a pair, the ground truth."""


def select_worst_frames(frame_scores: dict[str, dict[int, float]]) -> dict[int, tuple[str, float]]:
    """Return at most `EXAMPLE_COUNT` frame indices, each with its metric and value. The metrics alternate."""
    selected: dict[int, tuple[str, float]] = {}
    for metric, scores in islice(cycle(frame_scores.items()), EXAMPLE_COUNT * len(frame_scores)):
        candidates = [index for index in scores if all(abs(index - other) >= MIN_FRAME_DISTANCE for other in selected)]
        if candidates and len(selected) < EXAMPLE_COUNT:
            index = max(candidates, key=scores.__getitem__)
            selected[index] = metric, scores[index]
    return selected


def create_contact_sheet(examples: Sequence[tuple[str, Example]]) -> np.ndarray:
    """Return an RGB image with a captioned row for each (input name, example)."""
    width = max(sum(image.shape[1] for image in example.images) for _, example in examples)
    height = sum(CAPTION_HEIGHT + len(example.images[0]) for _, example in examples)
    sheet, font, y = Image.new("RGB", (width, height)), ImageFont.load_default(FONT_SIZE), 0
    for name, example in examples:
        caption = f"{example.label}: {example.metric} {example.value:.3g} ({name})"
        ImageDraw.Draw(sheet).text((4, y + 2), " ".join(caption.split()), "white", font)
        sheet.paste(Image.fromarray(np.hstack(example.images)), (0, y + CAPTION_HEIGHT))
        y += CAPTION_HEIGHT + len(example.images[0])
    return np.asarray(sheet)
