"""What the theorems guarantee. Logs are natural; Pe is the miscoverage given the training rows.

Every bound is a function of the number of rows `n` that returns a `Bound`. `catalogue.BOUNDS`
lists them by name, with how far each can be trusted.
"""
