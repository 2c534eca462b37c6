"""AcceleRest: a rotary transformer over 30 s patches, which learns breathing from still wrists."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config, make_composed_model_config

PAPER = "AcceleRest (Lorenzen and others, medRxiv 10.64898/2026.01.28.26345056)"
DIFFERENCES = [
    "The default size is xxs. `paper` is the authors' 12 layers of 256.",
    "Each patch is hidden with probability 0.6; the authors hide exactly 154 of 256.",
    "Rows do not overlap, and non-wear is left out of a row instead of ending it.",
    "The head's output is multiplied by 1,000, so that short runs reach the amplified target.",
    "muP initialization, residual scale and rates; a constant rate with a linear cooldown.",
]


def get_config() -> ConfigDict:
    """Return the config of the `accelerest` recipe."""
    config = make_base_config()
    config.segments.update(signal="acceleration", rate_hz=30.0, seconds=7680.0, min_seconds=120.0)
    config.model = make_composed_model_config("patch", "rotary", 900, height=3, relative=True)
    config.model.sizes = {"paper": "256/12/8+192/1/4"}
    config.objective = "respiration"
    config.data.update(physical=True, clip=16.0, validation_segments=256)
    config.train.update(batch=8, lr=0.001)
    return config
