"""A simulated file of intervals and labels, for a monitor that has no file yet."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

from conformal import ConformalRegressor

TRAINING_ROWS, DAY_COUNT, ROWS_PER_DAY, LABEL_DELAY_DAYS = 200, 84, 20, 5


def write_example(path: Path, seed: int) -> None:
    """Daily rows that are drawn like the training rows. The last days have no label yet."""
    rng, row_count = np.random.default_rng(seed), TRAINING_ROWS + DAY_COUNT * ROWS_PER_DAY
    stores, prices = rng.choice(["east", "north", "west"], row_count), rng.uniform(5, 9, row_count)
    X = pd.DataFrame({"store": stores, "price": prices})
    y = 100 - 8 * prices + 15 * (stores == "north") + rng.normal(0, 4, row_count)
    model = ConformalRegressor(LinearRegression(), random_state=seed)
    new = X[TRAINING_ROWS:]
    intervals = model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS]).predict_interval(new)
    days = pd.date_range("2024-01-01", periods=DAY_COUNT).repeat(ROWS_PER_DAY)
    y[-LABEL_DELAY_DAYS * ROWS_PER_DAY :] = np.nan
    new.assign(day=days, sales=y[TRAINING_ROWS:]).join(intervals.to_frame()).to_csv(
        path, index=False
    )
