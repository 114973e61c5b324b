"""Network sources and outputs, against servers on loopback."""

import itertools
import shutil
import socket
import ssl
import subprocess
import threading
import time
import traceback
from contextlib import suppress

import av
import numpy as np
import pytest
from live_helpers import PASSWORD, serve_directory, serve_mjpeg, serve_streams, start_live
from media_helpers import (
    TIMEOUT_SECONDS,
    create_frames,
    create_scene,
    find_free_port,
    read_frame_times,
    read_packets,
    write_video,
)

import vidshadow
from vidshadow.config import Encoding
from vidshadow.errors import VidshadowError
from vidshadow.media.capture import Capture
from vidshadow.media.reader import open_video_reader
from vidshadow.media.recording import open_stream
from vidshadow.realtime.reader import LiveReader
from vidshadow.training.finetune.budget import TimeBudget
from vidshadow.training.finetune.sampling import sample_footage

needs_mediamtx = pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx on the PATH")


def get_gray_level(frame):
    return round(frame.to_rgb_array().mean())


def count_frames(capture, max_count=None):
    with capture.connect().reader as reader:
        return len(list(itertools.islice(reader.iter_frames(), max_count)))


def test_mjpeg_over_http_is_timed_by_arrival_from_the_start_on():
    send_times = {}

    def iter_levels(_):
        for level in range(256):
            time.sleep(0.2)
            send_times[level] = time.monotonic()
            yield level

    with serve_mjpeg(iter_levels) as url, LiveReader(Capture(url)) as reader:
        reader.start()
        received = [(frame, time.monotonic()) for frame, _ in itertools.islice(reader.frames, 6)]
    (first_frame, first_receive_time), (last_frame, last_receive_time) = received[0], received[-1]
    # Each frame arrived between being sent and being received, whatever the machine's load.
    min_interval = send_times[get_gray_level(last_frame)] - first_receive_time
    max_interval = last_receive_time - send_times[get_gray_level(first_frame)]
    assert min_interval - 0.01 < last_frame.time - first_frame.time < max_interval + 0.01


def test_warm_up_does_not_count_against_duration():
    warm_up_done, test_done = threading.Event(), threading.Event()

    def iter_levels(_):
        for index in itertools.count():
            if index == 20:
                warm_up_done.set()
            if test_done.wait(0.05):
                return
            yield 100

    with serve_mjpeg(iter_levels) as url, LiveReader(Capture(url), duration=0.5) as reader:
        assert warm_up_done.wait(TIMEOUT_SECONDS)
        assert reader.frame_count == 0
        reader.start()
        frame_times = [frame.time for frame, _ in reader.frames]
        test_done.set()
    assert frame_times and max(frame_times) < 0.5


def test_stalled_stream_is_reconnected():
    should_stall, test_done = threading.Event(), threading.Event()

    def iter_levels(connection_index):
        while not test_done.wait(0.05):
            if connection_index == 0 and should_stall.is_set():
                test_done.wait()  # The connection stays open and silent.
            yield 200 if connection_index else 50

    with serve_mjpeg(iter_levels) as url, LiveReader(Capture(url), duration=120) as reader:
        reader.start()
        frames = (frame for frame, _ in reader.frames)
        frame_before = next(frames)
        should_stall.set()
        frame_after = next(frame for frame in frames if get_gray_level(frame) == 200)
        test_done.set()
        assert get_gray_level(frame_before) == 50 and reader.reconnection_count >= 1
    assert frame_after.time > frame_before.time + 3.9


def test_ts_file_over_http_is_played_once_in_real_time(tmp_path):
    write_video(tmp_path / "in.ts", create_frames(20, (64, 48)))
    with serve_directory(tmp_path) as url, LiveReader(Capture(f"{url}/in.ts")) as reader:
        start_time = time.monotonic()
        reader.start()
        for frame, _ in reader.frames:
            assert time.monotonic() - start_time >= frame.time - 0.01
    assert (reader.frame_count, reader.reconnection_count, reader.error) == (20, 0, None)
    assert frame.time == pytest.approx(0.76)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The paths of a self-signed certificate for 127.0.0.1 and camera.test, and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl on the PATH")
    directory = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=camera.test"
    command += " -addext subjectAltName=IP:127.0.0.1,DNS:camera.test -out cert.pem -keyout key.pem"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem", directory / "key.pem"


def assert_certificate_is_verified(url, certificate_path, monkeypatch):
    with pytest.raises(VidshadowError, match=r"certificate is not trusted.*--ca-file"):
        Capture(url).connect()
    with pytest.raises(VidshadowError, match="certificate is for another host name"):
        Capture(url, ca_file=certificate_path, tls_hostname="other.test").connect()
    assert count_frames(Capture(url, ca_file=certificate_path, tls_hostname="camera.test"), 10) == 10
    with monkeypatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(certificate_path))  # The system's trust store.
        assert count_frames(Capture(url), 10) == 10


