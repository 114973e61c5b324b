"""`--layer`, composited over the input by FFmpeg's overlay filter."""

from fractions import Fraction

import av
import numpy as np
import pytest
from editing_helpers import create_shot, write_lossless_video
from media_helpers import decode_frames, get_planes
from PIL import Image

import vidshadow

pytestmark = pytest.mark.usefixtures("prepared_cache")


def overlay_frame(background, layer):
    graph, time_base = av.filter.Graph(), Fraction(1, 25)
    overlay, sink, sources = graph.add("overlay"), graph.add("buffersink"), []
    for index, frame in enumerate((background, layer)):
        frame.pts, frame.time_base = 0, time_base
        arguments = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base={time_base}"
        sources.append(graph.add("buffer", f"{arguments}:colorspace={frame.colorspace}:range={frame.color_range}"))
        sources[-1].link_to(overlay, 0, index)
    overlay.link_to(sink)
    graph.configure()
    for source, frame in zip(sources, (background, layer), strict=True):
        source.push(frame)
        source.push(None)
    return sink.pull()


def read_samples(frames):
    return np.concatenate([plane.ravel() for frame in frames for plane in get_planes(frame)[:3]]).astype(int)


@pytest.mark.parametrize("name", ["layer.mov", "layer_%04d.png"])
def test_the_layer_over_the_input_gives_the_output(tmp_path, name):
    source, output = write_lossless_video(tmp_path / "source.mkv", create_shot(3)), tmp_path / "out.mkv"
    vidshadow.process(source, output, layer=tmp_path / name, lossless=True, quality="fast")
    layers = decode_frames(tmp_path / name)
    alpha = layers[0].to_ndarray(format="rgba")[..., 3]
    assert (alpha == 0).mean() > 0.4
    composite = read_samples(map(overlay_frame, decode_frames(source), layers, strict=True))
    original, expected = read_samples(decode_frames(source)), read_samples(decode_frames(output))
    assert np.abs(composite - expected).mean() < 0.15 * np.abs(expected - original).mean()


def test_a_photo_layer_over_the_photo_gives_the_output(tmp_path):
    Image.fromarray(photo := create_shot(1)[0]).save(source := tmp_path / "photo.png")
    vidshadow.process(source, tmp_path / "out.png", layer=tmp_path / "layer.png", quality="fast")
    composite = Image.alpha_composite(Image.open(source).convert("RGBA"), Image.open(tmp_path / "layer.png"))
    expected = np.asarray(Image.open(tmp_path / "out.png"), int)
    assert np.abs(np.asarray(composite)[..., :3] - expected).mean() < 0.05 * np.abs(expected - photo).mean()
    with pytest.raises(vidshadow.VidshadowError, match="format with alpha"):
        vidshadow.process(source, tmp_path / "other.png", layer=tmp_path / "layer.jpg")
