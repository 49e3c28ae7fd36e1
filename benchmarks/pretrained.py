"""Time `icl.TabICL` or `icl.TabPFN` against refitting the package's estimator on each subset.

The networks have random weights, and the default sizes of TabICL and of TabPFN-3. Times are CPU
times, so run it with OMP_NUM_THREADS=1.
"""

import argparse
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from conformal.arrays import Floats
from conformal.plans import LeaveOneOut
from icl import TabICL, TabPFN
from icl.pretrained.backend import LEVELS

MEMBER_COUNT = 2


def create_checkpoint(package: str) -> dict[str, Any]:
    if package == "tabicl":
        from tabicl._model.tabicl import TabICL as Network

        settings = {"max_classes": 0, "zero_init": False}
        return {"config": settings, "state_dict": Network(**settings).state_dict()}
    from tabpfn.architectures import tabpfn_v3
    from tabpfn.constants import ModelVersion
    from tabpfn.inference_config import InferenceConfig

    config, _ = tabpfn_v3.parse_config({"max_num_classes": 0, "num_buckets": 5000})
    return {
        "architecture_name": "tabpfn_v3",
        "config": asdict(config),
        "inference_config": asdict(InferenceConfig.get_default("regression", ModelVersion.V2_5)),
        "state_dict": tabpfn_v3.get_architecture(config).state_dict(),
    }


def predict_with_package(package: str, path: Path, X: Floats, y: Floats, queries: Floats) -> Floats:
    """Fit, then compute the mean and the quantiles in one call. Returns the quantiles [Q, L]."""
    options = {"model_path": path, "n_estimators": MEMBER_COUNT, "device": "cpu", "random_state": 0}
    if package == "tabicl":
        from tabicl import TabICLRegressor

        regressor = TabICLRegressor(allow_auto_download=False, **options).fit(X, y)
        return regressor.predict(queries, ["mean", "quantiles"], list(LEVELS))["quantiles"]
    from tabpfn import TabPFNRegressor

    regressor = TabPFNRegressor(
        inference_precision=torch.float32,
        inference_config={"FINGERPRINT_FEATURE": False},
        **options,
    )
    result = regressor.fit(X, y).predict(queries, output_type="main", quantiles=list(LEVELS))
    return np.column_stack(result["quantiles"])


def run_benchmark(package: str, path: Path, row_count: int, query_count: int) -> None:
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(row_count, 5)), rng.normal(size=(query_count, 5))
    y = X[:, 0] + rng.normal(size=row_count)
    subsets = LeaveOneOut().draw(row_count, 0)
    learner = (TabICL if package == "tabicl" else TabPFN)(path, MEMBER_COUNT, "cpu")
    learner.fit(X, y).predict(queries)  # Warm-up, which also loads the network.
    predict_with_package(package, path, X, y, queries)

    start = time.process_time()
    ensemble = learner.fit_subsets(X, y, subsets, seed=0)
    fit_seconds = time.process_time() - start
    actual = ensemble.predict(queries).quantiles
    seconds = time.process_time() - start

    start, expected = time.process_time(), []
    for model in range(subsets.n_models):
        seen, rows = subsets.seen(model), np.r_[queries, X[subsets.unseen(model)]]
        expected.append(predict_with_package(package, path, X[seen], y[seen], rows)[:query_count])
    refit_seconds = time.process_time() - start
    print(
        f"{package}: refitting {refit_seconds:.1f} s; batched {seconds:.1f} s, of which "
        f"fit_subsets {fit_seconds:.1f} s; speed-up {refit_seconds / seconds:.1f}; "
        f"largest difference {np.abs(actual - np.stack(expected, axis=1)).max():.1e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=["tabicl", "tabpfn"])
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--queries", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_path = Path(directory) / "random.ckpt"
        torch.save(create_checkpoint(arguments.package), checkpoint_path)
        run_benchmark(arguments.package, checkpoint_path, arguments.rows, arguments.queries)
