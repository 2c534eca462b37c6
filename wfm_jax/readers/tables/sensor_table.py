"""The reader for sensor tables.

A wide table has a column for each channel. A long table has a row for each value, and a metric
column that names its channel.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, UInt64

from wfm_jax.core.names import find_name, is_count, split_unit
from wfm_jax.readers.label_intervals import compute_label_intervals
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Channel, Recording, estimate_sample_rate
from wfm_jax.readers.tables import column_roles
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import (
    PARQUET_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    read_chunks,
)
from wfm_jax.readers.tables.time_columns import get_time_columns, read_times

# If timestamps decrease more often than this, the rows are unsorted and the clock was not reset.
_MIN_ROWS_PER_CLOCK_RESET = 50
_RATE_SAMPLE_RECORDINGS = 8
_SKIPPED_METRIC = -1

RowIndices = Int[np.ndarray, " R"]
RowTimes = Float[np.ndarray, " R"]


def can_read(path: Path) -> bool:
    """Return whether `path` is a file with the suffix of a text table, Parquet or a workbook."""
    suffixes = (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
    return path.name.lower().endswith(suffixes) and path.is_file()


def read_recordings(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Yield the recordings in the table `path`, inferring the roles that `options` does not give.

    Raises:
        InputError: If the table is unreadable, a cell is invalid or a column's role is ambiguous.
    """
    options, tables = _open_table(path, options)
    sample_counts: dict[str, int] = defaultdict(int)
    clocks: dict[str, _SubjectClock] = defaultdict(_SubjectClock)
    for table in tables:
        chunk = _ParsedChunk(table, path, options)
        for subject_id, rows in chunk.group_rows_by_subject().items():
            if chunk.times is None:
                yield chunk.make_recording(subject_id, rows, first_sample=sample_counts[subject_id])
                sample_counts[subject_id] += len(rows)
                continue
            timestamps = chunk.times.values[rows].astype(float)
            epochs = clocks[subject_id].split_rows(rows, timestamps, is_long=bool(options.metric))
            for clock_epoch, epoch_rows in epochs:
                yield chunk.make_recording(subject_id, epoch_rows, clock_epoch=clock_epoch)


def infer_options(path: Path, options: ReadOptions) -> tuple[ReadOptions, float]:
    """Make explicit every option that reading a table would infer.

    Args:
        path: The table.
        options: The user's options.

    Returns:
        The completed options, and the highest sample rate in hertz in the first recordings.
    """
    options, tables = _open_table(path, options)
    first_table = next(tables)
    first_chunk = _ParsedChunk(first_table, path, options)
    recordings = islice(read_recordings(path, options), _RATE_SAMPLE_RECORDINGS)
    rates_hz = (channel.rate_hz for recording in recordings for channel in recording.channels)
    max_rate_hz = max(rates_hz, default=0)
    if options.metric or options.channels:
        return options, max_rate_hz

    channels = []
    for header, name in first_chunk.channel_names.items():
        column = _format_channel_argument(header)
        channels.append(column if name == header else f"{_format_channel_argument(name)}={column}")
    if next(tables, None):  # A column that is empty so far may have values in a later chunk.
        for name in column_roles.find_channel_candidates(first_table, options):
            if first_table.frame[name].isna().all():
                channels.append(_format_channel_argument(name))
    counts = [split_unit(name)[0] for name in first_chunk.channel_names.values() if is_count(name)]
    return replace(options, channels=channels, sum=options.sum or counts), max_rate_hz


def _format_channel_argument(header: str) -> str:
    """Return `header` for `--channels`: without commas, and without the unit that the file has."""
    return re.sub(r"\s*[(\[].*", "", header).replace(",", " ")


def _open_table(path: Path, options: ReadOptions) -> tuple[ReadOptions, Iterator[Table]]:
    """Return `options` with the inferred column roles, and an iterator over the table's chunks."""

    def load_chunks() -> Iterator[Table]:
        return read_chunks(path, options.decimal, options.names, keep_empty_rows=bool(options.rate))

    chunks = load_chunks()
    first_chunks = list(islice(chunks, 2))
    # A table that fits in one chunk is read only once.
    reload_chunks = load_chunks if len(first_chunks) > 1 else first_chunks.copy
    inferred_options = column_roles.infer_column_roles(first_chunks[0], reload_chunks, options)
    # The list iterator releases the first chunks once they have been consumed.
    return inferred_options, chain(iter(first_chunks), chunks)


@dataclass
class _SubjectClock:
    """Tracks the resets of one subject's clock across the chunks of a table."""

    epoch: int = 0
    last_timestamp: float = -np.inf

    def split_rows(
        self, rows: RowIndices, timestamps: RowTimes, is_long: bool
    ) -> list[tuple[int, RowIndices]]:
        """Split the next `rows` at clock resets, and return each epoch with its rows in time order.

        In a long table, timestamps also decrease between metrics, so no reset is detected.
        """
        resets = np.flatnonzero(np.diff(timestamps, prepend=self.last_timestamp) < 0).tolist()
        if is_long or len(resets) > 1 + len(rows) // _MIN_ROWS_PER_CLOCK_RESET:
            resets = []
        epochs = []
        for epoch, (start, stop) in enumerate(pairwise([0, *resets, len(rows)]), self.epoch):
            if start < stop:
                order = np.argsort(timestamps[start:stop], kind="stable")
                epochs.append((epoch, rows[start:stop][order]))
        self.epoch += len(resets)
        self.last_timestamp = timestamps[-1]
        return epochs


