"""Connects the frame loop to files: opens a video or photo, and the writers that match it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from vidshadow.config import Encoding, Settings, TimeRange
from vidshadow.errors import VidshadowError
from vidshadow.media.frames import Frame
from vidshadow.media.images import read_image
from vidshadow.media.outputs import open_matte_writer, open_video_writer
from vidshadow.media.reader import VideoReader, open_video_reader
from vidshadow.pipeline.loop import FrameLoop, get_preroll_seconds
from vidshadow.pipeline.outputs.base import FrameResult, Output, Writer
from vidshadow.pipeline.outputs.image_writer import ImageWriter
from vidshadow.pipeline.paths import classify_input
from vidshadow.pipeline.summary import Progress
from vidshadow.pipeline.threads import read_ahead


class ImageJob:
    """A photo and its frame loop. It has the methods of `VideoJob`, and ignores their video-only options."""

    corruption_message = None

    def __init__(self, stack: ExitStack, path: Path, loop: FrameLoop, *, overwrite: bool) -> None:
        self._stack, self.loop, self._overwrite = stack, loop, overwrite
        self.source = read_image(path)
        self.decoder_name = self.source.image_format.lower()

    def enter_context[Value](self, context: AbstractContextManager[Value]) -> Value:
        return self._stack.enter_context(context)

    def open_writer(self, path: Path, encoding: Encoding, **_: Any) -> Writer:
        return ImageWriter(self._stack, path, lossless=encoding.lossless, overwrite=self._overwrite)

    def open_matte_writer(self, path: Path, encoding: Encoding, **_: Any) -> Writer:
        return ImageWriter(self._stack, path, overwrite=self._overwrite)

    def run(self, outputs: Sequence[Output], progress: Progress | None) -> None:
        self.loop.run([self.source], outputs)


class VideoJob:
    """A video reader and its frame loop. Decoding, relighting and encoding overlap on three threads."""

    def __init__(
        self, stack: ExitStack, reader: VideoReader, loop: FrameLoop, *, overwrite: bool, first_track_only: bool
    ) -> None:
        self._stack, self.loop, self._overwrite = stack, loop, overwrite
        self._open_readers = stack.enter_context(ExitStack())
        self.set_source(reader)
        self._tracks = reader.tracks[:1] if first_track_only else reader.tracks
        self.decoder_name = reader.tracks[0].decoder_name
        loop.primary_track_index = reader.tracks[0].index

    @property
    def corruption_message(self) -> str | None:
        return self.source.corruption_message

    def set_source(self, reader: VideoReader) -> None:
        """Decode with `reader`, which the job closes."""
        self.source = self._open_readers.enter_context(reader)

    def enter_context[Value](self, context: AbstractContextManager[Value]) -> Value:
        return self._stack.enter_context(context)

    def open_writer(self, path: Path, encoding: Encoding, **options: Any) -> Writer:
        """`options` are keywords of `open_video_writer`."""
        return self._open_with(open_video_writer, path, encoding, options)

    def open_matte_writer(self, path: Path, encoding: Encoding, **options: Any) -> Writer:
        return self._open_with(open_matte_writer, path, encoding, options)

    def run(self, outputs: Sequence[Output], progress: Progress | None) -> None:
        reader, track_indices = self.source, {track.index for track in self._tracks}
        items = (item for item in reader if not isinstance(item, Frame) or item.track_index in track_indices)

        def report_progress(result: FrameResult[Frame]) -> None:
            if progress:
                progress(result.index + 1, reader.get_progress_fraction(result.time))

        # The decoder thread closes the readers: closing one during a read would free memory that is in use.
        with read_ahead(items, self._open_readers.pop_all().close) as buffered_items:
            self.loop.run(buffered_items, outputs, report_progress)
        if not self.loop.frame_count:
            raise VidshadowError(f"{reader.name} has no frames in the requested time range")

    def _open_with(self, open_writer: Callable[..., Any], path: Path, encoding: Encoding, options: Any) -> Writer:
        writer = open_writer(path, self.source, encoding, overwrite=self._overwrite, tracks=self._tracks, **options)
        return self.enter_context(writer)


@contextmanager
def open_job(
    source: Path,
    settings: Settings,
    time_range: TimeRange,
    *,
    overwrite: bool,
    fps: float = 25,
    threads: int | None = None,
    first_track_only: bool = False,
    progress: Progress | None = None,
) -> Iterator[ImageJob | VideoJob]:
    """Open `source`. The job's writers are committed if the block raises no exception, and discarded otherwise."""
    input_kind = classify_input(source)
    with ExitStack() as stack:
        loop_settings = settings.for_stills() if input_kind == "image" else settings
        loop = stack.enter_context(FrameLoop(loop_settings, threads=threads, fps=fps))
        job: ImageJob | VideoJob
        if input_kind == "image":
            job = ImageJob(stack, source, loop, overwrite=overwrite)
        else:
            reader = open_video_reader(source, time_range, fps=fps, preroll_seconds=get_preroll_seconds(settings))
            job = VideoJob(stack, reader, loop, overwrite=overwrite, first_track_only=first_track_only)
        if input_kind != "pipe":
            loop.mask.check_input(source, time_range, progress)
        yield job
