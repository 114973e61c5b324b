"""What a job reports while it runs and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass, field

Progress = Callable[[int, float | None], None]
"""Receives the number of completed frames, and the completed fraction of the job if its length is known."""


@dataclass
class Summary:
    input: str
    output: str
    frames: int = 0
    seconds: float = 0
    """The wall-clock time of this run."""
    fps: float = 0
    """The processing speed: frames processed in this run per wall-clock second."""
    shadow_share: float = 0
    """The mean of the matte over all frames."""
    decoder: str = ""
    backend: str = ""
    encoder: str = ""
    skipped: list[str] = field(default_factory=list)
    """Each faster decoder, backend or encoder that did not run, with the reason."""
    notes: list[str] = field(default_factory=list)
    """Each property or stream of the input that the output does not preserve."""
    damage: str | None = None
    """Where and how the input is corrupt."""
    resumed_frames: int = 0
    """How many of `frames` came from the checkpoint of an interrupted run."""


def format_shadow_fraction(fraction: float) -> str:
    """Describe the mean of a matte for a summary line."""
    if not fraction:
        return "no shadow found"
    percentage = f"{fraction:.1%}" if fraction >= 0.001 else "under 0.1%"
    return f"shadow found in {percentage} of the pixels"
