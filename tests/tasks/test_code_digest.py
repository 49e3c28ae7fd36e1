"""Editing code changes the keys of exactly the steps that run it."""

import importlib.util
import shutil

import pytest

from tasks.benchmark import learners
from tasks.benchmark.fits import fit_subsets
from tasks.benchmark.intervals import score_predictions
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.priors import TABLE_PRIOR_MODULES, PriorSpec
from tasks.benchmark.training import JobSpec, train_model
from tasks.engine import code_digest as sources

STEPS = [train_model, fit_subsets, score_predictions]


def digests():
    result = {s.name: sources.code_digest([s.function.__module__], s.skip) for s in STEPS}
    result["prior"] = PriorSpec("linear", 1).fingerprint()
    for name in ("gpt2", "set"):
        result[f"train {name}"] = JobSpec(architecture=name).fingerprint()
        result[f"prompt {name}"] = learners.compute_model_digest("icl.regressor", name)
    return result | {name: LearnerSpec(use=name).fingerprint() for name in ("ridge", "mlp")}


def forget():
    sources._path.cache_clear()
    sources._SOURCES.clear()


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    for package in sources.PROJECT:
        ignore = shutil.ignore_patterns("shipped", "__pycache__")
        shutil.copytree(sources.ROOT / package, directory / package, ignore=ignore)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "ROOT", directory)
        forget()
        yield directory, digests()
    forget()


BOTH = {"train gpt2", "prompt gpt2", "train set", "prompt set"}


@pytest.mark.parametrize(
    ("file", "addition", "changed"),
    [
        ("icl/networks/gpt2.py", "EDIT = 1", {"train gpt2", "prompt gpt2"}),
        ("icl/networks/least_squares.py", "EDIT = 1", {"train set", "prompt set"}),
        ("icl/networks/prompting.py", "EDIT = 1", BOTH),
        ("icl/training/trainer.py", "EDIT = 1", {"train gpt2", "train set"}),
        ("icl/training/step.py", "EDIT = 1", {"train gpt2", "train set"}),
        ("icl/networks/fused.py", "EDIT = 1", {"train gpt2", "prompt gpt2"}),
        # Reached through a lazy import, then an f-string. The networks import `icl.priors` too.
        ("icl/priors/functions.py", "EDIT = 1", {"prior", *BOTH}),
        ("icl/mlp.py", "EDIT = 1", {"mlp"}),
        ("conformal/learners/linear.py", "EDIT = 1", {"fit_subsets", "score_predictions"}),
        ("conformal/metrics.py", "EDIT = 1", {"score_predictions"}),
        ("tasks/studies/compare/figures.py", "EDIT = 1", set()),
        ("icl/networks/gpt2.py", '# A comment.\n"""A docstring."""', set()),
    ],
)
def test_an_edit_changes_what_depends_on_it(copy, file, addition, changed):
    directory, before = copy
    original = (directory / file).read_text()
    (directory / file).write_text(f"{original}\n{addition}\n")
    forget()
    after = digests()
    (directory / file).write_text(original)
    assert {name for name in before if before[name] != after[name]} == changed


@pytest.mark.parametrize("keyword", ["from", "lazy from"])
def test_a_users_helper_modules_count(keyword, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_model.py").write_text(f"{keyword} own_helper import PENALTY")
    keys = set()
    for penalty in (1, 2):
        (tmp_path / "own_helper.py").write_text(f"PENALTY = {penalty}")
        forget()
        keys.add(str(LearnerSpec(use="own_model:make").fingerprint()))
    assert len(keys) == 2


def test_the_weights_of_an_initial_model_count(tmp_path):
    keys = set()
    for name in ("set-linear-1d", "set-cubic-1d"):
        shutil.copytree(learners.SHIPPED / name, tmp_path, dirs_exist_ok=True)
        keys.add(str(JobSpec(initial_model=str(tmp_path)).fingerprint()))
    assert len(keys) == 2


def test_every_architecture_is_listed():
    from icl.networks import ARCHITECTURES

    assert set(learners.ARCHITECTURES) == set(ARCHITECTURES)


def test_every_module_named_in_a_cache_key_exists():
    names = [*sources.EXCLUDED_MODULES, *TABLE_PRIOR_MODULES.values()]
    names += [target.partition(":")[0] for target, _ in learners.NAMED.values()]
    names += [f"icl.networks.{name}" for name in learners.ARCHITECTURES]
    assert [name for name in names if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize(
    ("package", "patched"), [("mapie", "_release"), ("yaml", "get_installed_version")]
)
def test_upgrading_a_library_that_a_plugin_imports_changes_its_key(
    package, patched, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_wrapper.py").write_text(f"import {package}")
    forget()
    before = LearnerSpec(use="own_wrapper:make").fingerprint()
    get_version = getattr(sources, patched)
    assert get_version(package)[0].isdigit()
    monkeypatch.setattr(
        sources, patched, lambda name: "99" if name == package else get_version(name)
    )
    assert LearnerSpec(use="own_wrapper:make").fingerprint() != before
