"""The video track keeps its timing, pixel format, color tags and geometry."""

import struct
from fractions import Fraction

import av
import cv2
import media_helpers
import numpy as np
import pytest
import synthetic_scenes
from media_helpers import (
    decode_frames,
    get_planes,
    process_file,
    read_frame_times,
    to_rgb,
    transcode_file,
    write_video,
)
from PIL import Image

import vidshadow


def compute_min_psnr(expected_path, actual_path):
    return min(
        cv2.PSNR(to_rgb(a), to_rgb(b))
        for a, b in zip(decode_frames(expected_path), decode_frames(actual_path), strict=True)
    )


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_variable_rate_and_late_start_keep_every_timestamp(tmp_path, suffix):
    source = write_video(
        tmp_path / f"in{suffix}",
        7,
        times=[10000, 10008, 10020, 10500, 10533, 11900, 11940],
        prepare=media_helpers.with_audio(begin=9.9),
        max_b_frames=0,
    )
    output, _ = transcode_file(source)
    assert read_frame_times(output) == read_frame_times(source)
    assert media_helpers.read_packets(output, audio=0) == media_helpers.read_packets(source, audio=0)


def test_frames_hidden_by_an_edit_list_stay_hidden(tmp_path):
    source = write_video(tmp_path / "in.mp4", 8, times=list(range(-120, 200, 40)))
    assert read_frame_times(transcode_file(source)[0]) == read_frame_times(source) == [0, 0.04, 0.08, 0.12, 0.16]


def test_timestamp_discontinuity_is_joined_with_audio_in_sync(tmp_path):
    part = write_video(
        tmp_path / "part.ts",
        10,
        times=list(range(90000, 90400, 40)),
        prepare=media_helpers.with_audio(seconds=0.4, begin=90),
    )
    (source := tmp_path / "in.ts").write_bytes(part.read_bytes() * 2)
    output, _ = transcode_file(source, ".mp4")
    video, audio = read_frame_times(output), [time for time, _ in media_helpers.read_packets(output, audio=0)]
    assert len(video) == 20
    assert video[0] < 0.1 and 0 < np.diff(video).min() <= np.diff(video).max() < 0.2
    assert video[10] - audio[len(audio) // 2] == pytest.approx(video[0] - audio[0], abs=0.04)


@pytest.mark.parametrize(
    ("suffix", "codec"), [(".avi", "libx264"), (".h264", "libx264"), (".avi", "mpeg4"), (".mpg", "mpeg2video")]
)
def test_container_without_presentation_times_gives_evenly_spaced_frames(tmp_path, suffix, codec):
    output, _ = transcode_file(write_video(tmp_path / f"in{suffix}", 12, codec=codec, max_b_frames=2), ".mkv")
    assert np.diff(read_frame_times(output)) == pytest.approx([0.04] * 11)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "size", "expected_codec"),
    [
        ("a.mp4", "libx264", "yuv420p10le", (320, 180), "hevc"),
        ("a.mp4", "libx265", "yuv420p12le", (320, 180), "hevc"),
        ("a.mp4", "libx264", "yuv444p", (161, 91), "h264"),
        ("a.mkv", "libvpx-vp9", "yuv420p", (161, 91), "vp9"),
        ("a.mkv", "libx264rgb", "rgb24", (320, 180), "h264"),
        ("a.mkv", "ffv1", "yuv411p", (320, 180), "ffv1"),
        ("a.mkv", "ffv1", "gray16le", (320, 180), "ffv1"),
        ("a.mov", "prores_ks", "yuv422p10le", (320, 180), "prores"),
        ("a.mov", "qtrle", "rgb24", (320, 180), "qtrle"),
        ("a.AVI", "mjpeg", "yuvj422p", (320, 180), "mjpeg"),
        ("a.mpg", "mpeg2video", "yuv420p", (320, 180), "mpeg2video"),
        ("a.wmv", "wmv2", "yuv420p", (320, 180), "wmv2"),
        ("a.y4m", "wrapped_avframe", "yuv420p", (320, 180), "rawvideo"),
    ],
)
def test_default_encoder_keeps_pixel_format_and_quality(tmp_path, name, codec, pix_fmt, size, expected_codec):
    source = write_video(tmp_path / name, media_helpers.create_frames(3, size), codec=codec, pix_fmt=pix_fmt)
    output, notes = transcode_file(source)
    before, after = decode_frames(source)[0], decode_frames(output)[0]
    assert (after.format.name, after.width, after.height, notes) == (before.format.name, *size, [])
    with av.open(output) as container:
        assert container.streams.video[0].cctx.codec.canonical_name == expected_codec
    assert compute_min_psnr(source, output) > 37


def test_color_tags_range_and_pixel_aspect_are_preserved(tmp_path):
    tags = {"colorspace": 1, "color_primaries": 12, "color_trc": 13, "color_range": 2}
    source = write_video(tmp_path / "in.mp4", sample_aspect_ratio=Fraction(64, 45), **tags)
    output, _ = transcode_file(source)
    assert {name: getattr(decode_frames(output)[0], name) for name in tags} == tags
    assert get_planes(decode_frames(output)[0])[0].mean() == pytest.approx(
        get_planes(decode_frames(source)[0])[0].mean(), abs=0.3
    )
    with av.open(output) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(64, 45)


