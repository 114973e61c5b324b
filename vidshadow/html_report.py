"""Self-contained HTML reports, rendered by Jinja with autoescaping. They load no resource and run no script."""

import base64
from pathlib import Path

import cv2
import jinja2
import numpy as np


def render_report(template_name: str, **context: object) -> str:
    """Render a template that extends "report_base.html". `template_name` is relative to the package directory."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["jpeg_data_url"] = lambda rgb: f"data:image/jpeg;base64,{encode_jpeg_base64(rgb)}"
    return environment.get_template(template_name).render(context)


def encode_jpeg_base64(rgb: np.ndarray) -> str:
    """Encode an (H, W, 3) uint8 RGB image as a base64 JPEG."""
    return base64.b64encode(cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()).decode()
