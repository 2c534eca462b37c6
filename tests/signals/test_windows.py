"""From recordings to windows: binning, resampling, clocks, calibration and non-wear."""

from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, Channel, Recording
from wfm_jax.signals import acceleration, blocks, streams
from wfm_jax.signals.minhash import compute_minhash
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.signals.tracks import group_into_tracks
from wfm_jax.signals.units import convert_units
from wfm_jax.signals.windows import Windower

MINUTE_GRID = Preprocessing(rate_hz=1 / 60, seconds=3600, min_seconds=0)
WAVEFORM_GRID = Preprocessing(rate_hz=30, seconds=10, min_seconds=0)
START = np.datetime64("2024-02-28", "us")


def compute_windows(channels, preprocessing, start=None, **options):
    """Return the window indices, and each channel's windows concatenated in time."""
    (track,) = group_into_tracks([Recording("a", "", tuple(channels), start)], preprocessing)
    windower = Windower(track, preprocessing, ReadOptions(**options))
    indices, values = map(np.concatenate, zip(*windower, strict=True))
    return indices, values.swapaxes(0, 1).reshape(values.shape[1], -1)


def compute_grid_values(channel, preprocessing, **options):
    """Return the concatenated windows of a single undated `channel`."""
    _, (values,) = compute_windows([channel], preprocessing, **options)
    return values


def make_sine(frequency_hz, times):
    return np.sin(2 * np.pi * frequency_hz * times).astype("f4")


@given(st.sets(st.integers(0, 20_000), min_size=1, max_size=300), st.integers(0, 86_399))
def test_binning_matches_pandas(seconds, start_offset_s):
    times = np.array(sorted(seconds), float)
    values = (times % 17).astype("f4")
    start = START + np.timedelta64(start_offset_s, "s")
    channels = (Channel(str(summed), "", values, 1, times, summed) for summed in (False, True))
    indices, (means, totals) = compute_windows(channels, MINUTE_GRID, start)

    minutes = pd.Series(values, start + pd.to_timedelta(times, "s")).resample("min")
    grid = pd.to_datetime((indices[:, None] * 60 + np.arange(60)).ravel(), unit="m")
    assert np.isfinite(means).sum() == minutes.mean().count()
    np.testing.assert_allclose(means, minutes.mean().reindex(grid), 1e-6)
    np.testing.assert_allclose(totals, minutes.sum(min_count=1).reindex(grid))


@given(
    st.lists(
        st.tuples(st.integers(0, 9000), st.integers(1, 5000)), min_size=1, max_size=9, unique=True
    )
)
def test_count_is_spread_over_its_duration(intervals):
    starts, durations = np.array(sorted(intervals), float).T
    channel = Channel("steps", "", durations.astype("f4"), 0, starts, True, durations=durations)
    indices, (actual,) = compute_windows([channel], MINUTE_GRID, START)
    count_by_second = sum(
        np.isin(np.arange(14_400), np.arange(start, start + duration))
        for start, duration in intervals
    )
    hours = indices - START.astype("M8[h]").astype(int)
    expected = count_by_second.reshape(4, 60, 60).sum(2)[hours].ravel()
    np.testing.assert_allclose(actual, np.where(expected, expected, np.nan), 1e-5)
    assert np.nansum(actual) == pytest.approx(durations.sum(), 1e-5)


def test_slow_counts_are_spread_but_levels_and_sparse_counts_are_not():
    slow = np.full(12, 10, "f4")
    sparse = np.where(np.arange(60) % 5, np.nan, 10).astype("f4")
    channels = [
        Channel("slow_count", "", slow, 1 / 300, summed=True),
        Channel("slow_level", "", slow, 1 / 300),
        Channel("sparse_count", "", sparse, 1 / 60, summed=True),
    ]
    _, actual = compute_windows(channels, MINUTE_GRID)
    np.testing.assert_allclose(actual, [np.full(60, 2), sparse, sparse])


def test_rounded_sample_rate_does_not_drift():
    values = np.arange(6000, dtype="f4")
    actual = compute_grid_values(Channel("v", "", values, 0.0167), MINUTE_GRID)
    assert np.array_equal(actual, values)


def test_slow_clock_is_resampled_by_timestamp_without_aliasing():
    times = np.arange(6000) / 98.5
    values = make_sine(3, times) + make_sine(27, times)  # 27 Hz would alias to 3 Hz.
    actual = compute_grid_values(Channel("v", "", values, 100, times), WAVEFORM_GRID)
    np.testing.assert_allclose(actual[30:1790], make_sine(3, np.arange(30, 1790) / 30), atol=2e-3)