@pytest.mark.parametrize("name", ["in.mkv", "in.m3u8"])
def test_https_source_is_verified(tmp_path, certificate, monkeypatch, name):
    write_video(tmp_path / "in.mkv", create_frames(12, (64, 48)))
    with av.open(tmp_path / "in.mkv") as source, av.open(str(tmp_path / "in.m3u8"), "w") as playlist:
        stream = playlist.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            playlist.mux(packet)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with serve_directory(tmp_path, context) as url:
        assert_certificate_is_verified(f"{url}/{name}", certificate[0], monkeypatch)


@needs_mediamtx
@pytest.mark.parametrize("scheme", ["rtsps", "rtmps"])
def test_rtsps_and_rtmps_are_verified_both_ways(tmp_path, long_clip, certificate, monkeypatch, scheme):
    with serve_streams(tmp_path, long_clip, certificate) as server, open_video_reader(long_clip) as reader:
        assert_certificate_is_verified(server.get_url("camera", scheme), certificate[0], monkeypatch)
        with pytest.raises(VidshadowError, match="certificate is not trusted"):
            open_stream(server.get_url("output", scheme), reader, Encoding())
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
        with open_stream(server.get_url("output", scheme), reader, Encoding()) as writer:
            writer.write(reader.tracks[0].first_frame)


def test_invalid_ca_file_is_refused(clip):
    with pytest.raises(VidshadowError, match="holds no PEM certificate"):
        Capture("https://127.0.0.1/video", ca_file=clip)


def test_udp_datagrams_hold_whole_ts_packets(clip):
    with socket.socket(type=socket.SOCK_DGRAM) as receiver, open_video_reader(clip) as reader:
        receiver.bind(("127.0.0.1", 0))
        with open_stream(f"udp://127.0.0.1:{receiver.getsockname()[1]}", reader, Encoding()) as writer:
            writer.write(next(reader.iter_frames()))
        receiver.settimeout(TIMEOUT_SECONDS)
        datagrams = [receiver.recv(65536) for _ in range(3)]
    assert max(map(len, datagrams)) == 1316
    assert all(len(datagram) % 188 == 0 and set(datagram[::188]) == {0x47} for datagram in datagrams)


def test_srt_is_refused_with_the_cause(clip):
    url = f"srt://127.0.0.1:{find_free_port()}"
    with pytest.raises(VidshadowError, match="built without SRT"):
        Capture(url).connect()
    with open_video_reader(clip) as reader, pytest.raises(VidshadowError, match="built without SRT"):
        open_stream(url, reader, Encoding())


@pytest.mark.parametrize("template", ["rtsp://bob:p%40{}@{}/x", "RTMP://{1}/live/{0}", "http://{1}/v?apikey={0}"])
def test_connection_errors_hold_no_secret_in_their_traceback(clip, template):
    url = template.format(PASSWORD, f"127.0.0.1:{find_free_port()}")
    with pytest.raises(VidshadowError, match="Connection refused") as input_error:
        next(vidshadow.live(url))
    with open_video_reader(clip) as reader, pytest.raises(VidshadowError, match="cannot write") as output_error:
        open_stream(url, reader, Encoding())
    for error in (input_error.value, output_error.value):
        assert PASSWORD not in "".join(traceback.format_exception(error))


@needs_mediamtx
def test_dropped_stream_is_reconnected_both_ways_and_its_password_is_hidden(tmp_path, long_clip, prepared_cache):
    def is_relayed():
        options = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(server.get_url("relay"), options=options, timeout=10) as stream:
            return any(frame.width == 320 for frame in stream.decode(video=0))

    recording_path = tmp_path / "out.mkv"
    with serve_streams(tmp_path, long_clip) as server:
        destinations = recording_path, server.get_url("relay"), server.get_url("flash", "rtmp")
        with start_live(server.get_url("camera"), *(f"--output={name}" for name in destinations)) as job:
            job.wait_until(is_relayed)
            server.stop()
            job.wait_for_message("has stopped")
            server.start()
            job.wait_for_message("is reconnected")
            job.wait_until(is_relayed)
            summary = job.send_interrupt()
    assert summary["reconnections"] >= 1
    assert all(output["frames"] for output in summary["outputs"])
    assert PASSWORD not in f"{summary}{job.stderr_lines}" and PASSWORD.encode() not in recording_path.read_bytes()
    video_times = read_frame_times(recording_path)
    assert np.diff(video_times).min() > 0 and np.diff(video_times).max() > 0.25
    # The audio continues after the outage, on the video's timeline.
    resume_time = video_times[np.diff(video_times).argmax() + 1]
    assert read_packets(recording_path, audio=0)[-1][0] > resume_time - 0.6


@needs_mediamtx
def test_finetune_samples_a_stream_without_its_password(tmp_path, long_clip):
    with serve_streams(tmp_path, long_clip) as server:
        frames = sample_footage([server.get_url("camera")], 10, 1, TimeBudget(60), 1, lambda: None)
    assert {frame.source for frame in frames} == {f"rtsp://***@127.0.0.1:{server.ports['rtsp']}/camera"}
    assert all(0 <= frame.time < 1 for frame in frames)
    assert frames[0].image.mean() == pytest.approx(create_scene()[0].mean(), abs=8)
