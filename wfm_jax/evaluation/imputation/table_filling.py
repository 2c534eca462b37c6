"""Imputation of the gaps in a user's table. Filled cells are flagged, and observed ones kept."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.core.names import resolve_name
from wfm_jax.data.model_inputs import InputSpec, reorder_channels
from wfm_jax.evaluation.imputation.benchmark import BATCH_SAMPLES, ImputeFunction
from wfm_jax.evaluation.imputation.timeline import (
    Timeline,
    complete_timeline,
    format_cells,
    get_decimal_separator,
)
from wfm_jax.inference.raw_inputs import get_sum_option, standardize_channels
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Channel, Recording
from wfm_jax.readers.tables import sensor_table
from wfm_jax.readers.tables.column_roles import find_channel_columns
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tables.table_reader import read_chunks
from wfm_jax.readers.tables.time_columns import read_times
from wfm_jax.signals.channel_selection import select_channels
from wfm_jax.signals.tracks import group_into_tracks
from wfm_jax.signals.units import get_unit_conversion
from wfm_jax.signals.windows import Windower

_SIGNIFICANT_DIGITS = 5
_BIN_EDGE_TOLERANCE = 1e-4  # in samples, so that rounding never moves a row to the previous bin


class FilledTable(NamedTuple):
    """The result of `fill_table`.

    Attributes:
        frame: The table, with its absent rows and a `CHANNEL_filled` column for each channel.
        decimal_separator: The decimal separator of the cells that are text.
        summary: The counts of subjects and rows, and of each channel's cells.
    """

    frame: pd.DataFrame
    decimal_separator: str
    summary: dict[str, Any]


class _WindowedTable(NamedTuple):
    """A table cut into the model's windows.

    Window 0 is all NaN. It stands for every window in which nothing is observed.

    Attributes:
        values: The windows, in the model's units.
        start_times: The start of each window.
        row_windows: The window of each row of the timeline.
        row_samples: The sample, within its window, of each row of the timeline.
    """

    values: Float[np.ndarray, "W C L"]
    start_times: Float[np.ndarray, "W 2"]
    row_windows: Int[np.ndarray, " rows"]
    row_samples: Int[np.ndarray, " rows"]


def fill_table(
    path: Path,
    options: ReadOptions,
    input_spec: InputSpec,
    impute: ImputeFunction,
    as_numbers: bool,
) -> FilledTable:
    """Read a table, add its absent rows, and fill the missing cells of the model's channels.

    Args:
        path: A table with a row for each time and a column for each channel.
        options: How to read the table.
        input_spec: The channels, sample grid and normalization of the model.
        impute: The model.
        as_numbers: Whether to convert channel columns of text to numbers.

    Returns:
        The filled table, in its original row order.

    Raises:
        InputError: If the layout or the times of the table do not fit the model's grid.
    """
    table, options = _read_table(path, options, input_spec)
    channel_by_column = _read_channel_columns(table, options, input_spec)
    ids = table.get_ids(options.subject) if options.subject else [options.subject_of(path)]
    subject_indices, subject_ids = pd.factorize(pd.Series(ids))
    original_count = len(table.frame)
    subject_indices = np.resize(subject_indices, original_count)
    timeline = complete_timeline(table, subject_indices, options, input_spec.preprocessing)
    windowed = _cut_into_windows(path, options, input_spec, timeline, list(subject_ids))
    values, is_observed = _impute_rows(windowed, input_spec, impute)

    frame = timeline.frame
    is_worn = table.parse_flags(options.observed) if options.observed else True
    is_selected = table.match_conditions(options.where)
    channel_summaries = []
    for column, channel in channel_by_column.items():
        channel_index = input_spec.channel_names.index(channel.name)
        is_invalid = np.isnan(channel.values) | np.logical_not(is_worn)
        if options.zero_minutes:  # zeros that windowing discarded as non-wear
            is_invalid |= (channel.values == 0) & ~is_observed[:original_count, channel_index]
        is_missing = np.ones(len(frame), bool)
        is_missing[:original_count] = is_invalid & is_selected
        is_filled = is_missing & np.isfinite(values[:, channel_index])

        _, factor, offset = get_unit_conversion(channel.name, channel.unit)
        numbers = (values[is_filled, channel_index] - offset) / factor
        cells = format_cells(table, column, numbers, _SIGNIFICANT_DIGITS)
        if frame[column].dtype.kind in "biu":
            frame[column] = frame[column].astype(float)
        frame.loc[is_filled, column] = pd.array(cells, frame[column].dtype)
        if as_numbers and frame[column].dtype.kind not in "biuf":
            frame[column] = replace(table, frame=frame).parse_numbers(column, strict=False)
        frame[f"{channel.name}_filled"] = is_filled
        channel_summaries.append(
            {
                "channel": channel.name,
                "column": column,
                "observed": int((~is_missing).sum()),
                "filled": int(is_filled.sum()),
                "left_empty": int((is_missing & ~is_filled).sum()),
            }
        )
    summary = {
        "people": len(subject_ids),
        "table_rows": len(frame),
        "added_rows": len(frame) - original_count,
        "channels": channel_summaries,
    }
    return FilledTable(frame.iloc[timeline.order], get_decimal_separator(table), summary)


def _read_table(
    path: Path, options: ReadOptions, input_spec: InputSpec
) -> tuple[Table, ReadOptions]:
    """Return the whole table, and `options` with its time and subject columns inferred."""
    preprocessing = input_spec.preprocessing
    if preprocessing.is_waveform or preprocessing.standardise:
        raise InputError(
            "This run takes resampled or standardized signals, whose predictions cannot be mapped "
            "back to raw samples. --fill needs a run on a grid of 1 Hz or slower."
        )
    chunks = list(read_chunks(path, options.decimal, options.names, bool(options.rate)))
    table = replace(chunks[0], frame=pd.concat([chunk.frame for chunk in chunks]))
    for name in input_spec.channel_names:
        if f"{name}_filled" in table.column_names:
            raise InputError(f"{path} already has a column '{name}_filled'. Fill the original.")
    options = replace(
        options, expected_hz=preprocessing.rate_hz, sum=options.sum or get_sum_option(input_spec)
    )
    options, sample_rate_hz = sensor_table.infer_options(path, options)
    if options.rate:
        if options.subject:  # an empty row has no subject, so it is not a sample
            table = table.select_rows(table.frame.notna().any(axis=1).to_numpy())
        stated_rate_hz = preprocessing.snap_sample_rate(options.rate)
        if not np.isclose(stated_rate_hz, preprocessing.rate_hz, rtol=1e-6):
            raise InputError(
                f"{path} has a row every {1 / options.rate:g} s, but the model takes one every "
                f"{1 / preprocessing.rate_hz:g} s. Resample the table to that step."
            )
    preprocessing.check_sample_rate(sample_rate_hz)
    return table, options


def _read_channel_columns(
    table: Table, options: ReadOptions, input_spec: InputSpec
) -> dict[str, Channel]:
    """Return the model's channels that `table` has, by column and in the table's own units."""
    times = read_times(table, options).values if options.time else None
    candidates = find_channel_columns(table, options, times)
    if options.metric or any(step for _, step in candidates.values()):
        raise InputError(
            f"{table.source}: --fill needs a row for each time and a column for each channel. "
            "Pivot the table."
        )
    for _, column in options.requested_channels:
        resolve_name(column, table.column_names, "column", table.source)
    channel_by_column = {}
    for column in candidates:
        raw_channel = options.make_channel(column, table.parse_numbers(column, options.missing), 0)
        for channel in select_channels(Recording("", "", (raw_channel,)), options).channels:
            channel_by_column[column] = channel
    available = [
        {"name": channel.name, "unit": get_unit_conversion(channel.name, channel.unit)[0]}
        for channel in channel_by_column.values()
    ]
    input_spec.match_channels(available, table.source)  # raises if names or units do not fit
    return {
        column: channel
        for column, channel in channel_by_column.items()
        if channel.name in input_spec.channel_names
    }


def _cut_into_windows(
    path: Path,
    options: ReadOptions,
    input_spec: InputSpec,
    timeline: Timeline,
    subject_ids: list[str],
) -> _WindowedTable:
    """Window the table at `path` as ingest does, and locate each row of `timeline`."""
    preprocessing = input_spec.preprocessing
    channel_names = input_spec.channel_names
    subject_indices = timeline.subject_indices
    rows_by_index = pd.Series(subject_indices).groupby(subject_indices).indices
    rows_by_subject = {name: rows_by_index[index] for index, name in enumerate(subject_ids)}
    windows = [np.full((1, len(channel_names), preprocessing.samples), np.nan, np.float32)]
    start_times = [np.zeros((1, 2))]
    window_count = 1
    row_windows = np.zeros(len(timeline.times_ns), int)
    row_samples = np.zeros(len(timeline.times_ns), int)
    recordings = (
        standardize_channels(recording, options)
        for recording in sensor_table.read_recordings(path, options)
    )
    for track in group_into_tracks(recordings, preprocessing, zone=options.timezone):
        if track.is_conflicting:
            raise InputError(
                f"{path}: the times of '{track.subject}' restart with different values. Give each "
                "recording its own subject id."
            )
        windower = Windower(track, preprocessing, options)
        channel_indices = pd.Index(list(windower.channels)).get_indexer(channel_names)
        window_indices, values = (np.concatenate(parts) for parts in zip(*windower, strict=True))
        values = reorder_channels(values, channel_indices, np.nan)
        has_data = ~np.isnan(values).all((1, 2))
        window_indices = window_indices[has_data]

        rows = rows_by_subject[track.subject]
        steps = (timeline.times_ns[rows] - windower.origin) / preprocessing.step_ns
        sample_indices = np.floor(steps + _BIN_EDGE_TOLERANCE).astype(int)
        row_samples[rows] = sample_indices % preprocessing.samples
        positions = pd.Index(window_indices).get_indexer(sample_indices // preprocessing.samples)
        row_windows[rows] = np.where(positions < 0, 0, window_count + positions)
        window_count += len(window_indices)
        windows.append(values[has_data])
        start_times.append(windower.get_start_times(window_indices))
    return _WindowedTable(
        np.concatenate(windows), np.concatenate(start_times), row_windows, row_samples
    )


def _impute_rows(
    windowed: _WindowedTable, input_spec: InputSpec, impute: ImputeFunction
) -> tuple[Float[np.ndarray, "rows C"], Bool[np.ndarray, "rows C"]]:
    """Fill `windowed.values` in place.

    Returns:
        Each row's values in the model's units, which are NaN if its window is empty, and whether
        each value was observed.
    """
    normalization = input_spec.normalisation
    values = windowed.values
    row_cells = (windowed.row_windows, slice(None), windowed.row_samples)
    is_observed = ~np.isnan(values[row_cells])
    target_mask = np.zeros(values.shape, bool)
    target_mask[row_cells] = ~is_observed

    incomplete_windows = 1 + np.flatnonzero(target_mask[1:].any((1, 2)))
    batch_size = max(1, BATCH_SAMPLES // values[0].size)
    is_count = np.isin(input_spec.channel_names, input_spec.summed)
    lower_bounds = np.where(is_count, 0, -np.inf)[:, None]
    for start in make_progress_bar(range(0, len(incomplete_windows), batch_size), desc="filling"):
        batch = incomplete_windows[start : start + batch_size]
        visible = normalization.normalize_values(values[batch])
        predicted = impute(visible, target_mask[batch], windowed.start_times[batch])
        predicted = predicted.clip(-normalization.clip, normalization.clip)
        predicted = np.maximum(normalization.denormalize_values(predicted), lower_bounds)
        values[batch] = np.where(target_mask[batch], predicted, values[batch])
    return values[row_cells], is_observed
