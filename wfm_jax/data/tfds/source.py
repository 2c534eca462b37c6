"""A TFDS data source that reads a dataset in place."""

import operator
import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import pandas as pd

from wfm_jax.core.errors import make_unknown_name_error
from wfm_jax.core.imports import import_extra
from wfm_jax.core.paths import PathLike
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.tfds.builder import tfds

_base: Any = import_extra("tensorflow_datasets.core.data_sources.base", "tfds")


class DataSource(_base.BaseDataSource):
    """One example for each segment in `split` of the dataset at `path`. As in TFDS, text is bytes.

    `split` is `all`, or a fold such as `fold0`.
    """

    def __init__(self, path: PathLike, split: str = "all") -> None:
        self._dataset = Dataset(path)
        subjects = self._dataset.subjects
        split_names = "fold" + subjects["fold"].astype(str)
        split_sizes = subjects["rows"].groupby(split_names).sum().to_dict()
        if split != "all" and split not in split_sizes:
            known_splits = ["all", *split_sizes]
            raise make_unknown_name_error("split", str(split), known_splits, os.fspath(path))
        self._subject_indices = np.flatnonzero((split_names == split) | (split == "all"))
        self._offsets = np.cumsum([0, *subjects["rows"].to_numpy()[self._subject_indices]])
        self._first_segment_indices = subjects["first_row"].to_numpy()
        self._subject_ids = _to_feature_array(subjects["subject"])
        labels = self._dataset.read_subject_labels()
        self._labels = {str(name): _to_feature_array(column) for name, column in labels.items()}
        super().__init__(_make_dataset_info(self._dataset, split_sizes, self._labels), split)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, key: SupportsIndex) -> dict[str, Any]:
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Iterable[SupportsIndex]) -> list[dict[str, Any]]:
        # Indexing a range resolves negative keys and raises IndexError.
        positions = np.array([range(len(self))[operator.index(key)] for key in keys], np.int64)
        if not positions.size:
            return []
        subject_positions = np.searchsorted(self._offsets, positions, "right") - 1
        subjects = self._subject_indices[subject_positions]
        positions_in_subject = positions - self._offsets[subject_positions]
        segment_indices = self._first_segment_indices[subjects] + positions_in_subject
        starts = self._dataset.read_index_column("start", segment_indices).to_pylist()
        offsets = self._dataset.get_start_times(segment_indices, dated=False)
        segments = self._dataset.read_segments(segment_indices)
        return [
            {
                "subject": self._subject_ids[subject],
                "start": start.isoformat().encode() if start else b"",
                "offset_s": offset,
                "values": values,
                "observed": ~np.isnan(values),
                "labels": {name: column[subject] for name, column in self._labels.items()},
            }
            for subject, start, offset, values in zip(
                subjects, starts, offsets, segments, strict=True
            )
        ]

    def __repr__(self) -> str:
        """Identify the content, since Grain compares this string when it restores a checkpoint."""
        return f"DataSource(fingerprint={self._dataset.fingerprint!r}, split={self.split!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DataSource) and repr(self) == repr(other)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (os.fspath(self._dataset.path), self.split)


def _to_feature_array(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    return np.array([b"" if pd.isna(text) else str(text).encode() for text in column], object)


def _make_dataset_info(
    dataset: Dataset, split_sizes: dict[str, int], labels: dict[str, np.ndarray]
) -> Any:
    features = {
        "subject": tfds.features.Text(),
        "start": tfds.features.Text(doc="ISO 8601, or empty where the date is unknown."),
        "offset_s": tfds.features.Tensor(
            shape=(), dtype=np.float64, doc="From an undated recording's start."
        ),
        "values": tfds.features.Tensor(
            shape=dataset.shape, dtype=np.float32, doc="NaN where not observed."
        ),
        "observed": tfds.features.Tensor(shape=dataset.shape, dtype=np.bool_),
        "labels": {
            name: tfds.features.Text() if column.dtype == object else np.float64
            for name, column in labels.items()
        },
    }
    splits = [tfds.core.SplitInfo(name, [size], num_bytes=0) for name, size in split_sizes.items()]
    identity = tfds.core.DatasetIdentity(
        "wfm_jax", tfds.core.Version("1.0.0"), os.fspath(dataset.path), __name__
    )
    return tfds.core.DatasetInfo(
        builder=identity,
        features=tfds.features.FeaturesDict(features),
        metadata=tfds.core.MetadataDict(
            channels=dataset.channels, rate_hz=dataset.preprocessing.rate_hz
        ),
        split_dict=tfds.core.SplitDict(splits),
    )
