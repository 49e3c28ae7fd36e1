"""Jackknife+-after-bootstrap in which the bags are a forest's own bootstrap samples.

A forest is a mean of trees on bags, so a whole forest on each bag repeats the resampling. With one
tree on each bag, a row's predictor is the forest of the trees that lack it (Kim, Xu and Barber,
2020). Their theorem applies unchanged: `Bags` draws a binomial number of bags, each tree and its
encoding are fitted on its bag alone, and the trees' seeds are independent draws.
"""

import math
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.utils import check_random_state

from conformal.arrays import Floats, Table, take_rows
from conformal.learner import Learner
from conformal.learners.encoded import WithEncoding
from conformal.learners.parallel import run_jobs
from conformal.learners.refit import Refit, Refitted, clone_with_seed
from conformal.learners.trees import FORESTS, MAX_SEED, fit_model
from conformal.plans import MAX_BAGS, Bags, Plan
from conformal.prediction import Prediction
from conformal.schema import TypedTable
from conformal.subsets import Subsets

MINIMUM_TREES_PER_BAG = 6
"""With the default 30 bags, about 66 trees then predict each row."""


def share_forest_bags(learner: Learner, plan: Plan, row_count: int) -> tuple[Learner, Plan]:
    """A learner of single trees and its bags, if they can replace forests on the bags of `plan`.

    Otherwise `learner` and `plan`. The rows must have no groups.
    """
    if not (type(learner) is Refit and type(plan) is Bags and plan == Bags(plan.bags)):
        return learner, plan
    forest = learner.regressor
    if learner.scaled or learner.fit_params or not _has_plain_bags(forest):
        return learner, plan
    size = forest.max_samples
    if isinstance(size, float) and 0 < size <= 1:
        size = max(int(size * row_count), 1)
    if not (size is None or (type(size) is int and 0 < size <= row_count)):
        return learner, plan
    trees_per_bag = max(math.ceil(forest.n_estimators / Bags.bags), MINIMUM_TREES_PER_BAG)
    return BagTrees(learner), Bags(min(plan.bags * trees_per_bag, MAX_BAGS), size)


def _has_plain_bags(forest: Any) -> bool:
    """Whether the forest resamples, and a tree's options do not depend on the rows outside it."""
    if type(forest) not in FORESTS or getattr(forest, "categorical_features", None) is not None:
        return False
    sizes = forest.n_estimators, forest.min_samples_leaf, forest.min_samples_split
    return forest.bootstrap is True and all(type(size) is int and size > 0 for size in sizes)


@dataclass(frozen=True)
class BagTrees:
    """One tree of a forest on each subset, with a row's repeats as its weight."""

    refit: Refit

    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> Refitted:
        subsets, forest = plan.draw(len(y), seed), clone_with_seed(self.refit.regressor, seed)
        options = {name: getattr(forest, name) for name in forest.estimator_params}
        template = clone(forest.estimator).set_params(**options)
        # The forest's seed alone would tie each tree's seed to its index among the bags.
        forest_seed = check_random_state(forest.random_state).randint(MAX_SEED)
        seeds = np.random.default_rng([seed, forest_seed, 3]).integers(
            MAX_SEED, size=subsets.n_models
        )
        work = partial(self._fit_tree, template, X, y, subsets)
        n_jobs = self.refit.n_jobs if self.refit.n_jobs is not None else forest.n_jobs
        fits = run_jobs(work, list(enumerate(seeds.tolist())), n_jobs, "threads")
        held_out = subsets.pool(prediction for _, prediction in fits)
        return Refitted(self.refit, [model for model, _ in fits], held_out)

    def _fit_tree(
        self, template: Any, X: Table, y: Floats, subsets: Subsets, job: tuple[int, int]
    ) -> tuple[Any, Prediction]:
        index, model = job[0], copy(template)
        model.random_state = job[1]
        model = WithEncoding(model) if isinstance(X, TypedTable) else model
        rows, counts = np.unique(subsets.seen(index), return_counts=True)
        with config_context(skip_parameter_validation=index > 0):
            fit_model(model, take_rows(X, rows), y[rows], sample_weight=counts)
        if not len(unseen := subsets.unseen(index)):
            return model, Prediction(np.empty(0))
        return model, self.refit.predict_with(take_rows(X, unseen), model)
