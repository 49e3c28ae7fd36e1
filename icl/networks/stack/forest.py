"""Forests whose splits come from the tuning rows, and whose leaf values come from all rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.tree import DecisionTreeRegressor

from conformal.arrays import Floats, Ints
from icl.networks.stack.features import Features


@dataclass(frozen=True)
class Partition:
    """The leaves of T trees."""

    trees: list[Any]

    @classmethod
    def fit(cls, features: Features, y: Floats, tree_count: int, **options: Any) -> Self:
        X, state, trees = _to_matrix(features), np.random.RandomState(0), []
        # Larger leaves keep the trees of a long table fast.
        options.setdefault("min_samples_leaf", 1 + len(y) // 2000)
        with config_context(skip_parameter_validation=True):
            for _ in range(tree_count):
                tree = DecisionTreeRegressor(random_state=state, **options)
                # The best splits are the same in every tree unless the rows differ.
                weights = state.poisson(size=len(y)) + 0.01 if tree.splitter == "best" else None
                trees.append(tree.fit(X, y, weights, check_input=False).tree_)
        return cls(trees)

    def find_leaves(self, features: Features) -> csr_array:
        """[N, nodes]: one indicator in each tree."""
        X, offsets = _to_matrix(features), np.cumsum([0, *(t.node_count for t in self.trees)])
        leaves = (np.column_stack([tree.apply(X) for tree in self.trees]) + offsets[:-1]).ravel()
        starts = np.arange(0, len(leaves) + 1, len(self.trees))
        return csr_array((np.ones(len(leaves)), leaves, starts), shape=(len(X), offsets[-1]))


class Forest:
    """The mean and the deviation of the targets that share a leaf with the query.

    Leaving a row out changes only its own leaves. Every leaf has a tuning row, so it is not empty
    even without two rows of the block.
    """

    def __init__(
        self, partition: Partition, features: Features, y: Floats, folds: Ints | None
    ) -> None:
        self.partition, self.folds = partition, folds
        leaves, powers = partition.find_leaves(features), np.stack([y, y**2])
        counts, sums = leaves.sum(axis=0), powers @ leaves
        # [3, nodes]: the reciprocal of each count without 0, 1 and 2 rows.
        self.inverses = 1 / np.maximum(counts - np.arange(3)[:, None], 1)
        self.means = sums[:, None] * self.inverses
        if folds is not None:
            self.leaves, self.powers = leaves[folds], powers[:, folds]
            self.changes = self._compute_changes(0)

    def predict_inner(self) -> Floats:
        _, one, two = self.inverses
        own = (self.leaves @ self.means[:, 1].T).T - self.powers * (self.leaves @ one)
        changes = self._apply_changes(self.leaves, self._compute_changes(1))
        changes += self.powers[..., None] * ((self.leaves * (one - two)) @ self.leaves.T).toarray()
        changes[:, *np.diag_indices(changes.shape[1])] = 0
        return self._summarize(own[..., None] + changes)

    def predict(self, features: Features) -> Floats:
        leaves = self.partition.find_leaves(features)
        moments = (leaves @ self.means[:, 0].T).T[..., None]
        if self.folds is not None:
            moments = moments + self._apply_changes(leaves, self.changes)
        return self._summarize(moments)

    def _compute_changes(self, removed_count: int) -> csr_array:
        """[nodes, 2 F]: how each moment of a leaf moves when a fold's row leaves it too."""
        nodes = self.leaves.indices
        before, after = (self.means[:, removed_count + k, nodes] for k in (0, 1))
        powers = self.powers.repeat(len(self.partition.trees), axis=1)
        values = after - before - powers * self.inverses[removed_count + 1, nodes]
        columns = np.arange(self.powers.size).repeat(len(self.partition.trees))
        shape = self.leaves.shape[1], self.powers.size
        return csr_array((values.ravel(), (np.tile(nodes, 2), columns)), shape=shape)

    def _apply_changes(self, leaves: csr_array, changes: csr_array) -> Floats:
        """[2, Q, F]"""
        return np.asarray(
            (leaves @ changes).toarray().reshape(leaves.shape[0], 2, -1).swapaxes(0, 1)
        )

    def _summarize(self, sums: Floats) -> Floats:
        mean, second = sums / len(self.partition.trees)
        deviation = np.sqrt(np.maximum(second - mean**2, 0))
        return np.stack([mean, deviation, deviation])[None]


def _to_matrix(features: Features) -> Any:
    return np.ascontiguousarray(features.encoded, dtype=np.float32)
