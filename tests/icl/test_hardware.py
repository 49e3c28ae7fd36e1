"""The choice of a matrix-product route, and the default for torch's threads."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

from icl import InContextRegressor, products
from icl.networks import gpt2

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@needs_onednn
@pytest.mark.parametrize("route", ["blas", "onednn"])
@torch.no_grad()
def test_each_route_equals_float64(route, monkeypatch):
    monkeypatch.setattr(products, "choose_route", lambda: route)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, residual = (
        torch.randn(shape, generator=generator)
        for shape in ((3, 1400, 8), (70, 8), 70, (3, 1400, 70))
    )
    x[0, :2] *= 1e4
    linear = F.linear(x.double(), weight.double(), bias.double())
    cases = [("none", linear), ("relu", linear.relu()), (residual, linear + residual)]
    for then, expected in [*cases, ("gelu", F.gelu(linear, approximate="tanh"))]:
        for layout in (weight, products.pack_weight(weight)):
            actual = products.apply_linear(x, layout, bias, then)
            assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


@needs_onednn
@pytest.mark.parametrize("name", ["gpt2-linear-1d", "set-linear-1d", "table"])
def test_routes_give_the_same_predictions(name, monkeypatch):
    X, results = np.random.default_rng(0).normal(size=(30, 1)), []
    for route in ("blas", "onednn"):
        monkeypatch.setattr(products, "choose_route", lambda route=route: route)
        gpt2._fold.cache_clear()
        results.append(InContextRegressor(name, "cpu").fit(X[:20], X[:20, 0]).predict(X[20:]))
    gpt2._fold.cache_clear()
    assert_allclose(*results, atol=1e-5)


@needs_onednn
@pytest.mark.parametrize(("blas_seconds", "route"), [(0.5, "blas"), (1.1, "blas"), (2, "onednn")])
def test_onednn_is_chosen_only_if_clearly_faster(blas_seconds, route, monkeypatch):
    clock = itertools.cycle([0, blas_seconds, 0, 1])
    monkeypatch.setattr(products.time, "thread_time", lambda: next(clock))
    assert products._measure_route.__wrapped__() == route


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_spinning_is_limited_unless_the_user_has_chosen(variables, expected):
    environment = {k: v for k, v in os.environ.items() if "OMP_" not in k} | variables
    code = "import icl, os; print(os.environ.get('GOMP_SPINCOUNT'))"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == expected
