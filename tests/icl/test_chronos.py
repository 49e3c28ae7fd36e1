"""Forecasting with prompted models: a small random Chronos-2, and a shipped in-context model."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from conformal import ConformalForecaster, load_model
from conformal.errors import InputError
from icl import Chronos2, InContextRegressor

Y = 50 + 5 * np.sin(np.arange(90) * 2 * np.pi / 7) + np.random.default_rng(0).normal(size=90)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    chronos2 = pytest.importorskip("chronos.chronos2")
    settings = {
        "context_length": 64,
        "use_reg_token": True,
        "quantiles": [k / 10 for k in range(1, 10)],
    }
    settings |= dict.fromkeys(["input_patch_size", "input_patch_stride", "output_patch_size"], 8)
    config = chronos2.Chronos2CoreConfig(
        d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, chronos_config=settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        chronos2.Chronos2Model(config).save_pretrained(directory := tmp_path_factory.mktemp("net"))
    return str(directory)


def test_contexts_are_independent_and_keep_precision_on_a_high_level(checkpoint):
    model = Chronos2(checkpoint, device="cpu")
    contexts = [Y[:30], np.r_[Y[:20], np.nan, Y[21:50]], np.full(10, 3.0)]
    together = model.predict_series(contexts, 3)
    for index, context in enumerate(contexts):
        alone = model.predict_series([context + 1e10], 3)
        assert_allclose(alone.mean[0] - 1e10, together.mean[index], atol=1e-3)
        assert_allclose(alone.scale[0], together.scale[index], atol=1e-3)


@pytest.mark.parametrize("linear_weight", [0, 0.5])
def test_forecast_is_an_average_and_survives_saving(checkpoint, linear_weight, tmp_path):
    model = Chronos2(checkpoint, 32, 4, linear_weight, "cpu")
    forecaster = ConformalForecaster(model, horizon=2, season=7).fit(Y[:80])
    forecaster.save_model(tmp_path / "model")
    loaded = load_model(tmp_path / "model", trusted=["icl.pretrained.chronos.Chronos2"])
    own = model.predict_series([Y[-32:]], 2).mean[0]
    linear = ConformalForecaster(horizon=2, season=7).fit(Y).predict()
    means = loaded.update(Y[80:]).predict()
    assert_allclose(means, forecaster.update(Y[80:]).predict(), 1e-6)
    weights = (means - own) / (linear - own)
    # The linear model is more accurate than a random network.
    assert ((weights > 0.5) & (weights < 1.001) if linear_weight else abs(weights) < 1e-3).all()


def test_unreadable_checkpoint_is_named(checkpoint, tmp_path):
    with pytest.raises(InputError, match="Cannot load the Chronos-2 model"):
        ConformalForecaster(Chronos2(tmp_path)).fit(Y)


def test_in_context_model_gets_a_new_prompt_at_each_update():
    forecaster = ConformalForecaster(InContextRegressor("kernel", "cpu"), season=7).fit(Y[:88])
    previous = forecaster.stream_.fit
    intervals = forecaster.update(Y[88]).predict_interval()
    assert forecaster.stream_.fit is not previous
    assert abs(forecaster.predict()[0] - (50 + 5 * np.sin(89 * 2 * np.pi / 7))) < 2.5
    assert intervals.upper[0] - intervals.lower[0] < 8
