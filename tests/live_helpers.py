"""Runs the `live` command, and the loopback servers that its tests read from and write to."""

import itertools
import json
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import psutil
from media_helpers import TIMEOUT_SECONDS, find_free_port, start_cli, wait_until

PASSWORD = "s3cret-word"


class LiveProcess:
    def __init__(self, process):
        self.process, self.stderr_lines = process, []
        self._stderr_thread = threading.Thread(target=lambda: self.stderr_lines.extend(process.stderr))
        self._stderr_thread.start()

    def wait_until(self, condition):
        """Fail as soon as the process exits."""

        def check_condition():
            assert self.process.poll() is None, self.stderr_lines
            return condition()

        return wait_until(check_condition)

    def wait_for_message(self, text, count=1):
        self.wait_until(lambda: sum(text in line for line in self.stderr_lines) >= count)
        return next(line for line in self.stderr_lines if text in line)

    def send_interrupt(self):
        """Send Ctrl-C, and return the JSON summary."""
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.stderr_lines
        self._stderr_thread.join()
        return json.loads(self.process.stdout.read())


@contextmanager
def start_live(*arguments, **options):
    with start_cli("live", *arguments, "--json", **options) as process:
        try:
            job = LiveProcess(process)
            job.wait_for_message("Ctrl-C")
            yield job
        finally:
            process.kill()
            job._stderr_thread.join()


@contextmanager
def serve_http(handler, ssl_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serve_directory(directory, ssl_context=None):
    """Serve files without support for range requests."""
    return serve_http(partial(SimpleHTTPRequestHandler, directory=directory), ssl_context)


def serve_mjpeg(iter_levels):
    """Serve a camera that sends a uniform gray frame for each level of `iter_levels(connection_index)`."""
    connection_indices = itertools.count()

    class MjpegHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
            self.end_headers()
            for level in iter_levels(next(connection_indices)):
                jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), level, np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 100])[1]
                header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                self.wfile.write(header + jpeg.tobytes() + b"\r\n")

    return serve_http(MjpegHandler)


class StreamServer:
    """mediamtx on loopback with RTSP and RTMP, and a publisher that loops the 8 s `clip` to the path "camera".

    With `certificate`, a (certificate, key) pair of paths, it also serves RTSPS and RTMPS.
    """

    def __init__(self, directory, clip, certificate=None):
        self._clip, self._config_path = clip, directory / "mediamtx.yml"
        self.ports = {scheme: find_free_port() for scheme in ("rtsp", "rtmp", "rtsps", "rtmps")}
        self._listener_count = 4 if certificate else 2
        config = dict.fromkeys(("hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"), False)
        config |= {f"{scheme}Address": f"127.0.0.1:{port}" for scheme, port in self.ports.items()}
        users = [{"user": "bob", "pass": PASSWORD, "permissions": [{"action": "read"}, {"action": "publish"}]}]
        config |= {"rtspTransports": ["tcp"], "authInternalUsers": users, "paths": {"all_others": {}}}
        config |= {"readTimeout": "300s", "writeTimeout": "300s"}
        for scheme in ("rtsp", "rtmp") if certificate else ():
            config[f"{scheme}Encryption"] = "optional"
            config[f"{scheme}ServerCert"], config[f"{scheme}ServerKey"] = map(str, certificate)
        self._config_path.write_text(json.dumps(config))

    def get_url(self, path, scheme="rtsp"):
        if scheme.startswith("rtmp"):
            return f"{scheme}://127.0.0.1:{self.ports[scheme]}/{path}?user=bob&pass={PASSWORD}"
        return f"{scheme}://bob:{PASSWORD}@127.0.0.1:{self.ports[scheme]}/{path}"

    def start(self):
        self._process = subprocess.Popen(
            ["mediamtx", self._config_path], stdout=subprocess.DEVNULL, cwd=self._config_path.parent
        )
        list_sockets = psutil.Process(self._process.pid).net_connections
        wait_until(lambda: len(list_sockets()) >= self._listener_count)
        assert {connection.laddr.ip for connection in list_sockets()} == {"127.0.0.1"}
        self._published = threading.Event()
        self._publisher = threading.Thread(target=self._publish_clip)
        self._publisher.start()
        wait_until(self._published.is_set)

    def stop(self):
        self._process.kill()
        self._process.wait()
        self._publisher.join()

    def _publish_clip(self):
        options = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(self.get_url("camera"), "w", "rtsp", options) as output:
            with av.open(self._clip) as source:
                streams = [output.add_stream_from_template(stream) for stream in source.streams]
            start_time = time.monotonic()
            for loop_index in itertools.count():
                with av.open(self._clip) as source:
                    for packet in source.demux():
                        if packet.size and 0 <= packet.pts * packet.time_base < 7.95:
                            shift = round(8 * loop_index / packet.time_base)
                            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                            time.sleep(max(start_time + float(packet.dts * packet.time_base) - time.monotonic(), 0))
                            packet.stream = streams[packet.stream_index]
                            output.mux(packet)
                            self._published.set()


@contextmanager
def serve_streams(directory, clip, certificate=None):
    server = StreamServer(directory, clip, certificate)
    try:
        server.start()
        yield server
    finally:
        server.stop()
