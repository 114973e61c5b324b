"""One rule for every combination: the output has the input's frames, times and streams, or a note says what not."""

import random
import re
from typing import NamedTuple

import av
import numpy as np
import pytest
from media_helpers import (
    add_audio,
    add_subtitles,
    create_numbered_frames,
    get_frame_number,
    process_file,
    read_subtitles,
    transcode_file,
    write_video,
)

SEED_COUNT = 100
INPUT_FORMATS = {
    ".mp4": (["libx264", "libx265", "mpeg4"], ["aac", "ac3", "libmp3lame", "alac"]),
    ".mov": (["libx264", "prores_ks", "mjpeg"], ["aac", "pcm_s24le", "pcm_s16be"]),
    ".mkv": (["libx264", "libvpx-vp9", "ffv1"], ["aac", "libopus", "flac", "eac3", "pcm_s16le"]),
    ".webm": (["libvpx", "libvpx-vp9"], ["libopus"]),
    ".avi": (["mpeg4", "mjpeg"], ["pcm_s16le", "ac3", "libmp3lame", "aac"]),
    ".ts": (["libx264", "mpeg2video"], ["aac", "ac3", "mp2"]),
    ".mpg": (["mpeg2video"], ["mp2", "ac3"]),
    ".mxf": (["mpeg2video"], ["pcm_s16le", "pcm_s24le"]),
    ".wmv": (["wmv2"], ["wmav2"]),
    ".flv": (["libx264"], ["aac"]),
}
"""The video and audio encoders for each container."""
OUTPUT_SUFFIXES = [*INPUT_FORMATS, ".ogv", ".3gp", ".nut"]
PIXEL_FORMATS = {"prores_ks": "yuv422p10le", "mjpeg": "yuvj420p"}
RATES = [10, 24, 25, 30, 50, av.AVRational(30000, 1001)]
CUES = [(100, 700, "one"), (900, 1900, "two")]
ONSET_SECONDS = 1.3
MAX_SYNC_ERROR_SECONDS = 0.06
"""Covers the encoder delay of converted audio in containers that cannot signal it."""


class MediaContent(NamedTuple):
    """Times are in seconds from the start of the file."""

    frame_numbers: list[int]
    frame_times: np.ndarray
    onset_times: list[float]
    """When the tone begins in each audio stream."""
    stream_types: list[str]


def read_content(path):
    with av.open(path) as container:
        start_time = (container.start_time or 0) / av.time_base
        numbers, times, onsets, clocks = [], [], {}, {}
        for frame in container.decode(video=0):
            numbers.append(get_frame_number(frame))
            times.append(frame.time - start_time)
        if container.format.name == "avi":
            # AVI stores only decoding times. No AVI file here has B-frames.
            container.seek(0)
            times = [float(packet.dts * packet.time_base) for packet in container.demux(video=0) if packet.size]
        stream_types, audio_count = [stream.type for stream in container.streams], len(container.streams.audio)
    for index in range(audio_count):
        with av.open(path) as container:
            resampler = av.AudioResampler("flt", "mono")
            for frame in container.decode(audio=index):
                time = clocks.get(index, 0) if frame.time is None else frame.time
                clocks[index], frame.pts = time + frame.samples / frame.sample_rate, None
                samples = np.concatenate([part.to_ndarray()[0] for part in resampler.resample(frame)] or [[]])
                if len(loud := np.flatnonzero(np.abs(samples) > 0.1)):
                    onsets[index] = time + loud[0] / frame.sample_rate - start_time
                    break
    return MediaContent(
        numbers, np.array(times), [onsets.get(index, np.nan) for index in range(audio_count)], stream_types
    )


