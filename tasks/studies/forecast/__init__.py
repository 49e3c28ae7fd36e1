"""Online intervals on time series, by rolling origin."""
