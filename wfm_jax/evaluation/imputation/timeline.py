"""Alignment of a table's rows with a model's sample grid, and insertion of the absent rows."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int
from pandas.tseries.api import guess_datetime_format

from wfm_jax.core.errors import InputError
from wfm_jax.readers.options import UNITS_PER_SECOND, ReadOptions
from wfm_jax.readers.tables.column_roles import find_subject_columns
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.time_columns import get_time_columns, read_times
from wfm_jax.signals.local_time import to_local_time
from wfm_jax.signals.preprocessing import SECOND_NS, Preprocessing

_MAX_JITTER = 0.01  # as a fraction of a grid step
# Adding more rows than both of these limits suggests a wrong timestamp.
_MAX_ADDED_ROWS = 5_000_000
_MAX_GROWTH_FACTOR = 20
_TIME_DIGITS = 15
_FORMAT_SAMPLE_SIZE = 200  # cells that an inferred time format must reproduce
_ZONE_SUFFIX_PATTERN = (
    r"(?i):\d\d(?:[.,]\d+)?(?: ?[AP]M)?( ?(?:Z|UTC|GMT)?(?:[+-]\d\d?(?::?\d\d)?)?)$"
)
_TIME_OF_DAY_PATTERN = r"([T ,_]*)(?:\d\d?:\d\d.*)?$"  # captures its separator from the date
_TIME_OF_DAY_FORMATS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.000", "%I:%M:%S %p", "%I:%M %p")


class Timeline(NamedTuple):
    """The rows of a table, followed by the rows that were added.

    Attributes:
        frame: The cells. An added row has only its subject and its time.
        subject_indices: The subject of each row.
        times_ns: The time of each row, on the clock that defines the windows.
        order: The permutation that puts each added row next to the row that precedes it in time.
    """

    frame: pd.DataFrame
    subject_indices: Int[np.ndarray, " rows"]
    times_ns: Int[np.ndarray, " rows"]
    order: Int[np.ndarray, " rows"]


def complete_timeline(
    table: Table,
    subject_indices: Int[np.ndarray, " rows"],
    options: ReadOptions,
    preprocessing: Preprocessing,
) -> Timeline:
    """Add a row for each grid step that is absent between a subject's first and last rows.

    Args:
        table: A table with a row for each time. Without a time column, no row is absent.
        subject_indices: The subject of each row.
        options: Names the time and subject columns, and the time zone.
        preprocessing: The model's sample grid.

    Returns:
        The original and the added rows.

    Raises:
        InputError: If a row is off the grid, or implausibly many rows are absent.
    """
    step_ns = round(preprocessing.step_ns)
    row_indices = np.arange(len(subject_indices))
    if not options.time:
        steps = pd.Series(subject_indices).groupby(subject_indices).cumcount().to_numpy()
        frame = table.frame.reset_index(drop=True)
        return Timeline(frame, subject_indices, steps * step_ns, row_indices)

    parsed = read_times(table, replace(options, timezone=None))
    # Wall times are as the table writes them, before any UTC offset or time zone applies.
    if parsed.values.dtype.kind == "M":
        wall_ns = parsed.values.astype("M8[ns]").astype(int)
    else:
        wall_ns = np.rint(parsed.values * SECOND_NS).astype(int)
    utc_offsets_ns = np.zeros_like(wall_ns)
    if parsed.offsets is not None:
        offsets_ns = parsed.offsets.astype("m8[ns]").astype(int)
        utc_offsets_ns = np.where(np.isnat(parsed.offsets), 0, offsets_ns)
    _check_on_grid(table, options, subject_indices, wall_ns, step_ns)

    previous_rows, added_steps = _find_absent_rows(
        table, subject_indices, wall_ns - utc_offsets_ns, step_ns
    )
    added_rows = _make_added_rows(table, options, previous_rows, added_steps * step_ns, wall_ns)
    source_rows = np.r_[row_indices, previous_rows]
    steps_after_source = np.r_[np.zeros_like(row_indices), added_steps]
    times_ns = wall_ns[source_rows] + steps_after_source * step_ns
    if options.timezone and (parsed.utc or parsed.offsets is not None):
        utc_times = (times_ns - utc_offsets_ns[source_rows]).astype("M8[ns]")
        times_ns = to_local_time(utc_times, options.timezone).astype(int)

    is_descending = (np.diff(wall_ns) < 0).sum() > (np.diff(wall_ns) > 0).sum()
    order = np.lexsort((-steps_after_source if is_descending else steps_after_source, source_rows))
    frame = _append_rows(table.frame, added_rows)
    return Timeline(frame, subject_indices[source_rows], times_ns, order)


def _check_on_grid(
    table: Table,
    options: ReadOptions,
    subject_indices: np.ndarray,
    wall_ns: np.ndarray,
    step_ns: int,
) -> None:
    first_ns = pd.Series(wall_ns).groupby(subject_indices).transform("first").to_numpy()
    steps = (wall_ns - first_ns) / step_ns
    table.reject_invalid_rows(
        get_time_columns(table, options)[0],
        np.abs(steps - steps.round()) > _MAX_JITTER,
        f"is not a whole number of the model's {step_ns / SECOND_NS:g} s steps from that subject's "
        "first row. Resample the table to that step",
    )


def _find_absent_rows(
    table: Table, subject_indices: np.ndarray, times_ns: np.ndarray, step_ns: int
) -> tuple[Int[np.ndarray, " added"], Int[np.ndarray, " added"]]:
    """Return, for each absent row, the existing row before it and the steps since that row."""
    by_time = np.lexsort((times_ns, subject_indices))
    absent_counts = np.round(np.diff(times_ns[by_time]) / step_ns).astype(int) - 1
    is_same_subject = np.diff(subject_indices[by_time]) == 0
    absent_counts = np.where(is_same_subject, absent_counts.clip(0), 0)
    if absent_counts.sum() > max(_MAX_ADDED_ROWS, _MAX_GROWTH_FACTOR * len(times_ns)):
        row_number = table.frame.index[by_time[absent_counts.argmax()]]
        raise InputError(
            f"{table.source} lacks {absent_counts.sum():,} rows, {absent_counts.max():,} of them "
            f"after row {row_number}. Correct that time, or split the table there."
        )
    previous_rows = by_time[:-1].repeat(absent_counts)
    gap_starts = (absent_counts.cumsum() - absent_counts).repeat(absent_counts)
    return previous_rows, 1 + np.arange(len(previous_rows)) - gap_starts


def _append_rows(frame: pd.DataFrame, added_rows: pd.DataFrame) -> pd.DataFrame:
    """Concatenate the two, with nullable types so that integer and Boolean columns stay exact."""
    exact_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind in "biu"]
    frame = frame.assign(**{name: frame[name].convert_dtypes() for name in exact_columns})
    if len(added_rows):
        frame = pd.concat([frame, added_rows.astype(frame.dtypes[list(added_rows)])])
    return frame.reset_index(drop=True)


def _make_added_rows(
    table: Table,
    options: ReadOptions,
    previous_rows: Int[np.ndarray, " added"],
    elapsed_ns: Int[np.ndarray, " added"],
    wall_ns: Int[np.ndarray, " rows"],
) -> pd.DataFrame:
    """Return the subject and time cells of rows that are `elapsed_ns` after `previous_rows`.

    The cells have the types and formats of the table's own.
    """
    previous = table.frame.iloc[previous_rows].reset_index(drop=True)
    id_columns = [
        name for name in find_subject_columns(table) if table.get_column(name).nunique() == 1
    ]
    if options.subject:
        id_columns.append(str(table.get_column(options.subject).name))
    rows = previous[list(dict.fromkeys(id_columns))].copy()
    times = pd.to_datetime(wall_ns[previous_rows] + elapsed_ns)

    def format_times(column: str, default_format: str) -> pd.Series:
        return _format_times(table.get_text(column), wall_ns, previous_rows, times, default_format)

    # One column holds the whole time, or it holds the date and others hold the time of day.
    main_column, *time_of_day_columns = get_time_columns(table, options)
    if table.get_column(main_column).dtype.kind == "M":
        if time_of_day_columns:
            elapsed = times.normalize() - pd.to_datetime(wall_ns[previous_rows]).normalize()
        else:
            elapsed = pd.to_timedelta(elapsed_ns)
        rows[main_column] = previous[main_column] + elapsed
    elif options.time_unit and table.is_numeric(main_column) and not time_of_day_columns:
        elapsed_units = elapsed_ns / SECOND_NS * UNITS_PER_SECOND[options.time_unit]
        numbers = table.parse_numbers(main_column)[previous_rows] + elapsed_units
        rows[main_column] = format_cells(table, main_column, numbers, _TIME_DIGITS)
    else:
        default_format = "%Y-%m-%d" if time_of_day_columns else "%Y-%m-%d %H:%M:%S"
        rows[main_column] = format_times(main_column, default_format)
    for column, numbers in zip(time_of_day_columns, (times.hour, times.minute), strict=False):
        if table.is_numeric(column):
            rows[column] = format_cells(table, column, numbers.to_numpy(), _TIME_DIGITS)
        else:
            rows[column] = format_times(column, _TIME_OF_DAY_FORMATS[0])
    return rows


def get_decimal_separator(table: Table) -> str:
    """Return the decimal separator of `table`, as given by the user or else as detected."""
    return table.decimal or ("," if table.uses_decimal_commas else ".")


def format_cells(table: Table, column: str, numbers: np.ndarray, digits: int) -> np.ndarray:
    """Round `numbers` to significant `digits`, as text if that `column` of `table` holds text."""
    texts = [
        np.format_float_positional(number, digits, fractional=False, trim="-") for number in numbers
    ]
    if table.get_column(column).dtype.kind in "biuf":
        return np.array(texts, float)
    separator = get_decimal_separator(table)
    return np.array([text.replace(".", separator) for text in texts], object)


def _format_times(
    cells: pd.Series,
    wall_ns: Int[np.ndarray, " rows"],
    previous_rows: Int[np.ndarray, " added"],
    times: pd.DatetimeIndex,
    default_format: str,
) -> pd.Series:
    """Format `times` like the column's `cells`, each with the zone suffix of its previous row."""

    def get_zone_suffixes(rows: np.ndarray) -> np.ndarray:
        return cells.iloc[rows].str.extract(_ZONE_SUFFIX_PATTERN)[0].fillna("").to_numpy(object)

    sample_rows = np.linspace(0, len(wall_ns) - 1, _FORMAT_SAMPLE_SIZE).astype(int)
    sample_cells = [
        cell.removesuffix(suffix)
        for cell, suffix in zip(
            cells.iloc[sample_rows], get_zone_suffixes(sample_rows), strict=True
        )
    ]
    time_format = _infer_time_format(sample_cells, pd.to_datetime(wall_ns[sample_rows]))
    formatted = times.strftime(default_format if time_format is None else time_format)
    return pd.Series(formatted.to_numpy(object) + get_zone_suffixes(previous_rows), dtype="str")


def _infer_time_format(cells: list[str], times: pd.DatetimeIndex) -> str | None:
    """Return a `strftime` format that reproduces `cells` from `times`, up to leading zeros."""
    date_text, separator = re.split(_TIME_OF_DAY_PATTERN, cells[0], maxsplit=1)[:2]
    with warnings.catch_warnings(action="ignore"):  # pandas warns of the day order that fails
        date_formats = [
            guess_datetime_format(date_text, day_first) or "" for day_first in (False, True)
        ]
    expected = _strip_leading_zeros(cells)
    for date_format in date_formats:
        for time_of_day_format in ("", *_TIME_OF_DAY_FORMATS):
            candidate = date_format + separator + time_of_day_format
            if _strip_leading_zeros(times.strftime(candidate)) == expected:
                return candidate
    return None


def _strip_leading_zeros(cells: Iterable[str]) -> list[str]:
    return [re.sub(r"(?<!\d)0(?=\d)", "", cell) for cell in cells]