@pytest.mark.parametrize(("order", "field_order"), [("tff", 2), ("bff", 3)])
@pytest.mark.usefixtures("prepared_cache")
def test_interlaced_video_keeps_its_field_order(tmp_path, order, field_order):
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("testsrc2", "s=320x240:d=0.2"), graph.add("setfield", order), graph.add("buffersink")
    ).configure()
    with av.open(source := tmp_path / "in.mkv", "w") as container:
        stream = container.add_stream("libx264", 25, {"flags": "+ildct+ilme"})
        stream.cctx.width, stream.cctx.height, stream.cctx.field_order = 320, 240, field_order
        container.mux([packet for _ in range(5) for packet in stream.encode(graph.vpull())] + stream.encode())
    output, _ = process_file(source)
    with av.open(output) as container:
        assert container.streams.video[0].cctx.field_order == field_order
    assert all(frame.interlaced_frame for frame in decode_frames(output))


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [("a.mov", "prores_ks", "yuva444p10le"), ("a.mov", "qtrle", "argb"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
@pytest.mark.usefixtures("prepared_cache")
def test_alpha_is_preserved_or_its_loss_is_named(tmp_path, name, codec, pix_fmt):
    alpha = np.tile(np.linspace(0, 255, 320).astype(np.uint8), (180, 1))
    source = write_video(
        tmp_path / name, [np.dstack([p, alpha]) for p in media_helpers.create_frames(2)], codec=codec, pix_fmt=pix_fmt
    )
    with av.open(process_file(source)[0]) as container:
        decoder = av.CodecContext.create(codec, "r") if "vp9" in codec else container.streams.video[0].cctx
        frame = next(frame for packet in container.demux() for frame in decoder.decode(packet))
    assert np.abs(frame.to_ndarray(format="rgba")[..., 3].astype(int) - alpha).mean() < 1.5
    assert "loses alpha in .mp4: .mkv" in process_file(source, ".mp4")[1].notes[0]


@pytest.mark.usefixtures("prepared_cache")
def test_hdr10_metadata_is_preserved(tmp_path):
    x265_params = (
        "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=1000,400"
    )
    options = {"x265-params": f"log-level=none:{x265_params}"}
    source = write_video(tmp_path / "in.mp4", 2, codec="libx265", pix_fmt="yuv420p10le", options=options, color_trc=16)
    before, after = decode_frames(source)[0], decode_frames(process_file(source)[0])[0]
    for side_data_name in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
        assert bytes(after.side_data[side_data_name]) == bytes(before.side_data[side_data_name])


@pytest.mark.parametrize("transfer", [16, 18])
@pytest.mark.usefixtures("prepared_cache")
def test_hdr_video_loses_its_shadow_like_sdr_video(tmp_path, transfer):
    def encode_hdr(image):
        nits = (
            203
            * (image / 255) ** 2.4
            @ np.array([[0.627, 0.329, 0.043], [0.069, 0.92, 0.011], [0.016, 0.088, 0.896]]).T
        )
        power, scene = (nits / 10000) ** 0.1593, (nits / 1000) ** (1 / 1.2)
        pq = ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.844
        hlg = np.where(
            scene < 1 / 12, np.sqrt(3 * scene), 0.17883 * np.log(np.maximum(12 * scene - 0.28467, 1e-6)) + 0.55991
        )
        return (65535 * (pq if transfer == 16 else hlg)).astype(np.uint16)

    shadowed, lit, mask = media_helpers.create_scene((640, 360))
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    source = write_video(tmp_path / "in.mkv", [encode_hdr(shadowed)], codec="ffv1", pix_fmt="yuv420p10le", **tags)
    output = decode_frames(process_file(source, quality="balanced")[0])[0].to_ndarray(format="rgb48le")
    sdr_output = vidshadow.Deshadower(order="rgb")(shadowed)
    expected = synthetic_scenes.compute_removal_ratio(
        encode_hdr(shadowed), encode_hdr(sdr_output), encode_hdr(lit), mask
    )
    assert synthetic_scenes.compute_removal_ratio(encode_hdr(shadowed), output, encode_hdr(lit), mask) > expected - 0.06


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.usefixtures("prepared_cache")
def test_rotated_video_keeps_its_display_matrix_and_is_processed_upright(tmp_path, degrees, mirrored):
    def to_display(stored):
        return np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]

    upright = media_helpers.create_scene()[0]
    stored = np.ascontiguousarray(np.rot90(upright[:, :: -1 if mirrored else 1], -degrees // 90))
    source = write_video(
        tmp_path / "in.mov",
        [stored],
        codec="qtrle",
        pix_fmt="rgb24",
        prepare=lambda _, s: s.set_display_rotation(degrees, hflip=mirrored),
    )
    before, after = decode_frames(source)[0], decode_frames(process_file(source)[0])[0]
    if degrees or mirrored:
        assert struct.unpack("=9i", after.side_data["DISPLAYMATRIX"]) == struct.unpack(
            "=9i", before.side_data["DISPLAYMATRIX"]
        )
    expected = vidshadow.Deshadower(order="rgb", quality="fast")(upright)
    assert np.abs(to_display(to_rgb(after)).astype(int) - expected).mean() < 0.1
    # MPEG-TS has no display matrix, so the pixels are rotated.
    assert cv2.PSNR(to_rgb(decode_frames(process_file(source, ".ts")[0])[0]), expected) > 33


@pytest.mark.usefixtures("prepared_cache")
def test_size_change_keeps_every_frame(tmp_path):
    parts = [
        write_video(tmp_path / f"{i}.ts", media_helpers.create_frames(4, size))
        for i, size in enumerate([(320, 180), (480, 270)])
    ]
    (source := tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    output, summary = process_file(source)
    assert [frame.width for frame in decode_frames(output)] == [320] * 8
    assert "frame size changes" in summary.notes[0]


def test_gif_keeps_its_colors_timing_and_loop_count(tmp_path):
    first, *rest = (Image.fromarray(image).quantize(200) for image in media_helpers.create_frames(3))
    first.save(source := tmp_path / "in.gif", save_all=True, append_images=rest, duration=[50, 200, 100], loop=3)
    output, _ = transcode_file(source)
    assert read_frame_times(output) == [0, 0.05, 0.25]
    assert compute_min_psnr(source, output) > 50
    assert Image.open(output).info["loop"] == 3
    assert decode_frames(transcode_file(source, ".mp4")[0])[0].format.name == "yuv420p"


@pytest.mark.usefixtures("prepared_cache")
def test_image_sequence_input_and_output(tmp_path):
    (directory := tmp_path / "50% done").mkdir()
    for number, image in enumerate(media_helpers.create_frames(4), 1001):
        Image.fromarray(image).save(directory / f"shot_{number}.png")
    assert vidshadow.process(directory / "shot_%04d.png", strength=0).frames == 4
    assert np.array_equal(Image.open(directory / "shot_1003.deshadowed.png"), media_helpers.create_frames(3)[2])
    vidshadow.process(directory / "shot_%d.png", tmp_path / "out.mp4", fps=10, strength=0)
    assert read_frame_times(tmp_path / "out.mp4") == [0, 0.1, 0.2, 0.3]
    assert cv2.PSNR(to_rgb(decode_frames(tmp_path / "out.mp4")[0]), media_helpers.create_frames(1)[0]) > 35
    with pytest.raises(vidshadow.VidshadowError, match="never replaced"):
        vidshadow.process(directory / "shot_%04d.png", directory / "shot_%d.png", overwrite=True)
    (directory / "shot_1002.png").unlink()
    with pytest.raises(vidshadow.VidshadowError, match=r"shot_1002\.png is missing"):
        vidshadow.process(directory / "shot_%04d.png", tmp_path / "gap.mp4")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@pytest.mark.parametrize("kept_fraction", [0.55, 0.8])
@pytest.mark.usefixtures("prepared_cache")
def test_truncated_file_gives_every_readable_frame_and_an_error(tmp_path, suffix, kept_fraction):
    rng, muxing = np.random.default_rng(0), {"movflags": "faststart"} if suffix == ".mp4" else None
    complete_data = write_video(
        tmp_path / f"complete{suffix}",
        [synthetic_scenes.add_noise(p, rng, 9) for p in media_helpers.create_frames(60)],
        muxing=muxing,
    ).read_bytes()
    (source := tmp_path / f"in{suffix}").write_bytes(complete_data[: int(len(complete_data) * kept_fraction)])
    readable_count = 0
    with av.open(source) as container:
        for packet in container.demux():
            try:
                readable_count += len(packet.decode())
            except av.InvalidDataError:
                continue
    with pytest.raises(vidshadow.DamagedInput, match=r"at \d\.\d\d s") as error_info:
        process_file(source)
    assert len(decode_frames(tmp_path / f"out{suffix}")) == error_info.value.summary.frames == readable_count


@pytest.mark.usefixtures("prepared_cache")
def test_corruption_in_the_middle_does_not_end_the_job(long_clip, tmp_path):
    data = bytearray(long_clip.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 9000] = bytes(9000)
    (source := tmp_path / "in.mp4").write_bytes(data)
    result = media_helpers.run_cli("process", source, "--quality=fast")
    media_helpers.assert_refused(result, "readable frames are in")
    assert read_frame_times(tmp_path / "in.deshadowed.mp4")[-1] == read_frame_times(long_clip)[-1]


def test_video_over_the_size_limit_is_refused(tmp_path):
    (source := tmp_path / "in.y4m").write_bytes(b"YUV4MPEG2 W9000 H5000 F25:1 C420\nFRAME\n" + bytes(99))
    with pytest.raises(vidshadow.VidshadowError, match="limit"):
        transcode_file(source, ".mp4")


@pytest.mark.usefixtures("prepared_cache")
def test_third_party_sample_files_are_preserved(shared):
    import media

    assert media.main(shared / "media", "made-", "tc-") == 0
