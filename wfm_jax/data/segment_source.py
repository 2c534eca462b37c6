"""The interface that training, embedding and probing read segments through.

Shape letters in this package: B segments in a batch, C channels, L samples in a segment,
S subjects, W windows, P patches in a channel and K measures.
"""

import abc
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path
from wfm_jax.data.labels.events import Event
from wfm_jax.signals.preprocessing import Preprocessing


class SegmentSource(abc.ABC):
    """Equally shaped segments, ordered by subject: one `Dataset` or a `Mixture` of several.

    A segment index is a position from 0 to `len(source) - 1`. A subject index is a row of
    `subjects`. Methods accept segment indices in any order, with repeats.

    Attributes:
        path: Directory of the source.
        channels: The `name` and `unit` of each channel, in stored order.
        summed_channels: Names of the count channels, which are summed instead of averaged.
        preprocessing: Settings that produced the segments.
        fingerprint: Hash of the content and preprocessing.
        simulated: Whether any of the data are simulated.
    """

    path: Path
    channels: list[dict[str, str]]
    summed_channels: list[str]
    preprocessing: Preprocessing
    fingerprint: str
    simulated: bool

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of segments."""

    @property
    @abc.abstractmethod
    def subjects(self) -> pd.DataFrame:
        """One row per subject, in segment order: `subject, first_row, rows, fold, sums`."""

    @abc.abstractmethod
    def read_segments(self, segment_indices: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B C L"]:
        """Return the values of `segment_indices` in physical units, with NaN where missing."""

    @abc.abstractmethod
    def read_index_column(self, column: str, segment_indices: Int[np.ndarray, " B"]) -> pa.Array:
        """Return the values of `column`, a field of `index.SCHEMA`, at `segment_indices`."""

    @abc.abstractmethod
    def count_observed_samples(
        self, segment_indices: Int[np.ndarray, " B"], patch_size: int
    ) -> Int[np.ndarray, "B C P"]:
        """Count the observed samples in each patch of `patch_size`, without reading a record."""

    @abc.abstractmethod
    def get_events(self, segment_indices: Int[np.ndarray, " B"]) -> list[list[Event]]:
        """Return the events logged during each of `segment_indices`, in chronological order."""

    @abc.abstractmethod
    def list_event_labels(self) -> list[str]:
        """Return the distinct labels of all events, sorted."""

    @abc.abstractmethod
    def iterate_signatures(self) -> Iterator[pa.ListArray]:
        """Yield the content hashes that identify each subject, a batch of subjects at a time."""

    @abc.abstractmethod
    def read_subject_labels(self) -> pd.DataFrame:
        """Return the subject-level labels, aligned with `subjects`. There may be no columns."""

    @abc.abstractmethod
    def read_timed_labels(self) -> pd.DataFrame:
        """Return the time-varying labels of the segments that have any, by segment index."""

    @abc.abstractmethod
    def get_summary(self) -> dict[str, Any]:
        """Return the description that `wfm inspect` prints."""

    @property
    def shape(self) -> tuple[int, int]:
        """The channel count and sample count of one segment."""
        return len(self.channels), self.preprocessing.samples

    @property
    def channel_names(self) -> list[str]:
        """The names of `channels`, in order."""
        return [channel["name"] for channel in self.channels]

    @cached_property
    def _first_segment_indices(self) -> Int[np.ndarray, " S"]:
        return self.subjects["first_row"].to_numpy()

    def get_subject_indices(self, segment_indices: Int[np.ndarray, " B"]) -> Int[np.ndarray, " B"]:
        """Return the row of `subjects` to which each of `segment_indices` belongs."""
        return np.searchsorted(self._first_segment_indices, segment_indices, "right") - 1

    def get_start_times(
        self, segment_indices: Int[np.ndarray, " B"], dated: bool
    ) -> Float[np.ndarray, " B"]:
        """Return the start of each of `segment_indices` in seconds.

        If `dated`, times count from the Unix epoch and undated segments get NaN. Otherwise they
        count from the start of the recording and dated segments get NaN.
        """
        if not dated:
            offsets = self.read_index_column("offset_s", segment_indices)
            return offsets.to_numpy(zero_copy_only=False)
        microseconds = self.read_index_column("start", segment_indices).cast("int64")
        return microseconds.to_numpy(zero_copy_only=False) / 1e6

    def get_measures(self, segment_indices: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B K"]:
        """Return the targets of `segment_indices` that `segments.measures` requested at ingest."""
        measures = self.read_index_column("measures", segment_indices)
        return measures.flatten().to_numpy().reshape(len(segment_indices), -1)

    def list_label_names(self) -> list[str]:
        """Return the names of the subject-level labels, then those of the time-varying ones."""
        return list(dict.fromkeys([*self.read_subject_labels(), *self.read_timed_labels()]))

    def read_labels(self, per_segment: bool = False) -> pd.DataFrame:
        """Return the labels, indexed by subject ID.

        Args:
            per_segment: Whether to return one row per segment, with the time-varying labels
                too, instead of one row per subject.

        Raises:
            InputError: If the source has no labels of either kind.
        """
        labels = self.read_subject_labels()
        if per_segment:
            segment_indices = np.arange(len(self))
            timed_labels = self.read_timed_labels().reindex(segment_indices)
            labels = labels.iloc[self.get_subject_indices(segment_indices)]
            labels = labels.assign(**{name: timed_labels[name].array for name in timed_labels})
        if labels.columns.empty and not self.list_label_names():
            raise InputError(
                f"{self.path} has no labels. Attach them to a dataset with `wfm label`."
            )
        return labels
