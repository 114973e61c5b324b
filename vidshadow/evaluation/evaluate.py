"""Runs the pipeline on image pairs and clips, and scores its output."""

import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

import cv2
import numpy as np

from vidshadow.config import Encoding, Settings
from vidshadow.errors import VidshadowError
from vidshadow.evaluation import video_metrics
from vidshadow.evaluation.contact_sheet import EXAMPLE_COUNT, Example, select_worst_frames
from vidshadow.evaluation.image_metrics import PairMetrics
from vidshadow.evaluation.metrics import Scores
from vidshadow.evaluation.video_metrics import ClipScores, FrameView
from vidshadow.media.frames import Frame
from vidshadow.media.images import read_image
from vidshadow.media.reader import read_frames
from vidshadow.pipeline.loop import FrameLoop
from vidshadow.pipeline.paths import classify_input
from vidshadow.pipeline.process import run_job
from vidshadow.pipeline.request import Request
from vidshadow.pipeline.summary import Progress
from vidshadow.training.datasets import find_pairs


@dataclass(frozen=True)
class EvaluationResult:
    name: str
    count: int
    """The number of pairs or frames."""
    scores: Scores
    examples: list[Example]
    """The worst pairs or frames."""


def check_evaluation_input(path: Path) -> None:
    """Raise `VidshadowError` unless `path` is a directory of pairs or a video file."""
    if path.is_dir():
        find_pairs(path)
    elif classify_input(path) not in ("video", "sequence"):
        raise VidshadowError(f"{path} is not a video file: give a clip, or a directory of image pairs")


def evaluate_input(
    path: Path, settings: Settings, *, adjust: bool = False, progress: Progress | None = None
) -> EvaluationResult:
    """Score a directory of pairs or a clip. `adjust` applies to pairs only."""
    if path.is_dir():
        return evaluate_pairs(str(path), find_pairs(path), settings, adjust=adjust, progress=progress)
    return evaluate_clip(path, settings, progress)


def evaluate_pairs(
    name: str,
    pairs: list[tuple[Path, Path]],
    settings: Settings,
    *,
    adjust: bool = False,
    progress: Progress | None = None,
) -> EvaluationResult:
    """Score (shadowed, ground truth) image files. The examples are those with the lowest PSNR."""
    metrics, examples = PairMetrics(adjust=adjust), list[Example]()
    mask_paths = [_find_mask(source_path) for source_path, _ in pairs]
    with FrameLoop(settings.for_stills()) as loop:
        for index, ((source_path, truth_path), mask_path) in enumerate(zip(pairs, mask_paths, strict=True)):
            still = read_image(source_path)
            source = still.to_rgb_array().copy()
            loop.run([still], [])  # Modifies `still`.
            output, truth = still.to_rgb_array(), _resize_to(read_image(truth_path).to_rgb_array(), source)
            mask = _resize_to(read_image(mask_path).to_rgb_array(), source)[..., 0] > 127 if mask_path else None
            scores, truth = metrics.add_pair(source, output, truth, mask)
            examples.append(Example(source_path.name, "psnr", scores["psnr"], (source, output, truth)))
            examples = sorted(examples, key=lambda example: example.value)[:EXAMPLE_COUNT]
            if progress:
                progress(index + 1, (index + 1) / len(pairs))
    return EvaluationResult(name, len(pairs), metrics.get_scores(), examples)


def _find_mask(source_path: Path) -> Path | None:
    """Return the shadow mask of an image in X_A/ or shadow/, or None if there is no X_B/ or mask/ beside those."""
    source_directory = source_path.parent
    name = f"{source_directory.name[:-1]}B" if source_directory.name.endswith("_A") else "mask"
    if not (mask_directory := source_directory.parent / name).is_dir():
        return None
    for mask_path in (mask_directory / f"{source_path.stem}.png", mask_directory / source_path.name):
        if mask_path.exists():
            return mask_path
    raise VidshadowError(f"{source_path} has no mask named {source_path.stem}.png in {mask_directory}")


def _resize_to(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return cv2.resize(image, reference.shape[1::-1], interpolation=cv2.INTER_AREA)


def evaluate_clip(path: Path, settings: Settings, progress: Progress | None = None) -> EvaluationResult:
    """Score the lossless output for `path`, against NAME.labels.mkv or NAME.objects.mkv, or else as shadow-free."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory) / "output.mkv"
        encoding = Encoding(lossless=True)
        request = Request(source=path, output=output_path, settings=settings, encoding=encoding, resumable=False)
        frame_count = run_job(request, progress).frames
        clip_scores = measure_clip(path, output_path)
        worst_frames = select_worst_frames(clip_scores.frame_scores) or {0: ("object_damage", 0.0)}
        with closing(_iter_views(path, output_path)) as frames:
            examples = {
                index: Example(f"frame {index}", *worst_frames[index], [view.get_rgb() for view in views])
                for index, views in enumerate(islice(frames, max(worst_frames) + 1))
                if index in worst_frames
            }
    return EvaluationResult(str(path), frame_count, clip_scores.scores, [examples[index] for index in worst_frames])


def measure_clip(path: Path, output_path: Path) -> ClipScores:
    """Score `output_path`, a lossless result for the clip `path`, by the labels or masks beside `path`."""
    if (labels_path := path.with_suffix(".labels.mkv")).exists():
        return video_metrics.measure_labeled_clip(lambda: _iter_views(path, output_path, labels_path))
    if (objects_path := path.with_suffix(".objects.mkv")).exists():
        return video_metrics.measure_object_clip(_iter_views(path, output_path, objects_path))
    return video_metrics.measure_clean_clip(_iter_views(path, output_path))


def _iter_views(*paths: Path) -> Generator[tuple[FrameView, ...]]:
    """Decode `paths` in lockstep. Raise `VidshadowError` unless all have the same frame count and constant size."""
    with ExitStack() as stack:
        shapes = set()
        for frames in zip_longest(*(stack.enter_context(closing(read_frames(path))) for path in paths)):
            views = tuple(_create_view(frame) for frame in frames if frame is not None)
            shapes |= {view.luma.shape for view in views}
            if len(views) < len(paths) or len(shapes) > 1:
                raise VidshadowError(f"{paths[-1]} does not match {paths[0]} in frame size and frame count")
            yield views


def _create_view(frame: Frame) -> FrameView:
    luma = np.ascontiguousarray(frame.orientation.to_display(frame.make_writable_planar()[1].get_luma_levels()))
    # to_rgb_array() stretches non-square pixels, and the resize restores the stored grid.
    return FrameView(luma, lambda: _resize_to(frame.to_rgb_array(), luma))
