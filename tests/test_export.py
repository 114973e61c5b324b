import re
from pathlib import Path

import media_helpers
import numpy as np
import onnxruntime
import pytest
import synthetic_scenes

from vidshadow import Deshadower, VidshadowError
from vidshadow.backends.driver import count_gpus
from vidshadow.backends.onnx_export import build_engines
from vidshadow.cli.export import export
from vidshadow.config import QUALITY_PRESETS, QualityPreset, Settings

SIZE = (320, 180)


@pytest.fixture
def _small_graphs(prepared_cache, monkeypatch, tmp_path):
    monkeypatch.setitem(QUALITY_PRESETS, "balanced", QualityPreset(60, 0))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_small_graphs")
def test_the_photo_graph_removes_a_shadow_and_changes_nothing_else(capsys):
    export(size="320x180")
    assert "Wrote vidshadow.onnx" in capsys.readouterr().err
    shaded, lit, mask = media_helpers.create_scene(SIZE)
    image = shaded.transpose(2, 0, 1)[None] / np.float32(255)
    relit, matte = onnxruntime.InferenceSession("vidshadow.onnx").run(["relit", "matte"], {"picture": image})
    assert synthetic_scenes.compute_removal_ratio(shaded, 255 * relit[0].transpose(1, 2, 0), lit, mask) > 0.7
    assert np.abs(matte[0, 0] - mask).mean() < 0.03
    assert np.array_equal(relit * (matte == 0), image * (matte == 0))
    assert b"site-packages" not in Path("vidshadow.onnx").read_bytes()
    with pytest.raises(VidshadowError, match="already exists"):
        export(size="320x180")


@pytest.mark.usefixtures("_small_graphs")
def test_the_documented_video_example_matches_the_python_api():
    export(Path("video.onnx"), size="320x180", video=True)
    rng, lit = np.random.default_rng(0), synthetic_scenes.create_paving(SIZE)
    masks = [synthetic_scenes.create_hand_mask(SIZE, (0.4 + 0.01 * index, 0.45)) for index in range(16)]
    frames = [synthetic_scenes.add_noise(synthetic_scenes.apply_shadow(lit, mask), rng, 2) for mask in masks]
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/export.md").read_text(), re.S)
    assert len(example.splitlines()) <= 10

    exec(example, variables := {"frames": frames})

    results, session = variables["results"], variables["session"]
    deshadower = Deshadower(order="rgb", backend="cpu")
    expected = np.array([deshadower(frame, index / 25) for index, frame in enumerate(frames)], int)
    assert synthetic_scenes.compute_removal_ratio(frames[-1], results[-1], lit, masks[-1]) > 0.7
    assert np.abs(results - expected).mean((1, 2, 3)).max() < 0.5
    assert variables["state"]["state_plate"].any()
    state_inputs = {value.name: value.shape for value in session.get_inputs()[2:]}
    assert {value.name.removeprefix("next_"): value.shape for value in session.get_outputs()[2:]} == state_inputs


@pytest.mark.skipif(count_gpus() > 0, reason="needs a machine without a GPU")
def test_building_engines_without_a_gpu_reports_the_reason():
    with pytest.raises(VidshadowError, match="NVIDIA driver"):
        build_engines(Settings(), SIZE)
    media_helpers.assert_refused(media_helpers.run_cli("export", "--tensorrt", "-o", "model.onnx"), "takes no --output")
