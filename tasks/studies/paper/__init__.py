"""The ICJ+ paper: its protocol, its printed numbers, and its tables and figures from ours."""
