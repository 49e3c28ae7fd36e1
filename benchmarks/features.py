"""Seconds for every learner, method and file format, at a small and a large size.

Run it on an idle machine: python benchmarks/features.py [library|command]
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from conformal import ConformalRegressor
from conformal.methods import METHODS
from icl import BatchedMLP, InContextRegressor

# The learner, its score, and two sizes: rows, columns and queries.
LEARNERS: dict[str, tuple[Any, str, list[tuple[int, int, int]]]] = {
    "ridge": (Ridge(), "absolute", [(137, 7, 1), (1373, 23, 100_000)]),
    "ridge, scaled": (Ridge(), "normalized", [(137, 7, 1), (1373, 23, 100_000)]),
    "tree": (DecisionTreeRegressor(), "absolute", [(43, 3, 1), (433, 7, 10_000)]),
    "mlp": (BatchedMLP(), "absolute", [(23, 3, 1), (83, 7, 10_000)]),
    "gpt2": (InContextRegressor("gpt2-relu-1d"), "absolute", [(23, 1, 1), (83, 1, 1000)]),
    "set": (InContextRegressor("set-relu-20d"), "absolute", [(23, 20, 1), (127, 20, 10_000)]),
    "tabular": (InContextRegressor("tabular"), "normalized", [(43, 3, 1), (433, 7, 10_000)]),
}
TABLES = [(137, 1), (137, 100_000), (1373, 10_000)]
WRITERS = {".csv": "to_csv", ".xlsx": "to_excel", ".parquet": "to_parquet"}


def library() -> Iterator[dict[str, Any]]:
    """Full conformal gets one query, unless it has a closed form."""
    rng = np.random.default_rng(0)
    for name, (learner, score, sizes) in LEARNERS.items():
        for rows, columns, queries in sizes:
            X = rng.normal(size=(rows + queries, columns))
            y = np.sin(X[:rows, 0]) + 0.15 * rng.normal(size=rows)
            line: dict[str, Any] = {"learner": name, "size": f"{rows}x{columns}, {queries}"}
            ConformalRegressor(learner, "split").fit(X[:rows], y)  # Loads the model.
            for method in [*METHODS, "weighted"]:
                weighted = method == "weighted"
                new = X[rows:][: 1 if method == "full" and name != "ridge" else None]
                ratio = (lambda rows: np.exp(0.3 * rows[:, 0])) if weighted else None
                model = ConformalRegressor(
                    learner, "jackknife+" if weighted else method, score=score, random_state=0
                )
                start = time.perf_counter()
                model.fit(X[:rows], y).predict_interval(new, likelihood_ratio=ratio)
                line[method] = time.perf_counter() - start
            yield line


def table(rows: int, seed: int) -> pd.DataFrame:
    """Twelve columns and a target: numbers with gaps, text and a date."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 10)).round(3), columns=list("abcdefghij"))
    return frame.assign(
        j=frame["j"].mask(rng.random(rows) < 0.05),
        kind=rng.choice(["north", "south", "east"], rows),
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(700, size=rows), "D"),
        y=(frame["a"] * frame["b"] + rng.normal(size=rows)).round(3),
    )


def command() -> Iterator[dict[str, Any]]:
    """The whole of `icj predict`, reading and writing one format."""
    program = str(Path(sys.executable).with_name("icj"))
    for sizes in TABLES:
        line: dict[str, Any] = {"rows": sizes[0], "queries": sizes[1]}
        for suffix, writer in WRITERS.items():
            with tempfile.TemporaryDirectory() as directory:
                train, new, out = (
                    f"{directory}/{name}{suffix}" for name in ("train", "new", "out")
                )
                for seed, (path, rows) in enumerate(zip((train, new), sizes, strict=True)):
                    getattr(table(rows, seed), writer)(path, index=False)
                run = partial(subprocess.run, check=True, capture_output=True)
                start = time.perf_counter()
                run([program, "predict", train, new, "--target", "y", "--out", out])
                line[suffix] = time.perf_counter() - start
        yield line


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["library", "command"]))
def main(parts: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    for part in (library, command):
        if not parts or part.__name__ in parts:
            click.echo(pd.DataFrame(part()).to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
