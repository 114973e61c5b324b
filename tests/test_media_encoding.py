"""Encoder selection and options, animations, OpenEXR, mattes, layers and checkpoints, at the writer."""

import os

import av
import cv2
import numpy as np
import pytest
from media_helpers import (
    create_frames,
    create_numbered_frames,
    decode_frames,
    get_frame_number,
    read_frame_times,
    read_packets,
    to_rgb,
    transcode_file,
    with_audio,
    write_video,
)
from PIL import Image, ImageSequence

from vidshadow import VidshadowError
from vidshadow.config import Encoding
from vidshadow.media.compositing import attach_alpha, create_matte_frame, create_side_by_side
from vidshadow.media.frames import Frame
from vidshadow.media.images import read_image, write_image
from vidshadow.media.outputs import open_layer_writer, open_matte_writer, open_video_writer
from vidshadow.media.reader import open_video_reader

ALPHA = np.tile(np.linspace(0, 255, 320).astype(np.uint8), (180, 1))


@pytest.fixture
def source(tmp_path):
    return write_video(tmp_path / "in.mp4", 2)


def get_codec_and_profile(path):
    with av.open(path) as container:
        context = container.streams.video[0].cctx
        return context.codec.canonical_name, context.profile, context.pix_fmt


def write_exr(path, values, sample_format="half"):
    """Write (H, W, 3) linear RGB."""
    encoder = av.CodecContext.create("exr", "w")
    encoder.height, encoder.width = values.shape[:2]
    encoder.pix_fmt, encoder.options = "gbrpf32le", {"format": sample_format}
    path.write_bytes(bytes(encoder.encode(av.VideoFrame.from_ndarray(values.astype(np.float32), "gbrpf32le"))[0]))
    return path


def read_exr(path):
    """Return (H, W, 3 or 4) linear RGB."""
    (frame,) = decode_frames(path)
    dtype = np.float16 if "f16" in frame.format.name else np.float32
    green, blue, red, *alpha = (np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width] for p in frame.planes)
    return np.dstack([red, green, blue, *alpha])


@pytest.mark.parametrize("suffix", [".wmv", ".ogv", ".ogg", ".mpg", ".mxf", ".nut", ".ivf", ".flv", ".swf", ".webp"])
def test_default_encoder_is_not_limited_by_a_bit_rate(tmp_path, suffix):
    rng = np.random.default_rng(0)
    frames = [cv2.resize(rng.integers(30, 220, (24, 40), np.uint8), (160, 96)) for _ in range(25)]
    source = write_video(tmp_path / "in.mkv", [np.dstack([frame] * 3) for frame in frames], codec="ffv1")
    output, _ = transcode_file(source, suffix)
    pairs = zip(decode_frames(source), decode_frames(output), strict=True)
    assert min(cv2.PSNR(to_rgb(expected), to_rgb(actual)) for expected, actual in pairs) > 34


@pytest.mark.parametrize("suffix", [".wmv", ".mpg", ".ogv", ".webp", ".mp4"])
def test_full_range_bt709_keeps_its_colors_where_it_cannot_be_tagged(tmp_path, suffix):
    image = np.full((48, 64, 3), (30, 200, 60), np.uint8)
    source = write_video(tmp_path / "in.mkv", [image] * 2, codec="ffv1", colorspace=1, color_range=2)
    assert np.abs(to_rgb(decode_frames(transcode_file(source, suffix)[0])[0]).astype(int) - image).max() <= 5


@pytest.mark.parametrize(
    ("codec", "profile", "expected"),
    [("prores", "lt", ("prores", "LT", "yuv422p10le")), ("dnxhd", "dnxhr_hqx", ("dnxhd", "DNXHR HQX", "yuv422p10le"))],
)
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p"])
def test_codec_option_selects_the_profile(tmp_path, codec, profile, expected, pix_fmt):
    source = write_video(tmp_path / "in.mp4", 1, pix_fmt=pix_fmt)
    output, _ = transcode_file(source, ".mov", codec=codec, codec_options={"profile": profile})
    assert get_codec_and_profile(output) == expected


