"""LSM-2: a masked autoencoder over a day of minutes, with gaps left unfilled."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config, make_composed_model_config

PAPER = "LSM-2: Learning from Incomplete Wearable Sensor Data (arXiv 2506.05321)"
DIFFERENCES = [
    "Written from OpenMHC's implementation and second-hand summaries; Google released no code.",
    "Channels come from the dataset, and the default size is xxs. `paper` is the 25M model.",
    "Patches are 20 minutes, as in SensorFM. The paper's are 10: set model.patch=10.",
    "Every visible token is encoded. OpenMHC keeps a fixed half, and drops any beyond that.",
    "A patch is observed if half its samples are. The loss skips its missing samples.",
    "Channel positions are learned, as in SensorFM. Time sinusoids span one segment.",
    "xxs, xs, s and b are SensorFM's sizes, and model.cyclic=true adds its calendar features.",
    "muP initialization, attention scale and rates; a constant rate with a linear cooldown.",
    "No dropout. Heavy-tailed counts take log(1 + x) before the z-score.",
]


def get_config() -> ConfigDict:
    """Return the config of the `lsm2` recipe."""
    config = make_base_config()
    config.segments.update(rate_hz=1 / 60, seconds=86_400.0, min_seconds=0.2 * 86_400)
    config.model = make_composed_model_config("patch", "transformer", patch=20)
    return config
