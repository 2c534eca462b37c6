"""Risk of many outcomes from frozen encoders. `run` is the entry point.

The statistics are in `wfm_jax.evaluation.survival`.
"""
