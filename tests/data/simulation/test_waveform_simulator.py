"""The waveform simulator's signals, and `wfm simulate` for waveform recipes."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.signal import butter, find_peaks, sosfiltfilt

import wfm_jax
from wfm_jax.core.errors import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.simulation import minute_simulator, waveform_simulator
from wfm_jax.signals.preprocessing import Preprocessing

RATE_HZ = 250
COHORT = waveform_simulator.simulate_traits(80, 0)
IS_SINUS = (COHORT["rhythm"] == "sinus").to_numpy()


class Signals(NamedTuple):
    """Arrays by subject and day. `acceleration` has a leading dimension for the three axes."""

    ppg: np.ndarray
    ecg: np.ndarray
    acceleration: np.ndarray
    r_peaks: list


def simulate_values(names, cohort=COHORT, **options):
    """Return samples by channel, subject and day."""
    preprocessing = Preprocessing(RATE_HZ, 10, 2)
    recordings = waveform_simulator.simulate_recordings(
        cohort, preprocessing, names, 6, 2, **options
    )
    values = np.array([[channel.values for channel in each.channels] for each in recordings])
    return values.swapaxes(0, 1).reshape(len(names), len(cohort), 2, -1)


def apply_band_pass(values, low_hz, high_hz):
    return sosfiltfilt(butter(2, (low_hz, high_hz), "band", fs=RATE_HZ, output="sos"), values)


def compute_correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


def find_r_peaks(ecg):
    return find_peaks(ecg, 0.55 * ecg.max(), distance=0.25 * RATE_HZ)[0]


def compute_mean_beats(values, r_peaks, start_seconds, end_seconds):
    """Return each subject's mean beat on the first day, over a time range around the R peak."""
    offsets = np.arange(round(start_seconds * RATE_HZ), round(end_seconds * RATE_HZ))
    beats = []
    for subject_values, subject_peaks in zip(values, r_peaks, strict=True):
        beats.append(subject_values[0][subject_peaks[0][2:-3, None] + offsets].mean(0))
    return np.array(beats)


@pytest.fixture(scope="module")
def signals():
    ppg, ecg, *axes = simulate_values(["ppg", "ecg", "x", "y", "z"])
    r_peaks = [[find_r_peaks(day) for day in days] for days in apply_band_pass(ecg, 8, 40)]
    return Signals(ppg, ecg, np.array(axes), r_peaks)


def test_r_peaks_match_heart_rate_and_rhythm(signals):
    def map_intervals(function):
        return np.array(
            [[function(np.diff(peaks) / RATE_HZ) for peaks in days] for days in signals.r_peaks]
        )

    heart_rates = map_intervals(lambda seconds: 60 / seconds.mean())
    rmssd = map_intervals(lambda seconds: 1000 * np.sqrt(np.mean(np.diff(seconds) ** 2))).mean(1)
    assert np.abs(heart_rates.mean(1) - COHORT["heart_rate"]).mean() < 3
    assert 2 < np.diff(heart_rates).std() < 8
    assert np.abs(rmssd / COHORT["hrv"] - 1).median() < 0.05
    assert 0.1 < 1 - IS_SINUS.mean() < 0.35
    assert rmssd[IS_SINUS].max() < rmssd[~IS_SINUS].min()


def test_fibrillation_has_no_p_wave(signals):
    before_qrs = compute_mean_beats(
        apply_band_pass(signals.ecg, 3, 20), signals.r_peaks, -0.22, -0.1
    )
    p_heights = before_qrs.max(1) - before_qrs[:, [0, -1]].mean(1)
    assert np.quantile(p_heights[IS_SINUS], 0.1) > p_heights[~IS_SINUS].max()


