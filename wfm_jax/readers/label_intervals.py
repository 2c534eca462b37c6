"""Converts timestamped labels to the intervals in which each value applies."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.readers.recording import GAP_STEPS, estimate_regular_period, estimate_sample_period

_OPEN_ENDED_DURATION_S = 20.0 * 365 * SECONDS_PER_DAY


def compute_label_intervals(
    times_s: Float[np.ndarray, " N"],
    columns: Mapping[str, Shaped[np.ndarray, " N"]],
    rows_are_samples: bool = False,
) -> pd.DataFrame:
    """Run-length encode label columns as time intervals.

    A label applies until the next row, and the last label applies for 20 years. If the rows are
    samples or are evenly spaced, a label ends one sample period after the last row, and one sample
    period after any row that precedes a gap.

    Args:
        times_s: The time of each row in seconds, in ascending order.
        columns: The value in each row, by label name. A missing value gives no interval.
        rows_are_samples: Whether the rows are sensor samples, even if they are unevenly spaced.

    Returns:
        A frame with the columns `start`, `end`, `name` and `value`.
    """
    intervals_s = np.diff(times_s)
    period_s = estimate_sample_period(intervals_s)
    ends_s = np.append(times_s[1:], times_s[-1] + _OPEN_ENDED_DURATION_S)
    if rows_are_samples or estimate_regular_period(intervals_s, min_count=2):
        ends_s = np.where(ends_s - times_s > GAP_STEPS * period_s, times_s + period_s, ends_s)
    # Rows with the same timestamp all end where the last of them ends.
    ends_s = ends_s[np.searchsorted(times_s, times_s, "right") - 1]
    follows_gap = times_s[1:] > ends_s[:-1]

    frames = []
    for name, values in columns.items():
        codes, _ = pd.factorize(values)
        first_rows = np.flatnonzero(np.r_[True, (codes[1:] != codes[:-1]) | follows_gap])
        last_rows = np.r_[first_rows[1:], len(codes)] - 1
        frame = pd.DataFrame(
            {
                "start": times_s[first_rows],
                "end": ends_s[last_rows],
                "name": name,
                "value": values[first_rows],
            }
        )
        frames.append(frame[codes[first_rows] >= 0])
    return pd.concat(frames)
