"""An Apple-style encoder for 30 s of one ECG lead."""

from ml_collections import ConfigDict

from wfm_jax.recipes import apple_ppg

PAPER = apple_ppg.PAPER
DIFFERENCES = apple_ppg.DIFFERENCES


def get_config() -> ConfigDict:
    """Return the config of the `apple-ecg` recipe."""
    config = apple_ppg.get_config()
    config.segments.update(signal="ecg", rate_hz=128.0, seconds=30.0, min_seconds=8.0)
    config.segments.update(low_hz=0.5, high_hz=40.0)
    config.model.update(patch=128, scale=0.845)
    config.objectives.momentum.augment = "cutout=0.8,magnitude_warp=0.5,noise=0.5,time_warp=0.3"
    return config
