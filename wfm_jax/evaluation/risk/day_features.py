"""A feature vector for each day of each subject, on disk: a large cohort's exceed memory.

M counts days over all subjects, N subjects and D features.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.inference.embedder import Embedder, FeatureChunks, iterate_feature_chunks

SECONDS_PER_DAY = 86_400
_BLOCK_VALUES = 2**23
_FLOAT32_BYTES = 4
_MIN_WINDOW_FRACTION = 0.25  # Of the window count of the subject's fullest day.

# Undated days get negative numbers, in a separate range for each of a subject's recordings.
_UNDATED_FIRST_DAY = -(2**40)
_UNDATED_DAYS_PER_RECORDING = 2**16

type DayChunk = tuple[Int[np.ndarray, " n"], Float[np.ndarray, "n D"]]
"""The subject index and the features of some days."""


class DayFeatures:
    """Day vectors in a temporary file.

    Args:
        chunks: The days, with each subject's in time order. Infinite values are stored as NaN.

    Attributes:
        feature_count: The length of a day vector.
        subject_index: The subject of each stored day.
        order: The indices that sort the stored days by subject and time.
    """

    def __init__(self, chunks: Iterable[DayChunk]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115, since it lives as long as self.
        self.feature_count = 0
        subject_chunks = [np.zeros(0, int)]
        for subject_index, values in chunks:
            values = np.where(np.isinf(values), np.nan, values)
            self._file.write(values.astype(np.float32).tobytes())
            subject_chunks.append(subject_index)
            self.feature_count = values.shape[1]
        self.subject_index: Int[np.ndarray, " M"] = np.concatenate(subject_chunks)
        self.order: Int[np.ndarray, " M"] = np.argsort(self.subject_index, kind="stable")

    def iterate_blocks(self) -> Iterator[tuple[slice, Float[np.ndarray, "n D"]]]:
        """Yield consecutive ranges of the stored days, each with its vectors."""
        block_size = max(1, _BLOCK_VALUES // max(1, self.feature_count))
        bytes_per_day = _FLOAT32_BYTES * self.feature_count
        for start in range(0, len(self.subject_index), block_size):
            self._file.seek(start * bytes_per_day)
            values = np.frombuffer(self._file.read(block_size * bytes_per_day), np.float32)
            yield slice(start, start + block_size), values.reshape(-1, self.feature_count)

    def count_days(self, subject_count: int) -> Int[np.ndarray, " N"]:
        """Return the number of days of each of `subject_count` subjects."""
        return np.bincount(self.subject_index, minlength=subject_count)

    def compute_means(
        self, group_count: int, group_index: Int[np.ndarray, " M"] | None = None
    ) -> Float[np.ndarray, "groups D"]:
        """Return the mean vector of each of `group_count` groups, with NaN where it has no value.

        `group_index` is the group of each stored day, and defaults to its subject.
        """
        if group_index is None:
            group_index = self.subject_index
        sums = np.zeros((group_count, self.feature_count), np.float32)
        counts = np.zeros(sums.shape, np.uint16)
        for rows, values in self.iterate_blocks():
            groups = pd.DataFrame(values).groupby(group_index[rows])
            block_sums = groups.sum()
            sums[block_sums.index] += block_sums.to_numpy()
            counts[block_sums.index] += groups.count().to_numpy(np.uint16)
        with np.errstate(invalid="ignore"):
            return np.divide(sums, counts, out=sums)


def compute_day_keys(normalized_dataset: NormalizedDataset) -> Int[np.ndarray, "segments 2"]:
    """Return the subject index and starting day of each segment of `normalized_dataset`.

    Days without a date are negative.
    """
    dataset = normalized_dataset.dataset
    segments = np.arange(len(dataset))
    start_seconds, is_dated = normalized_dataset.get_start_times(segments).T
    subject_index = dataset.get_subject_indices(segments)
    recording = pd.factorize(dataset.read_index_column("clock", segments).to_numpy())[0]
    recording_rank = pd.Series(recording).groupby(subject_index).rank(method="dense").to_numpy() - 1
    undated_offset = recording_rank * _UNDATED_DAYS_PER_RECORDING + _UNDATED_FIRST_DAY
    day = start_seconds // SECONDS_PER_DAY + np.where(is_dated > 0, 0, undated_offset)
    return np.stack([subject_index, day.astype(np.int64)], 1)


def embed_days(
    embedders: Sequence[Embedder], normalized_datasets: Sequence[NormalizedDataset]
) -> DayFeatures:
    """Return each day's mean, SD and maximum of the window embeddings, for several encoders.

    A day with under a quarter of the windows of its subject's fullest day is dropped.

    Args:
        embedders: The encoders, whose day vectors are concatenated.
        normalized_datasets: One dataset, normalized for each of `embedders`.
    """
    dataset = normalized_datasets[0].dataset
    day_keys = compute_day_keys(normalized_datasets[0])
    widths: dict[int, int] = {}  # Each encoder's, known once it has embedded a chunk.

    def read_segments(segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return dataset.read_segments(segments), normalized_datasets[0].get_start_times(segments)

    def embed_segments(chunk: tuple[np.ndarray, np.ndarray]) -> Float[np.ndarray, "B 4 D"]:
        values, start_times = chunk
        moments = []
        for embedder, inputs in zip(embedders, normalized_datasets, strict=True):
            tokens = embedder.embed_patches(inputs.normalize_segments(values), start_times)
            widths[len(moments)] = tokens.shape[-1]
            moments.append(_compute_token_moments(tokens))
        return np.concatenate(moments, -1)

    segment_order = np.lexsort(day_keys.T[::-1])
    chunks = iterate_feature_chunks(dataset, read_segments, embed_segments, segment_order)
    return DayFeatures(
        _pool_days(day_keys[segments], moments, list(widths.values()))
        for segments, moments in _align_chunks_to_subjects(chunks, day_keys[:, 0])
    )


def _align_chunks_to_subjects(
    chunks: FeatureChunks, subject_index: Int[np.ndarray, " segments"]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Regroup `chunks`, which are sorted by subject, so that no subject spans two of them."""
    pending: list[tuple[np.ndarray, np.ndarray]] = []
    for segments, values in chunks:
        pending.append((segments, values))
        first_pending_segment = pending[0][0][0]
        if subject_index[first_pending_segment] == subject_index[segments[-1]]:
            continue
        segments, values = map(np.concatenate, zip(*pending, strict=True))
        is_complete = subject_index[segments] != subject_index[segments[-1]]
        yield segments[is_complete], values[is_complete]
        pending = [(segments[~is_complete], values[~is_complete])]
    segments, values = map(np.concatenate, zip(*pending, strict=True))
    yield segments, values


