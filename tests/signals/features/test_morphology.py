"""PaPaGei's morphology measures, against a per-window reference and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d
from scipy.signal import argrelmin
from scipy.stats import skew, zscore

from wfm_jax.signals.features.morphology import (
    MORPHOLOGY_NAMES,
    compute_flat_fraction,
    compute_morphology,
    is_in_training_range,
)

PULSE = np.sin(2 * np.pi * 1.2 * np.arange(1250) / 125)


def compute_reference_morphology(window, rate_hz):
    height = (window - window.min()) / np.ptp(window)
    peak = window.argmax()
    svri = height[peak:].mean() / height[:peak].mean() if height[:peak].any() else np.nan
    ipa = 0
    (troughs,) = argrelmin(window, order=rate_hz // 5)
    if len(troughs) > 1:
        beat = zscore(window)[troughs[0] : troughs[1]]
        (notches,) = argrelmin(beat)
        if len(notches):
            ipa = np.trapezoid(beat[: notches[0]]) / np.trapezoid(beat[notches[0] :])
    sqi = np.mean([skew(half) for half in window.reshape(2, -1)])
    return svri, ipa, sqi


@given(st.integers(0, 999), st.sampled_from([10, 25, 64, 125]), st.floats(0.02, 0.3), st.booleans())
def test_matches_per_window_reference(seed, rate_hz, sigma_seconds, with_ties):
    noise = np.random.default_rng(seed).normal(size=(8, 10 * rate_hz))
    windows = gaussian_filter1d(noise, sigma_seconds * rate_hz)
    if with_ties:
        windows = np.round(30 * windows / windows.std())
    expected = [compute_reference_morphology(window, rate_hz) for window in windows]
    np.testing.assert_allclose(compute_morphology(windows, rate_hz), expected, rtol=1e-5, atol=1e-6)


def test_float32_in_many_blocks_with_a_large_offset():
    noise = gaussian_filter1d(np.random.default_rng(0).normal(size=(120, 1250)), 6)
    windows = (5e4 + 300 * noise).astype(np.float32)
    actual = compute_morphology(windows, 125)
    expected = np.array([compute_reference_morphology(row, 125) for row in windows.astype(float)])
    assert actual.dtype == np.float32
    assert actual.shape == (120, len(MORPHOLOGY_NAMES))
    in_range = is_in_training_range(expected)
    assert in_range.mean() > 0.5
    assert (is_in_training_range(actual) == in_range).all()
    np.testing.assert_allclose(actual[in_range], expected[in_range], rtol=1e-3, atol=1e-4)


def test_svri_of_a_quadratic_rise_and_a_linear_fall():
    window = np.r_[np.linspace(0, 1, 4000, endpoint=False) ** 2, np.linspace(1, 0, 6000)]
    assert compute_morphology(window[None], 1000)[0, 0] == pytest.approx((1 / 2) / (1 / 3), 1e-3)
    assert np.isnan(compute_morphology(window[None, 4000:], 600)[0, 0])


def test_ipa_of_piecewise_linear_beats():
    phase = (np.arange(10_000) / 1000 + 0.5) % 1
    with_notch = np.interp(phase, [0, 0.2, 0.4, 0.5, 1], [0, 1, 0.5, 0.6, 0])
    without_notch = np.interp(phase, [0, 0.2, 1], [0, 1, 0])
    area_before = 0.1 + 0.15
    area_after = 0.055 + 0.15
    mean_height = area_before + area_after
    expected = (area_before - 0.4 * mean_height) / (area_after - 0.6 * mean_height)
    actual = compute_morphology(np.stack([with_notch, without_notch]), 1000)[:, 1]
    assert actual == pytest.approx([expected, 0], rel=0.02)


def test_sqi_is_the_mean_skewness_of_two_square_waves():
    window = np.r_[np.arange(625) % 125 < 25, np.arange(625) % 125 < 50].astype(float)
    duty_cycles = np.array([0.2, 0.4])
    skewness = (1 - 2 * duty_cycles) / np.sqrt(duty_cycles * (1 - duty_cycles))
    assert compute_morphology(window[None], 125)[0, 2] == pytest.approx(skewness.mean(), rel=1e-5)


def test_invalid_windows_give_nan_and_do_not_affect_others():
    windows = np.stack([PULSE, np.full(1250, 0.1), PULSE, PULSE, PULSE])
    windows[2, 700] = np.nan
    windows[3, 5] = np.inf
    measures = compute_morphology(windows, 125)
    assert np.isnan(measures[1:4]).all()
    assert is_in_training_range(measures).tolist() == [True, False, False, False, True]
    assert (measures[0] == measures[4]).all()
    assert compute_morphology(windows[:0], 125).shape == (0, 3)
    assert compute_flat_fraction(windows[:0], 125).shape == (0,)


def test_training_ranges_exclude_their_bounds():
    measures = np.array([[1, 0, 0], [1.9, -9, -2.9], [0, 0, 0], [2, 0, 0], [1, -10, 0], [1, 0, 3]])
    assert is_in_training_range(measures).tolist() == [True, True, False, False, False, False]


@pytest.mark.parametrize("rate_hz", [64, 125, 1000])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_flat_fraction_is_independent_of_unit_and_rate(rate_hz, scale):
    times = np.arange(10 * rate_hz) / rate_hz
    pulse = np.sin(2 * np.pi * 1.2 * times)
    clipped = np.where((times >= 2) & (times < 5), 1.5, pulse)
    briefly_clipped = np.where((times >= 2) & (times < 2.5), 1.5, pulse)
    drifting = np.where(times < 4, 0.1 * times + 2, pulse)
    constant = np.zeros_like(times)
    half_missing = np.where(times < 5, clipped, np.nan)
    missing = np.full_like(times, np.nan)
    windows = np.stack([pulse, clipped, briefly_clipped, drifting, constant, half_missing, missing])
    actual = compute_flat_fraction((scale * (7 + windows)).astype(np.float32), rate_hz)
    np.testing.assert_allclose(actual, [0, 0.3, 0, 0.4, 1, 0.6, np.nan], atol=0.005)
