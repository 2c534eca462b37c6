import jax
import numpy as np
import pytest

from tests.models.helpers import jit_unoptimized
from wfm_jax import InputError
from wfm_jax.models.encoder import Batch
from wfm_jax.objectives.augmentations import AUGMENTATIONS, apply_augmentations

RAMP = np.linspace([1, 3], [2, 4], 200, axis=1, dtype="f4")


def make_ramp_batch(row_count=400):
    values = np.broadcast_to(RAMP, (1, row_count, *RAMP.shape))
    keys = np.arange(row_count, dtype="u4")[None]
    return Batch(values, np.ones(values.shape, bool), subject=keys, tokens={}, keys=keys)


def test_each_augmentation_has_its_probability_and_strength():
    @jit_unoptimized
    def apply_each(batch):
        return {
            name: apply_augmentations(batch, f"{name}=0.75").values[0] for name in AUGMENTATIONS
        }

    results = jax.device_get(apply_each(make_ramp_batch()))
    # The keys are the same, so every augmentation selects the same rows.
    is_augmented = (results["negate"] != RAMP).any((1, 2))
    assert is_augmented.mean() == pytest.approx(0.75, abs=0.06)
    results = {name: values[is_augmented] for name, values in results.items()}
    assert (results["negate"] == -RAMP).all()
    assert (results["reverse"] == RAMP[:, ::-1]).all()
    assert (results["noise"] - RAMP).std() == pytest.approx(0.05, rel=0.02)
    assert (results["scale"] / RAMP).std() == pytest.approx(0.1, rel=0.15)
    assert (results["magnitude_warp"] / RAMP).std() == pytest.approx(0.2, rel=0.15)
    assert (results["crop"] != 0).mean() == pytest.approx(0.5 + 1 / np.pi, abs=0.03)
    assert (results["cutout"] == 0).mean() == pytest.approx(0.15, abs=0.02)
    assert (np.sort(results["permute"], 1) == RAMP).all()
    assert (results["permute"] != RAMP).any()
    assert (np.diff(results["time_warp"]) > 0).all()
    assert np.allclose(results["time_warp"][..., [0, -1]], RAMP[:, [0, -1]], atol=1e-4)


@pytest.mark.parametrize(
    ("probabilities", "message"),
    [
        ("nose=0.5", "Did you mean 'noise'"),
        ("noise", "NAME=PROBABILITY,..., got 'noise'"),
        ("noise=2", "probability of noise"),
    ],
)
def test_invalid_probabilities_raise_with_the_cause(probabilities, message):
    with pytest.raises(InputError, match=message):
        apply_augmentations(make_ramp_batch(), probabilities)
