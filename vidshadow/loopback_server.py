"""A private HTTP server for the browser pages: loopback only, behind a random token in the URL path."""

import json
import secrets
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl

from vidshadow.errors import VidshadowError

MAX_BODY_BYTES = 16 << 20
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self' 'unsafe-inline'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:; connect-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    """Relative to the server's `url`, without the token or the query: "" is the page itself."""
    query: Mapping[str, str]
    body: bytes


@dataclass(frozen=True)
class HttpResponse:
    status: HTTPStatus = HTTPStatus.OK
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, value: Any, status: HTTPStatus = HTTPStatus.OK) -> Self:
        return cls(status, json.dumps(value).encode(), "application/json")


class LoopbackServer:
    """Serves from construction until `close`. `port` 0 picks a free port.

    `handle_request` receives each authorized GET, POST and PUT, on a thread per request. A `VidshadowError` that it
    raises becomes status 400, with the message as the body.
    """

    def __init__(self, handle_request: Callable[[HttpRequest], HttpResponse], port: int = 0) -> None:
        try:
            self._server = _TokenServer(port, handle_request)
        except OSError as error:
            raise VidshadowError(f"cannot serve the preview on port {port}: {error.strerror}") from error
        self.url = f"http://127.0.0.1:{self._server.server_port}/{self._server.token}/"
        threading.Thread(target=self._server.serve_forever, args=[0.1], name="vidshadow-http", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _TokenServer(ThreadingHTTPServer):
    # On Windows SO_REUSEADDR would let a second process bind the same port.
    allow_reuse_address = sys.platform != "win32"

    def __init__(self, port: int, handle_request: Callable[[HttpRequest], HttpResponse]) -> None:
        super().__init__(("127.0.0.1", port), _RequestHandler)
        self.token, self.application = secrets.token_urlsafe(16), handle_request

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore a client that disconnects during a response, as a closed tab does."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _RequestHandler(BaseHTTPRequestHandler):
    server: _TokenServer
    timeout = 10

    def do_GET(self) -> None:
        response = self._create_response()
        self.send_response(response.status)
        entity_headers = {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        for name, value in {**SECURITY_HEADERS, **entity_headers, **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    do_POST = do_PUT = do_GET

    def _create_response(self) -> HttpResponse:
        full_path, _, query = self.path.partition("?")
        token, _, path = full_path.removeprefix("/").partition("/")
        if not self._is_authorized(token):
            return HttpResponse(HTTPStatus.FORBIDDEN)
        content_length = self.headers.get("Content-Length", "0")
        if not content_length.isdecimal():
            return HttpResponse(HTTPStatus.BAD_REQUEST, b"Content-Length must be a non-negative integer")
        if float(content_length) > MAX_BODY_BYTES:
            return HttpResponse(HTTPStatus.CONTENT_TOO_LARGE, f"the body exceeds {MAX_BODY_BYTES} bytes".encode())
        request = HttpRequest(self.command, path, dict(parse_qsl(query)), self.rfile.read(int(content_length)))
        try:
            return self.server.application(request)
        except VidshadowError as error:
            return HttpResponse(HTTPStatus.BAD_REQUEST, str(error).encode(errors="replace"))

    def _is_authorized(self, token: str) -> bool:
        """Check Host against DNS rebinding, Origin against cross-site requests, and the token against local users."""
        host = self.headers.get("Host", "")
        return (
            host.partition(":")[0] in ("127.0.0.1", "localhost")
            and self.headers.get("Origin") in (None, f"http://{host}")
            and secrets.compare_digest(token.encode(), self.server.token.encode())
        )

    def log_message(self, *_: Any) -> None:
        """Log nothing: the request line contains the token."""
