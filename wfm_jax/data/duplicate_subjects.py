"""Grouping of subjects that share an identical segment, and so are probably one individual."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Bool, Int

from wfm_jax.core.errors import format_list
from wfm_jax.data.index import ROW_GROUP_SIZE
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.signals.track_statistics import is_varying


@dataclass(frozen=True)
class DuplicateSubjects:
    """Groups of duplicate subjects, each of which must stay within one fold.

    Attributes:
        subject_ids: ID of each subject.
        group_id: Index of the first subject in each subject's group, which is usually its own.
        fold: Fold of that first subject.
    """

    subject_ids: np.ndarray
    group_id: Int[np.ndarray, " S"]
    fold: Int[np.ndarray, " S"]

    @classmethod
    def from_dataset(cls, dataset: SegmentSource) -> DuplicateSubjects:
        """Group the subjects of `dataset` that share a non-constant segment, or an ID.

        IDs repeat only in a mixture, whose members may record the same subjects.
        """
        subjects = dataset.subjects
        pairs_by_content = dataset.get_subject_indices(_find_identical_segments(dataset))
        pairs_by_id = _pair_equal_values(subjects["subject"])
        pairs = np.hstack([pairs_by_content, pairs_by_id])
        return cls.from_pairs(subjects["subject"].to_numpy(), subjects["fold"].to_numpy(), pairs)

    @classmethod
    def from_pairs(
        cls, subject_ids: np.ndarray, folds: Int[np.ndarray, " S"], pairs: Int[np.ndarray, "2 N"]
    ) -> DuplicateSubjects:
        """Group `subject_ids`, with their `folds`, by connected components of index `pairs`."""
        shape = len(subject_ids), len(subject_ids)
        graph = scipy.sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape)
        _, components = scipy.sparse.csgraph.connected_components(graph, directed=False)
        _, first_indices = np.unique(components, return_index=True)
        group_id = first_indices[components]
        return cls(subject_ids, group_id, folds[group_id])

    def propagate_flags(self, flags: Bool[np.ndarray, " S"]) -> Bool[np.ndarray, " S"]:
        """Return whether `flags` is true for any subject in each subject's group."""
        return np.isin(self.group_id, self.group_id[flags])

    def get_warnings(self, shared_items: str = "segments") -> list[str]:
        """Return a warning that names the subjects with identical `shared_items`, if any."""
        pairs = [
            f"{first_id} and {subject_id}"
            for first_id, subject_id in zip(
                self.subject_ids[self.group_id], self.subject_ids, strict=True
            )
            if first_id != subject_id
        ]
        if not pairs:
            return []
        return [
            f"Identical {shared_items} under two subjects, kept in one fold: {format_list(pairs)}."
        ]


def _find_identical_segments(dataset: SegmentSource) -> Int[np.ndarray, "2 N"]:
    """Return pairs of indices of non-constant segments that have the same content hash."""
    chunks = np.array_split(np.arange(len(dataset)), -(-len(dataset) // ROW_GROUP_SIZE))
    hashes = [dataset.read_index_column("content", chunk).to_numpy() for chunk in chunks]
    pairs = _pair_equal_values(pd.Series(np.concatenate(hashes)))
    varying = [
        index
        for index in np.unique(pairs[1])
        if is_varying(dataset.read_segments(np.array([index]))).any()
    ]
    return pairs[:, np.isin(pairs[1], varying)]


def _pair_equal_values(values: pd.Series) -> Int[np.ndarray, "2 N"]:
    """Pair the index of each repeated value with the index of that value's first occurrence."""
    repeated = values[values.duplicated(keep=False)]
    first_indices = repeated.index.to_series().groupby(repeated).transform("first")
    return np.stack([repeated.index.to_numpy(), first_indices.to_numpy()])
