"""Time ranges, frame rates, timecodes, sequence numbers and truncation, at the reader and writer."""

import os
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from media_helpers import (
    add_subtitles,
    create_numbered_frames,
    decode_frames,
    get_frame_number,
    read_frame_times,
    read_packets,
    read_subtitles,
    transcode_file,
    with_audio,
    write_video,
)
from PIL import Image

from vidshadow import VidshadowError
from vidshadow.config import TimeRange
from vidshadow.media.metadata import advance_timecode
from vidshadow.media.outputs import open_video_writer
from vidshadow.media.reader import open_video_reader, read_frames, seek_frames

SPARSE_TIMES = [0, 100, 200, 300, 400, 9000, 9100, 9200]


def read_frame_numbers(path):
    return [get_frame_number(frame) for frame in decode_frames(path)]


def write_screen_recording(path):
    return write_video(
        path, create_numbered_frames(8), rate=10, times=SPARSE_TIMES, prepare=with_audio(seconds=9.3), max_b_frames=0
    )


def write_sequence(directory, numbers):
    for number, image in zip(numbers, create_numbered_frames(len(numbers)), strict=True):
        Image.fromarray(image).save(directory / f"f{number:04}.png")
    return directory / "f%04d.png"


@pytest.mark.parametrize(("suffix", "codec"), [(".h264", "libx264"), (".hevc", "libx265")])
def test_raw_stream_keeps_the_frame_rate_in_its_header(tmp_path, suffix, codec):
    source = write_video(tmp_path / f"in{suffix}", create_numbered_frames(6), codec=codec, rate=12)
    assert read_frame_times(transcode_file(source, ".mp4")[0]) == [round(index / 12, 3) for index in range(6)]
    with av.open(transcode_file(source)[0]) as container:
        assert container.streams.video[0].cctx.framerate == 12


@pytest.mark.parametrize("suffix", [".mpg", ".y4m"])
def test_constant_rate_container_repeats_frames_to_keep_sync(tmp_path, suffix):
    output, notes = transcode_file(write_screen_recording(tmp_path / "in.mp4"), suffix)
    assert read_frame_numbers(output) == [0, 1, 2, 3, *[4] * 86, 5, 6, 7]
    assert "85 frames are repeated" in notes[-1]


@pytest.mark.parametrize(("duration", "expected_times"), [(3, [0]), (None, [0, 6, 6.1, 6.2])])
def test_excerpt_begins_with_the_frame_that_is_on_screen(tmp_path, duration, expected_times):
    output, _ = transcode_file(write_screen_recording(tmp_path / "in.mp4"), start=3, duration=duration)
    assert read_frame_times(output) == expected_times
    assert read_frame_numbers(output)[0] == 4
    with av.open(output) as container:
        assert container.duration / av.time_base == pytest.approx(duration or 6.3, abs=0.11)


def test_excerpt_cuts_the_subtitles_that_overlap_its_ends(tmp_path):
    cues = [(100, 400, "before"), (500, 4000, "first"), (4500, 9500, "second"), (9600, 9900, "after")]
    source = write_video(
        tmp_path / "in.mkv", create_numbered_frames(20), rate=2, gop_size=2, prepare=lambda c, _: add_subtitles(c, cues)
    )
    assert read_subtitles(transcode_file(source, start=3, duration=2)[0]) == [
        (0, 1000, "first"),
        (1500, 2000, "second"),
    ]


def test_overlapping_subtitles_start_on_time_in_mp4(tmp_path):
    cues = [(500, 4000, "sign"), (1000, 2000, "speech"), (4200, 4800, "last")]
    source = write_video(
        tmp_path / "in.mkv", create_numbered_frames(5), rate=1, prepare=lambda c, _: add_subtitles(c, cues)
    )
    expected = [(500, 1000, "sign"), (1000, 2000, "sign\nspeech"), (2000, 4000, "sign"), (4200, 4800, "last")]
    assert read_subtitles(transcode_file(source, ".mp4")[0]) == expected


