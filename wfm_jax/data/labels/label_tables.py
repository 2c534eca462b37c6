"""Parsing of label tables, which have one row per subject, per interval or per time point."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import PathLike
from wfm_jax.data.labels.subject_labels import find_subject_column, parse_subject_labels
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.readers.label_intervals import compute_label_intervals
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.tables import time_columns
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import read_table
from wfm_jax.signals.local_time import to_local_time


class LabelTable(NamedTuple):
    """Labels that are ready to attach to a dataset.

    Attributes:
        frame: One row per subject, indexed by subject ID. If `is_timed`, it has instead the
            columns `subject, clock, dated, start, end, name, value`. Times are seconds, from the
            Unix epoch if `dated`. Clock 0 matches all of a subject's recordings.
        is_timed: Whether the labels apply to intervals.
        is_required: Whether it is an error if no segment gets a label.
    """

    frame: pd.DataFrame
    is_timed: bool = False
    is_required: bool = True


class _LabelTimes(NamedTuple):
    """The time of each row, and the names of the columns that it was parsed from."""

    seconds: Float[np.ndarray, " rows"]
    dated: bool
    column_names: list[str]


def read_label_table(
    source: PathLike | pd.DataFrame, options: ReadOptions, inherited_options: bool = False
) -> LabelTable:
    """Read and parse a table of labels.

    Args:
        source: Path or data frame.
        options: Options for reading it.
        inherited_options: Whether `options` were given for the sensor files. If so, only the
            decimal separator, date order, time zone and, if present, subject column apply.
    """
    table = read_table(source, options.decimal, () if inherited_options else options.names)
    if inherited_options:
        options = ReadOptions(
            subject=options.subject and table.find_column(options.subject),
            date_order=options.date_order,
            timezone=options.timezone,
        )
    table = table.select_rows(table.match_conditions(options.where))
    return parse_label_table(table.mask_missing_codes(options.missing), options)


def parse_label_table(table: Table, options: ReadOptions) -> LabelTable:
    """Return the labels in `table`, which are timed if it has start and end or time columns."""
    subject_ids = table.get_ids(find_subject_column(table, options.subject))
    has_repeats = bool(subject_ids.duplicated().any())
    interval_columns = _find_interval_columns(table, has_repeats)
    time_column = options.time or _find_time_column(table, has_repeats)
    if options.label_columns:
        time_names = time_columns.get_time_columns(table, replace(options, time=time_column))
        label_names = [table.get_column(name).name for name in options.label_columns]
        selected = [subject_ids.name, *interval_columns, *time_names, *label_names]
        table = replace(table, frame=table.frame[selected])
    if not time_column and not interval_columns:
        return LabelTable(parse_subject_labels(table, str(subject_ids.name)))

    # Either a start and an end, or one time point.
    times = [
        _parse_times(table, replace(options, time=name))
        for name in interval_columns or [time_column]
    ]
    reserved = {
        subject_ids.name,
        "subject",
        *(name for each in times for name in each.column_names),
    }
    values = {
        name: table.get_text(name).to_numpy() for name in table.column_names if name not in reserved
    }
    if not values:
        raise InputError(f"{table.source} has only subjects and times. Add a column of labels.")
    if interval_columns:
        intervals = _make_intervals(table, subject_ids, *times)
        frames = [
            intervals.assign(name=name, value=column).dropna() for name, column in values.items()
        ]
    else:
        frames = _convert_points_to_intervals(subject_ids, times[0].seconds, values)
    frame = pd.concat(frames, ignore_index=True).assign(clock=0, dated=times[0].dated)
    return LabelTable(frame, is_timed=True)


def parse_track_labels(track_labels: Sequence[dict[str, Any]]) -> list[LabelTable]:
    """Convert the `StagedFileMetadata.labels` of all files, `track_labels`, into label tables.

    A column that is constant within every subject becomes a subject-level label.
    """
    if not track_labels:
        return []
    frames = [pd.DataFrame(columns).astype({"clock": np.uint64}) for columns in track_labels]
    frame = pd.concat(frames, ignore_index=True)
    frame = frame[frame["name"] != "subject"]  # The subject ID came from another column.
    frame[["start", "end"]] /= 1e9
    values = frame.groupby(["name", "subject"], sort=False)["value"]
    is_constant = values.nunique().groupby("name").max() == 1
    tables = []
    if is_constant.any():
        wide = values.first().unstack("name")[is_constant.index[is_constant]]
        tables.append(LabelTable(parse_subject_labels(read_table(wide.rename_axis(columns=None)))))
    if not is_constant.all():
        varying = frame[frame["name"].isin(is_constant.index[~is_constant])]
        tables.append(LabelTable(varying, is_timed=True, is_required=False))
    return tables


def _find_interval_columns(table: Table, has_repeats: bool) -> list[str]:
    """Return the names of the start and end columns, or an empty list unless both exist."""
    # With one row per subject, a date is an attribute of the subject.
    suffixes = ("", "_time", "_date") if has_repeats else ("", "_time")
    start = table.find_column(*(f"start{suffix}" for suffix in suffixes))
    end = table.find_column(*(f"end{suffix}" for suffix in suffixes))
    return [start, end] if start and end else []


def _find_time_column(table: Table, has_repeats: bool) -> str | None:
    if has_repeats:
        return table.find_column(*time_columns.TIME_COLUMN_NAMES)
    name = table.find_column("time")
    # With one row per subject, a numeric `time` is a label, such as the time to an event.
    return name if name and not table.is_numeric(name) else None


def _parse_times(table: Table, options: ReadOptions) -> _LabelTimes:
    options = replace(options, rate=None, expected_hz=0)
    options = time_columns.infer_time_options(table, [table], options)
    times = time_columns.read_times(table, options)
    column_names = time_columns.get_time_columns(table, options)
    values = times.values
    if values.dtype.kind != "M":
        return _LabelTimes(values, False, column_names)
    if times.utc and options.timezone:
        values = to_local_time(values, options.timezone)
    return _LabelTimes(values.astype("M8[us]").astype(np.int64) / 1e6, True, column_names)


def _make_intervals(
    table: Table, subject_ids: pd.Series, start: _LabelTimes, end: _LabelTimes
) -> pd.DataFrame:
    end_column = end.column_names[0]
    table.reject_invalid_rows(
        end_column, end.seconds < start.seconds, "is before its start. Correct it"
    )
    intervals = pd.DataFrame(
        {"subject": subject_ids.to_numpy(), "start": start.seconds, "end": end.seconds}
    )
    if start.dated and _has_inclusive_end_dates(intervals, table.get_column(end_column)):
        intervals["end"] += SECONDS_PER_DAY
    return intervals


def _has_inclusive_end_dates(intervals: pd.DataFrame, end_cells: pd.Series) -> bool:
    """Return whether `13th to 14th` means two days, as it does unless a row starts on the 14th."""
    has_time_of_day = (intervals[["start", "end"]] % SECONDS_PER_DAY).any(axis=None)
    if end_cells.dtype.kind == "M" or has_time_of_day:
        return False
    nonempty = intervals[intervals["end"] > intervals["start"]]
    adjacent = nonempty.merge(intervals, left_on=["subject", "end"], right_on=["subject", "start"])
    return adjacent.empty and not end_cells.astype("str").str.contains(":").any()


def _convert_points_to_intervals(
    subject_ids: pd.Series, seconds: Float[np.ndarray, " rows"], values: dict[str, np.ndarray]
) -> list[pd.DataFrame]:
    frames = []
    for subject_id, row_indices in subject_ids.groupby(subject_ids.to_numpy()).indices.items():
        ordered = row_indices[np.argsort(seconds[row_indices], kind="stable")]
        subject_values = {name: column[ordered] for name, column in values.items()}
        intervals = compute_label_intervals(seconds[ordered], subject_values)
        frames.append(intervals.assign(subject=subject_id))
    return frames
