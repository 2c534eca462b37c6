"""Raw triaxial acceleration: unit detection, calibration against gravity, and non-wear."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.readers.intervals import find_true_runs
from wfm_jax.readers.recording import GRAVITY
from wfm_jax.signals.preprocessing import SECOND_NS
from wfm_jax.signals.streams import Samples

EPOCH_NS = 10 * SECOND_NS
MIN_RATE_HZ = 5
"""Slower acceleration is treated as an ordinary channel, not as raw."""

_MIN_SAMPLES_PER_EPOCH = 5
_MAX_STILL_STD_G = 0.013
_MIN_NON_WEAR_NS = 90 * 60 * SECOND_NS
_GRAVITY_BY_UNIT = {"g": 1, "m/s2": GRAVITY, "mg": 1000}

_MIN_CALIBRATION_POINTS = 50
_MIN_POINT_MAGNITUDE_G = 0.5
_MIN_AXIS_COVERAGE_G = 0.3  # Each axis must reach this value in both directions.
_MAX_CALIBRATED_ERROR_G = 0.01
_MAX_CALIBRATION_ITERATIONS = 1000
_MIN_RELATIVE_IMPROVEMENT = 1e-4
_OUTLIER_QUANTILE = 0.995


class EpochStatistics(NamedTuple):
    """Start time, and mean and standard deviation by axis, of each 10 s epoch that has samples."""

    start_ns: Int[np.ndarray, " E"]
    mean: Float[np.ndarray, "E 3"]
    std: Float[np.ndarray, "E 3"]


class Calibration(NamedTuple):
    """The correction `values * gain + offset` by axis. `outcome` is counted in `notes`."""

    gain: Float[np.ndarray, " 3"]
    offset: Float[np.ndarray, " 3"]
    outcome: str


def compute_epoch_statistics(blocks: Iterable[tuple[int, Sequence[Samples]]]) -> EpochStatistics:
    """Return the statistics of `blocks`: pairs of an epoch's start time and the three axes."""
    parts = [EpochStatistics(np.zeros(0, int), np.zeros((0, 3)), np.zeros((0, 3)))]
    for start_ns, axes in blocks:
        if not all(len(axis.times) for axis in axes):
            continue
        epoch_starts = np.arange(start_ns, max(axis.times[-1] for axis in axes) + 1, EPOCH_NS)
        moments = [_compute_moments(axis, epoch_starts) for axis in axes]
        count, mean, mean_square = np.stack(moments, -1)
        std = np.sqrt(np.maximum(mean_square - mean**2, 0))
        is_valid = (count >= _MIN_SAMPLES_PER_EPOCH).all(1)
        parts.append(EpochStatistics(epoch_starts[is_valid], mean[is_valid], std[is_valid]))
    return EpochStatistics(*map(np.concatenate, zip(*parts, strict=True)))


def _compute_moments(axis: Samples, epoch_starts: np.ndarray) -> Float[np.ndarray, "3 E"]:
    """Return the sample count, mean and mean square of `axis` in each epoch."""
    start_indices = np.searchsorted(axis.times, epoch_starts)
    count = np.diff(start_indices, append=len(axis.values))
    # The appended zero is a valid index for epochs that start after the last sample.
    values = np.append(axis.values.astype(float), 0)
    mean = np.add.reduceat(values, start_indices) / np.maximum(count, 1)
    mean_square = np.add.reduceat(values * values, start_indices) / np.maximum(count, 1)
    return np.stack([count, mean, mean_square])


def infer_scale_to_g(epochs: EpochStatistics) -> float | None:
    """Return the factor that converts `epochs` to g, or None if no known unit fits gravity."""
    magnitude = np.median(np.linalg.norm(epochs.mean, axis=1)) if len(epochs.mean) else 0
    for gravity in _GRAVITY_BY_UNIT.values():
        if 0.6 < magnitude / gravity < 1.4:
            return 1 / gravity
    return None


