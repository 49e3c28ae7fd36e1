"""What the `forecast` preset does not measure: a step's cost as the history grows, and the
coverage of the first forecast after `fit`, which is all that `icj forecast` makes.

Times are CPU times, so run it with OMP_NUM_THREADS=1.
"""

import time

import numpy as np

from conformal import ConformalForecaster
from tasks.studies.forecast.series import GENERATED_SEASONS, generate_series

TIMED_STEP_COUNT = 2000
HISTORY_LENGTHS = (1000, 10_000, 100_000)
REPEAT_COUNT = 40
HORIZON = 12


def measure_step_cost() -> None:
    values = generate_series("seasonal", HISTORY_LENGTHS[-1] + TIMED_STEP_COUNT, seed=0)
    forecaster, position = ConformalForecaster(season=24).fit(values[:100]), 100
    for length in HISTORY_LENGTHS:
        forecaster.update(values[position:length])
        position, start = length + TIMED_STEP_COUNT, time.process_time()
        for value in values[length:position]:
            forecaster.update(value).predict_interval()
        milliseconds = 1000 * (time.process_time() - start) / TIMED_STEP_COUNT
        print(f"After {length:,} values: {milliseconds:.3f} ms a step")


def measure_first_forecast(length: int) -> None:
    covered = []
    for name, season in GENERATED_SEASONS.items():
        for seed in range(REPEAT_COUNT):
            history, future = np.split(generate_series(name, length + HORIZON, seed), [length])
            forecaster = ConformalForecaster(horizon=HORIZON, season=season).fit(history)
            intervals = forecaster.predict_interval()
            covered.append((intervals.lower <= future) & (future <= intervals.upper))
    means = np.mean(covered, axis=0)
    by_third = ", ".join(f"{part.mean():.3f}" for part in np.split(means, 3))
    print(f"First forecast from {length} values, at steps 1-4, 5-8 and 9-12: {by_third}")


if __name__ == "__main__":
    measure_step_cost()
    for length in (60, 300):
        measure_first_forecast(length)
