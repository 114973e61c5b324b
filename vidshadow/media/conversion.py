"""Converts a frame to the size, orientation, pixel format and color space of an open encoder."""

import av
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import VideoReformatter

from vidshadow.image import Orientation
from vidshadow.media.codecs import DELIVERY_ENCODERS, EncoderCandidate
from vidshadow.media.containers import CONTAINERS_WITH_DISPLAY_MATRIX
from vidshadow.media.pixel_formats import (
    BT601,
    BT709,
    FULL,
    LIMITED,
    RGB,
    PixelFormatInfo,
    get_color_matrix,
    get_default_matrix,
    get_format_info,
    is_full_range,
)

LIMITED_RANGE_CODECS = ("prores", "dnxhd", "mpeg2video")
"""Codecs whose bitstream has a matrix tag, but no range tag."""


def select_color_tags(video: av.VideoFrame, candidate: EncoderCandidate, container: str) -> tuple[int, int]:
    """Return the matrix and range to encode with: those of `video`, unless the output cannot signal them."""
    source, target = get_format_info(video), PixelFormatInfo.from_name(candidate.pixel_format)
    codec = av.Codec(candidate.encoder, "w")
    if target.is_rgb:
        return RGB, FULL
    if source.is_gray and target.is_gray:
        return video.colorspace, video.color_range
    is_bt601 = not source.is_rgb and get_color_matrix(video) == BT601
    if codec.canonical_name in ("mjpeg", "webp"):
        return video.colorspace if is_bt601 else BT601, FULL if codec.canonical_name == "mjpeg" else LIMITED
    matrix = BT709 if source.is_rgb else video.colorspace
    has_range_tag = candidate.encoder in DELIVERY_ENCODERS or codec.lossless or codec.canonical_name == "av1"
    if has_range_tag or codec.name == "wrapped_avframe":
        is_full = candidate.pixel_format.startswith("yuvj") or (is_full_range(video) and not source.is_rgb)
        return matrix, FULL if is_full else LIMITED if source.is_rgb else video.color_range
    has_matrix_tag = codec.canonical_name in LIMITED_RANGE_CODECS or container in CONTAINERS_WITH_DISPLAY_MATRIX
    default_matrix = get_default_matrix(video)
    if not has_matrix_tag and (source.is_rgb or get_color_matrix(video) != default_matrix):
        matrix = default_matrix
    return matrix, LIMITED if is_full_range(video) else video.color_range


def convert_for_encoder(video: av.VideoFrame, encoder: VideoCodecContext) -> av.VideoFrame:
    if video.format.name == "cuda":
        return video
    pixel_format = "bgra" if encoder.pix_fmt == "pal8" else encoder.pix_fmt
    source_matrix = BT709 if get_format_info(video).is_rgb else get_color_matrix(video)
    source_range = FULL if is_full_range(video) else LIMITED
    is_same_matrix = encoder.colorspace in (video.colorspace, RGB) or encoder.colorspace not in (BT601, BT709)
    target_matrix = source_matrix if is_same_matrix else encoder.colorspace
    target_range = encoder.color_range or source_range
    current = video.width, video.height, video.format.name, source_matrix, source_range
    if current != (encoder.width, encoder.height, pixel_format, target_matrix, target_range):
        video = VideoReformatter().reformat(
            video,
            encoder.width,
            encoder.height,
            pixel_format,
            src_colorspace=source_matrix,
            dst_colorspace=target_matrix,
            src_color_range=source_range,
            dst_color_range=target_range,
            interpolation="BICUBIC",
        )
    return _convert_to_palette(video) if encoder.pix_fmt == "pal8" else video


def rotate_to_display(video: av.VideoFrame, orientation: Orientation) -> av.VideoFrame:
    filters = {
        "transpose": orientation.transposed,
        "hflip": orientation.flip_horizontal,
        "vflip": orientation.flip_vertical,
    }
    if not any(filters.values()):
        return video
    graph = Graph()
    nodes = [graph.add(name) for name, is_applied in filters.items() if is_applied]
    graph.link_nodes(_add_source(graph, video), *nodes, graph.add("buffersink"))
    return _run_graph(graph, video)


def _convert_to_palette(video: av.VideoFrame) -> av.VideoFrame:
    """Quantize `video` with a palette of its own, since a fixed palette would change every color."""
    graph = Graph()
    split, generate, apply = graph.add("split"), graph.add("palettegen"), graph.add("paletteuse", "dither=none")
    graph.link_nodes(_add_source(graph, video), split, apply, graph.add("buffersink"))
    split.link_to(generate, 1, 0)
    generate.link_to(apply, 0, 1)
    return _run_graph(graph, video)


def _add_source(graph: Graph, video: av.VideoFrame) -> FilterContext:
    arguments = f"video_size={video.width}x{video.height}:pix_fmt={video.format.name}:time_base=1/1000"
    return graph.add("buffer", f"{arguments}:colorspace={video.colorspace}:range={video.color_range}")


def _run_graph(graph: Graph, video: av.VideoFrame) -> av.VideoFrame:
    video.pts = 0  # paletteuse synchronizes its two inputs by timestamp.
    graph.configure()
    graph.vpush(video)
    graph.vpush(None)
    return graph.vpull()
