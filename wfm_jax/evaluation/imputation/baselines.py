"""Imputation baselines, in z-scores. They see only visible samples, and default to 0, the mean."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import uniform_filter1d

from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.signals.preprocessing import Preprocessing

WINDOW_RADII = (3, 10, 30, 90, 270)
"""For `window_mean`: the number of visible samples on each side of a gap."""
SMOOTHING_RADII_MINUTES = (15, 60, 180)
"""For `time_of_day`: the minutes on each side of a time of day."""
BASELINE_VARIANTS = (
    "mean",
    "median",
    "nearest",
    "last_value",
    "linear",
    *("window_mean" for _ in WINDOW_RADII),
    *("time_of_day" for _ in SMOOTHING_RADII_MINUTES),
)
"""The baseline of each row of `predict_baselines`. One with several radii is scored at its best."""

_MINUTES_PER_DAY = 1440
_NEIGHBOR_DAYS = 14  # on each side of a segment
_MAX_NEIGHBORS = 64  # segments on each side
_PRIOR_DAYS = 0.5  # the weight of a subject's overall mean, against the days observed at one time


class DailyProfile(NamedTuple):
    """For one channel and each segment, the values of its subject binned by time of day.

    Attributes:
        sums: The sum of the values in each bin.
        counts: The number of values in each bin.
        bins: The bin of each sample of the segment itself.
    """

    sums: Float[np.ndarray, "B T"]
    counts: Float[np.ndarray, "B T"]
    bins: Int[np.ndarray, "B L"]

    def add_values(
        self, values: Float[np.ndarray, "B L"], bins: Int[np.ndarray, "B L"]
    ) -> DailyProfile:
        """Return a profile that also counts the observed `values`, which fall in `bins`."""
        observed = ~np.isnan(values)
        shape = self.sums.shape
        flat_bins = (bins + shape[1] * np.arange(len(bins))[:, None])[observed]
        sums = np.bincount(flat_bins, values[observed], self.sums.size).reshape(shape)
        counts = np.bincount(flat_bins, minlength=self.sums.size).reshape(shape)
        return DailyProfile(self.sums + sums, self.counts + counts, self.bins)

    def select_segments(self, indices: Int[np.ndarray, " N"]) -> DailyProfile:
        """Return the profile of the segments at `indices` in the batch."""
        return DailyProfile(self.sums[indices], self.counts[indices], self.bins[indices])


def compute_daily_profiles(
    normalized_dataset: NormalizedDataset, segment_indices: Int[np.ndarray, " B"]
) -> list[DailyProfile]:
    """Return a profile for each channel of `normalized_dataset`, for the given segments.

    It is built from the nearby segments of the same subject that use the same clock, and excludes
    each of `segment_indices` itself.
    """
    dataset = normalized_dataset.dataset
    preprocessing = normalized_dataset.inputs.preprocessing
    channel_count = len(normalized_dataset.channel_indices)

    def has_same_value(column: str, other_indices: np.ndarray) -> np.ndarray:
        other_values = dataset.read_index_column(column, other_indices).to_numpy()
        return other_values == dataset.read_index_column(column, segment_indices).to_numpy()

    subjects = dataset.get_subject_indices(segment_indices)
    start_seconds, is_dated = normalized_dataset.get_start_times(segment_indices).T
    zeros = np.zeros((len(segment_indices), _count_bins(preprocessing)))
    empty_profile = DailyProfile(zeros, zeros, _compute_bins(start_seconds, preprocessing))
    profiles = [empty_profile] * channel_count
    radius = math.ceil(_NEIGHBOR_DAYS * SECONDS_PER_DAY / preprocessing.seconds)
    radius = min(_MAX_NEIGHBORS, radius)
    for shift in (*range(-radius, 0), *range(1, radius + 1)):
        neighbors = (segment_indices + shift).clip(0, len(dataset) - 1)
        is_usable = neighbors == segment_indices + shift
        is_usable &= dataset.get_subject_indices(neighbors) == subjects
        if not is_usable.any():
            continue
        neighbor_seconds, is_neighbor_dated = normalized_dataset.get_start_times(neighbors).T
        is_usable &= (is_neighbor_dated == is_dated) & has_same_value("clock", neighbors)
        is_usable &= ~has_same_value("content", neighbors)  # a copy would leak the hidden values
        if not is_usable.any():
            continue
        shape = (len(segment_indices), channel_count, preprocessing.samples)
        values = np.full(shape, np.nan, np.float32)
        values[is_usable] = normalized_dataset.read_segments(neighbors[is_usable])
        bins = _compute_bins(neighbor_seconds, preprocessing)
        profiles = [
            profile.add_values(values[:, channel], bins) for channel, profile in enumerate(profiles)
        ]
    return profiles


def _count_bins(preprocessing: Preprocessing) -> int:
    """Return the number of bins in a day: one per sample, but at most one per minute."""
    return max(1, min(_MINUTES_PER_DAY, round(SECONDS_PER_DAY * preprocessing.rate_hz)))


def _compute_bins(
    start_seconds: Float[np.ndarray, " B"], preprocessing: Preprocessing
) -> Int[np.ndarray, "B L"]:
    """Return the time-of-day bin of the midpoint of each sample."""
    midpoints = np.arange(preprocessing.samples) + 0.5
    seconds = start_seconds[:, None] + midpoints * preprocessing.seconds / preprocessing.samples
    return (seconds % SECONDS_PER_DAY * _count_bins(preprocessing) / SECONDS_PER_DAY).astype(int)


def predict_baselines(
    visible: Float[np.ndarray, "B L"],
    target_segments: Int[np.ndarray, " N"],
    target_times: Int[np.ndarray, " N"],
    profile: DailyProfile,
) -> Float[np.ndarray, "variants N"]:
    """Predict hidden samples of one channel with every baseline.

    Args:
        visible: The channel in z-scores, with NaN for hidden and missing samples.
        target_segments: The row in `visible` of each sample to predict.
        target_times: The column in `visible` of each sample to predict. That entry must be NaN.
        profile: The daily profile of each segment, without the segment's own samples.

    Returns:
        The predictions of each of `BASELINE_VARIANTS`.
    """
    is_visible = ~np.isnan(visible)
    # Visible samples are numbered through the whole batch. A final 0 serves the empty segments.
    values = np.append(visible[is_visible].astype(float), 0)
    times = np.append(is_visible.nonzero()[1], 0)
    sentinel = len(values) - 1
    prefix_sums = np.append(0, values.cumsum())
    visible_counts = is_visible.sum(1)
    segment_stop = visible_counts.cumsum()[target_segments]
    segment_start = segment_stop - visible_counts[target_segments]
    next_visible = is_visible.cumsum().reshape(is_visible.shape)[target_segments, target_times]

    def average_range(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        return (prefix_sums[stop] - prefix_sums[start]) / np.maximum(stop - start, 1)

    def clip_to_segment(indices: np.ndarray) -> np.ndarray:
        clipped = indices.clip(segment_start, segment_stop - 1)
        return np.where(segment_start < segment_stop, clipped, sentinel)

    left = clip_to_segment(next_visible - 1)
    right = clip_to_segment(next_visible)
    gap_fraction = (target_times - times[left]) / np.maximum(times[right] - times[left], 1)
    middle_ranks = np.stack([(visible_counts - 1) // 2, visible_counts // 2], 1)
    medians = np.nan_to_num(np.take_along_axis(np.sort(visible, 1), middle_ranks, 1).mean(1))
    window_means = [
        average_range(
            np.maximum(next_visible - radius, segment_start),
            np.minimum(next_visible + radius, segment_stop),
        )
        for radius in WINDOW_RADII
    ]
    full_profile = profile.add_values(visible, profile.bins)
    return np.stack(
        [
            average_range(segment_start, segment_stop),
            medians[target_segments],
            values[np.where(gap_fraction <= 0.5, left, right)],
            values[left],
            values[left] + gap_fraction * (values[right] - values[left]),
            *window_means,
            *_predict_time_of_day(full_profile, target_segments, target_times),
        ]
    )


def _predict_time_of_day(
    profile: DailyProfile, target_segments: np.ndarray, target_times: np.ndarray
) -> list[np.ndarray]:
    """Return the profile's mean at each smoothing radius, shrunk toward its overall mean."""
    bin_count = profile.sums.shape[1]
    bins = profile.bins[target_segments, target_times]
    overall_means = (profile.sums.sum(1) / np.maximum(profile.counts.sum(1), 1))[target_segments]
    predictions = []
    for radius_minutes in SMOOTHING_RADII_MINUTES:
        width = 1 + 2 * round(radius_minutes * bin_count / _MINUTES_PER_DAY)
        sums = uniform_filter1d(profile.sums, width, mode="wrap")[target_segments, bins]
        counts = uniform_filter1d(profile.counts, width, mode="wrap")[target_segments, bins]
        predictions.append((sums + _PRIOR_DAYS * overall_means) / (counts + _PRIOR_DAYS))
    return predictions
