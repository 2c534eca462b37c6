"""Binning samples onto a slow grid: counts are summed, and levels are averaged."""

import numpy as np
from jaxtyping import Float

from wfm_jax.signals.streams import Samples

# In bins. These keep rounding errors from moving a time at a bin edge across it.
_SAMPLE_TOLERANCE = 1e-4
_INTERVAL_TOLERANCE = 1e-6
_MIN_INTERVAL_LENGTH = 1e-3


def bin_samples(
    samples: Samples, summed: bool, start_ns: int, step_ns: float, bin_count: int
) -> tuple[Float[np.ndarray, " bins"], Float[np.ndarray, " bins"]]:
    """Aggregate samples into consecutive bins of equal length.

    Args:
        samples: Observed samples. One with a duration is spread over the bins that it overlaps.
        summed: Whether to sum the values in a bin instead of averaging them.
        start_ns: Start of the first bin.
        step_ns: Length of a bin.
        bin_count: Number of bins. Samples outside them are ignored.

    Returns:
        The value of each bin, NaN if it is empty, and its weight: the number of samples, or their
        total overlap in bins if they have durations.
    """
    positions = (samples.times - start_ns) / step_ns + _SAMPLE_TOLERANCE
    if samples.durations is None:
        bins = np.floor(positions).astype(np.int64)
        values = samples.values
        weights = None
    else:
        starts = positions - _SAMPLE_TOLERANCE
        lengths = samples.durations / step_ns
        bins, values, weights = _split_intervals(starts, lengths, samples.values, summed, bin_count)
    if len(bins) and (bins.min() < 0 or bins.max() >= bin_count):
        is_inside = (bins >= 0) & (bins < bin_count)
        bins = bins[is_inside]
        values = values[is_inside]
        weights = None if weights is None else weights[is_inside]
    bin_weights = np.bincount(bins, weights, bin_count)
    totals = np.bincount(bins, values, bin_count)
    with np.errstate(invalid="ignore"):
        bin_values = totals if summed else totals / bin_weights
    return np.where(bin_weights > 0, bin_values, np.nan), bin_weights


def _split_intervals(
    starts: np.ndarray, lengths: np.ndarray, values: np.ndarray, summed: bool, bin_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split intervals, measured in bins, at bin edges. The total of a `summed` value is preserved.

    Returns the bin index, the weighted value and the overlap of each part.
    """
    lengths = np.maximum(lengths, _MIN_INTERVAL_LENGTH)
    ends = starts + lengths
    first_bins = np.clip(np.floor(starts + _INTERVAL_TOLERANCE), 0, bin_count).astype(np.int64)
    stop_bins = np.clip(np.ceil(ends - _INTERVAL_TOLERANCE), 0, bin_count).astype(np.int64)
    part_counts = np.maximum(stop_bins - first_bins, 0)
    first_parts = np.cumsum(part_counts) - part_counts
    sample_indices = np.arange(len(starts)).repeat(part_counts)
    bins = np.arange(len(sample_indices)) - (first_parts - first_bins)[sample_indices]
    overlaps = np.minimum(ends[sample_indices], bins + 1) - np.maximum(starts[sample_indices], bins)
    fractions = overlaps / lengths[sample_indices] if summed else overlaps
    return bins, values[sample_indices] * fractions, overlaps
