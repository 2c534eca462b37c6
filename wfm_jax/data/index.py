"""The segment index: one Parquet row per segment, so that planning a batch opens no record."""

import functools
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path

INDEX_FILE = "index.parquet"
ROW_GROUP_SIZE = 4096
SCHEMA = pa.schema(
    {
        "subject": pa.string(),
        "start": pa.timestamp("us"),  # null if the date is unknown
        "offset_s": pa.float64(),  # from the start of the recording, if the date is unknown
        "clock": pa.uint64(),  # identifies a recording whose times are not comparable with others
        "content": pa.uint64(),  # hash of the stored values
        "recording": pa.list_(pa.uint64()),  # one hash for each non-constant raw channel
        "measures": pa.list_(pa.float32()),
        "gaps": pa.list_(pa.int32()),  # start, stop, start, stop... in the flattened [C, L]
    }
)
_CACHED_COLUMN_CHUNKS = 512


def find_gaps(observed: Bool[np.ndarray, "W C L"]) -> pa.ListArray:
    """Encode the unobserved runs of each window in `observed` as the index's `gaps` column."""
    changes = np.diff(observed.reshape(len(observed), -1), prepend=True, append=True)
    window_indices, edges = np.nonzero(changes)
    offsets = np.searchsorted(window_indices, np.arange(len(observed) + 1))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), edges.astype(np.int32))


def count_observed_samples(
    gaps: pa.ListArray, segment_size: int, patch_size: int
) -> Int[np.ndarray, "B patches"]:
    """Count the observed samples in each patch, in time linear in the patches and gaps.

    Args:
        gaps: The `gaps` column of B segments.
        segment_size: Samples in one flattened segment.
        patch_size: Samples in one patch. It must divide `segment_size`.
    """
    segment_of_edge = gaps.value_parent_indices().to_numpy()
    edges = segment_of_edge * segment_size + gaps.flatten().to_numpy().astype(np.int64)
    patch_count = len(gaps) * segment_size // patch_size
    # A gap's start makes the rest of its patch and all later ones missing, and its stop undoes it.
    signs = 1 - 2 * (np.arange(len(edges)) % 2)
    patch_indices, offsets = np.divmod(edges, patch_size)
    missing_if_aligned = np.cumsum(np.bincount(patch_indices, signs, patch_count + 1)) * patch_size
    missing = missing_if_aligned - np.bincount(patch_indices, signs * offsets, patch_count + 1)
    return (patch_size - missing[:-1]).astype(np.int32).reshape(len(gaps), -1)


def partition_indices(
    indices: Int[np.ndarray, " B"], offsets: Int[np.ndarray, " parts+1"]
) -> tuple[dict[int, np.ndarray], Int[np.ndarray, " B"]]:
    """Split `indices` into a concatenation by the parts that begin at `offsets`.

    Returns:
        The indices relative to each part that has any, keyed by ascending part index, and the
        permutation that puts the parts' concatenated results in the order of `indices`.
    """
    part_indices = np.searchsorted(offsets, indices, "right") - 1
    parts = {
        part: indices[part_indices == part] - offsets[part]
        for part in np.unique(part_indices).tolist()
    }
    return parts, np.argsort(np.argsort(part_indices, kind="stable"))


class SegmentIndex:
    """Thread-safe reader of the index file at `path`, with an LRU cache of row groups."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = pq.ParquetFile(path.open("rb"))
        except (OSError, pa.ArrowInvalid) as error:
            raise InputError(f"{path} is missing or corrupt ({error}). Ingest again.") from None
        metadata = self._file.metadata
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        self._row_group_offsets = np.cumsum([0, *sizes])
        self._get_row_group = functools.lru_cache(_CACHED_COLUMN_CHUNKS)(self._read_row_group)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return int(self._row_group_offsets[-1])

    def read_column(self, column: str, segment_indices: Int[np.ndarray, " B"]) -> pa.Array:
        """Return the values of `column` at `segment_indices`, in that order."""
        parts, order = partition_indices(segment_indices, self._row_group_offsets)
        arrays = [
            self._get_row_group(column, row_group).take(local_indices)
            for row_group, local_indices in parts.items()
        ]
        return pa.concat_arrays(arrays).take(order)

    def _read_row_group(self, column: str, row_group: int) -> pa.Array:
        with self._lock:
            table = self._file.read_row_group(row_group, [column], use_threads=False)
        return table[column].combine_chunks()
