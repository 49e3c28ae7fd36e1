import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch import nn

from conformal import ConformalRegressor
from conformal.errors import InputError
from icl import InContextRegressor
from icl.training import Job, train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    train(Job(dim=3, network={"max_context": 23}, recipe={"steps": 1}), directory, "cpu")
    return directory


def edit_metadata(directory, **changes):
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(directory):
    data = bytearray((directory / "model.safetensors").read_bytes())
    data[-2] ^= 1
    (directory / "model.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda directory: (directory / "model.safetensors").write_bytes(b""),
        lambda directory: (directory / "model.safetensors").unlink(),
        lambda directory: (directory / "model.json").write_text('{"format'),
        lambda directory: (directory / "model.json").write_text("[]"),
        lambda directory: (directory / "model.json").unlink(),
        lambda directory: edit_metadata(directory, format=99),
        lambda directory: edit_metadata(directory, network={"dim": 3, "width": 8}),
    ],
)
def test_damage_is_one_clear_error(damage, trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "copy")
    InContextRegressor(directory).check(5, 1)
    damage(directory)
    with pytest.raises(InputError, match=r"damaged or unreadable: .*train it again"):
        InContextRegressor(directory).check(5, 1)


@pytest.mark.parametrize(("shape", "message"), [((24, 3), "24 rows"), ((9, 4), "4 columns")])
def test_a_table_too_large_for_the_checkpoint(shape, message, trained):
    X = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(InputError, match=f"Got {message}; this checkpoint takes at most"):
        ConformalRegressor(InContextRegressor(trained)).fit(X, X[:, 0])


def test_an_unknown_model_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'set-linear-1d'"):
        InContextRegressor("set-linear-1").check(5, 1)


@pytest.fixture
def garg_run(tmp_path):
    """A run directory as Garg et al. write it, and its network."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_positions=48, n_embd=16, n_layer=2, n_head=2)
    config.initializer_range = 0.3
    network = nn.Module()
    network._read_in, network._read_out = nn.Linear(3, 16), nn.Linear(16, 1)
    network._backbone = transformers.GPT2Model(config).eval()
    state = network.state_dict() | {
        "_backbone.h.0.attn.bias": torch.ones(1, 1, 48, 48),
        "_backbone.h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    torch.save({"model_state_dict": state, "train_step": 5}, tmp_path / "state.pt")
    model = "{family: gpt2, n_dims: 3, n_positions: 24, n_embd: 16, n_layer: 2, n_head: 2}"
    (tmp_path / "config.yaml").write_text(f"model: {model}\n")
    return tmp_path, network.requires_grad_(False)


def test_a_garg_run_predicts_as_its_own_network(garg_run, rows):
    (directory, network), (X, y, queries) = garg_run, rows
    prompt = [token for x, label in zip(X, y, strict=True) for token in (x, [label, 0, 0])]
    tokens = torch.tensor(np.array([[*prompt, query] for query in queries])).float()
    hidden = network._backbone(inputs_embeds=network._read_in(tokens)).last_hidden_state
    predicted = InContextRegressor(directory).fit(X, y).predict(queries)
    assert_allclose(predicted, network._read_out(hidden[:, -1])[:, 0], atol=1e-5)


def test_a_garg_run_is_limited_by_the_end_of_its_curriculum(garg_run, rows):
    directory, (X, y, queries) = garg_run[0], rows
    expected = InContextRegressor(directory).fit(X[:10], y[:10]).predict(queries)
    with (directory / "config.yaml").open("a") as config:
        config.write("training: {curriculum: {points: {start: 3, end: 11}}}\n")
    model = InContextRegressor(directory)
    assert_allclose(model.fit(X[:10], y[:10]).predict(queries), expected, atol=1e-6)
    with pytest.raises(InputError, match="Got 11 rows; this checkpoint takes at most 10"):
        model.fit(X[:11], y[:11])


def test_a_garg_run_cannot_run_code(garg_run):
    directory, marker = garg_run[0], garg_run[0] / "ran"

    class Touch:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"model_state_dict": Touch()}, directory / "state.pt")
    with pytest.raises(InputError, match="other than tensors"):
        InContextRegressor(directory).check(5, 1)
    assert not marker.exists()
