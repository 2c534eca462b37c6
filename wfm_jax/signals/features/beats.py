"""Beat detection in PPG and ECG, and heart rate variability. Rows are padded with NaN."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from wfm_jax.signals.features.nan_statistics import (
    compute_fraction,
    compute_quantiles,
    nanmean,
    nanstd,
)

_MIN_BEAT_SECONDS = {"ppg": 0.28, "ecg": 0.22}
_MAX_BEAT_SECONDS = 2.0
_MIN_RELATIVE_STRENGTH = 0.45  # As a fraction of a typical beat's strength.
_MIN_PADDING_SECONDS = 0.25  # A value that is constant for this long is padding.
_MIN_SIGMA_SAMPLES = 0.8
_MIN_BEAT_COLUMNS = 4  # The rhythm features take differences of up to this many beats.
_SIMILAR_INTERVAL_SECONDS = 0.03


def mask_padding(values: Float[np.ndarray, "N L"], rate_hz: float) -> Float[np.ndarray, "N L"]:
    """Return `values`, sampled at `rate_hz`, with NaN wherever they are constant for 0.25 s.

    Any constant counts, because normalization may have shifted zero padding.
    """
    width = 2 * max(1, round(_MIN_PADDING_SECONDS * rate_hz / 2)) + 1
    equals_next = np.diff(values, append=values[:, -1:]) == 0
    is_padding = ndimage.maximum_filter1d(ndimage.minimum_filter1d(equals_next, width), width)
    is_padding[:, 1:] |= is_padding[:, :-1].copy()
    return np.where(is_padding, np.nan, values)


def _apply_gaussian_filter(
    values: Float[np.ndarray, "N L"], rate_hz: float, sigma_seconds: float, order: int = 0
) -> Float[np.ndarray, "N L"]:
    """Convolve with a Gaussian or its derivative of `order`. NaN stays NaN.

    Gaps are forward-filled for the convolution, so that their edges create no step.
    """
    observed = ~np.isnan(values)
    filled = values
    if not observed.all():
        indices = np.where(observed, np.arange(values.shape[1]), observed.argmax(1)[:, None])
        filled = np.nan_to_num(np.take_along_axis(values, np.maximum.accumulate(indices, 1), 1))
    sigma = max(sigma_seconds * rate_hz, _MIN_SIGMA_SAMPLES)
    filtered = ndimage.gaussian_filter1d(filled, sigma, 1, order, mode="nearest")
    return np.where(observed, filtered, np.nan)


def find_beats(
    values: Float[np.ndarray, "N L"], rate_hz: float, signal: str
) -> Float[np.ndarray, "N K"]:
    """Locate the steepest rise of each PPG pulse, or the middle of each QRS complex.

    Args:
        values: One window in each row, NaN where missing.
        rate_hz: Sample rate.
        signal: `ppg` or `ecg`.

    Returns:
        The positions of each row's beats in fractional samples, padded with NaN.
    """
    if signal == "ppg":
        strength = _apply_gaussian_filter(values, rate_hz, 0.025, order=1)
    else:
        # The second derivative passes a band around 15 Hz. Its envelope ignores the polarity.
        curvature = _apply_gaussian_filter(values, rate_hz, 0.015, order=2)
        strength = np.sqrt(_apply_gaussian_filter(curvature**2, rate_hz, 0.03))
    is_beat = _find_peaks(strength, np.isnan(values), rate_hz, _MIN_BEAT_SECONDS[signal])

    # Refine each peak to the vertex of the parabola through it and its two neighbors.
    rows, indices = np.nonzero(is_beat)
    left, peak, right = (strength[rows, indices + shift].astype(float) for shift in (-1, 0, 1))
    column_count = max(_MIN_BEAT_COLUMNS, is_beat.sum(1).max(initial=0))
    positions = np.full((len(values), column_count), np.nan)
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    positions[rows, columns] = indices + (left - right) / (2 * (left - 2 * peak + right))
    return positions


def _find_peaks(
    strength: Float[np.ndarray, "N L"],
    missing: Bool[np.ndarray, "N L"],
    rate_hz: float,
    min_distance_seconds: float,
) -> Bool[np.ndarray, "N L"]:
    """Return the local maxima of `strength` that are strong enough and have both neighbors."""
    filled = np.nan_to_num(strength)

    def compute_local_maximum(radius_seconds: float) -> np.ndarray:
        return ndimage.maximum_filter1d(filled, 2 * max(1, round(radius_seconds * rate_hz)) + 1)

    # The clip keeps an artifact from hiding its neighbors, and noise in a pause from passing.
    nearby = compute_local_maximum(_MAX_BEAT_SECONDS / 2)
    typical = compute_quantiles(np.where(missing, np.nan, nearby), 0.5)[0][:, None]
    is_peak = filled > _MIN_RELATIVE_STRENGTH * np.clip(nearby, typical / 2, typical)
    is_peak &= filled == compute_local_maximum(min_distance_seconds)
    is_peak[:, 1:-1] &= (strength[:, 1:-1] > strength[:, :-2]) & ~np.isnan(strength[:, 2:])
    is_peak[:, [0, -1]] = False
    return is_peak


def compute_beat_intervals(
    positions: Float[np.ndarray, "N K"], values: Float[np.ndarray, "N L"], rate_hz: float
) -> Float[np.ndarray, "N K-1"]:
    """Return the seconds between the beats at `positions` in `values`, sampled at `rate_hz`.

    An interval that spans a gap in `values` is NaN, because the gap may hide a beat.
    """
    indices = np.nan_to_num(positions).astype(int)
    missing_counts = np.take_along_axis(np.isnan(values).cumsum(1), indices, 1)
    return np.where(np.diff(missing_counts) == 0, np.diff(positions) / rate_hz, np.nan)


def compute_rhythm_features(
    intervals: Float[np.ndarray, "N K"],
) -> dict[str, Float[np.ndarray, " N"]]:
    """Return heart rate and variability features, by name, of beat `intervals` in seconds."""
    shortest, lower, median, upper, longest = compute_quantiles(intervals, 0, 0.25, 0.5, 0.75, 1)
    relative = intervals / median[:, None]
    differences = np.diff(intervals)
    rmssd = np.sqrt(nanmean(differences**2))
    jumps = np.abs(np.diff(relative))
    small_jump, median_jump, large_jump = compute_quantiles(jumps, 0.25, 0.5, 0.9)
    (alternate_jump,) = compute_quantiles(np.abs(relative[:, 2:] - relative[:, :-2]), 0.5)
    poincare_sd1 = nanstd(differences) / 2**0.5
    poincare_sd2 = nanstd(intervals[:, 1:] + intervals[:, :-1]) / 2**0.5
    turns = differences[:, 1:] * differences[:, :-1]
    entropy, sample_entropy = _compute_entropies(intervals)
    return {
        "heart_rate": 60 / nanmean(intervals),
        "median_interval": median,
        "tachycardia": np.clip(60 / median - 95, 0, 15),
        "bradycardia": np.clip(55 - 60 / median, 0, 10),
        "shortest": shortest / median,
        "longest": np.log(longest / median),
        "cv": _log_dispersion(nanstd(intervals) / nanmean(intervals)),
        "iqr": _log_dispersion((upper - lower) / median),
        "rmssd": _log_dispersion(rmssd),
        "small_jump": _log_dispersion(small_jump),
        "median_jump": _log_dispersion(median_jump),
        "large_jump": _log_dispersion(large_jump),
        "alternate_jump": _log_dispersion(alternate_jump),
        "pnn20": compute_fraction(np.abs(differences) > 0.02, differences),
        "pnn50": compute_fraction(np.abs(differences) > 0.05, differences),
        "premature": compute_fraction(relative < 0.82, relative),
        "regular": compute_fraction(np.abs(relative - 1) < 0.05, relative),
        "poincare_ratio": _log_dispersion(poincare_sd1) - _log_dispersion(poincare_sd2),
        "turning_points": compute_fraction(turns < 0, turns),
        "entropy": entropy,
        "sample_entropy": sample_entropy + 0 * rmssd,  # NaN where `rmssd` is NaN.
    }


def _log_dispersion(dispersion: np.ndarray) -> np.ndarray:
    """Take a logarithm, because dispersions span decades and the head that reads them is linear."""
    return np.log(dispersion + 0.003)


def _compute_entropies(
    intervals: Float[np.ndarray, "N K"],
) -> tuple[Float[np.ndarray, " N"], Float[np.ndarray, " N"]]:
    """Return the entropy of the distribution of `intervals`, and their sample entropy."""
    distances = np.abs(intervals[:, :, None] - intervals[:, None])
    is_similar = distances < _SIMILAR_INTERVAL_SECONDS
    entropy = -nanmean(np.log(compute_fraction(is_similar, distances)))

    # Of the similar pairs of intervals that have successors, count those with similar successors.
    off_diagonal = ~np.eye(intervals.shape[1], dtype=bool)
    is_match = (is_similar & off_diagonal)[:, :-1, :-1] & ~np.isnan(distances[:, 1:, 1:])
    continued_count = (is_match & is_similar[:, 1:, 1:]).sum((1, 2))
    return entropy, np.log((is_match.sum((1, 2)) + 2) / (continued_count + 0.5))
