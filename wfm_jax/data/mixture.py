"""Weighted mixtures of datasets. A mixture refers to its members and copies no data."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, override

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float, Int

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.locking import check_output_directory
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import Path, PathLike, to_path
from wfm_jax.data.channels import ChannelSchema, merge_channel_schemas
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.index import partition_indices
from wfm_jax.data.labels.events import Event
from wfm_jax.data.labels.subject_labels import concatenate_labels
from wfm_jax.data.manifests import MixtureManifest, MixtureMember
from wfm_jax.data.model_inputs import reorder_channels
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.readers.tables.cell_parsing import NUMBER_PATTERN
from wfm_jax.signals.preprocessing import SIGNAL_TRANSFORM_KEYS

_MIN_WEIGHT = 1e-6
_SHARED_PREPROCESSING_KEYS = ("samples", "window_ns", "measures", *SIGNAL_TRANSFORM_KEYS)


class Mixture(SegmentSource):
    """The concatenated segments and subjects of several datasets, over the union of their channels.

    Args:
        path: Directory of the mixture.
        members: Datasets, in concatenation order.
        weights: Unnormalized sampling weight of each member.

    Raises:
        InputError: If the members differ in preprocessing or in the unit of a channel.
    """

    def __init__(self, path: Path, members: Sequence[Dataset], weights: Sequence[float]) -> None:
        for member in members:
            _check_same_preprocessing(members[0], member)
        self.path = path
        self.members = members
        self.weights = np.array(weights) / sum(weights)
        self.channels = merge_channel_schemas(map(_get_channel_schema, members))
        self.summed_channels = sorted({name for data in members for name in data.summed_channels})
        self.preprocessing = members[0].preprocessing
        self.fingerprint = compute_digest(
            [member.fingerprint for member in members], self.weights.tolist()
        )
        self.simulated = any(member.simulated for member in members)
        self._segment_offsets = np.cumsum([0, *map(len, members)])
        # For each member, the index of each of the mixture's channels in it, or -1.
        self._channel_indices = [
            pd.Index(member.channel_names).get_indexer(pd.Index(self.channel_names))
            for member in members
        ]

    @override
    def __len__(self) -> int:
        return int(self._segment_offsets[-1])

    @cached_property
    @override
    def subjects(self) -> pd.DataFrame:
        """The members' subject tables, with each subject's `member` index and its `weight`."""
        tables = []
        for member_index, member in enumerate(self.members):
            subjects = member.subjects
            sums = np.stack(subjects["sums"].tolist()).reshape(len(subjects), -1, member.shape[0])
            sums_by_channel = reorder_channels(
                sums.swapaxes(1, 2), self._channel_indices[member_index], 0
            )
            tables.append(
                subjects.assign(
                    first_row=subjects["first_row"] + self._segment_offsets[member_index],
                    sums=list(sums_by_channel.swapaxes(1, 2).reshape(len(subjects), -1)),
                    member=member_index,
                    weight=self.weights[member_index],
                )
            )
        return pd.concat(tables, ignore_index=True)

    @override
    def read_segments(self, segment_indices: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B C L"]:
        return self._gather_channels(Dataset.read_segments, segment_indices, np.nan)

    @override
    def read_index_column(self, column: str, segment_indices: Int[np.ndarray, " B"]) -> pa.Array:
        parts, order = partition_indices(segment_indices, self._segment_offsets)
        arrays = [
            self.members[member_index].read_index_column(column, local_indices)
            for member_index, local_indices in parts.items()
        ]
        return pa.concat_arrays(arrays).take(order)

    @override
    def count_observed_samples(
        self, segment_indices: Int[np.ndarray, " B"], patch_size: int
    ) -> Int[np.ndarray, "B C P"]:
        return self._gather_channels(
            lambda member, indices: member.count_observed_samples(indices, patch_size),
            segment_indices,
            fill_value=0,
        )

    @override
    def get_events(self, segment_indices: Int[np.ndarray, " B"]) -> list[list[Event]]:
        parts, order = partition_indices(segment_indices, self._segment_offsets)
        events = []
        for member_index, local_indices in parts.items():
            events += self.members[member_index].get_events(local_indices)
        return [events[position] for position in order]

    @override
    def list_event_labels(self) -> list[str]:
        return sorted({label for member in self.members for label in member.list_event_labels()})

    @override
    def iterate_signatures(self) -> Iterator[pa.ListArray]:
        for member in self.members:
            yield from member.iterate_signatures()

    @override
    def read_subject_labels(self) -> pd.DataFrame:
        return concatenate_labels([member.read_subject_labels() for member in self.members])

    @override
    def read_timed_labels(self) -> pd.DataFrame:
        tables = []
        for member, offset in zip(self.members, self._segment_offsets[:-1], strict=True):
            labels = member.read_timed_labels()
            tables.append(labels.set_axis(labels.index + offset))
        return concatenate_labels(tables)

    @override
    def get_summary(self) -> dict[str, Any]:
        return {
            "kind": "mixture",
            "subjects": sum(member.manifest.subjects for member in self.members),
            "segments": len(self),
            "channels": self.channels,
            "fingerprint": self.fingerprint,
            "summed": self.summed_channels,
            "simulated": self.simulated,
            "members": [
                {"path": str(member.path), "weight": float(weight), "segments": len(member)}
                for member, weight in zip(self.members, self.weights, strict=True)
            ],
        }

    def _gather_channels(
        self,
        read_member: Callable[[Dataset, np.ndarray], np.ndarray],
        segment_indices: Int[np.ndarray, " B"],
        fill_value: float,
    ) -> np.ndarray:
        """Join the members' `[B, C, ...]` arrays, with `fill_value` for channels that one lacks."""
        parts, order = partition_indices(segment_indices, self._segment_offsets)
        arrays = []
        for member_index, local_indices in parts.items():
            values = read_member(self.members[member_index], local_indices)
            arrays.append(reorder_channels(values, self._channel_indices[member_index], fill_value))
        return np.concatenate(arrays)[order]


