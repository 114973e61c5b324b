"""Audio, subtitles, chapters, attachments and tags."""

import io
from fractions import Fraction

import av
import media_helpers
import numpy as np
import pytest
from av.stream import Disposition
from media_helpers import (
    add_audio,
    create_packet,
    process_file,
    read_packets,
    transcode_file,
    write_video,
)
from PIL import Image

CHAPTERS = [
    {
        "id": index + 1,
        "start": 100 * index,
        "end": 100 * (index + 1),
        "time_base": Fraction(1, 1000),
        "metadata": {"title": title},
    }
    for index, title in enumerate(["Anfang", "終わり"])
]


@pytest.fixture
def multi_stream_file(tmp_path):
    def add_streams(output, _):
        audio_packets = add_audio(output, "aac", language="eng") + add_audio(
            output, "libopus", language="deu", title="Kommentar"
        )
        subtitles = output.add_mux_stream("subrip")
        subtitles.metadata["language"], subtitles.disposition = "fra", Disposition.forced
        output.add_attachment("notes.txt", "text/plain", b"some notes")
        output.set_chapters(CHAPTERS)
        output.metadata.update(title="A film", CAMERA="B")
        return [*audio_packets, create_packet(subtitles, "Déjà vu\nencore".encode(), 40, 120)]

    return write_video(tmp_path / "film.mkv", prepare=add_streams)


def test_every_stream_chapter_attachment_and_tag_is_preserved(multi_stream_file):
    output, notes = transcode_file(multi_stream_file)
    assert notes == []
    for selector in ({"audio": 0}, {"audio": 1}, {"subtitles": 0}):
        assert read_packets(output, **selector) == read_packets(multi_stream_file, **selector)
    with av.open(output) as container:
        assert [stream.language for stream in container.streams[1:4]] == ["eng", "deu", "fra"]
        assert container.streams[2].metadata["title"] == "Kommentar"
        assert container.streams[3].disposition & Disposition.forced
        assert (container.streams[4].name, container.streams[4].data) == ("notes.txt", b"some notes")
        assert [chapter["metadata"]["title"] for chapter in container.chapters()] == ["Anfang", "終わり"]
        assert (container.metadata["title"], container.metadata["CAMERA"]) == ("A film", "B")


@pytest.mark.usefixtures("prepared_cache")
def test_unsupported_streams_are_converted_or_named_before_the_first_frame(multi_stream_file, caplog):
    note_counts = []
    output, summary = process_file(
        multi_stream_file, ".mov", progress=lambda *_: note_counts.append(len(caplog.messages))
    )
    assert summary.notes == [
        "stream 2 (opus audio) is converted to aac: .mkv can hold it as it is",
        "stream 3 (srt subtitle) is converted to mov_text: .mkv can hold it as it is",
        "stream 4 (notes.txt attachment) is dropped: .mkv can hold it",
    ]
    assert note_counts[0] == 3
    with av.open(output) as container:
        assert sum(frame.samples for frame in container.decode(audio=1)) == pytest.approx(9600, abs=2048)
        assert len(container.chapters()) == 2
    round_trip_path = multi_stream_file.with_name("back.mkv")
    transcode_file(output, output_path=round_trip_path)
    assert [subtitles for _, subtitles in read_packets(round_trip_path, subtitles=0)] == ["Déjà vu\nencore".encode()]


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".ts", ".mpg"])
def test_pcm_from_avi_is_converted_for_any_container(tmp_path, suffix):
    source = write_video(
        tmp_path / "in.avi", codec="mjpeg", pix_fmt="yuvj420p", prepare=media_helpers.with_audio("pcm_s16le", 1)
    )
    with av.open(transcode_file(source, suffix)[0]) as container:
        audio_frames = list(container.decode(audio=0))
    assert sum(frame.samples for frame in audio_frames) == pytest.approx(48000, abs=2500)


