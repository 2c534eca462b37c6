"""Segments in ArrayRecord shards: each record is little-endian float32 [C, L], NaN if missing."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from array_record.python.array_record_module import (  # ty: ignore[import-not-found]
    ArrayRecordReader,
    ArrayRecordWriter,
)
from jaxtyping import Float, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path, is_remote

SHARD_BYTES = 2**30
_MAX_CONCURRENT_REQUESTS = 64
_MAX_OPEN_SHARDS = 256
_LOCAL_BUFFER_BYTES = 2**15
_REMOTE_BUFFER_BYTES = 2**22


def get_shard_path(directory: Path, shard_index: int) -> Path:
    """Return the path of shard `shard_index` of the dataset in `directory`."""
    return directory / f"records-{shard_index:05d}.array_record"


class RecordWriter:
    """Writes segments to shards in `directory`, starting a new shard after `shard_bytes`.

    Attributes:
        record_counts: Number of records written to each shard.
    """

    def __init__(self, directory: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self.record_counts: list[int] = []
        self._directory = directory
        self._shard_bytes = shard_bytes
        self._bytes_in_shard = 0
        self._writer: ArrayRecordWriter | None = None

    def write_records(self, segments: Float[np.ndarray, "W C L"]) -> None:
        """Append one record for each of `segments`."""
        for segment in segments.astype("<f4", copy=False):
            if self._writer is None or self._bytes_in_shard >= self._shard_bytes:
                self.close()
                path = get_shard_path(self._directory, len(self.record_counts))
                self._writer = ArrayRecordWriter(
                    os.fspath(path), "group_size:1,uncompressed,max_parallelism:1"
                )
                self._bytes_in_shard = 0
                self.record_counts.append(0)
            self._writer.write(segment.tobytes())
            self._bytes_in_shard += segment.nbytes
            self.record_counts[-1] += 1

    def close(self) -> None:
        """Finish the open shard, if there is one."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None


class RecordReader:
    """Random access to the shards in `directory`, which hold `record_counts` records each."""

    def __init__(self, directory: Path, record_counts: Sequence[int]) -> None:
        self._directory = directory
        self._shard_offsets = np.cumsum([0, *record_counts])
        self._get_shard = functools.lru_cache(_MAX_OPEN_SHARDS)(self._open_shard)

    def read_records(self, segment_indices: Int[np.ndarray, " B"]) -> list[bytes]:
        """Return the records of `segment_indices`, in that order."""
        if is_remote(self._directory):
            return self._read_ranges(segment_indices)
        shard_indices = self._get_shard_indices(segment_indices)
        records = [b""] * len(segment_indices)
        for shard_index in np.unique(shard_indices).tolist():
            positions = np.flatnonzero(shard_indices == shard_index)
            local_indices = segment_indices[positions] - self._shard_offsets[shard_index]
            shard_records = self._read_shard(shard_index, local_indices.tolist())
            for position, record in zip(positions.tolist(), shard_records, strict=True):
                records[position] = record
        return records

    def _read_ranges(self, segment_indices: Int[np.ndarray, " B"]) -> list[bytes]:
        """Read each run of consecutive records in one request, since latency dominates."""
        unique_indices, positions = np.unique(segment_indices, return_inverse=True)
        shard_indices = self._get_shard_indices(unique_indices)
        local_indices = unique_indices - self._shard_offsets[shard_indices]
        breaks = np.flatnonzero((np.diff(unique_indices) > 1) | (np.diff(shard_indices) > 0)) + 1
        run_firsts = np.r_[0, breaks]
        run_lasts = np.r_[breaks, len(unique_indices)] - 1
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            runs = pool.map(
                self._read_shard,
                shard_indices[run_firsts].tolist(),
                local_indices[run_firsts].tolist(),
                (local_indices[run_lasts] + 1).tolist(),
            )
            records = [record for run in runs for record in run]
        return [records[position] for position in positions.tolist()]

    def _get_shard_indices(self, segment_indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._shard_offsets, segment_indices, "right") - 1

    def _read_shard(self, shard_index: int, *selection: int | list[int]) -> list[bytes]:
        """Read `selection`, which is a list of record indices or a start and a stop."""
        try:
            return self._get_shard(shard_index).read(*selection)
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"{get_shard_path(self._directory, shard_index)} is missing or corrupt ({error}). "
                "Restore it, or ingest again."
            ) from None

    def _open_shard(self, shard_index: int) -> ArrayRecordReader:
        buffer_bytes = _REMOTE_BUFFER_BYTES if is_remote(self._directory) else _LOCAL_BUFFER_BYTES
        return ArrayRecordReader(
            os.fspath(get_shard_path(self._directory, shard_index)),
            "readahead_buffer_size:0,max_parallelism:0",
            file_reader_buffer_size=buffer_bytes,
        )