def test_pulse_follows_the_r_peak_and_has_the_labeled_shape(signals):
    pulses = compute_mean_beats(signals.ppg, signals.r_peaks, 0.1, 0.8)[IS_SINUS]
    traits = COHORT[IS_SINUS]
    peaks = pulses.argmax(1)
    subjects = np.arange(len(pulses))
    heights = (pulses - pulses.min(1, keepdims=True)) / np.ptp(pulses, axis=1, keepdims=True)
    reflections = heights[subjects, peaks + (traits["reflection_delay"] * RATE_HZ).to_numpy(int)]
    after_peak = heights[subjects, peaks + RATE_HZ // 7]
    assert compute_correlation(peaks, traits["stiffness"]) < -0.8
    assert compute_correlation(reflections, traits["reflection_amplitude"]) > 0.8
    assert compute_correlation(after_peak, traits["systolic_pressure"]) > 0.7
    assert compute_correlation(COHORT["stiffness"], COHORT["age"]) > 0.7


def test_acceleration_is_gravity_plus_the_motion_in_the_ppg_artifact(signals):
    acceleration = signals.acceleration
    assert np.median(np.linalg.norm(acceleration, axis=0)) == pytest.approx(1, abs=0.01)
    is_moving = acceleration.reshape(3, -1, 2 * RATE_HZ).std(-1).max(0) > 0.08
    assert 0.03 < is_moving.mean() < 0.4

    ppg = apply_band_pass(signals.ppg, 0.7, 3).reshape(160, -1)
    motion = apply_band_pass(acceleration, 0.7, 3).reshape(3, 160, -1)
    active_recordings = np.flatnonzero(motion.std(-1).max(0) > 0.05)

    def compute_explained_variance(shift):
        """Regress on each recording's motion the PPG of the recording `shift` before it."""
        residuals = []
        for index in active_recordings:
            target = ppg[index - shift]
            residuals.append(np.linalg.lstsq(motion[:, index].T, target)[1] / np.sum(target**2))
        return 1 - np.mean(residuals)

    assert compute_explained_variance(0) > 2 * compute_explained_variance(2)


def test_group_bias_attenuates_only_the_dark_group(signals):
    is_dark = (COHORT["group"] == "dark").to_numpy()
    biased = simulate_values(["ppg"], group_bias=5)[0]

    def compute_snr_ratio(ppg):
        snr = apply_band_pass(ppg, 0.7, 3).std((1, 2)) / apply_band_pass(ppg, 15, 50).std((1, 2))
        return np.median(snr[is_dark]) / np.median(snr[~is_dark])

    assert (is_dark == (COHORT["skin_tone"] > 3)).all()
    assert set(COHORT["skin_tone"]) == set(range(1, 7))
    assert (signals.ppg[~is_dark] == biased[~is_dark]).all()
    assert compute_snr_ratio(signals.ppg) == pytest.approx(1, abs=0.15)
    assert compute_snr_ratio(biased) < 0.35


def test_gaps_have_the_requested_fraction():
    is_missing = np.isnan(simulate_values(["ppg"], missing_fraction=0.3))
    assert is_missing.mean() == pytest.approx(0.3, abs=0.03)
    assert np.diff(is_missing).sum(-1).max() <= 8


def test_traits_and_signals_depend_only_on_the_subject_id(signals):
    small_cohort = waveform_simulator.simulate_traits(3, 0)
    assert small_cohort.equals(COHORT[:3])
    assert small_cohort["age"].equals(minute_simulator.simulate_traits(3, 0)["age"])
    assert (simulate_values(["ecg"], small_cohort[2:])[0, 0] == signals.ecg[2]).all()


@pytest.mark.parametrize(
    ("recipe", "options", "names"),
    [
        ("patch-ppg", {}, "ppg"),
        ("patch-ppg", {"channels": 3, "segments": 2}, "ppg ppg_2 ppg_3"),
        ("patch-ecg", {"segments": 5, "set": {"segments.rate_hz": 90}}, "ecg"),
        ("patch-acc", {}, "x y z"),
        ("patch-ppg", {"set": {"segments.signal": ""}}, "ppg ecg"),
        ("patch-ppg", {"channels": 5, "set": {"segments.signal": ""}}, "x y z ppg ecg"),
    ],
)
def test_waveform_recipe_gets_its_signal(tmp_path, recipe, options, names):
    wfm_jax.simulate(recipe, 2, tmp_path / "data", **options)
    dataset = Dataset(tmp_path / "data")
    segment_count = options.get("segments", 12)
    indices = np.arange(len(dataset))
    assert dataset.channel_names == names.split()
    assert len(dataset) == 2 * segment_count
    assert np.isnan(dataset.read_segments(indices)).mean() < 1e-3
    assert len(set(dataset.get_start_times(indices, True) // 86_400)) == min(3, segment_count)
    assert {"heart_rate", "rhythm", "skin_tone", "group"} <= set(dataset.list_label_names())


def test_segments_option_raises_for_a_minute_grid(tmp_path):
    with pytest.raises(InputError, match="--days"):
        wfm_jax.simulate("lsm2", 2, tmp_path / "data", segments=3)
