"""Checkpoints, metrics and other files in a run directory."""
