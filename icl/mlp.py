"""The ICJ+ paper's retrained baseline: a ReLU network with one hidden layer, for every subset."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conformal.arrays import Floats
from conformal.batch import Dataset, DatasetPrediction
from conformal.learner import Ensemble, Prediction
from conformal.subsets import Subsets
from conformal.validation import check_integer, check_positive
from icl.devices import copy_to_device, pick_device
from icl.estimator import GPU_BATCH_SIZE, SubsetRegressor
from icl.products import apply_linear
from icl.threads import parallel_map

ACTIVATIONS = {"cpu": 2**19, "cuda": 2**28}
"""Hidden activations held at once: what stays in one core's cache, or what fills a GPU."""
ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class BatchedMLP(SubsetRegressor):
    """Full-batch Adam on the squared error, with the networks of many subsets trained together.

    Every subset's network starts afresh, from weights that depend on the seed alone. Neither x nor
    y is scaled, as in the paper.
    """

    is_refitted_on_load = False

    def __init__(
        self,
        hidden: int = 512,
        steps: int = 1000,
        learning_rate: float = 1e-3,
        device: str = "auto",
    ) -> None:
        self.hidden = hidden
        self.steps = steps
        self.learning_rate = learning_rate
        self.device = device

    def check(self, n_rows: int, n_columns: int) -> None:
        """Refuse impossible settings before any long work."""
        check_integer("hidden", self.hidden)
        check_integer("steps", self.steps)
        check_positive("learning_rate", self.learning_rate)
        pick_device(self.device)

    def get_batch_size(self) -> int:
        return 1 if pick_device(self.device).type == "cpu" else GPU_BATCH_SIZE

    @torch.no_grad()
    def _fit_floats(self, X: Floats, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        self.check(*X.shape)
        device = pick_device(self.device)
        x, labels = _with_ones(X, device), copy_to_device(y.astype(np.float32), device)
        networks = self._create_networks(X.shape[1], [seed], subsets.n_models, device)
        held_out: dict[int, Prediction] = {}

        def train(group: slice) -> None:
            models = range(subsets.n_models)[group]
            row_weights = copy_to_device(_compute_row_weights(subsets, models), device)
            part = Networks(*(p[group] for p in networks))
            _train(part, x, labels, row_weights, self.steps, self.learning_rate)
            fitted = part.forward(x)[1][:, 0].double().cpu().numpy()
            for model, means in zip(models, fitted, strict=True):
                held_out[model] = Prediction(means[subsets.unseen(model)])

        self._train_all(networks, len(x), train)
        pooled = subsets.pool(held_out[m] for m in range(subsets.n_models))
        return TrainedNetworks(networks, pooled, self.device)

    @torch.no_grad()
    def _predict_floats(
        self, datasets: Sequence[Dataset], subsets: Sequence[Subsets]
    ) -> list[DatasetPrediction]:
        self.check(*datasets[0].X.shape)
        device, model_count = (
            pick_device(self.device),
            max(dataset_subsets.n_models for dataset_subsets in subsets),
        )
        row_count = len(datasets[0].y) + len(datasets[0].queries)
        activation_count = model_count * self.hidden * row_count
        results = []
        for group in _groups(len(datasets), activation_count, device):
            if len(datasets[group]) > 1:
                results += self._train_datasets(datasets[group], subsets[group], device)
            else:  # This path also splits one data set's models and queries to bound the memory.
                (data,), (dataset_subsets,) = datasets[group], subsets[group]
                ensemble = self._fit_floats(data.X, data.y, dataset_subsets, data.seed)
                results += [DatasetPrediction(ensemble.held_out(), ensemble.predict(data.queries))]
        return results

    def _train_datasets(
        self, datasets: Sequence[Dataset], subsets: Sequence[Subsets], device: torch.device
    ) -> list[DatasetPrediction]:
        """Train M networks for each data set together. One with fewer subsets repeats some."""
        X, y, queries, seeds = (np.stack(field) for field in zip(*datasets, strict=True))
        model_count, row_count = (
            max(dataset_subsets.n_models for dataset_subsets in subsets),
            y.shape[1],
        )
        networks = self._create_networks(X.shape[2], seeds.tolist(), model_count, device)
        row_weights = np.concatenate(
            [_compute_row_weights(s, np.arange(model_count) % s.n_models) for s in subsets]
        )
        labels = y.astype(np.float32).repeat(model_count, axis=0)[:, None]
        targets, weights = (copy_to_device(array, device) for array in (labels, row_weights))
        _train(networks, _with_ones(X, device), targets, weights, self.steps, self.learning_rate)
        outputs = networks.forward(_with_ones(np.concatenate([X, queries], axis=1), device))[1]
        means = outputs.view(len(y), model_count, -1).double().cpu().numpy()
        return [
            DatasetPrediction(
                dataset_subsets.pool(
                    Prediction(mean[m, dataset_subsets.unseen(m)])
                    for m in range(dataset_subsets.n_models)
                ),
                Prediction(mean[: dataset_subsets.n_models, row_count:].T),
            )
            for dataset_subsets, mean in zip(subsets, means, strict=True)
        ]

    def _create_networks(
        self, column_count: int, seeds: list[int], copy_count: int, device: torch.device
    ) -> "Networks":
        """`copy_count` equal networks for each seed."""
        networks = [fresh_network(column_count, self.hidden, seed) for seed in seeds]
        stacks = (torch.cat(layer).numpy() for layer in zip(*networks, strict=True))
        return Networks(
            *(copy_to_device(s, device).repeat_interleave(copy_count, 0) for s in stacks)
        )

    def _train_all(self, networks: "Networks", n_rows: int, train: Callable[[slice], None]) -> None:
        device = networks.inner.device
        parallel_map(train, _groups(len(networks.inner), self.hidden * n_rows, device), device)


class Networks(NamedTuple):
    """M networks with H hidden units each."""

    inner: Tensor  # [M, H, P + 1]; the last column is the bias
    outer: Tensor  # [M, 1, H]
    offset: Tensor  # [M, 1, 1]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [N, P + 1] or [D, N, P + 1] -> the activations [M, H, N] and outputs [M, 1, N]."""
        hidden = _apply_layer(self.inner, x, "relu")
        return hidden, torch.baddbmm(self.offset, self.outer, hidden)


def fresh_network(columns: int, hidden: int, seed: int) -> Networks:
    """One network, drawn as torch draws a Linear layer."""
    generator = torch.Generator().manual_seed(seed)

    def draw(fan_in: int, *shape: int) -> Tensor:
        return (2 * torch.rand(1, *shape, generator=generator) - 1) * fan_in**-0.5  # type: ignore[no-any-return]

    return Networks(draw(columns, hidden, columns + 1), draw(hidden, 1, hidden), draw(hidden, 1, 1))


def _train(
    nets: Networks, x: Tensor, y: Tensor, row_weights: Tensor, steps: int, rate: float
) -> None:
    """Train in place. `row_weights` [M, 1, N] weighs each row in each network's loss.

    All networks run over all rows, so that a layer is one large product; a held-out row has weight
    zero and adds exactly nothing. With D the output's gradient on the active units, G = D x gives
    both layers' gradients: G times the outer weights, and G against the inner ones.
    """
    x_t, slope = x.mT.contiguous(), 2 * row_weights
    first, second = ([torch.zeros_like(p) for p in nets] for _ in range(2))
    count = x.new_zeros(())
    for _ in range(steps):
        hidden, out = nets.forward(x)
        error = out.sub_(y).mul_(slope)
        torch.ops.aten.threshold_backward.grad_input(error, hidden, 0, grad_input=hidden)
        moment = _apply_layer(hidden, x_t, "none")
        outer = torch.linalg.vecdot(moment, nets.inner).unsqueeze(1)
        gradients = [moment.mul_(nets.outer.mT), outer, error.sum(2, keepdim=True)]
        torch._fused_adam_(
            list(nets), gradients, first, second, [], [count.add_(1)] * 3, lr=rate, **ADAM
        )


class TrainedNetworks:
    def __init__(self, networks: Networks, held_out: Prediction, device: str) -> None:
        self.networks, self._held_out, self.device = networks, held_out, device

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"networks": [tensor.cpu().numpy() for tensor in self.networks]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        device = pick_device(state["device"])
        networks = Networks(*(torch.tensor(array, device=device) for array in state["networks"]))
        vars(self).update(state, networks=networks)

    def held_out(self) -> Prediction:
        return self._held_out

    @torch.no_grad()
    def predict(self, X: Floats) -> Prediction:
        n_models, hidden, _ = self.networks.inner.shape
        x = _with_ones(X, self.networks.inner.device)
        mean = x.new_empty(n_models, len(x))
        for queries in _groups(len(x), hidden, x.device):
            for group in _groups(n_models, hidden * len(x[queries]), x.device):
                part = Networks(*(p[group] for p in self.networks))
                mean[group, queries] = part.forward(x[queries])[1][:, 0]
        return Prediction(mean.T.double().cpu().numpy())


def _apply_layer(stack: Tensor, x: Tensor, activation: Literal["none", "relu"]) -> Tensor:
    """stack [M, H, A] times the transpose of x [B, A], or of x [D, B, A] in D runs of networks."""
    if x.ndim == 2:
        return apply_linear(stack, x, then=activation)
    result = (stack.view(len(x), -1, stack.shape[2]) @ x.mT).view(*stack.shape[:2], -1)
    return result.relu_() if activation == "relu" else result


def _compute_row_weights(subsets: Subsets, models: Iterable[int]) -> NDArray[np.float32]:
    """[M, 1, N]: the fraction of each model's subset that each row makes up."""
    counts = np.stack([np.bincount(subsets.seen(m), minlength=subsets.n_rows) for m in models])
    return np.asarray(counts / counts.sum(axis=1, keepdims=True), np.float32)[:, None]


def _groups(count: int, activations_each: int, device: torch.device) -> list[slice]:
    size = max(1, ACTIVATIONS[device.type] // activations_each)
    return [slice(start, start + size) for start in range(0, count, size)]


def _with_ones(X: Floats, device: torch.device) -> Tensor:
    padded = np.concatenate([X, np.ones((*X.shape[:-1], 1))], axis=-1)
    return copy_to_device(padded.astype(np.float32, order="C"), device)
