"""Breslow's baseline hazard, which converts scores to absolute risks."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from wfm_jax.data.outcomes.time_codes import compute_time_codes
from wfm_jax.evaluation.survival.array_ops import reverse_cumsum
from wfm_jax.evaluation.survival.likelihood import MIN_LOG_HAZARD

_MAX_LOG_CUMULATIVE_HAZARD = 10  # The risk is already 1 here, and the exponential stays finite.


def compute_log_baseline_hazard(
    scores: Float[np.ndarray, "N K"],
    time: Float[np.ndarray, "N K"],
    event: Bool[np.ndarray, "N K"],
    horizons: Sequence[float],
) -> Float[np.ndarray, "K H"]:
    """Return each outcome's log cumulative hazard at a score of zero, by each of `horizons`.

    It is estimated from the training subjects' `scores`, `time` and `event`. It is minus infinity
    before the first event, and NaN beyond the longest follow-up.
    """
    log_baseline = np.full((time.shape[1], len(horizons)), np.nan)
    horizon_times = np.asarray(horizons, np.result_type(time.dtype, np.float32))
    for k in range(time.shape[1]):
        rows = ~np.isnan(time[:, k]) & np.isfinite(scores[:, k])
        if rows.any():
            log_baseline[k] = _estimate_breslow(
                scores[rows, k].astype(float), time[rows, k], event[rows, k] > 0, horizon_times
            )
    return log_baseline


def _estimate_breslow(
    scores: np.ndarray, time: np.ndarray, event: np.ndarray, horizons: np.ndarray
) -> Float[np.ndarray, " H"]:
    event_times, event_counts = np.unique(time[event], return_counts=True)
    hazard = np.exp(np.maximum(scores - scores.max(), MIN_LOG_HAZARD))
    hazard_by_code = np.bincount(compute_time_codes(time, event), hazard)
    risk_set_hazard = reverse_cumsum(hazard_by_code)[1::2]
    cumulative_hazard = np.r_[0, np.cumsum(event_counts / risk_set_hazard)]
    at_horizons = cumulative_hazard[np.searchsorted(event_times, horizons, "right")]
    with np.errstate(divide="ignore"):
        log_hazard = np.log(at_horizons) - scores.max()
    return np.where(horizons <= time.max(), log_hazard, np.nan)


def compute_absolute_risks(
    scores: Float[np.ndarray, "N K"], log_baseline: Float[np.ndarray, "K H"]
) -> Float[np.ndarray, "N K H"]:
    """Return the probability of the event by each horizon, were there no competing event.

    It is 1 - exp(-exp(`scores` + `log_baseline`)), computed in place since the array is large.
    """
    risks = np.add(scores[..., None], log_baseline, dtype=np.float32)
    np.minimum(risks, _MAX_LOG_CUMULATIVE_HAZARD, out=risks)
    np.exp(risks, out=risks)
    np.negative(risks, out=risks)
    np.expm1(risks, out=risks)
    return np.negative(risks, out=risks)