def test_audio_packets_shorter_than_a_millisecond_do_not_drift(tmp_path):
    """TrueHD has 40 samples per packet, and no encoder in PyAV."""
    prepare = with_audio("pcm_s16le", 0.2, chunk_size=40)
    source = write_video(tmp_path / "in.mkv", create_numbered_frames(5), prepare=prepare)
    assert read_packets(transcode_file(source)[0], audio=0) == read_packets(source, audio=0)


def test_pcm_is_cut_at_the_exact_sample(tmp_path):
    source = write_video(tmp_path / "in.mkv", create_numbered_frames(25), prepare=with_audio("pcm_s16le", 1))
    expected = b"".join(data for _, data in read_packets(source, audio=0))[4 * 9600 : 4 * 28800]
    output, _ = transcode_file(source, start=0.2, duration=0.4)
    assert b"".join(data for _, data in read_packets(output, audio=0)) == expected


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi"])
def test_preroll_and_seeking_give_the_times_of_a_full_read(tmp_path, suffix):
    source = write_video(
        tmp_path / f"in{suffix}", create_numbered_frames(100), gop_size=30, options={"sc_threshold": "0"}
    )
    times = [frame.timestamp for frame in read_frames(source)]
    with open_video_reader(source, TimeRange(float(times[80]), 0.2), preroll_seconds=0.4) as reader:
        actual = [(get_frame_number(frame.video), frame.timestamp, frame.is_preroll) for frame in reader.iter_frames()]
    assert actual == [(index, times[index], index < 80) for index in range(70, 85)]

    frames = list(seek_frames(source, float(times[85])))
    assert get_frame_number(frames[0].video) == 60
    assert all(frame.timestamp == times[get_frame_number(frame.video)] for frame in frames)
    assert [get_frame_number(frame.video) for frame in frames if not frame.is_preroll] == list(range(85, 100))


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1", "libvpx-vp9"])
def test_excerpt_far_from_a_keyframe_has_every_frame(tmp_path, codec):
    source = write_video(tmp_path / "in.mkv", create_numbered_frames(80, (64, 64)), codec=codec, gop_size=250)
    assert [get_frame_number(frame.video) for frame in read_frames(source, TimeRange(2))] == list(range(50, 80))


def test_two_writers_on_one_reader_have_their_own_time_offsets(tmp_path):
    source = write_video(
        tmp_path / "in.ts", create_numbered_frames(3), times=[90000, 90040, 90080], prepare=with_audio(begin=90.1)
    )
    with (
        open_video_reader(source) as reader,
        open_video_writer(tmp_path / "out.mp4", reader) as mp4_writer,
        open_video_writer(tmp_path / "out.ts", reader) as ts_writer,
    ):
        for item in reader:
            mp4_writer.write(item)
            ts_writer.write(item)
    assert read_frame_times(tmp_path / "out.mp4") == [0, 0.04, 0.08]
    assert read_frame_times(tmp_path / "out.ts") == [90, 90.04, 90.08]
    assert read_packets(tmp_path / "out.ts", audio=0) == read_packets(source, audio=0)


@pytest.mark.parametrize(
    ("timecode", "frame_count", "frame_rate", "expected"),
    [
        ("01:02:03:04", 46, 25, "01:02:05:00"),
        ("23:59:59:23", 1, Fraction(24000, 1001), "00:00:00:00"),
        ("00:00:59;29", 1, Fraction(30000, 1001), "00:01:00;02"),
        ("00:09:59;29", 1, Fraction(30000, 1001), "00:10:00;00"),
        ("00:00:00;00", 107892, Fraction(30000, 1001), "01:00:00;00"),
        ("00:01:59;59", 1, Fraction(60000, 1001), "00:02:00;04"),
    ],
)
def test_timecode_arithmetic(timecode, frame_count, frame_rate, expected):
    assert advance_timecode(timecode, frame_count, frame_rate) == expected


def test_excerpt_offsets_the_timecode(tmp_path):
    source = write_video(
        tmp_path / "in.mov", create_numbered_frames(40), prepare=lambda _, s: s.metadata.update(timecode="01:02:03:04")
    )
    output, notes = transcode_file(source, start=1.19)
    with av.open(output) as container:
        assert container.streams.video[0].metadata["timecode"] == "01:02:04:09"
    assert (read_frame_numbers(output)[0], notes) == (30, [])


