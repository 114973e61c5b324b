import http.client
from urllib.parse import urlsplit

import psutil
import pytest

from vidshadow.errors import VidshadowError
from vidshadow.loopback_server import MAX_BODY_BYTES, HttpResponse, LoopbackServer


def echo_request(request):
    if request.path == "invalid":
        raise VidshadowError("time must be a number")
    return HttpResponse.from_json([request.method, request.path, request.query, request.body.decode()])


@pytest.fixture(scope="module")
def url():
    with LoopbackServer(echo_request) as server:
        yield urlsplit(server.url)


def send_request(url, path, method="GET", body=None, headers=None):
    connection = http.client.HTTPConnection(url.netloc, timeout=60)
    connection.request(method, path, body, headers or {})
    with connection.getresponse() as response:
        assert "Access-Control-Allow-Origin" not in response.headers
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        return response.status, response.read().decode()


def test_authorized_request_reaches_the_application(url):
    assert send_request(url, url.path + "a/b?time=1", "PUT", b"x") == (200, '["PUT", "a/b", {"time": "1"}, "x"]')
    assert send_request(url, url.path + "invalid") == (400, "time must be a number")


def test_server_listens_on_loopback_only(url):
    assert {c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == url.port} == {"127.0.0.1"}


def test_wrong_token_host_or_origin_is_forbidden(url):
    assert {send_request(url, path) for path in ("/", "/frame", "/wrong/frame")} == {(403, "")}
    assert send_request(url, url.path, headers={"Host": f"other.example:{url.port}"}) == (403, "")
    assert send_request(url, url.path, "POST", headers={"Origin": "http://other.example"}) == (403, "")


@pytest.mark.parametrize(("content_length", "expected"), [("-1", 400), (str(MAX_BODY_BYTES + 1), 413)])
def test_invalid_content_length_is_rejected(url, content_length, expected):
    assert send_request(url, url.path, "POST", headers={"Content-Length": content_length})[0] == expected


def test_port_in_use_is_named(url):
    with pytest.raises(VidshadowError, match=f"port {url.port}"):
        LoopbackServer(echo_request, url.port)