def open_segment_source(path: PathLike) -> SegmentSource:
    """Open the dataset or mixture at `path`.

    Raises:
        InputError: If `path` is neither, or a member has changed since the mixture was written.
    """
    directory = to_path(path)
    if not has_manifest(directory, "mixture"):
        return Dataset(directory)
    entries = MixtureManifest.read_from(directory).members
    members = [Dataset(entry.path) for entry in entries]
    for member, entry in zip(members, entries, strict=True):
        if member.fingerprint != entry.fingerprint:
            raise InputError(
                f"{member.path} has changed since {directory} was written: its fingerprint is "
                f"{member.fingerprint}, not {entry.fingerprint}. Run `wfm mix` again."
            )
    return Mixture(directory, members, [entry.weight for entry in entries])


def write_mixture(
    members: Sequence[Dataset], weight_texts: Sequence[str], output_directory: Path
) -> Mixture:
    """Write a mixture of `members` to `output_directory` and return it.

    `weight_texts` has one number for each member. If it is empty, members are weighted by their
    segment counts.
    """
    weights = _parse_weights(weight_texts, members)
    mixture = Mixture(output_directory, members, weights)
    check_output_directory(output_directory)
    entries = [
        MixtureMember(path=str(member.path), fingerprint=member.fingerprint, weight=weight)
        for member, weight in zip(members, weights, strict=True)
    ]
    MixtureManifest(members=entries).write_to(output_directory)
    return mixture


def _parse_weights(weight_texts: Sequence[str], members: Sequence[Dataset]) -> list[float]:
    if not weight_texts:
        return [len(member) for member in members]
    all_numeric = all(re.fullmatch(NUMBER_PATTERN, text) for text in weight_texts)
    if len(weight_texts) != len(members) or not all_numeric:
        raise InputError(
            f"--weights requires a number for each of the {len(members)} datasets, got "
            f"'{','.join(weight_texts)}'."
        )
    weights = [float(text) for text in weight_texts]
    for weight in weights:
        check_range("Each of --weights", weight, _MIN_WEIGHT)
    return weights


def _get_channel_schema(dataset: Dataset) -> ChannelSchema:
    units = {channel["name"]: channel["unit"] for channel in dataset.channels}
    return ChannelSchema(str(dataset.path), units, dataset.summed_channels)


def _check_same_preprocessing(first: Dataset, other: Dataset) -> None:
    for key in _SHARED_PREPROCESSING_KEYS:
        expected = getattr(first.preprocessing, key)
        actual = getattr(other.preprocessing, key)
        if actual != expected:
            raise InputError(
                f"{first.path} and {other.path} differ in rate, window, filter or measures "
                f"({key} is {expected!r} and {actual!r}). Ingest both for one recipe."
            )
