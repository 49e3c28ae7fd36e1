"""Interval methods, priors, architectures and flows of a user's own, and their failures."""

import json
import sys
from importlib.util import spec_from_file_location
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import flows
from conformal.errors import InputError
from flows.cli import icj
from flows.registry import find_experiment, load_spec
from icl import InContextRegressor
from icl.training import Job, train
from tasks.benchmark.interval_methods import read_endpoints
from tasks.engine import code_digest
from tasks.engine.plugins import get_plugin_digest
from tasks.errors import ContenderError
from tasks.report.text import format_summary

METHODS = """
import os, sys, time
from pathlib import Path
import numpy as np

class Constant:
    def __init__(self, fault=""):
        if fault == "exit in constructor": sys.exit("no licence")
        self.fault = fault
    def fit(self, X, y):
        assert X.dtype == float
        if self.fault == "raise": raise KeyError("broken")
        if self.fault == "exit": sys.exit(3)
        if self.fault == "crash": os._exit(3)
        if self.fault == "hang": time.sleep(600)
        self.y = y
    def predict(self, X):
        return np.zeros(len(X))
    def predict_interval(self, X, alpha):
        half_width = np.full(len(X), float(Path("half_width.txt").read_text()))
        return -half_width, half_width * (np.nan if self.fault == "nan" else 1)

class Marginal(Constant):
    def predict_interval(self, X, alpha):
        return np.quantile(self.y, [[alpha / 2] * len(X), [1 - alpha / 2] * len(X)])

class Subsampled(Marginal):
    def __init__(self, random_state=None):
        self.rng = np.random.default_rng(random_state)
    def fit(self, X, y):
        self.y = self.rng.choice(y, 90)

class TorchSubsampled(Marginal):
    def __init__(self):
        import torch
        self.permute = torch.randperm
    def fit(self, X, y):
        self.y = y[self.permute(len(y))[:90].numpy()]

class NaNIntervals(Constant):
    def predict_interval(self, X, alpha):
        from conformal import Intervals
        return Intervals(X[:, 0], X[:, 0] * np.nan, alpha, "own", None, 1)

def load_table():
    return {}["price"]

class Transductive(Constant):
    def predict_interval(self, X, alpha):
        return X[:, 0] * 0 - 9, X[:, 0] * 0 + 9 + X.mean()
"""
MODELS = """
from dataclasses import dataclass
import pandas as pd
import torch
from flows.plugin import Results, Spec, read, step
from icl import InContextRegressor
from icl.networks import Network
from icl.priors import Batch
from icl.priors.functions import FunctionClass

@dataclass(frozen=True)
class Step(FunctionClass):
    def draw(self, count, generator):
        beta = 1.0 * torch.randn(count, 1, self.dim, generator=generator)
        return lambda x: (beta * x.sign()).sum(-1)

class Unseeded:
    def __init__(self, dim):
        self.dim = dim
    def sample(self, batch, rows, generator):
        x = torch.rand(batch, rows, self.dim)
        return Batch(x, x.sum(-1) + torch.rand(batch, rows), x.sum(-1))

class Smoother(Network):
    @dataclass(frozen=True)
    class Config:
        dim: int
        max_context: int = 100
    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.ones(()))
    def predict(self, x, y, queries):
        weights = (-self.scale * torch.cdist(queries, x)).softmax(-1)
        return (weights @ y[..., None])[..., 0]

def create_in_context():
    return InContextRegressor("set-linear-1d")

class SquaresSpec(Spec):
    count: int = 3

@step
def compute_squares(count):
    return pd.DataFrame({"learner": "square", "value": [i * i for i in range(count)]})

def run(spec: SquaresSpec) -> Results:
    return Results(read(compute_squares(spec.count)), by=["learner"])
"""
LINE = {"source": "linear", "instances": 2, "trials": 1, "rows": 25, "queries": 7}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "own_methods.py").write_text(METHODS)
    (tmp_path / "own_models.py").write_text(MODELS)
    (tmp_path / "half_width.txt").write_text("2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    unload_modules()
    yield tmp_path
    unload_modules()


def unload_modules():
    code_digest._path.cache_clear()
    for name in ("own_methods", "own_models"):
        sys.modules.pop(name, None)
        code_digest._SOURCES.pop(name, None)


def run(values):
    spec = load_spec(values)
    spec.check()
    return find_experiment(spec.flow).run(spec)


def test_a_method_gives_its_own_intervals_and_the_files_that_it_reads_count(project):
    values = {"flow": "tables", "rows": [30], "trials": 1, "model": "ridge", "score": "absolute"}
    (project / "t.csv").write_text("kind,y\n" + "".join(f"{'ab'[i % 2]},{i}\n" for i in range(70)))
    values |= {"files": ["t.csv"], "peers": {"mine": "own_methods:Constant"}}

    def get_row():
        return run(values).means.set_index("learner").loc["mine"].iloc[0]

    first, second = get_row(), get_row()
    assert (first["method"], first["width"], first["cached"], second["cached"]) == (
        "own",
        4,
        False,
        True,
    )
    (project / "half_width.txt").write_text("3")
    assert get_row()["width"] == 6


def test_failed_contenders_are_named_and_the_others_finish():
    grid = {"options.fault": ["raise", "exit", "nan", "", "crash", "hang"]}
    contenders = {"mine": {"use": "own_methods:Constant", "timeout": 3, "grid": grid}}
    contenders["mine"]["datasets"] = ["a"]
    contenders["poisson"] = {"use": "sklearn.linear_model:PoissonRegressor", "method": "split"}
    results = run(
        {"datasets": {"a": LINE, "b": LINE}, "contenders": contenders | {"ridge": "ridge"}}
    )
    assert set(results.metrics["learner"]) == {"mine[options.fault=]", "ridge", "true"}
    messages = {failure.learner: failure.message for failure in results.failures}
    expected = {"raise": "KeyError: 'broken' (own_methods.py", "exit": "SystemExit", "nan": "NaN"}
    for fault, text in (expected | {"crash": "crashed", "hang": "timeout of 3 s"}).items():
        assert text in messages[f"mine[options.fault={fault}]"]
    assert "poisson failed on a and 1 more: ValueError" in format_summary(results)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (([0, 2, 0], [1, 1, 1]), "crossed endpoints for 1 of 3"),
        (([np.inf] * 3, [np.inf] * 3), "crossed"),
        (([0, np.nan, 0], [1, 1, 1]), "NaN"),
        ((np.zeros((3, 1)), np.ones((3, 1))), r"shape \(3, 1\)"),
        ((0.0, 1.0), r"shape \(\)"),
        (np.zeros((3, 2)), r"ndarray of shape \(3, 2\)"),
        (None, "NoneType"),
    ],
)
def test_invalid_intervals_are_failures(result, message):
    with pytest.raises(ContenderError, match=message):
        read_endpoints(result, 3)


