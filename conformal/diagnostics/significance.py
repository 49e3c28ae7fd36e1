"""Whether a measured coverage is lower than a correctly calibrated model would give."""

import math

from scipy import stats

from conformal.errors import InputError
from conformal.validation import check_at_least, check_fraction, check_positive


def compute_coverage_p_value(
    coverage: float, row_count: float, alpha: float, calibration_count: float
) -> float:
    """P(a correctly calibrated model covers at most `coverage` of `row_count` new rows).

    The guarantee is an average over training sets. Given one set of n calibration rows, the
    coverage of split conformal follows Beta(n + 1 - k, k) with k = floor((n + 1) alpha), so the
    number of covered rows is beta-binomial. A binomial test ignores that variation, and with many
    new rows rejects about half of all correct models. Here k is not rounded down, which is
    conservative. For jackknife+ and CV+ with a stable learner, the same law is an approximation.

    Both counts may be effective sample sizes, which are rounded towards a larger p-value.
    """
    check_fraction("alpha", alpha)
    check_at_least("row_count", row_count, 1)
    check_positive("calibration_count", calibration_count)
    if not 0 <= coverage <= 1:
        raise InputError(f"coverage must lie between 0 and 1; got {coverage!r}.")
    trial_count = math.floor(row_count + 1e-6)
    missed_count = math.floor((1 - coverage) * trial_count + 1e-6)
    shapes = (calibration_count + 1) * (1 - alpha), (calibration_count + 1) * alpha
    return float(stats.betabinom.cdf(trial_count - missed_count, trial_count, *shapes))
