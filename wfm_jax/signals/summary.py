"""Summaries of a raw file for `wfm inspect`: channel statistics, and envelopes to plot."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from wfm_jax.core.errors import InputError
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, GAP_STEPS, Channel, Recording, estimate_sample_period
from wfm_jax.signals.blocks import get_block_duration, iterate_block_starts
from wfm_jax.signals.channel_selection import select_channels
from wfm_jax.signals.local_time import to_local_time
from wfm_jax.signals.preprocessing import SECOND_NS, Preprocessing
from wfm_jax.signals.streams import SpillBuffer, Stream
from wfm_jax.signals.tracks import group_into_tracks
from wfm_jax.signals.units import convert_units

_COLUMN_COUNT = 1500
_MAX_PLOTTED_CHANNELS = 12


class Envelopes(NamedTuple):
    """One subject's channels, reduced to a fixed number of plot columns.

    Attributes:
        subject: Subject id.
        edges: Edges of the columns, as datetimes or, for an undated file, in seconds.
        ranges: By channel title, each column's minimum and maximum, NaN if it has no sample.
        gaps: By channel title, whether each column overlaps a gap.
    """

    subject: str
    edges: np.ndarray
    ranges: dict[str, Float[np.ndarray, "2 columns"]]
    gaps: dict[str, Bool[np.ndarray, " columns"]]


def summarize_recordings(recordings: Iterable[Recording], options: ReadOptions) -> dict[str, Any]:
    """Summarize the recordings of one file.

    Args:
        recordings: What a reader yields for the file.
        options: The user's channel selection, units and time zone.

    Returns:
        `start`, the local time of the first sample or None; `subjects`, their count; `channels`,
        each with its name, unit, rate, sample count and mean; and `lost`, the counts of what the
        reader skipped.
    """
    subjects = set()
    start_times = []
    lost: Counter[str] = Counter()
    totals_by_channel = defaultdict(list)
    for recording in recordings:
        if recording.excluded:
            continue
        recording = _prepare_for_display(recording, options)
        lost.update(recording.lost)
        zone = (options.timezone or recording.zone) if recording.clock == "utc" else None
        for channel in recording.channels:
            if not len(channel.values):
                continue
            subjects.add(recording.subject)
            if recording.start is not None:
                start_times.append(_get_first_sample_time(channel, recording.start, zone))
            values = channel.values[~np.isnan(channel.values)]
            totals = (channel.rate_hz, len(values), values.sum(dtype=float))
            totals_by_channel[channel.name, channel.unit].append(totals)

    start = None
    if start_times:
        start = str(np.datetime_as_string(min(start_times), "us")).removesuffix(".000000")
    keys = sorted(totals_by_channel, key=lambda key: _get_display_rank(key[0]))
    return {
        "start": start,
        "subjects": len(subjects),
        "channels": [_summarize_channel(*key, totals_by_channel[key]) for key in keys],
        "lost": {reason: int(count) for reason, count in lost.items() if count},
    }


def _get_display_rank(channel_name: str) -> int:
    """Return a sort key that puts x, y and z first and keeps the order of other channels."""
    return AXES.index(channel_name) if channel_name in AXES else len(AXES)


def _prepare_for_display(recording: Recording, options: ReadOptions) -> Recording:
    """Convert acceleration to g. Other channels keep the file's units and, by default, names."""
    channels = select_channels(recording, options).channels
    if not options.channels:
        channels = [
            selected if selected.name in AXES else replace(selected, name=original.name)
            for selected, original in zip(channels, recording.channels, strict=True)
        ]
    channels = [convert_units(channel) if channel.name in AXES else channel for channel in channels]
    return replace(recording, channels=tuple(channels))


def _get_first_sample_time(
    channel: Channel, start: np.datetime64, zone: str | None
) -> np.datetime64:
    """Return the time of the first sample of `channel`, converted from UTC if `zone` is given."""
    offset_s = channel.offset_s if channel.times is None else channel.times[0]
    time = start + np.timedelta64(round(offset_s * 1e6), "us")
    return to_local_time(np.array([time]), zone)[0] if zone else time


