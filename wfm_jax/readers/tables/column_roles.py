"""Infers which columns of a sensor table hold the subject, the metric and the channels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from wfm_jax.core.errors import AmbiguousInputError, InputError, format_list
from wfm_jax.core.logging import logger
from wfm_jax.core.names import find_name, normalize_name, split_unit, split_words
from wfm_jax.readers.options import ReadOptions, parse_conditions
from wfm_jax.readers.tables import time_columns
from wfm_jax.readers.tables.table import NUMERIC_FRACTION_THRESHOLD, Table

type ChunkLoader = Callable[[], Iterable[Table]]
"""Returns all chunks of a table, from the first, each time that it is called."""

_SUBJECT_NAME = re.compile(
    r"(seqn|subj|subject|participant|person|patient|user)(_?(id|code|no|number))?"
)
_GENERIC_ID_NAME = re.compile(r"[epsu]?id|(record|study|case|ppt)_?id")
_INDEX_NAME = re.compile(r"index|unnamed_0|row|(.*_)?id")
_METRIC_NAMES = (
    "metric",
    "variable",
    "measure",
    "measurement",
    "channel",
    "signal",
    "sensor",
    "type",
    "name",
)
_GENERIC_FILE_WORDS = {"merged", "narrow", "wide", "data", "export", "second", "seconds", "minute"}
# By the number of numbered columns: the NumPy time unit that a row spans, and a column's seconds.
_NUMBERED_COLUMN_LAYOUTS = {60: ("h", 60.0), 24: ("D", 3600.0), 1440: ("D", 60.0)}


class ChannelColumns(NamedTuple):
    """The columns of a wide table that hold one channel.

    Attributes:
        names: One column, or several in time order if each row spans an hour or a day.
        period_s: The seconds between consecutive columns, or 0 for a single column.
    """

    names: list[str]
    period_s: float


def infer_column_roles(
    first_chunk: Table, load_chunks: ChunkLoader, options: ReadOptions
) -> ReadOptions:
    """Infer the time, metric, value and subject columns that `options` does not name.

    Args:
        first_chunk: The first chunk of the table.
        load_chunks: Reads the whole table again. It is called only if `first_chunk` is not enough.
        options: The user's options.

    Returns:
        `options` with the inferred values filled in.

    Raises:
        InputError: If a required column is missing or the role of a column is ambiguous.
    """
    options = time_columns.infer_time_options(first_chunk, _load_lazily(load_chunks), options)
    if not options.metric and (options.value or first_chunk.find_column("value")):
        options = replace(options, metric=_find_metric_column(first_chunk))
    if options.metric:
        value_column = first_chunk.get_column(options.value or "value")
        options = replace(options, value=str(value_column.name))
    if not options.subject and not options.subject_from:
        subject_column = first_chunk.find_column("subject")
        subject_column = subject_column or _infer_subject_column(first_chunk, load_chunks, options)
        options = replace(options, subject=subject_column)
    if not options.metric and not options.channels:
        _check_no_possible_metric_column(first_chunk, options)
    return options


def find_subject_columns(table: Table) -> list[str]:
    """Return the columns of `table` whose names suggest a subject ID, the most likely first."""
    return [
        name
        for pattern in (_SUBJECT_NAME, _GENERIC_ID_NAME)
        for name in table.column_names
        if pattern.fullmatch(normalize_name(name))
    ]


def find_channel_candidates(table: Table, options: ReadOptions) -> list[str]:
    """Return the columns of `table` that are channels by default, provided that they are numeric.

    These have no role in `options`, and are not named like an ID, an index or a time.
    """
    subject_columns = find_subject_columns(table)
    return [
        name
        for name in _list_unassigned_columns(table, options)
        if name not in subject_columns
        and not _INDEX_NAME.fullmatch("_".join(split_words(name)))
        and normalize_name(name) not in time_columns.TIME_COLUMN_NAMES
    ]


def find_channel_columns(
    table: Table, options: ReadOptions, times: Shaped[np.ndarray, " N"] | None
) -> dict[str, ChannelColumns]:
    """Select the channels of a wide table.

    Args:
        table: A chunk of the table.
        options: The result of `infer_column_roles`.
        times: The time of each row, or None. Numbered columns are grouped only if these are dates.

    Returns:
        The columns of each channel, by header. The channels are those of `options.channels` that
        the table has, or by default all numeric candidates.
    """
    if options.channels:
        groups = _group_numbered_columns(_list_unassigned_columns(table, options), times)
        headers = (find_name(column, list(groups)) for _, column in options.requested_channels)
        return {header: groups[header] for header in headers if header}
    groups = _group_numbered_columns(find_channel_candidates(table, options), times)
    return {
        header: columns
        for header, columns in groups.items()
        if columns.period_s
        or accept_channel(table, header, table.compute_numeric_fraction(header, options.missing))
    }


def accept_channel(table: Table, name: str, numeric_fraction: float) -> bool:
    """Return whether `numeric_fraction` is high enough for `name` to be a channel of `table`.

    A column or metric that is rejected although it has some numbers is logged.
    """
    if 0 < numeric_fraction <= NUMERIC_FRACTION_THRESHOLD:
        logger.info(
            f"{table.source}: '{name}' is mostly text, and is skipped. "
            "If the text marks missing values, pass --missing."
        )
    return numeric_fraction > NUMERIC_FRACTION_THRESHOLD


def rename_value_column(header: str, path: Path) -> str:
    """Return a header derived from the file name of `path` if `header` is `Value`, else `header`.

    For example, `Value` in `heartrate_seconds_merged.csv` becomes `heartrate`. A unit is kept.
    """
    name, unit = split_unit(header)
    if name != "value":
        return header
    stem = re.sub(r"\d+", " ", path.name.split(".")[0])
    name_parts = [word for word in split_words(stem) if word not in _GENERIC_FILE_WORDS]
    if not any(name_parts):
        return header
    name = " ".join(name_parts)
    return f"{name} ({unit})" if unit else name


def check_has_empty_column(table: Table) -> None:
    """Raise InputError unless `table`, a chunk without channels, has an empty column.

    An empty column may turn out to be a channel in a later chunk.
    """
    if table.frame.notna().any().all():
        raise InputError(
            f"{table.source}: no column of numbers among {format_list(table.column_names, 12)}. "
            "Name the channels with --channels."
        )


def _load_lazily(load_chunks: ChunkLoader) -> Iterator[Table]:
    yield from load_chunks()


def _find_metric_column(table: Table) -> str | None:
    for metric_name in _METRIC_NAMES:
        name = table.find_column(metric_name)
        if name and not table.is_numeric(name):
            return name
    return None


def _check_no_possible_metric_column(table: Table, options: ReadOptions) -> None:
    """Raise AmbiguousInputError if `table` has a `value` column and a varying text column."""
    value_column = table.find_column("value")
    if not value_column:
        return
    for name in find_channel_candidates(table, options):
        is_varying = table.get_column(name).nunique() > 1
        if is_varying and not table.is_numeric(name, options.missing) and name != value_column:
            raise AmbiguousInputError(
                f"{table.source}: '{name}' may name what each value measures. Pass --metric "
                f"'{name}' if it does, or else name the channel with --channels NAME=value."
            )


def _infer_subject_column(
    first_chunk: Table, load_chunks: ChunkLoader, options: ReadOptions
) -> str | None:
    """Return the ID column that distinguishes several subjects, or None for a single subject."""
    for name in find_subject_columns(first_chunk):
        is_mostly_unique = first_chunk.get_column(name).nunique() > len(first_chunk.frame) / 2
        if is_mostly_unique and _GENERIC_ID_NAME.fullmatch(normalize_name(name)):
            continue  # It identifies rows, not subjects.
        has_subject_name = _SUBJECT_NAME.fullmatch(normalize_name(name))
        time_ranges = pd.DataFrame()
        for chunk in load_chunks():
            time_ranges = _update_time_ranges(time_ranges, chunk, name, options)
            starts = time_ranges["min"].to_numpy()
            ends = time_ranges["max"].to_numpy()
            # A generic ID may number one subject's sessions, but sessions never overlap in time.
            has_overlap = (starts[1:] < ends[:-1]).any()
            if len(time_ranges) > 1 and (has_overlap or has_subject_name):
                return name
        if len(time_ranges) > 1:
            raise AmbiguousInputError(
                f"{first_chunk.source}: column '{name}' may identify {len(time_ranges)} subjects. "
                f"Pass --subject '{name}', or --subject-from to take one subject from the path."
            )
    return None


def _update_time_ranges(
    time_ranges: pd.DataFrame, chunk: Table, id_column: str, options: ReadOptions
) -> pd.DataFrame:
    """Return the `min` and `max` time of each ID in `time_ranges` or `chunk`, sorted by `min`."""
    if options.time:
        times = time_columns.read_times(chunk, options).values
    else:
        times = np.zeros(len(chunk.frame))
    ids = chunk.get_text(id_column).to_numpy()
    chunk_ranges = pd.Series(times).groupby(ids).agg(["min", "max"])
    ranges_by_id = pd.concat([time_ranges, chunk_ranges]).groupby(level=0)
    merged = pd.DataFrame({"min": ranges_by_id["min"].min(), "max": ranges_by_id["max"].max()})
    return merged.sort_values("min")


def _list_unassigned_columns(table: Table, options: ReadOptions) -> list[str]:
    """Return the columns that have no role. A `--where` column may still be in `--channels`."""
    role_names = [options.subject, options.observed, *options.label_columns]
    conditions = parse_conditions(options.where)
    if not options.channels:
        role_names += [condition.column for condition in conditions]
    assigned = set(time_columns.get_time_columns(table, options))
    assigned.update(str(table.get_column(name).name) for name in role_names if name)
    return [name for name in table.column_names if name not in assigned]


def _group_numbered_columns(
    names: list[str], times: Shaped[np.ndarray, " N"] | None
) -> dict[str, ChannelColumns]:
    """Return the columns `names` by channel, combining those that subdivide the span of a row.

    For example, Fitabase's `Steps00` to `Steps59` are the minutes of their row's hour.
    """
    groups = {}
    if times is not None and times.dtype.kind == "M":
        for prefix, names_by_number in _index_numbered_columns(names).items():
            if len(names_by_number) not in _NUMBERED_COLUMN_LAYOUTS:
                continue
            row_unit, period_s = _NUMBERED_COLUMN_LAYOUTS[len(names_by_number)]
            numbers = sorted(names_by_number)
            is_consecutive = numbers[0] <= 1 and numbers[-1] - numbers[0] + 1 == len(numbers)
            if is_consecutive and (times == times.astype(f"M8[{row_unit}]")).all():
                ordered_names = [names_by_number[number] for number in numbers]
                groups[prefix] = ChannelColumns(ordered_names, period_s)
    grouped_names = {name for group in groups.values() for name in group.names}
    singles = {name: ChannelColumns([name], 0.0) for name in names if name not in grouped_names}
    return singles | groups


def _index_numbered_columns(names: list[str]) -> dict[str, dict[int, str]]:
    """Return the `names` that end with a number, keyed by their prefix and then by the number."""
    names_by_prefix: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := re.fullmatch(r"(.*?)[_ ]?(\d{1,4})", name):
            names_by_prefix[match[1] or "value"][int(match[2])] = name
    return names_by_prefix
