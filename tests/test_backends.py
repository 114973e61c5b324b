"""The GPU back ends against ONNX Runtime. Without a GPU, `cuda` runs on emulated CUDA. This file needs no PyAV."""

import cv2
import numpy as np
import pytest
import synthetic_scenes
import torch
from gpu_emulation import cuda_backend, gpu_backend  # noqa: F401

from vidshadow import VidshadowError
from vidshadow.backends import BackendUnavailableError, FrameTransfer, device_transfer, gpu
from vidshadow.backends.cuda_graph import CapturedGraph
from vidshadow.backends.driver import count_gpus
from vidshadow.backends.gpu_networks import GpuNetworks
from vidshadow.backends.selection import FallbackBackend
from vidshadow.config import QualityPreset, Settings
from vidshadow.engine.estimator import Estimator
from vidshadow.engine.renderer import render_estimate, start_render
from vidshadow.image import ColorSpec, Orientation, PlanarImage
from vidshadow.models.hub import get_encoder_checkpoint
from vidshadow.models.weights import find_weights

# ruff: noqa: F811 (fixtures are imported)
pytestmark = pytest.mark.usefixtures("prepared_cache")

SIZE = (224, 128)
PRESET = QualityPreset(60, 0)
LIT = synthetic_scenes.create_paving(SIZE)


def create_scene(index=0):
    """Return an RGB frame of a fixed camera with a moving shadow, and the shadow's mask."""
    mask = synthetic_scenes.create_hand_mask(SIZE, (0.5 + 0.25 * np.sin(index / 12), 0.45))
    return synthetic_scenes.apply_shadow(LIT, mask), mask


def create_estimator(backend, **options):
    estimator = Estimator(Settings(backend=backend, **options), threads=1)
    estimator.preset = PRESET
    return estimator


def relight_frames(estimator, frames, batch_size=1, **image_fields):
    """Return the (N, H, W, C) results for `frames` at 25 fps."""
    images = [PlanarImage(cv2.split(frame), **image_fields) for frame in frames]
    for start in range(0, len(images), batch_size):
        batch = [(image, index / 25) for index, image in enumerate(images[start : start + batch_size], start)]
        for (image, _), estimate in zip(batch, estimator.estimate_batch(batch), strict=True):
            render_estimate(image, estimate, 1)
    return np.array([np.dstack(image.planes) for image in images], int)


def test_the_fp16_step_stays_within_one_level_of_onnx_runtime_over_100_frames(gpu_backend):
    rng = np.random.default_rng(0)
    scenes, masks = zip(*map(create_scene, range(100)), strict=True)
    frames = [synthetic_scenes.add_noise(scene, rng, 2) for scene in scenes]
    estimator = create_estimator(gpu_backend)
    actual = relight_frames(estimator, frames, estimator.backend.batch_size)
    expected = relight_frames(create_estimator("cpu"), frames)
    assert (estimator.backend.name, estimator.backend.skipped_backends) == (gpu_backend, [])
    assert synthetic_scenes.compute_removal_ratio(frames[-1], actual[-1], LIT, masks[-1]) > 0.7
    frame_errors = np.abs(actual - expected).mean((1, 2, 3))
    print(f"mean error {frame_errors.mean():.3f} levels, worst frame {frame_errors.max():.3f}")
    assert frame_errors.max() < 1


@pytest.mark.parametrize(
    ("convert", "image_fields", "options"),
    [
        pytest.param(lambda rgb: rgb[..., 1], {}, {}, id="gray"),
        pytest.param(
            lambda rgb: np.rot90(rgb[:127, :223]), {"orientation": Orientation.from_exif(6)}, {}, id="rotated"
        ),
        pytest.param(lambda rgb: rgb * np.uint16(3), {"color": ColorSpec(10, transfer="hlg")}, {}, id="hdr"),
        pytest.param(lambda rgb: rgb, {}, {"weights": "s3r"}, id="s3r"),
    ],
)
def test_other_formats_and_architectures_match_the_cpu(gpu_backend, convert, image_fields, options):
    frame = np.ascontiguousarray(convert(create_scene()[0]))
    actual, expected = (
        relight_frames(create_estimator(name, **options), [frame], **image_fields) for name in (gpu_backend, "cpu")
    )
    change = np.abs(expected[0] - np.atleast_3d(frame)).mean()
    assert change > 0.5
    assert np.abs(actual - expected).mean() < 0.15 * change


def test_a_partial_batch_matches_single_frames_and_steppers_are_independent(gpu_backend):
    frames = [create_scene(index)[0] for index in range(4)]
    expected = relight_frames(create_estimator(gpu_backend), frames, batch_size=4)
    estimator, other_estimator = create_estimator(gpu_backend), create_estimator(gpu_backend)
    images, estimates = [PlanarImage(cv2.split(frame)) for frame in frames], []
    for index, image in enumerate(images):
        estimates.append(estimator.estimate_frame(image, index / 25))
        other_estimator.estimate_frame(PlanarImage(cv2.split(255 - frames[0][::-1])), index / 25)
    for image, estimate in zip(images, estimates, strict=True):
        render_estimate(image, estimate, 1)
    assert [estimate.get_starts_shot() for estimate in estimates] == [True, False, False, False]
    assert np.abs(np.array([np.dstack(image.planes) for image in images]) - expected).mean() < 0.1


