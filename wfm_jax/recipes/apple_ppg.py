"""An Apple-style encoder for 60 s of PPG, contrasting two segments of one subject."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config

PAPER = "Large-scale Training of Foundation Models for Wearable Biosignals (arXiv 2312.05409)"
DIFFERENCES = [
    "Written from second-hand summaries; Apple released no code, weights or data.",
    "Widths, kernels and strides are EfficientNet-B0's, scaled to the paper's parameter count.",
    "The default size is xxs, and the channels come from the dataset.",
    "The band-pass's edges and the strengths of the augmentations are ours.",
    "KoLeo takes the distance, not its square. A subject's other segments are never negatives.",
    "AdamW with muP learning rates, warm-up, a linear cooldown and clipping.",
]


def get_config() -> ConfigDict:
    """Return the config of the `apple-ppg` recipe."""
    config = make_base_config()
    config.segments.update(signal="ppg", rate_hz=64.0, seconds=60.0, min_seconds=2.0)
    config.segments.update(low_hz=0.4, high_hz=8.0, standardise=True)
    config.model = {
        "constructor": "wfm_jax.models.mbconv:build",
        "size": "xxs",
        "patch": 64,
        "scale": 0.95,
        "embedding": 256,
    }
    config.objective = "momentum"
    config.objectives.momentum.augment = (
        "cutout=0.4,magnitude_warp=0.25,noise=0.25,permute=0.25,time_warp=0.15"
    )
    config.data.update(log="none", clip=20.0)
    config.train.update(lr=0.001, weight_decay=0.0)
    return config
