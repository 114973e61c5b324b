"""The edits being made, with undo and redo. Every change is saved before it takes effect."""

import json
from pathlib import Path
from typing import Any

from vidshadow.editing.clip import Clip
from vidshadow.editing.edits import (
    MAX_CLICK_COUNT,
    Action,
    Click,
    ClipIdentity,
    Edits,
    check_edits_match_clip,
    read_edits,
)
from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, translate_write_errors
from vidshadow.media.sequence import ImageSequence, is_sequence


def get_default_edits_path(source: Path) -> Path:
    """Return NAME.EXT.edits.json beside `source`. A sequence is named after its first frame."""
    named_path = ImageSequence(source).list_paths()[0] if is_sequence(source) else source
    return named_path.with_name(f"{named_path.name}.edits.json")


class EditHistory:
    """Opens the edits file at `path` if it exists; otherwise the first change creates it."""

    def __init__(self, path: Path, clip: Clip) -> None:
        self.path = path
        self._identity = ClipIdentity(name=clip.path.name, fingerprint=clip.compute_fingerprint())
        self._saved = self._read_file()
        self.edits = self._saved or Edits(version=1, clicks=())
        check_edits_match_clip(self.edits, path, clip)
        self.undo_stack: list[Edits] = []
        self.redo_stack: list[Edits] = []

    def add_click(self, click: Click) -> None:
        if len(self.edits.clicks) >= MAX_CLICK_COUNT:
            raise VidshadowError(f"an edits file holds at most {MAX_CLICK_COUNT} clicks")
        self._apply_change(clicks=(*self.edits.clicks, click))

    def delete_click(self, click: Click) -> None:
        clicks = tuple(other for other in self.edits.clicks if other != click)
        # Deleting the first click must not change what happens to unselected shadows.
        self._apply_change(clicks=clicks, unselected=self.edits.get_default_action() if clicks else None)

    def set_unselected_action(self, action: Action) -> None:
        self._apply_change(unselected=action)

    def undo_change(self) -> None:
        self._restore_edits(self.undo_stack, self.redo_stack)

    def redo_change(self) -> None:
        self._restore_edits(self.redo_stack, self.undo_stack)

    def _apply_change(self, **fields: Any) -> None:
        self._restore_edits([self.edits.model_copy(update=fields)], self.undo_stack)
        self.redo_stack.clear()

    def _restore_edits(self, source_stack: list[Edits], target_stack: list[Edits]) -> None:
        if source_stack:
            self._save_edits(source_stack[-1])
            target_stack.append(self.edits)
            self.edits = source_stack.pop()

    def _read_file(self) -> Edits | None:
        return read_edits(self.path) if self.path.exists() else None

    def _save_edits(self, edits: Edits) -> None:
        if self._read_file() not in (None, self._saved):
            raise VidshadowError(f"another program has changed {self.path}: restart the preview to load it")
        edits = edits.model_copy(update={"clip": self._identity})
        with atomic_write(self.path.resolve()) as temporary_path, translate_write_errors(self.path):
            temporary_path.write_text(json.dumps(edits.model_dump(exclude_none=True), indent=2) + "\n")
        self._saved = edits
