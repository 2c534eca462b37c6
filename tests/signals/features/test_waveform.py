"""Engineered features of waveforms, on signals whose answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wfm_jax.data.simulation import waveform_simulator
from wfm_jax.signals.features.nan_statistics import compute_quantiles
from wfm_jax.signals.features.rocket import _make_kernels, compute_rocket_features
from wfm_jax.signals.features.waveform import (
    compute_motion_features,
    compute_pulse_columns,
    compute_pulse_features,
)
from wfm_jax.signals.preprocessing import Preprocessing

FEATURE_EXTRACTORS = {
    "ppg": lambda values, rate_hz: compute_pulse_features(values, rate_hz, "ppg"),
    "ecg": lambda values, rate_hz: compute_pulse_features(values, rate_hz, "ecg"),
    "motion": compute_motion_features,
    "rocket": lambda values, rate_hz: compute_rocket_features(values),
}


def make_pulse_train(beat_times, signal, rate_hz=125):
    """Return one 10 s row with a beat, and its smaller second wave, at each of `beat_times`."""
    lags = np.arange(10 * rate_hz)[:, None] / rate_hz - beat_times
    first_width, second_width = {"ppg": (0.07, 0.09), "ecg": (0.012, 0.05)}[signal]
    first_waves = np.exp(-((lags / first_width) ** 2) / 2)
    second_waves = 0.35 * np.exp(-(((lags - 0.27) / second_width) ** 2) / 2)
    return (first_waves + second_waves).sum(1)[None].astype(np.float32)


@pytest.mark.parametrize("signal", ["ppg", "ecg"])
@pytest.mark.parametrize("rate_hz", [64, 125, 500])
def test_rhythm_features_of_known_beats(signal, rate_hz):
    intervals = np.array([0.8, 0.82, 0.6, 1.1, 0.8, 0.79, 0.95, 0.7, 0.72, 1.2])
    values = make_pulse_train(0.5 + np.cumsum(np.r_[0, intervals]), signal, rate_hz)
    columns = compute_pulse_columns(values, rate_hz, signal)
    features = {name: column[0] for name, column in columns.items()}
    rmssd = np.sqrt(np.mean(np.diff(intervals) ** 2))
    assert features["heart_rate"] == pytest.approx(60 / intervals.mean(), abs=0.2)
    assert np.exp(features["rmssd"]) == pytest.approx(rmssd, abs=0.012)
    assert np.exp(features["cv"]) == pytest.approx(intervals.std() / intervals.mean(), abs=0.01)
    assert features["pnn50"] == pytest.approx(6 / 9)
    assert features["premature"] == pytest.approx(0.1)
    assert 40 <= len(features) <= 60
    assert np.isfinite(list(features.values())).all()


@given(st.floats(40, 160), st.sampled_from(["ppg", "ecg"]))
def test_any_constant_heart_rate_is_recovered(bpm, signal):
    values = make_pulse_train(np.arange(-1.9, 11, 60 / bpm), signal)
    heart_rate = compute_pulse_columns(values, 125, signal)["heart_rate"][0]
    assert heart_rate == pytest.approx(bpm, rel=0.01)


def test_inverted_lead_gives_the_same_features():
    values = make_pulse_train(np.arange(0.4, 10, 0.83), "ecg")[None]
    upright = compute_pulse_features(values, 125, "ecg")
    inverted = compute_pulse_features(-values, 125, "ecg")
    np.testing.assert_allclose(upright, inverted, atol=1e-5)


@pytest.mark.parametrize("padding", [np.nan, 0, 1e-3])
def test_padding_of_a_short_clip_is_ignored(padding):
    values = make_pulse_train(np.arange(0, 10, 0.75), "ppg")
    clip = values[:, 494:756].copy()
    values[:, :494] = values[:, 756:] = padding
    padded = compute_pulse_columns(values, 125, "ppg")
    unpadded = compute_pulse_columns(clip, 125, "ppg")
    assert padded["heart_rate"][0] == pytest.approx(80, abs=0.5)
    for name in ("heart_rate", "width", "beat_0.3", "skewness", "periodicity"):
        assert padded[name] == pytest.approx(unpadded[name], abs=1e-3)


def test_no_beat_interval_spans_a_gap():
    values = make_pulse_train(np.arange(0.4, 10, 0.75), "ppg")
    values[:, 500:700] = np.nan
    assert compute_pulse_columns(values, 125, "ppg")["heart_rate"][0] == pytest.approx(80, abs=0.5)


@pytest.mark.parametrize("signal", ["ppg", "ecg"])
def test_features_separate_simulated_fibrillation_from_sinus_rhythm(signal):
    traits = waveform_simulator.simulate_traits(60, 1)
    preprocessing = Preprocessing(125, 30, 8)
    recordings = waveform_simulator.simulate_recordings(traits, preprocessing, [signal], 1)
    values = np.array([recording.channels[0].values for recording in recordings])
    columns = compute_pulse_columns(values, 125, signal)
    jumps = columns["median_jump"]
    is_sinus = traits["rhythm"] == "sinus"
    auroc = (jumps[is_sinus][:, None] < jumps[~is_sinus]).mean()
    assert auroc > 0.97
    assert np.abs(columns["heart_rate"] - traits["heart_rate"]).mean() < 4


def test_motion_features_contain_cadence_and_axis_correlations():
    wave = np.sin(2 * np.pi * 1.8 * np.arange(300) / 30)
    values = np.array([[wave, -wave, np.ones_like(wave)]], np.float32)
    (features,) = compute_motion_features(values, 30)
    assert np.isclose(features, 1.8, atol=0.04).any()
    assert np.isclose(features, np.log(0.5**0.5 + 0.01), atol=1e-4).sum() == 2
    np.testing.assert_allclose(features[-9:], [-1, np.nan, np.nan, 0, 0, 0, 0, 0, 1], atol=1e-5)


def test_quantiles_match_numpy():
    values = np.random.default_rng(0).normal(size=(5, 9))
    values[values > 0.5] = np.nan
    expected = np.nanquantile(values, (0, 0.3, 1), 1)
    np.testing.assert_allclose(compute_quantiles(values, 0, 0.3, 1), expected)


def test_rocket_matches_direct_convolution():
    values = np.random.default_rng(0).normal(size=(2, 161)).astype(np.float32)
    values[:, 40:70] = np.nan
    observed = ~np.isnan(values[0])
    weights, biases = _make_kernels(2)
    actual = compute_rocket_features(values[None]).reshape(12, 3, 14)
    for dilation_index, dilation in ((0, 1), (11, 20)):
        for kernel_index, kernel in enumerate(weights[dilation_index].reshape(14, 2, 9)):
            dilated_kernel = np.zeros((2, 8 * dilation + 1))
            dilated_kernel[:, ::dilation] = kernel
            responses = [
                np.correlate(channel, channel_kernel, "same")
                for channel, channel_kernel in zip(
                    np.nan_to_num(values), dilated_kernel, strict=True
                )
            ]
            response = sum(responses)[observed]
            scale = np.abs(response).mean()
            thresholds = biases[:, dilation_index, kernel_index] * [[scale], [1]]
            expected = [*(response > thresholds).mean(1), np.arcsinh(response.max())]
            np.testing.assert_allclose(actual[dilation_index, :, kernel_index], expected, atol=1e-6)


@pytest.mark.filterwarnings("error")
@given(
    st.sampled_from(list(FEATURE_EXTRACTORS)),
    st.sampled_from([2, 7, 40, 300]),
    st.sampled_from([2, 30, 125]),
    st.integers(0, 99),
)
def test_degenerate_windows_neither_fail_nor_affect_others(name, length, rate_hz, seed):
    extract_features = FEATURE_EXTRACTORS[name]
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(5, 3, length)).astype(np.float32)
    values[0] = np.nan
    values[1] = 0
    values[2, :, 1:] = np.nan
    values[3, rng.random((3, length)) < 0.3] = np.nan
    batched = extract_features(values, rate_hz)
    assert batched.dtype == np.float32
    assert not np.isinf(batched).any()
    assert np.isnan(batched[0]).all()
    separate = np.vstack([extract_features(window[None], rate_hz) for window in values[3:]])
    np.testing.assert_allclose(batched[3:], separate, rtol=1e-3, atol=1e-3)
    assert extract_features(values[:0], rate_hz).shape == (0, batched.shape[1])
