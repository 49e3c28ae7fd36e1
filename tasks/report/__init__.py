"""A run's results, their alarms, and the files that present them."""
