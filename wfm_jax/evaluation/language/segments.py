"""The input segments of `classify`, `retrieve` and `caption`, and which of them may be scored."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.hashing import fold_in
from wfm_jax.core.paths import Path
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.ingest.run import open_as_datasets
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.evaluation.eligible_subjects import (
    VALIDATION_SUBJECTS_WARNING,
    find_eligible_subjects,
    is_validation_requested,
)
from wfm_jax.inference.embedder import Embedder
from wfm_jax.inference.language_model import LanguageModel
from wfm_jax.models.patches import PatchGrid
from wfm_jax.readers.input_paths import Sources
from wfm_jax.training.run import UNKNOWN_SUBJECTS_WARNING, Run

_EXPORT_WARNING = (
    "An export does not record its training subjects, so every subject counts as unseen."
)
_SEGMENTS_PER_CHUNK = 4096
_MAX_LISTED_WORDS = 30


@dataclass(frozen=True)
class SegmentRequest:
    """The arguments that select the model and the segments of a language command.

    Attributes:
        model_directory: The run or export.
        sources: Datasets, and raw inputs to ingest temporarily for the model.
        subject_selection: The value of `--people`: `unseen`, `validation` or None.
        read_options: The file options for raw inputs.
    """

    model_directory: Path
    sources: Sources
    subject_selection: str | None
    read_options: Mapping[str, Any]


@dataclass(frozen=True)
class SegmentCatalog:
    """The segments, across several datasets, that have at least one token.

    Attributes:
        rows: A row for each segment. `subject`, `start`, `offset_s` and `seen` are for output.
            `dataset_index` and `segment_index` locate it, `subject_group` is equal for duplicate
            subjects, `is_scored` says whether it may be scored, and `sample_key` hashes its
            content.
        normalized_datasets: The datasets that `dataset_index` refers to.
        summary: The result entries that describe the inputs.
    """

    rows: pd.DataFrame
    normalized_datasets: list[NormalizedDataset]
    summary: dict[str, Any]

    def sample_scored_rows(self, max_count: int) -> pd.DataFrame:
        """Return up to `max_count` scored rows, chosen by their content. 0 returns all."""
        check_range("--segments", max_count, 0)
        scored = self.rows[self.rows["is_scored"]]
        return scored.nsmallest(max_count or len(scored), "sample_key").sort_index()

    def map_datasets[T](
        self, rows: pd.DataFrame, function: Callable[[NormalizedDataset, np.ndarray], Iterable[T]]
    ) -> list[T]:
        """Call `function` with each dataset and its segment indices in `rows`. Chain the items."""
        items: list[T] = []
        for dataset_index, normalized_dataset in enumerate(self.normalized_datasets):
            indices = rows.loc[rows["dataset_index"] == dataset_index, "segment_index"].to_numpy()
            if len(indices):
                items.extend(function(normalized_dataset, indices))
        return items

    def embed_rows(self, rows: pd.DataFrame, embedder: Embedder) -> np.ndarray:
        """Return the output of `embedder` for each of `rows`."""

        def embed_dataset(dataset: NormalizedDataset, indices: np.ndarray) -> Iterator[np.ndarray]:
            return (outputs for _, outputs in embedder.iterate_embeddings(dataset, indices))

        return np.concatenate(self.map_datasets(rows, embed_dataset))

    def list_event_labels(self) -> list[str]:
        """Return the event labels of every dataset, which may repeat."""
        return [
            label
            for normalized in self.normalized_datasets
            for label in normalized.dataset.list_event_labels()
        ]

    def make_result_summary(
        self, scored_rows: pd.DataFrame, unknown_words: list[str], warnings: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Return the result entries that the language commands share.

        Args:
            scored_rows: The rows that the result covers.
            unknown_words: The words that the model dropped from the texts.
            warnings: The command's own warnings.

        Returns:
            The subject and segment counts, `summary`, the unknown words and all warnings.
        """
        all_warnings = list(self.summary["warnings"])
        if unknown_words:
            words = format_list(unknown_words, _MAX_LISTED_WORDS)
            all_warnings.append(f"The model does not know, and ignores: {words}.")
        all_warnings += warnings
        return {
            "people": scored_rows["subject_group"].nunique(),
            "segments": len(scored_rows),
            **self.summary,
            "unknown_words": unknown_words,
            "warnings": all_warnings,
        }


