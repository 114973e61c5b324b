import json
import re
from pathlib import Path

import pytest

from vidshadow import VidshadowError, diagnostics
from vidshadow.backends.driver import count_gpus
from vidshadow.cli.doctor import doctor
from vidshadow.config import Settings


def test_doctor_runs_its_self_test_and_the_docs_list_every_field(prepared_cache, capsys):
    doctor(json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["encoder"] == "ready (facebook/dinov2-small)"
    assert 1 < float(re.fullmatch(r"passed, (.*)% was shadow", report["test picture"])[1]) < 50
    assert Path(report["weights"]).is_file()
    if not count_gpus():
        assert report["back end"] == "cpu"
        assert "NVIDIA driver" in report["gpus"]
        assert report["not cuda"] == report["not tensorrt"] == report["gpus"]
    reference = (Path(__file__).parents[1] / "docs/doctor.md").read_text()
    assert [field for field in report if f"`{field}`" not in reference] == []


def test_with_an_empty_cache_doctor_downloads_nothing_and_names_the_installed_tensorrt(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("VIDSHADOW_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("unexpected download"))
    versions = {"torch-tensorrt-rtx": "2.14", "tensorrt-rtx": "1.6"}
    monkeypatch.setattr("vidshadow.backends.driver.get_installed_version", versions.get)
    doctor()
    output = capsys.readouterr().out
    assert "not fetched yet" in output
    assert "TensorRT for RTX 1.6" in output
    assert "test picture" not in output


def test_the_self_test_fails_if_rendering_changes_nothing(prepared_cache, monkeypatch):
    monkeypatch.setattr(diagnostics, "render_estimate", lambda *_: None)
    with pytest.raises(VidshadowError, match="the self-test removed no shadow"):
        diagnostics.collect_diagnostics(Settings(backend="cpu"), fetch=False)
