"""The Parquet table of embeddings that `wfm embed` writes."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.paths import Path, PathLike, check_overwrite_allowed, open_atomic
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.ingest.run import open_as_datasets
from wfm_jax.data.labels.events import PatchLabels, list_event_columns
from wfm_jax.data.leakage import find_training_subjects
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.inference.embedder import ROW_LEVELS, Embedder, compute_subject_means, get_patch_grid
from wfm_jax.readers.input_paths import Sources
from wfm_jax.training.run import Run

_FILE_MARKER = "wfm_jax.embeddings"
_EMBEDDING_PREFIX = "embedding_"


def write_embeddings(
    run_path: PathLike,
    sources: Sources,
    output_path: Path,
    row_level: str,
    read_options: Mapping[str, Any],
) -> dict[str, Any]:
    """Embed datasets and raw inputs, and write the embeddings in bounded memory.

    Args:
        run_path: The run whose encoder to use.
        sources: Datasets, and raw inputs to ingest temporarily for the run.
        output_path: The Parquet file. An existing file is replaced only if it holds embeddings.
        row_level: One of `ROW_LEVELS`.
        read_options: The file options for raw inputs.

    Returns:
        The result of `wfm_jax.embed`.
    """
    if row_level not in ROW_LEVELS:
        raise make_unknown_name_error("--per", row_level, ROW_LEVELS)
    if output_path.suffix != ".parquet":
        raise InputError(
            f"{output_path}: embeddings are written as Parquet. End --out with .parquet."
        )
    check_overwrite_allowed(output_path, _FILE_MARKER)
    run = Run(run_path)
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        open_as_datasets(sources, run_path, read_options) as (datasets, unreadable),
    ):
        normalized_datasets = [NormalizedDataset(dataset, run.inputs) for dataset in datasets]
        embedder = Embedder.from_run(run)
        label_names = {name for dataset in datasets for name in list_event_columns(dataset.path)}
        tables = (
            table
            for normalized in normalized_datasets
            for table in _TableBuilder(run, embedder, normalized).iterate_tables(
                row_level, sorted(label_names)
            )
        )
        # Every host takes part in computing the tables, but only the first keeps its file.
        is_primary_host = jax.process_index() == 0
        path = output_path if is_primary_host else Path(scratch_directory) / "copy"
        row_count, column_names = _write_tables(path, tables)
    return {
        "out": str(output_path),
        "rows": row_count,
        "width": sum(name.startswith(_EMBEDDING_PREFIX) for name in column_names),
        "unreadable": unreadable,
    }


def _write_tables(path: Path, tables: Iterable[pa.Table]) -> tuple[int, list[str]]:
    """Write `tables` atomically to one file, and return its row count and column names."""
    row_count = 0
    column_names = []
    writer = None
    with open_atomic(path) as file, ExitStack() as stack:
        for table in tables:
            if writer is None:
                schema = table.schema.with_metadata({_FILE_MARKER: "1"})
                column_names = schema.names
                writer = pq.ParquetWriter(file, schema, use_dictionary=["subject"])
                stack.enter_context(writer)
            writer.write_table(table)
            row_count += len(table)
    return row_count, column_names


class _TableBuilder:
    """Builds the rows of one dataset."""

    def __init__(self, run: Run, embedder: Embedder, normalized_dataset: NormalizedDataset) -> None:
        dataset = normalized_dataset.dataset
        duplicates = DuplicateSubjects.from_dataset(dataset)
        self._run = run
        self._embedder = embedder
        self._normalized_dataset = normalized_dataset
        self._dataset = dataset
        self._subject_ids = pa.array(dataset.subjects["subject"])
        self._folds = duplicates.fold
        self._is_seen = duplicates.propagate_flags(find_training_subjects(run.path, dataset))

    def iterate_tables(self, row_level: str, label_names: list[str]) -> Iterator[pa.Table]:
        """Yield the rows at `row_level`. Patches get a column for each of `label_names`."""
        if row_level == "patch":
            yield from self._iterate_patch_tables(label_names)
            return
        chunks = self._embedder.iterate_embeddings(self._normalized_dataset)
        if row_level == "subject":
            means = compute_subject_means(self._dataset, chunks)
            yield self._make_table(np.arange(len(self._subject_ids)), means, {})
            return
        for segment_indices, embeddings in chunks:
            subject_indices = self._dataset.get_subject_indices(segment_indices)
            yield self._make_table(subject_indices, embeddings, self._read_times(segment_indices))

    def _iterate_patch_tables(self, label_names: list[str]) -> Iterator[pa.Table]:
        segment_seconds = self._dataset.preprocessing.seconds
        column_count = get_patch_grid(self._run).columns
        patch_labels = PatchLabels(self._dataset.path, segment_seconds, column_count)
        chunks = self._embedder.iterate_embeddings(self._normalized_dataset, per_patch=True)
        for chunk_indices, embeddings in chunks:
            is_observed = ~np.isnan(embeddings[..., 0])
            chunk_rows, patch_columns = np.nonzero(is_observed)
            segment_indices = chunk_indices[chunk_rows]
            offsets_s = patch_columns * segment_seconds / column_count
            offsets = (offsets_s * 1e6).round().astype("m8[us]")
            columns = self._read_times(segment_indices)
            columns["start"] = pc.call_function("add", [columns["start"], pa.array(offsets)])
            columns["offset_s"] = pc.call_function(
                "add", [columns["offset_s"], pa.array(offsets_s)]
            )
            for name in label_names:
                if name in patch_labels.names:
                    labels = pa.array(patch_labels.get_labels(name, segment_indices, patch_columns))
                else:
                    labels = pa.nulls(len(segment_indices))
                columns[f"label_{name}"] = labels.cast(pa.string())
            subject_indices = self._dataset.get_subject_indices(segment_indices)
            yield self._make_table(subject_indices, embeddings[is_observed], columns)

    def _read_times(self, segment_indices: Int[np.ndarray, " N"]) -> dict[str, pa.Array]:
        return {
            name: self._dataset.read_index_column(name, segment_indices)
            for name in ("start", "offset_s")
        }

    def _make_table(
        self,
        subject_indices: Int[np.ndarray, " N"],
        embeddings: Float[np.ndarray, "N E"],
        extra_columns: dict[str, pa.Array],
    ) -> pa.Table:
        columns = {"subject": self._subject_ids.take(subject_indices), **extra_columns}
        columns["fold"] = self._folds[subject_indices]
        columns["seen"] = self._is_seen[subject_indices]
        for dimension, values in enumerate(embeddings.T.astype(np.float32, order="C")):
            columns[f"{_EMBEDDING_PREFIX}{dimension}"] = values
        return pa.table(columns)
