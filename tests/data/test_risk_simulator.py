"""The planted effects of the risk simulator."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import welch

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.ingest.dataset_writer import write_dataset
from wfm_jax.data.outcomes.outcome_table import read_outcomes
from wfm_jax.data.risk_simulator import (
    PRODROMAL_OUTCOME,
    PRODROME_YEARS,
    RARE_OUTCOME,
    SHARED_RISK_OUTCOMES,
    TREMOR_OUTCOME,
    simulate_outcomes,
    simulate_recordings,
    simulate_traits,
)
from wfm_jax.signals.preprocessing import Preprocessing


def make_preprocessing(seconds):
    return Preprocessing(30.0, seconds, seconds, signal="acceleration")


def stack_values(recordings):
    return np.array([[channel.values for channel in each.channels] for each in recordings])


def compute_concordance(outcomes, name, risk, washout_years=0):
    column = outcomes.names.index(name)
    time = outcomes.time[:, column]
    event = outcomes.event[:, column]
    is_comparable = (event & (time > washout_years))[:, None] & (time[:, None] < time)
    return (risk[:, None] > risk)[is_comparable].mean()


@pytest.fixture(scope="module")
def cohort():
    return simulate_traits(900, 0)


@pytest.fixture(scope="module")
def outcomes(cohort):
    return read_outcomes(simulate_outcomes(cohort, 0)).select_subjects(cohort.index)


@pytest.fixture(scope="module")
def features(cohort):
    recordings = simulate_recordings(cohort, make_preprocessing(60), day_count=1, windows_per_day=3)
    frequencies, power = welch(stack_values(recordings), 30, nperseg=180, noverlap=0)
    power = power.reshape(len(cohort), -1, len(frequencies)).sum(1)

    def sum_band(low_hz, high_hz):
        return power[:, (frequencies >= low_hz) & (frequencies <= high_hz)].sum(1)

    return {
        "weakness": -sum_band(0.5, 2.5),
        "tremor": sum_band(4, 6) / sum_band(8, 10),
        "slowness": sum_band(1.1, 1.4) / sum_band(0.5, 2.5),
    }


def test_weak_movement_predicts_every_shared_outcome(cohort, outcomes, features):
    weakness = features["weakness"]
    assert np.corrcoef(-np.log(-weakness), cohort["frailty"])[0, 1] > 0.7
    scores = [compute_concordance(outcomes, name, weakness) for name in SHARED_RISK_OUTCOMES]
    assert len(scores) == 12
    assert min(scores) > 0.55
    assert np.mean(scores) > 0.64


def test_tremor_predicts_one_outcome(cohort, outcomes, features):
    has_tremor = cohort["tremor"].to_numpy() == 1
    assert ((features["tremor"] > 3) == has_tremor).mean() > 0.98
    ratios = outcomes.event[has_tremor].mean(0) / outcomes.event[~has_tremor].mean(0).clip(1e-3)
    ratios = pd.Series(ratios, outcomes.names).drop(RARE_OUTCOME)
    assert ratios.pop(TREMOR_OUTCOME) > 5
    assert ratios.max() < 1.6


def test_washout_removes_the_prodromal_effect(outcomes, features):
    assert compute_concordance(outcomes, PRODROMAL_OUTCOME, features["slowness"]) > 0.7
    for risk in features.values():
        concordance = compute_concordance(outcomes, PRODROMAL_OUTCOME, risk, PRODROME_YEARS)
        assert concordance == pytest.approx(0.5, abs=0.08)


def test_incidence_follow_up_and_prevalent_cases(outcomes):
    incidence = pd.Series(outcomes.event.sum(0) / np.isfinite(outcomes.time).sum(0), outcomes.names)
    assert incidence.pop(RARE_OUTCOME) < 0.006
    assert incidence.between(0.08, 0.25).all()
    assert 9 < np.nanmedian(outcomes.time) < np.nanmax(outcomes.time) <= 11
    assert 0.005 < np.isnan(outcomes.time).mean() < 0.05
    survival_years = outcomes.time[:, outcomes.names.index("death")]
    assert (np.nanmax(outcomes.time, 1) == survival_years).all()


def test_subject_is_independent_of_cohort_size(cohort):
    small_cohort = simulate_traits(3, 0)
    pd.testing.assert_frame_equal(small_cohort, cohort.head(3))
    all_outcomes = simulate_outcomes(cohort, 0)
    expected = all_outcomes[all_outcomes["subject"].isin(small_cohort.index)].reset_index(drop=True)
    pd.testing.assert_frame_equal(simulate_outcomes(small_cohort, 0), expected)


@pytest.mark.parametrize(("seconds", "day_count", "subject_count"), [(300, 3, 3), (7680, 1, 1)])
def test_ingest_preserves_every_window(tmp_path, cohort, seconds, day_count, subject_count):
    traits = cohort.head(subject_count)
    preprocessing = make_preprocessing(seconds)
    recordings = list(simulate_recordings(traits, preprocessing, day_count, 3))
    write_dataset(recordings, preprocessing, to_path(tmp_path / "data"), traits, simulated=True)
    dataset = Dataset(tmp_path / "data")
    indices = np.arange(len(dataset))
    assert len(dataset) == subject_count * day_count * 3
    np.testing.assert_allclose(dataset.read_segments(indices), stack_values(recordings), atol=1e-5)
    assert set(dataset.get_start_times(indices, dated=True) % 86_400 / 3600) == {4, 12, 20}


def test_too_many_windows_per_day_raise(cohort):
    with pytest.raises(InputError, match="1 to 11 windows"):
        next(simulate_recordings(cohort, make_preprocessing(7680), windows_per_day=12))
