"""A deliberately wrong baseline, which reproduces the paper's impossible J+ coverage."""

from collections.abc import Callable

from icl.mlp import BatchedMLP, Networks


class CarriedMLP(BatchedMLP):
    """One network that goes on training from fold to fold, and so has seen every held-out row."""

    def get_batch_size(self) -> int:
        return 1  # A batch of data sets would bypass `_train_all`.

    def _train_all(self, networks: Networks, n_rows: int, train: Callable[[slice], None]) -> None:
        for model in range(len(networks.inner)):
            for weights in networks:
                weights[model] = weights[max(model - 1, 0)]
            train(slice(model, model + 1))
