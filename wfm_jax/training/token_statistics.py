"""Estimate token counts from a dataset's index, without reading its records where possible."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from wfm_jax.core.hashing import fold_in
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.data.samplers import VIEW_COUNTS, BatchIndices, SegmentSubset, sample_eval_batch
from wfm_jax.models.patches import PatchGrid
from wfm_jax.objectives.base import Objective

_SAMPLED_POSITIONS = 2**20
_MIN_SAMPLED_EXAMPLES = 256
_SAMPLED_EXAMPLES_WITH_VALUES = 128
_MAX_SAMPLES_PER_READ = 2**24
_MAX_COUNTED_SEGMENTS = 2**18


class TokenMasks(NamedTuple):
    """The tokens of some rows: those that are observed, and each set that an objective selects."""

    observed: Bool[np.ndarray, "B T"]
    selected: dict[str, Bool[np.ndarray, "B T"]]

    def count_tokens(self) -> dict[str, Int[np.ndarray, " B"]]:
        """Return the number of tokens of each row in each selected set."""
        return {name: mask.sum(1) for name, mask in self.selected.items()}


def select_token_masks(
    objective: Objective, signal: NormalizedDataset, indices: BatchIndices
) -> TokenMasks:
    """Return the masks that `objective` draws for the segments of `signal` at `indices`.

    Records are read only if the objective narrows its masks by their values.
    """
    grid = objective.encoder.grid
    observed = _get_observed_mask(grid, signal, indices.segment_indices)
    selected = objective.select(observed, indices.random_keys)
    if not objective.narrows:
        return TokenMasks(observed, selected)

    chunk_size = max(1, _MAX_SAMPLES_PER_READ // (grid.channels * grid.samples))
    chunks = []
    for start in range(0, len(observed), chunk_size):
        rows = slice(start, start + chunk_size)
        masks = {name: mask[rows] for name, mask in selected.items()}
        chunks.append(objective.narrow(masks, signal.read_segments(indices.segment_indices[rows])))
    narrowed = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in selected}
    return TokenMasks(observed, narrowed)


def sample_token_masks(
    objective: Objective, signal: NormalizedDataset, segments: SegmentSubset
) -> TokenMasks:
    """Return the masks of `objective` on an evenly spaced sample of `segments` of `signal`."""
    if objective.narrows:
        example_count = _SAMPLED_EXAMPLES_WITH_VALUES
    else:
        example_count = _get_sample_size(objective.encoder.grid)
    segment_indices = sample_eval_batch(segments, objective.sampler, example_count).segment_indices
    # A small cohort is repeated, with new masks.
    segment_indices = np.resize(segment_indices, example_count * VIEW_COUNTS[objective.sampler])
    random_keys = fold_in(0, np.arange(len(segment_indices)))
    return select_token_masks(objective, signal, BatchIndices(segment_indices, random_keys))


def count_unique_tokens(grid: PatchGrid, signal: NormalizedDataset, segments: SegmentSubset) -> int:
    """Return the observed tokens on `grid` in `segments`: exact up to 2^18 segments of `signal`."""
    sampled = sample_eval_batch(segments, "single", _MAX_COUNTED_SEGMENTS).segment_indices
    chunks = np.array_split(sampled, math.ceil(len(sampled) / _get_sample_size(grid)))
    token_count = sum(_get_observed_mask(grid, signal, chunk).sum() for chunk in chunks)
    return round(token_count * len(segments) / len(sampled))


def _get_sample_size(grid: PatchGrid) -> int:
    return max(_MIN_SAMPLED_EXAMPLES, _SAMPLED_POSITIONS // max(256, grid.positions))


def _get_observed_mask(
    grid: PatchGrid, signal: NormalizedDataset, segment_indices: Int[np.ndarray, " B"]
) -> Bool[np.ndarray, "B T"]:
    sample_counts = signal.count_observed_samples(segment_indices, grid.patch)
    return grid.compute_token_mask_from_counts(sample_counts)
