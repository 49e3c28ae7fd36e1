"""The contract of each kind of plug-in, as checks that a user runs on their own."""

import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import torch

from conformal import as_learner, contract
from conformal.errors import InputError
from conformal.plans import HoldOut, KFold, LeaveOneOut
from flows.registry import find_experiment, load_spec
from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol, evaluate_trial
from tasks.benchmark.interval_methods import IntervalMethodAdapter
from tasks.benchmark.learners import LearnerSpec, is_interval_method
from tasks.benchmark.priors import PriorSpec, is_prior_factory
from tasks.benchmark.trials import QuerySet, Trial
from tasks.engine.plugins import is_plugin, load_object
from tasks.errors import ContenderError, attribute_errors
from tasks.report.results import Results
lazy from icl import InContextRegressor
lazy from icl.training import Job, train

type Checks = Iterator[tuple[str, Callable[[], object]]]
TRIAL_COUNT, ROW_COUNT, QUERY_COUNT, ALPHA = 10, 100, 100, 0.1


def run_checks(name: str, options: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Each requirement on the plug-in `name`, with a message if it is not met."""
    if not is_plugin(name):
        raise InputError(f"Cannot read {name!r}. Write module:name, such as my_module:MyMethod.")
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        for requirement, check in _list_checks(name, dict(options), Path(directory)):
            try:
                with attribute_errors():
                    check()
            except ContenderError as error:
                yield requirement, str(error)
            else:
                yield requirement, None


def check_plugin(name: str, **options: Any) -> None:
    """Raise `AssertionError` unless `module:name`, built with `options`, meets its contract."""
    failures = [f"{text}: {message}" for text, message in run_checks(name, options) if message]
    if failures:
        raise AssertionError("\n".join(failures))


def _list_checks(name: str, options: dict[str, Any], directory: Path) -> Checks:
    if not callable(factory := load_object(name)):
        raise InputError(f"{name} is a {type(factory).__name__}. Name a class or a function.")
    if hasattr(factory, "Config") and hasattr(factory, "fit_table"):
        return _list_architecture_checks(name, options, directory)
    if is_prior_factory(factory):
        return _list_prior_checks(PriorSpec(name, options.pop("dim", 3), options))
    if inspect.isfunction(factory) and "spec" in inspect.signature(factory).parameters:
        return _list_flow_checks(name, options)
    learner = LearnerSpec(use=name, options=options)
    if is_interval_method(learner.build()):
        return _list_method_checks(learner)
    return _list_learner_checks(lambda: as_learner(learner.build()), 3)


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ContenderError(message)


def _draw_trial(index: int, dim: int = 3) -> Trial:
    rng = np.random.default_rng(index)
    X = rng.normal(size=(ROW_COUNT + QUERY_COUNT, dim))
    y = X[:, 0] + (0.2 + 0.3 * np.abs(X[:, -1])) * rng.normal(size=len(X))
    queries = QuerySet(X[ROW_COUNT:], y[ROW_COUNT:])
    return Trial(index, index, X[:ROW_COUNT], y[:ROW_COUNT], [queries])


def _list_method_checks(learner: LearnerSpec) -> Checks:
    def evaluate(count: int, *alphas: float) -> pd.DataFrame:
        evaluate_one = partial(
            evaluate_trial, contender=Contender(learner), protocol=Protocol(range(count), alphas)
        )
        return pd.DataFrame(
            [row for index in range(count) for row in evaluate_one(_draw_trial(index))]
        )

    def check_alpha() -> None:
        wide, narrow = evaluate(1, 0.1, 0.5)["width"]
        _require(narrow < wide, f"The width is {wide:.3g} at alpha 0.1 and {narrow:.3g} at 0.5.")

    def check_repeat() -> None:
        first, second = (evaluate(1, ALPHA)["interval_score"][0] for _ in range(2))
        _require(np.isclose(first, second), "Two fits differ. Seed its random generator.")

    def check_queries() -> None:
        trial, method = _draw_trial(0), IntervalMethodAdapter(learner.build())
        method.fit(trial.X, trial.y, None)
        whole, part = (method.predict_interval(trial.queries[:n], ALPHA) for n in (None, 1))
        pairs = [whole.lower[0], whole.upper[0]], [part.lower[0], part.upper[0]]
        _require(np.allclose(*pairs, atol=1e-5), "A query's interval depends on the others.")

    def check_coverage() -> None:
        coverage = evaluate(TRIAL_COUNT, ALPHA)["coverage"].mean()
        _require(coverage >= 1 - 2 * ALPHA, f"It covers {coverage:.0%} at alpha {ALPHA}.")

    yield "It returns one valid interval for each query", partial(evaluate, 1, ALPHA)
    yield "A larger alpha gives narrower intervals", check_alpha
    yield "The same rows give the same intervals", check_repeat
    yield "Queries do not affect each other", check_queries
    yield "It covers at least 1 - 2 alpha on independent rows", check_coverage


def _list_learner_checks(create: Callable[[], Any], dim: int) -> Checks:
    trial = _draw_trial(0, dim)

    def run(check: Callable[..., None]) -> None:
        for plan in (LeaveOneOut(), KFold(3), HoldOut()):
            check(create(), plan, trial.X[:12], trial.y[:12], trial.queries[:3])

    yield "Held-out labels reach no model", partial(run, contract.check_label_leak)
    yield "Held-out features reach no model", partial(run, contract.check_feature_leak)
    yield "Queries do not affect each other", partial(run, contract.check_query_independence)


def _list_prior_checks(spec: PriorSpec) -> Checks:
    def sample(seed: int) -> Any:
        return spec.build().sample(4, 7, torch.Generator().manual_seed(seed))

    def check_shapes() -> None:
        batch, expected = sample(0), [(4, 7, spec.dim), (4, 7), (4, 7)]
        shapes = [tuple(tensor.shape) for tensor in batch]
        _require(shapes == expected, f"x, y and signal have shapes {shapes}; expected {expected}.")
        _require(all(t.dtype == torch.float32 for t in batch), "The tensors are not all float32.")
        _require(all(t.isfinite().all() for t in batch), "A value is NaN or infinite.")

    def check_generator() -> None:
        _require(sample(0)[1].equal(sample(0)[1]), "One seed gave two samples. Use `generator`.")
        _require(not sample(0)[1].equal(sample(1)[1]), "Two seeds gave one sample.")

    def check_instance() -> None:
        shape = spec.build().instance(0)(np.ones((5, spec.dim))).shape
        _require(shape == (5,), f"A function of 5 float64 rows has shape {shape}; expected (5,).")

    yield "It samples finite float32 tensors of the right shapes", check_shapes
    yield "A sample depends on the generator alone", check_generator
    if spec.has_instances():
        yield "Its functions can be evaluated at any rows", check_instance


def _list_architecture_checks(name: str, options: dict[str, Any], directory: Path) -> Checks:
    job = Job(name, dim=options.pop("dim", 3), network=options, recipe={"steps": 5})
    yield "It trains, and saves a checkpoint", partial(train, job, directory, "cpu")
    if any(directory.glob("*.json")):
        yield from _list_learner_checks(partial(InContextRegressor, directory, "cpu"), job.dim)


def _list_flow_checks(name: str, options: dict[str, Any]) -> Checks:
    spec = load_spec({"flow": name, **options})

    def check_results() -> None:
        spec.check()
        results = find_experiment(name).run(spec)
        _require(isinstance(results, Results), f"It returned {type(results).__name__}.")
        missing = [column for column in results.by if column not in results.metrics]
        _require(not missing, f"`metrics` lacks the columns {missing} of `by`.")
        _require(len(results.means), "`metrics` has no rows.")

    def check_dump() -> None:
        copy = type(spec).model_validate_json(spec.model_dump_json())
        _require(copy == spec, "The spec changes when it is saved as JSON and read again.")

    yield "Its spec can be saved and read again", check_dump
    yield "It returns Results with a row for each trial", check_results
