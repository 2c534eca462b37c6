"""The patch transformer on 30 s of one ECG lead."""

from ml_collections import ConfigDict

from wfm_jax.recipes import lsm2

PAPER = "None: LSM-2's encoder and objectives, on ECG"
DIFFERENCES = ["128 Hz, band-passed from 0.5 to 40 Hz and z-scored by window. Patches are 0.25 s."]


def get_config() -> ConfigDict:
    """Return the config of the `patch-ecg` recipe."""
    config = lsm2.get_config()
    config.segments.update(signal="ecg", rate_hz=128.0, seconds=30.0, min_seconds=8.0)
    config.segments.update(low_hz=0.5, high_hz=40.0, standardise=True)
    config.model.patch = 32
    config.data.update(log="none", clip=12.0)
    return config