def test_options_that_an_interval_method_would_ignore_are_refused():
    contender = {"use": "own_methods:Constant", "method": "cv+"}
    with pytest.raises(InputError, match="makes its own intervals"):
        run({"datasets": {"a": LINE}, "contenders": {"mine": contender}})


def test_a_new_prior_and_architecture_join_the_leaderboard():
    model = {"architecture": "own_models:Smoother", "prior": "own_models:Step", "recipe.steps": 3}
    spec = load_spec(
        {"flow": "leaderboard", "classes": [], "builtin": ["quantile-forest"], "trials": 2},
        {"rows": [30], "queries": 30, "suites": [], "datasets.step.source": "own_models:Step"}
        | {f"models.smoother.{key}": value for key, value in model.items()}
        | {"models.smoother.grid": {"seed": [0, 1]}, "datasets.diabetes": "diabetes"},
    )
    results = find_experiment("leaderboard").run(spec)
    rows = results.metrics.query("learner == 'smoother'")
    assert set(rows["dataset"]) == {"step"} and set(rows["approach"]) == {"ICJ+"}
    assert sorted(zip(rows["replicate"], rows["trial"], strict=True)) == [
        ("0", 0),
        ("0", 1),
        ("1", 0),
        ("1", 1),
    ]
    assert "10 columns" in results.tables["Skipped"]["reason"][0]
    for figure in results.figures.values():
        figure.draw_without_rendering()


