"""The minute-level simulator's signals and gaps."""

import numpy as np
import pytest

from wfm_jax.data.simulation.minute_simulator import simulate_recordings, simulate_traits

COHORT = simulate_traits(150, 0)


def simulate_values(missing_fraction):
    """Return 4 days of 4 channels, by subject, channel and minute."""
    recordings = simulate_recordings(COHORT, 4, 4, missing_fraction)
    return np.array([[channel.values for channel in each.channels] for each in recordings])


def compute_correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


def test_traits_are_recoverable_from_the_signals():
    heart_rate, steps, hrv, _ = simulate_values(0).swapaxes(0, 1)
    daily_phasor = np.exp(2j * np.pi * (np.arange(steps.shape[1]) / 1440 - 0.65))
    activity_phase = np.angle((steps > 0) @ daily_phasor)
    assert compute_correlation(np.percentile(heart_rate, 10, 1), COHORT["resting_heart_rate"]) > 0.9
    assert compute_correlation(activity_phase, COHORT["chronotype"]) > 0.9
    assert compute_correlation(np.log(hrv).mean(1), COHORT["age"]) < -0.8
    assert compute_correlation(heart_rate[0, 2:], steps[0, :-2]) > 0.6


def test_gaps_are_blocks_and_dead_channels_with_the_requested_fraction():
    is_missing = np.isnan(simulate_values(0.49)).reshape(150, 4, 4, 1440).swapaxes(1, 2)
    assert is_missing.mean() == pytest.approx(0.49, abs=0.02)
    assert is_missing.mean((2, 3)).std() > 0.15
    assert 0.03 < is_missing.all(-1).mean() < 0.3
    assert np.diff(is_missing).sum(-1).max() <= 4
