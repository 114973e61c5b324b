"""Renders the demo clip, vidshadow/demo.mp4. It needs `pip install mitsuba`. No model is trained on it.

python scripts/render_demo.py
"""

from pathlib import Path

import av
import cv2
import mitsuba as mi
import numpy as np

mi.set_variant("scalar_rgb")
Transform = mi.ScalarTransform4f
WIDTH, HEIGHT, FRAME_COUNT, FRAME_RATE = 640, 360, 60, 24
rng = np.random.default_rng(3)


def create_noise(size, blur):
    values = cv2.GaussianBlur(rng.standard_normal((size, size)).astype(np.float32), (0, 0), blur)
    return values / values.std()


def create_paving(size=2048, stone_size=64):
    y, x = np.mgrid[:size, :size]
    x = x + y // stone_size % 2 * stone_size
    shades = rng.normal(1, 0.06, (size // stone_size, size // stone_size, 1)) * rng.normal(
        1, 0.015, (size // stone_size,) * 2 + (3,)
    )
    color = shades[y // stone_size, x // (2 * stone_size)] * [0.36, 0.32, 0.27]
    joint = (y % stone_size < 2) | (x % (2 * stone_size) < 2)
    texture = 1 + 0.09 * create_noise(size, 0.8) + 0.04 * create_noise(size, 4) + 0.03 * create_noise(size, 25)
    return (color * (texture * np.where(joint, 0.5, 1))[..., None]).astype(np.float32)


def create_material(*color):
    return {"type": "roughplastic", "alpha": 0.3, "diffuse_reflectance": {"type": "rgb", "value": list(color)}}


def create_sphere(center, radius, color):
    return {"type": "sphere", "center": list(center), "radius": radius, "bsdf": create_material(*color)}


def create_capsule(start, end, radius, color):
    body = {"type": "cylinder", "p0": list(start), "p1": list(end), "radius": radius, "bsdf": create_material(*color)}
    return [body, create_sphere(start, radius, color), create_sphere(end, radius, color)]


def create_pedestrian(x, y, time):
    skin, shirt, trousers = (0.55, 0.33, 0.22), (0.03, 0.2, 0.5), (0.02, 0.02, 0.025)
    parts = [create_sphere((x, y, 1.62), 0.115, skin), *create_capsule((x, y, 1.0), (x, y, 1.33), 0.16, shirt)]
    for side in (-1, 1):
        swing = 0.36 * side * np.sin(time * 5.5)
        parts += create_capsule((x, y + 0.08 * side, 0.9), (x + swing, y + 0.1 * side, 0.08), 0.075, trousers)
        parts += create_capsule((x, y + 0.2 * side, 1.36), (x - 0.8 * swing, y + 0.25 * side, 0.87), 0.045, skin)
    return parts


ground_material = {
    "type": "diffuse",
    "reflectance": {"type": "bitmap", "bitmap": mi.Bitmap(create_paving()), "raw": True},
}
ground_material = mi.load_dict(ground_material)


def create_scene(time):
    shapes = [
        {
            "type": "rectangle",
            "to_world": Transform().translate([0, 2, 0]).rotate([0, 0, 1], 20).scale(8),
            "bsdf": ground_material,
        },
        create_sphere((2.2 - 0.8 * time, -1.1, 0.3 + 0.6 * abs(np.sin(time * 3))), 0.3, (0.7, 0.08, 0.04)),
        *create_pedestrian(-2.2 + 0.95 * time, 0.9, time),
        *create_capsule((2.7, 1.9, 0), (2.7, 1.9, 0.9), 0.11, (0.02, 0.12, 0.05)),
    ]
    camera = {
        "type": "perspective",
        "fov": 48,
        "to_world": Transform().look_at([0, -6, 4.6], [0, 0.4, 0.3], [0, 0, 1]),
        "film": {"type": "hdrfilm", "width": WIDTH, "height": HEIGHT, "rfilter": {"type": "tent"}},
        "sampler": {"type": "multijitter"},
    }
    return mi.load_dict(
        {
            "type": "scene",
            "integrator": {"type": "direct", "emitter_samples": 2, "bsdf_samples": 0},
            "camera": camera,
            "sun": {
                "type": "directional",
                "direction": [0.9, -0.45, -0.8],
                "irradiance": {"type": "rgb", "value": [4.6, 4.4, 4]},
            },
            "sky": {"type": "constant", "radiance": {"type": "rgb", "value": [0.2, 0.23, 0.3]}},
            **{f"shape{index}": shape for index, shape in enumerate(shapes)},
        }
    )


with av.open(Path(__file__).parents[1] / "vidshadow/demo.mp4", "w") as output:
    stream = output.add_stream("libx264", FRAME_RATE, {"crf": "21", "preset": "slow"})
    stream.cctx.width, stream.cctx.height, stream.cctx.colorspace = WIDTH, HEIGHT, 6
    for index in range(FRAME_COUNT):
        radiance = np.array(mi.render(create_scene(index / FRAME_RATE), spp=16))
        output.mux(stream.encode(av.VideoFrame.from_ndarray((radiance.clip(0, 1) ** (1 / 2.2) * 255).astype(np.uint8))))
    output.mux(stream.encode())
