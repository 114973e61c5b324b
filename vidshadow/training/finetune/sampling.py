"""Samples a bounded number of working-size frames, evenly spread, from footage of any length."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from vidshadow.batch.walk import InputTree
from vidshadow.config import QUALITY_PRESETS, Settings, TimeRange
from vidshadow.engine.hdr import ToneMapper
from vidshadow.engine.preprocess import create_working_image
from vidshadow.errors import VidshadowError
from vidshadow.image import PlanarImage
from vidshadow.media.capture import Capture
from vidshadow.media.frames import Frame
from vidshadow.media.images import IMAGE_FORMATS, read_image
from vidshadow.media.network import URL_PATTERN
from vidshadow.media.reader import open_video_reader
from vidshadow.pipeline.paths import classify_input
from vidshadow.realtime.reader import LiveReader
from vidshadow.training.batch import to_uint8
from vidshadow.training.finetune.budget import TimeBudget, order_coarse_to_fine
from vidshadow.training.finetune.mining.scenes import MIN_STATIONARY_SECONDS, SampledFrame

log = logging.getLogger(__name__)

MIN_FRAMES_PER_SOURCE = 6
"""A source gives this many frames even if the time budget is exhausted."""

MAX_SEQUENTIAL_SECONDS = 180
"""A longer video is sampled by seeking to key frames."""


def sample_footage(
    footage: list[str],
    max_count: int,
    record_seconds: float | None,
    budget: TimeBudget,
    time_fraction: float,
    report_progress: Callable[[], None],
) -> list[SampledFrame]:
    """Return about `max_count` frames of files, directories and, with `record_seconds`, cameras and streams.

    Files get `time_fraction` of what remains of `budget`. Recording does not count against it.
    """
    live_names = [name for name in footage if URL_PATTERN.match(name) or (record_seconds and not _is_stored(name))]
    if live_names and not record_seconds:
        raise VidshadowError("a camera or stream has no end: set the recording time with --record")
    still_paths, video_paths = list_media_files([Path(name) for name in footage if name not in live_names])
    video_paths = select_evenly(video_paths, max_count // MIN_FRAMES_PER_SOURCE)
    stored_count = len(video_paths) + bool(still_paths)
    quota = max(max_count // max(len(live_names) + stored_count, 1), MIN_FRAMES_PER_SOURCE)
    source_seconds = budget.allocate_fraction(time_fraction).seconds / max(stored_count, 1)
    frames = _sample_stills(still_paths, quota, TimeBudget(source_seconds), report_progress)
    for path in video_paths:
        frames += _sample_video(path, quota, source_seconds, report_progress)
    for capture in map(Capture, live_names):
        log.info("Recording %s for %g s (Ctrl-C stops the recording)", capture.name, record_seconds)
        with budget.pause_clock():
            frames += _subsample_frames(capture.name, _iter_live_frames(LiveReader(capture, record_seconds)), quota)
    return frames


def read_references(paths: list[Path], max_count: int, budget: TimeBudget) -> list[np.ndarray]:
    """Return up to `max_count` of the still images in the files and directories `paths`, as uint8 at working size."""
    return [frame.image for frame in _sample_stills(list_media_files(paths)[0], max_count, budget, lambda: None)]


def list_media_files(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the still images and the videos among `paths`, searching directories recursively."""
    still_paths: list[Path] = []
    video_paths: list[Path] = []
    for path in paths:
        if not path.is_dir():
            (still_paths if classify_input(path) == "image" else video_paths).append(path)
            continue
        file_paths = [path / name for name in InputTree(path).iter_entries() if isinstance(name, Path)]
        if not file_paths:
            raise VidshadowError(f"{path} contains no videos or images")
        for file_path in file_paths:
            (still_paths if file_path.suffix.lower() in IMAGE_FORMATS else video_paths).append(file_path)
    return still_paths, video_paths


