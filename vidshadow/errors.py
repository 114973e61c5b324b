"""The exceptions that callers are meant to see, and helpers for their messages."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vidshadow.pipeline.summary import Summary

# One slash or a backslash also matches, because pathlib normalizes a URL that is mistaken for a path.
_SCHEME = r"\b(?:rtmp[a-z]{0,2}|rtsps?|https?|s?ftp|srt|rist|udp|tcp|tls|s?rtp):[/\\]+"
_HOST_WITHOUT_USERINFO = r"(?:(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[^\]]*\]):\d+|[^\s/\\?#@:]*):?(?:[\s/\\?#]|$)"
# Users paste passwords unescaped, so the userinfo ends at the last "@" that does not start a path segment.
_USERINFO = re.compile(
    rf"({_SCHEME})(?!{_HOST_WITHOUT_USERINFO})(?:(?:(?!{_SCHEME}).)*[^\s/\\]|(?![^/]*:\d+/)[^\s@]*)@", re.IGNORECASE
)
_URL = re.compile(rf"{_SCHEME}\S*[^\s:,.)'\"]", re.IGNORECASE)
_STREAM_KEY = re.compile(r"^(rtmp\w*:[/\\]+[^/\\]+[/\\](?:[^/\\?]+[/\\](?=.))?).+", re.IGNORECASE)
_PARAMETER = re.compile(r"(?<=[?&;/_])([\w.-]+)=([^&]*)")
_SECRET_NAME = re.compile(r"pass|pw|psk|key|auth|token|secret|sig|cred|session|streamid|hash|hmac|jwt", re.IGNORECASE)
_MIN_TOKEN_LENGTH = 16
"""A parameter value of this length is treated as a secret, whatever its name."""


def redact_credentials(text: str) -> str:
    """Replace the userinfo, RTMP stream key and secret parameter values of each URL in `text` with `***`."""
    return _URL.sub(_redact_url, _USERINFO.sub(r"\1***@", text))


def _redact_url(url: re.Match[str]) -> str:
    return _PARAMETER.sub(_redact_parameter, _STREAM_KEY.sub(r"\1***", url[0]))


def _redact_parameter(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    is_secret = _SECRET_NAME.search(parameter[0]) or len(value) >= _MIN_TOKEN_LENGTH
    return f"{name}=***" if is_secret else parameter[0]


def format_missing_extra(feature: str, extra: str) -> str:
    """Return a message that `feature` needs `extra`, with the command that installs it.

    The project is not on PyPI, so the command names the directory, wheel or git URL that pip recorded (PEP 610).
    """
    from importlib.metadata import distributions

    record = next(filter(None, (d.read_text("direct_url.json") for d in distributions(name="vidshadow"))), None)
    origin: dict[str, Any] = json.loads(record) if record else {"url": Path(__file__).parents[1].as_uri()}
    url = origin["url"]
    if vcs_info := origin.get("vcs_info"):
        url = f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
    editable_flag = ["-e"] if origin.get("dir_info", {}).get("editable") else []
    arguments = [sys.executable, "-m", "pip", "install", *editable_flag, f"vidshadow[{extra}] @ {url}"]
    command = subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)
    return f"{feature} needs the `{extra}` extra: install it with {command}"


class VidshadowError(Exception):
    """An error that the user can act on. The message is one line, names the cause, and has credentials redacted."""

    def __init__(self, message: object = "", *details: object) -> None:
        super().__init__(redact_credentials(str(message)), *details)


class DamagedInput(VidshadowError):
    """The input is corrupt or truncated. Every decodable frame has been written, as `summary` describes."""

    def __init__(self, message: str, summary: "Summary") -> None:
        super().__init__(message, summary)
        self.summary = summary

    def __str__(self) -> str:
        return str(self.args[0])
