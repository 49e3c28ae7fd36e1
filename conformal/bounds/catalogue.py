"""Every bound by name, taking one flat set of options."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from conformal.bounds import dkw, icj, liang_barber, marginal, split, stable
from conformal.bounds.bound import Bound, rows_needed
from conformal.errors import InputError

TRUST = {
    "read": "read clearly in its paper",
    "rebuilt": "rebuilt from its paper's proof",
    "recalled": "recalled from the cited paper, not checked against a copy",
    "derived": "derived for this project, not peer reviewed",
    "unproved": "unproved, since its proof has a false step; no counterexample is known",
    "doubtful": "a doubtful reading of garbled print; prefer liang-barber-inflated",
    "wrong": "wrong in general; use ridge",
}


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Bound]
    trust: str
    steady: Callable[..., Bound] | None = None
    """For a bound that does not improve with every row, an upper bound on it that does."""

    @property
    def about(self) -> str:
        return (self.function.__doc__ or "").splitlines()[0]

    @property
    def options(self) -> dict[str, bool]:
        """Each option besides n, and whether it is required."""
        found = dict(inspect.signature(self.function).parameters)
        if found.pop("learner", None):
            found = {**inspect.signature(stable.Stable).parameters, **found}
        return {name: each.default is each.empty for name, each in found.items() if name != "n"}

    def missing(self, options: Mapping[str, Any]) -> list[str]:
        return [name for name, needed in self.options.items() if needed and name not in options]

    def evaluate(self, n: int, options: Mapping[str, Any]) -> Bound:
        """Options that this bound does not take are ignored."""
        return self.function(n, **self._arguments(options))

    def rows_needed(
        self, target: float, options: Mapping[str, Any], max_failure: float = 1.0
    ) -> int | None:
        """From how many rows on the threshold is at most `target`; None if it never is."""
        function = self.steady or self.function
        return rows_needed(function, target, max_failure, **self._arguments(options))

    def _arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if missing := self.missing(options):
            raise InputError(f"This bound also needs: {', '.join(missing)}.")
        taken = {name: options[name] for name in self.options if name in options}
        own = inspect.signature(self.function).parameters
        if "learner" in own:
            assumed = {name: taken.pop(name) for name in list(taken) if name not in own}
            taken["learner"] = stable.Stable(**assumed)
        return taken


BOUNDS = {
    "split": Entry(split.exact, "recalled", split.exact_envelope),
    "split-hoeffding": Entry(split.hoeffding, "recalled"),
    "weighted-split": Entry(split.weighted, "derived"),
    "theorem-1": Entry(dkw.theorem_1, "rebuilt"),
    "theorem-1-by-lemma-3": Entry(dkw.theorem_1_by_lemma_3, "unproved"),
    "remark-1": Entry(dkw.remark_1, "rebuilt"),
    "eq-2": Entry(split.cv_plus, "read"),
    "theorem-2": Entry(stable.theorem_2, "rebuilt"),
    "theorem-3": Entry(stable.theorem_3, "rebuilt"),
    "theorem-4": Entry(stable.theorem_4, "rebuilt"),
    "theorem-5": Entry(stable.theorem_5, "rebuilt"),
    "corollary-1": Entry(stable.corollary_1, "recalled"),
    "corollary-1-rederived": Entry(stable.corollary_1_rederived, "derived"),
    "lemma-1": Entry(dkw.lemma_1, "rebuilt"),
    "lemma-2": Entry(dkw.lemma_2, "rebuilt"),
    "lemma-3": Entry(dkw.lemma_3, "unproved"),
    "lemma-3-merged": Entry(dkw.lemma_3_merged, "unproved"),
    "lemma-4": Entry(stable.lemma_4, "rebuilt"),
    "lemma-5": Entry(stable.lemma_5, "rebuilt"),
    "lemma-6": Entry(stable.lemma_6, "rebuilt"),
    "ridge": Entry(stable.ridge_stability, "derived"),
    "ridge-as-printed": Entry(stable.ridge_stability_as_printed, "wrong"),
    "liang-barber-inflated": Entry(liang_barber.inflated, "recalled"),
    "liang-barber-uninflated": Entry(liang_barber.uninflated, "recalled"),
    "liang-barber-swap": Entry(liang_barber.swap, "recalled"),
    "liang-barber-uniform": Entry(liang_barber.uniformly_stable, "recalled"),
    "eq-11-as-printed": Entry(liang_barber.inflated_as_printed, "doubtful"),
    "icj-proposition-1": Entry(icj.proposition_1, "read"),
    "icj-theorem-1": Entry(icj.theorem_1, "read"),
    "icj-theorem-1-repaired": Entry(icj.theorem_1_repaired, "derived"),
    "cv-plus": Entry(marginal.cv_plus, "recalled"),
    "blocks": Entry(marginal.blocks, "derived"),
    "cv-plus-any-folds": Entry(marginal.cv_plus_any_folds, "read"),
    "inflated-jackknife-plus": Entry(marginal.inflated_jackknife_plus, "recalled"),
    "inflated-jackknife": Entry(marginal.inflated_jackknife, "recalled"),
}


def find(name: str) -> Entry:
    if name not in BOUNDS:
        near = ", ".join(get_close_matches(name, BOUNDS) or BOUNDS)
        raise InputError(f"Unknown bound {name!r}. Did you mean one of: {near}?")
    return BOUNDS[name]
