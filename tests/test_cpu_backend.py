"""The CPU back end: its agreement with the torch step, its key frame schedule and its graph cache."""

import subprocess
import sys
from concurrent.futures import Future

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from synthetic_scenes import apply_shadow, create_hand_mask, create_page, create_paving

from vidshadow.backends import cpu, keyframes
from vidshadow.backends.incremental_encoder import IncrementalEncoder
from vidshadow.backends.inference_modules import ContextNet
from vidshadow.backends.onnx_cache import get_encoder_graph, get_generator_archive, get_stage_archive, read_graph
from vidshadow.backends.plate_tracking import PlateTracker
from vidshadow.backends.regions import RegionPredictor
from vidshadow.backends.sessions import GraphFunction, open_session
from vidshadow.config import QualityPreset, Settings
from vidshadow.engine.estimator import Estimator
from vidshadow.engine.preprocess import create_working_image
from vidshadow.engine.state import StepOutput, create_options, get_state_shapes
from vidshadow.engine.step import Step, predict_residual
from vidshadow.image import PlanarImage
from vidshadow.models.hub import get_encoder_checkpoint
from vidshadow.models.weights import find_weights, load_generator, save_generator

pytestmark = pytest.mark.usefixtures("prepared_cache")

WIDTH, HEIGHT = SIZE = 192, 112
PATCH_COUNT = WIDTH * HEIGHT // 16**2
GROUND = create_paving(SIZE)


def create_frame(position, background=GROUND):
    return PlanarImage(cv2.split(apply_shadow(background, create_hand_mask(SIZE, (position, 0.45)))))


def create_estimator(interval_seconds=0.2, executor=None, threads=1, **settings):
    estimator = Estimator(Settings(backend="cpu", **settings), threads=threads, executor=executor)
    estimator.preset = QualityPreset(PATCH_COUNT, interval_seconds)
    return estimator


def create_encoder(size):
    return IncrementalEncoder(GraphFunction(get_encoder_graph(None), 1), size)


def compute_context(backend, image):
    return backend.compute_context(create_encoder(image.shape[2:]), image, None)


@pytest.mark.parametrize(
    "settings", [{}, {"plate": False, "region": "ground"}, {"shadows": "moving"}, {"weights": "s3r"}]
)
def test_the_staged_graphs_equal_the_torch_step(settings, monkeypatch):
    monkeypatch.setattr(keyframes, "MIN_STALE_FRACTION", -1)  # Every frame is a key frame, as on a GPU.
    estimator, backend = create_estimator(0, **settings), cpu.CpuBackend(Settings(**settings), 1)
    step = Step(load_generator(find_weights(settings.get("weights")))).requires_grad_(False)
    options = torch.from_numpy(create_options(estimator.settings, 1))
    state = [torch.zeros(shape) for shape in get_state_shapes(HEIGHT, WIDTH).values()]
    for index in range(8):
        # The shadow enters once the plate is in use.
        actual = estimator.estimate_frame(create_frame(0.1 * index if index > 3 else 2), 0.2 * index).output
        inputs = actual.rgb, compute_context(backend, actual.rgb), np.float32([0.2 if index else 0])
        outputs = step(*map(torch.from_numpy, inputs), options, *state)
        expected, state = outputs[: len(StepOutput._fields)], outputs[len(StepOutput._fields) :]
        for name, actual_array, expected_tensor in zip(StepOutput._fields, actual, expected, strict=True):
            assert np.abs(actual_array - expected_tensor.numpy()).mean() < 2e-3, name
    assert actual.shadow_fraction > 0.005


def test_batching_and_pipelining_do_not_change_the_result():
    frames = [(create_frame(0.2 + 0.02 * index), index % 9 / 10) for index in range(12)]
    estimator = create_estimator()
    expected = [estimator.estimate_frame(*frame) for frame in frames]
    pipelined = create_estimator(threads=2)
    batches = [pipelined.start_batch(batch) for batch in (frames[:5], frames[5:11], frames[11:])]
    actual = [estimate for batch in batches for estimate in batch]
    assert [estimate.get_starts_shot() for estimate in actual] == [index in (0, 9) for index in range(12)]
    np.testing.assert_allclose(*([item.get_matte() for item in items] for items in (actual, expected)), atol=1e-3)