class _ChannelValues(NamedTuple):
    """The parsed columns of one channel, and the seconds between them (0 for a single column)."""

    values: Float[np.ndarray, "rows columns"]
    period_s: float


class _MetricIndex(NamedTuple):
    """The name and unit of each metric of a long table, and each row's index into them."""

    names_and_units: list[tuple[str, str]]
    row_codes: Int[np.ndarray, " rows"]


class _ParsedChunk:
    """A chunk of a sensor table. Each column is parsed once, for all of the chunk's subjects."""

    def __init__(self, table: Table, path: Path, options: ReadOptions) -> None:
        if options.rate and options.subject:  # An empty row then belongs to no subject.
            table = table.select_rows(table.frame.notna().any(axis=1).to_numpy())
        self._table = table
        self._path = path
        self._options = options
        self.times = read_times(table, options) if options.time else None
        self._observed = table.match_conditions(options.where)
        if options.observed:
            self._observed &= table.parse_flags(options.observed)

        self._metrics: _MetricIndex | None = None
        if options.metric:
            assert options.value
            self._metrics = _index_metrics(table, options.metric, options.value, options)
            self._values = {options.value: self._parse_value_column(options.value, self._metrics)}
        else:
            self._values = self._parse_wide_columns()
        self.channel_names = self._get_channel_names()

        label_columns = (table.get_text(name) for name in options.label_columns)
        self._labels = {str(column.name): column.to_numpy() for column in label_columns}
        self._row_hashes = self._compute_row_hashes()
        self._stated_subject = self._find_stated_subject()

    def group_rows_by_subject(self) -> dict[str, RowIndices]:
        """Return the row indices of each subject ID."""
        if not self._options.subject:
            return {self._options.subject_of(self._path): np.arange(len(self._table.frame))}
        codes, subject_ids = pd.factorize(self._table.get_ids(self._options.subject))
        return {subject_ids[code]: rows for code, rows in _group_rows_by_code(codes).items()}

    def make_recording(
        self, subject_id: str, rows: RowIndices, first_sample: int = 0, clock_epoch: int = 0
    ) -> Recording:
        """Return `rows` as a recording. `first_sample` positions them if there are no times."""
        start = None
        times_s = None if self.times is None else self.times.values[rows]
        if times_s is not None and times_s.dtype.kind == "M":
            start = times_s[0]
            times_s = (times_s - start) / np.timedelta64(1, "s")
        if self._metrics:
            channels = self._make_metric_channels(self._metrics, rows, times_s, first_sample)
        else:
            channels = [
                self._make_channel(header, rows, times_s, first_sample) for header in self._values
            ]
        return Recording(
            subject_id,
            str(self._path),
            tuple(channels),
            start,
            clock="utc" if self.times and self.times.utc else "local",
            stretch=clock_epoch,
            labels=self._make_labels(rows, times_s, first_sample),
            clock_aligned=True,
            claims=self._stated_subject,
            left_out=self._table.column_names if self._options.channels else (),
        )

    def _parse_wide_columns(self) -> dict[str, _ChannelValues]:
        table = self._table
        options = self._options
        times = self.times.values if self.times else None
        columns_by_header = column_roles.find_channel_columns(table, options, times)
        if not (columns_by_header or options.channels or options.label_columns):
            column_roles.check_has_empty_column(table)
        values_by_header = {}
        for header, columns in columns_by_header.items():
            values = [table.parse_numbers(name, options.missing) for name in columns.names]
            values_by_header[header] = _ChannelValues(np.stack(values, axis=1), columns.period_s)
        return values_by_header

    def _parse_value_column(self, name: str, metrics: _MetricIndex) -> _ChannelValues:
        """Parse the value column of a long table. The rows of skipped metrics may hold text."""
        is_selected = metrics.row_codes != _SKIPPED_METRIC
        selected_table = self._table.select_rows(is_selected)
        values = np.full(len(is_selected), np.nan)
        values[is_selected] = selected_table.parse_numbers(name, self._options.missing)
        return _ChannelValues(values[:, None], period_s=0.0)

    def _get_channel_names(self) -> dict[str, str]:
        """Return the channel name of each header.

        A lone `Value` column in a table that has a subject column is named after the file.
        """
        options = self._options
        may_rename = options.subject and not (options.channels or options.metric)
        if may_rename and len(column_roles.find_channel_candidates(self._table, options)) == 1:
            return {
                header: column_roles.rename_value_column(header, self._path)
                for header in self._values
            }
        return {header: header for header in self._values}

    def _compute_row_hashes(self) -> UInt64[np.ndarray, " rows"] | None:
        """Return a key for each row that distinguishes rows with equal time and value, or None.

        It covers the UTC offset and, with `--repeats combine`, every column except the time.
        """
        offset_keys = None
        if self.times and self.times.offsets is not None:
            offset_keys = self.times.offsets.astype(np.int64).view(np.uint64)
        if not self._options.repeats:
            return offset_keys
        other_columns = self._table.frame.drop(columns=get_time_columns(self._table, self._options))
        # pandas.util exports this function through a `__getattr__` that is typed as `object`.
        hash_rows: Any = pd.util.hash_pandas_object
        hashes = hash_rows(other_columns, index=False).to_numpy()
        return hashes if offset_keys is None else hashes ^ offset_keys

    def _find_stated_subject(self) -> tuple[str, str] | None:
        """Return the name and value of a constant ID column, if the subject is the file's stem."""
        if self._options.subject or self._options.subject_from:
            return None
        for name in column_roles.find_subject_columns(self._table):
            if self._table.get_column(name).nunique() == 1:
                return name, self._table.get_text(name).dropna().iloc[0]
        return None

    def _make_metric_channels(
        self, metrics: _MetricIndex, rows: RowIndices, times_s: RowTimes | None, first_sample: int
    ) -> list[Channel]:
        (header,) = self._values
        codes = metrics.row_codes[rows]
        channels = []
        for code in np.unique(codes[codes != _SKIPPED_METRIC]):
            name, unit = metrics.names_and_units[code]
            row_mask = codes == code
            metric_times_s = None if times_s is None else times_s[row_mask]
            channel = self._make_channel(header, rows[row_mask], metric_times_s, first_sample)
            channels.append(replace(channel, name=name, unit=unit, summed=is_count(name)))
        return channels

    def _make_channel(
        self, header: str, rows: RowIndices, times_s: RowTimes | None, first_sample: int
    ) -> Channel:
        all_values, period_s = self._values[header]
        name = self.channel_names[header]
        column_count = all_values.shape[1]
        values = np.where(self._observed[rows, None], all_values[rows], np.nan).ravel()
        if times_s is None:
            rate_hz = self._options.rate
            assert rate_hz
            offset_s = first_sample / rate_hz
            return self._options.make_channel(name, values, rate_hz, offset_s=offset_s)

        row_hashes = None
        if self._row_hashes is not None:
            row_hashes = self._row_hashes[rows].repeat(column_count)
        if period_s:
            times_s = (times_s[:, None] + period_s * np.arange(column_count)).ravel()
            # The samples of a duplicated row would otherwise go back in time.
            order = np.argsort(times_s, kind="stable")
            times_s = times_s[order]
            values = values[order]
            if row_hashes is not None:
                row_hashes = row_hashes[order]
        rate_hz = estimate_sample_rate(times_s[~np.isnan(values)])
        return self._options.make_channel(name, values, rate_hz, times_s, rows=row_hashes)

    def _make_labels(
        self, rows: RowIndices, times_s: RowTimes | None, first_sample: int
    ) -> pd.DataFrame | None:
        if not self._labels:
            return None
        if times_s is None:
            times_s = (first_sample + np.arange(len(rows))) / (self._options.rate or 1)
        columns = {name: column[rows] for name, column in self._labels.items()}
        return compute_label_intervals(times_s, columns, rows_are_samples=True)


