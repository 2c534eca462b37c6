"""Small datasets and configs with which every recipe learns, shared by the CPU and GPU tests."""

import numpy as np

import wfm_jax
from tests.helpers import read_metric_history
from wfm_jax.recipes import RECIPE_NAMES

_SMALL_SETTINGS = {
    "model.size": "5xs",
    "data.validation_segments": 64,
    "train.batch": 16,
    "train.steps": 150,
    "train.warmup": 10,
    "train.lr": 0.01,
    "train.log_every": 1,
}
_RECIPE_SETTINGS = {"sensorlm": {"objectives.language.length": 32}}

_SHORT_SEGMENTS = {"segments": 3, "set": {"segments.seconds": 240}}
_SIMULATION_OPTIONS = {
    "ha": _SHORT_SEGMENTS,
    "accelerest": _SHORT_SEGMENTS,
    **{name: {"days": 2} for name in ("lsm", "lsm2", "sensorlm", "step2heart")},
    **{name: {"segments": 6} for name in RECIPE_NAMES if "-" in name},
}


def get_small_settings(recipe):
    """Return the overrides for a short run of the smallest model of `recipe`."""
    return _SMALL_SETTINGS | _RECIPE_SETTINGS.get(recipe, {})


def simulate_small_dataset(recipe, dataset_path):
    """Write a dataset of 40 simulated subjects for `recipe` to `dataset_path`."""
    wfm_jax.simulate(recipe, 40, dataset_path, **_SIMULATION_OPTIONS.get(recipe, {}))


def read_metric(run, name):
    """Return the value of the metric `name` at each logged step of `run`."""
    return [record[name] for record in read_metric_history(run)]


def assert_loss_decreases(run):
    """Assert that the training loss of `run` ends at least 5% below its start."""
    losses = read_metric(run, "loss")
    assert np.mean(losses[-20:]) < 0.95 * np.mean(losses[:5])
