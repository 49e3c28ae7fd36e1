import pytest
import torch

from conformal.errors import InputError
from icl.priors import FUNCTION_CLASSES, make_prior

# E g(x)^2, from the definitions: E x^2, E x^4, E x^6, 2 E relu(z)^2, and 1.5^2 E sin^2.
POWER = {"linear": 1, "quadratic": 3, "cubic": 15, "relu": 1, "sinusoid": 2.25 * 0.4786}


@pytest.mark.parametrize("dim", [1, 20])
@pytest.mark.parametrize("name", FUNCTION_CLASSES)
def test_signal_and_noise_have_their_stated_sizes(name, dim):
    x, y, signal = make_prior(name, dim).sample(6000, 20, torch.Generator().manual_seed(0))
    assert x.shape == (6000, 20, dim)
    assert (y - signal).std() == pytest.approx(0.15, rel=0.02)
    assert signal.square().mean() == pytest.approx(POWER[name], rel=0.12)


@pytest.mark.parametrize("name", FUNCTION_CLASSES)
def test_an_instance_is_one_function_fixed_by_its_seed(name, rows):
    prior, X = make_prior(name, 3), rows[0]
    assert prior.instance(1)(X)[:5] == pytest.approx(prior.instance(1)(X[:5]))
    assert prior.instance(1)(X) != pytest.approx(prior.instance(2)(X))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sinusiod", {}, "Did you mean 'sinusoid'"),
        ("linear", {"nois": 1}, "Did you mean 'noise'"),
        ("linear", {"noise": -1}, "noise must be"),
        ("relu", {"hidden": "many"}, "takes int"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        make_prior(name, 1, **options)
