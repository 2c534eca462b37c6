"""The patch transformer on 10 s of raw acceleration."""

from ml_collections import ConfigDict

from wfm_jax.recipes import lsm2

PAPER = "None: LSM-2's encoder and objectives, on acceleration"
DIFFERENCES = ["30 Hz in g, calibrated, with non-wear removed. Patches are 0.5 s of one axis."]


def get_config() -> ConfigDict:
    """Return the config of the `patch-acc` recipe."""
    config = lsm2.get_config()
    config.segments.update(signal="acceleration", rate_hz=30.0, seconds=10.0, min_seconds=8.0)
    config.model.patch = 15
    config.data.log = "none"
    return config
