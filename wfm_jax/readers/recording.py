"""`Recording` and `Channel`, which every reader yields, and estimators of the sample period."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Real, UInt64

AXES = ("x", "y", "z")
"""The channel names of triaxial acceleration."""
GRAVITY = 9.80665
"""Standard gravity in m/s^2."""
GAP_STEPS = 1.9
"""An interval of more than this many sample periods is a gap.

One dropped sample exceeds the threshold, and timestamp jitter does not.
"""
LABEL_COLUMNS = ("start", "end", "name", "value")
"""The columns of `Recording.labels`."""

# Longer arrays of intervals are subsampled to about these sizes.
_MAX_AVERAGED_INTERVALS = 65_521
_MAX_SORTED_INTERVALS = 4099
_MAX_RATIO_TO_MEDIAN = 1.5
_REGULAR_TOLERANCE = 0.05

type Clock = Literal["local", "device", "utc"]


@dataclass(frozen=True)
class Channel:
    """The samples of one signal, as the file stores them.

    Ingest normalizes the name, converts the unit and resamples later. A regularly sampled channel
    is placed in time by `rate_hz` and `offset_s`, and any other channel by `times`. `N` is the
    number of samples.

    Attributes:
        name: The name in the file, such as `Heart Rate`. Acceleration is named `x`, `y` and `z`.
        unit: The unit of `values`, such as `bpm`, or an empty string if the file states none.
        values: The samples. A missing sample is NaN, never zero.
        rate_hz: The sample rate in hertz. With `times`, the typical rate, or 0 if there is none.
        times: The time of each sample in seconds from `Recording.start`, in ascending order. None
            if sampling is regular.
        summed: True for a count, such as steps, which is summed within a time bin. False for a
            level, such as heart rate, which is averaged.
        offset_s: The seconds from `Recording.start` to the first sample. Used only without `times`.
        durations: The seconds that each value covers, or None if the file does not state them.
        rows: A hash of the table row of each value, or None. It distinguishes a duplicated row
            from a second count with the same timestamp.
    """

    name: str
    unit: str
    values: Float[np.ndarray, " N"]
    rate_hz: float
    times: Float[np.ndarray, " N"] | None = None
    summed: bool = False
    offset_s: float = 0.0
    durations: Float[np.ndarray, " N"] | None = None
    rows: UInt64[np.ndarray, " N"] | None = None


@dataclass(frozen=True)
class Recording:
    """A chunk of one subject's data.

    A reader yields chunks of bounded size, in any order and with any subset of the channels. The
    chunks of one file that have the same `subject` and `stretch` are concatenated before anything
    is resampled.

    Attributes:
        subject: The subject ID, usually `options.subject_of(path)`.
        source: The path of the file, for messages.
        channels: The channels of this chunk. Empty in a chunk that only reports `lost`.
        start: The date and time that the times of `channels` and `labels` are relative to, or None
            if the date is unknown.
        clock: The clock of `start`. `local` is wall-clock time. `device` is set to local time once
            and ignores later clock changes, such as daylight saving. `utc` is UTC.
        zone: The time zone that the file states for a `utc` clock, such as `Europe/Paris` or
            `UTC+02:00`. `--timezone` overrides it.
        stretch: The index of the clock epoch, a period in which timestamps never decrease. A reader
            changes it wherever the clock jumps backward.
        lost: Counts of skipped data by reason, such as `{"damaged blocks": 2}`. Ingest sums them
            for each file and reports them under the result key `lost`.
        labels: Time-varying labels, with one row for each interval, or None. The columns are
            `start` and `end`, in seconds from `start`, and `name` and `value`.
        clock_aligned: Whether waveform windows are aligned to the clock instead of the first
            sample, because other files may contain more of the same waveform.
        excluded: Whether the chunk fails a `--where` condition. Its windows are counted as
            rejected and are not stored.
        left_out: Other columns that `--channels` could have selected, for error messages.
        claims: The name and value of a column that appears to identify the subject, if `subject`
            is only the stem of the file name. Ingest uses it to validate subject IDs.
    """

    subject: str
    source: str
    channels: tuple[Channel, ...]
    start: np.datetime64 | None = None
    clock: Clock = "local"
    zone: str | None = None
    stretch: int = 0
    lost: Mapping[str, int] = field(default_factory=dict)
    labels: pd.DataFrame | None = None
    clock_aligned: bool = False
    excluded: bool = False
    left_out: Sequence[str] = ()
    claims: tuple[str, str] | None = None


def estimate_sample_period(intervals: Real[np.ndarray, " N"]) -> float:
    """Return the typical value of the `intervals` between samples, or 0 if none is positive.

    The estimate is the mean of the intervals near the median. The median itself is biased when
    timestamps are rounded.
    """
    intervals = intervals[:: 1 + len(intervals) // _MAX_AVERAGED_INTERVALS]
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return 0.0
    if intervals[0] == intervals.min() == intervals.max():
        return float(intervals[0])
    subsample = np.sort(intervals[:: 1 + len(intervals) // _MAX_SORTED_INTERVALS])
    median = subsample[(len(subsample) - 1) // 2]
    near_median = (intervals > median / GAP_STEPS) & (intervals < _MAX_RATIO_TO_MEDIAN * median)
    return float(intervals[near_median].mean())


def estimate_sample_rate(times_s: Float[np.ndarray, " N"]) -> float:
    """Return the typical rate in hertz of samples at `times_s`, or 0 with fewer than two times."""
    period_s = estimate_sample_period(np.diff(times_s))
    return 1 / period_s if period_s else 0.0


def estimate_regular_period(intervals: Real[np.ndarray, " N"], min_count: int) -> float:
    """Return the sample period if sampling is regular, and 0 otherwise.

    Sampling is regular if most of the nonzero `intervals`, and at least `min_count` of them, are
    within 5% of the estimated period.
    """
    period = estimate_sample_period(intervals)
    regular_count = np.count_nonzero(np.abs(intervals - period) < _REGULAR_TOLERANCE * period)
    is_majority = 2 * regular_count > np.count_nonzero(intervals)
    return period if regular_count >= min_count and is_majority else 0
