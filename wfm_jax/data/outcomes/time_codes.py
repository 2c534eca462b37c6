"""Integer codes that reduce follow-up times and event flags to their ranks, in NumPy."""

import numpy as np
from jaxtyping import Bool, Float, Int


def compute_time_codes(
    time: Float[np.ndarray, " N"], event: Bool[np.ndarray, " N"]
) -> Int[np.ndarray, " N"]:
    """Return one integer per subject that holds all that a rank statistic needs of one outcome.

    An `event` at the g-th distinct event `time` has the code 2g - 1, and a censoring from that time
    until the next event time has the code 2g. Subjects in no risk set, including those whose `time`
    is NaN, have the code 0.
    """
    has_time = ~np.isnan(time)
    event = event & has_time
    filled_time = np.where(has_time, time, -np.inf)  # NaN would disable NumPy's vectorized sort.
    order = filled_time.argsort()
    level_starts = np.searchsorted(filled_time[order], np.unique(time[event]))
    level_sizes = np.diff(np.r_[0, level_starts, len(time)])
    codes = np.empty(len(time), np.int32)
    codes[order] = np.repeat(2 * np.arange(len(level_sizes)), level_sizes)
    return codes - event


def rank_outcomes(
    time: Float[np.ndarray, "N K"], event: Bool[np.ndarray, "N K"]
) -> tuple[Float[np.ndarray, "N K"], int]:
    """Return the `targets` and `levels` arguments of `compute_cox_loss` for K outcomes.

    The targets are the time codes of each column of `time` and `event`. Both results stay valid for
    any subset of the rows, so a batch needs no sorting.
    """
    targets = np.empty(time.shape, np.float32)
    for outcome in range(time.shape[1]):
        targets[:, outcome] = compute_time_codes(
            np.ascontiguousarray(time[:, outcome]), event[:, outcome].astype(bool)
        )
    level_count = int(targets.max(initial=0) + 1) // 2 + 1
    return targets, level_count
