"""The report of `vidshadow doctor`."""

import os
import platform
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from vidshadow.backends.driver import count_gpus, describe_tensorrt, get_driver_error, get_installed_version
from vidshadow.backends.onnx_cache import is_encoder_ready
from vidshadow.config import Settings
from vidshadow.engine.estimator import Estimator
from vidshadow.engine.renderer import render_estimate
from vidshadow.errors import VidshadowError
from vidshadow.files import DEMO_CLIP, get_cache_directory
from vidshadow.media.baseline_transcode import get_ffmpeg_info
from vidshadow.media.reader import read_frames
from vidshadow.models.hub import REPOSITORY
from vidshadow.models.weights import find_weights

NOT_INSTALLED = "not installed"
MIN_SHADOW_FRACTION = 0.005


def collect_diagnostics(settings: Settings, *, fetch: bool) -> dict[str, str]:
    """Return the state of each part of the installation. The network is accessed only with `fetch`."""
    system = f"{platform.system()} {platform.machine()}"
    diagnostics = {
        "vidshadow": version("vidshadow"),
        "machine": f"{system}, {os.process_cpu_count()} cores, Python {platform.python_version()}",
        **get_ffmpeg_info(),
        **{name: version(name) for name in ("onnxruntime", "numba", "torch")},
        "gpus": get_driver_error() or str(count_gpus()),
        "triton": get_installed_version("triton") or get_installed_version("triton-windows") or NOT_INSTALLED,
        "tensorrt": describe_tensorrt() or NOT_INSTALLED,
        "weights": str(find_weights(settings.weights)),
        "cache": str(get_cache_directory()),
    }
    if not (fetch or settings.encoder or is_encoder_ready(None)):
        return diagnostics | {
            "encoder": "not fetched yet: the first job downloads it (88 MB), as does `doctor --fetch`"
        }
    return diagnostics | _run_self_test(settings)


def _run_self_test(settings: Settings) -> dict[str, str]:
    """Relight the first frame of the demo clip, which has shadows."""
    with closing(read_frames(DEMO_CLIP)) as frames:
        _, image = next(frames).make_writable_planar()
    estimator, original_luma = Estimator(settings), image.planes[0].copy()
    estimate = estimator.estimate_frame(image, 0)
    render_estimate(image, estimate, 1)
    shadow_fraction = float(estimate.shadow_fraction)
    if not (shadow_fraction > MIN_SHADOW_FRACTION and (image.planes[0] > original_luma).any()):
        raise VidshadowError(f"the self-test removed no shadow: check that the encoder is {REPOSITORY}")
    skipped = (entry.partition(": ") for entry in estimator.backend.skipped_backends)
    return {
        "encoder": f"ready ({Path(settings.encoder) if settings.encoder else REPOSITORY})",
        "back end": estimator.backend.name,
        **{f"not {name}": reason for name, _, reason in skipped},
        "test picture": f"passed, {shadow_fraction:.1%} was shadow",
    }
