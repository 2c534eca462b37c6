"""A model's input spec and a trivial imputer, for the tests that need no trained run."""

import numpy as np

from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.data.normalization import Normalization
from wfm_jax.signals.preprocessing import Preprocessing

MINUTE_GRID = Preprocessing(1 / 60, 86_400, 60)
INPUT_SPEC = InputSpec(
    [{"name": "heart_rate", "unit": "bpm"}, {"name": "steps", "unit": ""}],
    MINUTE_GRID,
    Normalization([False, True], [70.0, 1.0], [10.0, 2.0], 5.0),
    ["steps"],
)


def impute_mean(values, target_mask, start_times):
    """Predict a z-score of 0, which is a heart rate of 70."""
    return np.where(target_mask, 0, values)