def test_bit_rate_option_replaces_the_default_quality(source):
    assert b"rc=abr" in transcode_file(source, codec_options={"b": "50k"})[0].read_bytes()


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ({"codec": "proress"}, "no video encoder called proress: did you mean prores"),
        ({"codec": "x264"}, "did you mean .*libx264"),
        ({"codec": "prores"}, "does not support"),
        ({"codec": "aac"}, "no video encoder called aac"),
        ({"codec_options": {"profil": "high"}}, "libx264 has no option called profil: did you mean profile"),
        ({"codec_options": {"tune": "bogus"}}, "invalid tune 'bogus'"),
        ({"codec_options": {"x264-params": "bogus=1"}}, "Error parsing option"),
        ({"codec": "hevc", "codec_options": {"x265-params": "bogus=1"}}, "Unknown option"),
        ({"codec": "av1", "preset": "99"}, "with codec av1, preset 99"),
        ({"preset": "bogus"}, "invalid preset 'bogus'"),
    ],
)
def test_invalid_encoder_setting_is_one_error_without_library_logs(source, capfd, encoding, message):
    with pytest.raises(VidshadowError, match=message):
        transcode_file(source, **encoding)
    assert capfd.readouterr().err == ""
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "codec", "expected_codec"),
    [("m.mov", "prores", "prores"), ("m.mkv", "ffv1", "ffv1"), ("m.webm", "prores", "vp9"), ("m.mkv", None, "h264")],
)
def test_matte_follows_the_codec_where_its_container_allows(source, name, codec, expected_codec):
    with (
        open_video_reader(source) as reader,
        open_matte_writer(path := source.with_name(name), reader, Encoding(codec=codec)) as writer,
    ):
        for frame in reader.iter_frames():
            writer.write(create_matte_frame(frame, ALPHA)[0])
    assert get_codec_and_profile(path)[0] == expected_codec
    assert np.abs(to_rgb(decode_frames(path)[0])[..., 1].astype(int) - ALPHA).mean() < 1.5


@pytest.mark.parametrize("name", ["layer.mov", "layer%d.png", "layer%d.exr"])
def test_layer_stores_color_and_alpha(source, name):
    with open_video_reader(source) as reader, open_layer_writer(source.with_name(name), reader) as writer:
        for frame in reader.iter_frames():
            writer.write(attach_alpha(frame, ALPHA))
    path, expected = source.with_name(name.replace("%d", "1")), to_rgb(decode_frames(source)[0])
    if name.endswith(".exr"):
        premultiplied = ((expected / 255 + 0.055) / 1.055) ** 2.4 * ALPHA[..., None] / 255
        assert np.abs(read_exr(path) - np.dstack([premultiplied, ALPHA / 255])).mean() < 0.005
    else:
        actual = decode_frames(path)[0].to_ndarray(format="rgba").astype(int)
        assert np.abs(actual[..., 3] - ALPHA).max() <= 1
        assert np.abs(actual[..., :3] - expected).mean() < 2
    assert not name.endswith(".mov") or get_codec_and_profile(path)[:2] == ("prores", "4444")


def test_layer_in_a_format_without_alpha_is_an_error(source):
    with open_video_reader(source) as reader, pytest.raises(VidshadowError, match="ProRes 4444"):
        open_layer_writer(source.with_name("layer.mp4"), reader)


@pytest.mark.parametrize("loop_count", [0, 1, 3])
@pytest.mark.parametrize("suffix", [".webp", ".png"])
def test_lossless_animation_keeps_its_pixels_durations_and_loop_count(tmp_path, suffix, loop_count):
    def read_animation(path):
        with Image.open(path) as image:
            frames = [(f.convert("RGB").tobytes(), f.info["duration"]) for f in ImageSequence.Iterator(image)]
            return image.format, image.info["loop"], frames

    first, *rest = map(Image.fromarray, create_frames(3, (64, 48)))
    options = {
        "save_all": True,
        "append_images": rest,
        "duration": [50, 200, 900],
        "loop": loop_count,
        "lossless": True,
    }
    first.save(source := tmp_path / f"in{suffix}", **options)
    output, notes = transcode_file(source)
    assert (read_animation(output), notes) == (read_animation(source), [])


def test_animated_avif_keeps_its_animation_and_not_only_its_still_image(tmp_path):
    first, *rest = map(Image.fromarray, create_frames(3, (64, 64)))
    first.save(source := tmp_path / "in.avif", save_all=True, append_images=rest, duration=100)
    output, notes = transcode_file(source)
    assert (Image.open(output).n_frames, notes) == (3, [])


def test_animation_wider_than_webp_allows_is_a_clear_error(tmp_path):
    Image.new("RGB", (16400, 16)).save(tmp_path / "in1.png")
    with pytest.raises(VidshadowError, match="limit is 16383"):
        transcode_file(tmp_path / "in%d.png", output_path=tmp_path / "out.webp")


@pytest.mark.parametrize("sample_format", ["half", "float"])
def test_exr_sequence_changes_only_the_edited_pixels_and_stays_linear(tmp_path, sample_format):
    values = np.exp(np.random.default_rng(0).uniform(-6, 6, (32, 48, 3)))
    values[0, 0], values[8:16], values[16:24] = -0.25, 0.1, 4
    expected = read_exr(write_exr(tmp_path / "in1.exr", values, sample_format))
    with (
        open_video_reader(tmp_path / "in%d.exr") as reader,
        open_video_writer(tmp_path / "out%d.exr", reader) as writer,
    ):
        frame, image = next(reader.iter_frames()).make_writable_planar()
        for plane in image.planes:
            plane[8:16] = plane[16:24]
        writer.write(frame)
    actual = read_exr(tmp_path / "out1.exr")
    assert actual.dtype == expected.dtype
    assert np.array_equal(actual[:8], expected[:8]) and np.array_equal(actual[16:], expected[16:])
    assert actual[8:16] == pytest.approx(4, rel=0.002)


