"""The package as others get it. The dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
SMALLER = [
    "models.quick-gpt2.recipe.steps=2",
    "models.quick-gpt2.network={width=16, layers=1}",
    "models.quick-set.recipe.steps=2",
    "datasets.sinusoid.instances=2",
    "datasets.diabetes.trials=2",
    "learners.mlp.first=1",
    "learners.mlp.options={hidden=8, steps=5}",
]


def run_command(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, stdin=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("conformal", "icl", "tasks", "flows"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    run_command("git", "init", "--quiet", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    run_command("git", *author, "commit", "--quiet", "--message=test", cwd=directory)
    return directory


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout(route, source, user, pages, tmp_path):
    environment, package = tmp_path / "venv", f"git+{source.as_uri()}"
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if route == "wheel":
        run_command(
            sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source
        )
        (package,) = tmp_path.glob("*.whl")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--quiet"]
    run_command(
        environment / "bin/python", "-m", "pip", "install", *offline, package, cwd=environment
    )
    assert (packages / "flows/prefect.yaml").is_file()
    icj = environment / "bin/icj"

    settings = [f"--set={setting}" for setting in [*SMALLER, f"name={user.name}"]]
    user.wait_for_exit(user.start(icj, "run", "quick", *settings, "--out", "out"))
    assert set(user.read_metrics()["approach"]) == {"ICJ+", "ICJ+aB", "J+", "true interval"}
    (parent,), _ = pages.read_runs(user.name)
    assert bool(parent["tags"].get("icj.commit")) == (route == "git")

    x = np.random.default_rng(0).standard_normal(40)
    pd.DataFrame({"x": x, "y": 2 * x + np.sin(99 * x)}).to_csv(tmp_path / "old.csv", index=False)
    pd.DataFrame({"x": [0.0, 1.0]}).to_csv(tmp_path / "new.csv", index=False)
    user.wait_for_exit(
        user.start(icj, "predict", "old.csv", "new.csv", "--target", "y", "--out", "p.csv")
    )
    predicted = pd.read_csv(tmp_path / "p.csv")
    assert (2 * predicted["x"]).between(predicted["lower"], predicted["upper"]).all()
