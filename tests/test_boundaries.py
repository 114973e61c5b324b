import ctypes
import sys

import pytest

from vidshadow.boundaries.detector import GroundBoundaryClassifier
from vidshadow.errors import VidshadowError


@pytest.mark.parametrize(
    ("loader_message", "expected"),
    [
        ("dlopen(lib_lightgbm.dylib, 0x0006): Library not loaded: @rpath/libomp.dylib", "brew install libomp"),
        ("libgomp.so.1: cannot open shared object file: No such file or directory", "apt install libgomp1"),
    ],
)
def test_missing_openmp_runtime_names_the_install_command(monkeypatch, loader_message, expected):
    original_load_library = ctypes.cdll.LoadLibrary

    def load_library(path):
        if "lightgbm" in path:
            raise OSError(loader_message)
        return original_load_library(path)

    for name in [name for name in sys.modules if name.partition(".")[0] == "lightgbm"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(ctypes.cdll, "LoadLibrary", load_library)
    with pytest.raises(VidshadowError, match=expected):
        GroundBoundaryClassifier.load_bundled()
