"""The patch transformer on 10 s of PPG."""

from ml_collections import ConfigDict

from wfm_jax.recipes import lsm2

PAPER = "None: LSM-2's encoder and objectives, on PPG"
DIFFERENCES = ["125 Hz, band-passed from 0.5 to 12 Hz and z-scored by window. Patches are 0.2 s."]


def get_config() -> ConfigDict:
    """Return the config of the `patch-ppg` recipe."""
    config = lsm2.get_config()
    config.segments.update(signal="ppg", rate_hz=125.0, seconds=10.0, min_seconds=2.0)
    config.segments.update(low_hz=0.5, high_hz=12.0, standardise=True)
    config.model.patch = 25
    config.data.log = "none"
    return config
