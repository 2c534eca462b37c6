"""Linear probes on frozen features, cross-validated by subject. `run` has the entry points."""
