import json
import pickle
import shlex
import sys

import pytest

from vidshadow.errors import DamagedInput, VidshadowError, format_missing_extra, redact_credentials


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://bob:SECRET@10.0.0.2/main", "rtsp://***@10.0.0.2/main"),
        ("rtsp://bob:S@E/C R#T@camera:554/main", "rtsp://***@camera:554/main"),
        ("rtsp://bob:123/SECRET@camera/main", "rtsp://***@camera/main"),
        ("rtsp://bob:SECRET/@camera/main", "rtsp://***@camera/main"),
        ("https://SECRET@example.com/@name/video", "https://***@example.com/@name/video"),
        ("cannot read rtsp:/bob:SECRET@camera/v: not found", "cannot read rtsp:/***@camera/v: not found"),
        (r"rtsp:\bob:SECRET@camera\v", r"rtsp:\***@camera\v"),
        ("rtsp://a:SECRET@one/v and rtsp://b:SECRET@two/v", "rtsp://***@one/v and rtsp://***@two/v"),
        ("cannot write rtmp://host/live/SECRET: Broken pipe", "cannot write rtmp://host/live/***: Broken pipe"),
        ("RTMPS://host:443/rtmp/SECRET?a=SECRET", "RTMPS://host:443/rtmp/***"),
        ("(rtmp://host/SECRET)", "(rtmp://host/***)"),
        ("http://host/v?apikey=SECRET&channel=1&auth=SECRET", "http://host/v?apikey=***&channel=1&auth=***"),
        ("http://host/v?X-Amz-Signature=SECRET", "http://host/v?X-Amz-Signature=***"),
        ("http://host/v?t=0123456789abcdef", "http://host/v?t=***"),
        ("rtsp://host/user=admin_password=SECRET_channel=1", "rtsp://host/user=***"),
        ("srt://host:9000?passphrase=SECRET", "srt://host:9000?passphrase=***"),
    ],
)
def test_secrets_in_urls_are_redacted_idempotently(text, expected):
    assert redact_credentials(text) == redact_credentials(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com/@name/video.m3u8",
        "http://camera:8080/@name/video",
        "http://127.0.0.1:8080/logo@2x.png",
        "http://camera/?action=stream&channel=1",
        "cannot open rtsp://camera: ask admin@example.com",
        "git+https://example.com/vidshadow.git@0cdb81d",
        "clips/key=1@home.mp4",
    ],
)
def test_text_without_secrets_is_unchanged(text):
    assert redact_credentials(text) == text


def test_exceptions_hold_no_secret_and_survive_pickling():
    message = "cannot read rtsp://bob:SECRET@camera/v"
    for error in (VidshadowError(message), DamagedInput(message, None)):
        assert str(pickle.loads(pickle.dumps(error))) == "cannot read rtsp://***@camera/v"
        assert "SECRET" not in repr(error)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///src", "dir_info": {}}, ["vidshadow[camera] @ file:///src"]),
        ({"url": "file:///src", "dir_info": {"editable": True}}, ["-e", "vidshadow[camera] @ file:///src"]),
        (
            {"url": "https://example.com/v.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["vidshadow[camera] @ git+https://example.com/v.git@abc"],
        ),
    ],
)
def test_missing_extra_message_installs_from_the_recorded_origin(tmp_path, monkeypatch, origin, expected):
    (metadata_directory := tmp_path / "vidshadow-1.dist-info").mkdir()
    (metadata_directory / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    command = format_missing_extra("--virtual-camera", "camera").partition("install it with ")[2]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", *expected]
