"""The leaderboard's spec: built-in contenders and suites, which the user's own tables join."""

import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt, field_validator, model_validator

from icl.options import require_known
from tasks.benchmark.spec import BenchmarkSpec, ContenderSpec, DataSpec
from tasks.engine.grid import get_base_name
from tasks.engine.spec import Count, require_distinct
from tasks.studies.paper.spec import CLASSES, FunctionClass

PER_CLASS_MODELS = ("set", "gpt2")


@cache
def _read_toml(package: str, name: str) -> dict[str, Any]:
    return tomllib.loads((files(package) / name).read_text(encoding="utf-8"))


def get_suites() -> dict[str, dict[str, Any]]:
    return _read_toml("tasks.benchmark", "suites.toml")


def get_builtin_contenders() -> dict[str, Any]:
    return _read_toml("tasks.studies.leaderboard", "contenders.toml")


class LeaderboardData(DataSpec):
    """Unset sizes are the leaderboard's."""

    trials: PositiveInt | None = None  # type: ignore[assignment]
    rows: Annotated[int, Field(ge=2)] | None = None  # type: ignore[assignment]
    queries: PositiveInt | None = None  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, values: Any) -> Any:
        if isinstance(values, dict) and "path" in values:
            return {"source" if key == "path" else key: value for key, value in values.items()}
        return {"source": values} if isinstance(values, str) else values


class LeaderboardSpec(BenchmarkSpec):
    is_leaderboard: ClassVar[bool] = True

    datasets: dict[str, LeaderboardData] = {}  # type: ignore[assignment]
    files: list[LeaderboardData] = Field([], description="Tables, each named by its file.")
    suites: list[str] = Field(["bundled"], description="Named lists of tables.")
    classes: list[FunctionClass] = list(CLASSES)
    dims: list[PositiveInt] = Field([1, 20], description="Columns of the function classes.")
    builtin: list[str] = Field(default_factory=lambda: list(get_builtin_contenders()))
    rows: list[Annotated[int, Field(ge=2)]] = Field([100], min_length=1)
    queries: PositiveInt = Field(200, description="The most test rows in a trial.")
    trials: Count = Field(4, description="Splits of each table, or functions of each class.")

    @field_validator("suites", "builtin")
    @classmethod
    def _check_known(cls, names: list[str], info: Any) -> list[str]:
        is_suite = info.field_name == "suites"
        for name in names:
            known = get_suites() if is_suite else get_builtin_contenders()
            require_known(name, known, "suite" if is_suite else "contender")
        return names

    def list_datasets(self) -> list[tuple[str, DataSpec]]:
        tables = {
            f"{name}-{dim}d": {"source": name, "dim": dim}
            for dim in self.dims
            for name in self.classes
        }
        tables |= {
            name: table for suite in self.suites for name, table in get_suites()[suite].items()
        }
        own = [(Path(each.source).name, each) for each in self.files] + list(self.datasets.items())
        require_distinct("files and datasets", [name for name, _ in own])
        tables |= {name: data.model_dump(exclude_none=True) for name, data in own}
        defaults = {"trials": self.trials, "queries": self.queries}
        return [
            (name, DataSpec.parse({**defaults, "rows": row_count, **table}))
            for name, table in tables.items()
            for row_count in ([0] if "rows" in table else sorted(set(self.rows)))
        ]

    def list_fallback_datasets(self) -> list[tuple[str, DataSpec]]:
        only_bundled = {"suites": ["bundled"], "classes": [], "files": [], "datasets": {}}
        return (
            [] if "bundled" in self.suites else self.model_copy(update=only_bundled).list_datasets()
        )

    def is_required(self, dataset: str) -> bool:
        return dataset in self.datasets or any(Path(f.source).name == dataset for f in self.files)

    def list_contenders(self) -> dict[str, ContenderSpec]:
        """A model that no contender uses is one itself."""
        own = super().list_contenders()
        uses = {contender.use for contender in own.values()}
        classes = [f"{name}-{dim}d" for dim in self.dims for name in self.classes]
        builtin = {
            name: get_builtin_contenders()[name]
            | {"optional": True, "datasets": classes if name in PER_CLASS_MODELS else None}
            for name in self.builtin
            if classes or name not in PER_CLASS_MODELS
        }
        models = {name: {"use": name, "score": "auto"} for name in self.models if name not in uses}
        replaced = set(map(get_base_name, own))
        added = {name: each for name, each in (builtin | models).items() if name not in replaced}
        return {name: ContenderSpec.parse(values) for name, values in added.items()} | own
