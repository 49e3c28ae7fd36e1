"""The training loop: fresh data at every step, and progress that survives a kill."""

import dataclasses
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from tqdm import tqdm

from conformal.errors import InputError
from icl import checkpoint
from icl.devices import pick_device
from icl.metadata import METADATA
from icl.torch_settings import enable_gradients, use_default_settings
from icl.training.job import Job, read_identity
from icl.training.sampling import Sampler, create_sampler
from icl.training.step import Step
from icl.training.validation import UntrainedModelWarning, describe_failure, validate

Report = Callable[[int, dict[str, float]], None]
PROGRESS = "progress.safetensors"
SAVE_SECONDS = 10.0
CURVE_POINTS = 50
WINDOWS_PER_POINT = 8
"""The host reads the loss once a window, for the curriculum and the progress bar."""
MAX_WINDOW_STEPS = 100


class DivergenceError(RuntimeError):
    """The training loss is no longer finite."""


@use_default_settings()
@enable_gradients()
def train(
    job: Job,
    folder: str | Path,
    device: str = "auto",
    report: Report | None = None,
    command: str | None = None,
) -> dict[str, Any]:
    """Train into the checkpoint directory `folder`, resuming what it holds; return the metadata.

    A step depends only on the seed, its index and the saved state, so on one machine a resumed
    run ends with the same weights as an uninterrupted one.
    """
    directory, identity, torch_device = Path(folder), job.identity(), pick_device(device)
    if (directory / METADATA).exists():
        _, metadata = checkpoint.load(directory)
        _check_identity(metadata, identity | job.describe_code(), directory)
        if checkpoint.has_faulty_gradients(metadata):
            raise InputError(f"{directory} {checkpoint.FAULTY_GRADIENTS}")
    else:
        directory.mkdir(parents=True, exist_ok=True)
        metadata = _train_network(job, directory, torch_device, report, command)
    if message := metadata.get("warning"):
        warnings.warn(message, UntrainedModelWarning, stacklevel=4)
    return metadata


@use_default_settings()
@enable_gradients()
def estimate_seconds(job: Job, device: str) -> float:
    """How long `train` would take, scaled up from steps spread over its schedule."""
    parts, torch_device = job.resolve(), pick_device(device)
    recipe = parts.recipe
    small_recipe = dataclasses.replace(recipe, batch=min(recipe.batch, 8))
    step = Step(job.create_network().to(torch_device), recipe)
    sampler = create_sampler(parts._replace(recipe=small_recipe), job.seed, torch_device)
    probe_count = 1 if recipe.contexts == "full" else 10
    seconds = []
    for index in np.linspace(0, recipe.steps, 2 * probe_count + 1, dtype=int)[1::2].tolist():
        sampler.record_loss(index, 0.0)
        batch, context = sampler.sample(index)
        step(batch, context, 0).item()  # A new shape is slow the first time.
        start = time.perf_counter()
        step(batch, context, 0).item()
        seconds.append(time.perf_counter() - start)
    return sum(seconds) / probe_count * recipe.steps * recipe.batch / small_recipe.batch


def _train_network(
    job: Job, directory: Path, device: torch.device, report: Report | None, command: str | None
) -> dict[str, Any]:
    parts, network = job.resolve(), job.create_network().to(device)
    step, sampler = Step(network, parts.recipe), create_sampler(parts, job.seed, device)
    record: dict[str, Any] = (
        job.identity()
        | job.describe_code()
        | {
            "trainer": checkpoint.TRAINER_VERSION,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "step": 0,
            "seconds": 0.0,
            "history": [],
            "curriculum": sampler.state,
        }
    )
    _resume(step, record, directory / PROGRESS)
    sampler.state = record["curriculum"]
    _run_steps(step, sampler, record, directory / PROGRESS, report)
    for matrix in network.hidden_matrices() if parts.recipe.half_storage else []:
        matrix.data = matrix.data.half().float()
    record |= {
        "validation": validate(network, parts.prior, dataset_count=256),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "command": command or job.command(),
    }
    if message := describe_failure(record["validation"]):
        record["warning"] = message
    metadata = checkpoint.save(network, record, directory)
    (directory / PROGRESS).unlink(missing_ok=True)
    return metadata


def _run_steps(
    step: Step, sampler: Sampler, record: dict[str, Any], path: Path, report: Report | None
) -> None:
    step_count = step.recipe.steps
    window = min(MAX_WINDOW_STEPS, math.ceil(step_count / (CURVE_POINTS * WINDOWS_PER_POINT)))
    point_interval = window * math.ceil(step_count / (CURVE_POINTS * window))
    last_save = time.perf_counter()
    title = f"Training {record['architecture']} on {record['prior']['name']}"
    with tqdm(desc=title, total=step_count, initial=record["step"], disable=None) as bar:
        while (start := record["step"]) < step_count:
            stop = record["step"] = min(step_count, (start // window + 1) * window)
            metrics = {"loss": _run_window(step, sampler, range(start, stop))}
            sampler.record_loss(stop, metrics["loss"])
            if stop % (10 * point_interval) == 0:
                metrics |= validate(step.network, sampler.parts.prior, dataset_count=32)
            if is_point := stop % point_interval == 0 or stop == step_count:
                record["history"].append({"step": stop, **metrics})
            bar.set_postfix(metrics, refresh=False)
            bar.update(stop - start)
            if (elapsed := time.perf_counter() - last_save) > SAVE_SECONDS:
                last_save, record["seconds"] = last_save + elapsed, record["seconds"] + elapsed
                state = {str(i): tensor for i, tensor in enumerate(step.optimizer.state())}
                checkpoint.write_tensors(state, path, {"record": json.dumps(record)})
            if report and is_point:
                report(stop, metrics)
    record["seconds"] += time.perf_counter() - last_save


def _run_window(step: Step, sampler: Sampler, indices: range) -> float:
    """The mean loss. Reading it is the only host synchronization."""
    losses = [step(*sampler.sample(index), step.recipe.rate(index)) for index in indices]
    if not math.isfinite(loss := torch.stack(losses).mean().item()):
        raise DivergenceError(
            f"Training diverged by step {indices.stop}. Lower recipe.learning_rate."
        )
    return loss


def _resume(step: Step, record: dict[str, Any], path: Path) -> None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            saved = json.loads(file.metadata()["record"])
            _check_identity(saved, record, path.parent)
            if checkpoint.has_faulty_gradients(saved):
                return
            for index, tensor in enumerate(step.optimizer.state()):
                tensor.copy_(file.get_tensor(str(index)))
    except (FileNotFoundError, safetensors.SafetensorError):
        return  # Nothing usable was saved, and starting over gives the same result.
    record |= {key: saved[key] for key in saved.keys() - {*checkpoint.IDENTITY, "device"}}


def _check_identity(metadata: dict[str, Any], expected: dict[str, Any], directory: Path) -> None:
    identity, current = read_identity(metadata), read_identity(expected)
    differing = [key for key in current if identity[key] != current[key]]
    if not differing and "prior_sample" in metadata:
        # Another processor may round differently.
        if not np.allclose(metadata["prior_sample"], expected["prior_sample"], rtol=1e-4):
            differing.append("version of the prior's code")
        if metadata["architecture_source"] != expected["architecture_source"]:
            differing.append("version of the architecture's code")
    if differing:
        raise InputError(
            f"{directory} holds a model with another {' and '.join(differing)}. "
            "Choose another directory, or delete that one."
        )
