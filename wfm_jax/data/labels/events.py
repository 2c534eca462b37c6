"""Logged intervals, such as workouts and sleep, clipped to the segments that they overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float, Int

from wfm_jax.core.names import find_name
from wfm_jax.core.paths import Path
from wfm_jax.core.table_io import read_parquet, write_parquet

EVENTS_FILE = "events.parquet"
MIN_COVERAGE = 0.8 - 1e-6
"""The fraction of a segment or patch that its label must cover, less a rounding tolerance."""
SCHEMA = pa.schema(
    {
        "row": pa.int64(),  # segment index
        "column": pa.string(),  # name of the label column
        "label": pa.string(),
        "start_s": pa.float64(),
        "end_s": pa.float64(),
    }
)
_TIME_COLUMNS = ["start_s", "end_s"]
_MERGE_TOLERANCE_SECONDS = 1e-3


class Event(NamedTuple):
    """An interval with a `label`. `start_s` and `end_s` are seconds from its segment's start."""

    label: str
    start_s: float
    end_s: float


class EventIndex:
    """The events of the dataset in `directory`, held in memory at 28 bytes each.

    Attributes:
        labels: The distinct labels, sorted.
    """

    def __init__(self, directory: Path) -> None:
        stored = _read_events(directory)
        codes, labels = pd.factorize(stored["label"], sort=True)
        self.labels: list[str] = labels.tolist()
        self._label_codes = codes.astype(np.int32)
        self._segment_indices = stored["row"].to_numpy()
        self._intervals = stored[_TIME_COLUMNS].to_numpy()

    def get_events(self, segment_indices: Int[np.ndarray, " B"]) -> list[list[Event]]:
        """Return the events of each of `segment_indices`, in chronological order."""
        starts = np.searchsorted(self._segment_indices, segment_indices, "left")
        stops = np.searchsorted(self._segment_indices, segment_indices, "right")
        return [
            [self._get_event(index) for index in range(start, stop)]
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        ]

    def _get_event(self, index: int) -> Event:
        return Event(self.labels[self._label_codes[index]], *self._intervals[index].tolist())


class PatchLabels:
    """Per-patch labels: a patch has the event label that covers 80% of it, if there is one.

    Args:
        directory: Directory of the dataset.
        segment_seconds: Duration of a segment.
        patch_count: Number of equal patches that a segment is divided into.

    Attributes:
        names: Names of the label columns that have events.
    """

    def __init__(self, directory: Path, segment_seconds: float, patch_count: int) -> None:
        self._patch_edges = np.linspace(0, segment_seconds, patch_count + 1)
        self._events = {
            str(name): (
                events["row"].to_numpy(),
                pd.Categorical(events["label"]),
                events[_TIME_COLUMNS].to_numpy(),
            )
            for name, events in _read_events(directory).groupby("column")
        }
        self.names = list(self._events)

    def get_labels(
        self,
        name: str,
        segment_indices: Int[np.ndarray, " N"],
        patch_indices: Int[np.ndarray, " N"],
    ) -> pd.Categorical:
        """Return the label of each patch. It is missing if no label, or several, cover the patch.

        Args:
            name: One of `names`.
            segment_indices: Segment of each patch, in ascending order.
            patch_indices: Position of each patch within its segment.
        """
        event_segments, labels, intervals = self._events[name]
        if not len(segment_indices):
            return labels[:0]
        first_segment = segment_indices[0]
        in_range = slice(*event_segments.searchsorted([first_segment, segment_indices[-1] + 1]))
        codes = labels.codes[in_range]

        # Segments are placed end to end on one time axis, so that one search covers all patches.
        segment_seconds = self._patch_edges[-1]
        patch_seconds = self._patch_edges[1]
        segment_starts = (segment_indices - first_segment) * segment_seconds
        patch_starts = segment_starts + self._patch_edges[patch_indices]
        event_offsets = (event_segments[in_range, None] - first_segment) * segment_seconds
        intervals = intervals[in_range] + event_offsets

        patch_codes = np.full(len(segment_indices), -1)
        label_counts = np.zeros(len(segment_indices), int)
        for code in np.unique(codes):
            disjoint = remove_overlaps(intervals[codes == code])
            covered_seconds = integrate_intervals(disjoint, 1, patch_starts, patch_seconds)
            is_covered = covered_seconds >= MIN_COVERAGE * patch_seconds
            patch_codes[is_covered] = code
            label_counts += is_covered
        patch_codes[label_counts != 1] = -1
        return pd.Categorical.from_codes(patch_codes, dtype=labels.dtype)


