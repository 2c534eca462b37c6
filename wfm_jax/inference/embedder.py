"""Embedding of normalized segments, and iteration over the features of a whole dataset."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from wfm_jax.core.allocator import retain_freed_memory
from wfm_jax.core.errors import InputError
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.core.schema import RunConfig
from wfm_jax.core.thread_pool import map_in_threads
from wfm_jax.data.model_inputs import InputSpec, NormalizedDataset
from wfm_jax.data.prefetch import prefetch_batches
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.models.encoder import Batch, Encoder, TokenEncoder
from wfm_jax.models.packing import TokenSet, scatter_tokens
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.positions import compute_calendar_phases
from wfm_jax.models.route import Route
from wfm_jax.objectives.base import Tree, get_encoder_variables
from wfm_jax.training.build import build_encoder
from wfm_jax.training.devices.compilation import jit_for_platform
from wfm_jax.training.devices.kernels import select_kernels
from wfm_jax.training.devices.sharding import (
    DATA_PARALLEL,
    count_batch_shards,
    get_platform,
    get_replicated_sharding,
    is_single_cpu,
    make_mesh,
    shard_batch,
)
from wfm_jax.training.packing import make_batch
from wfm_jax.training.run import Run

ROW_LEVELS = ("subject", "segment", "patch")
"""The values of `--per`: what one row of features describes."""

_PACKED_LENGTH = 4096  # tokens
_BUFFER_REUSE_PACKED_LENGTH = 1024  # for encoders with large temporary buffers, on a CPU
_DENSE_PACK_SAMPLES = 2**19
_CPU_DENSE_PACK_SAMPLES = 40_000  # few enough segments to stay in the CPU cache
_CHUNK_SAMPLES = 2**22  # read at a time by each host

type FeatureChunks = Iterator[tuple[Int[np.ndarray, " B"], Float[np.ndarray, "B E"]]]
"""Pairs of segment indices and the features of those segments."""
type PackFunction = Callable[[Tree, Batch], Array]
"""Maps variables and a batch to outputs with the leading axes [packs, segments]."""


def compute_clock_inputs(
    start_times: Float[np.ndarray, "B 2"] | None, segment_count: int, segment_seconds: float | None
) -> np.ndarray | None:
    """Return `Batch.clock` for `segment_count` segments, or None if `segment_seconds` is None.

    Without `start_times`, every segment starts at midnight of an unknown date.
    """
    if not segment_seconds:
        return None
    if start_times is None:
        start_times = np.zeros((segment_count, 2))
    return compute_calendar_phases(start_times, segment_seconds)


def get_patch_grid(run: Run) -> PatchGrid:
    """Return the patch grid of `run`, or raise InputError if it has no per-patch outputs."""
    encoder = build_encoder(run.config, run.inputs, Route())
    if not isinstance(encoder, TokenEncoder):
        raise InputError(f"{run.path} gives no output for each patch. Use --per segment.")
    return encoder.grid


def _average_tokens_by_column(
    outputs: Float[Array, "G N D"], tokens: TokenSet, column_count: int
) -> Float[Array, "G R columns D"]:
    """Average the `outputs` of the `tokens` in each time column. An empty column is NaN."""
    columns = dataclasses.replace(tokens, position=tokens.position % column_count)

    def sum_by_column(values: Array) -> Array:
        zeros = jnp.zeros((len(values), tokens.row_count, column_count, values.shape[-1]))
        return scatter_tokens(zeros, columns, values.astype("float32"))

    return sum_by_column(outputs) / sum_by_column(tokens.valid_mask[..., None])


@functools.lru_cache(maxsize=16)
def _compile_embedding_function(encoder: Encoder, mesh: Mesh, per_patch: bool) -> PackFunction:
    def embed_packs(variables: Tree, batch: Batch) -> Array:
        tokens = batch.tokens["observed"]
        encoded: Any = encoder.apply(variables, batch, tokens)
        if not per_patch:
            return encoded.pooled
        if encoded.tokens is None:
            return encoded.pooled[:, :, None]
        return _average_tokens_by_column(encoded.tokens, tokens, encoder.grid.columns)

    return jit_for_platform(mesh, embed_packs, out_shardings=get_replicated_sharding(mesh))


def _gather_from_hosts(array: Any) -> Any:
    """Return all of `array` on this host, if it is sharded across hosts."""
    if getattr(array, "is_fully_addressable", True):
        return array
    return process_allgather(array, tiled=True)


class Embedder:
    """Applies an encoder to normalized segments.

    Segments are packed in order into packs of one fixed shape, so no input causes a recompilation.

    Args:
        encoder: The encoder, which determines the patch grid and the shape of a pack.
        variables: The variables of `encoder`, or of `pack_function`, replicated on `mesh`.
        mesh: The devices to run on.
        segment_seconds: The duration of a segment.
        pack_function: Replaces the pooled embedding as the output for each segment.
    """

    def __init__(
        self,
        encoder: Encoder,
        variables: Tree,
        mesh: Mesh,
        segment_seconds: float,
        pack_function: PackFunction | None = None,
    ) -> None:
        self._encoder = encoder
        self._variables = variables
        self._mesh = mesh
        self._pack_function = pack_function
        self._clock_seconds = segment_seconds if encoder.reads_clock else None
        is_cpu = get_platform(mesh) == "cpu"
        self._reuses_buffers = encoder.needs_buffer_reuse and is_cpu
        # Small convolutions, scans and attention tiles leave cores idle, so packs run in threads.
        self._uses_threads = is_single_cpu(mesh)

        grid = encoder.grid
        if encoder.is_dense:
            pack_samples = _CPU_DENSE_PACK_SAMPLES if is_cpu else _DENSE_PACK_SAMPLES
            self._segments_per_pack = max(1, pack_samples // grid.samples)
            self._packed_length = self._segments_per_pack * grid.positions
        else:
            min_length = _BUFFER_REUSE_PACKED_LENGTH if self._reuses_buffers else _PACKED_LENGTH
            self._packed_length = max(min_length, 2 * grid.positions)
            self._segments_per_pack = 2 * self._packed_length // grid.positions

    @classmethod
    def from_run(cls, run: Run, trained: bool = True) -> Embedder:
        """Build the embedder of `run`, with its initial weights unless `trained`."""
        return cls.from_variables(run.config, run.inputs, run.load_variables(trained))

    @classmethod
    def from_variables(cls, config: RunConfig, input_spec: InputSpec, variables: Tree) -> Embedder:
        """Build the encoder of `config` for `input_spec`, from an objective's `variables`.

        It uses only this host's devices, because hosts divide the segments among themselves.
        """
        variables = jax.tree.map(_gather_from_hosts, get_encoder_variables(variables))
        mesh = make_mesh(DATA_PARALLEL, jax.local_devices())
        encoder = build_encoder(config, input_spec, select_kernels(mesh, config.train.dtype))
        variables = jax.device_put(jax.device_get(variables), get_replicated_sharding(mesh))
        return cls(encoder, variables, mesh, input_spec.preprocessing.seconds)

    def __call__(
        self,
        values: Float[np.ndarray, "B C L"],
        start_times: Float[np.ndarray, "B 2"] | None = None,
    ) -> Float[np.ndarray, "B E"]:
        """Return the embedding of each segment, or NaN for a segment that has no token.

        `values` is normalized, with NaN for missing samples. `start_times` is as
        `NormalizedDataset.get_start_times` returns it.
        """
        function = self._pack_function
        if function is None:
            function = self._get_embedding_function(per_patch=False)
        return self._apply_to_packs(function, values, start_times)

    def embed_patches(
        self,
        values: Float[np.ndarray, "B C L"],
        start_times: Float[np.ndarray, "B 2"] | None = None,
    ) -> Float[np.ndarray, "B columns D"]:
        """Return the mean token output in each time column of `values`, or NaN if it has no token.

        An encoder without token outputs has one column. `start_times` is as for `__call__`.
        """
        function = self._get_embedding_function(per_patch=True)
        return self._apply_to_packs(function, values, start_times)

    def iterate_embeddings(
        self,
        normalized_dataset: NormalizedDataset,
        segment_indices: Int[np.ndarray, " N"] | None = None,
        removed_mask: Bool[np.ndarray, "C L"] | bool = False,
        per_patch: bool = False,
    ) -> FeatureChunks:
        """Embed the segments of a dataset, one chunk at a time.

        Args:
            normalized_dataset: The segments.
            segment_indices: The segments to embed, in order. Defaults to all.
            removed_mask: The samples to treat as missing in every segment.
            per_patch: Whether to yield the outputs of `embed_patches`.

        Returns:
            An iterator of segment indices and their embeddings.
        """

        def read_chunk(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
            values = normalized_dataset.read_segments(indices)
            if np.any(removed_mask):
                values = np.where(removed_mask, np.nan, values)
            if not self._clock_seconds:
                return values, None
            return values, normalized_dataset.get_start_times(indices)

        def embed_chunk(chunk: tuple[np.ndarray, np.ndarray | None]) -> np.ndarray:
            return self.embed_patches(*chunk) if per_patch else self(*chunk)

        return iterate_feature_chunks(
            normalized_dataset.dataset, read_chunk, embed_chunk, segment_indices
        )

    def _get_embedding_function(self, per_patch: bool) -> PackFunction:
        encoder = cast("Hashable", self._encoder)  # Flax's stubs omit that modules are hashable
        return _compile_embedding_function(encoder, self._mesh, per_patch)

    def _apply_to_packs(
        self, function: PackFunction, values: np.ndarray, start_times: np.ndarray | None
    ) -> np.ndarray:
        """Pack `values`, apply `function` to one pack per shard at a time, and unpack."""
        clock = compute_clock_inputs(start_times, len(values), self._clock_seconds)
        token_mask = self._encoder.grid.compute_token_mask(values)
        shard_count = count_batch_shards(self._mesh)
        batches = self._assign_packs(token_mask.sum(1), shard_count)

        def apply_to_batch(indices: Int[np.ndarray, "G R"]) -> Any:
            batch = make_batch(
                values[indices],
                {"observed": token_mask[indices] & (indices >= 0)[..., None]},
                {"observed": self._packed_length},
                clock=None if clock is None else clock[indices],
            )
            outputs = function(self._variables, shard_batch(self._mesh, batch, shard_count))
            return np.asarray(outputs) if self._uses_threads else outputs

        with retain_freed_memory(self._reuses_buffers):
            batch_outputs = list(map_in_threads(apply_to_batch, batches, self._uses_threads))
        is_segment = batches.reshape(-1, self._segments_per_pack) >= 0
        outputs = np.concatenate(jax.device_get(batch_outputs))[is_segment]
        outputs[~token_mask.any(1)] = np.nan
        return outputs

    def _assign_packs(
        self, token_counts: Int[np.ndarray, " B"], shard_count: int
    ) -> Int[np.ndarray, "batches G R"]:
        """Fill packs greedily with consecutive segments. Returns their indices, padded with -1."""
        token_ends = np.cumsum(token_counts)
        packs = []
        start = 0
        while start < len(token_counts):
            token_limit = token_ends[start] - token_counts[start] + self._packed_length
            stop_by_tokens = int(np.searchsorted(token_ends, token_limit, "right"))
            stop = min(start + self._segments_per_pack, stop_by_tokens)
            packs.append(range(start, stop))
            start = stop

        batch_count = -(-len(packs) // shard_count)
        indices = np.full((batch_count * shard_count, self._segments_per_pack), -1)
        for pack_index, pack in enumerate(packs):
            indices[pack_index, : len(pack)] = pack
        return indices.reshape(batch_count, shard_count, self._segments_per_pack)


def iterate_feature_chunks(
    dataset: SegmentSource,
    read_chunk: Callable[[np.ndarray], Any],
    compute_features: Callable[[Any], Float[np.ndarray, "B E"]],
    segment_indices: Int[np.ndarray, " N"] | None = None,
) -> FeatureChunks:
    """Compute the features of a dataset's segments, in order and in bounded memory.

    Each host reads its own part of every chunk, and the features are gathered on all hosts.

    Args:
        dataset: Determines the number and the size of the segments.
        read_chunk: Reads the segments with the given indices. It runs ahead of the consumer.
        compute_features: Maps a result of `read_chunk` to one row per segment.
        segment_indices: The segments to process. Defaults to all.

    Yields:
        The segment indices of a chunk, and their features.
    """
    host_count = jax.process_count()
    segment_count = len(dataset if segment_indices is None else segment_indices)
    chunk_size = host_count * max(1, _CHUNK_SAMPLES // (dataset.shape[0] * dataset.shape[1]))
    chunk_count = -(-segment_count // chunk_size)

    def get_chunk_indices(chunk_index: int) -> np.ndarray:
        start = chunk_index * chunk_size
        offsets = np.arange(start, min(start + chunk_size, segment_count))
        return offsets if segment_indices is None else segment_indices[offsets]

    def read_local_part(chunk_index: int) -> Any:
        indices = get_chunk_indices(chunk_index)
        part_size = -(-len(indices) // host_count)  # `np.resize` repeats indices to fill the parts
        return read_chunk(np.resize(indices, (host_count, part_size))[jax.process_index()])

    with prefetch_batches(read_local_part, 0, chunk_count) as parts:
        progress = make_progress_bar(parts, total=chunk_count, desc="features")
        for chunk_index, part in enumerate(progress):
            indices = get_chunk_indices(chunk_index)
            features = compute_features(part)
            if host_count > 1:
                features = process_allgather(features, tiled=True)[: len(indices)]
            yield indices, features


def compute_subject_means(
    dataset: SegmentSource, chunks: FeatureChunks
) -> Float[np.ndarray, "S E"]:
    """Average the features in `chunks` over the segments of each subject of `dataset`.

    NaN features are skipped, and a subject with no others has a mean of NaN.
    """
    totals = np.zeros(())  # becomes [subjects, (sum, count), features] at the first chunk
    for segment_indices, features in chunks:
        if not totals.ndim:
            totals = np.zeros((len(dataset.subjects), 2, features.shape[1]))
        is_valid = ~np.isnan(features)
        increments = np.stack([np.where(is_valid, features, 0), is_valid], 1)
        np.add.at(totals, dataset.get_subject_indices(segment_indices), increments)
    sums, counts = totals.swapaxes(0, 1)
    return sums / np.where(counts > 0, counts, np.nan)
