"""Worked values. Simulations of the same bounds are in test_guarantees.py."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge

from conformal.bounds import dkw, icj, liang_barber, split, stable
from conformal.bounds.catalogue import BOUNDS, TRUST
from conformal.errors import InputError
from conformal.stability import estimate_stability

M = 10**6
H = 1 / (0.15 * math.sqrt(2 * math.pi))
ATTENTION = {"attention_norm": 0.1, "layers": 6, "density": H, "delta": 0.01}
EVERYTHING = {
    **{"ratio_bound": 2, "ratio_norm": 1.2, "stability": 16, "features": 2, "m": 5000},
    **{"psi": 1e-9, "nu": 1e-4, "inflation": 0.1, "radius": 1, "label_bound": 1, "penalty": 1},
    **ATTENTION,
}


def close(expected):
    return pytest.approx(expected, rel=6e-6, abs=0)


@pytest.mark.parametrize(
    "name, n, options, threshold, failure",
    [
        ("inflated-jackknife-plus", 1, {"nu": 1e-4}, 1 - 0.86, 0),
        ("inflated-jackknife", 1, {"nu": 1e-4}, 1 - 0.88, 0),
        ("inflated-jackknife-plus", 1, {"nu": 0.0025}, 1 - 0.70, 0),
        ("inflated-jackknife", 1, {"nu": 0.0025}, 1 - 0.80, 0),
        ("cv-plus", 100, {"folds": 10}, 1 - 0.718182, 0),
        ("blocks", 100, {"folds": 10}, 28.2 / 110, 0),
        ("cv-plus-any-folds", 100, {}, 1 - 0.658579, 0),
        ("cv-plus", 1000, {"folds": 5}, 1 - 0.792040, 0),
        ("cv-plus-any-folds", 1000, {}, 1 - 0.755279, 0),
        ("split", 100, {}, 0.151795, 0.05),
        ("split", 1000, {}, 0.115925, 0.05),
        ("split", 100, {"t": 0.12}, 0.12, 0.225652),
        ("split", 1000, {"t": 0.12}, 0.12, 0.0209166),
        ("split", 5, {}, 0, 0),
        ("split-hoeffding", 100, {}, 0.222387, 0.05),
        ("split-hoeffding", np.int64(1000), {"alpha": np.float64(0.1)}, 0.138702, 0.05),
        ("eq-2", 10_000, {"folds": 10}, 0.302940, 0.05),
        ("eq-2", 1000, {"folds": 5}, 0.414597, 0.05),
        ("lemma-1", 10_000, {"ratio_bound": 2, "t": 0.06}, 0.116569, 0.0444360),
        ("lemma-1", 1000, {"ratio_bound": 1, "t": 0.1}, 0.226491, 0.0269518),
        ("lemma-2", M, {"ratio_norm": 2, "t": 0.1}, 0.1, 0.1612),
        ("lemma-2", 10_000, {"ratio_norm": 1, "t": 0.2}, 0.2, 0.4),
        ("lemma-3", 10_000, {"ratio_bound": 2, "t": 0.1}, 0.1, 0.00269064),
        ("lemma-3", 10_000, {"ratio_bound": 1, "t": 0.06}, 0.06, 0.148092),
        ("lemma-3-merged", 10_000, {"ratio_bound": 2, "t": 0.1}, 0.1, 2.86078),
        ("lemma-3-merged", 10_000, {"ratio_bound": 1, "t": 0.06}, 0.06, 13.7011),
        ("theorem-1", 10_000, {"ratio_bound": 2}, 0.215777, 0.05),
        ("theorem-1", M, {"ratio_bound": 5}, 0.123746, 0.05),
        ("theorem-1", 376, {"ratio_bound": 18.9764}, 3.89577, 0.05),
        ("theorem-1-by-lemma-3", 10_000, {"ratio_bound": 2}, 0.188109, 0.05),
        ("theorem-1-by-lemma-3", M, {"ratio_bound": 5}, 0.115408, 0.05),
        ("remark-1", M, {"ratio_norm": 2, "delta": 0.1}, 0.3, 0.1),
        ("remark-1", 100 * M, {"ratio_norm": 1.5}, 0.13, 0.05),
        ("weighted-split", 10_000, {"ratio_bound": 2}, 0.110704, 0.05),
        ("weighted-split", M, {"ratio_bound": 5}, 0.101650, 0.05),
        ("weighted-split", 376, {"ratio_bound": 18.9764}, 0.345984, 0.05),
        ("ridge", 100, {"radius": 1, "label_bound": 1, "penalty": 1}, 0.04, 0),
        ("ridge-as-printed", 100, {"radius": 1, "label_bound": 1, "penalty": 1}, 0.16, 0),
        ("ridge", 1000, {"radius": 2, "label_bound": 1, "penalty": 0.25}, 0.1, 0),
        ("ridge-as-printed", 1000, {"radius": 2, "label_bound": 1, "penalty": 0.25}, 0.256, 0),
        ("icj-proposition-1", 100, {"attention_norm": 1, "layers": 1}, 0.0546388, 0),
        ("icj-proposition-1", 100, {"attention_norm": 0.1, "layers": 6}, 0.0324422, 0),
        ("icj-proposition-1", 100, {"attention_norm": 1, "layers": 6}, 259.492, 0),
    ],
)
def test_worked_values(name, n, options, threshold, failure):
    bound = BOUNDS[name].evaluate(n, options)
    assert (bound.threshold, bound.failure) == close((threshold, failure))
    assert ("vacuous" in str(bound)) == (threshold >= 1 or failure >= 1)


@pytest.mark.parametrize(
    "m, k, mean, rank", [(100, 91, 0.0990099, 96), (1000, 901, 0.0999001, 916)]
)
def test_the_beta_law(m, k, mean, rank):
    a, b = split.beta_law(m)
    assert (b, a / (a + b), split.conditional_rank(m)) == (k, close(mean), rank)


@pytest.mark.parametrize(
    "name, small, large",
    [
        ("theorem-2", 0.144849, 0.110332),
        ("theorem-3", 0.155069, 0.111353),
        ("theorem-4", 0.144833, 0.110331),
        ("theorem-5", 0.155053, 0.111353),
        ("corollary-1", 0.536275, 0.202093),
        ("corollary-1-rederived", 0.145138, 0.110337),
    ],
)
def test_stable_learners(name, small, large):
    options = {"stability": 16, "density": 1, "ratio_bound": 2, "m": 10}
    for n, p, threshold in ((M, 1, small), (100 * M, 4, large)):
        bound = BOUNDS[name].evaluate(n, {**options, "features": p})
        assert (bound.threshold, bound.failure) == close((threshold, 0.1))


@pytest.mark.parametrize(
    "n, p, a, e", [(M, 1, 0.0434913, 0.0434752), (100 * M, 4, 0.0101957, 0.0101952)]
)
def test_the_stability_terms_and_the_lemmas_behind_them(n, p, a, e):
    learner = stable.Stable(16, p, density=1)
    assert (learner.jackknife_slack(n), learner.full_slack(n)) == close((a, e))
    assert stable.corollary_1(n, learner, m=1) == stable.theorem_2(n, learner)
    half = (learner.full_slack(n) - 16 / (n + 1)) / 2
    assert stable.lemma_4(n, half / math.sqrt(p), 16, p).failure == close(0.05)
    assert stable.lemma_5(n, learner.jackknife_slack(n) / 2, 16, p).failure == close(0.05)
    assert stable.lemma_6(n, half, 16, p).failure == close(0.05)
    assert stable.lemma_5(n, 1e-12, 16, p).vacuous


@pytest.mark.parametrize(
    "function, n, arguments, expected",
    [
        (liang_barber.inflated, M, (1000, 5e-5, 0.1), (0.443956, 0.13)),
        (liang_barber.inflated, M, (10_000, 4e-7, 0.1), (0.185523, 0.05)),
        (liang_barber.uninflated, M, (1000, 5e-5, 1), (0.643956, 0.13)),
        (liang_barber.swap, M, (10_000, 5e-9, 1), (0.185523, 0.04)),
        (liang_barber.inflated_as_printed, M, (1000, 5e-5, 0.1), (0.462324, 0.109370)),
        (liang_barber.inflated_as_printed, M, (10_000, 4e-7, 0.1), (0.196127, 0.045874)),
        (liang_barber.uniformly_stable, 10**5, (16, 0.1, 100), (1.64082, 0.572794)),
        (liang_barber.uniformly_stable, 10**10, (16, 0.1, 10_000), (0.254100, 0.0842883)),
    ],
)
def test_liang_and_barber(function, n, arguments, expected):
    bound = function(n, *arguments, delta=0.01)
    assert (bound.threshold, bound.failure) == close(expected)


@pytest.mark.parametrize(
    "beta, delta, threshold, printed, fourth",
    [(5e-5, 0.05, 4.17162, 0.803584, 0.75), (5e-9, 0.3, 2.46763, 0.0978456, 0.09)],
)
def test_the_icj_theorem_as_printed(beta, delta, threshold, printed, fourth):
    bound = icj.theorem_1_from_beta(beta, 1, delta=delta)
    assert (bound.threshold, 1 - bound.failure) == close((threshold, printed))
    assert 1 - icj.theorem_1_from_beta(beta, 1, delta=delta, root=4).failure == close(fourth)


def test_the_icj_theorem_is_vacuous_until_repaired():
    assert icj.theorem_1_from_beta(0, 1, delta=1 / 3).threshold == close(0.1 + 2.22346)
    assert BOUNDS["icj-theorem-1"].rows_needed(0.99, ATTENTION) is None
    found = [icj.theorem_1_repaired(n, **ATTENTION).threshold for n in (100, M, 10**9, 10**12)]
    assert found == pytest.approx([6.00, 1.37, 0.50, 0.23], abs=0.005)


@pytest.mark.parametrize("n", [2, 50, 3000])
def test_the_best_m_is_found(n):
    every = [liang_barber.uniformly_stable(n, 0.01, 1, m).threshold for m in range(1, n + 1)]
    assert liang_barber.uniformly_stable(n, 0.01, 1).threshold == close(min(every))


def test_the_weighted_tail_and_its_inverse():
    assert split.weighted(400, 4, t=0.18).failure == pytest.approx(0.084, abs=5e-4)
    assert split.weighted(5000, 3, split.weighted_alpha(5000, 0.1, 0.05, 3)).threshold == close(0.1)
    assert split.weighted(5, 20).vacuous


def test_the_inequality_behind_lemma_3_is_false():
    n, ratio_bound, t = 10**5, 10, 0.1
    # The lemma's first term is eq. (23) at t / 2; its second is Hoeffding's inequality.
    hoeffding_term = 2 * math.exp(-n * t**2 / (2 * ratio_bound**2))
    claimed = dkw.lemma_3(n, ratio_bound, t=t).failure - hoeffding_term
    # P(mean w > 1 + t / 2), where w is 10 with probability 0.1 and otherwise 0.
    exact = stats.binom.sf(10_500, n, 1 / ratio_bound)
    assert BOUNDS["theorem-1-by-lemma-3"].trust == "unproved"
    assert (exact, claimed) == pytest.approx((8.08e-8, 1.00e-8), rel=1e-3, abs=0)


def ridge_move(X, y, penalty):
    """The largest move on the unit ball when the first row is removed."""
    with_row, without = (
        Ridge(penalty * len(y[k:]), fit_intercept=False).fit(X[k:], y[k:]).coef_ for k in (0, 1)
    )
    return np.linalg.norm(with_row - without)


@pytest.mark.parametrize("radius, label_bound, penalty", [(1, 1, 1), (2, 3, 0.25)])
def test_ridge_constant_is_twice_the_bound_on_removing_a_row(radius, label_bound, penalty):
    row_count = 100
    coefficient_norm = label_bound / (2 * math.sqrt(penalty))
    gradient_norm = radius * (label_bound + radius * coefficient_norm) + penalty * coefficient_norm
    removal_bound = radius * gradient_norm / (row_count * penalty)
    constant = stable.ridge_stability(row_count, radius, label_bound, penalty).threshold
    assert constant == close(2 * removal_bound)


def test_stability_is_twice_the_removal_bound_in_the_sum_over_added_rows():
    # psi_out(1, n - 1) is at most the change from removing one of n rows: 0.004 for stability=8.
    expected = liang_barber.inflated(1000, m=1, psi=0.004, inflation=1)
    assert liang_barber.uniformly_stable(1000, 8, 1, m=1).failure == close(expected.failure)


def test_the_printed_ridge_constant_fails_where_ours_holds():
    move = ridge_move(np.ones((100, 1)), np.append(-0.01, np.full(99, 0.01)), 1)
    assert move == close(1e-4)
    assert stable.ridge_stability_as_printed(100, 1, 0.01, 1).threshold / 2 == close(8e-6)
    assert move <= stable.ridge_stability(100, 1, 0.01, 1).threshold / 2
    rng = np.random.default_rng(0)
    for _ in range(100):
        n, penalty = rng.integers(2, 30), 10 ** rng.uniform(-2, 1)
        X = rng.normal(size=(n, 2))
        move = ridge_move(X / np.linalg.norm(X, axis=1)[:, None], rng.choice([-3.0, 3], n), penalty)
        assert move <= stable.ridge_stability(n, 1, 3, penalty).threshold / 2


@pytest.mark.parametrize("name", [name for name in BOUNDS if name != "icj-theorem-1"])
def test_every_bound_says_how_many_rows_it_needs(name):
    entry = BOUNDS[name]
    options = {**EVERYTHING, "t": 0.2} if entry.options.get("t") else EVERYTHING
    assert entry.trust in TRUST and entry.about
    rows = entry.rows_needed(0.9, options)
    for n in (rows, rows + 1, 3 * rows):
        bound = entry.evaluate(n, options)
        assert bound.threshold <= 0.9 and not bound.vacuous


def test_rows_needed_is_the_least_that_suffices():
    assert BOUNDS["split-hoeffding"].rows_needed(0.12, {}) == math.ceil(math.log(20) / 2 / 0.02**2)
    rows = BOUNDS["split"].rows_needed(0.12, {})
    points = np.array([split.exact(n).threshold for n in range(rows - 10, rows + 100)])
    assert points[10:].max() <= 0.12 < points[:10].max()
    assert BOUNDS["eq-2"].rows_needed(0.15, {}) is None
    options = {"ratio_bound": 2, "t": 0.06}
    assert BOUNDS["lemma-1"].rows_needed(0.2, options, max_failure=0.044437) == 10_000


@pytest.mark.parametrize("name", ["lemma-1", "lemma-2", "lemma-3"])
def test_a_lemma_without_t_fails_with_probability_delta(name):
    assert BOUNDS[name].evaluate(M, EVERYTHING).failure == close(0.01)


@pytest.mark.parametrize(
    "bad", [{"ratio_bound": 0.5}, {"delta": 0}, {"density": -1}, {"stability": math.nan}]
)
def test_impossible_numbers_are_refused(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        BOUNDS["theorem-3"].evaluate(100, {**EVERYTHING, **bad})


@pytest.mark.parametrize(
    "kind, variance", [("out", 1 / 20 - 1 / 25), ("in", 1 / 20 - 1 / 25), ("swap", 10 / 400)]
)
def test_estimated_stability_of_the_mean_matches_its_closed_form(kind, variance):
    y = np.random.default_rng(0).normal(size=2000)
    found = estimate_stability(DummyRegressor(), y[:, None], y, 20, 5, kind, trials=200)
    assert abs(found.psi - math.sqrt(2 * variance / math.pi)) < 3 * found.standard_error < 0.025
    assert found.nu(0) == 1 and found.nu(9) == 0


def test_in_sample_stability_looks_at_rows_that_both_fits_saw():
    X = np.random.default_rng(0).normal(size=(30, 40))
    inside, outside = (estimate_stability(Ridge(1e-9), X, X[:, 0], 9, 3, k) for k in ("in", "out"))
    assert inside.psi < 1e-8 and outside.psi > 0.01
    with pytest.raises(InputError, match="more than 30 rows"):
        estimate_stability(Ridge(), X, X[:, 0], 29)
