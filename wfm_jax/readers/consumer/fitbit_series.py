"""Parses one JSON file of a Fitbit export as a channel."""

import json
from collections import Counter
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from wfm_jax.readers.containers import FileOpener
from wfm_jax.readers.intervals import SECONDS_PER_DAY, Seconds, subtract_intervals
from wfm_jax.readers.recording import Channel


class SeriesType(NamedTuple):
    """The properties of one kind of Fitbit file.

    Attributes:
        unit: The unit of the values.
        clock: The clock of the timestamps.
        period_s: The seconds that each value covers, or 0 for instantaneous values.
        summed: Whether the values are counts.
        value_key: The key of the number, if each entry's `value` is an object.
    """

    unit: str
    clock: Literal["local", "utc"]
    period_s: int = 0
    summed: bool = False
    value_key: str | None = None


SERIES_TYPES = {
    "sedentary_minutes": SeriesType("min", "local", SECONDS_PER_DAY, summed=True),
    "lightly_active_minutes": SeriesType("min", "local", SECONDS_PER_DAY, summed=True),
    "moderately_active_minutes": SeriesType("min", "local", SECONDS_PER_DAY, summed=True),
    "very_active_minutes": SeriesType("min", "local", SECONDS_PER_DAY, summed=True),
    "calories": SeriesType("kcal", "local", 60, summed=True),
    "resting_heart_rate": SeriesType("bpm", "local", SECONDS_PER_DAY, value_key="value"),
    "sleep": SeriesType("", "local"),
    "heart_rate": SeriesType("bpm", "utc", value_key="bpm"),
    "steps": SeriesType("count", "utc", 60, summed=True),
    "distance": SeriesType("cm", "utc", 60, summed=True),
    "altitude": SeriesType("", "utc", 60, summed=True),
}
"""The supported series by file name prefix, in reading order.

Sedentary minutes come first: they identify the days on which other local series are placeholders.
"""
TIME_ORIGIN = np.datetime64("2007-01-01", "s")
"""The origin of the times of all channels. No Fitbit data is older."""

_SLEEP_LEVEL_VALUES = {
    "light": 1.0,
    "deep": 1.0,
    "rem": 1.0,
    "asleep": 1.0,
    "wake": 0.0,
    "awake": 0.0,
    "restless": 0.0,
}
# Each is a regex and the replacement that converts a timestamp to `YYYY-MM-DD hh:mm:ss`.
_SERIES_TIME_TO_ISO = (r"^(\d\d)/(\d\d)/(\d\d) ", r"20\3-\1-\2 ")
_SLEEP_TIME_TO_ISO = (r"T([\d:]+)(\.\d+)?$", r" \1")
_MINUTES_PER_DAY = 1440
_MAX_FUTURE_S = 366 * SECONDS_PER_DAY  # Files may be padded past the date of the export.
_MAX_VALUE = 1e9
_MAX_FILE_BYTES = 2**26


def load_entries(open_file: FileOpener) -> list[Any]:
    """Return the JSON list in the file that `open_file` opens, or raise ValueError.

    A file covers a day or a month, so it is loaded whole.
    """
    with open_file() as file:
        entries = json.loads(file.read(_MAX_FILE_BYTES), parse_int=float)
    if not isinstance(entries, list):
        raise ValueError("the JSON value is not a list")
    return entries


