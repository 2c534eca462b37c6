"""Converts one decoded TFDS example to recordings."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from wfm_jax.core.errors import InputError
from wfm_jax.core.names import is_count, resolve_name
from wfm_jax.readers import limits
from wfm_jax.readers.intervals import Seconds
from wfm_jax.readers.label_intervals import compute_label_intervals
from wfm_jax.readers.options import UNITS_PER_SECOND, ReadOptions, parse_conditions
from wfm_jax.readers.recording import (
    LABEL_COLUMNS,
    Channel,
    Clock,
    Recording,
    estimate_sample_rate,
)
from wfm_jax.readers.tables.table import Table
from wfm_jax.readers.tfds.examples import Example
from wfm_jax.readers.tfds.layout import FeatureLayout

_MIN_UNIX_SECONDS = 1e8  # About 3 years. Smaller values are elapsed times.
_MAX_UNIX_SECONDS = 1e10
_MAX_ABSOLUTE_SECONDS = 1e11


class _ExampleTiming(NamedTuple):
    """An example's start and clock, and its sample times unless sampling is regular."""

    start: np.datetime64 | None = None
    clock: Clock = "local"
    times_s: Seconds | None = None


def convert_example(
    layout: FeatureLayout, example: Example, example_id: str, clock_epochs: Iterator[int]
) -> Iterator[Recording]:
    """Split an example into recordings, at clock resets and at the chunk size.

    Args:
        layout: The role of each feature.
        example: The decoded example.
        example_id: A unique name, which is used in messages and as the default subject ID.
        clock_epochs: Unused values for `Recording.stretch`. An undated example takes one, so that
            it is never joined with another, and so does the data after each clock reset.

    Yields:
        The recordings. An example without samples gives one that only reports the loss.

    Raises:
        InputError: If the subject ID is empty, or a feature does not fit its role.
    """
    source = str(layout.path)
    subject_id = _get_subject_id(layout, example, example_id)
    columns = layout.extract_channels(example, example_id)
    if not columns:
        yield Recording(subject_id, source, (), lost={"empty examples": 1})
        return
    sample_count = len(next(iter(columns.values())))
    meets_conditions = _match_conditions(layout, example, example_id, sample_count)
    is_excluded = not meets_conditions.any()
    if not is_excluded:
        columns = {
            name: np.where(meets_conditions, values, np.nan) for name, values in columns.items()
        }
    start, clock, times_s = _read_timing(layout, example, example_id, sample_count)
    explicit_times_s = np.empty(0) if times_s is None else times_s
    rate_hz = layout.options.rate or estimate_sample_rate(explicit_times_s)

    def make_channels(chunk: slice) -> tuple[Channel, ...]:
        return tuple(
            Channel(
                name,
                layout.units.get(name, ""),
                values[chunk],
                rate_hz,
                times=None if times_s is None else times_s[chunk],
                summed=is_count(name),
                offset_s=chunk.start / rate_hz if times_s is None else 0.0,
            )
            for name, values in columns.items()
        )

    clock_resets = np.flatnonzero(np.diff(explicit_times_s) < 0) + 1
    for first, stop in itertools.pairwise([0, *clock_resets.tolist(), sample_count]):
        clock_epoch = next(clock_epochs) if start is None or first else 0
        epoch_times_s = np.arange(first, stop) / rate_hz if times_s is None else times_s[first:stop]
        labels = _make_labels(
            layout, example, slice(first, stop), sample_count, epoch_times_s, rate_hz
        )
        for chunk_start in range(first, stop, limits.CHUNK_SAMPLES):
            chunk = slice(chunk_start, min(chunk_start + limits.CHUNK_SAMPLES, stop))
            yield Recording(
                subject_id,
                source,
                make_channels(chunk),
                start,
                clock,
                stretch=clock_epoch,
                labels=labels if chunk_start == first else None,
                excluded=is_excluded,
            )


def _get_subject_id(layout: FeatureLayout, example: Example, example_id: str) -> str:
    name = layout.options.subject
    if not name:
        return layout.options.subject_of(layout.path, default=example_id)
    subject_id = _format_scalar(example[name])
    if not subject_id:
        raise InputError(f"{layout.path}, example {example_id}: '{name}' is empty. Fill it in.")
    return subject_id


def _make_feature_table(
    layout: FeatureLayout, example: Example, example_id: str, name: str, sample_count: int
) -> Table:
    """Return the feature `name` as a table with one row, or with a row for each sample."""
    feature = example[name]
    if feature.shape not in ((), (sample_count,)):
        raise layout.make_feature_error(example_id, name)
    values = feature if feature.ndim else [_format_scalar(feature) or None]
    return Table(f"{layout.path}, example {example_id}", pd.DataFrame({name: values}))