def _summarize_channel(
    name: str, unit: str, totals: list[tuple[float, int, float]]
) -> dict[str, Any]:
    """Combine `totals`, the sample rate, count and sum of the channel in each recording."""
    rates, counts, sums = np.array(totals).T
    return {
        "name": name,
        "unit": unit,
        "rate_hz": float(np.median(rates[rates > 0])) if rates.any() else None,
        "samples": int(counts.sum()),
        "mean": sums.sum() / counts.sum() if counts.any() else None,
    }


def compute_envelopes(recordings: Iterable[Recording], options: ReadOptions) -> Envelopes:
    """Return the envelopes of the first subject in `recordings`, which are read with `options`.

    Raises:
        InputError: If no recording has a sample.
    """
    any_binned_grid = Preprocessing(rate_hz=1, seconds=1, min_seconds=0)
    with closing(SpillBuffer()) as spill_buffer:
        prepared = (_prepare_for_display(recording, options) for recording in recordings)
        tracks = group_into_tracks(prepared, any_binned_grid, spill_buffer, options.timezone)
        track = next((track for track in tracks if track.streams and not track.excluded), None)
        if track is None:
            raise InputError("The file has no sample to plot. Check --channels and --where.")
        duration_ns = track.last - track.first + 1
        edges = track.first + np.linspace(0, duration_ns, _COLUMN_COUNT + 1).astype(np.int64)
        ranges = {}
        gaps = {}
        for stream in list(track.streams.values())[:_MAX_PLOTTED_CHANNELS]:
            title = f"{stream.name} ({stream.unit})" if stream.unit else stream.name
            ranges[title], gaps[title] = _compute_envelope(stream, edges)
    time_axis = edges.astype("M8[ns]") if track.dated else (edges - edges[0]) / SECOND_NS
    return Envelopes(track.subject, time_axis, ranges, gaps)


def _compute_envelope(
    stream: Stream, edges: np.ndarray
) -> tuple[Float[np.ndarray, "2 columns"], Bool[np.ndarray, " columns"]]:
    """Return the extrema of `stream` in the columns between `edges`, and which overlap a gap."""

    def find_columns(times: Any) -> np.ndarray:
        return (np.searchsorted(edges, times, "right") - 1).clip(0, _COLUMN_COUNT - 1)

    ranges = np.full((2, _COLUMN_COUNT), np.nan)
    # +1 in the column in which a gap starts, and -1 after the column in which it ends.
    gap_deltas = np.zeros(_COLUMN_COUNT + 1, int)
    block_ns = get_block_duration([stream])
    latest_ns = edges[0]
    step_ns = 0.0
    for start_ns in iterate_block_starts([stream], stream.first_ns, block_ns):
        times, values, _ = stream.read_samples(start_ns, start_ns + block_ns).drop_missing()
        if not len(times):
            continue
        start_indices = np.unique(np.searchsorted(times, edges[edges <= times[-1]]))
        columns = find_columns(times[start_indices])
        for extrema, extremum in zip(ranges, (np.fmin, np.fmax), strict=True):
            extrema[columns] = extremum(extrema[columns], extremum.reduceat(values, start_indices))
        step_ns = step_ns or estimate_sample_period(np.diff(times))
        previous_times = np.r_[latest_ns, times[:-1]]
        follows_gap = times - previous_times > GAP_STEPS * step_ns
        np.add.at(gap_deltas, find_columns(previous_times[follows_gap] + round(step_ns)), 1)
        np.add.at(gap_deltas, find_columns(times[follows_gap] - 1) + 1, -1)
        latest_ns = times[-1]
    if edges[-1] - latest_ns > GAP_STEPS * step_ns:
        gap_deltas[find_columns(latest_ns + round(step_ns))] += 1
    return ranges, np.cumsum(gap_deltas)[:-1] > 0
