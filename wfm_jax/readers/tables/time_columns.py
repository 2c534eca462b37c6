"""Finds the time columns of a table, infers their unit or date order, and parses them."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from wfm_jax.core.errors import AmbiguousInputError, InputError, format_list
from wfm_jax.core.names import parse_name_list, split_words
from wfm_jax.readers import limits
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.readers.options import UNITS_PER_SECOND, ReadOptions
from wfm_jax.readers.recording import estimate_sample_period
from wfm_jax.readers.tables import cell_parsing
from wfm_jax.readers.tables.table import Table

TIME_COLUMN_NAMES = ("timestamp", "time_stamp", "datetime", "date_time", "time", "date", "seconds")
"""The default names of the time column, in order of preference."""

_TIME_WORDS = {"timestamp", "time", "ts"}
_MAX_TIME_COLUMNS = 3  # The date, the hour and the minute.
_SAMPLE_ROWS = 100
_MIN_INCREASING_FRACTION = 0.9

# 1979 to 2128. The range is narrow enough that the magnitude of a Unix time determines its unit.
_MIN_UNIX_SECONDS = 3e8
_MAX_UNIX_SECONDS = 5e9
# 1954 to 2064 as spreadsheet serial dates, which count the days from `_SERIAL_EPOCH`.
_MIN_SERIAL_DAYS = 20_000
_MAX_SERIAL_DAYS = 60_000
_SERIAL_EPOCH = np.datetime64("1899-12-30", "us")
_MAX_SERIAL_SECONDS = 1e12  # Larger values are clipped, so that datetime64 does not overflow.
# Serial dates with more rows a day than this are at least hourly, so they may be sensor data.
_HOURLY_ROWS_PER_DAY = 23
# Two sample rates are similar if they differ by a factor of less than 20.
_MAX_LOG_RATE_RATIO = np.log(20)

_CLOCK_UNITS = ("s", "ms", "us", "ns")
_UNIT_SPELLINGS = {
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "us": ("us", "μs", "micros", "microseconds"),
    "ns": ("ns", "nanos", "nanoseconds"),
    "min": ("min", "mins", "minute", "minutes"),
    "h": ("h", "hr", "hrs", "hour", "hours"),
}
# The maximum value and the seconds per unit of an hour column, then of a minute column.
_HOUR_AND_MINUTE_SCALES = ((24, 3600), (60, 60))
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_TIME_WITHOUT_DATE = r"\d\d?:\d\d(:[\d.,]+)?( ?[AaPp][Mm])?"


class ParsedTimes(NamedTuple):
    """The time of each row of a table.

    Attributes:
        values: `datetime64` values, or seconds as floats if the table has no dates.
        utc: Whether `values` are in UTC instead of wall-clock time.
        offsets: The UTC offset of each wall-clock time, or None if the table states none.
    """

    values: Shaped[np.ndarray, " N"]
    utc: bool = False
    offsets: Shaped[np.ndarray, " N"] | None = None


def infer_time_options(
    first_chunk: Table, all_chunks: Iterable[Table], options: ReadOptions
) -> ReadOptions:
    """Infer the time columns and their unit or date order, where `options` does not give them.

    Args:
        first_chunk: The first chunk of the table.
        all_chunks: All its chunks. They are consumed only until one determines the date order.
        options: The user's options.

    Returns:
        `options` with `time`, `time_unit` and `date_order` filled in as far as they apply. It is
        unchanged if `options.rate` is set.

    Raises:
        InputError: If there is no time column, its unit is ambiguous, or both `options.time` and
            `options.rate` are set.
    """
    if options.time and options.rate:
        raise AmbiguousInputError(
            f"Pass --time or --rate, not both (got --time {options.time} --rate {options.rate:g})."
        )
    if options.rate:
        return options
    names = get_time_columns(first_chunk, options) or _infer_time_columns(first_chunk)
    options = replace(options, time=",".join(names))
    name = names[0]
    if first_chunk.get_column(name).dtype.kind == "M":
        return options
    if first_chunk.is_numeric(name) and not _has_compact_dates(first_chunk, name):
        time_unit = options.time_unit or _infer_time_unit(first_chunk, name, options.expected_hz)
        return replace(options, time_unit=time_unit)
    if not options.date_order:
        for chunk in all_chunks:
            orders = cell_parsing.find_date_orders(chunk.get_text(name))
            if len(orders) < 2:
                return replace(options, date_order=orders[0] if orders else None)
    return options


def get_time_columns(table: Table, options: ReadOptions) -> list[str]:
    """Return the columns of `table` that `options.time` selects, or none if it is not set.

    The result is a single column, a date and a time of day, or a date, an hour and optionally a
    minute.
    """
    if not options.time:
        return []
    if table.find_column(options.time):
        names = [options.time]
    else:
        names = parse_name_list(options.time)[:_MAX_TIME_COLUMNS]
    return _add_companion_columns(table, [str(table.get_column(name).name) for name in names])


def read_times(table: Table, options: ReadOptions) -> ParsedTimes:
    """Return the time of each row of `table`. `options` is the result of `infer_time_options`.

    Raises:
        InputError: If a time is missing, invalid or out of range.
    """
    name, *extra_names = get_time_columns(table, options)
    if extra_names and not table.is_numeric(extra_names[0]):
        table = _join_date_and_time(table, name, extra_names[0])
        extra_names = []
    times = _parse_time_column(table, name, options)
    if times.values.dtype.kind == "M":
        _check_year_range(table, name, times.values)
    elif extra_names and options.time_unit != "days":
        raise InputError(
            f"{table.source}: '{extra_names[0]}' gives the hour, but '{name}' holds no dates. "
            "Pass --time-unit days if it numbers the days."
        )
    return times._replace(values=_add_hours_and_minutes(table, extra_names, times.values))


def _infer_time_columns(table: Table) -> list[str]:
    """Find the time column by its name, else by its dates, else by a time word in its name."""
    date_columns = (name for name in table.column_names if _has_dates(table, name))
    counter_columns = (
        name
        for name in table.column_names
        if _TIME_WORDS & set(split_words(name)) and _is_increasing(table, name)
    )
    time_name = (
        table.find_column(*TIME_COLUMN_NAMES)
        or next(date_columns, None)
        or next(counter_columns, None)
    )
    if time_name is None:
        raise InputError(
            f"{table.source}: no time column among {format_list(table.column_names, 12)}. "
            "Name it with --time, or give the sampling rate with --rate."
        )
    return _add_companion_columns(table, [time_name])


def _get_first_cells(table: Table, name: str) -> pd.Series:
    return replace(table, frame=table.frame.head(_SAMPLE_ROWS)).get_text(name)


def _has_dates(table: Table, name: str) -> bool:
    if table.is_numeric(name):
        return False
    cells = _get_first_cells(table, name)
    candidates = (cell_parsing.parse_times(cells, order) for order in cell_parsing.DATE_ORDERS)
    return any(not np.isnat(times).any() for times, _ in candidates)


def _has_compact_dates(table: Table, name: str) -> bool:
    """Return whether the column `name` holds dates of the form YYYYMMDD."""
    return bool(_get_first_cells(table, name).str.fullmatch(_COMPACT_DATE).all())


def _is_increasing(table: Table, name: str) -> bool:
    increase_count = np.count_nonzero(np.diff(table.parse_numbers(name, strict=False)) > 0)
    return bool(increase_count > _MIN_INCREASING_FRACTION * len(table.frame))


def _add_companion_columns(table: Table, names: list[str]) -> list[str]:
    """Add the date column to a time of day, or the hour and minute columns to a date."""
    date_name = table.find_column("date", "day")
    hour_name = table.find_column("hour")
    cells = _get_first_cells(table, names[0])
    if len(names) == 1 and date_name and cells.head(1).str.match(r"\d{1,2}:\d\d").all():
        return [date_name, *names]
    if names == [date_name] and hour_name:
        has_time_after_midnight = cells.str.contains(r":(?!00)|[1-9]0?:").any()
        if not has_time_after_midnight:
            minute_name = table.find_column("minute")
            return [*names, hour_name, minute_name] if minute_name else [*names, hour_name]
    return names


def _infer_time_unit(table: Table, name: str, expected_hz: float) -> str:
    """Infer the unit of a numeric time column from its name, spacing and magnitude."""
    for unit, spellings in _UNIT_SPELLINGS.items():
        if split_words(name)[-1] in spellings:
            return unit
    values = table.parse_numbers(name)
    values = values[~np.isnan(values)]
    period = estimate_sample_period(np.diff(np.unique(values)))
    median = np.median(values)
    unix_units = (unit for unit in _CLOCK_UNITS if _is_unix_time(median / UNITS_PER_SECOND[unit]))
    unix_unit = next(unix_units, None)

    is_waveform = expected_hz > 1
    if is_waveform and period == 1 and not unix_unit:
        raise AmbiguousInputError(
            f"{table.source}: column '{name}' may count samples or milliseconds. "
            "Pass --rate, or --time-unit ms."
        )
    if is_waveform and period and (period, unix_unit) != (1, "s"):
        return _infer_waveform_unit(period, unix_unit, expected_hz)
    # Device uptime in nanoseconds can have the magnitude of a Unix time in milliseconds, but its
    # period, of 1 ms to 1 s, is then unlikely to be a multiple of 1000.
    if 1e6 <= period < 1e9 and (unix_unit is None or (unix_unit == "ms" and period % 1000)):
        return "ns"
    if unix_unit:
        return unix_unit
    return "days" if _has_serial_dates(table, name, values) else "s"


def _infer_waveform_unit(period: float, unix_unit: str | None, expected_hz: float) -> str:
    """Return the unit in which `period` is closest to `expected_hz`, unless `unix_unit` fits."""
    rate_errors = {
        unit: abs(np.log(UNITS_PER_SECOND[unit] / period / expected_hz)) for unit in _CLOCK_UNITS
    }
    closest_unit = min(_CLOCK_UNITS, key=lambda unit: rate_errors[unit])
    is_unix_unit_implausible = not unix_unit or rate_errors[unix_unit] > _MAX_LOG_RATE_RATIO
    if rate_errors[closest_unit] < _MAX_LOG_RATE_RATIO and is_unix_unit_implausible:
        return closest_unit
    return unix_unit or "s"


def _has_serial_dates(table: Table, name: str, values: Float[np.ndarray, " N"]) -> bool:
    """Return whether `values` are spreadsheet serial dates, or raise if that is ambiguous."""
    is_in_range = _MIN_SERIAL_DAYS < values.min() < values.max() < _MAX_SERIAL_DAYS
    if not is_in_range or np.ptp(values) >= len(values) + 1:
        return False
    if re.search("date|stamp|day", name.lower()):
        return True
    if np.ptp(values) < len(values) / _HOURLY_ROWS_PER_DAY:
        raise AmbiguousInputError(
            f"{table.source}: column '{name}' could hold seconds or a spreadsheet's dates. "
            "Pass --time-unit s or days."
        )
    return False


def _is_unix_time(seconds: np.ndarray) -> np.ndarray:
    return (seconds > _MIN_UNIX_SECONDS) & (seconds < _MAX_UNIX_SECONDS)


def _join_date_and_time(table: Table, date_name: str, time_name: str) -> Table:
    """Return a table whose only column, `date_name`, holds each date and its time of day."""
    dates = table.get_text(date_name).str.replace(r"[ T]00:00(:00)?$", "", regex=True)
    return Table(table.source, (dates + " " + table.get_text(time_name)).to_frame(date_name))


def _parse_time_column(table: Table, name: str, options: ReadOptions) -> ParsedTimes:
    if options.time_unit and table.is_numeric(name):
        return _parse_numeric_times(table, name, options.time_unit)
    if _get_first_cells(table, name).str.fullmatch(_TIME_WITHOUT_DATE).all():
        epoch_table = Table(table.source, ("1970-01-01 " + table.get_text(name)).to_frame(name))
        epoch_times, _ = epoch_table.parse_times(name)
        return ParsedTimes(epoch_times.astype(np.int64) / 1e6)
    values, offsets = table.parse_times(name, options.date_order)
    if offsets is not None and options.timezone:
        problem = "has no offset from UTC, unlike other rows. Add it"
        table.reject_invalid_rows(name, np.isnat(offsets), problem)
        return ParsedTimes(values - offsets, utc=True)
    return ParsedTimes(values, "utc" in split_words(name), offsets)


def _parse_numeric_times(table: Table, name: str, unit: str) -> ParsedTimes:
    """Parse a column of serial dates, Unix times or elapsed times, as its median indicates."""
    seconds = table.parse_numbers(name) / UNITS_PER_SECOND[unit]
    problem = "is not a time. Correct it or remove the row"
    table.reject_invalid_rows(name, np.isnan(seconds), problem)
    median_s = np.median(seconds)
    if unit == "days" and median_s > _MIN_SERIAL_DAYS * SECONDS_PER_DAY:
        seconds = seconds.clip(-_MAX_SERIAL_SECONDS, _MAX_SERIAL_SECONDS)
        return ParsedTimes(_SERIAL_EPOCH + np.round(seconds).astype("m8[s]"))
    if not _is_unix_time(median_s):
        return ParsedTimes(seconds)
    problem = "is far from the other times. Correct it or remove the row"
    table.reject_invalid_rows(name, ~_is_unix_time(seconds), problem)
    return ParsedTimes(np.round(seconds * 1e6).astype("M8[us]"), utc=True)


def _check_year_range(table: Table, name: str, times: Shaped[np.ndarray, " N"]) -> None:
    earliest, latest = (np.datetime64(str(year)) for year in limits.YEAR_RANGE)
    problem = f"is not between {earliest} and {latest}. Correct it or remove the row"
    table.reject_invalid_rows(name, (times < earliest) | (times > latest), problem)


def _add_hours_and_minutes(
    table: Table, names: list[str], times: Shaped[np.ndarray, " N"]
) -> Shaped[np.ndarray, " N"]:
    """Return `times` plus the columns `names`: an optional hour, then an optional minute."""
    offset_dtype = "m8[s]" if times.dtype.kind == "M" else float
    for name, (max_value, seconds_per_unit) in zip(names, _HOUR_AND_MINUTE_SCALES, strict=False):
        values = table.parse_numbers(name)
        is_in_range = (values >= 0) & (values <= max_value)
        table.reject_invalid_rows(name, ~is_in_range, f"is not from 0 to {max_value}. Correct it")
        times = times + np.round(values * seconds_per_unit).astype(offset_dtype)
    return times