@contextmanager
def open_segment_catalog(
    request: SegmentRequest, model: LanguageModel, run: Run | None
) -> Generator[SegmentCatalog]:
    """Open the inputs of a language command. Raw inputs are readable until the context exits.

    Args:
        request: The inputs. With the selection `validation`, other subjects are left out.
        model: The model that the inputs are for.
        run: The run of `model`, which records its training subjects. None for an export.

    Yields:
        The usable segments.

    Raises:
        InputError: If no segment has a token, or validation subjects are requested of an export.
    """
    is_validation = is_validation_requested(request.subject_selection)
    if is_validation and run is None:
        raise InputError("An export has no validation subjects. Name its run, or drop --people.")
    opened = open_as_datasets(request.sources, request.model_directory, request.read_options)
    with opened as (datasets, unreadable):
        normalized_datasets = [NormalizedDataset(dataset, model.inputs) for dataset in datasets]
        grid = model.objective.encoder.grid
        tables = [
            _list_segments(normalized, grid, run, is_validation).assign(dataset_index=index)
            for index, normalized in enumerate(normalized_datasets)
        ]
        rows = pd.concat(tables, ignore_index=True)
        rows["subject_group"] = pd.factorize(rows["subject_group"])[0]
        if is_validation:
            rows = rows[rows["is_scored"]]
        usable_rows = rows[rows["has_token"]]
        if usable_rows.empty:
            raise InputError("No segment of the inputs has enough of the model's channels.")
        summary = {
            "seen": rows.loc[~rows["is_scored"], "subject_group"].nunique(),
            "includes_seen": is_validation,
            "simulated": any(dataset.simulated for dataset in datasets),
            "unreadable": unreadable,
            "warnings": _list_warnings(run, is_validation, len(rows) - len(usable_rows)),
        }
        yield SegmentCatalog(usable_rows, normalized_datasets, summary)


def _list_warnings(run: Run | None, is_validation: bool, empty_segment_count: int) -> list[str]:
    warnings = []
    if is_validation:
        warnings.append(VALIDATION_SUBJECTS_WARNING)
    if run is None:
        warnings.append(_EXPORT_WARNING)
    elif run.imported:
        warnings.append(UNKNOWN_SUBJECTS_WARNING)
    if empty_segment_count:
        warnings.append(
            f"{empty_segment_count} segments have too little of the model's channels to use."
        )
    return warnings


def _list_segments(
    normalized_dataset: NormalizedDataset, grid: PatchGrid, run: Run | None, is_validation: bool
) -> pd.DataFrame:
    """Return a catalog row for every segment of one dataset, with a column `has_token`."""
    dataset = normalized_dataset.dataset
    duplicates = DuplicateSubjects.from_dataset(dataset)
    segment_indices = np.arange(len(dataset))
    subject_indices = dataset.get_subject_indices(segment_indices)
    if run is None:
        is_scored = np.ones(len(dataset), bool)
        is_seen = [None] * len(dataset)
    else:
        is_scored = find_eligible_subjects(run, dataset, duplicates, is_validation)[subject_indices]
        is_seen = ~is_scored | is_validation

    has_token = []
    for indices in np.array_split(segment_indices, -(-len(dataset) // _SEGMENTS_PER_CHUNK)):
        sample_counts = normalized_dataset.count_observed_samples(indices, grid.patch)
        has_token.append(grid.compute_token_mask_from_counts(sample_counts).any(1))

    def read_column(name: str) -> np.ndarray:
        return dataset.read_index_column(name, segment_indices).to_numpy(zero_copy_only=False)

    return pd.DataFrame(
        {
            "subject": duplicates.subject_ids[subject_indices],
            "start": read_column("start"),
            "offset_s": read_column("offset_s"),
            "seen": pd.array(is_seen, "boolean"),
            "segment_index": segment_indices,
            "subject_group": duplicates.subject_ids[duplicates.group_id[subject_indices]],
            "is_scored": is_scored,
            "sample_key": fold_in(read_column("content"), 0),
            "has_token": np.concatenate(has_token),
        }
    )
