"""HA: a masked autoencoder over 10 s patches of acceleration, scored on their log spectra."""

from ml_collections import ConfigDict

from wfm_jax.recipes import accelerest

PAPER = "The activity encoder of medRxiv 10.64898/2026.07.24.26358894"
DIFFERENCES = [
    "Written from a second-hand summary; no code is public. The backbone is AcceleRest's.",
    "The default size is xxs. `paper` is 12 layers of 256.",
    "The FFT's size, hop and floor and the masked fraction are ours, and are config keys.",
    "Tokens are made from spectra too. model.tokenizer=patch maps the samples linearly instead.",
    "The head predicts the spectrum itself, not a waveform.",
    "A row is 128 minutes, as in accelerest, so that one dataset serves both.",
]


def get_config() -> ConfigDict:
    """Return the config of the `ha` recipe."""
    config = accelerest.get_config()
    config.model.update(patch=300, tokenizer="spectrum")
    config.objective = "spectrogram"
    config.train.lr = 0.003
    return config
