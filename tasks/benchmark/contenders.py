"""A contender is one of our learners with a method and a score, or anyone's interval method."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from importlib import import_module
from typing import Any

from conformal.arrays import Table
from conformal.errors import InputError
from conformal.methods import Method
from conformal.scores import Side
from tasks.benchmark.learners import LearnerSpec, Trained
from tasks.engine.isolation import TimeLimit
from tasks.engine.plugins import get_plugin_digest, is_plugin, is_user_plugin, load_object
from tasks.engine.steps import call_contender, seed_for
from tasks.engine.store import canonical
from tasks.files import json_digest

PLUGIN_TIMEOUT_SECONDS = 3600.0


@dataclass(frozen=True)
class Contender:
    learner: LearnerSpec | Trained
    method: Method | str = "jackknife+"
    """This and the next five fields do not apply to an interval method."""
    score: str = "absolute"
    side: Side = "both"
    bounds: tuple[float | None, float | None] | None = None
    by: int | str | None = None
    """A column's position from 0, or a `module:function` from X to a label for each row."""
    shuffle: bool = True
    device: str = "auto"
    seed: int = 0
    """Distinguishes replicates."""

    def fingerprint(self) -> Any:
        values = [getattr(self, each.name) for each in fields(self)]
        return [values, get_plugin_digest(self.by) if isinstance(self.by, str) else None]

    def resolve(self) -> Contender:
        """The same with any trained model named by its directory, so that it can be pickled."""
        is_trained = isinstance(self.learner, Trained)
        return replace(self, learner=self.learner.to_spec()) if is_trained else self  # type: ignore[union-attr]

    def build(self) -> Any:
        return self.learner.build(self.device, self.seed)

    def get_seed(self, trial_seed: int) -> int:
        return seed_for(trial_seed, self.seed) if self.seed else trial_seed

    def get_selector(self, X: Table) -> Any:
        """`by` as `ConformalRegressor` takes it for rows like X."""
        if isinstance(self.by, int) and self.by < len(columns := getattr(X, "columns", ())):
            return columns[self.by]
        if not isinstance(self.by, str):
            return self.by
        if not (is_plugin(self.by) and callable(selector := load_object(self.by))):
            raise InputError(
                f"by must be a column's position or a module:function; got {self.by!r}."
            )
        return selector

    def get_timeout(self) -> float | None:
        if not isinstance(learner := self.learner, LearnerSpec):
            return self.resolve().get_timeout()
        return learner.timeout or (PLUGIN_TIMEOUT_SECONDS if is_user_plugin(learner.use) else None)

    def call[T](self, function: Callable[[], T], trial_count: int = 1) -> T:
        """Run this contender's code for some trials, under its timeout."""
        timeout = self.get_timeout()
        limit = (
            TimeLimit(timeout * trial_count, self.key, self._import_modules) if timeout else None
        )
        return call_contender(function, limit)

    def _import_modules(self) -> None:
        for module in ("estimator", "diagnostics"):
            import_module(f"conformal.{module}")
        self.build()

    @cached_property
    def key(self) -> str:
        return json_digest(canonical([self.learner, self.get_timeout()]))
