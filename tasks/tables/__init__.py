"""Regressors for tables in any units."""
