"""A live session corrects every frame, however slow the context encoder is. No result depends on a clock."""

from concurrent.futures import Executor, Future

import pytest
import synthetic_scenes
from media_helpers import write_video

import vidshadow
from vidshadow.media.reader import read_frames
from vidshadow.realtime import session
from vidshadow.realtime.quality import MIN_PRESET
from vidshadow.realtime.reader import CapturedFrame, LiveReader

SIZE, FPS = (480, 270), 10
SHADOW_POSITIONS = [(0.25, 0.45), (0.75, 0.4), (0.45, 0.6), (0.8, 0.55), (0.25, 0.45)]
ENCODER_DELAY_FRAMES = 6


class DelayedFuture(Future):
    """Reports completion only after it has been polled for `ENCODER_DELAY_FRAMES` frames, or waited for."""

    poll_count = 0

    def done(self):
        self.poll_count += 1
        return self.poll_count > ENCODER_DELAY_FRAMES

    def result(self, timeout=None):
        self.poll_count = ENCODER_DELAY_FRAMES
        return super().result(timeout)


class DelayedExecutor(Executor):
    def submit(self, function, /, *arguments):
        future = DelayedFuture()
        future.set_result(function(*arguments))
        return future


@pytest.mark.parametrize("step_down_time", [None, 2.5])
def test_shadow_that_jumps_across_a_page_is_corrected_in_every_frame(
    tmp_path, monkeypatch, prepared_cache, step_down_time
):
    page = synthetic_scenes.create_page(SIZE)
    shadow_masks = [synthetic_scenes.create_hand_mask(SIZE, position) for position in SHADOW_POSITIONS]
    shaded_pages = [synthetic_scenes.apply_shadow(page, mask) for mask in shadow_masks]
    frames = [image for image in shaded_pages for _ in range(FPS)]
    path = write_video(tmp_path / "page.mkv", frames, codec="ffv1", pix_fmt="yuv444p", rate=FPS)

    class LosslessReader(LiveReader):
        """Delivers every frame on demand, so that none is dropped."""

        def start(self):
            self.frames = (CapturedFrame(frame, 0) for frame in read_frames(path))

    class ScriptedController:
        def __init__(self, preset):
            self.preset = preset

        def select_initial_preset(self, *_):
            pass

        def record_frame(self, frame_time, *_):
            if frame_time == step_down_time:
                self.preset = MIN_PRESET

    monkeypatch.setattr(session, "LiveReader", LosslessReader)
    monkeypatch.setattr(session, "AdaptiveQualityController", ScriptedController)
    monkeypatch.setattr(session, "ThreadPoolExecutor", lambda *_: DelayedExecutor())
    removal_ratios = [
        synthetic_scenes.compute_removal_ratio(frames[index], frame.image, page, shadow_masks[index // FPS])
        for index, frame in enumerate(vidshadow.live(path, order="rgb", backend="cpu"))
    ]
    assert len(removal_ratios) == len(frames)
    assert min(removal_ratios) > 0.5, " ".join(f"{ratio:.2f}" for ratio in removal_ratios)
