"""What every spec has in common, and how a mistake in one is explained."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from conformal.errors import InputError
from conformal.validation import check_bounds
from icl.options import require_known
from tasks.engine.grid import (
    apply_settings,
    expand_grids,
    flatten,
    list_combinations,
    list_labels,
    split_replicate,
)


def _read_bounds(bounds: Any) -> tuple[float | None, ...] | None:
    """TOML has no null and JSON no infinity, so an absent bound is read as either."""
    if bounds is None:
        return None
    return tuple(bound if math.isfinite(bound) else None for bound in check_bounds(bounds))


Bounds = Annotated[tuple[float | None, float | None] | None, BeforeValidator(_read_bounds)]
ScoreName = Literal["auto", "absolute", "normalized", "signed", "quantile", "distribution"]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
"""A number of trials, repeats or the like. The maximum refuses a mistyped one at once."""
Alpha = Annotated[float, Field(gt=0, lt=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]


def create_optional_field(default: Any, description: str) -> Any:
    """A field that dumps omit at its default, since a spec's digest identifies its history."""
    return Field(default, description=description, exclude_if=lambda value: value == default)


class Settings(BaseModel):
    """A table of a spec: frozen, finite, and with no keys but its own."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            require_known(key, cls.model_fields, "key")
        return values

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate, and say in one `InputError` what is wrong and where."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(explain_errors(error)) from None


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Start the message of an `InputError` with its location in the spec."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error


def require_distinct(name: str, values: list[Any]) -> None:
    if len(set(values)) < len(values):
        raise InputError(f"{name} repeats a value: {values}. List each once.")


def explain_errors(error: ValidationError) -> str:
    """A line for each of the first few mistakes, with its location."""
    return "\n".join(map(_explain, error.errors()[:5]))


def _explain(error: Any) -> str:
    location = ".".join(map(str, error["loc"]))
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "This key is required."
    else:
        problem = f"{error['msg']}; got {error['input']!r}."
    return f"{location}: {problem}" if location else problem


class Spec(Settings):
    """The settings of one experiment."""

    flow: str = ""
    name: str = Field(default="", description="Names the runs and the MLflow experiment.")
    seed: NonNegativeInt = Field(default=0, description="All data derive from it.")
    device: Device = "auto"
    variants: dict[str, list[Any]] = create_optional_field(
        {}, "The grid of the spec's own keys: the flow runs once for each combination."
    )
    _recorded_digests: dict[str, str] = PrivateAttr({})
    """For a spec read from a run's outputs, the digests of that run's inputs and plug-ins."""

    @model_validator(mode="before")
    @classmethod
    def _expand_grids(cls, values: Any) -> Any:
        return expand_grids(values, cls.get_sections()) if isinstance(values, dict) else values

    @classmethod
    def get_sections(cls) -> list[str]:
        """The keys that hold named tables, such as `datasets`."""
        return [
            name
            for name, field in cls.model_fields.items()
            if get_origin(field.annotation) is dict
            and isinstance(entry := get_args(field.annotation)[1], type)
            and issubclass(entry, Settings)
        ]

    def list_variants(self) -> list[tuple[dict[str, Any], Self]]:
        """The settings and the spec of each combination of `variants`."""
        if not self.variants:
            return [({}, self)]
        values = self.model_dump(exclude={"variants"})
        combinations = list_combinations(self.variants)
        return [(each, self.parse(apply_settings(values, each))) for each in combinations]

    def select_variant(self, configuration: Mapping[str, Any]) -> Self:
        """The spec of the combination of `variants` that gave one configuration of the results."""
        if not self.variants:
            return self
        settings = {
            key: value
            for key, values in self.variants.items()
            for value, label in zip(values, list_labels(values), strict=True)
            if label == configuration.get(f"grid.{key}", configuration.get(key))
        }
        return self.parse(apply_settings(self.model_dump(exclude={"variants"}), settings))

    def get_settings(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that determine one configuration of the results, under dotted keys.

        Runs are compared where these are equal.
        """
        return self.select_variant(configuration)._collect_settings(configuration)

    def _collect_settings(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """`get_settings` for a spec without variants.

        By default they omit the named tables that the configuration does not name, and the lists
        from which it takes one value.
        """
        values = self.model_dump(mode="json", exclude={"name", "seed", "variants"})
        labels = list(configuration.values())
        for section in self.get_sections():
            tables = values.get(section, {}).items()
            values[section] = {name: t for name, t in tables if split_replicate(name)[0] in labels}
        return {
            key: value
            for key, value in flatten(values).items()
            if not (isinstance(value, list) and any(item in labels for item in value))
        }

    @field_validator("name")
    @classmethod
    def _short_name(cls, name: str) -> str:
        if len(name) > 100:
            raise InputError("Use at most 100 characters.")
        return name

    def check(self) -> None:
        """Raise `InputError` for what would fail later: files, data, checkpoints, limits."""
