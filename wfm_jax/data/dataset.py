"""Read access to one stored dataset. docs/formats.md describes its files."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, override

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import Path, PathLike, to_path
from wfm_jax.core.table_io import read_parquet
from wfm_jax.data.index import INDEX_FILE, SegmentIndex, count_observed_samples
from wfm_jax.data.labels.events import Event, EventIndex
from wfm_jax.data.labels.subject_labels import SUBJECT_LABELS_FILE, read_covariate_names
from wfm_jax.data.manifests import DatasetManifest, MixtureManifest
from wfm_jax.data.records import RecordReader
from wfm_jax.data.segment_source import SegmentSource

SUBJECTS_FILE = "subjects.parquet"
SIGNATURES_FILE = "marks.parquet"
SEGMENT_LABELS_FILE = "segment_labels.parquet"
_SUMMARY_KEYS = (
    "subjects",
    "segments",
    "channels",
    "rejected",
    "fingerprint",
    "preprocessing",
    "simulated",
    "without_segments",
    "notes",
    "lost",
    "skipped",
    "unreadable",
)


def check_not_mixture(path: Path) -> None:
    """Raise InputError, naming its members, if `path` is a mixture."""
    if not has_manifest(path, "mixture"):
        return
    member_paths = [member.path for member in MixtureManifest.read_from(path).members]
    raise InputError(
        f"{path} is a mixture, but a single dataset is required here. Pass one of its members: "
        f"{format_list(member_paths)}."
    )


class Dataset(SegmentSource):
    """The dataset in the directory `path`. Opening it reads only the manifest.

    Attributes:
        manifest: The validated contents of `dataset.json`.

    Raises:
        InputError: If `path` is a mixture, is not a dataset or has a corrupt manifest.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = to_path(path)
        check_not_mixture(self.path)
        self.manifest = DatasetManifest.read_from(self.path)
        self.channels = [channel.to_json() for channel in self.manifest.channels]
        self.summed_channels = list(self.manifest.summed)
        self.preprocessing = self.manifest.preprocessing
        self.fingerprint = self.manifest.fingerprint
        self.simulated = self.manifest.simulated
        self._records = RecordReader(self.path, self.manifest.shards)

    @override
    def __len__(self) -> int:
        return self.manifest.segments

    @cached_property
    @override
    def subjects(self) -> pd.DataFrame:
        return read_parquet(self.path / SUBJECTS_FILE).to_pandas()

    @cached_property
    def _index(self) -> SegmentIndex:
        return SegmentIndex(self.path / INDEX_FILE)

    @cached_property
    def _events(self) -> EventIndex:
        return EventIndex(self.path)

    @override
    def read_segments(self, segment_indices: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B C L"]:
        records = self._records.read_records(segment_indices)
        return np.frombuffer(b"".join(records), "<f4").reshape(-1, *self.shape)

    @override
    def read_index_column(self, column: str, segment_indices: Int[np.ndarray, " B"]) -> pa.Array:
        return self._index.read_column(column, segment_indices)

    @override
    def count_observed_samples(
        self, segment_indices: Int[np.ndarray, " B"], patch_size: int
    ) -> Int[np.ndarray, "B C P"]:
        channel_count, sample_count = self.shape
        gaps = self.read_index_column("gaps", segment_indices)
        counts = count_observed_samples(gaps, channel_count * sample_count, patch_size)
        return counts.reshape(len(segment_indices), channel_count, -1)

    @override
    def get_events(self, segment_indices: Int[np.ndarray, " B"]) -> list[list[Event]]:
        return self._events.get_events(segment_indices)

    @override
    def list_event_labels(self) -> list[str]:
        return list(self._events.labels)

    @override
    def iterate_signatures(self) -> Iterator[pa.ListArray]:
        with (self.path / SIGNATURES_FILE).open("rb") as stream, pq.ParquetFile(stream) as file:
            for row_group in range(file.num_row_groups):
                yield file.read_row_group(row_group)["marks"].combine_chunks()

    @override
    def read_subject_labels(self) -> pd.DataFrame:
        labels = self._read_label_file(SUBJECT_LABELS_FILE, "subject")
        return labels.reindex(self.subjects["subject"])

    @override
    def read_timed_labels(self) -> pd.DataFrame:
        return self._read_label_file(SEGMENT_LABELS_FILE, "row")

    def read_covariate_names(self) -> list[str] | None:
        """Return the labels that were declared with `--covariates`, or None if there are none."""
        return read_covariate_names(self.path)

    @override
    def get_summary(self) -> dict[str, Any]:
        stored = self.manifest.to_json()
        fields = {key: stored[key] for key in _SUMMARY_KEYS if key in stored}
        return {"kind": "dataset", **fields, "labels": self.list_label_names()}

    def _read_label_file(self, file_name: str, index_column: str) -> pd.DataFrame:
        path = self.path / file_name
        if not path.exists():
            return pd.DataFrame()
        return read_parquet(path).to_pandas().set_index(index_column)
