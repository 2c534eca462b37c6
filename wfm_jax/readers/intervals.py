"""Operations on half-open intervals, represented as arrays of starts and ends."""

import numpy as np
from jaxtyping import Bool, Float, Int

Seconds = Float[np.ndarray, " N"]
SECONDS_PER_DAY = 86400

# These bound the output of `subtract_intervals`, which is quadratic in the worst case.
_MAX_PARTS_PER_INTERVAL = 8
_MAX_EXTRA_PARTS = 2**20


def find_true_runs(flags: Bool[np.ndarray, " N"]) -> Int[np.ndarray, "R 2"]:
    """Return the start index and the exclusive end index of each run of True in `flags`."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def subtract_intervals(
    starts: Seconds,
    ends: Seconds,
    cover_starts: Float[np.ndarray, " C"],
    cover_ends: Float[np.ndarray, " C"],
) -> tuple[Int[np.ndarray, " P"], Float[np.ndarray, " P"], Float[np.ndarray, " P"]]:
    """Find the parts of each interval that lie outside all the covering intervals.

    Args:
        starts: The start of each interval.
        ends: The end of each interval.
        cover_starts: The start of each interval to subtract. These may overlap and be unsorted.
        cover_ends: The end of each interval to subtract.

    Returns:
        For each remaining part: the index of its interval in `starts`, its start and its end.

    Raises:
        ValueError: If there would be far more parts than intervals.
    """
    order = np.argsort(cover_starts)
    gap_starts = np.append(-np.inf, np.maximum.accumulate(cover_ends[order]))
    gap_ends = np.append(cover_starts[order], np.inf)
    is_nonempty = gap_starts < gap_ends
    gap_starts = gap_starts[is_nonempty]
    gap_ends = gap_ends[is_nonempty]

    first_gaps = np.searchsorted(gap_ends, starts, side="right")
    part_counts = np.searchsorted(gap_starts, ends) - first_gaps
    max_part_count = _MAX_PARTS_PER_INTERVAL * (len(starts) + len(gap_starts)) + _MAX_EXTRA_PARTS
    if part_counts.sum() > max_part_count:
        raise ValueError("its records overlap far more than a device's do")

    interval_indices = np.repeat(np.arange(len(starts)), part_counts)
    first_parts = np.cumsum(part_counts) - part_counts
    gap_indices = (first_gaps - first_parts)[interval_indices] + np.arange(len(interval_indices))
    part_starts = np.maximum(starts[interval_indices], gap_starts[gap_indices])
    part_ends = np.minimum(ends[interval_indices], gap_ends[gap_indices])
    return interval_indices, part_starts, part_ends