def select_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    return items if len(items) <= max_count else [items[index * len(items) // max_count] for index in range(max_count)]


def _is_stored(name: str) -> bool:
    return Path(name).is_file() or Path(name).is_dir()


def _convert_to_working_rgb(image: PlanarImage) -> np.ndarray:
    coded = torch.from_numpy(create_working_image(image, QUALITY_PRESETS[Settings.quality].patch_count))
    return to_uint8(np.dstack(list(ToneMapper(image.color.transfer)(coded)[0].numpy())))


def _convert_frame(source: str, frame: Frame) -> SampledFrame:
    return SampledFrame(_convert_to_working_rgb(frame.make_writable_planar()[1]), source, frame.time)


def _iter_indices(count: int, budget: TimeBudget, report_progress: Callable[[], None]) -> Iterator[int]:
    """Yield range(`count`) from coarse to fine, until `budget` is exhausted."""
    for rank, index in enumerate(order_coarse_to_fine(count)):
        if rank >= MIN_FRAMES_PER_SOURCE and budget.is_exhausted:
            return
        report_progress()
        yield index


def _sample_stills(
    paths: list[Path], max_count: int, budget: TimeBudget, report_progress: Callable[[], None]
) -> list[SampledFrame]:
    paths = select_evenly(paths, max_count)
    images = {
        index: _convert_to_working_rgb(read_image(paths[index]).image)
        for index in _iter_indices(len(paths), budget, report_progress)
    }
    return [SampledFrame(images[index], str(paths[index]), None) for index in sorted(images)]


def _sample_video(
    path: Path, max_count: int, seconds: float, report_progress: Callable[[], None]
) -> list[SampledFrame]:
    """Decode a short video sequentially. Seek to key frames in a long one, or once most of `seconds` is used."""
    budget, frames = TimeBudget(seconds), []
    with open_video_reader(path, video_only=True) as reader:
        # A pipe cannot be reopened, so it is treated as a video of unknown duration.
        duration, resume_time = None if classify_input(path) == "pipe" else reader.duration, 0.0
        if not duration or duration <= MAX_SEQUENTIAL_SECONDS:
            decode_budget, is_complete = budget.allocate_fraction(0.75), False

            def iter_frames_within_budget() -> Iterator[Frame]:
                nonlocal resume_time, is_complete
                for index, frame in enumerate(reader.iter_frames()):
                    yield frame
                    report_progress()
                    resume_time = frame.time
                    has_minimum = index >= MIN_FRAMES_PER_SOURCE and frame.time > 2 * MIN_STATIONARY_SECONDS
                    if has_minimum and decode_budget.is_exhausted:
                        return
                is_complete = True

            frames = _subsample_frames(str(path), iter_frames_within_budget(), max_count, (duration or 0) / max_count)
            if reader.corruption_message:
                log.warning("%s", reader.corruption_message)
            if is_complete or not duration or resume_time >= duration:
                return frames
    seek_times = np.linspace(resume_time, duration, max(max_count - len(frames), 1), endpoint=False)
    frames_by_time = {frame.time: frame for frame in frames}
    for index in _iter_indices(len(seek_times), budget, report_progress):
        try:
            time_range = TimeRange(float(seek_times[index]))
            with open_video_reader(path, time_range, video_only=True, keyframes_only=True) as reader:
                keyframe = next(reader.iter_frames(), None)
        except VidshadowError as error:
            # The stated duration can exceed the last frame's time, as in a truncated file.
            log.debug("No frame at %g s: %s", seek_times[index], error)
            continue
        if keyframe and keyframe.time not in frames_by_time:
            frames_by_time[keyframe.time] = _convert_frame(str(path), keyframe)
    return sorted(frames_by_time.values(), key=lambda frame: frame.time or 0)


def _subsample_frames(
    source: str, frames: Iterable[Frame], max_count: int, interval_seconds: float = 0
) -> list[SampledFrame]:
    """Keep `frames` that are `interval_seconds` apart, and widen that whenever twice `max_count` have been kept."""
    samples: list[SampledFrame] = []
    first_time = next_time = None
    for frame in frames:
        if next_time is not None and frame.time < next_time:
            continue
        first_time = frame.time if first_time is None else first_time
        samples.append(_convert_frame(source, frame))
        if len(samples) == 2 * max_count:
            samples, interval_seconds = samples[1::2], (frame.time - first_time) / max_count
        # The tolerance keeps a frame whose timestamp was rounded down.
        next_time = frame.time + 0.9 * interval_seconds
    return select_evenly(samples, max_count)


def _iter_live_frames(reader: LiveReader) -> Iterator[Frame]:
    with reader:
        # Loading the kernels can take seconds, which must not count against the recording time.
        _convert_frame("", reader.track.first_frame)
        reader.start()
        with suppress(KeyboardInterrupt):
            yield from (frame for frame, _ in reader.frames)
    if reader.error:
        raise reader.error
