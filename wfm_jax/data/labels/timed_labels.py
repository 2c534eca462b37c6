"""Attachment of labels to a dataset. A segment gets the timed label that covers 80% of it, if any.

On a low-rate grid, text labels are also stored as events, whatever their duration. So are text
labels and numeric codes in waveform segments of 2 minutes or more.
"""

from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.logging import logger
from wfm_jax.core.table_io import write_parquet
from wfm_jax.data.dataset import SEGMENT_LABELS_FILE, Dataset
from wfm_jax.data.labels.events import (
    MIN_COVERAGE,
    SCHEMA,
    clip_intervals,
    integrate_intervals,
    remove_overlaps,
    replace_events,
)
from wfm_jax.data.labels.label_tables import LabelTable
from wfm_jax.data.labels.subject_labels import (
    match_column_names,
    parse_label_column,
    report_subject_matches,
    write_subject_labels,
)
from wfm_jax.readers.tables.table_reader import make_table

# Shorter waveform segments are so numerous that their events would exhaust memory.
_MIN_WAVEFORM_EVENT_SECONDS = 120
# A numeric label with more distinct values is continuous, and is averaged over a segment.
_MAX_CATEGORIES = 20


def attach_labels(
    dataset: Dataset, labels: LabelTable, covariates: Iterable[str] = ()
) -> dict[str, int]:
    """Merge `labels` into those of `dataset`. Where both have a value, the new one is kept.

    Args:
        dataset: The dataset to update.
        labels: Subject-level or timed labels.
        covariates: Subject-level labels to declare as covariates.

    Returns:
        The counts of `report_subject_matches`.

    Raises:
        InputError: If no subject matches, or required timed labels apply to no segment.
    """
    subject_ids = dataset.subjects["subject"]
    frame = labels.frame
    if not labels.is_timed:
        return write_subject_labels(dataset.path, frame, subject_ids, list(covariates))
    counts = report_subject_matches(pd.Index(frame["subject"].unique()), subject_ids)
    columns = {
        name: _compute_segment_labels(dataset, intervals)
        for name, intervals in frame.groupby("name", sort=False)
    }
    segment_labels = pd.DataFrame(columns).dropna(how="all")
    events = _compute_events(dataset, frame)
    if len(events) or len(segment_labels):  # A table that raises below must change nothing.
        replace_events(dataset.path, events, frame["name"].unique().tolist())
    if len(events):
        logger.info(f"{len(events)} events are kept, in {events['row'].nunique()} segments.")
        event_only = [name for name in set(events["column"]) if segment_labels[name].isna().all()]
        segment_labels = segment_labels.drop(columns=event_only)
        if segment_labels.empty:
            return counts
    if segment_labels.empty and labels.is_required:
        raise InputError(
            f"No label covers 80% of any segment of {dataset.preprocessing.seconds:g} s. "
            "Check the labels' times, and --timezone."
        )
    logger.info(f"{len(segment_labels)} of {len(dataset)} segments have a label from these times.")
    _write_segment_labels(dataset, segment_labels)
    return counts


def attach_events(dataset: Dataset, frame: pd.DataFrame) -> None:
    """Store `frame`, which has the columns of a timed `LabelTable`, as events of `dataset` only."""
    replace_events(dataset.path, _compute_events(dataset, frame), frame["name"].unique().tolist())


def _write_segment_labels(dataset: Dataset, labels: pd.DataFrame) -> None:
    stored = dataset.read_timed_labels()
    labels = match_column_names(labels, list(stored))
    if len(stored):
        labels = labels.combine_first(stored)
    labels = labels.astype({name: "str" for name in labels if labels[name].dtype == object})
    table = pa.Table.from_pandas(labels.sort_index().rename_axis("row").reset_index())
    write_parquet(dataset.path / SEGMENT_LABELS_FILE, table)


