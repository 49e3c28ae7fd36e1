import json
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import safetensors
import torch
from safetensors.torch import load_file

from conformal.errors import InputError
from icl import checkpoint
from icl.networks.least_squares import _Inverse
from icl.priors import Batch
from icl.training import Job, TrainingConfig, UntrainedModelWarning, train, trainer
from icl.training.optimizer import Optimizer
from icl.training.sampling import create_sampler

SMALL = {"width": 32, "layers": 2, "max_context": 12}
pytestmark = pytest.mark.filterwarnings("ignore::icl.training.UntrainedModelWarning")


class Killed(Exception):
    pass


@pytest.mark.parametrize("architecture", ["gpt2", "set"])
def test_a_resumed_run_ends_with_the_same_weights(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    job = Job(architecture, "quadratic", 4, network=SMALL, recipe={"steps": 12})
    whole = train(job, tmp_path / "whole", "cpu")

    def die(step, figures):
        if step == 7:
            raise Killed

    with pytest.raises(Killed):
        train(job, tmp_path / "broken", "cpu", die)
    steps = []
    resumed = train(job, tmp_path / "broken", "cpu", lambda step, _: steps.append(step))
    assert steps == [8, 9, 10, 11, 12]
    assert (resumed["sha256"], resumed["history"]) == (whole["sha256"], whole["history"])
    assert {f.name for f in (tmp_path / "broken").iterdir()} == {"model.json", "model.safetensors"}


def test_gpt2_learns_in_context(tmp_path):
    recipe = {"steps": 300, "batch": 32, "learning_rate": 0.01}
    with warnings.catch_warnings(action="error", category=UntrainedModelWarning):
        metadata = train(Job("gpt2", "linear", network=SMALL, recipe=recipe), tmp_path, "cpu")
    # Ignoring the context gives a ratio above 6.
    assert metadata["validation"]["error_ratio"] < 2


def test_a_run_no_better_than_a_constant_warns_each_time(tmp_path):
    for _ in range(2):
        with pytest.warns(UntrainedModelWarning, match="no better than a constant prediction"):
            train(Job("gpt2", dim=5, network=SMALL, recipe={"steps": 1}), tmp_path, "cpu")


def rewrite_as_version_1(directory, device):
    metadata = json.loads((directory / "model.json").read_text()) | {"device": device}
    for key in ("trainer", "curriculum", "warning"):
        metadata.pop(key, None)
    for key in ("momentum", "weight_decay", "position_power", "decay_start", "compile"):
        del metadata["recipe"][key]
    (directory / "model.json").write_text(json.dumps(metadata))
    return metadata


@pytest.mark.parametrize(
    ("device", "bfloat16", "is_faulty"),
    [
        ("NVIDIA H200", True, True),
        ("NVIDIA H100 80GB HBM3", True, True),
        ("NVIDIA GB200", True, True),
        ("NVIDIA H200", False, False),
        ("NVIDIA A100-SXM4-80GB", True, False),
        ("cpu", True, False),
    ],
)
def test_only_checkpoints_with_faulty_gradients_are_not_reused(
    device, bfloat16, is_faulty, tmp_path
):
    job = Job("gpt2", network=SMALL, recipe={"steps": 1, "bfloat16": bfloat16})
    assert not checkpoint.has_faulty_gradients(train(job, tmp_path, "cpu") | {"device": device})
    metadata = rewrite_as_version_1(tmp_path, device)
    if is_faulty:
        with pytest.warns(UserWarning, match="wrong attention gradients"):
            assert checkpoint.load(tmp_path)[1] == metadata
            with pytest.raises(InputError, match="Train it again into an empty directory"):
                train(job, tmp_path, "cpu")
    else:
        assert train(job, tmp_path, "cpu") == metadata


def test_progress_that_may_have_faulty_gradients_is_not_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    job, path = Job("gpt2", network=SMALL, recipe={"steps": 3}), tmp_path / trainer.PROGRESS
    with pytest.raises(Killed):
        train(job, tmp_path, "cpu", mock.Mock(side_effect=[None, Killed]))
    with safetensors.safe_open(path, "pt") as file:
        record = json.loads(file.metadata()["record"])
    version_1 = {key: record[key] for key in record.keys() - {"trainer", "device", "curriculum"}}
    checkpoint.write_tensors(load_file(path), path, {"record": json.dumps(version_1)})
    train(job, tmp_path, "cpu", report := mock.Mock())
    assert [call.args[0] for call in report.call_args_list] == [1, 2, 3]


def run_curriculum(compute_loss):
    """The step at which each of 7 columns is added. The deadlines are 100 steps apart."""
    sampler = create_sampler(
        Job("gpt2", dim=7, recipe={"steps": 1000}).resolve(), 0, torch.device("cpu")
    )
    for step in range(10, 1001, 10):
        used_columns = sampler.sample(step - 1)[0].x.abs().amax((0, 1)) > 0
        assert used_columns.tolist() == [i < sampler.column_count for i in range(7)]
        steps_in_stage = step - sampler.state["column_steps"][-1]
        sampler.record_loss(step, compute_loss(sampler.column_count, steps_in_stage))
    assert sampler.sample(999)[1] == 101
    return sampler.state["column_steps"]


@pytest.mark.parametrize("scale", [0.01, 50])
def test_a_column_is_added_once_the_loss_is_low_again(scale):
    steps = run_curriculum(lambda _, steps_in_stage: scale * (1 + (steps_in_stage < 30)))
    assert steps == [0, 100, 130, 160, 190, 220, 250]


def test_a_loss_that_stays_high_adds_columns_at_their_deadlines():
    assert run_curriculum(lambda column_count, _: column_count) == list(range(0, 601, 100))


def test_training_starts_from_the_initial_models_weights(tmp_path):
    recipe = {"steps": 1, "learning_rate": 1e-9}
    job = Job("set", "relu", initial_model="set-linear-1d", recipe=recipe)
    train(job, tmp_path, "cpu")
    expected = checkpoint.load(checkpoint.locate("set-linear-1d"))[0].state_dict()
    torch.testing.assert_close(checkpoint.load(tmp_path)[0].state_dict(), expected)
    with pytest.raises(InputError, match="another initial_weights"):
        train(Job("set", "relu", initial_model="set-cubic-1d", recipe=recipe), tmp_path, "cpu")


def test_the_learning_rate_holds_until_decay_start():
    config = TrainingConfig(steps=1000, learning_rate=0.5, decay_start=0.6)
    rates = [config.rate(step) for step in (9, 19, 600, 800, 1000)]
    assert rates == pytest.approx([0.25, 0.5, 0.5, 0.25, 0])


def test_position_power_weighs_later_rows_more():
    signal = torch.tensor([[1.0, 2.0, 3.0]])
    config = TrainingConfig(objective="squared", position_power=2)
    loss = config.loss(torch.zeros(1, 3), Batch(signal[..., None], signal, signal))
    assert loss.item() == pytest.approx((1 * 1 + 4 * 4 + 9 * 9) / (1 + 4 + 9))


def test_another_model_is_never_overwritten(tmp_path):
    first = train(Job(network=SMALL, recipe={"steps": 1}), tmp_path, "cpu")
    with pytest.raises(InputError, match="another recipe"):
        train(Job(network=SMALL, recipe={"steps": 2}), tmp_path, "cpu")
    assert checkpoint.load(tmp_path)[1] == first


def test_the_paper_s_recipe_and_sizes_are_selectable(tmp_path):
    parts = Job("gpt2", dim=20, network={"size": "standard"}, recipe={"name": "paper"}).resolve()
    assert (parts.config.width, parts.config.layers, parts.config.heads) == (256, 12, 8)
    recipe = parts.recipe
    assert (recipe.steps, recipe.batch, recipe.optimizer) == (500_000, 64, "adam")
    assert {recipe.rate(step) for step in (0, 1000, 499_999)} == {1e-4}
    job = Job("gpt2", network=SMALL, recipe={"name": "paper", "steps": 2})
    assert train(job, tmp_path, "cpu")["step"] == 2


@pytest.mark.parametrize(("weight_decay", "momentum"), [(0, 0.9), (5, 0.5)])
def test_batched_muon_equals_torch_s(weight_decay, momentum, random_network):
    ours, theirs = (random_network("set").requires_grad_() for _ in range(2))
    before = [matrix.clone() for matrix in ours.hidden_matrices()]
    settings = {"clip": 0, "weight_decay": weight_decay, "momentum": momentum}
    optimizer = Optimizer(ours, Job(recipe=settings).resolve().recipe, torch.float32)
    reference = torch.optim.Muon(
        theirs.hidden_matrices(), 3e-3, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        slopes = [torch.randn_like(matrix) for matrix in before]
        optimizer.step(
            sum((m * s).sum() for m, s in zip(ours.hidden_matrices(), slopes, strict=True))
        )
        for matrix, slope in zip(theirs.hidden_matrices(), slopes, strict=True):
            matrix.grad = slope
        reference.step()
    for start, a, b in zip(before, ours.hidden_matrices(), theirs.hidden_matrices(), strict=True):
        # torch orthogonalises in bfloat16.
        assert (a - b).norm() < 0.06 * (b - start).norm()


def test_the_inverse_s_gradient():
    root = torch.randn(4, 6, dtype=torch.float64, generator=torch.Generator(), requires_grad=True)
    assert torch.autograd.gradcheck(lambda r: _Inverse.apply(r @ r.T), root)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job("gpt"), "Did you mean 'gpt2'"),
        (Job(dim=2, initial_model="set-linear-1d"), "is a set network with {'dim': 1"),
        (Job("gpt2", initial_model="set-linear-1d"), "is a set network"),
        (Job(initial_model="set-linear"), "Did you mean 'set-linear-1d'"),
        (Job(dim=0), "dim must be"),
        (Job(network={"width": 7}), "multiple of heads"),
        (Job(recipe={"step": 5}), "Did you mean 'steps'"),
        (Job(recipe={"learning_rate": 0}), "learning_rate must"),
        (Job("gpt2", network={"size": "huge"}), "GPT-2 size"),
    ],
)
def test_an_impossible_job_is_refused_before_anything_is_written(job, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(job, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_asking_for_a_missing_gpu(tmp_path):
    with pytest.raises(InputError, match=r"finds \d+ CUDA GPUs"):
        train(Job(), tmp_path, "cuda:99")


def test_the_library_trains_and_predicts_without_the_platform(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["prefect", "mlflow", "pydantic", "tasks", "flows"]))
from conformal import ConformalRegressor
from icl import InContextRegressor
from icl.training import Job, train
train(Job(recipe={{"steps": 1}}), {str(tmp_path)!r})
model = ConformalRegressor(InContextRegressor({str(tmp_path)!r}))
print(model.fit([[i] for i in range(9)], range(9)).predict_interval([[1]]).lower.shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1,)\n"
