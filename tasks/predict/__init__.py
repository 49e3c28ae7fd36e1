"""The commands that fit, apply and evaluate a model on table files."""