def _index_metrics(
    table: Table, metric_column: str, value_column: str, options: ReadOptions
) -> _MetricIndex:
    """Assign each row of a long table to a metric, or to `_SKIPPED_METRIC`.

    A metric is kept if `options.channels` names it or, by default, if its values are numeric.
    """
    headers = table.get_ids(metric_column)
    if unit_column := table.find_column("unit", "units"):
        headers = headers + (" (" + table.get_text(unit_column) + ")").fillna("")
    header_codes, unique_headers = pd.factorize(headers)
    # Different spellings of a header are one metric.
    parsed_headers = [split_unit(header) for header in unique_headers]
    names_and_units = sorted(set(parsed_headers))
    row_codes = np.array([names_and_units.index(item) for item in parsed_headers])[header_codes]

    for code, rows in _group_rows_by_code(row_codes).items():
        name, _ = names_and_units[code]
        if options.channels:
            is_kept = any(find_name(column, [name]) for _, column in options.requested_channels)
        else:
            metric_table = replace(table, frame=table.frame[[value_column]].iloc[rows])
            fraction = metric_table.compute_numeric_fraction(value_column, options.missing)
            is_kept = column_roles.accept_channel(table, name, fraction)
        if not is_kept:
            row_codes[rows] = _SKIPPED_METRIC
    return _MetricIndex(names_and_units, row_codes)


def _group_rows_by_code(codes: Int[np.ndarray, " rows"]) -> dict[int, RowIndices]:
    groups = pd.Series(codes).groupby(codes).indices
    return {int(codes[rows[0]]): rows for rows in groups.values()}
