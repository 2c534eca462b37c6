"""Studies: a grid of runs, its execution, learning-rate sweep, probe scores and ablations."""
