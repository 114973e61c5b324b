"""The edits file: clicks that keep or remove single shadows. docs/preview.md describes the format."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vidshadow.config import MAX_SECONDS
from vidshadow.editing.clip import Clip
from vidshadow.errors import VidshadowError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20
MAX_CLICK_COUNT = 2000

Action = Literal["keep", "remove"]
Coordinate = Annotated[float, Field(ge=0, le=1, strict=True)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Click(StrictModel):
    time: Annotated[float, Field(ge=0, le=MAX_SECONDS, strict=True)]
    """Seconds from the start of the input."""
    x: Coordinate
    y: Coordinate
    """Fractions of the upright frame's width and height, from the top left."""
    action: Action

    @property
    def point(self) -> tuple[float, float]:
        return self.x, self.y


class ClipIdentity(StrictModel):
    name: str
    """For messages only: a renamed or moved input still matches."""
    fingerprint: str


class Edits(StrictModel):
    version: Literal[1]
    clip: ClipIdentity | None = None
    unselected: Action | None = None
    """The action for shadows that no click selects. None is the opposite of the first click's."""
    clicks: Annotated[tuple[Click, ...], Field(max_length=MAX_CLICK_COUNT)]

    def get_default_action(self) -> Action:
        return self.unselected or ("keep" if self.clicks and self.clicks[0].action == "remove" else "remove")


def describe_validation_error(error: ValidationError) -> str:
    """Return the first problem on one line, with its location, such as `clicks.0.x`."""
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'the top level'}: {problem['msg']}"


def read_edits(path: Path) -> Edits:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise VidshadowError(f"{path} is not an edits file: it is larger than {MAX_FILE_BYTES} bytes")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise VidshadowError(f"cannot read the edits file {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise VidshadowError(f"the edits file {path} is damaged: it is not valid JSON ({error})") from error
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise VidshadowError(f"the edits file {path} has version {version}: upgrade vidshadow to read it")
    try:
        return Edits.model_validate(document)
    except ValidationError as error:
        raise VidshadowError(f"the edits file {path} is damaged: {describe_validation_error(error)}") from error


def check_edits_match_clip(edits: Edits, path: Path, clip: Clip) -> None:
    """Raise `VidshadowError` if `edits`, read from `path`, were made for another input than `clip`."""
    if edits.clip and edits.clip.fingerprint != clip.compute_fingerprint():
        raise VidshadowError(
            f"the edits file {path} was made for another clip ({edits.clip.name}), whose content or frame rate differs"
            f' from {clip.path}; if both show the same frames, delete its "clip" field'
        )
    for number, click in enumerate(edits.clicks, 1):
        if click.time > clip.end_time:
            raise VidshadowError(
                f"the edits file {path} was made for another clip: click {number} is at {click.time:g} s,"
                f" and {clip.path} ends at {clip.end_time:.2f} s"
            )
