"""Files through the GPU pipeline. Without a GPU, CUDA is emulated and software codecs replace NVDEC and NVENC."""

import media_helpers
import numpy as np
import pytest
import torch
from gpu_emulation import cuda_backend  # noqa: F401

import vidshadow
from vidshadow.backends.driver import count_gpus
from vidshadow.backends.gpu_networks import GpuNetworks
from vidshadow.config import QUALITY_PRESETS, Encoding, QualityPreset
from vidshadow.media import surfaces
from vidshadow.media.reader import open_video_reader

pytestmark = pytest.mark.usefixtures("prepared_cache", "cuda_backend")


@pytest.fixture(autouse=True)
def _emulate_hardware_codecs(monkeypatch):
    monkeypatch.setitem(QUALITY_PRESETS, "balanced", QualityPreset(60, 0))
    if not count_gpus():
        monkeypatch.setattr(surfaces, "create_accelerator", lambda: None)
        monkeypatch.setattr(surfaces, "create_cuda_context", lambda: None)
        # libx264 takes NV12 but not P010, so the 10-bit case is a GPU without an encoder.
        monkeypatch.setattr(surfaces, "NVENC_ENCODERS", {"nv12": "libx264", "p010le": "libx264"})


def write_input(path, pixel_format, frame_count=3, **options):
    # Most NVDEC generations decode 10 bits only in HEVC.
    codec = "libx265" if pixel_format == "yuv420p10le" else "libx264"
    return media_helpers.write_video(path, frame_count, codec=codec, pix_fmt=pixel_format, **options)


def list_skipped_parts(summary):
    return [entry.split(":")[0] for entry in summary.skipped]


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv420p10le"])
def test_frames_that_stay_on_the_gpu_match_the_cpu(tmp_path, pixel_format):
    source = write_input(
        tmp_path / "in.mp4", pixel_format, times=[0, 40, 130], prepare=media_helpers.with_audio(), colorspace=1
    )
    paths = tmp_path / "gpu.mp4", tmp_path / "cpu.mp4"
    summary = vidshadow.process(source, paths[0], backend="cuda")
    cpu_summary = vidshadow.process(source, paths[1], backend="cpu")
    assert (summary.backend, summary.decoder) == ("cuda", f"{cpu_summary.decoder} (on the GPU)")
    assert count_gpus() or list_skipped_parts(summary) == ["nvenc"] * (pixel_format == "yuv420p10le")
    assert summary.shadow_share == pytest.approx(cpu_summary.shadow_share, rel=0.1)
    assert summary.shadow_share > 0.02
    assert media_helpers.read_frame_times(paths[0]) == media_helpers.read_frame_times(source)
    assert media_helpers.read_packets(paths[0], audio=0) == media_helpers.read_packets(source, audio=0)
    for actual, expected in zip(*map(media_helpers.decode_frames, paths), strict=True):
        assert (actual.format.name, actual.colorspace) == (expected.format.name, expected.colorspace)
        assert np.abs(media_helpers.to_rgb(actual) - media_helpers.to_rgb(expected).astype(int)).mean() < 3


@pytest.mark.parametrize(
    ("pixel_format", "skipped_part"),
    [("yuv420p", "nvenc"), ("yuvj420p", "nvenc"), ("yuv420p10le", "nvenc"), ("yuv444p", "nvdec")],
)
def test_every_gpu_path_is_bit_exact_at_strength_zero(tmp_path, pixel_format, skipped_part):
    paths = write_input(tmp_path / "in.mp4", pixel_format, 1), tmp_path / "out.mkv"
    summary = vidshadow.process(*paths, backend="cuda", strength=0, lossless=True)
    assert list_skipped_parts(summary) == [skipped_part]
    assert ("GPU" in summary.decoder) == (skipped_part != "nvdec")
    expected, actual = (media_helpers.get_planes(media_helpers.decode_frames(path)[0]) for path in paths)
    assert all(map(np.array_equal, actual, expected))


def test_a_gpu_that_fails_on_the_first_frames_is_not_claimed_by_the_summary(tmp_path, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(GpuNetworks, "compute_contexts", run_out_of_memory)
    summary = vidshadow.process(write_input(tmp_path / "in.mp4", "yuv420p"), tmp_path / "out.mp4")
    assert (summary.backend, summary.decoder, summary.encoder, summary.frames) == ("cpu", "h264", "libx264", 3)
    assert list_skipped_parts(summary) == ["tensorrt", "cuda"]


def test_a_surface_of_another_size_is_scaled_for_the_encoder(tmp_path):
    with open_video_reader(write_input(tmp_path / "in.mp4", "yuv420p", 1)) as reader:
        codec = surfaces.SurfaceCodec(reader, 0)
    with codec.reader:
        if reason := codec.select_encoder(Encoding(), "mp4"):
            assert count_gpus()
            pytest.skip(f"needs NVENC: {reason}")
        frame = codec.reader.tracks[0].first_frame
        surface, _ = codec.create_surface(frame)
        gray_surface = surface.new_full((48, 64), 128)
        gray_surface[:32] = 235
        result = codec.wrap_surface(frame, gray_surface)
        assert (result.width, result.height) == (frame.width, frame.height)
        assert result.to_rgb_array().min() > 250
