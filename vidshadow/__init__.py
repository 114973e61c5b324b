"""Removes cast shadows from video and photos."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from vidshadow.errors import DamagedInput, VidshadowError

if TYPE_CHECKING:
    from vidshadow.pipeline.deshadower import Deshadower
    from vidshadow.pipeline.detect import Detections, detect
    from vidshadow.pipeline.process import process
    from vidshadow.pipeline.summary import Summary
    from vidshadow.realtime.api import LiveFrame, live

__all__ = [
    "DamagedInput",
    "Deshadower",
    "Detections",
    "LiveFrame",
    "Summary",
    "VidshadowError",
    "detect",
    "live",
    "process",
]

# Both libraries send telemetry unless it is disabled before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

_MODULES_BY_NAME = {
    "Deshadower": "pipeline.deshadower",
    "process": "pipeline.process",
    "Summary": "pipeline.summary",
    "detect": "pipeline.detect",
    "Detections": "pipeline.detect",
    "live": "realtime.api",
    "LiveFrame": "realtime.api",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `vidshadow --help` loads no heavy library."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'vidshadow' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vidshadow.{_MODULES_BY_NAME[name]}"), name)
