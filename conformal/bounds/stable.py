"""Pournaderi and Xiang's bounds on Pe for uniformly stable learners with p parameters.

- Assumption 1: removing one of n rows moves the predictor by at most c_n / 2 in sup norm, where
  c_n = `stability` / n. Replacing a row then moves it by at most c_n; the converse is false.
- That norm is between kappa1 and kappa2 times the parameters' own. `kappa_ratio` is their ratio,
  by default sqrt(p), as for a linear model on a ball.
- The absolute error of the mean predictor has a density of at most `density`, where it is tested.
"""

import math
from dataclasses import dataclass

from conformal.bounds.bound import Bound, check_arguments, checked, require_more_rows
from conformal.bounds.dkw import lemma_1


@dataclass(frozen=True)
class Stable:
    """The assumptions above, and the share `epsilon` of the failure that they are allowed."""

    stability: float
    features: int
    density: float
    kappa_ratio: float | None = None
    epsilon: float = 0.05

    def __post_init__(self) -> None:
        check_arguments(vars(self))

    def move(self, n: int) -> float:
        """kappa2 / kappa1 times c_n."""
        return (self.kappa_ratio or math.sqrt(self.features)) * self.stability / n

    def wander(self, n: int) -> float:
        """How many such moves a fit on n rows strays from its mean, by McDiarmid's inequality."""
        return math.sqrt(n / 2 * math.log(2 * self.features / self.epsilon))

    def jackknife_slack(self, n: int) -> float:
        """The paper's A."""
        require_more_rows(n, 1, "one")
        return 2 * self.move(n - 1) * (1 + self.wander(n))

    def full_slack(self, n: int) -> float:
        """The paper's E."""
        return self.stability / (n + 1) + 2 * self.move(n) * self.wander(n)

    def bound(
        self, n: int, slack: float, alpha: float, delta: float, ratio_bound: float | None = None
    ) -> Bound:
        if ratio_bound is None:
            sampling = math.sqrt(math.log(2 / delta) / (2 * n))
        else:
            sampling = lemma_1(n, ratio_bound, delta).threshold
        return Bound(alpha + sampling + self.density * slack, self.epsilon + delta)


@checked
def theorem_2(n: int, learner: Stable, alpha: float = 0.1, delta: float = 0.05) -> Bound:
    """Jackknife+."""
    return learner.bound(n, learner.jackknife_slack(n), alpha, delta)


@checked
def theorem_3(
    n: int, learner: Stable, ratio_bound: float, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """JAW with a bounded ratio."""
    return learner.bound(n, learner.jackknife_slack(n), alpha, delta, ratio_bound)


@checked
def theorem_4(n: int, learner: Stable, alpha: float = 0.1, delta: float = 0.05) -> Bound:
    """Full conformal."""
    return learner.bound(n, learner.full_slack(n), alpha, delta)


@checked
def theorem_5(
    n: int, learner: Stable, ratio_bound: float, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """Weighted full conformal with a bounded ratio."""
    return learner.bound(n, learner.full_slack(n), alpha, delta, ratio_bound)


@checked
def corollary_1(n: int, learner: Stable, m: int, alpha: float = 0.1, delta: float = 0.05) -> Bound:
    """CV+ with m rows in each fold."""
    require_more_rows(n, m, "one fold holds")
    return learner.bound(n, 2 * m * learner.move(n - m) * (1 + learner.wander(n)), alpha, delta)


@checked
def corollary_1_rederived(
    n: int, learner: Stable, m: int, alpha: float = 0.1, delta: float = 0.05
) -> Bound:
    """CV+ with m rows in each fold, where m multiplies only the distance between two folds."""
    require_more_rows(n, m, "one fold holds")
    return learner.bound(n, 2 * learner.move(n - m) * (m + learner.wander(n - m)), alpha, delta)


def _strays(t: float, moves: float, n: int, features: int, subject: str) -> Bound:
    failure = 2 * features * math.exp(-2 * max(moves, 0) ** 2 / n)
    return Bound(t, failure, subject, ceiling=math.inf)


@checked
def lemma_4(n: int, t: float, stability: float, features: int, kappa1: float = 1) -> Bound:
    """The parameters stay near their mean."""
    return _strays(t, kappa1 * t * n / stability, n, features, "parameters' deviation")


@checked
def lemma_5(
    n: int, t: float, stability: float, features: int, kappa_ratio: float | None = None
) -> Bound:
    """Every leave-one-out predictor stays near the mean predictor."""
    require_more_rows(n, 1, "one")
    move = Stable(stability, features, 1, kappa_ratio).move(n - 1)
    return _strays(t, t / move - 1, n, features, "largest leave-one-out deviation")


@checked
def lemma_6(
    n: int, t: float, stability: float, features: int, kappa_ratio: float | None = None
) -> Bound:
    """The predictor stays near the mean predictor."""
    move = Stable(stability, features, 1, kappa_ratio).move(n)
    return _strays(t, t / move, n, features, "predictor's deviation")


@checked
def ridge_stability(n: int, radius: float, label_bound: float, penalty: float) -> Bound:
    """c_n for ridge with |x| <= radius, |y| <= label_bound, and Ridge(alpha=n * penalty)."""
    lever = radius + (radius**2 + penalty) / (2 * math.sqrt(penalty))
    return Bound(2 * radius * label_bound * lever / (penalty * n), 0, "c_n", math.inf)


@checked
def ridge_stability_as_printed(n: int, radius: float, label_bound: float, penalty: float) -> Bound:
    """The paper's c_n for ridge. It has the units of y squared, and fails for small labels."""
    return Bound(16 * (radius * label_bound) ** 2 / (penalty * n), 0, "c_n", math.inf)
