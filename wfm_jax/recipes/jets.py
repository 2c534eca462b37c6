"""JETS: a JEPA over irregular (time, metric, value) events."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config, make_composed_model_config

PAPER = "JETS: A Self-Supervised Joint Embedding Time Series Foundation Model (TS4H, NeurIPS 2025)"
DIFFERENCES = [
    "Metrics come from the dataset, and the default size is xxs. `paper` is 8 layers of 256.",
    "A row is 64 days, not a subject's whole history. Events of one metric within a day are "
    "merged: raise segments.rate_hz to keep them apart.",
    "Seven of ten chunks are hidden; the authors' number of chunks is unknown.",
    "The teacher averages the tokenizer too, and its outputs are layer-normalized.",
    "The predictor's queries attend to the visible events, and not to one another.",
    "The reversed scan never passes through padding.",
    "muP initialization and rates. The default momentum of 0.99 suits short runs; theirs is 0.998.",
]


def get_config() -> ConfigDict:
    """Return the config of the `jets` recipe."""
    config = make_base_config()
    config.segments.update(rate_hz=1 / 86_400, seconds=64 * 86_400.0, min_seconds=7 * 86_400.0)
    config.model = make_composed_model_config(
        "event", "mamba", 1, sizes={"paper": "256/8/4+256/1/4"}
    )
    config.objective = "jepa"
    for name in ("jepa", "masked"):
        config.objectives[name].update(hide_patches=0.0, hide_times=0.0, hide_channels=0.0)
        config.objectives[name].update(hide_chunks=0.7, queries_only=True)
    config.train.lr = 0.001
    return config
