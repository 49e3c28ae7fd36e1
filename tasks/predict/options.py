"""The options of `icj fit` and `icj predict`, and the model that they select."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformal.errors import InputError
from conformal.learners.inspection import get_capabilities, is_frozen
from conformal.learners.tuned_ridge import TunedRidge
from conformal.methods import (
    JackknifePlus,
    Method,
    Prefit,
    Split,
    as_method,
    choose_method,
    choose_split,
)
from conformal.options import IntervalOptions
from conformal.scores import Side, as_score
from conformal.validation import check_bounds
from tasks.spreadsheets.sheet import Dialect
lazy from icl import InContextRegressor
lazy from tasks.benchmark.learners import LearnerSpec
lazy from tasks.engine.plugins import is_plugin
lazy from tasks.tables.peers import for_tables

PEERS = {"gaussian-process": "tasks.tables.peers:GaussianProcess"}


@dataclass(frozen=True)
class PredictOptions:
    """Creating it refuses contradictory options, before any file is read."""

    train: str
    new: str | None
    """None where only a fit is made."""
    target: str
    alphas: Sequence[float] = (0.1,)
    out: Path | None = None
    plot: Path | None = None
    ignore: Sequence[str] = ()
    group: str | None = None
    no_group: bool = False
    by: str | None = None
    side: Side = "both"
    bounds: tuple[float | None, float | None] | None = None
    method: str = "auto"
    learner: str = "tabular"
    score: str | None = None
    delta: float | None = None
    shift: bool = False
    ratio_bound: float | None = None
    seed: int = 0
    device: str = "auto"
    dialect: Dialect = field(default_factory=Dialect)

    def __post_init__(self) -> None:
        if len(set(self.alphas)) < len(self.alphas):
            raise InputError(f"--alpha repeats a value: {list(self.alphas)}. Give each once.")
        if self.group is not None and self.no_group:
            raise InputError("--group and --no-group contradict each other. Drop one.")
        if self.group is not None and (option := self.find_group_conflict()):
            raise InputError(f"No theorem covers --group together with {option}. Drop one.")
        if self.ratio_bound is not None and not (self.shift and self.delta):
            raise InputError("--ratio-bound applies only with both --delta and --shift.")
        if self.method == "prefit" and not is_plugin(self.learner):
            raise InputError(
                "--method prefit needs --learner module:factory, which returns a fitted model."
            )
        if self.shift and self.delta and self.ratio_bound is None:
            raise InputError(
                "--delta with --shift needs --ratio-bound: the largest weight that a row can "
                "have, divided by the mean weight of the training rows."
            )
        self.count_required_units()

    def find_group_conflict(self) -> str | None:
        """The first option that has no theorem for groups."""
        conflicts = {
            "--shift": self.shift,
            "--delta": self.delta is not None,
            "--method full": self.method == "full",
        }
        return next((option for option, is_set in conflicts.items() if is_set), None)

    def count_required_units(self) -> int:
        """The fewest calibration rows, or groups, that give finite intervals at every level."""
        default_method = JackknifePlus() if self.delta is None else Split()
        method = default_method if self.method == "auto" else as_method(self.method)
        # Every score that "auto" can select needs as many rows as the absolute score.
        score = as_score("absolute" if self.score is None or self.score == "auto" else self.score)
        return max(
            IntervalOptions(
                method,
                score,
                alpha,
                self.side,
                delta=self.delta,
                ratio_bound=self.ratio_bound,
                bounds=check_bounds(self.bounds),
                weighted=self.shift,
            ).count_required_units()
            for alpha in self.alphas
        )

    def create_learner(self) -> Any:
        if self.learner == "tabular":
            return InContextRegressor("tabular", self.device)
        if self.learner == "ridge":
            return TunedRidge()
        spec = LearnerSpec(use=PEERS.get(self.learner, self.learner))
        spec.checkpoint(other_names=PEERS)
        learner = spec.build(self.device)
        return learner if self.method == "prefit" else for_tables(learner)

    def choose_method(self, learner: Any, row_count: int, group_count: int | None) -> Method:
        if is_frozen(learner):
            return Prefit()
        if self.method not in ("auto", "split"):
            return as_method(self.method)
        choose = choose_split if self.method == "split" or self.delta else choose_method
        return choose(get_capabilities(learner), row_count, group_count)

    def choose_score(self, learner: Any) -> str:
        """By default, a learner with only a mean gets a second model for the size of its errors."""
        if self.score is not None:
            return self.score
        if self.method == "prefit" or is_frozen(learner):
            return "auto"
        return "normalized" if get_capabilities(learner).outputs == ("mean",) else "auto"
