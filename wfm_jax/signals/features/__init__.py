"""Engineered features of windows: baselines, and targets for pretraining."""
