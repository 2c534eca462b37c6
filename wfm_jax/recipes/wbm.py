"""WBM: a week of hourly behaviour, contrasted with another week of the same subject."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config, make_composed_model_config

PAPER = "Beyond Sensor Data: Foundation Models of Behavioral Data from Wearables (arXiv 2507.00191)"
DIFFERENCES = [
    "Written from second-hand summaries; Apple released no code, weights or data.",
    "Channels come from the dataset, and the default size is xxs. `paper` is 24 layers of 256.",
    "The tokenizers' details, KoLeo's weight of 0.21 and dropping 23% of tokens are unconfirmed.",
    "A Mamba-2 layer sums its two directions, and has no MLP. An hour with no data is no token.",
    "Weeks run from Thursday to Wednesday. A subject's other weeks are never negatives.",
    "muP initialization and rates. Heavy-tailed counts take log(1 + x) before the z-score.",
]


def get_config() -> ConfigDict:
    """Return the config of the `wbm` recipe."""
    config = make_base_config()
    config.segments.update(rate_hz=1 / 3600, seconds=7 * 86_400.0, min_seconds=86_400.0)
    config.model = make_composed_model_config(
        "tst", "mamba", 1, sizes={"paper": "256/24/8+192/1/4"}
    )
    config.objective = "contrastive"
    config.objectives.contrastive.update(hide_patches=0.23, koleo=0.21, projection=128)
    return config
