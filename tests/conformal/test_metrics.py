import numpy as np
import pandas as pd
import pytest

from conformal.errors import InputError
from conformal.metrics import coverage, covered, interval_score, mean_width, widths


def test_values():
    y, lower, upper = [0, 1, 3, -2], [0, 0, 0, 0], [1, 1, 1, 1]
    assert coverage(y, lower, upper) == 0.5
    assert mean_width(lower, upper) == 1
    assert interval_score(y, lower, upper, 0.1) == pytest.approx(1 + 20 * 4 / 4)


@pytest.mark.filterwarnings("error")
def test_an_infinite_interval_covers_and_has_infinite_width():
    y, lower, upper = [5, 5], [-np.inf, 0], [np.inf, np.inf]
    assert coverage(y, lower, upper) == 1
    assert mean_width(lower, upper) == interval_score(y, lower, upper, 0.1) == np.inf


def test_crossed_ends_are_an_empty_interval():
    assert coverage([1], [2], [0]) == mean_width([2], [0]) == 0


def test_nan_and_mismatched_shapes_are_refused():
    with pytest.raises(InputError, match="NaN in row 1"):
        coverage([0, np.nan], [0, 0], [1, 1])
    with pytest.raises(InputError, match="one shape"):
        coverage([[0], [1]], [0, 0], [1, 1])


@pytest.mark.parametrize("metric", [covered, coverage, lambda *args: interval_score(*args, 0.1)])
def test_series_in_different_orders_are_refused(metric):
    y = pd.Series([1.0, 5, 9], index=list("abc"))
    with pytest.raises(InputError, match=r"y and lower .* different orders"):
        metric(y[::-1], y - 1, y + 1)
    with pytest.raises(InputError, match=r"lower and upper .* different orders"):
        metric(y.reset_index(drop=True), y - 1, (y + 1)[::-1])


@pytest.mark.parametrize("metric", [widths, mean_width])
def test_endpoints_in_different_orders_are_refused(metric):
    lower = pd.Series([1.0, 5, 9])
    with pytest.raises(InputError, match="different orders"):
        metric(lower, lower[::-1])


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_columns_of_other_libraries_are_paired_by_position(library):
    module = pytest.importorskip(library)
    pytest.importorskip("narwhals")
    make_column = module.Series if library == "polars" else lambda v: module.chunked_array([v])
    y = pd.Series([1.0, 5, 9], index=[2, 0, 1])
    assert coverage(y, make_column([0, 4, 0]), make_column([2, 6, 1])) == 2 / 3
    with pytest.raises(InputError, match="NaN in row 1"):
        coverage(make_column([1, None, 3]), y, y)


def test_non_numeric_columns_are_refused():
    for y in (["a", "b"], pd.Series(pd.to_datetime(["2020-01-01", None]))):
        with pytest.raises(InputError, match="y must hold real numbers"):
            coverage(y, [0, 0], [1, 1])
    with pytest.raises(InputError, match="NaN in row 1"):
        coverage(pd.Series([1, pd.NA]), [0, 0], [1, 1])


def test_equal_infinite_endpoints_have_zero_width():
    assert mean_width([np.inf, -np.inf], [np.inf, -np.inf]) == 0
