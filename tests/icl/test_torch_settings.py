"""torch's global settings change no result, and are left as they were."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformal import ConformalRegressor
from icl import BatchedMLP, InContextRegressor, regressor
from icl.bayes import BayesPredictor
from icl.priors import make_prior
from icl.torch_settings import use_default_settings
from icl.training import Job, train


@contextmanager
def set_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def set_matmul_precision(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


SETTINGS = {
    "float64": lambda: set_default_dtype(torch.float64),
    "bfloat16": lambda: set_default_dtype(torch.bfloat16),
    "autocast": lambda: torch.autocast("cpu"),
    "matmul precision": lambda: set_matmul_precision("medium"),
    "default device": lambda: torch.device("meta"),
    "attention backend": lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
    "inference mode": torch.inference_mode,
}
LEARNERS = {
    **{
        name: InContextRegressor(name, "cpu") for name in ("gpt2-relu-1d", "set-relu-1d", "tabular")
    },
    "mlp": BatchedMLP(8, 5, device="cpu"),
    "bayes": BayesPredictor(make_prior("sinusoid", 1)),
}


def read_settings():
    return (
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.get_float32_matmul_precision(),
        torch.get_default_device(),
        torch.backends.cuda.flash_sdp_enabled(),
    )


@pytest.mark.parametrize("name", LEARNERS)
def test_intervals_ignore_global_settings(name, rows):
    X, y, queries = rows

    def compute_results():
        regressor._load.cache_clear()
        model = ConformalRegressor(LEARNERS[name], random_state=0).fit(X[:12, :1], y[:12])
        intervals = model.predict_interval(queries[:, :1], 0.2)
        return np.stack([intervals.lower, intervals.upper, model.predict(queries[:, :1])])

    expected = compute_results()
    for title, apply_setting in SETTINGS.items():
        with apply_setting():
            before = read_settings()
            assert_array_equal(compute_results(), expected, err_msg=title)
            assert read_settings() == before
    assert_array_equal(compute_results(), expected)


@pytest.mark.filterwarnings("ignore::icl.training.UntrainedModelWarning")
@pytest.mark.parametrize("architecture", ["gpt2", "set"])
def test_training_ignores_global_settings(architecture, tmp_path):
    job = Job(
        architecture, network={"width": 16, "layers": 1, "max_context": 6}, recipe={"steps": 2}
    )
    expected = train(job, tmp_path / "expected", "cpu")["sha256"]
    for title, apply_setting in (SETTINGS | {"no_grad": torch.no_grad}).items():
        with apply_setting():
            assert train(job, tmp_path / title, "cpu")["sha256"] == expected, title


def test_tf32_is_off_inside_and_restored_through_either_interface():
    matmul = torch.backends.cuda.matmul
    with set_matmul_precision("high"):
        with use_default_settings():
            with use_default_settings():
                pass
            assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "ieee")
        assert (matmul.allow_tf32, matmul.fp32_precision) == (True, "tf32")
    with set_matmul_precision("highest"):
        matmul.fp32_precision = "tf32"
        with pytest.raises(KeyError), use_default_settings():
            assert matmul.fp32_precision == "ieee"
            raise KeyError
        assert matmul.fp32_precision == "tf32"


def test_an_inherited_matmul_precision_stays_inherited():
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"):
        with use_default_settings():
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision == "none"
