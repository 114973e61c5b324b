"""The validated arguments of one `process` job."""

from dataclasses import dataclass
from pathlib import Path

from vidshadow.config import FULL_RANGE, Encoding, Settings, TimeRange, validate_frame_rate


@dataclass(frozen=True, kw_only=True)
class Request:
    source: Path
    output: Path
    settings: Settings
    encoding: Encoding
    compare: bool = False
    matte: Path | None = None
    layer: Path | None = None
    time_range: TimeRange = FULL_RANGE
    fps: float = 25
    """The frame rate of an input sequence."""
    format: str | None = None
    overwrite: bool = False
    threads: int | None = None
    resumable: bool = True
    """Whether a long job keeps a checkpoint beside `output`."""

    def __post_init__(self) -> None:
        validate_frame_rate(self.fps)

    @property
    def output_paths(self) -> list[Path]:
        return [path for path in (self.output, self.matte, self.layer) if path]
