"""Network URLs: TLS verification, error messages, and opening an input."""

import errno
import re
import ssl
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.parse import unquote, urlsplit

import av
from av.container import InputContainer

from vidshadow.errors import VidshadowError, redact_credentials
from vidshadow.media.ffmpeg_log import capture_ffmpeg_log

URL_PATTERN = re.compile(r"(rt[sm]ps?|https?|srt|udp|tcp|rtp)://", re.IGNORECASE)
CONNECT_TIMEOUT_SECONDS, STALL_TIMEOUT_SECONDS = 10, 4
DEBIAN_CA_FILE = Path("/etc/ssl/certs/ca-certificates.crt")
ARRIVAL_TIME_BASE = Fraction(1, 1000)


def get_scheme(url: str) -> str | None:
    """Return the lower-case scheme of a supported URL, or None for anything else."""
    match = URL_PATTERN.match(url)
    return match[1].lower() if match else None


def normalize_scheme(url: str) -> str:
    """FFmpeg's protocol names are case-sensitive."""
    return URL_PATTERN.sub(lambda match: match[0].lower(), url, count=1)


def get_tls_options(ca_file: Path | None = None, hostname: str | None = None) -> dict[str, str]:
    """Return FFmpeg options that verify the server against `ca_file`, by default the system's trust store.

    The GnuTLS in PyAV's Linux wheel reads only /etc/pki/tls/cert.pem. The other wheels use the system's TLS library.
    """
    options = {"tls_verify": "1"} | ({"verifyhost": hostname} if hostname else {})
    if ca_file is None and sys.platform == "linux":
        ca_file = Path(ssl.get_default_verify_paths().cafile or DEBIAN_CA_FILE)
    return options | ({"ca_file": str(ca_file)} if ca_file and ca_file.is_file() else {})


@contextmanager
def translate_connection_errors(action: str, url: str, *, is_input: bool) -> Iterator[None]:
    """Raise a failure to connect as "cannot `action` `url`: cause". Not chained: the original holds the password."""
    with capture_ffmpeg_log() as entries:
        try:
            yield
        except (av.FFmpegError, OSError, HTTPException, VidshadowError) as error:
            details = " ".join([*(entry[2] for entry in entries), str(error)])
            if re.search(r"does not match hostname|(Hostname|IP address) mismatch", details):
                cause = "its TLS certificate is for another host name"
                cause += ": give the certificate's name with --tls-hostname" if is_input else ""
            elif re.search(r"certificate failed verification|verify peer certificate|VERIFY_FAILED", details):
                cause = "its TLS certificate is not trusted, or has expired: name the certificate or its CA with "
                cause += "--ca-file" if is_input else "SSL_CERT_FILE"
            elif get_scheme(url) == "srt" and "Protocol not found" in details:
                cause = "PyAV's FFmpeg is built without SRT: use RTSP, RTMP or UDP, or relay with srt-live-transmit"
            elif isinstance(error, VidshadowError):
                raise error from None
            else:
                cause = str(getattr(error, "strerror", None) or getattr(error, "reason", error))
            raise VidshadowError(f"cannot {action} {redact_credentials(url)}: {cause}") from None


def open_url(url: str, tls_options: dict[str, str]) -> InputContainer:
    options = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000", "overrun_nonfatal": "1"} | tls_options
    url, timeout = normalize_scheme(url), (CONNECT_TIMEOUT_SECONDS, STALL_TIMEOUT_SECONDS)
    with translate_connection_errors("open", url, is_input=True):
        if "ca_file" in options and re.match(r"https://[^?#]*\.m3u8($|[?#])", url, re.IGNORECASE):
            opener = PlaylistOpener(url, tls_options)
            options["http_persistent"] = "0"
            return av.open(opener.playlist_url, "r", "hls", options, timeout=timeout, io_open=opener.open_resource)
        return av.open(url, "r", None, options, timeout=timeout)


class PlaylistOpener:
    """Fetches HLS playlists and segments for FFmpeg, whose HLS demuxer does not pass `ca_file` on to them."""

    def __init__(self, url: str, tls_options: dict[str, str]) -> None:
        context = ssl.create_default_context(cafile=tls_options["ca_file"])
        if hostname := tls_options.get("verifyhost"):
            wrap_socket = context.wrap_socket
            context.wrap_socket = lambda sock, **_: wrap_socket(sock, server_hostname=hostname)  # type: ignore
        parts = urlsplit(url)
        parts_without_userinfo = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        if parts.username:
            origin = f"https://{parts_without_userinfo.netloc}/"
            passwords.add_password(None, origin, unquote(parts.username), unquote(parts.password or ""))
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPBasicAuthHandler(passwords),
            urllib.request.HTTPCookieProcessor(),
        )
        with self.open_resource(parts_without_userinfo.geturl(), 0, {}) as response:
            self.playlist_url: str = response.url
            """After redirects, because segment URLs are relative to it."""

    def open_resource(self, url: str, _flags: int, options: dict[str, str]) -> HTTPResponse:
        if get_scheme(url) not in ("http", "https"):
            raise OSError(errno.EPROTONOSUPPORT, "the playlist has a segment that is not a plain HTTP(S) URL")
        request = urllib.request.Request(url)
        if "end_offset" in options:
            request.add_header("Range", f"bytes={options['offset']}-{int(options['end_offset']) - 1}")
        return self._opener.open(request, timeout=STALL_TIMEOUT_SECONDS)


def iter_network_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Yield the container's packets, raising only `av.FFmpegError`."""
    try:
        yield from container.demux()
    except av.FFmpegError:
        raise
    except (OSError, HTTPException) as error:  # From PlaylistOpener.
        raise av.FFmpegError(errno.EIO, str(error)) from None


def has_timestamps(container: InputContainer) -> bool:
    """False for MJPEG over HTTP and for elementary streams, for which FFmpeg assumes 25 fps."""
    is_untimed = av.format.Flags.no_timestamps in av.format.Flags(container.format.flags)
    return not (is_untimed or container.format.name in ("mpjpeg", "jpeg_pipe"))


def assign_arrival_times(container: InputContainer) -> Iterator[av.Packet]:
    """Return the container's packets, each with its arrival time as its timestamp."""
    for stream in container.streams:
        stream.time_base = ARRIVAL_TIME_BASE
    start_time = time.monotonic()

    def assign_arrival_time(packet: av.Packet) -> av.Packet:
        packet.time_base, packet.duration = ARRIVAL_TIME_BASE, 0
        packet.pts = packet.dts = round((time.monotonic() - start_time) / ARRIVAL_TIME_BASE)
        return packet

    return map(assign_arrival_time, container.demux())
