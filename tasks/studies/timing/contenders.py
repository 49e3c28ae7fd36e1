"""Every way of getting intervals that the benchmark times, each at its best settings."""

import math
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.model_selection import KFold, LeaveOneOut, PredefinedSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.tree import DecisionTreeRegressor
lazy from mapie.regression import CrossConformalRegressor, JackknifeAfterBootstrapRegressor

from conformal import ConformalRegressor, calibrate, plans, prediction_intervals
from conformal.arrays import Floats
from conformal.batch import Dataset
from conformal.errors import InputError
from conformal.learner import Prediction
from conformal.methods import JackknifePlus
from icl import BatchedMLP, InContextRegressor, checkpoint
from icl.training import Job
from tasks.benchmark.interval_methods import IntervalMethodAdapter
from tasks.benchmark.learners import LearnerSpec, is_interval_method
from tasks.benchmark.trials import Trial
from tasks.engine.plugins import is_plugin
from tasks.studies.timing.matrix_product import create_product_solvers
from tasks.studies.timing.problem import Problem, Solution, Solver
lazy from icl import literal

PROMPT_BATCH_SIZE = 50
"""Queries whose whole prompts go through transformers together."""
MAPIE_FOLDS_PER_WORKER = 6


@dataclass
class Setting:
    """What a contender is built from."""

    problem: Problem
    device: str
    timeout: float
    """Seconds after which a slow baseline stops and is scaled up; infinite to finish."""

    @cached_property
    def _directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()

    def load_regressor(self, name: str) -> InContextRegressor:
        model = InContextRegressor(name, self.device)
        model.check(self.problem.rows, self.problem.dim)
        return model

    def load_gpt2(self) -> InContextRegressor:
        """The shipped model, or at other sizes random weights, which take the same time."""
        dim, size = self.problem.dim, self.problem.size
        if dim in (1, 20) and size == "small":
            return self.load_regressor(f"gpt2-linear-{dim}d")
        parts = Job("gpt2", dim=dim, network={"size": size}).resolve()
        metadata = {"architecture": "gpt2", "network": vars(parts.config)}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            checkpoint.save(parts.network(parts.config), metadata, Path(self._directory.name))
        return self.load_regressor(self._directory.name)

    def load_set(self) -> InContextRegressor:
        return self.load_regressor("set-linear-1d" if self.problem.dim == 1 else "set-linear-20d")


def create_paper_mlp() -> MLPRegressor:
    """The paper's baseline in scikit-learn: 1,000 full-batch steps, with no early stop."""
    return MLPRegressor(
        hidden_layer_sizes=(512,), alpha=0, batch_size=10**6, max_iter=1000, shuffle=False,
        n_iter_no_change=1000, random_state=0,
    )  # fmt: skip


REGRESSORS: dict[str, Callable[[], Any]] = {
    **{name: LearnerSpec(use=name).build for name in ("ridge", "forest", "boosting")},
    "tree": lambda: DecisionTreeRegressor(random_state=0),
    "neighbours": KNeighborsRegressor,
}


def create_conformal_solver(
    setting: Setting, learner: Any, method: str = "jackknife+", **options: Any
) -> Solver:
    # The rows are already in random order, and peers must see the same folds.
    model = ConformalRegressor(learner, method, shuffle=False, random_state=0)
    model.set_params(score=options.pop("score", "absolute"))

    def solve(data: Trial) -> Solution:
        intervals = (
            clone(model)
            .fit(data.X, data.y)
            .predict_interval(data.queries, setting.problem.alpha, **options)
        )
        return Solution(np.stack([intervals.lower, intervals.upper]))

    return solve


def create_point_solver(learner: Any) -> Solver:
    def solve(data: Trial) -> Solution:
        clone(learner).fit(data.X, data.y).predict(data.queries)
        return Solution(None)

    return solve