def test_equal_rate_is_unchanged_and_lower_rate_is_interpolated():
    values = np.random.default_rng(0).normal(size=600).astype("f4")
    actual = compute_grid_values(Channel("v", "", values, 30), WAVEFORM_GRID)
    np.testing.assert_allclose(actual, values, atol=1e-6)

    values = make_sine(1, np.arange(400) / 20)
    actual = compute_grid_values(Channel("v", "", values, 20), WAVEFORM_GRID)
    np.testing.assert_allclose(actual[:-1], make_sine(1, np.arange(599) / 30), atol=2e-3)


def test_sample_rate_may_change_within_a_recording():
    times = np.r_[np.arange(3000) / 100, 30 + np.arange(600) / 20]
    actual = compute_grid_values(Channel("v", "", make_sine(1, times), 100, times), WAVEFORM_GRID)
    np.testing.assert_allclose(actual[5:-5], make_sine(1, np.arange(5, 1795) / 30), atol=0.02)


@given(st.integers(50, 900), st.integers(1, 500), st.booleans())
def test_filters_and_interpolation_do_not_cross_a_gap(gap_start, gap_length, gap_is_nan):
    gap_stop = gap_start + gap_length
    times = np.arange(2000) / 100
    values = np.where(np.arange(2000) < gap_start, 1, 5).astype("f4")
    values[gap_start:gap_stop] = np.nan
    rows = slice(None) if gap_is_nan else ~np.isnan(values)
    actual = compute_grid_values(Channel("v", "", values[rows], 100, times[rows]), WAVEFORM_GRID)
    assert set(np.round(actual[~np.isnan(actual)], 3)) == {1, 5}
    assert np.isnan(actual[int(np.ceil(gap_start * 0.3)) : int(gap_stop * 0.3)]).all()


def test_band_pass_is_stable_at_1000_hz_and_masks_a_constant_run():
    times = np.arange(60_000) / 1000
    values = 2000 + make_sine(2, times) + make_sine(50, times)
    values[50_000:55_000] = 2000
    preprocessing = Preprocessing(125, 10, 0, low_hz=0.5, high_hz=12)
    actual = compute_grid_values(Channel("v", "", values, 1000), preprocessing)
    expected = make_sine(2, np.arange(1250, 5000) / 125)
    np.testing.assert_allclose(actual[1250:5000], expected, atol=2e-3)
    assert np.isnan(actual[6251:6874]).all()


