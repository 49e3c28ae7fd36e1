"""How symmetric and how stable the shipped transformers are."""
