"""Data sets, trials, contenders and metrics, shared by every study."""