@pytest.mark.parametrize("has_triton", [True, False])
def test_a_mask_a_fractional_strength_and_the_matte_output_match_the_cpu(cuda_backend, monkeypatch, has_triton):
    def fail_import(_):
        raise ModuleNotFoundError("No module named 'triton'")

    if not has_triton:
        monkeypatch.setattr(gpu, "check_triton_kernels", fail_import)
    frame, results = create_scene()[0], []
    editable_mask = np.tile(np.linspace(-255, 510, SIZE[0]).clip(0, 255).astype(np.uint8), (SIZE[1], 1))
    for name in ("cpu", cuda_backend):
        estimator, image = create_estimator(name), PlanarImage(cv2.split(frame))
        matte = np.zeros_like(editable_mask)
        render_estimate(image, estimator.estimate_still(image), 0.6, editable_mask, matte)
        assert matte.max() > 128
        assert not matte[editable_mask == 0].any()
        assert np.array_equal(np.dstack(image.planes)[matte == 0], frame[matte == 0])
        results.append(np.array([*image.planes, matte], int))
    assert np.abs(results[0] - results[1]).mean() < 0.5
    assert estimator.backend.skipped_backends == ["triton: No module named 'triton'"] * (not has_triton)


def test_triton_kernels_with_wrong_results_are_not_used(cuda_backend, monkeypatch):
    monkeypatch.setattr("vidshadow_kernels.triton_apply.apply_residual", lambda *_: None)
    device_transfer.check_triton_kernels.cache_clear()
    (reason,) = create_estimator(cuda_backend).backend.skipped_backends
    assert reason.startswith("triton: its kernels differ from the CPU's")


@pytest.mark.skipif(not count_gpus(), reason="needs a GPU")
def test_cuda_reports_no_synchronization_in_the_steady_state(gpu_backend):
    estimator, editable_mask = create_estimator(gpu_backend), np.full(SIZE[::-1], 200, np.uint8)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            images = [PlanarImage(cv2.split(create_scene(index)[0])) for index in range(8)]
            estimates = estimator.estimate_batch([(image, index / 25) for index, image in enumerate(images)])
            waits = [start_render(*pair, 1, editable_mask) for pair in zip(images, estimates, strict=True)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits[-1]()
    assert np.dstack(images[-1].planes).mean() > create_scene(7)[0].mean()


def test_a_captured_graph_returns_outputs_that_survive_later_calls(cuda_backend):
    device = gpu.get_cuda_device()
    graph = CapturedGraph(lambda tensor: [2 * tensor + 1], [torch.zeros(3, device=device)])
    outputs = [graph(torch.full((3,), value, device=device))[0] for value in (1.0, 2.0)]
    assert [output.tolist() for output in outputs] == [[3, 3, 3], [5, 5, 5]]


@pytest.mark.skipif(count_gpus() > 0, reason="needs a machine without a GPU")
def test_without_a_driver_auto_reports_the_reason_and_a_named_backend_fails():
    backend = FallbackBackend(Settings(), 1)
    assert backend.name == "cpu"
    assert [entry.split(":")[0] for entry in backend.skipped_backends if "NVIDIA driver" in entry] == [
        "tensorrt",
        "cuda",
    ]
    for name in ("tensorrt", "cuda"):
        with pytest.raises(VidshadowError, match=f"{name} back end cannot run: .*NVIDIA driver"):
            FallbackBackend(Settings(backend=name), 1)


def limit_gpu_memory(monkeypatch, max_batch_size):
    compute_contexts = GpuNetworks.compute_contexts

    def compute_contexts_within_limit(networks, images, transfer):
        if len(images) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute_contexts(networks, images, transfer)

    monkeypatch.setattr(GpuNetworks, "compute_contexts", compute_contexts_within_limit)


def test_out_of_memory_reduces_the_batch_size(cuda_backend, monkeypatch):
    limit_gpu_memory(monkeypatch, 1)
    estimator, frame = create_estimator(cuda_backend), create_scene()[0]
    assert relight_frames(estimator, [frame] * 2, batch_size=2).mean() > frame.mean() + 1
    assert (estimator.backend.name, estimator.backend.batch_size) == ("cuda", 1)


def test_a_network_that_overflows_in_fp16_is_refused(cuda_backend):
    networks = GpuNetworks(get_encoder_checkpoint(None), find_weights(None), gpu.get_cuda_device(), None)
    *_, last_weight = (weight for weight in networks._get_context_net("sdr").head.parameters() if weight.ndim > 1)
    last_weight.detach().mul_(1e7)
    with pytest.raises(BackendUnavailableError, match="`context` differs from the FP32 model's"):
        networks.compute_contexts(torch.zeros(1, 3, 64, 64, device=networks.device), "sdr")


def test_a_late_gpu_failure_falls_back_to_the_cpu_unless_the_backend_is_named(cuda_backend, monkeypatch):
    limit_gpu_memory(monkeypatch, 0)
    frame, estimator = create_scene()[0], create_estimator("auto")
    assert estimator.backend.name != "cpu"
    assert np.array_equal(relight_frames(estimator, [frame]), relight_frames(create_estimator("cpu"), [frame]))
    assert estimator.backend.name == "cpu"
    assert estimator.backend.skipped_backends[-1] == f"cuda: {gpu.OUT_OF_MEMORY_MESSAGE}"
    with pytest.raises(VidshadowError, match="cuda back end cannot run: the GPU is out of memory"):
        relight_frames(create_estimator(cuda_backend), [frame])


def test_the_cpu_backend_refuses_frames_that_are_on_a_gpu():
    with pytest.raises(VidshadowError, match="--backend cpu"):
        FrameTransfer().upload_image(PlanarImage((torch.zeros(4, 4, dtype=torch.uint8),)))