@pytest.mark.parametrize(("shake_pixels", "gain", "interval"), [(0, 1, 3), (2, 1, 1), (0, 1.05, 1)])
def test_plate_is_located_only_for_updates_unless_the_view_changes(shake_pixels, gain, interval):
    tracked_elapsed, zero = [], np.zeros((1, 1, 1, 1), np.float32)
    timers = np.float32([1, 0, 0]).reshape(1, 3, 1, 1)

    def track_plate(_frame, _starts_shot, elapsed, *_):
        tracked_elapsed.append(elapsed.item())
        return None, None, timers, zero + 1, zero, zero

    tracker = PlateTracker(track_plate)
    for index in range(13):
        frame = gain**index * np.roll(GROUND, index % 2 * shake_pixels, 1).transpose(2, 0, 1)[None] / 255
        assert tracker(frame, zero, np.float32([1 / 30]), None, None, None, None, timers)[3].item()
    assert tracked_elapsed[1:] == pytest.approx([interval / 30] * (12 // interval))


def test_a_still_equals_a_first_frame():
    estimator, frame = create_estimator(), create_frame(0.5)
    for actual, expected in zip(
        estimator.estimate_still(frame).output, estimator.estimate_frame(frame, 0).output, strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize(("scale", "expected_shape"), [(0.5, (112, 192)), (1.2, (128, 240)), (4, (144, 272))])
def test_a_photo_gets_a_larger_working_size_if_it_has_the_pixels(scale, expected_shape):
    estimator, photo = create_estimator(), PlanarImage(cv2.split(cv2.resize(GROUND, None, fx=scale, fy=scale)))
    assert estimator.estimate_still(photo).get_matte().shape == expected_shape
    assert estimator.estimate_still(photo, is_video_frame=True).get_matte().shape == (HEIGHT, WIDTH)


class DeferredFuture(Future):
    """Finishes only if its result is waited for, like a job on a fully loaded machine."""

    def __init__(self, function, *arguments):
        super().__init__()
        self.result = lambda: function(*arguments)


class DeferredExecutor:
    submit = DeferredFuture


def test_a_slow_encoder_leaves_no_frame_uncorrected_when_a_shadow_jumps():
    page = cv2.resize(create_page((640, 360)), SIZE, interpolation=cv2.INTER_AREA)
    estimator = create_estimator(executor=DeferredExecutor())
    for index in range(30):
        position = (0.25, 0.7)[index // 10 % 2]
        estimate = estimator.estimate_frame(create_frame(position, page), index / 10)
        assert estimate.get_matte()[create_hand_mask(SIZE, (position, 0.45)) > 0.9].mean() > 0.6
        assert estimate.get_starts_shot() == (index == 0)


def test_a_static_scene_runs_the_encoder_once_a_second(monkeypatch):
    images, compute_context = [], cpu.CpuBackend.compute_context
    monkeypatch.setattr(
        cpu.CpuBackend, "compute_context", lambda *arguments: (images.append(arguments), compute_context(*arguments))[1]
    )
    create_estimator().estimate_batch([(create_frame(0.5), index / 10) for index in range(21)])
    assert len(images) == 3


def test_telemetry_is_disabled_before_a_session_opens(monkeypatch):
    calls = []
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: calls.append("disable"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_, **__: calls.append("open"))
    open_session(read_graph(get_stage_archive("sdr"), "create_pyramid"), 1)
    assert calls == ["disable", "open"]


def test_a_new_aspect_ratio_needs_no_export_and_no_torch():
    code = (
        "import subprocess, sys, numpy, vidshadow\n"
        "subprocess.run = None\n"
        "vidshadow.Deshadower(backend='cpu')(numpy.zeros((50, 333, 3), 'u1'))\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@torch.no_grad()
def test_the_int8_encoder_is_close_to_torch():
    image = torch.from_numpy(create_working_image(create_frame(0.5), 60))
    (expected,) = ContextNet(get_encoder_checkpoint(None), find_weights(None))(image)
    actual = compute_context(cpu.CpuBackend(Settings(), 1), image.numpy())
    assert np.corrcoef(actual.ravel(), expected.numpy().ravel())[0, 1] > 0.98


@torch.no_grad()
def test_other_weights_replace_every_tensor_of_the_shared_export(tmp_path, monkeypatch):
    torch.manual_seed(0)
    generator = load_generator(find_weights(None))
    for tensor in generator.state_dict().values():
        tensor.copy_(tensor * (0.8 + 0.4 * torch.rand(tensor.shape)))
    save_generator(generator, weights := tmp_path / "other.safetensors")
    monkeypatch.setattr(subprocess, "run", None)
    generator, archive = load_generator(weights), get_generator_archive(weights)
    image, features = (
        torch.from_numpy(create_working_image(create_frame(0.5), PATCH_COUNT)),
        torch.randn(1, 7, 12, 1152),
    )
    context = generator.head(features, image).contiguous()
    frame_inputs = image, context, torch.rand(1, 3, 14, 24), torch.rand(1, 4, 56, 96)
    for name, inputs, expected in (
        ("context_head", (features, image), [context]),
        ("predict_residual", frame_inputs, predict_residual(generator, *frame_inputs)),
    ):
        actual = GraphFunction(read_graph(archive, name), 1)(*(tensor.numpy() for tensor in inputs))
        for actual_array, expected_tensor in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_array, expected_tensor.numpy(), atol=5e-3)


def count_encoded_patches(monkeypatch, frames):
    """Return the number of patches that each context after the first encodes, for `frames` at 30 fps."""
    masks, compute_context = [], cpu.CpuBackend.compute_context

    def record_context(backend, encoder, image, patch_mask):
        masks.append(patch_mask)
        return compute_context(backend, encoder, image, patch_mask)

    monkeypatch.setattr(cpu.CpuBackend, "compute_context", record_context)
    images = [PlanarImage(cv2.split(frame)) for frame in frames]
    create_estimator(0.4).estimate_batch([(image, index / 30) for index, image in enumerate(images)])
    return [mask.sum() for mask in masks[1:]]


def test_an_entering_object_gets_a_burst_of_contexts_for_its_own_patches(monkeypatch):
    frames = [GROUND.copy() for _ in range(42)]
    for index, frame in enumerate(frames[32:], 1):
        frame[40:80, : 3 * index] = 20
    static_count, *burst_counts = count_encoded_patches(monkeypatch, frames)
    assert static_count == 0
    assert 1 <= len(burst_counts) <= 5 and all(0 < count <= 6 for count in burst_counts)


def test_a_pan_gets_no_burst(monkeypatch):
    wide_ground = create_paving((WIDTH + 200, HEIGHT))
    wide_ground[:, np.arange(WIDTH + 200) % 90 < 40] //= 2
    counts = count_encoded_patches(monkeypatch, [wide_ground[:, 5 * index : 5 * index + WIDTH] for index in range(37)])
    assert 2 <= len(counts) <= 4 and max(counts) > PATCH_COUNT / 2


def test_encoding_only_the_changed_patches_approximates_encoding_all():
    before, after = (create_working_image(create_frame(position), PATCH_COUNT) for position in (0.3, 0.5))
    is_changed = np.abs(after - before)[0].reshape(3, HEIGHT // 16, 16, -1, 16).max((0, 2, 4)) > 0.02
    expected, encoder = create_encoder((HEIGHT, WIDTH)).encode_patches(after), create_encoder((HEIGHT, WIDTH))
    stale = encoder.encode_patches(before).copy()
    actual = encoder.encode_patches(after, is_changed)
    assert np.array_equal(actual[0, ~is_changed], stale[0, ~is_changed]) and not is_changed.all()
    assert np.abs(actual - expected)[0, is_changed].mean() < 0.3 * np.abs(stale - expected)[0, is_changed].mean()


def test_the_generator_runs_only_where_the_image_changes_near_its_matte():
    shapes = []

    def predict_residual(image):
        shapes.append(image.shape[2:])
        return image[:, :1].copy(), image[..., ::4, ::4] + 1

    predictor = RegionPredictor(predict_residual)
    for x, elapsed in [(70, 0), (90, 0.04), (110, 0.04), (110, 0.04), (110, 0.3)]:
        image = np.zeros((1, 3, 160, 320), np.float32)
        image[..., 70, x] = image[..., 20, 300] = 1
        predictor.advance_time(elapsed, is_keyframe=False)
        assert np.array_equal(predictor(image)[0], image[:, :1])
    # The fourth frame equals the third, and needs no run at all.
    assert shapes == [(160, 320), (80, 80), (80, 80), (160, 320)]
