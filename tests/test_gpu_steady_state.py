"""Counts the transfers and blocking calls of the frame loop on a GPU.

The meta device stands for the GPU. Its tensors have no data, so any code that reads one on the host raises an error.
"""

import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import cv2
import media_helpers
import numpy as np
import pytest
import torch
from gpu_emulation import emulate_gpu
from torch.utils._python_dispatch import TorchDispatchMode

from vidshadow.backends import gpu, gpu_networks
from vidshadow.config import QUALITY_PRESETS, QualityPreset, Settings
from vidshadow.media.reader import read_frames
from vidshadow.pipeline.loop import FrameLoop, WritableFrame

FRAME_COUNT = 2 * gpu.BATCH_SIZE


class TransferCounter(TorchDispatchMode):
    """Counts the copies between devices. Those without `non_blocking` would block the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operator is torch.ops.aten.copy_.default:
            target, source, non_blocking = (*arguments, keywords.get("non_blocking", False))[:3]
            self._count_copy(source.device, target.device, non_blocking)
            if source.is_meta:
                return target
        elif operator is torch.ops.aten._to_copy.default:
            source = arguments[0]
            self._count_copy(source.device, keywords.get("device", source.device), keywords.get("non_blocking"))
        elif operator is torch.ops.aten.lift_fresh.default and arguments[0].is_meta:
            self.counts["blocking upload"] += 1
        return operator(*arguments, **keywords)

    def _count_copy(self, source, target, non_blocking):
        if source.type != target.type:
            self.counts["blocking " * (not non_blocking) + ("upload" if target.type == "meta" else "download")] += 1


@pytest.fixture
def run_loop(prepared_cache, monkeypatch, tmp_path):
    """Return a function that runs a masked frame loop, and returns the counts of everything after its first batch."""
    blocking_calls, launches = emulate_gpu(monkeypatch, "meta"), []
    monkeypatch.setitem(QUALITY_PRESETS, "balanced", QualityPreset(60, 0))
    monkeypatch.setattr(gpu, "check_triton_kernels", lambda _: None)
    monkeypatch.setattr(gpu_networks, "_check_output", lambda *_: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It rejects the meta device.
    kernel_class = type(pytest.importorskip("vidshadow_kernels.triton_apply").apply_kernel)
    monkeypatch.setattr(kernel_class, "run", lambda kernel, *_, **__: launches.append(kernel.fn.__name__))
    frames = list(read_frames(media_helpers.write_video(tmp_path / "in.mp4", gpu.BATCH_SIZE + FRAME_COUNT)))
    cv2.imwrite(tmp_path / "mask.png", np.tri(frames[0].height, frames[0].width, dtype=np.uint8) * 255)

    def run_frames(make_writable=None):
        with FrameLoop(Settings(backend="cuda", protect=tmp_path / "mask.png", strength=0.8)) as loop:
            loop.make_writable = make_writable or loop.make_writable
            with TransferCounter():
                loop.run(frames[: gpu.BATCH_SIZE], [])
            blocking_calls.clear()
            launches.clear()
            with TransferCounter() as counter:
                loop.run(frames[gpu.BATCH_SIZE :], [])
        assert Counter(launches) == {"downscale_kernel": FRAME_COUNT, "apply_kernel": FRAME_COUNT}
        return counter.counts, blocking_calls

    return run_frames


def create_device_image(frame):
    image = frame.make_writable_planar()[1]
    return replace(image, planes=[torch.empty(plane.shape, dtype=torch.uint8, device="meta") for plane in image.planes])


def test_frames_on_the_gpu_cause_no_transfer_and_no_blocking_call(run_loop):
    assert run_loop(lambda frame: WritableFrame(create_device_image(frame), lambda: (frame, None), None)) == ({}, [])


def test_frames_on_the_host_are_copied_once_each_way_and_only_the_encoder_thread_waits(run_loop):
    counts, blocking_calls = run_loop()
    assert counts == {"upload": 3 * FRAME_COUNT, "download": 3 * FRAME_COUNT}
    assert len(blocking_calls) == 3 * FRAME_COUNT
    assert threading.current_thread() not in blocking_calls


def test_the_counter_detects_blocking_transfers():
    tensor = torch.zeros(2, device="meta")
    with TransferCounter() as counter:
        torch.zeros(2).to("meta")
        torch.zeros(2).copy_(tensor)
        for read in (tensor.cpu, tensor.tolist, tensor[0].item):
            with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
                read()
    assert set(counter.counts) == {"blocking upload", "blocking download"}
