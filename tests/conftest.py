import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vidshadow.backends.driver import count_gpus

if not count_gpus():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # OpenMP threads spin at every barrier, so workers with full thread pools slow each other many times over.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared/data"


@pytest.fixture(scope="session")
def prepared_cache():
    """Download the encoder and fill the caches, so that no test's output contains first-run messages."""
    code = "import numpy, vidshadow; vidshadow.Deshadower(backend='cpu')(numpy.zeros((64, 64, 3), 'u1'))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def clip(tmp_path):
    import media_helpers  # Not at the top: the GPU tests run where PyAV is missing.

    return media_helpers.write_video(tmp_path / "clip.mp4", 10, prepare=media_helpers.with_audio(seconds=0.4))


@pytest.fixture(scope="session")
def long_clip(tmp_path_factory):
    """Long enough to be interrupted."""
    import media_helpers

    path = tmp_path_factory.mktemp("long") / "long.mp4"
    return media_helpers.write_video(
        path, media_helpers.create_frames(40) * 5, prepare=media_helpers.with_audio(seconds=8), gop_size=25
    )


@pytest.fixture
def shared():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("needs the third-party test data in ../shared/data")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture(scope="session")
def vgg(tmp_path_factory):
    """VGG-16's layout, three channels wide, where each layer passes its input on unchanged."""
    import numpy as np
    from safetensors.numpy import save_file

    parameters = {"weight": np.pad(np.eye(3, dtype="f4")[..., None, None], [(0, 0)] * 2 + [(1, 1)] * 2)}
    parameters["bias"] = np.zeros(3, "f4")
    path, layers = tmp_path_factory.mktemp("vgg") / "vgg.safetensors", (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
    save_file({f"features.{layer}.{name}": value for layer in layers for name, value in parameters.items()}, path)
    return path
