"""SensorLM: a day of minutes, aligned with captions that are written from it."""

from ml_collections import ConfigDict

from wfm_jax.recipes import lsm2

PAPER = "SensorLM: Learning the Language of Wearable Sensors (arXiv 2506.09108)"
DIFFERENCES = [
    "Channels come from the dataset, and the default size is xxs. `paper` is the authors' B.",
    "Patches are 20 minutes of 4 channels, not 10 of 2. Gaps are left out, not filled.",
    "The templates are ours. A caption is 8 sentences drawn afresh each time, of all three kinds; "
    "the paper's default has no statistics. The longest events are kept.",
    "The vocabulary is the templates' words and the dataset's names, not 32,000 subwords.",
    "The text encoder reads each sentence apart, and is given each number's value with its digits.",
    "A segment's vector is made from the mean and the SD of its tokens, not the mean alone.",
    "Each sentence is also matched alone. objectives.language.each_sentence=0 is the paper's loss.",
    "The decoder is also given the mean of the segment's tokens at every word.",
    "muP initialization and rates, and a constant rate with a linear cooldown.",
]


def get_config() -> ConfigDict:
    """Return the config of the `sensorlm` recipe."""
    config = lsm2.get_config()
    config.model.update(height=4, pool="mean_sd", sizes={"paper": "768/12/12+768/3/12"})
    config.objective = "language"
    config.train.batch = 64
    return config
