"""Maps the page's HTTP requests to a `PreviewSession`."""

from http import HTTPStatus
from importlib.resources import files
from typing import Annotated

from pydantic import Field, ValidationError

from vidshadow.config import Quality, Region, Settings, Shadows
from vidshadow.editing.edits import Action, Click, StrictModel, describe_validation_error
from vidshadow.errors import VidshadowError
from vidshadow.loopback_server import HttpRequest, HttpResponse
from vidshadow.pipeline.paths import parse_path
from vidshadow.preview.history import EditHistory
from vidshadow.preview.session import PreviewSession

STATIC_FILES = {
    "": ("index.html", "text/html"),
    "style.css": ("style.css", "text/css"),
    **{name: (name, "text/javascript") for name in ("app.js", "player.js", "viewer.js")},
}

PathText = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class FrameQuery(StrictModel):
    time: float
    is_refined: bool = False
    max_side: Annotated[int, Field(ge=16)] | None = None
    shows_matte: bool = False


class SettingsChange(StrictModel):
    """The engine options that change the picture. Only those that are present are applied."""

    strength: float = Settings.strength
    quality: Quality = Settings.quality
    smooth: float = Settings.smooth
    plate: bool = Settings.plate
    shadows: Shadows = Settings.shadows
    region: Region = Settings.region
    weights: PathText | None = None
    protect: PathText | None = None
    only: PathText | None = None


class OutputChange(StrictModel):
    output: PathText
    overwrite: bool


class UnselectedChange(StrictModel):
    action: Action


def handle_request(session: PreviewSession, request: HttpRequest) -> HttpResponse:
    """Every request other than a static file or a frame is answered with the session's new state."""
    try:
        match request.method, request.path:
            case "GET", path if path in STATIC_FILES:
                name, content_type = STATIC_FILES[path]
                content = files(__package__).joinpath(name).read_bytes()
                return HttpResponse(body=content, content_type=f"{content_type}; charset=utf-8")
            case "POST", "frame":
                frame = session.render_frame(**FrameQuery.model_validate_json(request.body).model_dump())
                return HttpResponse.from_json(frame)
            case "GET", "state":
                pass
            case "POST", "settings":
                session.update_settings(
                    **SettingsChange.model_validate_json(request.body).model_dump(exclude_unset=True)
                )
            case "POST", "output":
                change = OutputChange.model_validate_json(request.body)
                session.set_output(parse_path(change.output), overwrite=change.overwrite)
            case "POST", "clicks/add":
                session.add_click(Click.model_validate_json(request.body))
            case "POST", "clicks/delete":
                click = Click.model_validate_json(request.body)
                session.change_edits(lambda history: history.delete_click(click))
            case "POST", "unselected":
                action = UnselectedChange.model_validate_json(request.body).action
                session.change_edits(lambda history: history.set_unselected_action(action))
            case "POST", "undo":
                session.change_edits(EditHistory.undo_change)
            case "POST", "redo":
                session.change_edits(EditHistory.redo_change)
            case "POST", "render/start":
                session.start_render()
            case "POST", "render/cancel":
                session.cancel_render()
            case _:
                return HttpResponse(HTTPStatus.NOT_FOUND)
    except ValidationError as error:
        raise VidshadowError(describe_validation_error(error)) from error
    except OSError as error:
        raise VidshadowError(str(error)) from error
    return HttpResponse.from_json(session.get_state())
