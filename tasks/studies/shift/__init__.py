"""The steps of the covariate-shift and training-conditional experiments."""
