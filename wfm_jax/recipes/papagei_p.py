"""PaPaGei-P: the same ResNet, contrasting two windows of one subject."""

from ml_collections import ConfigDict

from wfm_jax.recipes import papagei_s

PAPER = papagei_s.PAPER
DIFFERENCES = [
    *papagei_s.SHARED_DIFFERENCES,
    "A pair is two windows of a subject, as in the paper. Its code uses two views of one window.",
    "A subject's other windows are never negatives.",
    "As in the released file, there is no projector.",
]


def get_config() -> ConfigDict:
    """Return the config of the `papagei-p` recipe."""
    config = papagei_s.get_config()
    config.objective = "contrastive"
    config.train.batch = 32
    return config
