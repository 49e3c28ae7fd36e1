"""Training on a device: its gradients, its steps, what it learns, and how long it takes."""

import copy
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from conformal.calibration import calibrate
from conformal.plus import compute_plus_endpoints
from conformal.quantile import QuantileLevel
from icl import checkpoint
from icl.gpu_check.measurement import Measurement
from icl.gpu_check.prompting import FOLDS, ROW_COUNT, predict_folds, sample_datasets
from icl.networks import Network
from icl.priors import Batch
from icl.training import Job, train
from icl.training.step import Step

CPU = torch.device("cpu")
PAPER_ALPHA = 0.06
LEARNING_JOB = Job("gpt2", "sinusoid", recipe={"steps": 600})


class Goal(NamedTuple):
    """A model to train, with the seconds it may take on an H100 and the paper's width."""

    job: Job
    seconds: float
    width: float


GOALS = [
    Goal(Job("gpt2", "sinusoid", 1, recipe={"steps": 4000, "batch": 32}), 60, 0.73),
    Goal(
        Job(
            "gpt2",
            "linear",
            20,
            network={"size": "standard"},
            recipe={"steps": 20_000, "batch": 64, "learning_rate": 1e-3},
        ),
        300,
        0.72,
    ),
]


def check_gradients(device: torch.device) -> Iterator[Measurement]:
    """The default recipe's gradient of each hidden matrix, against float32 on the CPU.

    The weights are trained ones: at the start, attention adds too little to the gradient.
    """
    parts = Job("gpt2", "relu").resolve()
    trained = checkpoint.load(checkpoint.locate("gpt2-sinusoid-1d"))[0].requires_grad_()
    batch = parts.prior.sample(8, 41, torch.Generator().manual_seed(0))
    gradients = []
    for target, recipe in (
        (CPU, dataclasses.replace(parts.recipe, bfloat16=False)),
        (device, parts.recipe),
    ):
        network = copy.deepcopy(trained).to(target)
        loss = Step(network, recipe).compute_loss(_move_batch(batch, target), 40)
        gradients.append([g.cpu() for g in torch.autograd.grad(loss, network.hidden_matrices())])
    pairs = zip(*gradients, strict=True)
    cosine = torch.stack([F.cosine_similarity(a.flatten(), b.flatten(), 0) for a, b in pairs]).min()
    yield Measurement("gpt2, default recipe: least gradient cosine", cosine.item(), minimum=0.95)


def check_steps(device: torch.device) -> Iterator[Measurement]:
    """The same float32 steps on both devices. On CUDA, gpt2 alternates between two graphs."""
    for architecture in ("gpt2", "set"):
        recipe = {"bfloat16": False, "contexts": "full"}
        parts = Job(architecture, network={"layers": 2}, recipe=recipe).resolve()
        initial, losses = parts.network(parts.config), []
        for target in (CPU, device):
            step = Step(copy.deepcopy(initial).to(target), parts.recipe)
            generator = torch.Generator().manual_seed(0)
            for context in (10, 10, 20, 20, 10, 20):
                batch = parts.prior.sample(8, context + parts.recipe.queries, generator)
                losses.append(step(_move_batch(batch, target), context, 1e-3).item())
        difference = np.abs(np.divide(*np.split(np.array(losses), 2)) - 1).max()
        yield Measurement(
            f"{architecture}: relative difference of training losses", difference, 1e-2
        )


def check_learning(device: torch.device, job: Job = LEARNING_JOB) -> Iterator[Measurement]:
    """A short run by the default recipe must end as well as the same run in float32."""
    reference = dataclasses.replace(job, recipe=job.recipe | {"bfloat16": False})
    result, expected = (
        _train_job(variant, device)[1]["validation"] for variant in (job, reference)
    )
    name = "gpt2, default recipe: error over that of"
    yield Measurement(f"{name} float32 training", result["error_q90"] / expected["error_q90"], 1.2)
    yield Measurement(f"{name} a constant", result["constant_ratio"], 0.5)


def check_goal(goal: Goal, device: torch.device, dataset_count: int = 200) -> Iterator[Measurement]:
    parts = goal.job.resolve()
    name = f"{goal.job.dim}-D {goal.job.prior}, {parts.config.layers} layers"
    network, metadata = _train_job(goal.job, device)
    yield Measurement(f"{name}: seconds of training", metadata["seconds"], goal.seconds)
    widths = []
    for data in sample_datasets(parts.prior, dataset_count):
        held_out, query = predict_folds(network, data)
        calibration = calibrate(FOLDS, data.y, held_out)
        widths.append(
            np.ptp(
                compute_plus_endpoints(
                    calibration, query, QuantileLevel.of(PAPER_ALPHA, ROW_COUNT)
                ),
                0,
            )
        )
    yield Measurement(f"{name}: mean width", float(np.mean(widths)), 1.03 * goal.width)


def _train_job(job: Job, device: torch.device) -> tuple[Network, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as directory:
        train(job, directory, str(device))
        network, metadata = checkpoint.load(Path(directory))
    return network.to(device), metadata


def _move_batch(batch: Batch, device: torch.device) -> Batch:
    return Batch(*(part.to(device) for part in batch))