def write_random_input(directory, rng):
    suffix = rng.choice(list(INPUT_FORMATS))
    video_codecs, audio_codecs = INPUT_FORMATS[suffix]
    codec, rate = rng.choice(video_codecs), 25 if suffix == ".mxf" else rng.choice(RATES)
    audio_codecs = rng.choices(audio_codecs, k=rng.choice([0, 1, 1, 2]))
    audio_codecs = audio_codecs[:1] if suffix in (".flv", ".mxf") else audio_codecs
    has_subtitles, frame_count, times, begin = suffix == ".mkv" and rng.random() < 0.6, int(2 * rate), None, 0
    if suffix in (".mp4", ".mov", ".mkv", ".webm", ".ts") and codec != "mpeg2video" and rng.random() < 0.4:
        begin = rng.choice([0, 0, 5])
        intervals = rng.choices([17, 33, 40, 100, 400], [3, 9, 3, 2, 1], k=frame_count)
        times = [1000 * begin + time for time in np.cumsum([0, *intervals]).tolist() if time < 2000]
        frame_count = len(times)

    def add_streams(output, _):
        packets = (
            add_subtitles(output, [(a + 1000 * begin, b + 1000 * begin, t) for a, b, t in CUES])
            if has_subtitles
            else []
        )
        for audio_codec in audio_codecs:
            packets += add_audio(output, audio_codec, 2, begin, chunk_size=1920, silent_seconds=ONSET_SECONDS)
        return packets

    return write_video(
        directory / f"in{suffix}",
        create_numbered_frames(frame_count),
        codec=codec,
        pix_fmt=PIXEL_FORMATS.get(codec, "yuv420p"),
        rate=rate,
        times=times,
        prepare=add_streams,
        gop_size=rng.choice([6, 15, 250]),
    )


def find_count(pattern, notes):
    match = re.search(pattern, " ".join(notes))
    return float(match[1]) if match else 0


def assert_preserved(source, output, notes, start=0, duration=None):
    before, after = read_content(source), read_content(output)

    # Frames: those that begin in the range, optionally after the one that is on screen at its start.
    end = start + (duration or np.inf)
    indices = np.flatnonzero((before.frame_times > start - 1e-4) & (before.frame_times < end - 1e-4)).tolist()
    previous_index = int(np.searchsorted(before.frame_times, start - 1e-4)) - 1
    has_gap = not indices or before.frame_times[indices[0]] - start > 0.101
    if previous_index >= 0 and (has_gap or after.frame_numbers[0] == before.frame_numbers[previous_index]):
        indices.insert(0, previous_index)
    expected_times = {before.frame_numbers[index]: max(before.frame_times[index], start) for index in indices}
    distinct_numbers = list(dict.fromkeys(after.frame_numbers))
    assert distinct_numbers == [number for number in expected_times if number in distinct_numbers]
    assert len(expected_times) - len(distinct_numbers) == find_count(r"(\d+) frames are dropped", notes)
    assert len(after.frame_numbers) - len(distinct_numbers) == find_count(r"(\d+) frames are repeated", notes)

    # Times: every frame has the same offset. A container that cannot delay the video shows its first frame early.
    offsets = [after.frame_times[after.frame_numbers.index(n)] - expected_times[n] for n in distinct_numbers]
    if len(offsets) > 1 and (output.suffix == ".avi" or after.frame_numbers[0] == after.frame_numbers[1]):
        offsets = offsets[1:]
    tolerance = 2 * find_count(r"move by up to ([\d.]+) s", notes) + 0.003
    assert np.ptp(offsets) <= tolerance

    # Streams: each is present and in sync, or named as dropped.
    kept_indices = [
        index
        for index in range(len(before.stream_types))
        if not any(note.startswith(f"stream {index} ") and "is dropped" in note for note in notes)
    ]
    # MOV and MP4 store a timecode tag as a data stream.
    assert sorted(name for name in after.stream_types if name != "data") == sorted(
        before.stream_types[index] for index in kept_indices
    )
    for expected, actual in zip(before.onset_times, after.onset_times, strict=False):
        assert actual - expected == pytest.approx(np.median(offsets), abs=MAX_SYNC_ERROR_SECONDS + tolerance / 2)
    if "subtitle" in after.stream_types:
        expected_texts = [
            text for cue_start, cue_end, text in CUES if cue_end > 1000 * start and cue_start < 1000 * end
        ]
        assert [text for _, _, text in read_subtitles(output) if text] == expected_texts


