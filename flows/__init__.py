"""The experiments, their presets and the `icj` command."""

lazy from flows.api import ExperimentResult, run_experiment
lazy from flows.contracts import check_plugin
lazy from tasks.report.history import load_history

__all__ = ["ExperimentResult", "check_plugin", "load_history", "run_experiment"]
