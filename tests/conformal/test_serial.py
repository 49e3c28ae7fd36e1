"""The test for serial dependence among the rows of a table."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from conformal.diagnostics import find_serial_dependence


def draw_table(row_count, seed, persistence=0.0, noise=1.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=row_count), "hidden": rng.normal(size=row_count)})
    table["shop"] = rng.choice(list("abcdefgh"), row_count)
    errors = lfilter([1], [1, -persistence], rng.normal(size=row_count))
    effects = np.sin(3 * table["x"]) + table["shop"].map(ord) % 3 + noise * table["hidden"] / 2
    return table.assign(y=effects + noise * errors)


def find_dependence(table):
    return find_serial_dependence(table.drop(columns=["y", "hidden"]), table["y"])


@pytest.mark.parametrize(
    "keys", [[], ["y"], ["x"], ["hidden"], ["shop"], ["shop", "y"], ["shop", "x"]]
)
def test_independent_rows_pass_in_any_sort_order(keys):
    tables = [
        draw_table(row_count, seed, noise=noise).sort_values(keys)
        for row_count in (40, 400)
        for noise in (0.01, 1)
        for seed in range(4)
    ]
    assert not any(map(find_dependence, tables))


@pytest.mark.parametrize("persistence", [0.7, 1.0])
def test_autoregressive_errors_are_found_in_row_order_or_date_order(persistence):
    table = draw_table(400, 0, persistence).assign(step=np.arange(400))
    assert find_dependence(table).time_column is None
    shuffled = table.sample(frac=1, random_state=0)
    assert find_dependence(shuffled) is None
    shuffled["day"] = pd.to_datetime(shuffled["step"], unit="D")
    assert find_dependence(shuffled).time_column == "day"