def create_loop_solver(setting: Setting, learner: Any, batch: int | None = None) -> Solver:
    """Jackknife+ as a plain loop: fit without each row, then predict that row and the queries."""

    def solve(data: Trial) -> Solution:
        row_count, start, means = len(data.y), time.perf_counter(), []
        width = len(data.queries) + 1
        for row in range(row_count):
            model = clone(learner).fit(np.delete(data.X, row, 0), np.delete(data.y, row))
            queries = np.r_[data.X[[row]], data.queries]
            for part in np.array_split(queries, max(1, width // (batch or width))):
                means.extend(model.predict(part))
                if time.perf_counter() - start > setting.timeout and len(means) < row_count * width:
                    return Solution(None, len(means) / (row_count * width))
        return _compute_intervals(
            np.reshape(means, (row_count, width)), data.y, setting.problem.alpha
        )

    return solve


def create_batch_solver(setting: Setting) -> Solver:
    """ICJ+ as the flows run it: on a GPU many data sets at once, here copies of one."""
    learner = setting.load_gpt2()

    def solve(data: Trial) -> Solution:
        datasets = [Dataset(data.X, data.y, data.queries)] * learner.get_batch_size()
        solutions = [
            _compute_intervals(np.c_[held_out.mean, query.mean.T], data.y, setting.problem.alpha)
            for held_out, query in learner.predict_datasets(datasets, plans.LeaveOneOut())
        ]
        return solutions[0]._replace(completed_fraction=len(solutions))

    return solve


def create_all_folds_solver(setting: Setting) -> Solver:
    """ICJ+ with every fold's packed prompt in one transformers call."""
    network: Any = setting.load_gpt2().network()

    def solve(data: Trial) -> Solution:
        tensors = [
            torch.tensor(part, device=network.device) for part in (data.X, data.y, data.queries)
        ]
        means = literal.prompt_all_folds(network, *tensors).cpu().numpy()
        return _compute_intervals(means, data.y, setting.problem.alpha)

    return solve


def _compute_intervals(means: Floats, y: Floats, alpha: float) -> Solution:
    """Jackknife+ from means [N, 1 + Q]: each fold at its held-out row, then at the queries."""
    table = Prediction(means.astype(float).T)
    calibration = calibrate(plans.LeaveOneOut().draw(len(y), 0), y, table[0])
    intervals = prediction_intervals(JackknifePlus(), calibration, table[1:], alpha)
    return Solution(np.stack([intervals.lower, intervals.upper]))


def create_mapie_solver(
    setting: Setting, learner: Any, n_jobs: int | None, folds: int | None = None
) -> Solver:
    """MAPIE's jackknife+, or its CV+. With finite timeout it fits only the first few folds."""
    _check_mapie_installed()

    def solve(data: Trial) -> Solution:
        row_count, workers = len(data.y), joblib.effective_n_jobs(n_jobs)
        part = (
            min(row_count, MAPIE_FOLDS_PER_WORKER * workers)
            if math.isfinite(setting.timeout)
            else row_count
        )
        partial_split = PredefinedSplit(
            np.where(np.arange(row_count) < part, np.arange(row_count), -1)
        )
        cv = KFold(folds) if folds else LeaveOneOut() if part == row_count else partial_split
        model = CrossConformalRegressor(learner, 1 - setting.problem.alpha, cv=cv, n_jobs=n_jobs)
        with warnings.catch_warnings(action="ignore"):  # A part leaves rows without a score.
            model.fit_conformalize(data.X, data.y)
        if cv is partial_split:
            # The fit on all rows comes first, alone; the folds then share the workers.
            return Solution(None, (part + workers) / (row_count + workers))
        return Solution(model.predict_interval(data.queries)[1][..., 0].T)

    return solve


def create_mapie_bags_solver(setting: Setting, learner: Any, n_jobs: int | None) -> Solver:
    """MAPIE's jackknife+-after-bootstrap, with the same default of 30 bags."""
    _check_mapie_installed()

    def solve(data: Trial) -> Solution:
        model = JackknifeAfterBootstrapRegressor(
            learner, 1 - setting.problem.alpha, n_jobs=n_jobs, random_state=0
        )
        model.fit_conformalize(data.X, data.y)
        return Solution(model.predict_interval(data.queries)[1][..., 0].T)

    return solve


def _check_mapie_installed() -> None:
    if not find_spec("mapie"):
        raise InputError("MAPIE is not installed; the extra `peers` has it.")


class Prompt(RegressorMixin, BaseEstimator):
    """A GPT-2 checkpoint as a plain regressor, driven through transformers' own pass."""

    def __init__(self, model: str, device: str, packed: bool) -> None:
        self.model, self.device, self.packed = model, device, packed

    def fit(self, X: Floats, y: Floats) -> Prompt:
        self.context_ = X, y
        return self

    def predict(self, X: Floats) -> Floats:
        network: Any = InContextRegressor(self.model, self.device).network()
        prompt = literal.prompt_packed if self.packed else literal.prompt_each_query
        tensors = [torch.tensor(part, device=network.device) for part in (*self.context_, X)]
        return prompt(network, *tensors).double().cpu().numpy()


class SinglePrecision(RegressorMixin, BaseEstimator):
    """A regressor in float32, where scikit-learn's MLP is fastest, without its many warnings."""

    def __init__(self, regressor: Any) -> None:
        self.regressor = regressor

    def fit(self, X: Floats, y: Floats) -> SinglePrecision:
        with warnings.catch_warnings(action="ignore"):
            self.fitted_ = clone(self.regressor).fit(np.float32(X), np.float32(y))
        return self

    def predict(self, X: Floats) -> Floats:
        return np.asarray(self.fitted_.predict(np.float32(X)), dtype=float)


def _create_prompt(setting: Setting, packed: bool) -> Prompt:
    return Prompt(str(setting.load_gpt2().model), setting.device, packed)


def _create_mapie_factory(name: str, folds: int | None = None) -> Callable[[Setting], list[Solver]]:
    return lambda s: [
        create_mapie_solver(s, REGRESSORS[name](), n_jobs, folds) for n_jobs in (None, -1)
    ]


def _create_refit_factory(name: str) -> Callable[[Setting], list[Solver]]:
    return lambda s: [create_conformal_solver(s, REGRESSORS[name]())]


def _compute_ratio(X: Floats) -> Floats:
    return np.exp(0.5 * X[:, 0])


CONTENDERS: dict[str, Callable[[Setting], list[Solver]]] = {
    "gpt2": lambda s: [create_conformal_solver(s, s.load_gpt2())],
    "gpt2-batch": lambda s: [create_batch_solver(s)],
    "gpt2-bags": lambda s: [create_conformal_solver(s, s.load_gpt2(), "jackknife+ab")],
    "gpt2-point": lambda s: [create_point_solver(s.load_gpt2())],
    "algorithm-1": lambda s: [
        create_loop_solver(s, _create_prompt(s, packed=False), PROMPT_BATCH_SIZE)
    ],
    "packed": lambda s: [create_loop_solver(s, _create_prompt(s, packed=True))],
    "all-folds": lambda s: [create_all_folds_solver(s)],
    "mapie-gpt2": lambda s: [
        create_mapie_solver(s, _create_prompt(s, packed=True), n_jobs) for n_jobs in (None, -1)
    ],
    "set": lambda s: [create_conformal_solver(s, s.load_set())],
    "set-bags": lambda s: [create_conformal_solver(s, s.load_set(), "jackknife+ab")],
    "set-point": lambda s: [create_point_solver(s.load_set())],
    "kernel": lambda s: [create_conformal_solver(s, s.load_regressor("tabular"), score="auto")],
    "kernel-point": lambda s: [create_point_solver(s.load_regressor("tabular"))],
    "mlp": lambda s: [create_conformal_solver(s, BatchedMLP(device=s.device))],
    "mlp-bags": lambda s: [create_conformal_solver(s, BatchedMLP(device=s.device), "jackknife+ab")],
    "mlp-point": lambda s: [create_point_solver(BatchedMLP(device=s.device))],
    "sequential-mlp": lambda s: [create_loop_solver(s, SinglePrecision(create_paper_mlp()))],
    "mapie-mlp": lambda s: [create_mapie_solver(s, SinglePrecision(create_paper_mlp()), -1)],
    **{name: _create_refit_factory(name) for name in REGRESSORS},
    **{f"mapie-{name}": _create_mapie_factory(name) for name in REGRESSORS},
    "ridge-weighted": lambda s: [
        create_conformal_solver(s, REGRESSORS["ridge"](), likelihood_ratio=_compute_ratio)
    ],
    "ridge-cv": lambda s: [create_conformal_solver(s, REGRESSORS["ridge"](), "cv+")],
    "forest-cv": lambda s: [create_conformal_solver(s, REGRESSORS["forest"](), "cv+")],
    "mapie-forest-cv": _create_mapie_factory("forest", folds=10),
    "forest-bags": lambda s: [create_conformal_solver(s, REGRESSORS["forest"](), "jackknife+ab")],
    "mapie-forest-bags": lambda s: [
        create_mapie_bags_solver(s, REGRESSORS["forest"](), n_jobs) for n_jobs in (None, -1)
    ],
    "matrix-product": lambda s: create_product_solvers(s.load_gpt2().network(), s.problem),
    "mapie-ridge-cv": _create_mapie_factory("ridge", folds=10),
}
"""Each gives one solver, or several of which the fastest counts."""


def create_solvers(name: str, setting: Setting) -> list[Solver]:
    """Those of a built-in contender, or of a `module:factory`, whose regressor gets jackknife+."""
    if not is_plugin(name):
        return CONTENDERS[name](setting)
    learner = LearnerSpec(use=name)
    if not is_interval_method(regressor := learner.build(setting.device)):
        return [create_conformal_solver(setting, regressor)]

    def solve(data: Trial) -> Solution:
        method = IntervalMethodAdapter(learner.build(setting.device))
        method.fit(data.X, data.y, None)
        intervals = method.predict_interval(data.queries, setting.problem.alpha)
        return Solution(np.stack([intervals.lower, intervals.upper]))

    return [solve]
