"""Harrell's C without an interval, under the rules of `concordance` but faster.

Unweighted counts fit in bit masks, so one lookup covers a block of 64 events. In this module,
`rank >> 6` is the block of a rank, and `rank & 63` is its offset in that block.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.evaluation.survival.array_ops import count_starts_up_to
from wfm_jax.evaluation.survival.concordance import count_higher_cases

_BLOCK_SIZE = 64
_BIT_AT = np.uint64(1) << np.arange(_BLOCK_SIZE, dtype=np.uint64)
_BITS_BELOW = _BIT_AT - np.uint64(1)
_QUERY_CHUNK_SIZE = 8192  # Small enough to stay in the CPU cache.


def compute_harrell_c(
    scores: Float[np.ndarray, " N"],
    time: Float[np.ndarray, " N"],
    event: Bool[np.ndarray, " N"],
    fold: Int[np.ndarray, " N"] | None = None,
) -> float:
    """Return Harrell's C, or NaN if no pair is comparable.

    It takes about 30 MB times (events in a fold / 100,000)^2 of memory.

    Args:
        scores: The risk score of each subject. A score that is not finite excludes the subject.
        time: The time of each subject's event or censoring.
        event: Whether that time is an event.
        fold: The fold of each subject, in any order. By default there is one.
    """
    included = np.isfinite(scores) & ~np.isnan(time)
    event = event.astype(bool)
    fold_masks = [included]
    if fold is not None:
        fold_masks = [included & (fold == fold_id) for fold_id in np.unique(fold)]
    concordant_count = 0.0
    pair_count = 0
    for rows in fold_masks:
        fold_concordant, fold_pairs = _count_pairs(scores[rows], time[rows], event[rows])
        concordant_count += fold_concordant
        pair_count += fold_pairs
    return concordant_count / pair_count if pair_count else np.nan


def _count_pairs(scores: np.ndarray, time: np.ndarray, event: np.ndarray) -> tuple[float, int]:
    """Return the numbers of concordant and of comparable pairs."""
    time_order = time.argsort()
    time = time.take(time_order)
    event = event.take(time_order)
    scores = scores.take(time_order)
    cases = np.flatnonzero(event)
    tie_start = np.searchsorted(time, time.take(cases))
    earlier_cases = count_starts_up_to(tie_start, len(time))
    earlier_cases[cases] = np.searchsorted(cases, tie_start)
    time_rank = np.empty(len(time), np.int32)
    time_rank[cases] = np.arange(len(cases))

    score_order = scores.argsort()[::-1]
    earlier_cases = earlier_cases.take(score_order)
    event = event.take(score_order)
    higher_cases, tied, higher_or_tied_cases = count_higher_cases(scores.take(score_order), event)
    table = _DominanceBitTable(time_rank.take(score_order[event]))
    tied_or_concordant = table.count_events(earlier_cases[tied], higher_or_tied_cases)
    tie_count = tied_or_concordant - table.count_events(earlier_cases[tied], higher_cases[tied])
    concordant_count = table.count_events(earlier_cases, higher_cases) + tie_count / 2
    return concordant_count, int(earlier_cases.sum())


class _DominanceBitTable:
    """Counts of events by time and score, from their `time_rank` in descending order of score."""

    def __init__(self, time_rank: Int[np.ndarray, " E"]) -> None:
        block_count = len(time_rank) // _BLOCK_SIZE + 1
        self._block_count = block_count
        score_rank = np.arange(len(time_rank))

        # Cell (t, s) has a bit for each event of score block s that precedes time block t.
        masks = np.zeros((block_count + 1, block_count), np.uint64)
        cells = ((time_rank >> 6) + 1) * block_count + (score_rank >> 6)
        np.add.at(masks.reshape(-1), cells, _BIT_AT[score_rank & 63])
        for row in range(block_count):
            masks[row + 1] |= masks[row]
        self._masks = masks

        # Cell (t, s) counts the events that precede both time block t and score block s.
        self._block_counts = np.zeros(masks.shape, np.int32)
        np.cumsum(np.bitwise_count(masks[:, :-1]), 1, np.int32, out=self._block_counts[:, 1:])

        # Cell (t, n) has a bit for each of the n events with the highest scores in time block t.
        block_dtype = np.min_scalar_type(block_count)  # NumPy sorts 16 bits or fewer by radix.
        by_time_block = time_rank[(time_rank >> 6).astype(block_dtype).argsort(kind="stable")]
        bits = np.zeros(block_count * _BLOCK_SIZE, np.uint64)
        bits[: len(time_rank)] = _BIT_AT[by_time_block & 63]
        self._top_score_masks = np.insert(bits.reshape(-1, _BLOCK_SIZE).cumsum(1), 0, 0, axis=1)

    def count_events(self, time_limits: np.ndarray, score_limits: np.ndarray) -> int:
        """Count the events that rank below both of a query's limits, summed over the queries."""
        total = 0
        for start in range(0, len(time_limits), _QUERY_CHUNK_SIZE):
            time_limit = time_limits[start : start + _QUERY_CHUNK_SIZE]
            score_limit = score_limits[start : start + _QUERY_CHUNK_SIZE]
            time_block = time_limit >> 6
            cell = time_block * self._block_count + (score_limit >> 6)
            score_mask = _BITS_BELOW.take(score_limit & 63)
            before_block = self._count_at_cells(cell, score_mask)
            through_block = self._count_at_cells(cell + self._block_count, score_mask)

            # Of the query's own time block, only the events before its time limit count.
            top_cell = time_block * (_BLOCK_SIZE + 1) + (through_block - before_block)
            within_block = self._top_score_masks.take(top_cell) & _BITS_BELOW.take(time_limit & 63)
            total += int(before_block.sum()) + int(np.bitwise_count(within_block).sum())
        return total

    def _count_at_cells(self, cell: np.ndarray, score_mask: np.ndarray) -> np.ndarray:
        return self._block_counts.take(cell) + np.bitwise_count(self._masks.take(cell) & score_mask)
