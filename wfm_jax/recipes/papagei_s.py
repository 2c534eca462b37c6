"""PaPaGei-S: a ResNet that contrasts 10 s of PPG by pulse morphology."""

from ml_collections import ConfigDict

from wfm_jax.recipes.base import make_base_config

PAPER = "PaPaGei: Open Foundation Models for Optical Physiological Signals (arXiv 2410.20542)"
SHARED_DIFFERENCES = [
    "The default size is xxs. `paper` lacks the 64 values of a norm that the original never uses.",
    "The filter runs in second-order sections, since the original's form is unstable at 1000 Hz.",
    "Windows are resampled by timestamp and then z-scored. The paper resamples last.",
    "Flat runs last 1 s and are judged after the z-score, and constant or clipped stretches count.",
    "The last whole window is kept, and nothing is spliced across a gap.",
    "Negatives come from the global batch, not from one device's shard.",
    "AdamW with muP learning rates, warm-up, cooldown and clipping. "
    "The paper has Adam at a constant 1e-4.",
    "Convolution biases start at zero.",
]
DIFFERENCES = [
    *SHARED_DIFFERENCES,
    "The loss is the paper's 0.6 NT-Xent + 0.4 (IPA + SQI). Its code leaves out SQI.",
    "Morphology is measured at 125 Hz, not at the native rate. sVRI's 8 bins span 0 to 2.",
    "Windows outside the paper's ranges stay in the batch statistics, and out of the loss.",
]


def get_config() -> ConfigDict:
    """Return the config of the `papagei-s` recipe."""
    config = make_base_config()
    config.segments.update(signal="ppg", rate_hz=125.0, seconds=10.0, min_seconds=2.0, short="pad")
    config.segments.update(low_hz=0.5, high_hz=12.0, filter="chebyshev", smooth_seconds=0.05)
    config.segments.update(standardise=True, max_flat=0.25, measures="morphology")
    config.model = {
        "constructor": "wfm_jax.models.resnet:build",
        "size": "xxs",
        "patch": 125,
        "width": 0,
        "depth": 0,
        "dropout": 0.5,
        "embedding": 0,
    }
    config.objective = "morphology"
    config.objectives.morphology.augment = "noise=0.25,crop=0.25"
    config.objectives.contrastive.update(
        temperature=0.07,
        projection=0,
        hide_patches=0.0,
        augment="noise=0.35,negate=0.2,reverse=0.2,scale=0.4,crop=0.5",
    )
    config.data.update(log="none", clip=40.0)
    config.train.update(batch=64, lr=0.001, weight_decay=0.0)
    return config
