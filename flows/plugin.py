"""The names that a plug-in flow imports."""

from tasks.benchmark.metrics import compute_metrics
from tasks.engine.spec import Spec
from tasks.engine.steps import read, seed_for, step
from tasks.report.results import Results

__all__ = ["Results", "Spec", "compute_metrics", "read", "seed_for", "step"]