def _compute_events(dataset: Dataset, frame: pd.DataFrame) -> pd.DataFrame:
    is_waveform = dataset.preprocessing.is_waveform
    segment_seconds = dataset.preprocessing.seconds
    rows = []
    if is_waveform and segment_seconds < _MIN_WAVEFORM_EVENT_SECONDS:
        return pd.DataFrame(rows, columns=SCHEMA.names)
    for name, intervals in frame.groupby("name", sort=False):
        intervals = _parse_values(intervals)
        if intervals["value"].dtype.kind == "f":
            if not is_waveform or _is_continuous(intervals["value"]):
                continue
            intervals["value"] = intervals["value"].map("{:.15g}".format)
        for group, segment_indices, starts in _iterate_clock_groups(dataset, intervals):
            values = group["value"].to_numpy()
            for index, *event in clip_intervals(
                values, _get_bounds(group), starts, segment_seconds
            ):
                rows.append((segment_indices[index], name, *event))
    return pd.DataFrame(rows, columns=SCHEMA.names)


def _compute_segment_labels(dataset: Dataset, intervals: pd.DataFrame) -> pd.Series:
    """Return the values of one label by segment index, for the segments that it covers."""
    intervals = _parse_values(intervals)
    seconds = dataset.preprocessing.seconds
    is_continuous = _is_continuous(intervals["value"])
    parts = [pd.Series([], dtype=intervals["value"].dtype)]
    for group, segment_indices, starts in _iterate_clock_groups(dataset, intervals):
        if is_continuous:
            bounds = _get_bounds(group)
            is_covered = _is_covered(bounds, starts, seconds)
            totals = (
                integrate_intervals(bounds, group["value"].to_numpy(), starts, seconds) / seconds
            )
            weights = integrate_intervals(bounds, 1, starts, seconds) / seconds
            means = totals[is_covered] / weights[is_covered]
            parts.append(pd.Series(means, segment_indices[is_covered]))
        else:
            for value, matching in group.groupby("value"):
                is_covered = _is_covered(_get_bounds(matching), starts, seconds)
                parts.append(pd.Series(value, segment_indices[is_covered]))
    labels = pd.concat(parts)
    return labels[~labels.index.duplicated(keep=False)]  # Two values for a segment give none.


def _iterate_clock_groups(
    dataset: Dataset, intervals: pd.DataFrame
) -> Iterator[tuple[pd.DataFrame, Int[np.ndarray, " W"], Float[np.ndarray, " W"]]]:
    """Yield the intervals of each subject and clock, with its segments' indices and starts."""
    subjects = dataset.subjects.set_index("subject")
    for key, group in intervals.groupby(["subject", "clock", "dated"]):
        subject_id, clock, dated = cast(tuple[str, int, bool], key)
        if subject_id not in subjects.index:
            continue
        first_index = subjects.at[subject_id, "first_row"]
        segment_indices = first_index + np.arange(subjects.at[subject_id, "rows"])
        starts = dataset.get_start_times(segment_indices, dated)
        matches = ~np.isnan(starts)
        if clock:
            matches &= dataset.read_index_column("clock", segment_indices).to_numpy() == clock
        yield group, segment_indices[matches], starts[matches]


def _is_covered(
    bounds: Float[np.ndarray, "E 2"], starts: Float[np.ndarray, " W"], seconds: float
) -> Bool[np.ndarray, " W"]:
    covered_seconds = integrate_intervals(remove_overlaps(bounds), 1, starts, seconds)
    return covered_seconds / seconds >= MIN_COVERAGE


def _is_continuous(values: pd.Series) -> bool:
    return values.dtype.kind == "f" and values.nunique() > _MAX_CATEGORIES


def _get_bounds(intervals: pd.DataFrame) -> Float[np.ndarray, "E 2"]:
    return intervals[["start", "end"]].to_numpy(float)


def _parse_values(intervals: pd.DataFrame) -> pd.DataFrame:
    """Return `intervals` with `value` parsed as numbers or text, less the rows that have none."""
    values = parse_label_column(make_table(intervals[["value"]].fillna("")), "value")
    return intervals.assign(value=pd.Series(values).to_numpy()).dropna()