def is_still(epochs: EpochStatistics) -> Bool[np.ndarray, " E"]:
    """Return which `epochs`, in g, have a standard deviation below 13 mg on every axis."""
    return epochs.std.max(1) < _MAX_STILL_STD_G


def fit_calibration(points: Float[np.ndarray, "N 3"]) -> Calibration:
    """Fit the gain and offset that put still epochs on the unit sphere (van Hees et al., 2014).

    Args:
        points: Mean acceleration of each still epoch, in g.

    Returns:
        The fitted calibration. It is the identity if `points` do not cover the sphere, are already
        calibrated, or cannot be fitted to within 10 mg.
    """
    points = points[np.linalg.norm(points, axis=1) > _MIN_POINT_MAGNITUDE_G]
    if (
        len(points) < _MIN_CALIBRATION_POINTS
        or (points.max(0) < _MIN_AXIS_COVERAGE_G).any()
        or (points.min(0) > -_MIN_AXIS_COVERAGE_G).any()
    ):
        return _make_identity_calibration("recordings not calibrated, with too few still positions")
    gain = np.ones(3)
    offset = np.zeros(3)
    best_error = np.inf
    for iteration in range(_MAX_CALIBRATION_ITERATIONS):
        corrected = points * gain + offset
        magnitude = np.linalg.norm(corrected, axis=1, keepdims=True)
        error = np.abs(magnitude - 1)
        if iteration == 0 and error.mean() < _MAX_CALIBRATED_ERROR_G:
            return _make_identity_calibration("recordings that needed no calibration")
        if error.mean() > best_error * (1 - _MIN_RELATIVE_IMPROVEMENT):
            break
        best_error = error.mean()

        # Regress the nearest points of the sphere on the corrected points, axis by axis.
        weights = np.maximum(1 - error / max(np.quantile(error, _OUTLIER_QUANTILE), 1e-12), 1e-9)
        target = corrected / magnitude
        corrected_mean = _compute_weighted_mean(corrected, weights)
        centered = corrected - corrected_mean
        covariance = _compute_weighted_mean(centered * target, weights)
        slope = covariance / _compute_weighted_mean(centered**2, weights)
        gain = gain * slope
        offset = offset * slope + _compute_weighted_mean(target, weights) - slope * corrected_mean
    if best_error >= _MAX_CALIBRATED_ERROR_G:
        return _make_identity_calibration("recordings whose calibration failed")
    return Calibration(gain, offset, "recordings calibrated")


def _make_identity_calibration(outcome: str) -> Calibration:
    return Calibration(np.ones(3), np.zeros(3), outcome)


def _compute_weighted_mean(
    values: Float[np.ndarray, "N 3"], weights: Float[np.ndarray, "N 1"]
) -> Float[np.ndarray, " 3"]:
    return (weights * values).sum(0) / weights.sum()


def find_non_wear_intervals(epochs: EpochStatistics) -> Int[np.ndarray, "R 2"]:
    """Return the start and stop times at which `epochs` are still for more than 90 minutes.

    A gap in the samples, such as a device's idle sleep, does not end an interval.
    """
    start_indices, stop_indices = find_true_runs(is_still(epochs)).T
    starts = epochs.start_ns[start_indices]
    stops = epochs.start_ns[stop_indices - 1] + EPOCH_NS
    return np.stack([starts, stops], 1)[stops - starts > _MIN_NON_WEAR_NS]


def compute_enmo(axes: Sequence[Samples]) -> Samples:
    """Return the Euclidean norm minus one of `axes`, clipped at 0, at the times they all have.

    Binned data need this channel, because a minute's mean of each axis hides the movement.
    """
    times = axes[0].times
    for axis in axes[1:]:
        if not np.array_equal(times, axis.times):
            times = np.intersect1d(times, axis.times)
    squared_norm = 0
    for axis in axes:
        is_aligned = len(axis.times) == len(times)
        values = axis.values if is_aligned else axis.values[axis.times.searchsorted(times)]
        squared_norm = squared_norm + values * values
    return Samples(times, np.maximum(np.sqrt(squared_norm) - 1, 0))
