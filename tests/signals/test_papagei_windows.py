"""PaPaGei's preprocessing, through `ingest`."""

import numpy as np
import pytest

import wfm_jax
from wfm_jax.data.dataset import Dataset
from wfm_jax.signals.features.morphology import compute_morphology


def ingest_waveform(tmp_path, values, rate_hz, **segment_settings):
    """Return the `papagei-s` dataset of `values`, and its windows."""
    np.save(tmp_path / "a.npy", values)
    settings = {f"segments.{key}": value for key, value in segment_settings.items()}
    wfm_jax.ingest(tmp_path / "a.npy", "papagei-s", tmp_path / "data", rate=rate_hz, set=settings)
    dataset = Dataset(tmp_path / "data")
    return dataset, dataset.read_segments(np.arange(len(dataset)))[:, 0]


@pytest.mark.parametrize("rate_hz", [125, 1000])
def test_frequency_response_matches_papagei(tmp_path, rate_hz):
    gain_by_hz = {0.5: 0.01, 0.6: 0.33, 1: 0.99, 3: 0.94, 5: 0.83, 8: 0.56, 12: 0.003}
    times = np.arange(90 * rate_hz) / rate_hz
    values = 500 + sum(np.sin(2 * np.pi * frequency * times) for frequency in gain_by_hz)
    _, windows = ingest_waveform(tmp_path, values, rate_hz, standardise=False)
    frequency_bins = [round(10 * frequency) for frequency in gain_by_hz]
    gains = np.abs(np.fft.rfft(windows[4]))[frequency_bins] / 625
    # The moving average spans 48 ms at 125 Hz, and 50 ms at 1000 Hz.
    tolerance = 0.007 if rate_hz == 125 else 0.04
    np.testing.assert_allclose(gains, list(gain_by_hz.values()), atol=tolerance)


@pytest.mark.parametrize(("short", "window_count"), [("pad", 2), ("mask", 2), ("drop", 1)])
def test_partial_window_is_padded_masked_or_dropped(tmp_path, short, window_count):
    dataset, windows = ingest_waveform(tmp_path, np.sin(np.arange(12_100) / 130), 1000, short=short)
    assert len(dataset) == window_count
    assert dataset.preprocessing.short == short
    expected_measures = compute_morphology(windows[:1], 125)
    np.testing.assert_allclose(dataset.get_measures(np.arange(1)), expected_measures)
    if window_count == 2:
        clip_indices = np.flatnonzero(np.nan_to_num(windows[1]))
        assert clip_indices[0] == (493 if short == "pad" else 0)
        assert len(clip_indices) == 263
        assert windows[1, clip_indices].std() == pytest.approx(1, 1e-3)
        assert np.isnan(dataset.get_measures(np.array([1]))).all()
