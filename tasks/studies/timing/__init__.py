"""Retraining against prompting, and icj against its peers, on the clock."""
