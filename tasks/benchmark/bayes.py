"""The Bayes predictor as a learner of a spec."""

from typing import Any

from icl.bayes import BayesPredictor
from tasks.benchmark.priors import PriorSpec


def create_predictor(source: str, dim: int, **options: Any) -> BayesPredictor:
    return BayesPredictor(PriorSpec(source, dim, options).build())
