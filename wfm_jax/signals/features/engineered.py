"""Engineered features of a segment: the baseline that a learned model has to beat."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from wfm_jax.readers.recording import AXES
from wfm_jax.signals.channel_selection import matches_signal
from wfm_jax.signals.features.rocket import compute_rocket_features
from wfm_jax.signals.preprocessing import Preprocessing

type FeatureExtractor = Callable[[Float[np.ndarray, "B C L"]], Float[np.ndarray, "B F"]]

_PULSE_SIGNALS = ("ppg", "ecg")
_QUANTILES = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 1])
_THRESHOLDS = (-1, -0.5, 0, 0.5, 1, 1.25, 1.5)  # In standard deviations.
_AUTOCORRELATION_LAGS = (1, 2, 5, 15, 60)  # In samples.
_PROFILE_BIN_COUNT = 12
_MAX_CORRELATED_CHANNELS = 8
_MIN_STD = 1e-3


def get_feature_extractors(
    channel_names: list[str], preprocessing: Preprocessing
) -> dict[str, FeatureExtractor]:
    """Choose the feature baselines for a dataset.

    Args:
        channel_names: Names of the channels. Each waveform channel gets the features of the signal
            that its name suggests.
        preprocessing: The dataset's grid and default signal.

    Returns:
        By the name of the baseline, a function from normalized segments to features.
    """
    if not preprocessing.is_waveform:
        return {"engineered": compute_summary_features}
    indices_by_signal = defaultdict(list)
    for index, name in enumerate(channel_names):
        indices_by_signal[_infer_signal(name, preprocessing.signal)].append(index)

    def compute_waveform_features(values: Float[np.ndarray, "B C L"]) -> Float[np.ndarray, "B F"]:
        features = [
            _compute_signal_features(values[:, indices], preprocessing.rate_hz, signal)
            for signal, indices in indices_by_signal.items()
        ]
        return np.hstack(features)

    return {"engineered": compute_waveform_features, "random convolutions": compute_rocket_features}


def _infer_signal(channel_name: str, default: str) -> str:
    if channel_name in AXES:
        return "acceleration"
    return next((name for name in _PULSE_SIGNALS if matches_signal(name, channel_name)), default)


def _compute_signal_features(
    values: Float[np.ndarray, "B C L"], rate_hz: float, signal: str
) -> Float[np.ndarray, "B F"]:
    # Imported here because SciPy is slow to import.
    from wfm_jax.signals.features.waveform import compute_motion_features, compute_pulse_features

    if signal in _PULSE_SIGNALS:
        return compute_pulse_features(values, rate_hz, signal)
    if signal == "acceleration" and values.shape[1] == len(AXES):
        return compute_motion_features(values, rate_hz)
    return compute_summary_features(values)


def compute_summary_features(values: Float[np.ndarray, "B C L"]) -> Float[np.ndarray, "B F"]:
    """Compute generic statistics of each channel, and correlations between channels.

    Args:
        values: Normalized segments, NaN where missing.

    Returns:
        Moments, quantiles, time above thresholds, fragmentation, autocorrelations, a profile over
        time, and the correlations among the first 8 channels.
    """
    batch_size, channel_count, length = values.shape
    observed = ~np.isnan(values)
    count = observed.sum(-1)
    mean = _compute_masked_mean(values, observed)
    centered = np.where(observed, values - mean[..., None].astype(np.float32), 0)
    std = np.sqrt(_compute_masked_mean(centered**2, observed))
    z_scores = centered / np.maximum(np.nan_to_num(std), _MIN_STD)[..., None].astype(np.float32)
    quantile_ranks = (np.maximum(count - 1, 0)[..., None] * _QUANTILES).round().astype(int)
    both_observed = observed[..., 1:] & observed[..., :-1]
    features = [
        observed.mean(-1),
        mean,
        std,
        _compute_masked_mean(z_scores * z_scores * z_scores, observed),
        _compute_masked_mean(np.exp(2 * values), observed) ** 0.5,
        np.take_along_axis(np.sort(values), quantile_ranks, -1),
        _compute_masked_mean(np.abs(np.diff(values)), both_observed),
    ]

    for threshold in _THRESHOLDS:
        is_above = values > threshold
        above_count = np.count_nonzero(is_above, axis=-1)
        is_down_crossing = is_above[..., :-1] & ~is_above[..., 1:] & both_observed
        fragmentation = np.count_nonzero(is_down_crossing, axis=-1) / (above_count + 1)
        features += [above_count / np.maximum(count, 1), np.log1p(above_count), fragmentation]

    for lag in _AUTOCORRELATION_LAGS:
        if lag < length:
            products = np.einsum("bcl,bcl->bc", z_scores[..., lag:], z_scores[..., :-lag])
            features.append(products / np.maximum(count, 1))

    bin_count = min(_PROFILE_BIN_COUNT, length)
    value_bins = np.array_split(values, bin_count, -1)
    observed_bins = np.array_split(observed, bin_count, -1)
    for bin_values, bin_observed in zip(value_bins, observed_bins, strict=True):
        features += [_compute_masked_mean(bin_values, bin_observed), bin_observed.mean(-1)]

    left, right = np.triu_indices(min(channel_count, _MAX_CORRELATED_CHANNELS), 1)
    pair_counts = observed.astype(np.float32) @ observed.swapaxes(1, 2).astype(np.float32)
    correlations = z_scores @ z_scores.swapaxes(1, 2) / np.maximum(pair_counts, 1)
    features.append(correlations[:, left, right])
    return np.concatenate([feature.reshape(batch_size, -1) for feature in features], 1)


def _compute_masked_mean(
    values: Float[np.ndarray, "B C L"], mask: Bool[np.ndarray, "B C L"]
) -> Float[np.ndarray, "B C"]:
    """Return the mean of `values` under `mask` along the last axis, NaN where it is empty."""
    count = np.count_nonzero(mask, axis=-1)
    return np.where(mask, values, 0).sum(-1) / np.where(count > 0, count, np.nan)
