"""LSM: a masked autoencoder over 300 minutes, with 2-D patches and filled gaps."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config, make_composed_model_config

PAPER = "Scaling Wearable Foundation Models (arXiv 2410.13638)"
DIFFERENCES = [
    "Written from second-hand summaries; Google released no code.",
    "Channels come from the dataset, and the default size is xxs. The paper's are 2m, 7m, 110m "
    "and 328m; their widths and depths are chosen to give those counts.",
    "Patches of 10 minutes by 5 channels, and linear filling, are unconfirmed.",
    "The input is filled from the visible patches alone, so that no hidden value leaks into it.",
    "Filled samples are targets too, so the loss is optimistically biased as gaps grow. "
    "`wfm impute` skips them.",
    "Channel positions are learned. There are no augmentations.",
    "muP initialization and rates. Heavy-tailed counts take log(1 + x) before the z-score.",
]
SIZES = {
    "2m": "192/4/3+128/1/4",
    "7m": "256/8/4+192/2/4",
    "110m": "768/12/12+512/8/16",
    "328m": "1024/24/16+512/8/16",
}


def get_config() -> ConfigDict:
    """Return the config of the `lsm` recipe."""
    config = make_base_config()
    config.segments.update(rate_hz=1 / 60, seconds=18_000.0, min_seconds=3600.0)
    sizes = SIZES | {"paper": SIZES["110m"]}
    config.model = make_composed_model_config(
        "patch", "transformer", 10, height=5, filled=True, sizes=sizes
    )
    config.objectives.masked.update(hide_times=0.0, hide_channels=0.0)
    return config
