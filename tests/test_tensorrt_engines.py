"""The engine cache, with torch.export's archives in place of engines. .ci/tensorrt builds real ones."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock, Timeout

from vidshadow.backends import BackendUnavailableError, driver, tensorrt_engines

EXAMPLE = torch.ones(1, 2, 4, 4)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Replace Torch-TensorRT. Return a list that receives the timing cache's content at the start of each build."""
    timing_caches = []

    def build_engine(module, examples, timing_cache_path):
        lock_path = tmp_path / f"{timing_cache_path.name}.lock"
        with pytest.raises(Timeout):
            FileLock(lock_path).acquire(blocking=False)
        timing_caches.append(timing_cache_path.read_text() if timing_cache_path.exists() else "")
        timing_cache_path.write_text(f"build {len(timing_caches)}")
        return torch.export.export(module, tuple(examples))

    def save_engine(program, path, arg_inputs):
        assert Path(path).suffix == ".pt2"
        torch.export.save(program, path)

    monkeypatch.setenv("VIDSHADOW_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torch_tensorrt", SimpleNamespace(save=save_engine, load=torch.export.load))
    monkeypatch.setattr(tensorrt_engines, "build_engine", build_engine)
    monkeypatch.setattr(tensorrt_engines, "describe_tensorrt", lambda: "TensorRT 1")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    return timing_caches


def load_engine(layer, expected=None, content_key="weights"):
    def verify_engine(engine):
        if not torch.equal(engine(EXAMPLE), layer(EXAMPLE) if expected is None else expected):
            raise BackendUnavailableError("wrong output")
        return engine

    return tensorrt_engines.EngineCache(content_key).load_engine("layer", lambda: layer, [EXAMPLE], verify_engine)


def test_an_engine_is_built_once_per_content_and_tensorrt_version(builds, monkeypatch):
    layer = torch.nn.Conv2d(2, 2, 1)
    assert torch.equal(load_engine(layer)(EXAMPLE), load_engine(layer)(EXAMPLE))
    load_engine(layer, content_key="other weights")
    monkeypatch.setattr(tensorrt_engines, "describe_tensorrt", lambda: "TensorRT for RTX 1")
    load_engine(layer)
    assert builds == ["", "build 1", ""]


def test_a_corrupt_or_stale_engine_is_rebuilt_and_a_wrong_one_is_deleted(builds, tmp_path):
    layer = torch.nn.Conv2d(2, 2, 1)
    load_engine(layer)
    (path,) = tmp_path.glob("layer-*.pt2")
    path.write_bytes(path.read_bytes()[:-100])
    load_engine(layer)
    layer.reset_parameters()
    assert torch.equal(load_engine(layer)(EXAMPLE), layer(EXAMPLE))
    assert len(builds) == 3
    with pytest.raises(BackendUnavailableError, match="wrong output"):
        load_engine(layer, expected=EXAMPLE)
    assert not path.exists()


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({}, None),
        ({"tensorrt-cu13": "11.4"}, None),
        ({"torch-tensorrt": "2.15", "tensorrt-cu13": "11.4"}, "TensorRT 11.4 with torch-tensorrt 2.15"),
        ({"torch-tensorrt": "2.15", "tensorrt": "11.4"}, "TensorRT 11.4 with torch-tensorrt 2.15"),
        ({"torch-tensorrt-rtx": "2.14", "tensorrt-rtx": "1.6"}, "TensorRT for RTX 1.6 with torch-tensorrt-rtx 2.14"),
    ],
)
def test_the_installed_tensorrt_product_is_identified(monkeypatch, versions, expected):
    monkeypatch.setattr(driver, "get_installed_version", versions.get)
    assert driver.describe_tensorrt() == expected


def test_a_missing_extra_is_reported_with_its_install_command(monkeypatch):
    monkeypatch.setattr(driver, "get_installed_version", {}.get)
    with pytest.raises(BackendUnavailableError, match=r"pip install .*\[tensorrt\]"):
        tensorrt_engines.EngineCache("weights")
