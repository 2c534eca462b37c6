"""Mask a batch's rows, pack their tokens into fixed-size buckets, and shard them on the devices.

Each host reads and masks only its own rows. `models.packing` describes the packed layout.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from wfm_jax.core.hashing import fold_in
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.data.samplers import BatchIndices
from wfm_jax.models.encoder import Batch
from wfm_jax.models.packing import TokenSet, pack_tokens
from wfm_jax.objectives.base import Objective
from wfm_jax.objectives.features import FeatureReader, get_batch_features
from wfm_jax.training.devices.sharding import (
    get_local_pack_indices,
    get_replicated_sharding,
    shard_batch,
)
from wfm_jax.training.token_statistics import TokenMasks

OBSERVED_TOKENS = "(observed)"
"""The key in `HostBatch.token_counts` for all observed tokens, before masking."""
SAFE_BUCKET_INDEX = -3
"""The bucket that almost never overflows. `compute_bucket_sizes` lists two more after it."""

_MIN_SAVING_FOR_TIGHT_BUCKETS = 512  # In slots. A smaller saving does not repay a compilation.
_MIN_BUCKET_MULTIPLE = 32
_PLACEHOLDER_SLOT_COUNT = 8
_BATCH_ATTRIBUTES = {field.name for field in dataclasses.fields(Batch)}


def make_batch(
    values: Float[np.ndarray, "G R C L"],
    token_masks: Mapping[str, Bool[np.ndarray, "G R T"]],
    bucket: Mapping[str, int],
    subject_indices: Int[np.ndarray, "G R"] | None = None,
    **features: Any,
) -> Batch:
    """Return a batch of host arrays, with each of `token_masks` packed to its length in `bucket`.

    `values` is NaN where missing. `subject_indices` defaults to zeros, and `features` holds the
    batch features and the random `keys` by name.
    """
    if subject_indices is None:
        subject_indices = np.zeros(values.shape[:2])
    tokens = {name: pack_tokens(mask, bucket[name]) for name, mask in token_masks.items()}
    observed = ~np.isnan(values)
    return _assemble_batch(values, observed, subject_indices.astype(np.int32), tokens, features)


def make_abstract_batch(
    objective: Objective,
    pack_count: int,
    rows_per_pack: int = 1,
    bucket: Mapping[str, Any] | None = None,
) -> Batch:
    """Return the shapes and dtypes of a batch for `objective`, for tracing.

    The batch has `pack_count` packs of `rows_per_pack` rows. `bucket` gives the packed length of
    each token set, which may be symbolic, and defaults to a small one.
    """
    grid = objective.encoder.grid
    bucket = bucket or dict.fromkeys(get_token_set_names(objective), _PLACEHOLDER_SLOT_COUNT)
    tokens = {}
    for name, slot_count in bucket.items():
        indices: Any = jax.ShapeDtypeStruct((pack_count, slot_count), np.int32)
        tokens[name] = TokenSet(indices, indices, rows_per_pack, grid.positions)

    def describe_rows(row_shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((pack_count, rows_per_pack, *row_shape), dtype)

    features = {"keys": describe_rows((), np.uint32)}
    for feature in get_batch_features(objective):
        row_shape = feature.get_row_shape(objective)
        features[feature.name] = jax.tree.map(lambda x: describe_rows(x.shape, x.dtype), row_shape)
    values = describe_rows((grid.channels, grid.samples), np.float32)
    observed = describe_rows((grid.channels, grid.samples), bool)
    return _assemble_batch(values, observed, describe_rows((), np.int32), tokens, features)


def _assemble_batch(
    values: Any, observed: Any, subject: Any, tokens: dict[str, TokenSet], features: dict[str, Any]
) -> Batch:
    attributes = {name: x for name, x in features.items() if name in _BATCH_ATTRIBUTES}
    extra_features = {name: x for name, x in features.items() if name not in attributes}
    return Batch(values, observed, subject, tokens, features=extra_features, **attributes)


def get_token_set_names(objective: Objective) -> list[str]:
    """Return the names of the token sets that `objective` selects."""
    observed = np.ones((1, objective.encoder.grid.positions), bool)
    return list(objective.select(observed, np.zeros(1, np.uint64)))


def compute_bucket_sizes(
    sample: TokenMasks, rows_per_pack: int, view_count: int
) -> list[dict[str, int]]:
    """Return packed sequence lengths in ascending order, from the token counts in `sample`.

    Each bucket maps a token set's name to a length for `rows_per_pack` rows, of which `view_count`
    belong to one example. The last bucket cannot overflow. Each bucket that is used compiles once,
    but a pack's total varies much less than a row's count, so one serves nearly every step.
    """
    examples_per_pack = rows_per_pack / view_count
    max_length = rows_per_pack * sample.observed.shape[1]
    pack_means = {}
    pack_stds = {}
    for name, row_counts in sample.count_tokens().items():
        example_counts = row_counts.reshape(-1, view_count).sum(1)
        pack_means[name] = example_counts.mean() * examples_per_pack
        pack_stds[name] = example_counts.std() * examples_per_pack**0.5

    def make_bucket(std_count: float, scale: float = 1) -> dict[str, int]:
        return {
            name: min(max_length, _round_up_length((mean + std_count * pack_stds[name]) * scale))
            for name, mean in pack_means.items()
        }

    # If pack totals were normal, the tight buckets would hold about 73% and 99% of them.
    tight_buckets = [make_bucket(std_count=0.6), make_bucket(std_count=2.2)]
    safe_bucket = make_bucket(std_count=4)
    overflow_buckets = [make_bucket(std_count=8, scale=1.25), dict.fromkeys(pack_means, max_length)]
    if 2 * max(pack_stds.values()) <= _MIN_SAVING_FOR_TIGHT_BUCKETS:
        return [safe_bucket, *overflow_buckets]
    return [*tight_buckets, safe_bucket, *overflow_buckets]


def _round_up_length(length: float) -> int:
    """Round up by at most a sixteenth, so that similar datasets share compiled programs."""
    multiple = max(_MIN_BUCKET_MULTIPLE, 2 ** (int(math.log2(length + 1)) - 4))
    return multiple * max(1, math.ceil(length / multiple))


class HostBatch(NamedTuple):
    """This host's rows of a batch, masked and grouped by pack, before a bucket is chosen."""

    values: Float[np.ndarray, "G R C L"]
    subject_indices: Int[np.ndarray, "G R"]
    token_masks: dict[str, Bool[np.ndarray, "G R T"]]
    token_counts: dict[str, Int[np.ndarray, "G R"]]
    """The size of each token set, and of `OBSERVED_TOKENS`."""
    features: dict[str, Any]
    """The batch features and the random `keys`, by name."""


