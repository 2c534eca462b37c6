"""Extraction of the facts that a caption can state about a segment, following SensorLM's rules.

All values are in physical units.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.data.labels.events import Event
from wfm_jax.readers.intervals import find_true_runs

CAPTION_KINDS = ("statistical", "structural", "semantic")
STATISTIC_KINDS = ("mean", "max", "min", "sd")
TREND_KINDS = ("rising", "falling", "stable")
PEAK_KINDS = ("spike", "drop")
MAX_BINS = 36
"""Trends and peaks are detected in a series of at most this many bin means."""
MAX_EVENTS = 10

# Slopes, changes, heights and prominences are fractions of the range of the binned series.
_MIN_SLOPE_BY_WIDTH = {12: 1.0 / 40, 8: 1.3 / 40, 6: 1.5 / 40}  # per bin, by window width in bins
_MIN_TREND_CHANGE = 0.2
_MAX_STABLE_SLOPE = 0.01
_MAX_STABLE_RANGE = 0.1
_MAX_TRENDS = 3  # per channel
_MAX_TREND_OVERLAP = 0.3  # as a fraction of the shorter trend
_MIN_PEAK_HEIGHT = 0.6  # above the mean
_MIN_PEAK_PROMINENCE = 0.5
_MIN_PEAK_DISTANCE_BINS = 5
_MAX_PEAK_WIDTH_BINS = 4
_ROUNDING_TOLERANCE = 1e-9  # a series whose range is below this fraction of its mean is constant


class Fact(NamedTuple):
    """One statement about a segment. Fields that do not apply to its kind are NaN.

    Attributes:
        kind: One of `STATISTIC_KINDS`, `TREND_KINDS` or `PEAK_KINDS`, or `event`.
        topic: The channel name, or the label of an event.
        value: The value of a statistic.
        start_s: The start time, in seconds from the start of the segment.
        end_s: The end time. For a peak it equals `start_s`.
    """

    kind: str
    topic: str
    value: float = math.nan
    start_s: float = math.nan
    end_s: float = math.nan


class _Trend(NamedTuple):
    kind: str
    start_bin: int
    stop_bin: int


def check_caption_kinds(kinds: Sequence[str]) -> None:
    """Raise InputError unless `kinds` is a non-empty subset of `CAPTION_KINDS`."""
    if not kinds:
        raise InputError(f"Captions need at least one kind of fact: {', '.join(CAPTION_KINDS)}.")
    for kind in kinds:
        if kind not in CAPTION_KINDS:
            raise make_unknown_name_error("kind of caption", kind, CAPTION_KINDS)


def extract_facts(
    values: Float[np.ndarray, "B C L"],
    channels: Sequence[str],
    segment_seconds: float,
    events: Sequence[Sequence[Event]],
    kinds: Sequence[str] = CAPTION_KINDS,
) -> list[list[Fact]]:
    """Extract the facts of each segment.

    Args:
        values: The segments, with NaN for missing samples.
        channels: The name of each channel of `values`.
        segment_seconds: The duration of a segment.
        events: The logged events of each segment.
        kinds: The members of `CAPTION_KINDS` to extract.

    Returns:
        One list per segment: its events, then its statistics, then its trends and peaks.
    """
    check_caption_kinds(kinds)
    facts_by_kind = [
        [extract_event_facts(logged) if "semantic" in kinds else [] for logged in events]
    ]
    if "statistical" in kinds:
        facts_by_kind.append(extract_statistical_facts(values, channels))
    if "structural" in kinds:
        facts_by_kind.append(extract_structural_facts(values, channels, segment_seconds))
    return [
        [fact for group in segment_groups for fact in group]
        for segment_groups in zip(*facts_by_kind, strict=True)
    ]


def extract_event_facts(events: Sequence[Event]) -> list[Fact]:
    """Return the `MAX_EVENTS` longest distinct `events` as facts, longest first."""
    by_duration = sorted(set(events), key=lambda event: (event.start_s - event.end_s, event))
    return [
        Fact("event", label, math.nan, start_s, end_s)
        for label, start_s, end_s in by_duration[:MAX_EVENTS]
    ]


def extract_statistical_facts(
    values: Float[np.ndarray, "B C L"], channels: Sequence[str]
) -> list[list[Fact]]:
    """Return the mean, maximum, minimum and SD of the observed `channels` of each segment."""
    observed = np.isfinite(values)
    counts = observed.sum(-1)
    zero_filled = np.where(observed, values, 0).astype(float)
    mean = zero_filled.sum(-1) / np.maximum(counts, 1)
    deviations = (zero_filled - mean[..., None]) * observed
    sd = np.sqrt(np.square(deviations).sum(-1) / np.maximum(counts, 1))
    maximum = np.where(observed, zero_filled, -np.inf).max(-1)
    minimum = np.where(observed, zero_filled, np.inf).min(-1)
    statistics = np.stack([mean, maximum, minimum, sd], -1).tolist()

    facts: list[list[Fact]] = [[] for _ in values]
    for segment, channel in np.argwhere(counts).tolist():
        pairs = zip(STATISTIC_KINDS, statistics[segment][channel], strict=True)
        facts[segment] += [Fact(kind, channels[channel], value) for kind, value in pairs]
    return facts


def extract_structural_facts(
    values: Float[np.ndarray, "B C L"],
    channels: Sequence[str],
    segment_seconds: float,
    all_trends: bool = False,
) -> list[list[Fact]]:
    """Detect the trends and peaks of each segment.

    Args:
        values: The segments, with NaN for missing samples.
        channels: The name of each channel of `values`.
        segment_seconds: The duration of a segment.
        all_trends: Whether to keep every trend that meets the rules, instead of the three
            strongest of each channel that barely overlap.

    Returns:
        One list per segment: its trends, then its spikes, then its drops.
    """
    sample_count = values.shape[-1]
    edges = np.linspace(0, sample_count, min(MAX_BINS, sample_count) + 1).round().astype(int)
    edge_times = (edges * segment_seconds / sample_count).tolist()
    series = _compute_scaled_bin_means(values, edges)

    facts: list[list[Fact]] = [[] for _ in values]
    for (segment, channel), trends in _find_trends(series).items():
        for kind, start_bin, stop_bin in trends if all_trends else _select_distinct_trends(trends):
            fact = Fact(
                kind, channels[channel], math.nan, edge_times[start_bin], edge_times[stop_bin]
            )
            facts[segment].append(fact)
    for kind, signed_series in zip(PEAK_KINDS, (series, -series), strict=True):
        for segment, channel in np.argwhere((signed_series >= _MIN_PEAK_HEIGHT).any(-1)).tolist():
            for peak_bin in _find_peaks(signed_series[segment, channel]):
                time_s = (edge_times[peak_bin] + edge_times[peak_bin + 1]) / 2
                facts[segment].append(Fact(kind, channels[channel], math.nan, time_s, time_s))
    return facts


def _compute_scaled_bin_means(
    values: Float[np.ndarray, "B C L"], edges: Int[np.ndarray, " K+1"]
) -> Float[np.ndarray, "B C K"]:
    """Return the mean of each bin, centered and divided by the range of the channel's bin means.

    A bin is NaN if its coverage is under half that of the channel's best-covered bin. The threshold
    is relative so that a sensor that reports only every few samples still has a series.
    """
    observed = np.isfinite(values)
    counts = np.add.reduceat(observed, edges[:-1], -1, int)
    sums = np.add.reduceat(np.where(observed, values, 0), edges[:-1], -1, float)
    means = sums / np.maximum(counts, 1)
    coverage = counts / np.diff(edges)
    is_valid = (counts > 0) & (coverage >= coverage.max(-1, keepdims=True) / 2)
    center = (means * is_valid).sum(-1) / np.maximum(is_valid.sum(-1), 1)
    means = np.where(is_valid, means, np.nan)
    value_range = np.fmax.reduce(means, -1) - np.fmin.reduce(means, -1)
    is_varying = value_range > _ROUNDING_TOLERANCE * np.abs(center)
    return (means - center[..., None]) / np.where(is_varying, value_range, np.inf)[..., None]


def _find_trends(series: Float[np.ndarray, "B C K"]) -> dict[tuple[int, int], list[_Trend]]:
    """Return the trends by (segment, channel): largest change first, then longest stable first."""
    candidates = []
    for width, min_slope in _MIN_SLOPE_BY_WIDTH.items():
        if width > series.shape[-1]:
            continue
        stride = width // 2
        # A missing bin makes the slope and range of its windows NaN, which satisfies no rule.
        windows = sliding_window_view(series, width, -1)[..., ::stride, :]
        ramp = np.arange(width) - (width - 1) / 2
        slope = (windows * ramp).sum(-1) / (ramp @ ramp)
        change = np.sign(slope) * (windows[..., -1] - windows[..., 0])
        is_moving = (np.abs(slope) > min_slope) & (change > _MIN_TREND_CHANGE)
        is_level = np.abs(slope) < _MAX_STABLE_SLOPE
        is_stable = is_level & (np.ptp(windows, axis=-1) < _MAX_STABLE_RANGE)
        for segment, channel, window in np.argwhere(is_moving | is_stable).tolist():
            if is_stable[segment, channel, window]:
                kind = "stable"
                magnitude = 0.0
            else:
                kind = "rising" if slope[segment, channel, window] > 0 else "falling"
                magnitude = float(change[segment, channel, window])
            candidates.append((segment, channel, -magnitude, -width, window * stride, kind))

    trends: dict[tuple[int, int], list[_Trend]] = {}
    for segment, channel, _, negative_width, start_bin, kind in sorted(candidates):
        trend = _Trend(kind, start_bin, start_bin - negative_width)
        trends.setdefault((segment, channel), []).append(trend)
    return trends


def _select_distinct_trends(trends: list[_Trend]) -> list[_Trend]:
    """Greedily keep up to `_MAX_TRENDS` of the ranked `trends` that barely overlap."""
    selected: list[_Trend] = []
    for trend in trends:
        if len(selected) == _MAX_TRENDS:
            break
        if not any(_is_overlapping(trend, other) for other in selected):
            selected.append(trend)
    return selected


def _is_overlapping(first: _Trend, second: _Trend) -> bool:
    overlap = min(first.stop_bin, second.stop_bin) - max(first.start_bin, second.start_bin)
    shorter_width = min(first.stop_bin - first.start_bin, second.stop_bin - second.start_bin)
    return overlap > _MAX_TREND_OVERLAP * shorter_width


def _find_peaks(series: Float[np.ndarray, " K"]) -> list[int]:
    """Return the bins of the narrow peaks of `series`, searching each observed run separately."""
    peak_bins = []
    for start, stop in find_true_runs(~np.isnan(series)):
        peaks, _ = scipy.signal.find_peaks(
            series[start:stop],
            height=_MIN_PEAK_HEIGHT,
            prominence=_MIN_PEAK_PROMINENCE,
            distance=_MIN_PEAK_DISTANCE_BINS,
            width=(None, _MAX_PEAK_WIDTH_BINS),
        )
        peak_bins += [int(start + peak) for peak in peaks]
    return peak_bins