def parse_series(
    name: str, entries: list[Any], nonwear_days: set[float], lost_counts: Counter[str]
) -> Channel:
    """Parse the entries of any series except sleep.

    Args:
        name: A key of `SERIES_TYPES`.
        entries: The content of one file.
        nonwear_days: The days since `TIME_ORIGIN` on which the device was not worn. Parsing
            `sedentary_minutes` adds each day that is entirely sedentary.
        lost_counts: A counter to update with invalid entries and placeholders.

    Returns:
        The channel, without the placeholders that Fitbit writes for non-wear: zero levels, and
        counts in local time on `nonwear_days`.
    """
    series_type = SERIES_TYPES[name]
    raw_values = _get_field(entries, "value")
    if series_type.value_key:
        raw_values = _get_field(raw_values, series_type.value_key)
    values = _parse_numbers(raw_values)
    times_s = _parse_times(_get_field(entries, "dateTime"), *_SERIES_TIME_TO_ISO)
    is_valid = ~np.isnan(times_s + values)
    if name == "sedentary_minutes":
        nonwear_days.update(times_s[is_valid & (values == _MINUTES_PER_DAY)] // SECONDS_PER_DAY)
    if series_type.summed:
        is_on_nonwear_day = np.isin(times_s // SECONDS_PER_DAY, list(nonwear_days))
        is_placeholder = is_on_nonwear_day & (series_type.clock == "local")
    else:
        is_placeholder = values == 0
    lost_counts["unreadable entries"] += int((~is_valid).sum())
    placeholder_count = int((is_valid & is_placeholder).sum())
    lost_counts["placeholders for time without the device"] += placeholder_count

    indices = np.flatnonzero(is_valid & ~is_placeholder)
    indices = indices[np.argsort(times_s[indices], kind="stable")]
    period_s = series_type.period_s
    return Channel(
        name,
        series_type.unit,
        values[indices].astype(np.float32),
        rate_hz=1 / period_s if period_s else 0.0,
        times=times_s[indices],
        summed=series_type.summed,
        durations=np.full(len(indices), float(period_s)) if period_s else None,
    )


def parse_sleep_logs(logs: list[Any], seen_starts: set[str], lost_counts: Counter[str]) -> Channel:
    """Parse the sleep logs of one file.

    Args:
        logs: The content of the file.
        seen_starts: The start times of the logs that were already parsed, which this call extends.
            Adjacent files repeat a night.
        lost_counts: A counter to update with invalid logs and entries.

    Returns:
        The channel `asleep`, which is 1 during sleep and 0 while awake.
    """
    stage_entries = []
    awakening_entries = []
    start_times = _get_field(logs, "startTime")
    for start_time, levels in zip(start_times, _get_field(logs, "levels"), strict=True):
        if not isinstance(levels, dict) or not isinstance(levels.get("data"), list):
            lost_counts["sleep logs without stages"] += 1
        elif start_time is None or str(start_time) not in seen_starts:
            seen_starts.add(str(start_time))
            stage_entries += levels["data"]
            if isinstance(levels.get("shortData"), list):
                awakening_entries += levels["shortData"]
    stage_starts_s, stage_ends_s, stage_values = _parse_sleep_stages(stage_entries, lost_counts)
    awakenings = _parse_sleep_stages(awakening_entries, lost_counts)

    # Brief awakenings are listed separately, and override the stage that contains them.
    stage_indices, starts_s, ends_s = subtract_intervals(
        stage_starts_s, stage_ends_s, cover_starts=awakenings[0], cover_ends=awakenings[1]
    )
    remaining_stages = np.array([starts_s, ends_s, stage_values[stage_indices]])
    intervals = np.concatenate([remaining_stages, awakenings], axis=1)
    starts_s, ends_s, values = intervals[:, np.argsort(intervals[0], kind="stable")]
    values = values.astype(np.float32)
    return Channel("asleep", "", values, rate_hz=0.0, times=starts_s, durations=ends_s - starts_s)


def _parse_sleep_stages(entries: list[Any], lost_counts: Counter[str]) -> Float[np.ndarray, "3 N"]:
    """Return the start, the end and the value of `asleep` for each valid entry."""
    starts_s = _parse_times(_get_field(entries, "dateTime"), *_SLEEP_TIME_TO_ISO)
    durations_s = _parse_numbers(_get_field(entries, "seconds"))
    levels = _get_field(entries, "level")
    values = np.array([_SLEEP_LEVEL_VALUES.get(str(level), np.nan) for level in levels])
    is_valid = ~np.isnan(starts_s + values) & (durations_s > 0) & (durations_s <= SECONDS_PER_DAY)
    lost_counts["unreadable entries"] += int((~is_valid).sum())
    return np.array([starts_s, starts_s + durations_s, values])[:, is_valid]


def _get_field(entries: list[Any], key: str) -> list[Any]:
    return [entry.get(key) if isinstance(entry, dict) else None for entry in entries]


def _parse_numbers(items: list[Any]) -> Float[np.ndarray, " N"]:
    """Return the JSON values `items` as floats, with NaN for invalid and negative ones."""
    items = [item if isinstance(item, str | float) else None for item in items]
    numbers = pd.to_numeric(pd.Series(items, dtype=object), errors="coerce").to_numpy(float)
    return np.where((numbers >= 0) & (numbers < _MAX_VALUE), numbers, np.nan)


def _parse_times(items: list[Any], pattern: str, iso_replacement: str) -> Seconds:
    """Return the JSON values `items` as seconds since `TIME_ORIGIN`, with NaN for invalid ones.

    They are first rewritten as ISO 8601, which pandas parses many times faster than other formats.
    """
    items = [item if isinstance(item, str) and item.isascii() else "" for item in items]
    text = pd.Series(items, dtype="str").str.replace(pattern, iso_replacement, regex=True)
    times = pd.to_datetime(text, format="%Y-%m-%d %H:%M:%S", errors="coerce")
    times_s = (times.to_numpy("datetime64[s]") - TIME_ORIGIN) / np.timedelta64(1, "s")
    now_s = (np.datetime64("now") - TIME_ORIGIN) / np.timedelta64(1, "s")
    return np.where((times_s >= 0) & (times_s < now_s + _MAX_FUTURE_S), times_s, np.nan)
