import threading
import warnings

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeRegressor

from conformal.learners import parallel
from conformal.learners.refit import Refit
from conformal.plans import AllRows, KFold

X, Y = np.random.default_rng(0).normal(3, 2, size=(30, 2)), np.arange(30.0)


def test_workers_give_the_serial_result_for_a_random_learner():
    serial = Refit(ExtraTreeRegressor(), 1).fit_subsets(X, Y, KFold(4), seed=3)
    with joblib.parallel_config(backend="threading"):
        pooled = Refit(ExtraTreeRegressor(), 2).fit_subsets(X, Y, KFold(4), seed=3)
    assert_array_equal(serial.held_out().mean, pooled.held_out().mean)
    queries = np.tile(X + 1, (40, 1))
    assert_array_equal(serial.predict(queries).mean, pooled.predict(queries).mean)


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("seconds, elsewhere", [(1e-4, 0), (0.02, 8), (1, 9)])
def test_run_jobs_uses_workers_only_above_time_threshold(seconds, elsewhere, monkeypatch):
    clock = iter(np.arange(99) * seconds)
    monkeypatch.setattr(parallel, "perf_counter", lambda: next(clock))
    done = parallel.run_jobs(lambda job: (job, threading.get_ident()), range(10), None, "threads")
    assert [job for job, _ in done] == list(range(10))
    assert sum(thread != threading.get_ident() for _, thread in done) == elsewhere


def test_a_step_that_works_in_place_harms_neither_the_rows_nor_other_models():
    rows = X.copy()
    safe, in_place = (
        Refit(make_pipeline(StandardScaler(copy=copy), Ridge()))
        .fit_subsets(rows, Y, KFold(3), seed=0)
        .predict(rows)
        for copy in (True, False)
    )
    assert_allclose(in_place.mean, safe.mean)
    assert_array_equal(rows, X)


def test_a_regressors_own_standard_deviation_is_its_scale():
    found = Refit(BayesianRidge(), scaled=True).fit_subsets(X, Y, AllRows(), seed=0).predict(X)
    assert_allclose(found.scale[:, 0], BayesianRidge().fit(X, Y).predict(X, return_std=True)[1])


def test_workers_do_not_receive_the_warning_filters_of_torch():
    category = type("TracerWarning", (Warning,), {"__module__": "torch.jit"})

    def list_categories(_):
        return {entry[2].__name__ for entry in warnings.filters}

    with warnings.catch_warnings(action="ignore", category=category):
        assert "TracerWarning" not in parallel.run_jobs(list_categories, [0, 1], 2, "processes")[0]
        assert "TracerWarning" in list_categories(0)
