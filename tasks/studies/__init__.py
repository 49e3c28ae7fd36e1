"""What each experiment adds to the benchmark engine: generators, figures and notes."""
