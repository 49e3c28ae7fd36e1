"""The figures and findings of a comparison."""
