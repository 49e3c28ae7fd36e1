"""The steps of an experiment, and where their results are kept."""
