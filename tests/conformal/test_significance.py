"""The test of coverage keeps its size although coverage varies between training sets."""

import numpy as np
import pytest
from scipy import stats

from conformal import ConformalRegressor
from conformal.diagnostics import compute_coverage_p_value
from conformal.errors import InputError


def test_matches_a_literal_simulation_of_split_conformal():
    rng = np.random.default_rng(0)
    thresholds = np.sort(rng.random((40_000, 49)))[:, 44]
    covered_counts = rng.binomial(200, thresholds)
    for count in (150, 165, 180, 190):
        expected = (covered_counts <= count).mean()
        p_value = compute_coverage_p_value(count / 200, 200, 0.1, 49)
        assert p_value == pytest.approx(expected, abs=0.008)


def test_keeps_its_size_for_jackknife_plus_where_a_binomial_test_does_not():
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(100):
        X = rng.normal(size=(2059, 3))
        y = X.sum(axis=1) + rng.normal(size=len(X))
        intervals = ConformalRegressor().fit(X[:59], y[:59]).predict_interval(X[59:])
        count = ((intervals.lower <= y[59:]) & (y[59:] <= intervals.upper)).sum()
        p_value = compute_coverage_p_value(count / 2000, 2000, 0.1, 59)
        p_values.append((p_value, stats.binom.cdf(count, 2000, 0.9)))
    rate, binomial_rate = (np.array(p_values) < 0.05).mean(axis=0)
    assert rate <= 0.09 and binomial_rate > 0.2


@pytest.mark.parametrize(
    "arguments", [(1.1, 9, 0.1, 9), (1, 0, 0.1, 9), (1, 9, 1, 9), (1, 9, 0.1, 0)]
)
def test_refuses_invalid_arguments(arguments):
    with pytest.raises(InputError):
        compute_coverage_p_value(*arguments)
