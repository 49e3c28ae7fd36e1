"""The options of a set of intervals that can change without another fit."""

from dataclasses import dataclass, replace

import numpy as np

from conformal.arrays import Floats
from conformal.bounds import split
from conformal.design import Design
from conformal.errors import InputError
from conformal.guarantee import Claim, Guarantee
from conformal.methods import Method, Prefit, Split
from conformal.quantile import QuantileLevel, get_minimum_row_count
from conformal.scores import Absolute, Normalized, Score, Side, Tail
from conformal.validation import check_at_least, check_fraction


@dataclass(frozen=True)
class IntervalOptions:
    """Creating it refuses the options that do not go together."""

    method: Method
    score: Score
    alpha: float
    side: Side = "both"
    inflation: float = 0.0
    delta: float | None = None
    ratio_bound: float | None = None
    bounds: tuple[float, float] = (-np.inf, np.inf)
    weighted: bool = False
    grouped: bool = False
    pretrained: bool = False
    approximations: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_fraction("alpha", self.alpha)
        if isinstance(self.alpha, np.floating):
            # By its digits: in single precision 0.35 is a little less, which would cost a rank.
            object.__setattr__(self, "alpha", float(str(self.alpha)))
        if not isinstance(self.side, str) or self.side not in ("both", "lower", "upper"):
            raise InputError(f'side must be "both", "lower" or "upper"; got {self.side!r}.')
        check_at_least("inflation", self.inflation)
        is_symmetric = isinstance(self.score, Absolute | Normalized) and self.side == "both"
        if not (is_symmetric or self.method.is_general):
            raise InputError(
                f"{type(self.method).__name__} takes only two-sided absolute or normalized scores. "
                "For others, call calibration.score.invert in its ends, and set is_general = True."
            )
        if self.weighted and self.grouped:
            raise InputError(
                "No theorem covers a likelihood ratio together with groups. Drop the ratio, or fit "
                "on one random row of each group without groups."
            )
        if self.ratio_bound is not None:
            check_at_least("ratio_bound", self.ratio_bound, 1)
            if self.delta is None or not self.weighted:
                raise InputError("ratio_bound only applies with both delta and a likelihood ratio.")
        if self.delta is not None:
            self._check_delta()

    def _check_delta(self) -> None:
        check_fraction("delta", self.delta)
        if not isinstance(self.method, Split | Prefit):
            raise InputError(
                f"No theorem gives {self.method.name} a training-conditional guarantee that can be "
                'used without unknown constants or a far wider level. Method "split" has one, '
                "with or without weights: use it with delta."
            )
        if self.grouped:
            raise InputError(
                "No training-conditional theorem covers groups. Drop delta, or fit on one random "
                "row of each group without groups."
            )
        if self.weighted and self.ratio_bound is None:
            raise InputError(
                "With a likelihood ratio, delta needs ratio_bound: the largest value that the "
                "ratio can take, divided by its mean over the training distribution."
            )

    def get_tails(self) -> list[Tail]:
        return self.score.get_tails(self.alpha, self.side)

    def get_level(
        self, alpha: float, design: Design, query_weights: Floats | None
    ) -> QuantileLevel:
        """The quantile to take over these calibration rows, for one tail's `alpha`."""
        count, weights = design.row_count, design.weights
        if design.group_sizes is not None:
            return QuantileLevel.for_groups(alpha, design.group_sizes)
        if design.blocks is not None and weights is not None and query_weights is not None:
            return QuantileLevel.for_blocks(alpha, design.blocks, weights, query_weights)
        adjusted: float | None = alpha
        if self.delta is not None:
            delta = self.delta / len(self.get_tails())
            if weights is not None and self.ratio_bound is not None:
                split.require_plausible_bound(weights, self.ratio_bound)
                adjusted = split.weighted_alpha(count, alpha, delta, self.ratio_bound)
            else:
                adjusted = 1 - split.conditional_rank(count, alpha, delta) / (count + 1)
        # Where no level will do, asking for more than all the mass gives infinite endpoints.
        return QuantileLevel.of(-1 if adjusted is None else adjusted, count, weights, query_weights)

    def count_required_units(self) -> int:
        """The fewest calibration rows, or groups, that give finite intervals."""
        tails = self.get_tails()
        alpha = min(tail.alpha for tail in tails)
        if self.delta is None:
            return get_minimum_row_count(alpha)
        return split.rows_for_confidence(alpha, self.delta / len(tails), self.ratio_bound or 1)

    def create_guarantee(self, design: Design) -> Guarantee:
        """With strata, the weakest over those that are large enough for finite intervals."""
        strata = [design.select(rows) for rows in design.get_strata_rows().values()]
        if strata:
            required_count = self.count_required_units()
            strata = [stratum for stratum in strata if stratum.get_mass() >= required_count]
        coverages = [self._compute_coverage(part) for part in strata or [design]]
        claim = Claim(
            self.method.name,
            self.alpha,
            min(coverages) if min(coverages) > 0 else None,
            self.delta,
            self.weighted,
            self.grouped,
            design.strata is not None,
            self.pretrained or isinstance(self.method, Prefit),
            self.approximations,
        )
        return Guarantee(claim)

    def _compute_coverage(self, design: Design) -> float:
        """By the union bound over the tails. Zero where there is no theorem."""
        if design.has_partial_groups():
            # Groups then have unequal masses, so only the theorems for weights apply.
            if design.blocks is not None:
                return 0
            design = replace(design, weights=np.ones(design.row_count))
        coverages = [self.method.get_coverage(tail.alpha, design) or 0 for tail in self.get_tails()]
        return sum(coverages) - (len(coverages) - 1)
