"""A synthetic clip with two shadows and a panning camera, shared by the editing and preview tests."""

import json

import numpy as np
import synthetic_scenes
from media_helpers import decode_frames, get_planes, write_video

import vidshadow

WIDTH, HEIGHT = SIZE = 320, 180
FRAME_MILLISECONDS = 200
LEFT, RIGHT = 0, 1


def get_shadow_position(side, index):
    """Return the palm's x and y as fractions of the frame. The left shadow moves by more than its own width."""
    return (0.15 + 0.02 * index, 0.45) if side == LEFT else (0.6 + 0.02 * index, 0.5)


def create_shadow_mask(side, index):
    return synthetic_scenes.create_hand_mask(SIZE, get_shadow_position(side, index))


def create_shot(frame_count, seed=0, color=(172, 160, 146)):
    ground = synthetic_scenes.create_paving((WIDTH + 3 * frame_count, HEIGHT), seed, color)
    return [
        synthetic_scenes.apply_shadow(
            ground[:, 3 * index : 3 * index + WIDTH], create_shadow_mask(LEFT, index) + create_shadow_mask(RIGHT, index)
        )
        for index in range(frame_count)
    ]


def write_lossless_video(path, frames, frame_milliseconds=FRAME_MILLISECONDS, **options):
    return write_video(path, frames, codec="ffv1", rate=1000 // frame_milliseconds, **options)


def create_click(side, index, action="keep"):
    x, y = get_shadow_position(side, index)
    return {"time": index * FRAME_MILLISECONDS / 1000, "x": x, "y": y, "action": action}


def write_edits(path, *clicks, **fields):
    path.write_text(json.dumps({"version": 1, "clicks": clicks, **fields}))
    return path


def read_luma(path):
    return np.array([get_planes(frame)[0] for frame in decode_frames(path)], int)


def render_luma(source, output, **options):
    vidshadow.process(source, output, lossless=True, quality="fast", overwrite=True, **options)
    return read_luma(output)