def test_exr_is_converted_to_and_from_srgb(tmp_path):
    """18% gray is code value 118 in sRGB."""
    write_exr(tmp_path / "in1.exr", np.full((32, 48, 3), 0.18))
    _, notes = transcode_file(tmp_path / "in%d.exr", output_path=tmp_path / "srgb%d.png")
    assert cv2.imread(str(tmp_path / "srgb1.png")) == pytest.approx(118, abs=1)
    assert "clipped at 1" in notes[0]
    transcode_file(tmp_path / "srgb%d.png", output_path=tmp_path / "linear%d.exr")
    assert read_exr(tmp_path / "linear1.exr") == pytest.approx(0.18, abs=0.001)


def test_single_exr_is_a_still_image(tmp_path):
    values = np.exp(np.random.default_rng(0).uniform(-6, 6, (32, 48, 3)))
    still = read_image(source := write_exr(tmp_path / "in.exr", values))
    assert write_image(create_side_by_side(still, still), tmp_path / "out.exr", "EXR") == []
    assert np.array_equal(read_exr(tmp_path / "out.exr"), np.hstack([read_exr(source)] * 2))


def test_creation_time_is_stored_once_beside_custom_tags(tmp_path):
    tags = {"creation_time": "2020-01-02T03:04:05.000000Z", "com.example.camera": "B"}
    source = write_video(
        tmp_path / "in.mp4", 1, muxing={"movflags": "use_metadata_tags"}, prepare=lambda c, _: c.metadata.update(tags)
    )
    with av.open(transcode_file(source)[0]) as container:
        assert tags.items() <= container.metadata.items()
        assert container.streams.video[0].metadata["creation_time"] == tags["creation_time"]


def write_with_checkpoint(source, output_path, checkpoint_path, *, frame_limit=None, **encoding):
    """Pass a blank frame wherever the writer should not need the pixels. Return the number of such frames."""
    blank_count = 0
    with open_video_reader(source) as reader:
        writer = open_video_writer(output_path, reader, Encoding(**encoding), checkpoint_path=checkpoint_path)
        for item in reader:
            if isinstance(item, Frame) and get_frame_number(item.video) == frame_limit:
                writer.abort()
                return blank_count
            if isinstance(item, Frame) and writer.resume_time is not None and item.time <= writer.resume_time:
                item, blank_count = create_matte_frame(item)[0], blank_count + 1
            writer.write(item)
        writer.close()
    return blank_count


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".mp4", None), (".mkv", "hevc"), (".webm", None), (".mov", "prores"), (".ts", None), (".mpg", None)],
)
def test_resumed_output_equals_an_uninterrupted_one(tmp_path, suffix, codec):
    times = np.cumsum(np.random.default_rng(0).choice([40, 40, 40, 80, 200], 200)).tolist()
    source = write_video(tmp_path / "in.mkv", create_numbered_frames(200), times=times, prepare=with_audio(seconds=2))
    expected, _ = transcode_file(source, suffix, codec=codec)
    actual, checkpoint_path = tmp_path / f"resumed{suffix}", tmp_path / "checkpoint"

    assert write_with_checkpoint(source, actual, checkpoint_path, frame_limit=120, codec=codec) == 0
    os.truncate(checkpoint_path, checkpoint_path.stat().st_size - 5)
    assert write_with_checkpoint(source, actual, checkpoint_path, frame_limit=190, codec=codec) > 40
    assert not actual.exists()
    assert write_with_checkpoint(source, actual, checkpoint_path, codec=codec) > 110

    assert [get_frame_number(f) for f in decode_frames(actual)] == [
        get_frame_number(f) for f in decode_frames(expected)
    ]
    assert read_frame_times(actual) == read_frame_times(expected)
    assert read_packets(actual, audio=0) == read_packets(expected, audio=0)


def test_resumed_webm_keeps_its_alpha(tmp_path):
    frames = [np.dstack([image, np.full((48, 64), 100, np.uint8)]) for image in create_numbered_frames(60)]
    source = write_video(tmp_path / "in.mov", frames, codec="qtrle", pix_fmt="argb")
    write_with_checkpoint(source, tmp_path / "out.webm", tmp_path / "checkpoint", frame_limit=50)
    assert write_with_checkpoint(source, tmp_path / "out.webm", tmp_path / "checkpoint") > 10
    with open_video_reader(tmp_path / "out.webm") as reader:
        alphas = [frame.to_rgb_array(order="rgba")[..., 3].mean() for frame in reader.iter_frames()]
    assert alphas == pytest.approx([100] * 60, abs=2)


def test_checkpoint_of_other_encoder_settings_is_discarded(tmp_path):
    source = write_video(tmp_path / "in.mkv", create_numbered_frames(80))
    write_with_checkpoint(source, tmp_path / "a.mkv", tmp_path / "checkpoint")
    assert write_with_checkpoint(source, tmp_path / "b.mkv", tmp_path / "checkpoint", crf=30) == 0
