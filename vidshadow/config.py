"""Engine, encoder and time-range options, defined and validated once for every command and the Python API."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, SupportsFloat, get_args

from vidshadow.errors import VidshadowError

Quality = Literal["fast", "balanced", "best"]
Shadows = Literal["all", "moving"]
Region = Literal["all", "ground"]
Method = Literal["matte", "boundaries"]
BackendName = Literal["auto", "tensorrt", "cuda", "cpu"]
ChannelOrder = Literal["bgr", "rgb"]

MAX_SECONDS = 10**10
MAX_FRAME_RATE = 1000


def validate_choice(name: str, value: object, choices: Any) -> None:
    """Raise `VidshadowError` unless `value` is a member of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise VidshadowError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def validate_number(name: str, value: Any, minimum: float, maximum: float, *, exclude_minimum: bool = False) -> float:
    """Return `value` as a float. Raise `VidshadowError` for a non-number, NaN or a value outside the range."""
    number = float(value) if isinstance(value, SupportsFloat) else float("nan")
    if not minimum <= number <= maximum or (exclude_minimum and number == minimum):
        lower_bound = f"above {minimum} and at most" if exclude_minimum else f"between {minimum} and"
        raise VidshadowError(f"{name} must be {lower_bound} {maximum}, not {value!r}")
    return number


def validate_frame_rate(fps: float) -> float:
    return validate_number("fps", fps, 0, MAX_FRAME_RATE, exclude_minimum=True)


class QualityPreset(NamedTuple):
    patch_count: int
    """The working size, in 16x16 patches of the context encoder."""
    encoder_interval_seconds: float
    """The time between two runs of the context encoder while the image keeps changing."""


QUALITY_PRESETS: dict[Quality, QualityPreset] = {
    "fast": QualityPreset(200, 0.5),
    "balanced": QualityPreset(312, 0.4),
    "best": QualityPreset(450, 0),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The engine options. docs/process.md describes each field."""

    weights: str | Path | None = None
    encoder: str | Path | None = None
    quality: Quality = "balanced"
    strength: float = 1
    smooth: float = 0.4
    plate: bool = True
    shadows: Shadows = "all"
    region: Region = "all"
    protect: str | Path | None = None
    only: str | Path | None = None
    edits: str | Path | None = None
    backend: BackendName = "auto"

    def __post_init__(self) -> None:
        for name, choices in (("quality", Quality), ("shadows", Shadows), ("region", Region), ("backend", BackendName)):
            validate_choice(name, getattr(self, name), choices)
        for name, maximum in (("strength", 2), ("smooth", 10)):
            object.__setattr__(self, name, validate_number(name, getattr(self, name), 0, maximum))
        if self.plate not in (True, False):
            raise VidshadowError(f"plate must be True or False, not {self.plate!r}")
        if self.shadows == "moving" and not self.plate:
            raise VidshadowError("--shadows moving compares each frame with the plate: remove --no-plate")

    def for_stills(self) -> Self:
        """Return a copy with backend `auto` resolved to `cpu`: GPU start-up takes longer than one image."""
        return replace(self, backend="cpu") if self.backend == "auto" else self


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """The video encoder options. None selects the default for the input and the container."""

    codec: str | None = None
    crf: float | None = None
    preset: str | None = None
    lossless: bool = False
    codec_options: Mapping[str, str] = field(default_factory=dict, hash=False)
    """FFmpeg encoder options by name. Values are converted to strings."""

    def __post_init__(self) -> None:
        if self.crf is not None:
            validate_number("crf", self.crf, 0, 63)
            if self.lossless:
                raise VidshadowError("lossless output has no CRF: pass either --lossless or --crf")
        options = self.codec_options or {}
        if not isinstance(options, Mapping) or not all(isinstance(key, str) and key for key in options):
            raise VidshadowError(f"codec_options must map option names to values, not {options!r}")
        object.__setattr__(self, "codec_options", {key: str(options[key]) for key in sorted(options)})


@dataclass(frozen=True)
class TimeRange:
    """The part of a video to read, in seconds from the start of the file. `duration` None reads to the end."""

    start: float = 0
    duration: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", validate_number("start", self.start, 0, MAX_SECONDS))
        if self.duration is not None:
            duration = validate_number("duration", self.duration, 0, MAX_SECONDS, exclude_minimum=True)
            object.__setattr__(self, "duration", duration)


FULL_RANGE = TimeRange()
