"""Batch sampling: a step's segments are a pure function of the subset, the seed and the step.

Resumed runs depend on these exact permutations and hash salts.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, UInt64

from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.hashing import fold_in, hash64

VIEW_COUNTS = {"single": 1, "pair": 2}
"""Segments in one example, by sampler name."""
MAX_FULL_SHUFFLE_SEGMENTS = 2**22
"""A larger subset is shuffled in blocks, which limits the requests to remote storage."""
BLOCK_SIZE = 16
"""Consecutive segments in one block."""
_BLOCKS_PER_ROUND = 4
STEPS_PER_ROUND = _BLOCKS_PER_ROUND * BLOCK_SIZE
"""Steps in which each batch position consumes four interleaved blocks."""
_MIXTURE_PERIOD = 10_007
_EVAL_RUN_COUNT = 64


class BatchIndices(NamedTuple):
    """The segments of a batch, before any record is read. An example's views are adjacent.

    Attributes:
        segment_indices: Index of each segment in the dataset.
        random_keys: Key of each segment's random choices, such as its mask.
    """

    segment_indices: Int[np.ndarray, " B"]
    random_keys: UInt64[np.ndarray, " B"]


class MixtureSchedule(NamedTuple):
    """A periodic order that interleaves the members of a mixture in proportion to their weights.

    Attributes:
        offsets: Position in the subset of each member's first segment, then the subset's size.
        slot_counts: Slots of each member in one period.
        slot_members: Member that each slot samples from.
        slot_ranks: Rank of each slot among its member's slots in the period.
    """

    offsets: Int[np.ndarray, " members+1"]
    slot_counts: Int[np.ndarray, " members"]
    slot_members: Int[np.ndarray, " period"]
    slot_ranks: Int[np.ndarray, " period"]

    @classmethod
    def from_weights(
        cls, offsets: Int[np.ndarray, " members+1"], weights: Float[np.ndarray, " members"]
    ) -> MixtureSchedule:
        """Return a schedule for the members at `offsets`, evenly spaced by their `weights`."""
        period = _MIXTURE_PERIOD if len(weights) > 1 else 1
        slot_counts = np.maximum(1, np.round(period * weights / weights.sum())).astype(int)
        members = np.arange(len(slot_counts)).repeat(slot_counts)
        ranks = np.concatenate([np.arange(count) for count in slot_counts])
        order = np.argsort((ranks + 0.5) / slot_counts[members], kind="stable")
        return cls(offsets, slot_counts, members[order], ranks[order])


@dataclass(frozen=True, eq=False)
class SegmentSubset:
    """The leading segments of some subjects, addressed by position without being listed.

    Attributes:
        first_segment_indices: Index in the dataset of each subject's first segment.
        segment_counts: Number of each subject's segments that are in the subset.
        member_indices: In a mixture, the dataset that each subject belongs to.
        member_weights: In a mixture, the weight of that dataset.
    """

    first_segment_indices: Int[np.ndarray, " S"]
    segment_counts: Int[np.ndarray, " S"]
    member_indices: Int[np.ndarray, " S"] | None = None
    member_weights: Float[np.ndarray, " S"] | None = None

    @classmethod
    def from_subjects(
        cls, subjects: pd.DataFrame, subject_indices: np.ndarray, max_segments: int = 0
    ) -> SegmentSubset:
        """Select `subject_indices` of `subjects`, with up to `max_segments` each (0 for all)."""
        selected = subjects.iloc[np.sort(subject_indices)]
        is_mixture = "member" in selected
        return cls(
            first_segment_indices=selected["first_row"].to_numpy(),
            segment_counts=selected["rows"].to_numpy().clip(max=max_segments or None),
            member_indices=selected["member"].to_numpy() if is_mixture else None,
            member_weights=selected["weight"].to_numpy() if is_mixture else None,
        )

    @functools.cached_property
    def _stop_positions(self) -> Int[np.ndarray, " S"]:
        return np.cumsum(self.segment_counts)

    def __len__(self) -> int:
        return int(self._stop_positions[-1]) if len(self.segment_counts) else 0

    def filter_for_sampler(self, sampler: str) -> SegmentSubset:
        """Return the subset of subjects that have enough segments for one example of `sampler`."""
        if sampler not in VIEW_COUNTS:
            raise make_unknown_name_error("sampler", sampler, VIEW_COUNTS)
        view_count = VIEW_COUNTS[sampler]
        is_eligible = self.segment_counts >= view_count
        if is_eligible.sum() < view_count:
            raise InputError(
                f'sampler="{sampler}" requires {view_count} training and {view_count} validation '
                f"subjects with at least {view_count} segments each, but one of the two sets has "
                f"{is_eligible.sum()}. Add data, or use another objective."
            )
        return SegmentSubset(
            self.first_segment_indices[is_eligible],
            self.segment_counts[is_eligible],
            None if self.member_indices is None else self.member_indices[is_eligible],
            None if self.member_weights is None else self.member_weights[is_eligible],
        )

    @functools.cached_property
    def mixture_schedule(self) -> MixtureSchedule:
        """The order in which members are sampled. A single dataset is a mixture of one."""
        if self.member_indices is None or self.member_weights is None:
            return MixtureSchedule.from_weights(np.array([0, len(self)]), np.ones(1))
        first_subjects = np.flatnonzero(np.diff(self.member_indices, prepend=-1))
        start_positions = self._stop_positions - self.segment_counts
        offsets = np.append(start_positions[first_subjects], len(self))
        return MixtureSchedule.from_weights(offsets, self.member_weights[first_subjects])

    def get_segment_indices(
        self, positions: Int[np.ndarray, " N"], pair_keys: UInt64[np.ndarray, " N"] | None = None
    ) -> Int[np.ndarray, "N views"]:
        """Convert `positions` in the subset to segment indices in the dataset.

        With the random `pair_keys`, a second column has another segment of the same subject.
        """
        subjects = np.searchsorted(self._stop_positions, positions, "right")
        counts = self.segment_counts[subjects]
        offsets = positions - self._stop_positions[subjects] + counts
        views = [offsets]
        if pair_keys is not None:
            shifts = 1 + (fold_in(pair_keys, 2) % (counts - 1).astype(np.uint64)).astype(np.int64)
            views.append((offsets + shifts) % counts)
        return self.first_segment_indices[subjects][:, None] + np.stack(views, 1)


def sample_train_batch(
    subset: SegmentSubset,
    sampler: str,
    seed: int,
    batch_size: int,
    step: int,
    example_indices: np.ndarray | None = None,
) -> BatchIndices:
    """Return the shuffled batch of one step. Each epoch of a dataset visits every segment once.

    Args:
        subset: Segments to sample from.
        sampler: A key of `VIEW_COUNTS`.
        seed: Seed of the run.
        batch_size: Examples in the global batch.
        step: Training step, from 0.
        example_indices: The examples of the global batch to return, by default all of them. The
            cost is proportional to their number.
    """
    if example_indices is None:
        example_indices = np.arange(batch_size)
    # Positions in the infinite sequence of training examples.
    stream_positions = step * batch_size + example_indices
    random_keys = fold_in(hash64("rows", seed), stream_positions)
    block_size = 1
    if len(subset) > MAX_FULL_SHUFFLE_SEGMENTS:
        block_size = BLOCK_SIZE
        round_index, step_in_round = divmod(step, STEPS_PER_ROUND)
        offset_in_block, block_in_round = divmod(step_in_round, _BLOCKS_PER_ROUND)
        round_starts = (round_index * batch_size + example_indices) * STEPS_PER_ROUND
        stream_positions = round_starts + block_in_round * BLOCK_SIZE + offset_in_block

    # Each block of the sequence goes to one member, which has a sequence and epochs of its own.
    schedule = subset.mixture_schedule
    periods, slots = np.divmod(stream_positions // block_size, len(schedule.slot_members))
    members = schedule.slot_members[slots]
    member_blocks = periods * schedule.slot_counts[members] + schedule.slot_ranks[slots]
    member_positions = member_blocks * block_size + stream_positions % block_size
    member_sizes = np.diff(schedule.offsets)
    epochs, epoch_positions = np.divmod(member_positions, member_sizes[members])

    positions = schedule.offsets[members]
    for member, epoch in set(zip(members.tolist(), epochs.tolist(), strict=True)):
        in_epoch = (members == member) & (epochs == epoch)
        block_count = int(member_sizes[member]) // block_size
        permutation = _get_block_permutation(block_count, hash64("order", seed, epoch))
        blocks, offsets = np.divmod(epoch_positions[in_epoch], block_size)
        positions[in_epoch] += permutation[blocks] * block_size + offsets

    pair_keys = random_keys
    if block_size > 1:
        # One key per block makes its partners a block too, so pairs only double the requests.
        pair_keys = fold_in(fold_in(hash64("hops", seed), epochs), positions // block_size)
    return _make_batch_indices(subset, sampler, positions, random_keys, pair_keys)


def sample_eval_batch(subset: SegmentSubset, sampler: str, max_examples: int) -> BatchIndices:
    """Return up to `max_examples` examples of `sampler`, evenly spaced over `subset`.

    Their keys depend on neither the seed nor the batch size. From a large subset they form 64
    consecutive runs, so that few row groups of the index are read.
    """
    count = min(max_examples, len(subset))
    run_length = -(-count // _EVAL_RUN_COUNT) if len(subset) > MAX_FULL_SHUFFLE_SEGMENTS else 1
    offsets = np.arange(count) % run_length
    positions = (np.arange(count) - offsets) * len(subset) // count + offsets
    random_keys = fold_in(hash64("validation"), positions)
    return _make_batch_indices(subset, sampler, positions, random_keys, random_keys)


def _make_batch_indices(
    subset: SegmentSubset,
    sampler: str,
    positions: Int[np.ndarray, " N"],
    random_keys: UInt64[np.ndarray, " N"],
    pair_keys: UInt64[np.ndarray, " N"],
) -> BatchIndices:
    indices = subset.get_segment_indices(positions, pair_keys if sampler == "pair" else None)
    view_keys = fold_in(random_keys[:, None], np.arange(indices.shape[1]))
    return BatchIndices(indices.ravel(), view_keys.ravel())


@functools.lru_cache(maxsize=16)
def _get_block_permutation(block_count: int, key: int) -> Int[np.ndarray, " blocks+1"]:
    """Return a permutation of the full blocks, followed by the index of the partial last one."""
    permutation = np.argsort(fold_in(hash64("window", key), np.arange(block_count)))
    return np.append(permutation, block_count)
