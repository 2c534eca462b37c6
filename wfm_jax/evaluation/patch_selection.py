"""The rows of a per-patch evaluation. A patch is a time column of a segment, seen in context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from pandas.api.extensions import ExtensionArray

from wfm_jax.core.errors import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels.events import PatchLabels
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.inference.embedder import FeatureChunks, get_patch_grid
from wfm_jax.training.run import Run

MAX_PATCHES = 2**15
"""A probe holds every row's features and bootstrap outputs in memory."""


@dataclass(frozen=True)
class PatchSelection:
    """The patches that a probe uses, in the dataset's order.

    Attributes:
        segment_index: The segment of each patch.
        column: The time column of each patch within its segment.
        column_count: The number of time columns in a segment.
        labels: The subject labels and event labels of each patch.
        candidate_count: The number of patches that these were sampled from.
    """

    segment_index: Int[np.ndarray, " N"]
    column: Int[np.ndarray, " N"]
    column_count: int
    labels: pd.DataFrame
    candidate_count: int

    @property
    def unique_segments(self) -> Int[np.ndarray, " B"]:
        """The indices of the segments that hold a selected patch."""
        return np.unique(self.segment_index)

    @property
    def warning_messages(self) -> list[str]:
        """A warning if the patches are only a sample of the candidates."""
        if len(self.column) >= self.candidate_count:
            return []
        return [
            f"A random {len(self.column):,} of {self.candidate_count:,} patches are used, sampled "
            "as evenly over subjects as possible."
        ]

    def gather_embeddings(self, token_chunks: FeatureChunks) -> Float[np.ndarray, "N D"]:
        """Return the embedding of each patch, from the `token_chunks` of `unique_segments`.

        An encoder's shorter patches are averaged, and the result is NaN if any of them is missing.
        """
        embeddings = []
        for segment_indices, tokens in token_chunks:
            positions, columns = self._locate_patches(segment_indices)
            grouped = tokens.reshape(len(tokens), self.column_count, -1, tokens.shape[-1])
            embeddings.append(grouped[positions, columns].mean(1))
        return np.concatenate(embeddings)

    def iterate_samples(
        self, segment_chunks: FeatureChunks
    ) -> Iterator[Float[np.ndarray, "n C P"]]:
        """Yield the samples of the patches in each of the `segment_chunks` of `unique_segments`."""
        for segment_indices, values in segment_chunks:
            positions, columns = self._locate_patches(segment_indices)
            yield values.reshape(*values.shape[:2], self.column_count, -1)[positions, :, columns]

    def _locate_patches(self, segment_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the position in `segment_indices` and the column of each patch that they hold."""
        first, stop = self.segment_index.searchsorted([segment_indices[0], segment_indices[-1] + 1])
        return segment_indices.searchsorted(self.segment_index[first:stop]), self.column[first:stop]


def select_patches(
    dataset: Dataset, runs: Sequence[Run], target_names: Sequence[str]
) -> PatchSelection:
    """Select up to MAX_PATCHES patches for which each run has a token and some target has a label.

    Args:
        dataset: The dataset to take patches from.
        runs: The runs to evaluate. The longest of their patch lengths is used.
        target_names: The targets, spelled as `dataset` spells them.

    Raises:
        InputError: If the runs' patch lengths do not divide each other, or no patch qualifies.
    """
    inputs = {
        (get_patch_grid(run), tuple(run.inputs.channel_names)): NormalizedDataset(
            dataset, run.inputs
        )
        for run in runs
    }
    column_count = min(grid.columns for grid, _ in inputs)
    if any(grid.columns % column_count for grid, _ in inputs):
        raise InputError(
            "The runs' patch lengths are not multiples of each other. Probe them one at a time."
        )
    event_labels = PatchLabels(dataset.path, dataset.preprocessing.seconds, column_count)
    subject_labels = dataset.read_subject_labels()
    event_targets = [name for name in target_names if name in event_labels.names]
    subject_targets = [name for name in target_names if name not in event_targets]
    has_subject_label = subject_labels[subject_targets].notna().any(axis=1).to_numpy()

    def find_candidates(subject: int, segments: np.ndarray) -> Int[np.ndarray, " n"]:
        """Return the flat indices of the labeled, observed patches in one subject's `segments`."""
        patches = np.arange(segments[0] * column_count, (segments[-1] + 1) * column_count)
        is_candidate = np.full(len(patches), has_subject_label[subject])
        for name in event_targets:
            is_candidate |= ~event_labels.get_labels(name, *np.divmod(patches, column_count)).isna()
        if not is_candidate.any():
            return patches[:0]
        for (grid, _), normalized_dataset in inputs.items():
            sample_counts = normalized_dataset.count_observed_samples(segments, grid.patch)
            token_mask = grid.compute_token_mask_from_counts(sample_counts)
            token_mask = token_mask.reshape(len(segments), grid.bands, column_count, -1)
            is_candidate &= token_mask.any(1).all(-1).ravel()
        return patches[is_candidate]

    segment_ranges = dataset.subjects[["first_row", "rows"]].to_numpy()
    selected, candidate_count = _sample_round_robin(
        find_candidates(subject, first_segment + np.arange(segment_count))
        for subject, (first_segment, segment_count) in enumerate(segment_ranges)
    )
    if not candidate_count:
        raise InputError(
            f"No patch of {dataset.preprocessing.seconds / column_count:g} s is both observed and "
            f"80% covered by '{target_names[0]}'. Check the labels' times, and --timezone."
        )
    segment_index, column = np.divmod(np.sort(selected), column_count)
    patch_labels = {
        name: _parse_event_labels(event_labels.get_labels(name, segment_index, column))
        for name in event_labels.names
    }
    labels = subject_labels.iloc[dataset.get_subject_indices(segment_index)].assign(**patch_labels)
    return PatchSelection(segment_index, column, column_count, labels, candidate_count)


def _sample_round_robin(candidates_by_subject: Iterator[np.ndarray]) -> tuple[np.ndarray, int]:
    """Return a sample of at most MAX_PATCHES candidates, and the number of all candidates.

    Every subject's first random patch has priority over any subject's second, and so on.
    """
    rng = np.random.default_rng(0)
    selected = np.zeros(0, int)
    priorities = np.zeros(0)
    candidate_count = 0
    for candidates in candidates_by_subject:
        if not len(candidates):
            continue
        candidate_count += len(candidates)
        selected = np.r_[selected, candidates]
        priorities = np.r_[priorities, rng.permutation(len(candidates)) + rng.random()]
        kept = priorities.argpartition(min(len(priorities), MAX_PATCHES) - 1)[:MAX_PATCHES]
        selected = selected[kept]
        priorities = priorities[kept]
    return selected, candidate_count


def _parse_event_labels(labels: pd.Categorical) -> ExtensionArray:
    """Return `labels` as floats if all are numeric codes, which events store as text."""
    are_codes = pd.to_numeric(labels.categories, errors="coerce").notna().all()
    return pd.Series(labels).astype("str").astype(float if are_codes else "str").array
