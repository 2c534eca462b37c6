"""Filtering of merged windows, and writing of the accepted ones as records and an index."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Float

from wfm_jax.core.hashing import compute_digest, hash_rows
from wfm_jax.core.paths import Path
from wfm_jax.core.thread_pool import map_in_threads
from wfm_jax.data.index import INDEX_FILE, ROW_GROUP_SIZE, SCHEMA, find_gaps
from wfm_jax.data.ingest.merging import MergedWindow
from wfm_jax.data.normalization import compute_channel_sums
from wfm_jax.data.records import RecordWriter
from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.signals.minhash import merge_minhashes
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.signals.track_statistics import is_varying
from wfm_jax.signals.window_transforms import (
    compute_measures,
    pad_windows,
    standardize_and_check_windows,
)

_CHUNK_BYTES = 2**22
_MAX_CONTENT_HASHES = 16  # hashes of whole windows and recordings in a subject's signature
_FINGERPRINT_LENGTH = 32  # hexadecimal digits


class WrittenSegments(NamedTuple):
    """The result of `write_segments`.

    Attributes:
        subjects: One row per subject, with the columns `subject, first_row, rows, sums`, and
            `marks`, the smallest hashes of its whole windows and recordings.
        record_counts: Number of records in each shard.
        rejected: Number of rejected windows, by reason.
        fingerprint: Hash of the channels, the preprocessing and the accepted windows.
    """

    subjects: pd.DataFrame
    record_counts: list[int]
    rejected: Counter[str]
    fingerprint: str


class _FilteredChunk(NamedTuple):
    """The accepted windows of one chunk, and the counts of its rejected ones."""

    values: Float[np.ndarray, "W C L"]
    index_rows: pa.Table
    channel_sums: Float[np.ndarray, "W sums C"]
    is_varying: Bool[np.ndarray, " W"]
    rejected: Counter[str]
    fingerprint_input: bytes


def write_segments(
    windows: Iterable[MergedWindow],
    channels: list[dict[str, str]],
    preprocessing: Preprocessing,
    directory: Path,
    shard_bytes: int,
) -> WrittenSegments:
    """Write the windows that pass the quality checks as record shards and an index.

    Args:
        windows: Windows, grouped by subject.
        channels: The `name` and `unit` of each channel.
        preprocessing: Settings for standardization, rejection, measures and padding.
        directory: Existing directory of the new dataset.
        shard_bytes: Size at which a new shard is started.
    """
    fingerprint = hashlib.sha256(compute_digest(channels, asdict(preprocessing)).encode())
    channel_names = [channel["name"] for channel in channels]
    subject_rows: dict[str, dict[str, Any]] = {}
    rejected: Counter[str] = Counter()
    records = RecordWriter(directory, shard_bytes)
    pending_rows = SCHEMA.empty_table()
    chunks = map_in_threads(
        lambda chunk: _filter_windows(chunk, preprocessing, channel_names), _iterate_chunks(windows)
    )
    with pq.ParquetWriter(os.fspath(directory / INDEX_FILE), SCHEMA) as index_writer:
        for chunk in chunks:
            rejected += chunk.rejected
            records.write_records(chunk.values)
            fingerprint.update(chunk.fingerprint_input)
            _update_subject_rows(subject_rows, chunk)
            pending_rows = pa.concat_tables([pending_rows, chunk.index_rows])
            if row_count := len(pending_rows) // ROW_GROUP_SIZE * ROW_GROUP_SIZE:
                index_writer.write_table(pending_rows[:row_count], ROW_GROUP_SIZE)
                pending_rows = pending_rows[row_count:]
        index_writer.write_table(pending_rows, ROW_GROUP_SIZE)
    records.close()

    subjects = pd.DataFrame(subject_rows.values(), columns=["subject", "rows", "sums", "marks"])
    subjects.insert(1, "first_row", subjects["rows"].cumsum() - subjects["rows"])
    return WrittenSegments(
        subjects, records.record_counts, rejected, fingerprint.hexdigest()[:_FINGERPRINT_LENGTH]
    )


def _iterate_chunks(windows: Iterable[MergedWindow]) -> Iterator[list[MergedWindow]]:
    chunk: list[MergedWindow] = []
    for window in windows:
        chunk.append(window)
        if len(chunk) * window.values.nbytes >= _CHUNK_BYTES or len(chunk) == ROW_GROUP_SIZE:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _filter_windows(
    windows: list[MergedWindow], preprocessing: Preprocessing, channel_names: list[str]
) -> _FilteredChunk:
    raw_values = np.stack([window.values for window in windows])
    values, is_short, is_flat = standardize_and_check_windows(raw_values, preprocessing)
    is_all_zero = ~(np.abs(raw_values) > 0).any((1, 2))
    # A window is counted under the first reason that applies.
    reasons = {
        "not worn": is_short & [window.has_non_wear for window in windows],
        "nothing observed": np.isnan(raw_values).all((1, 2)),
        "too little observed": is_short,
        # Fitbit stores a day of non-wear as zeros.
        "all zero": is_all_zero & (preprocessing.seconds >= SECONDS_PER_DAY),
        "flat": is_flat,
    }
    is_accepted = np.ones(len(windows), bool)
    rejected: Counter[str] = Counter()
    for reason, applies in reasons.items():
        rejected[reason] = int((applies & is_accepted).sum())
        is_accepted &= ~applies
    if not is_accepted.all():
        values = values[is_accepted]
        windows = [windows[index] for index in np.flatnonzero(is_accepted)]

    measures = compute_measures(values, preprocessing, channel_names)
    values = pad_windows(values, preprocessing)
    index_rows = _make_index_rows(windows, values, measures)
    content_hashes = index_rows["content"].to_numpy().tolist()
    fingerprint_input = "".join(
        f"{window.subject}\0{window.dated}\0{window.start_ns}\0{content_hash}\0"
        for window, content_hash in zip(windows, content_hashes, strict=True)
    )
    return _FilteredChunk(
        values=values,
        index_rows=index_rows,
        channel_sums=compute_channel_sums(values),
        is_varying=np.asarray(is_varying(values).any(1)),
        rejected=rejected,
        fingerprint_input=fingerprint_input.encode(),
    )


def _make_index_rows(
    windows: list[MergedWindow],
    values: Float[np.ndarray, "W C L"],
    measures: Float[np.ndarray, "W K"],
) -> pa.Table:
    if not windows:
        return SCHEMA.empty_table()
    is_dated = np.array([window.dated for window in windows])
    starts_ns = np.array([window.start_ns for window in windows])
    measure_offsets = np.arange(len(values) + 1) * measures.shape[1]
    columns = {
        "subject": [window.subject for window in windows],
        "start": pa.array(starts_ns // 1000, pa.timestamp("us"), mask=~is_dated),
        "offset_s": pa.array(starts_ns / 1e9, mask=is_dated),
        "clock": [window.clock for window in windows],
        "content": hash_rows(values),
        "recording": [window.channel_hashes for window in windows],
        "measures": pa.ListArray.from_arrays(measure_offsets, measures.ravel()),
        "gaps": find_gaps(~np.isnan(values)),
    }
    return pa.table(columns, SCHEMA)


def _update_subject_rows(subject_rows: dict[str, dict[str, Any]], chunk: _FilteredChunk) -> None:
    """Add the segment counts, channel sums and content hashes of `chunk` to `subject_rows`."""
    start = 0
    for subject, segment_count in Counter(chunk.index_rows["subject"].to_pylist()).items():
        segments = slice(start, start + segment_count)
        start += segment_count
        row = subject_rows.setdefault(
            subject, {"subject": subject, "rows": 0, "sums": 0, "marks": merge_minhashes()}
        )
        row["rows"] += segment_count
        row["sums"] += chunk.channel_sums[segments].sum(0).ravel()
        # Constant windows are excluded, since different subjects can share them.
        varying_rows = chunk.index_rows[segments].filter(chunk.is_varying[segments])
        content_hashes = varying_rows["content"].to_numpy()
        recording_hashes = varying_rows["recording"].combine_chunks().flatten().to_numpy()
        hashes = merge_minhashes(row["marks"], content_hashes, recording_hashes)
        row["marks"] = hashes[:_MAX_CONTENT_HASHES].copy()
