"""Step2Heart: forecast heart rate from two hours of movement."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config, make_composed_model_config

PAPER = "Self-supervised transfer learning of physiological representations (Spathis et al., 2021)"
DIFFERENCES = [
    "The input is every channel but data.paired, so ingest only movement and heart rate.",
    "128 steps of a minute, not 512 of 15 s. The default size is xxs; `paper` is 2 layers of 256.",
    "Resting heart rate is not an input, since it comes from the target.",
    "The forecast is for a random minute in a row's second half, and its head also reads the "
    "last token. The embedding is the mean token.",
    "The convolutions are as wide as the GRU. There is no dropout. AdamW with muP learning rates.",
]


def get_config() -> ConfigDict:
    """Return the config of the `step2heart` recipe."""
    config = make_base_config()
    config.segments.update(rate_hz=1 / 60, seconds=128 * 60.0, min_seconds=3600.0)
    config.model = make_composed_model_config("conv", "gru", 1, kernels=[3, 3], relative=True)
    config.model.sizes = {"paper": "256/2/4+192/1/4"}
    config.objective = "forecast"
    config.data.paired = "heart_rate"
    return config