def _match_conditions(
    layout: FeatureLayout, example: Example, example_id: str, sample_count: int
) -> Bool[np.ndarray, " #N"]:
    """Return whether each sample meets `--where`, as a mask that broadcasts over the samples."""
    sample_mask = np.ones(1, bool)
    for text in layout.options.where:
        (condition,) = parse_conditions([text])
        name = resolve_name(condition.column, list(example), "feature", example_id)
        table = _make_feature_table(layout, example, example_id, name, sample_count)
        sample_mask = sample_mask & table.match_conditions([text])
    return sample_mask


def _read_timing(
    layout: FeatureLayout, example: Example, example_id: str, sample_count: int
) -> _ExampleTiming:
    """Parse the `--time` feature, which is the example's start or the time of each sample."""
    name = layout.options.time
    if not name:
        return _ExampleTiming()
    table = _make_feature_table(layout, example, example_id, name, sample_count)
    if example[name].dtype.kind == "U":
        timing = _parse_text_times(table, name, layout.options)
    else:
        timing = _parse_numeric_times(example[name], layout.options.time_unit)
        if timing is None:
            raise layout.make_feature_error(example_id, name)
    return timing if example[name].ndim else timing._replace(times_s=None)


def _parse_text_times(table: Table, name: str, options: ReadOptions) -> _ExampleTiming:
    times, utc_offsets = table.parse_times(name, options.date_order)
    clock: Clock = "local"
    if utc_offsets is not None and options.timezone:
        times = times - utc_offsets
        clock = "utc"
    return _ExampleTiming(times[0], clock, (times - times[0]) / np.timedelta64(1, "s"))


def _parse_numeric_times(feature: np.ndarray, time_unit: str | None) -> _ExampleTiming | None:
    """Parse Unix times or elapsed times. Return None if one is not finite or is out of range."""
    timestamps = np.atleast_1d(feature).astype(float if feature.dtype.kind == "f" else np.int64)
    first_timestamp = float(timestamps[0])
    unit = time_unit or _infer_unix_unit(first_timestamp) or "s"
    units_per_second = UNITS_PER_SECOND[unit]
    if not (np.abs(timestamps / units_per_second) < _MAX_ABSOLUTE_SECONDS).all():
        return None
    times_s = (timestamps - timestamps[0]) / units_per_second
    start_s = first_timestamp / units_per_second
    if start_s < _MIN_UNIX_SECONDS:
        return _ExampleTiming(times_s=times_s)
    return _ExampleTiming(np.datetime64(round(start_s * 1e6), "us"), "utc", times_s)


def _infer_unix_unit(timestamp: float) -> str | None:
    """Return the first unit in which `timestamp` is a plausible Unix time, or None."""
    for unit, units_per_second in UNITS_PER_SECOND.items():
        if _MIN_UNIX_SECONDS <= timestamp / units_per_second < _MAX_UNIX_SECONDS:
            return unit
    return None


def _make_labels(
    layout: FeatureLayout,
    example: Example,
    samples: slice,
    sample_count: int,
    times_s: Seconds,
    rate_hz: float,
) -> pd.DataFrame | None:
    """Return the labels of `samples`: an interval for each scalar and each run of a series."""
    end_s = times_s[-1] + (1 / rate_hz if rate_hz else 0.0)
    role_names = (layout.options.subject, layout.options.time, layout.options.observed)
    rows = [
        (times_s[0], end_s, name, _format_scalar(feature))
        for name, feature in example.items()
        if feature.ndim == 0 and name not in role_names
    ]
    # A final missing value at `end_s` ends the last run with the last sample.
    series = {
        name: np.append(example[name][samples].astype(object), np.array([None]))
        for name in layout.sample_label_names
        if example[name].shape == (sample_count,)
    }
    if series:
        runs = compute_label_intervals(np.append(times_s, end_s), series)
        for run_start_s, run_end_s, name, value in runs.itertuples(index=False):
            rows.append((run_start_s, run_end_s, name, _format_scalar(np.asarray(value))))
    rows = [row for row in rows if row[-1]]
    return pd.DataFrame(rows, columns=list(LABEL_COLUMNS)) if rows else None


def _format_scalar(value: np.ndarray) -> str:
    """Return `value` as text, which is empty for a missing value.

    TFDS stores floats in 32 bits, so they are formatted at that precision.
    """
    if value.dtype.kind != "f":
        return str(value)
    return (
        np.format_float_positional(np.float32(value.item()), trim="-") if np.isfinite(value) else ""
    )