def choose_output(source, rng):
    """Return a suffix and a time range that includes the onset of the tone."""
    suffix = rng.choice([source.suffix, rng.choice(OUTPUT_SUFFIXES)])
    start = rng.choice([0, 0, 0.5, 1, round(rng.uniform(0.8, 1.1), 3)])
    return suffix, {"start": start, "duration": rng.choice([None, None, 1.7 - start])}


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_reader_and_writer_preserve_the_input_or_name_the_loss(tmp_path, seed):
    source = write_random_input(tmp_path, rng := random.Random(seed))
    suffix, time_range = choose_output(source, rng)
    assert_preserved(source, *transcode_file(source, suffix, **time_range), **time_range)


@pytest.mark.usefixtures("prepared_cache")
@pytest.mark.parametrize("seed", range(1000, 1004))
def test_process_at_strength_0_preserves_the_input_or_names_the_loss(tmp_path, seed):
    source = write_random_input(tmp_path, rng := random.Random(seed))
    suffix, time_range = choose_output(source, rng)
    output, summary = process_file(source, suffix, strength=0, **time_range)
    assert_preserved(source, output, summary.notes, **time_range)


@pytest.mark.parametrize(
    "audio_codec",
    ["aac", "ac3", "eac3", "alac", "flac", "libopus", "libmp3lame", "mp2", "pcm_s24le", "pcm_f32le"],
)
def test_every_container_gets_every_audio_codec_in_sync(tmp_path, audio_codec):
    def add_streams(output, _):
        return add_audio(output, audio_codec, 1, chunk_size=1920, silent_seconds=0.6)

    source = write_video(tmp_path / "in.mkv", create_numbered_frames(25), codec="ffv1", prepare=add_streams)
    for suffix in OUTPUT_SUFFIXES:
        output, notes = transcode_file(source, suffix)
        assert read_content(output).stream_types == ["video", "audio"], suffix
        assert_preserved(source, output, notes)


@pytest.mark.parametrize("suffix", [".avi", ".mxf"])
@pytest.mark.parametrize("audio_codec", ["pcm_s16le", "libopus"])
def test_late_and_short_audio_is_padded_where_it_has_no_timestamps(tmp_path, suffix, audio_codec):
    def add_streams(output, _):
        return add_audio(output, audio_codec, 0.3, begin=0.4, chunk_size=1920)

    source = write_video(tmp_path / "in.mkv", create_numbered_frames(25), codec="ffv1", prepare=add_streams)
    content = read_content(transcode_file(source, suffix)[0])
    assert content.frame_numbers == list(range(25))
    assert content.onset_times == pytest.approx([0.4], abs=0.01)


def test_audio_that_an_untimed_container_shifts_or_cuts_is_named(tmp_path):
    def add_streams(output, _):
        return add_audio(output, "ac3", 1, begin=0.5)

    source = write_video(tmp_path / "in.mkv", create_numbered_frames(25), codec="ffv1", prepare=add_streams)
    assert "stream 1 (ac3 audio) plays up to 0.49 s early" in transcode_file(source, ".avi")[1][0]
    assert "stream 1 (ac3 audio) loses the 0.49 s" in transcode_file(source, ".mxf")[1][1]


def test_audio_that_changes_its_layout_is_converted(tmp_path):
    def write_part(layout, begin):
        def add_streams(output, _):
            stream = output.add_stream("ac3", 48000)
            stream.cctx.layout = layout
            frame = av.AudioFrame.from_ndarray(np.zeros((stream.cctx.channels, 19200), np.float32), "fltp", layout)
            frame.sample_rate, frame.pts = 48000, 48 * begin
            return [*stream.encode(frame), *stream.encode()]

        times = list(range(begin, begin + 400, 40))
        return write_video(tmp_path / "part.ts", create_numbered_frames(10), times=times, prepare=add_streams)

    (source := tmp_path / "in.ts").write_bytes(
        write_part("stereo", 1000).read_bytes() + write_part("5.1", 1420).read_bytes()
    )
    with av.open(transcode_file(source, ".webm")[0]) as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) == pytest.approx(38400, abs=3072)
