"""Identifies a job's input and options, so that stored results are reused only for the same job."""

import hashlib
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vidshadow.editing.masks import list_mask_files
from vidshadow.files import compute_sha256
from vidshadow.models.weights import find_weights
from vidshadow.pipeline.paths import list_input_files
from vidshadow.pipeline.request import Request

SAMPLE_COUNT = 64
SAMPLE_BYTES = 1 << 16


def describe_request(request: Request) -> dict[str, Any]:
    """Return every option that affects the outputs as JSON values. Files are identified by their content."""
    settings = asdict(request.settings)
    del settings["backend"], settings["encoder"]
    settings |= {name: bool(settings[name]) for name in ("protect", "only", "edits")}
    settings["weights"] = compute_sha256(find_weights(request.settings.weights))
    return {
        "version": version("vidshadow"),
        "settings": settings,
        "masks": [compute_sha256(path) for path in list_mask_files(request.settings)],
        "encoding": asdict(request.encoding),
        "time_range": asdict(request.time_range),
        "compare": request.compare,
        "matte": request.matte and request.matte.suffix,
        "layer": request.layer and request.layer.suffix,
        "fps": float(request.fps),
        "format": request.format,
    }


def compute_input_signature(source: Path) -> str:
    """Hash the size and modification time of each file of `source`, and evenly spaced samples of the first."""
    paths, digest = list_input_files(source), hashlib.sha256()
    for status in map(Path.stat, paths):
        digest.update(f"{status.st_size} {status.st_mtime_ns} ".encode())
    with paths[0].open("rb") as file:
        for offset in range(0, size := paths[0].stat().st_size, max(size // SAMPLE_COUNT, SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
