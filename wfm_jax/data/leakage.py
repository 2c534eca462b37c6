"""Detection of the subjects that a model was trained on, by ID or, under another ID, by content.

A dataset stores a signature of content hashes for each subject. A run stores the ID hashes and
signatures of every subject that it did not hold out.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Int, UInt64

from wfm_jax.core.hashing import hash64
from wfm_jax.core.paths import Path, open_atomic
from wfm_jax.core.table_io import read_parquet, write_parquet
from wfm_jax.data.dataset import SIGNATURES_FILE
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.signals.minhash import merge_minhashes

_SUBJECT_HASHES_FILE = "seen.parquet"
_SIGNATURES_SCHEMA = pa.schema({"marks": pa.list_(pa.uint64())})
_SUBJECT_HASHES_SCHEMA = pa.schema({"hash": pa.uint64()})
_SUBJECTS_PER_ROW_GROUP = 2**14
_MAX_ALWAYS_MATCHED_SUBJECTS = 8  # A hash that this few subjects share always identifies them.


def write_signatures(
    directory: Path, subject_hashes: Iterable[tuple[np.ndarray, Sequence[np.ndarray]]]
) -> None:
    """Write the signatures of the dataset in `directory`.

    For each subject, `subject_hashes` has the hashes of whole windows and recordings, and the
    MinHash of each track.
    """
    signatures = (
        np.concatenate([content_hashes, merge_minhashes(*minhashes)])
        for content_hashes, minhashes in subject_hashes
    )
    path = os.fspath(directory / SIGNATURES_FILE)
    with _open_hash_writer(path, _SIGNATURES_SCHEMA) as writer:
        for batch in batched(signatures, _SUBJECTS_PER_ROW_GROUP):
            writer.write_table(pa.table([list(batch)], schema=_SIGNATURES_SCHEMA))


def hash_subject_ids(subject_ids: Iterable[str]) -> UInt64[np.ndarray, " S"]:
    """Return the hash by which a run records each of `subject_ids`."""
    return np.array([hash64("subject", subject_id) for subject_id in subject_ids], np.uint64)


def write_subject_hashes(
    run_directory: Path,
    dataset: SegmentSource,
    held_out: Int[np.ndarray, " held_out"],
    inherited_hashes: UInt64[np.ndarray, " M"],
) -> None:
    """Record the subjects that a run is trained or validated on.

    The segment index is not read, so that a run starts quickly on a dataset of any size.

    Args:
        run_directory: Directory of the run.
        dataset: Its training data.
        held_out: Indices of the subjects that it never uses.
        inherited_hashes: Hashes of the subjects that its initial weights were trained on.
    """
    is_used = ~np.isin(np.arange(len(dataset.subjects)), held_out)
    with (
        open_atomic(run_directory / _SUBJECT_HASHES_FILE) as file,
        _open_hash_writer(file, _SUBJECT_HASHES_SCHEMA) as writer,
    ):
        writer.write_table(pa.table([inherited_hashes], schema=_SUBJECT_HASHES_SCHEMA))
        for subject_indices, hashes in _iterate_hashes(dataset):
            used_hashes = hashes[is_used[subject_indices]]
            writer.write_table(pa.table([used_hashes], schema=_SUBJECT_HASHES_SCHEMA))


def write_hash_array(run_directory: Path, hashes: UInt64[np.ndarray, " M"]) -> None:
    """Record `hashes` as the subjects seen by a model in `run_directory` that has no dataset."""
    write_parquet(run_directory / _SUBJECT_HASHES_FILE, pa.table({"hash": hashes}))


def read_subject_hashes(run_directory: Path) -> UInt64[np.ndarray, " M"]:
    """Return the hashes that `write_subject_hashes` stored in `run_directory`."""
    return read_parquet(run_directory / _SUBJECT_HASHES_FILE)["hash"].to_numpy()


def find_training_subjects(run_directory: Path, dataset: SegmentSource) -> Bool[np.ndarray, " S"]:
    """Flag the subjects of `dataset` that the run in `run_directory` trained or validated on."""
    # The extra 0 keeps the array from being empty.
    run_hashes = np.sort(np.append(read_subject_hashes(run_directory), np.uint64(0)))
    matched_subjects = []
    matched_hashes = []
    for subject_indices, hashes in _iterate_hashes(dataset):
        is_match = run_hashes.take(np.searchsorted(run_hashes, hashes), mode="clip") == hashes
        matched_subjects.append(subject_indices[is_match])
        matched_hashes.append(hashes[is_match])

    # A hash that most subjects share, as of a counter or a device's test pattern, identifies none.
    subject_count = len(dataset.subjects)
    max_matches = max(_MAX_ALWAYS_MATCHED_SUBJECTS, subject_count // 2)
    matches = pd.Series(np.concatenate(matched_subjects))
    match_counts = matches.groupby(np.concatenate(matched_hashes)).transform("size")
    is_used = np.zeros(subject_count, bool)
    is_used[matches[match_counts <= max_matches]] = True
    return is_used


def _iterate_hashes(
    dataset: SegmentSource,
) -> Iterator[tuple[Int[np.ndarray, " M"], UInt64[np.ndarray, " M"]]]:
    """Yield batches of subject indices and their hashes: first of IDs, then of content."""
    subject_ids = dataset.subjects["subject"]
    yield np.arange(len(subject_ids)), hash_subject_ids(subject_ids)
    offset = 0
    for signatures in dataset.iterate_signatures():
        subject_indices = offset + signatures.value_parent_indices().to_numpy()
        yield subject_indices, signatures.flatten().to_numpy()
        offset += len(signatures)


def _open_hash_writer(destination: object, schema: pa.Schema) -> pq.ParquetWriter:
    """Open a writer without compression or dictionaries, which cannot shrink hashes."""
    return pq.ParquetWriter(destination, schema, compression="none", use_dictionary=False)
