"""DeepHeart: convolutions and BiLSTMs over a week of heart rate and steps."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config, make_composed_model_config

PAPER = "DeepHeart: Semi-Supervised Sequence Learning for Cardiovascular Risk (arXiv 1802.02511)"
DIFFERENCES = [
    "Written from the abstract and unconfirmed notes; no code is known.",
    "Channels come from the dataset, and the default size is xxs. `paper` is 4 layers of 128.",
    "A week is a grid of 5 minutes with a flag for each gap, not a list of events with their gaps.",
    "objective=denoising rebuilds each patch from its own token, and has no recurrent decoder.",
    "objective=variability uses windows of 10 minutes to 6 hours, since the grid is coarser.",
    "Fine-tuning puts linear heads on the mean token. There is no dropout. muP learning rates.",
]


def get_config() -> ConfigDict:
    """Return the config of the `deepheart` recipe."""
    config = make_base_config()
    config.segments.update(rate_hz=1 / 300, seconds=7 * 86_400.0, min_seconds=86_400.0)
    config.model = make_composed_model_config("conv", "lstm", 8, kernels=[12, 5, 5], relative=True)
    config.model.update(min_observed=0.0, sizes={"paper": "128/4/2+96/1/2"})
    config.objective = "denoising"
    config.train.batch = 16
    return config