def test_a_factory_of_an_in_context_model_is_labelled_icj():
    contender = {"use": "own_models:create_in_context"}
    spec = load_spec({"datasets": {"a": LINE}, "contenders": {"mine": contender}})
    assert spec.schedule.sections[0].entries[0].is_in_context


@pytest.mark.filterwarnings("ignore::icl.training.UntrainedModelWarning")
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("1.0 *", "2.0 *", "prior"), ("ones(())", "zeros(())", "architecture")],
)
def test_training_into_a_directory_again_refuses_edited_code(project, old, new, cause):
    job = Job("own_models:Smoother", "own_models:Step", recipe={"steps": 2})
    train(job, "model")
    (project / "own_models.py").write_text(MODELS + "# A comment changes nothing.\n")
    unload_modules()
    train(job, "model")
    (project / "own_models.py").write_text(MODELS.replace(old, new))
    unload_modules()
    with pytest.raises(InputError, match=f"another version of the {cause}'s code"):
        train(job, "model")


@pytest.mark.filterwarnings("ignore::icl.training.UntrainedModelWarning")
def test_a_checkpoint_cannot_import_code(project):
    train(Job("own_models:Smoother", recipe={"steps": 1}), "model")
    X = np.arange(5.0)[:, None]
    network = InContextRegressor("model").fit(X, X[:, 0])
    weights = np.exp(-network.network().scale.item() * np.abs(X - 1.5))[:, 0]
    assert_allclose(network.predict([[1.5]]), np.average(X[:, 0], weights=weights), rtol=1e-5)
    metadata = json.loads((project / "model/model.json").read_text())
    (project / "model/model.json").write_text(
        json.dumps(metadata | {"architecture": "own_methods:X"})
    )
    with pytest.raises(InputError, match="cannot import code"):
        InContextRegressor("model").network()
    assert "own_methods" not in sys.modules


def test_a_flow_of_ones_own():
    assert run({"flow": "own_models:run", "count": 4}).means["value"].item() == 3.5


@pytest.mark.parametrize(
    "name",
    [
        "own_methods:Marginal",
        "own_methods:Subsampled",
        "own_methods:TorchSubsampled",
        "own_models:Step",
        "own_models:Smoother",
        "own_models:run",
        "sklearn.svm:SVR",
    ],
)
def test_a_sound_plugin_meets_its_contract(name):
    flows.check_plugin(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("own_methods:Constant", "larger alpha"),
        ("own_methods:Constant --set fault='nan'", "returned NaN"),
        ("own_methods:NaNIntervals", "returned NaN"),
        ("own_methods:Transductive", "depends on the others"),
        ("own_models:Unseeded", "One seed gave two samples"),
    ],
)
def test_the_command_names_a_broken_requirement(arguments, message):
    result = CliRunner().invoke(icj, ["check", *arguments.split()])
    assert result.exit_code == 1
    assert any(message in line for line in result.stdout.splitlines() if line.startswith("FAILED"))


def test_a_constructor_that_exits_gives_one_message():
    with pytest.raises(InputError, match="Cannot build the learner own_methods:Constant: no lic"):
        flows.check_plugin("own_methods:Constant", fault="exit in constructor")


def test_a_table_factory_that_raises_gives_one_message():
    with pytest.raises(InputError, match=r"load_table: KeyError: 'price' \(own_methods.py"):
        run({"datasets": {"a": {"source": "own_methods:load_table"}}, "contenders": {"r": "ridge"}})


def test_code_in_a_plain_directory_or_an_editable_install_counts(project, monkeypatch):
    paths = project / "plain/method.py", project / "checkout/editable.py"
    for path, text in zip(paths, ("import editable\n", ""), strict=True):
        path.parent.mkdir()
        path.write_text(text)
    # setuptools exposes an editable install through a finder, not through sys.path.
    specs = {"editable": spec_from_file_location("editable", paths[1])}
    finder = SimpleNamespace(find_spec=lambda name, *_: specs.get(name))
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    digests = set()
    for path in (*paths, paths[0]):
        path.write_text(path.read_text() + "VALUE = 1\n")
        monkeypatch.setattr(code_digest, "_SOURCES", {})
        digests.add(get_plugin_digest("plain.method:Method"))
    assert len(digests) == 3
    assert set(code_digest.find_user_sources(["plain.method"]).values()) == set(paths)
