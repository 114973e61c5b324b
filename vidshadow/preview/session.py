"""The state behind the preview page: options, edits, background tracking and the render."""

import base64
import itertools
import math
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from vidshadow.config import Settings
from vidshadow.editing.analysis import get_analysis_settings
from vidshadow.editing.clip import TIME_TOLERANCE_SECONDS, Clip
from vidshadow.editing.edits import Click
from vidshadow.editing.masks import EditableMask
from vidshadow.editing.selection import ShadowSelection
from vidshadow.editing.tracker import MIN_MATTE, select_shadow
from vidshadow.engine.renderer import render_estimate
from vidshadow.errors import VidshadowError
from vidshadow.pipeline.paths import check_outputs
from vidshadow.pipeline.request import Request
from vidshadow.pipeline.threads import lower_thread_priority
from vidshadow.preview.command import format_command
from vidshadow.preview.frames import EstimatedFrame, FrameEstimator
from vidshadow.preview.history import EditHistory, get_default_edits_path
from vidshadow.preview.render_job import RenderJob

JPEG_PARAMETERS = [
    *(cv2.IMWRITE_JPEG_QUALITY, 92),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
]


class PreviewSession:
    """Thread-safe. `request.settings.edits` need not exist yet."""

    def __init__(self, request: Request) -> None:
        self._clip = clip = Clip(request.source, request.fps)
        self.history = EditHistory(Path(request.settings.edits or get_default_edits_path(request.source)), clip)
        self._request = replace(request, settings=replace(request.settings, edits=None))
        self._lock = threading.RLock()
        self._request_counter, self._latest_request = itertools.count(), -1
        self._revision = 0
        """Increases whenever the picture of any frame may have changed."""
        self._render_job: RenderJob | None = None
        self._tracking_error: str | None = None
        self._tracking_event, self._is_closed = threading.Event(), False
        settings = _get_preview_settings(self._request.settings)
        self._selection = ShadowSelection(clip, settings, self.history.edits)
        self._mask = self._create_mask(settings)
        self._mask.selection = self._selection
        self._frames = FrameEstimator(clip, settings)
        height, width = self._frames.get_draft(clip.start_time).frame.to_rgb_array().shape[:2]
        self._clip_state = {
            "name": request.source.name,
            "width": width,
            "height": height,
            "start_time": clip.start_time,
            "end_time": clip.end_time,
            "frame_rate": clip.frame_rate,
            "is_photo": clip.is_photo,
        }
        self.render_frame(0, is_refined=False, max_side=64)  # Loads the kernels before the first real request.
        self._tracking_thread = threading.Thread(target=self._run_tracking, name="vidshadow-tracking", daemon=True)
        self._tracking_thread.start()

    def get_state(self) -> dict[str, Any]:
        edits, selection = self.history.edits, self._selection
        tracks = [selection.get_track(click) for click in edits.clicks]
        return {
            "revision": self._revision,
            "clip": self._clip_state,
            "settings": {name: _to_json_value(value) for name, value in asdict(self._request.settings).items()},
            "output": str(self._request.output),
            "overwrite": self._request.overwrite,
            "command": format_command(self._get_render_request()),
            "edits_path": str(self.history.path),
            "unselected": edits.get_default_action(),
            "clicks": [click.model_dump() for click in edits.clicks],
            "tracks": [track and asdict(track) for track in tracks],
            "can_undo": bool(self.history.undo_stack),
            "can_redo": bool(self.history.redo_stack),
            "is_tracking": selection.has_pending_tracks(),
            "tracking_error": self._tracking_error,
            "render": self._render_job.get_state() if self._render_job else None,
        }

    def render_frame(
        self, time: float, *, is_refined: bool, max_side: int | None, shows_matte: bool = False
    ) -> dict[str, Any] | None:
        """Return the frame's images as base64 JPEG, and its outlines; None if a later request superseded this one."""
        time, is_superseded = self._clamp_time(time), self._supersede_requests()
        with self._lock:
            if is_superseded():
                return None
            revision = self._revision
            item = self._frames.get_refined(time, is_superseded) if is_refined else self._frames.get_draft(time)
            if item is None:
                return None
            relit, image = item.frame.copy().make_writable_planar()
            matte = np.zeros(image.planes[0].shape, np.uint8) if shows_matte else None
            mask = self._mask.get_mask(image, item.frame.time, item.estimate)
            render_estimate(image, item.estimate, self._request.settings.strength, mask, matte)
            outlines = self._find_outlines(item)
        before = item.frame.to_rgb_array(max_side)
        if matte is None:
            after = relit.to_rgb_array(max_side)
        else:
            upright_matte = np.ascontiguousarray(image.orientation.to_display(matte))
            after = cv2.resize(upright_matte, before.shape[1::-1], interpolation=cv2.INTER_AREA)
        return {
            "revision": revision,
            "time": item.frame.time,
            "next_time": item.next_time if math.isfinite(item.next_time) else None,
            "is_exact": item.is_shown_at(time),
            "is_refined": item.is_refined,
            "before": _encode_jpeg(before),
            "after": _encode_jpeg(after),
            "outlines": outlines,
        }

    def add_click(self, click: Click) -> None:
        """Add `click` at the time of the frame that it is on. Raise `VidshadowError` if no shadow is there."""
        time = self._clamp_time(click.time)

        def add_to_history(history: EditHistory) -> None:
            while not (item := self._frames.get_draft(time)).is_shown_at(time):
                pass
            if not select_shadow(item.estimate.get_matte() > MIN_MATTE, click.point).any():
                raise VidshadowError("No shadow is detected there on this frame.")
            position = {"time": round(max(item.frame.time, 0), 6), "x": round(click.x, 4), "y": round(click.y, 4)}
            history.add_click(click.model_copy(update=position))

        self.change_edits(add_to_history)

    def change_edits(self, change: Callable[[EditHistory], None]) -> None:
        self._supersede_requests()
        with self._lock:
            change(self.history)
            self._selection.set_edits(self.history.edits)
            self._publish_change()

    def update_settings(self, **changes: Any) -> None:
        """Change engine options, rebuilding only what depends on them. On an error nothing changes."""
        self._supersede_requests()
        with self._lock:
            settings = replace(self._request.settings, **changes)
            old, new = _get_preview_settings(self._request.settings), _get_preview_settings(settings)
            mask, frames = self._mask, self._frames
            if (new.protect, new.only) != (old.protect, old.only):
                mask = self._create_mask(new)
            if replace(new, strength=old.strength, protect=old.protect, only=old.only) != old:
                frames = FrameEstimator(self._clip, new)
                self._frames.close()
            if get_analysis_settings(new) != get_analysis_settings(old):
                self._selection = ShadowSelection(self._clip, new, self.history.edits)
            if mask is not self._mask:
                self._mask.close()
            self._mask, self._frames, self._request = mask, frames, replace(self._request, settings=settings)
            mask.selection = self._selection
            self._publish_change()

    def set_output(self, output: Path, *, overwrite: bool) -> None:
        if output == Path("-"):
            raise VidshadowError("the preview renders to a file, not to standard output")
        self._supersede_requests()
        with self._lock:
            self._request = replace(self._request, output=output, overwrite=overwrite)
            self._revision += 1

    def start_render(self) -> None:
        self._supersede_requests()
        with self._lock:
            self._revision += 1
            if self._render_job and self._render_job.is_running:
                raise VidshadowError("a render is already running")
            request = self._get_render_request()
            # The edits file is an input even while the render does not need it.
            inputs = replace(request.settings, edits=self.history.path)
            check_outputs([request.output], request.source, inputs, overwrite=request.overwrite)
            self._render_job = RenderJob(request)

    def cancel_render(self) -> None:
        if self._render_job:
            self._render_job.request_cancellation()

    def close(self) -> None:
        self._is_closed = True
        self._tracking_event.set()
        self._supersede_requests()
        if self._render_job:
            self._render_job.close()
        self._tracking_thread.join()
        with self._lock, closing(self._selection), closing(self._mask):
            self._frames.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_mask(self, settings: Settings) -> EditableMask:
        mask = EditableMask(settings, self._request.fps)
        mask.check_input(self._request.source)
        return mask

    def _get_render_request(self) -> Request:
        edits = self.history.edits
        edits_path = self.history.path if edits.clicks or edits.unselected == "keep" else None
        return replace(self._request, settings=replace(self._request.settings, edits=edits_path))

    def _clamp_time(self, time: float) -> float:
        return max(min(time, self._clip.end_time - 2 * TIME_TOLERANCE_SECONDS), self._clip.start_time)

    def _supersede_requests(self) -> Callable[[], bool]:
        """Make any running refinement release the lock. Return a test for whether this call was superseded too."""
        number = self._latest_request = next(self._request_counter)
        return lambda: self._latest_request != number

    def _publish_change(self) -> None:
        self._revision += 1
        self._tracking_error = None
        self._tracking_event.set()

    def _find_outlines(self, item: EstimatedFrame) -> dict[str, list[list[list[float]]]]:
        """Return the kept, removed and unselected shadows as polygons, in fractions of the frame's size."""
        outlines = {}
        for name, mask in self._selection.select_pixels(item.frame.time, item.estimate.get_matte())._asdict().items():
            contours = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
            polygons = (cv2.approxPolyDP(contour, 0.7, True)[:, 0] for contour in contours if len(contour) > 7)
            outlines[name] = [((polygon + 0.5) / mask.shape[::-1]).round(4).tolist() for polygon in polygons]
        return outlines

    def _run_tracking(self) -> None:
        lower_thread_priority()
        while not self._is_closed:
            self._tracking_event.clear()
            if not self._selection.has_pending_tracks():
                if not self._is_closed:
                    self._tracking_event.wait()
                continue
            try:
                self._selection.advance_tracking()
            except Exception as error:  # The thread must outlive a failed track, or the page would wait forever.
                self._tracking_error = f"Tracking failed: {error}"
            self._revision += 1


def _get_preview_settings(settings: Settings) -> Settings:
    """Resolve backend `auto` to the CPU, so that the GPU is left to the render, which runs on another thread."""
    return settings.for_stills()


def _to_json_value(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _encode_jpeg(image: np.ndarray) -> str:
    """Encode an RGB or grayscale uint8 image as base64 JPEG."""
    pixels = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
    return base64.b64encode(cv2.imencode(".jpg", pixels, JPEG_PARAMETERS)[1].tobytes()).decode()