@dataclasses.dataclass(frozen=True)
class BatchPacker:
    """Turns this host's segments into its shards of a global `Batch`."""

    objective: Objective
    signal: NormalizedDataset
    mesh: Mesh
    pack_count: int
    """The number of packs in a global batch."""
    bucket_sizes: list[dict[str, int]]
    feature_readers: Mapping[str, FeatureReader]

    def get_local_indices(self, global_count: int) -> Int[np.ndarray, " n"]:
        """Return which of a batch's `global_count` rows or examples this host holds."""
        indices_by_pack = np.arange(global_count).reshape(self.pack_count, -1)
        return indices_by_pack[get_local_pack_indices(self.mesh, self.pack_count)].ravel()

    def make_host_batch(
        self, indices: BatchIndices, values: Float[np.ndarray, "n C L"]
    ) -> HostBatch:
        """Draw the masks and read the features of the local `indices`, whose signal is `values`."""
        observed = self.objective.encoder.grid.compute_token_mask(values)
        token_masks = self.objective.select(observed, indices.random_keys)
        token_masks = self.objective.narrow(token_masks, values)
        token_counts = {name: mask.sum(1, np.int32) for name, mask in token_masks.items()}
        token_counts[OBSERVED_TOKENS] = observed.sum(1, np.int32)

        features = {name: read(indices) for name, read in self.feature_readers.items()}
        features["keys"] = (fold_in(indices.random_keys, 0) >> np.uint64(32)).astype(np.uint32)
        subject_indices = self.signal.dataset.get_subject_indices(indices.segment_indices)

        rows = HostBatch(values, subject_indices, token_masks, token_counts, features)
        local_pack_count = len(get_local_pack_indices(self.mesh, self.pack_count))
        return jax.tree.map(lambda x: x.reshape(local_pack_count, -1, *x.shape[1:]), rows)

    def pack_batch(
        self,
        host_batch: HostBatch,
        global_counts: Mapping[str, Int[np.ndarray, "G R"]],
        min_bucket_index: int = 0,
    ) -> Batch:
        """Pack `host_batch` and move it to the devices.

        The bucket is the first from `min_bucket_index` that holds `global_counts`, the token
        counts of all hosts. So every host chooses the same one.
        """
        bucket = next(
            bucket
            for bucket in self.bucket_sizes[min_bucket_index:]
            if all(global_counts[name].sum(1).max() <= length for name, length in bucket.items())
        )
        batch = make_batch(
            host_batch.values,
            host_batch.token_masks,
            bucket,
            host_batch.subject_indices,
            **host_batch.features,
        )
        return shard_batch(self.mesh, batch, self.pack_count)

    def all_gather(self, tree: Any) -> Any:
        """Start to gather `tree` from all hosts along its first axis, the pack. Does not block."""
        if not self.mesh.is_multi_process:
            return tree
        return _get_replicate_function(self.mesh)(shard_batch(self.mesh, tree, self.pack_count))


@functools.cache
def _get_replicate_function(mesh: Mesh) -> Any:
    return jax.jit(lambda tree: tree, out_shardings=get_replicated_sharding(mesh))
