"""One entry per generator architecture. Reading an entry does not import torch."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vidshadow.models.base import ShadowGenerator


@dataclass(frozen=True)
class Architecture:
    class_path: str
    has_context_head: bool
    """Whether it takes the encoder's features. If not, the engine takes the context from the default weights."""

    def import_class(self) -> "type[ShadowGenerator]":
        return pkgutil.resolve_name(self.class_path)


ARCHITECTURES = {
    "guided": Architecture("vidshadow.models.generator:GuidedGenerator", has_context_head=True),
    "s3r": Architecture("vidshadow.models.s3r:PaperGenerator", has_context_head=False),
}
"""By the name in a weight file's header and in a recipe's `generator` key."""
