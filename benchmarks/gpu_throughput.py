"""GPU throughput: each stage, frames that stay on the GPU, a whole file, NVDEC alone and the paper's generator."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import vidshadow
from vidshadow.backends.driver import describe_tensorrt
from vidshadow.backends.gpu import get_cuda_device
from vidshadow.backends.self_test import create_test_image
from vidshadow.config import BackendName, Settings
from vidshadow.engine.estimator import Estimator
from vidshadow.engine.preprocess import create_working_image
from vidshadow.engine.renderer import start_render
from vidshadow.engine.scene_plate import create_initial_state
from vidshadow.engine.state import create_options
from vidshadow.image import ColorSpec, PlanarImage
from vidshadow.models.s3r import PaperGenerator

WIDTH, HEIGHT = 1920, 1080
MEASUREMENT_SECONDS = 1.5
CLIP_FRAME_COUNT = 1000


def report_rate(label: str, function: Callable[[], object], frame_count: int = 1) -> None:
    """Print the rate of `function`, which processes `frame_count` frames per call, after one warm-up call."""
    function()
    torch.cuda.synchronize()
    start_time, call_count = time.perf_counter(), 0
    while not call_count or time.perf_counter() - start_time < MEASUREMENT_SECONDS:
        function()
        call_count += 1
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start_time) / (call_count * frame_count)
    print(f"{label:<52}{1 / seconds:9.0f} fps {1000 * seconds:8.3f} ms", flush=True)


def create_yuv420() -> np.ndarray:
    luma = (16 + 219 * create_test_image(HEIGHT, WIDTH)[1]).astype(np.uint8)
    return np.vstack([luma, np.full((HEIGHT // 2, WIDTH), 128, np.uint8)])


def measure_backend(name: BackendName, *, profile: bool) -> None:
    estimator, yuv, times = Estimator(Settings(backend=name)), create_yuv420(), itertools.count(0, 1 / 25)
    transfer, batch_size = estimator.backend.transfer, estimator.backend.batch_size
    planes = yuv[:HEIGHT], *yuv[HEIGHT:].reshape(2, HEIGHT // 2, WIDTH // 2)
    host_image = PlanarImage(planes, ColorSpec(8, (0.2126, 0.0722), False), (1, 1))
    device_image = transfer.upload_image(host_image)
    for reason in estimator.backend.skipped_backends:
        print(f"{name}: not using {reason}")

    def relight_batch(source: PlanarImage, frame_count: int) -> None:
        copy = np.copy if isinstance(source.planes[0], np.ndarray) else torch.clone
        images = [replace(source, planes=tuple(map(copy, source.planes))) for _ in range(frame_count)]
        estimates = estimator.estimate_batch(list(zip(images, times, strict=False)))
        for wait in [start_render(*pair, 1) for pair in zip(images, estimates, strict=True)]:
            wait()

    report_rate(f"{name}: frames on the GPU", lambda: relight_batch(device_image, batch_size), batch_size)
    report_rate(f"{name}: frames on the host", lambda: relight_batch(host_image, batch_size), batch_size)
    report_rate(f"{name}: frames on the host, singly", lambda: relight_batch(host_image, 1))

    patch_count, estimate = estimator.preset.patch_count, estimator.estimate_frame(device_image, next(times))
    images = [transfer.to_device(create_working_image(device_image, patch_count))] * batch_size
    backend = estimator.backend.call_with_fallback(lambda backend: backend)
    stepper = backend.create_stepper(
        create_initial_state(images[0].shape[2:]), "sdr", create_options(estimator.settings, 2), None
    )
    report_rate("  downscale", lambda: create_working_image(device_image, patch_count))
    report_rate("  context network", lambda: backend.compute_contexts(images, "sdr"), batch_size)
    report_rate("  context network and step", lambda: stepper.run_steps(images, [0.04] * batch_size, 0), batch_size)
    report_rate("  apply", lambda: start_render(device_image, estimate, 0))
    if profile:
        with torch.profiler.profile() as profiler:
            relight_batch(device_image, batch_size)
            torch.cuda.synchronize()
        print(profiler.key_averages().table("self_device_time_total", row_limit=25, max_name_column_width=70))


def measure_paper_generator() -> None:
    generator = PaperGenerator().to(device := get_cuda_device()).eval().requires_grad_(False)
    image = torch.rand(1, 3, HEIGHT, WIDTH, device=device)
    report_rate("the paper's generator, eager FP32, at full size", lambda: generator.translate_rgb(image))


def write_clip(path: Path) -> None:
    """Write a panning H.264 clip."""
    import av

    yuv = create_yuv420()
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "veryfast"}, width=WIDTH, height=HEIGHT)
        for index in range(CLIP_FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(yuv, 2 * index, 1), "yuv420p")))
        container.mux(stream.encode())


def measure_file(backend_names: list[BackendName], directory: Path) -> None:
    import av

    from vidshadow.media.surfaces import create_accelerator

    def decode_clip() -> None:
        with av.open(clip, hwaccel=create_accelerator()) as container:
            for _ in container.decode(video=0):
                pass

    write_clip(clip := directory / "clip.mp4")
    try:
        report_rate("NVDEC alone", decode_clip, CLIP_FRAME_COUNT)
    except (av.FFmpegError, RuntimeError) as error:
        print(f"NVDEC is not available: {error}")
    for name in backend_names:
        start_time = time.perf_counter()
        summary = vidshadow.process(clip, directory / f"{name}.mp4", backend=name)
        rate = summary.frames / (time.perf_counter() - start_time)
        print(f"{name}: whole file: {rate:.0f} fps, {summary.decoder} to {summary.encoder}; skipped {summary.skipped}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name(get_cuda_device())}, torch {torch.__version__}, {WIDTH}x{HEIGHT}")
    backend_names: list[BackendName] = ["cuda", "tensorrt"] if describe_tensorrt() else ["cuda"]
    for name in backend_names:
        measure_backend(name, profile=arguments.profile)
    measure_paper_generator()
    with tempfile.TemporaryDirectory() as directory:
        measure_file(backend_names, Path(directory))


if __name__ == "__main__":
    main()