def _compute_token_moments(tokens: Float[np.ndarray, "B columns D"]) -> Float[np.ndarray, "B 4 D"]:
    """Return the count, sum, sum of squares and maximum of each segment's observed tokens."""
    observed = ~np.isnan(tokens)
    values = np.nan_to_num(tokens).astype(float)
    maximum = np.where(observed, values, -np.inf).max(1)
    return np.stack([observed.sum(1), values.sum(1), (values * values).sum(1), maximum], 1)


def _pool_days(
    day_keys: Int[np.ndarray, "n 2"], moments: Float[np.ndarray, "n 4 D"], widths: list[int]
) -> DayChunk:
    """Pool the segments of whole subjects into days. `widths` splits `moments` by encoder."""
    day_starts = np.flatnonzero(np.r_[True, np.diff(day_keys, axis=0).any(1)])
    subject_index = day_keys[day_starts, 0]
    window_counts = []
    features = []
    for encoder_moments in np.split(moments, np.cumsum(widths)[:-1], -1):
        count, total, squares = np.add.reduceat(encoder_moments[:, :3], day_starts).swapaxes(0, 1)
        mean = total / np.where(count > 0, count, np.nan)
        sd = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
        maximum = np.maximum.reduceat(encoder_moments[:, 3], day_starts)
        window_counts.append(count[:, 0])
        features += [mean, sd, np.where(count > 0, maximum, np.nan)]

    window_count = np.min(window_counts, 0)
    fullest_count = pd.Series(window_count).groupby(subject_index).transform("max").to_numpy()
    kept = (window_count > 0) & (window_count >= _MIN_WINDOW_FRACTION * fullest_count)
    return subject_index[kept], np.hstack(features)[kept]
