"""The configuration of a training run: architecture, loss weights and learning-rate schedule."""

import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, Strict, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from vidshadow.errors import VidshadowError

BUNDLED_RECIPE_DIRECTORY = Path(__file__).with_name("recipes")

PositiveInteger = Annotated[int, Field(strict=True, gt=0)]
NonNegativeInteger = Annotated[int, Field(strict=True, ge=0, lt=2**62)]
NonNegativeNumber = Annotated[float, Field(strict=True, ge=0)]
ImageSide = Annotated[int, Field(strict=True, ge=32, multiple_of=16)]


def _require_positive_weight(loss_weights: dict[str, float]) -> dict[str, float]:
    if not any(loss_weights.values()):
        raise ValueError("at least one term needs a weight above 0")
    return loss_weights


LossWeights = Annotated[dict[str, NonNegativeNumber], AfterValidator(_require_positive_weight)]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", validate_by_name=True, allow_inf_nan=False))
class Recipe:
    """A field's alias is its TOML key. docs/training.md describes each key."""

    loss_weights: LossWeights = Field(validation_alias="terms")
    architecture: Literal["guided", "s3r"] = Field("guided", validation_alias="generator")
    width: PositiveInteger = 64
    size: tuple[ImageSide, ImageSide] = (640, 480)
    seed: NonNegativeInteger = 0
    steps: NonNegativeInteger = 0
    epochs: NonNegativeInteger = 0
    pairs_per_batch: PositiveInteger = Field(1, validation_alias="pairs")
    optimizer: Literal["muon", "adam"] = Field("muon", validation_alias="optimiser")
    learning_rate: NonNegativeNumber = Field(5e-4, gt=0, validation_alias="rate")
    warmup_steps: PositiveInteger = Field(1, validation_alias="warm_up")
    lr_decay_fraction: NonNegativeNumber = Field(0, le=1, validation_alias="decay")
    ema_decay: NonNegativeNumber = Field(0, lt=1, validation_alias="average")
    freeze_batch_norm: Annotated[bool, Strict()] = Field(False, validation_alias="frozen_norms")
    critic_steps: PositiveInteger = 1
    perceptual_backbone: str = Field("timm/vgg19.tv_in1k", validation_alias="perceptual")
    feature_backbone: str = Field("timm/vgg16.tv_in1k", validation_alias="feature")

    @staticmethod
    def read(source: str | Path) -> "Recipe":
        """Load the bundled recipe named `source`, or else the TOML file at that path."""
        bundled_paths = {path.stem: path for path in BUNDLED_RECIPE_DIRECTORY.glob("*.toml")}
        try:
            values = tomllib.loads(bundled_paths.get(str(source), Path(source)).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise VidshadowError(f"cannot read the recipe {source}: {getattr(error, 'strerror', error)}") from error
        return _validate_recipe(values, f"cannot read the recipe {source}", by_name=False)

    def apply_overrides(self, **overrides: Any) -> "Recipe":
        """Return a copy with each of `overrides` that is not None. Raise VidshadowError for an invalid value."""
        values = asdict(self) | {name: value for name, value in overrides.items() if value is not None}
        return _validate_recipe(values, "invalid recipe", by_name=True)

    def get_lr_multiplier(self, step: int, progress: float) -> float:
        """Return the learning-rate multiplier at `progress` in [0, 1).

        It rises linearly over `warmup_steps`, then falls linearly over the last `lr_decay_fraction` of the run, or by
        a factor of 10 after each third if that fraction is 0.
        """
        fraction = self.lr_decay_fraction
        decay_factor = min(1, (1 - progress) / fraction) if fraction else 0.1 ** int(3 * progress)
        return min(1, (step + 1) / self.warmup_steps) * decay_factor


def _validate_recipe(values: dict[str, Any], message_prefix: str, *, by_name: bool) -> Recipe:
    try:
        return TypeAdapter(Recipe).validate_python(values, by_alias=True, by_name=by_name)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, problem['loc']))}: "
            + ("unknown key" if problem["type"] == "unexpected_keyword_argument" else problem["msg"])
            for problem in error.errors()
        )
        raise VidshadowError(f"{message_prefix}: {'; '.join(problems)}") from error