def test_sequence_excerpt_keeps_its_file_numbers_in_a_new_directory(tmp_path):
    pattern, output_directory = write_sequence(tmp_path, range(1001, 1013)), tmp_path / "new/clean"
    transcode_file(pattern, output_path=output_directory / "f%04d.png", start=0.2, duration=0.12)
    actual = {path.name: read_frame_numbers(path) for path in output_directory.iterdir()}
    assert actual == {"f1006.png": [5], "f1007.png": [6], "f1008.png": [7]}


def test_variable_rate_excerpt_is_numbered_like_the_full_sequence(tmp_path):
    source = write_screen_recording(tmp_path / "in.mp4")
    transcode_file(source, output_path=tmp_path / "out/%d.png", start=3)
    actual = {path.name: read_frame_numbers(path) for path in (tmp_path / "out").iterdir()}
    assert actual == {"5.png": [4], "6.png": [5], "7.png": [6], "8.png": [7]}


def test_empty_file_in_a_sequence_is_an_error(tmp_path):
    pattern = write_sequence(tmp_path, range(1, 6))
    (tmp_path / "f0003.png").write_bytes(b"")
    with pytest.raises(VidshadowError, match=r"f0003\.png is empty"):
        open_video_reader(pattern)


@pytest.mark.parametrize("corrupt_number", [1, 3])
def test_corrupt_file_in_a_sequence_is_reported_and_renumbers_nothing(tmp_path, corrupt_number):
    pattern = write_sequence(tmp_path, range(1, 6))
    (tmp_path / f"f000{corrupt_number}.png").write_bytes(b"not a PNG file")
    with open_video_reader(pattern) as reader, open_video_writer(tmp_path / "out/%d.png", reader) as writer:
        for item in reader:
            writer.write(item)
    assert "cannot be decoded" in reader.corruption_message
    actual = {int(path.stem): read_frame_numbers(path) for path in (tmp_path / "out").iterdir()}
    assert actual == {number: [number - 1] for number in range(1, 6) if number != corrupt_number}


@pytest.mark.parametrize(
    ("suffix", "codec", "pix_fmt"),
    [
        (".wmv", "wmv2", "yuv420p"),
        (".gif", "gif", "rgb8"),
        (".apng", "apng", "rgb24"),
        (".webp", "libwebp_anim", "yuv420p"),
        (".ogv", "libvpx", "yuv420p"),
        (".flv", "libx264", "yuv420p"),
        (".mxf", "mpeg2video", "yuv420p"),
    ],
)
def test_truncation_is_reported(tmp_path, suffix, codec, pix_fmt):
    def read_corruption_message(path):
        with open_video_reader(path) as reader:
            assert list(reader)
        return reader.corruption_message

    frames = list(np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8))
    source = write_video(tmp_path / f"in{suffix}", frames, codec=codec, pix_fmt=pix_fmt, gop_size=5)
    assert read_corruption_message(source) is None
    os.truncate(source, source.stat().st_size * 3 // 4)
    assert read_corruption_message(source).startswith(str(source))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_piped_mp4_with_its_index_at_the_end_names_the_cause(tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 256, (30, 96, 128, 3), np.uint8))
    data = write_video(tmp_path / "in.mp4", frames, options={"qp": "0", "preset": "ultrafast"}).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    with pytest.raises(VidshadowError, match="index at the end"):
        open_video_reader(pipe)


def test_frames_whose_timestamps_step_back_keep_distinct_times_in_matroska(tmp_path):
    path = tmp_path / "in.ts"
    segments = [
        write_video(path, create_numbered_frames(5), times=range(start, start + 200, 40), max_b_frames=0).read_bytes()
        for start in (1000, 1120)
    ]
    path.write_bytes(b"".join(segments))
    times = read_frame_times(transcode_file(path, ".mkv")[0])
    assert len(times) == 10 and np.diff(times).min() > 0