@pytest.mark.parametrize("preprocessing", [Preprocessing(30, 10, 0, low_hz=0.5), MINUTE_GRID])
def test_result_is_independent_of_chunks_blocks_and_spilling(preprocessing, monkeypatch):
    values = np.random.default_rng(0).normal(size=30_000).astype("f4")
    _, (expected,) = compute_windows([Channel("v", "", values, 100)], preprocessing, START)
    monkeypatch.setattr(streams, "_MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(blocks, "BLOCK_SAMPLES", 4000)
    chunks = [
        Channel("v", "", values[start : start + 7000], 100, offset_s=start / 100)
        for start in (7000, 0, 28_000, 21_000, 14_000, 3000)
    ]
    recordings = [Recording("a", "", (chunk,), START) for chunk in chunks]
    with closing(streams.SpillBuffer()) as spill_buffer:
        (track,) = group_into_tracks(recordings, preprocessing, spill_buffer)
        windower = Windower(track, preprocessing, ReadOptions(), parallel=True)
        actual = np.concatenate([windows.values for windows in windower])
    np.testing.assert_allclose(actual.ravel(), expected, atol=1e-4)


def test_device_clock_is_shifted_to_local_time_after_a_clock_change():
    channel = Channel("v", "", np.arange(2880, dtype="f4"), 1 / 60)
    recording = Recording("a", "", (channel,), np.datetime64("2024-03-30"), "device")
    (track,) = group_into_tracks([recording], MINUTE_GRID, zone="Europe/Paris")
    times, values, _ = track.streams["v"].read_samples(track.first, track.last + 1)
    assert times[values == 2160].astype("M8[ns]") == np.datetime64("2024-03-31T13:00")


def test_overlapping_clock_epochs_are_merged_unless_they_conflict():
    def make_recording(clock_epoch, start, stop, lag_s=0.0):
        times = np.arange(start, stop) / 30 + lag_s
        channel = Channel("v", "", make_sine(1, times), 30, times)
        return Recording("a", "", (channel,), stretch=clock_epoch)

    recordings = [
        make_recording(0, 300, 900),
        make_recording(1, 0, 400),
        make_recording(2, 500, 800, lag_s=0.01),
    ]
    tracks = group_into_tracks(recordings, WAVEFORM_GRID)
    actual = [(track.first, track.is_conflicting) for track in tracks]
    assert actual == [(0, False), (16_676_666_667, True)]


def simulate_wrist_acceleration(gain=1.0, offset=0.0):
    """Return true and recorded acceleration at 10 Hz.

    100 poses of 20 s, each followed by 10 s of movement, precede 2 hours of non-wear.
    """
    rng = np.random.default_rng(0)
    poses = rng.normal(size=(100, 3))
    worn = np.repeat(poses / np.linalg.norm(poses, axis=1, keepdims=True), 300, 0)
    is_moving = np.arange(30_000) % 300 >= 200
    worn += is_moving[:, None] * rng.normal(0, 0.3, worn.shape)
    true_values = np.concatenate([worn, np.tile([0, 0, 1.0], (72_000, 1)), worn[200:300]])
    true_values += rng.normal(0, 0.003, true_values.shape)
    return true_values, (true_values * gain + offset).astype("f4")


def make_axis_channels(values, unit):
    return [Channel(axis, unit, column, 10) for axis, column in zip(AXES, values.T, strict=True)]


@pytest.mark.parametrize(("unit", "scale"), [("g", 1), ("", 9.80665)])
def test_calibration_recovers_gravity_and_non_wear_is_masked(unit, scale):
    true_values, recorded = simulate_wrist_acceleration(
        gain=np.array([1.04, 0.97, 1.02]), offset=np.array([0.05, -0.03, 0.02])
    )
    channels = make_axis_channels(recorded * scale, unit)
    _, actual = compute_windows(channels, Preprocessing(10, 10, 0))
    np.testing.assert_allclose(actual[:, :30_000], true_values[:30_000].T, atol=3e-3)
    assert np.isnan(actual[:, 30_000:102_000]).all()
    assert np.isfinite(actual[:, 102_000:]).all()


def test_calibration_is_skipped_for_an_accurate_device_or_an_uncovered_sphere():
    true_values, _ = simulate_wrist_acceleration()
    points = true_values[:30_000:300]
    assert "no calibration" in acceleration.fit_calibration(points).outcome
    assert (acceleration.fit_calibration(np.abs(points) * 1.1).gain == 1).all()


def test_binned_raw_acceleration_gets_an_enmo_channel():
    true_values, recorded = simulate_wrist_acceleration()
    _, actual = compute_windows(make_axis_channels(recorded, "g"), MINUTE_GRID)
    enmo = np.maximum(np.linalg.norm(true_values[:30_000], axis=1) - 1, 0)
    np.testing.assert_allclose(actual[3, :50], enmo.reshape(-1, 600).mean(1), atol=1e-5)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=12), st.integers(1, 40))
def test_long_runs_of_zeros_are_non_wear(run_lengths, zero_minutes):
    run_values = np.arange(len(run_lengths), dtype="f4") % 2
    values = np.repeat(run_values, run_lengths)
    is_long_zero_run = (run_values == 0) & (np.array(run_lengths) >= zero_minutes)
    expected = np.where(np.repeat(is_long_zero_run, run_lengths), np.nan, values)
    channel = Channel("steps", "", values, 1 / 60)
    actual = compute_grid_values(channel, MINUTE_GRID, zero_minutes=zero_minutes)
    np.testing.assert_array_equal(actual[: len(values)], expected)


@pytest.mark.parametrize(
    ("name", "unit", "value", "expected_unit", "expected_value"),
    [
        ("x", "m/s²", 9.80665, "g", 1),
        ("x", "mg", 500, "g", 0.5),
        ("ecg", "uV", 1500, "mV", 1.5),
        ("temperature", "degF", 212, "c", 100),
        ("distance", "mi", 1, "m", 1609.344),
        ("glucose", "mg/dL", 180.16, "mmol/L", 10),
        ("dose", "mg", 3, "mg", 3),
    ],
)
def test_unit_conversion(name, unit, value, expected_unit, expected_value):
    converted = convert_units(Channel(name, unit, np.array([value], "f4"), 1))
    assert converted.unit == expected_unit
    assert converted.values[0] == pytest.approx(expected_value, 1e-5)


def test_minhash_matches_a_cropped_copy_and_no_other_subject():
    values, other_values = np.random.default_rng(0).poisson(70, (2, 20_000)).astype("f4")
    signature = compute_minhash(values)
    assert len(np.intersect1d(signature, compute_minhash(values[7777:9777]))) > 3
    assert not len(np.intersect1d(signature, compute_minhash(other_values)))
    assert not len(compute_minhash(np.tile(np.float32([0, 1, 2]), 999)))
