"""Meta-training: one trainer for every architecture, on a CPU or on CUDA."""

from icl.training.job import Job
from icl.training.recipe import TrainingConfig
from icl.training.trainer import DivergenceError, train
from icl.training.validation import UntrainedModelWarning

__all__ = ["DivergenceError", "Job", "TrainingConfig", "UntrainedModelWarning", "train"]