def list_event_columns(directory: Path) -> list[str]:
    """Return the sorted names of the label columns with events in the dataset in `directory`."""
    return sorted(_read_events(directory)["column"].unique())


def remove_overlaps(intervals: Float[np.ndarray, "E 2"]) -> Float[np.ndarray, "E 2"]:
    """Return disjoint, sorted intervals with the same union as `intervals`. Some may be empty."""
    starts, ends = intervals[np.argsort(intervals[:, 0], kind="stable")].T
    previous_ends = np.r_[-np.inf, np.maximum.accumulate(ends)[:-1]]
    starts = np.maximum(starts, previous_ends)
    return np.stack([starts, np.maximum(starts, ends)], 1)


def integrate_intervals(
    intervals: Float[np.ndarray, "E 2"],
    weights: Float[np.ndarray, " E"] | float,
    window_starts: Float[np.ndarray, " W"],
    window_seconds: float,
) -> Float[np.ndarray, " W"]:
    """Integrate over each window the sum of the `weights` of the `intervals` active at each time.

    The windows begin at `window_starts` and last `window_seconds`.
    """
    heights = np.ones(len(intervals)) * weights
    knots = intervals.T.ravel()
    order = np.argsort(knots, kind="stable")
    knots = knots[order]
    total_height = np.cumsum(np.r_[heights, -heights][order])
    area = np.r_[0, np.cumsum(total_height[:-1] * np.diff(knots))]
    area_at_end = np.interp(window_starts + window_seconds, knots, area)
    return area_at_end - np.interp(window_starts, knots, area)


def clip_intervals(
    labels: np.ndarray,
    intervals: Float[np.ndarray, "E 2"],
    window_starts: Float[np.ndarray, " W"],
    window_seconds: float,
) -> list[tuple[int, str, float, float]]:
    """Clip `intervals` to windows, after merging those with equal `labels` that touch.

    Returns:
        For each overlap of an interval with a window of `window_seconds`: the index in
        `window_starts`, the label, and the start and end relative to the window.
    """
    merged: list[Event] = []
    for label, (start, end) in sorted(zip(labels, intervals.tolist(), strict=True)):
        last = merged[-1] if merged else None
        if last and last.label == label and start <= last.end_s + _MERGE_TOLERANCE_SECONDS:
            merged[-1] = Event(label, last.start_s, max(last.end_s, end))
        else:
            merged.append(Event(label, start, end))

    order = np.argsort(window_starts)
    sorted_starts = window_starts[order]
    clipped = []
    for label, start, end in merged:
        first = sorted_starts.searchsorted(start - window_seconds, "right")
        # A zero-length event on a boundary belongs to the later window.
        stop = sorted_starts.searchsorted(end, "left" if end > start else "right")
        for window_index in order[first:stop]:
            offset = window_starts[window_index]
            clipped.append(
                (window_index, label, max(start - offset, 0), min(end - offset, window_seconds))
            )
    return clipped


def replace_events(directory: Path, events: pd.DataFrame, column_names: Sequence[str]) -> None:
    """Replace all events of `column_names` in the dataset in `directory` with `events`."""
    stored = _read_events(directory)
    if stored.empty and events.empty:
        return
    stored_names = stored["column"].unique().tolist()
    names = {name: find_name(name, stored_names) or name for name in column_names}
    retained = stored[~stored["column"].isin(names.values())]
    merged = pd.concat([retained, events.assign(column=events["column"].map(names))])
    merged = merged.sort_values(["row", "start_s", "end_s", "label", "column"])
    table = pa.Table.from_pandas(merged, SCHEMA, preserve_index=False)
    write_parquet(directory / EVENTS_FILE, table)


def _read_events(directory: Path) -> pd.DataFrame:
    path = directory / EVENTS_FILE
    table = read_parquet(path) if path.exists() else SCHEMA.empty_table()
    return table.to_pandas()