def test_cover_art_is_copied_and_not_processed(tmp_path):
    Image.fromarray(media_helpers.create_scene((64, 64))[0]).save(cover := io.BytesIO(), "JPEG")

    def add_cover(output, _):
        stream = output.add_mux_stream("mjpeg", width=64, height=64)
        stream.disposition = Disposition.attached_pic
        return [create_packet(stream, cover.getvalue())]

    source = write_video(tmp_path / "in.mp4", 10, prepare=add_cover)
    for suffix, start in ((".mp4", 0), (".mkv", 0), (".mp4", 0.2)):
        with av.open(transcode_file(source, suffix, start=start)[0]) as container:
            assert container.streams.video[1].disposition & Disposition.attached_pic
            assert bytes(next(container.demux(video=1))) == cover.getvalue()


def test_timecode_and_quicktime_keys_are_preserved(tmp_path):
    tags = {"com.apple.quicktime.model": "Phone", "com.apple.quicktime.location.ISO6709": "+48.85+002.29/"}

    def add_tags(output, stream):
        stream.metadata["timecode"] = "01:02:03:04"
        output.metadata.update(tags)

    output, notes = transcode_file(
        write_video(tmp_path / "in.mov", muxing={"movflags": "use_metadata_tags"}, prepare=add_tags)
    )
    with av.open(output) as container:
        assert container.streams.video[0].metadata["timecode"] == "01:02:03:04"
        assert tags.items() <= container.metadata.items()
    assert notes == []


def test_telemetry_stream_is_copied(tmp_path):
    def add_data(output, _):
        return [create_packet(output.add_data_stream("klv"), b"\x06\x0e\x2b\x34" + bytes(40), 80)]

    source = write_video(tmp_path / "in.ts", prepare=add_data)
    assert read_packets(transcode_file(source)[0], data=0) == read_packets(source, data=0)


def test_data_stream_that_would_lose_its_codec_is_named(shared, tmp_path):
    source = shared / "media-extra/ax-sample_scte35.ts"
    assert transcode_file(source, output_path=tmp_path / "out.ts")[1] == ["stream 2 (scte_35 data) is dropped"]


def test_gopro_telemetry_is_copied_exactly(shared, tmp_path):
    source, output = shared / "media/gp-max-heromode.mp4", tmp_path / "out.mp4"
    transcode_file(source, output_path=output, duration=1.5)
    assert read_packets(output, data=0) == read_packets(source, data=1)[:2]


@pytest.mark.usefixtures("prepared_cache")
def test_every_video_track_is_processed(tmp_path):
    def add_second_track(output, _):
        stream = output.add_stream("libx264", 25)
        stream.cctx.width, stream.cctx.height = 160, 90
        frames = [av.VideoFrame.from_ndarray(image) for image in media_helpers.create_frames(3, (160, 90))]
        return [packet for frame in (*frames, None) for packet in stream.encode(frame)]

    source = write_video(tmp_path / "in.mp4", 1, prepare=add_second_track)
    output, _ = process_file(source)
    for track, frame_count in enumerate((1, 3)):
        before, after = (
            np.array([media_helpers.to_rgb(f) for f in media_helpers.decode_frames(path, track)])
            for path in (source, output)
        )
        assert len(after) == frame_count
        assert after.mean() > before.mean() + 2


@pytest.mark.usefixtures("prepared_cache")
def test_audio_only_input_is_a_clear_error(tmp_path):
    with av.open(source := tmp_path / "in.mp4", "w") as output:
        output.mux(add_audio(output))
    media_helpers.assert_refused(media_helpers.run_cli("process", source), "no video, only audio")


def test_video_track_that_starts_late_is_preserved(tmp_path):
    def add_late_track(output, _):
        stream = output.add_stream("libx264", 25)
        stream.cctx.width, stream.cctx.height = 64, 48
        frame = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))
        frame.pts = 75
        return [*stream.encode(frame), *stream.encode()]

    source = write_video(tmp_path / "in.mkv", media_helpers.create_numbered_frames(100), prepare=add_late_track)
    output, notes = transcode_file(source)
    assert (media_helpers.read_frame_times(output, 1), notes) == ([3], [])
