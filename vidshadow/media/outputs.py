"""Opens a `VideoWriter` on a file, an image sequence or standard output. Files appear only when complete."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write
from vidshadow.media.compositing import attach_alpha, create_matte_frame
from vidshadow.media.containers import ANIMATIONS, OutputFormat, select_container
from vidshadow.media.headers import ANIMATION_DEMUXERS, get_play_count, is_lossless_webp
from vidshadow.media.reader import PIPE, VideoReader, open_video_reader
from vidshadow.media.sequence import ImageSequence
from vidshadow.media.tracks import VideoTrack
from vidshadow.media.writer import FrameTransform, VideoWriter

log = logging.getLogger(__name__)

DEFAULT_ENCODING = Encoding()
LOSSLESS_MATTE_SUFFIXES = (".mkv", ".mp4", ".mov", ".png")
LAYER_ENCODING = Encoding(codec="prores", codec_options={"profile": "4444"})


def select_output_format(path: Path, encoding: Encoding, extension: str | None = None) -> OutputFormat:
    extension = extension or ("mkv" if path == PIPE else path.suffix)
    suffix, container = f".{extension.removeprefix('.')}", select_container(path, extension)
    if container == "webp" and ImageSequence.is_pattern(path):
        return OutputFormat("image2", suffix, replace(encoding, codec=encoding.codec or "libwebp"))
    return OutputFormat(container, suffix, encoding)


def open_video_writer(
    path: Path,
    reader: VideoReader,
    encoding: Encoding = DEFAULT_ENCODING,
    *,
    extension: str | None = None,
    overwrite: bool = False,
    transform: FrameTransform | None = None,
    video_only: bool = False,
    tracks: Sequence[VideoTrack] | None = None,
    on_gpu: bool = False,
    checkpoint_path: Path | None = None,
) -> VideoWriter:
    """`extension` selects the container in place of the suffix of `path`. See `VideoWriter` for the other options."""
    output_format = replace(select_output_format(path, encoding, extension), on_gpu=on_gpu)
    options: dict[str, str] = {}
    if reader.format_name in ANIMATION_DEMUXERS:
        output_format, options = _match_animation(path, output_format, reader)
    with ExitStack() as resources:
        if output_format.container == "image2":
            if not ImageSequence.is_pattern(path):
                example = f"frame_%05d{output_format.suffix}"
                raise VidshadowError(f"a video needs numbered images: name the output like {example}")
            staging = ImageSequence(path).stage_files(overwrite=overwrite, number_offset=_get_first_number(reader))
            url, options["frame_pts"] = resources.enter_context(staging).get_ffmpeg_pattern(), "1"
        elif path == PIPE:
            url = f"pipe:{sys.stdout.fileno()}"
        else:
            url = f"file:{resources.enter_context(atomic_write(path, overwrite=overwrite))}"
        return VideoWriter(
            url,
            output_format,
            reader,
            name="standard output" if path == PIPE else str(path),
            transform=transform,
            video_only=video_only,
            tracks=tracks,
            options=options,
            checkpoint_path=checkpoint_path,
            resources=resources.pop_all(),
        )


def open_matte_writer(
    path: Path,
    reader: VideoReader,
    encoding: Encoding = DEFAULT_ENCODING,
    *,
    overwrite: bool = False,
    tracks: Sequence[VideoTrack] | None = None,
    checkpoint_path: Path | None = None,
) -> VideoWriter:
    """Open a writer for the frames of `create_matte_frame`.

    It uses `encoding` if that names a codec that the container supports, and is otherwise lossless where possible.
    """

    def open_writer(matte_encoding: Encoding) -> VideoWriter:
        return open_video_writer(
            path,
            reader,
            matte_encoding,
            overwrite=overwrite,
            transform=lambda frame: create_matte_frame(frame)[0],
            video_only=True,
            tracks=tracks,
            checkpoint_path=checkpoint_path,
        )

    if follows_codec := encoding.codec and not ImageSequence.is_pattern(path):
        with suppress(VidshadowError):  # An error that the codec did not cause is raised again below.
            return open_writer(encoding)
    writer = open_writer(Encoding(lossless=path.suffix.lower() in LOSSLESS_MATTE_SUFFIXES))
    if follows_codec:
        log.warning("the matte uses %s, since %s cannot hold %s", writer.encoder_name, path.suffix, encoding.codec)
    return writer


def open_layer_writer(
    path: Path, reader: VideoReader, *, overwrite: bool = False, checkpoint_path: Path | None = None
) -> VideoWriter:
    """Open a writer for the frames of `attach_alpha`, for the first video track."""
    suffix = path.suffix.lower()
    if suffix != ".mov" and not (suffix in (".png", ".exr") and ImageSequence.is_pattern(path)):
        raise VidshadowError(
            f"cannot write a layer as {path}: use .mov (ProRes 4444), or a sequence like layer_%05d.png or .exr"
        )
    return open_video_writer(
        path,
        reader,
        LAYER_ENCODING if suffix == ".mov" else DEFAULT_ENCODING,
        overwrite=overwrite,
        transform=lambda frame: attach_alpha(frame, np.zeros((frame.height, frame.width), np.uint8)),
        video_only=True,
        tracks=reader.tracks[:1],
        checkpoint_path=checkpoint_path,
    )


def _match_animation(
    path: Path, output_format: OutputFormat, reader: VideoReader
) -> tuple[OutputFormat, dict[str, str]]:
    """Return the format and muxer options that keep an animated input's type, lossless coding and play count."""
    if output_format.suffix.lower() == ".png" and not ImageSequence.is_pattern(path):
        output_format = replace(output_format, container="apng")
    container, input_path = output_format.container, reader.path
    if not (input_path and input_path.is_file() and container in ANIMATIONS):
        return output_format, {}
    is_default_webp = container == "webp" and output_format.encoding == DEFAULT_ENCODING
    if is_default_webp and reader.format_name == "webp_anim" and is_lossless_webp(input_path):
        output_format = replace(output_format, encoding=Encoding(codec_options={"lossless": "1"}))
    try:
        play_count = get_play_count(input_path)
    except OSError:  # The header is corrupt, which the reader reports.
        return output_format, {}
    if container == "gif" and play_count:
        # GIF counts the repetitions after the first play, and its muxer takes -1 for none.
        return output_format, {"loop": str(play_count - 1 or -1)}
    return output_format, {"plays" if container == "apng" else "loop": str(min(play_count, 0xFFFF))}


def _get_first_number(reader: VideoReader) -> int:
    """Return the number that the first frame of the time range has in a sequence of the whole input."""
    track, path = reader.tracks[0], reader.path
    if path and track.is_image_sequence and not path.exists():
        return ImageSequence(path).get_first_number() + track.get_frame_index(reader.range_start)
    if not (reader.range_start and path and path.is_file()):
        return 1 + track.get_frame_index(reader.range_start)
    # The frame rate may vary, so the earlier frames are counted.
    preroll_seconds = reader.time_range.start + 1
    with open_video_reader(path, reader.time_range, preroll_seconds=preroll_seconds, video_only=True) as counter:
        return 1 + sum(1 for _ in takewhile(lambda frame: frame.is_preroll, counter.iter_frames()))
