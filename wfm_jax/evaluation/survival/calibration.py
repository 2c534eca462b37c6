"""Calibration of absolute risks at a horizon, and the net benefit of acting on them.

`codes` come from `OutcomeFollowUp.truncate_codes` at the horizon. The observed risk is one minus
Kaplan-Meier survival, so a competing event counts as censoring.
"""

import numpy as np
from jaxtyping import Float, Int

from wfm_jax.evaluation.metrics import NORMAL_QUANTILE_95
from wfm_jax.evaluation.survival.array_ops import reverse_cumsum, safe_reciprocal
from wfm_jax.evaluation.survival.estimates import Estimate, make_undefined_estimate
from wfm_jax.evaluation.survival.likelihood import RiskSets

_MAX_GROUPS = 10
_EVENTS_PER_GROUP = 10
_RELATIVE_THRESHOLD_ODDS = 2 ** np.arange(-2, 3.1, 0.5)
"""As multiples of the overall odds, so that rare and common outcomes both get a useful range."""
_MAX_NEWTON_ITERATIONS = 50
_MIN_INFORMATION = 1e-9
_LOSS_TOLERANCE = 1e-6


def estimate_calibration_slope(
    risks: Float[np.ndarray, " N"], codes: Int[np.ndarray, " N"]
) -> Estimate:
    """Return the Cox coefficient of log(-log(1 - `risks`)) for the outcome in `codes`.

    Below 1, the risks are too extreme. It is NaN if there is no event or the fit diverges.
    """
    risk_sets = RiskSets(codes)
    if not len(risk_sets.cases):
        return make_undefined_estimate(len(risks))
    clipped_risks = np.clip(np.nan_to_num(risks.astype(float)), 1e-30, 1 - 1e-7)
    log_hazard = np.log(-np.log1p(-clipped_risks))
    log_hazard = np.where(codes > 0, log_hazard - log_hazard[risk_sets.cases].mean(), 0)

    slope = 1.0
    current = risk_sets.compute_terms(log_hazard)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        information = risk_sets.compute_curvature(current, log_hazard)
        if not information > _MIN_INFORMATION:
            break
        step = -(risk_sets.compute_gradient(current) @ log_hazard) / information
        if step**2 * information < _LOSS_TOLERANCE:
            residuals = risk_sets.compute_score_residuals(current, log_hazard)
            return Estimate(slope + step, residuals / information)
        proposed = risk_sets.compute_terms((slope + step) * log_hazard)
        while proposed.loss > current.loss + _LOSS_TOLERANCE:
            step /= 2
            proposed = risk_sets.compute_terms((slope + step) * log_hazard)
        slope += step
        current = proposed
    return make_undefined_estimate(len(risks))


def compute_calibration_curve(
    risks: Float[np.ndarray, " N"], codes: Int[np.ndarray, " N"]
) -> dict[str, list]:
    """Return the mean of `risks` and the risk observed in `codes`, in up to ten quantile groups."""
    group_count = int(np.clip((codes & 1).sum() // _EVENTS_PER_GROUP, 2, _MAX_GROUPS))
    sorted_risks = np.sort(risks)
    edges = np.unique(sorted_risks[np.arange(1, group_count) * len(risks) // group_count])
    counts = _count_by_group_and_code(risks, codes, edges[edges > sorted_risks[0]])
    subject_counts = counts.sum(1)
    group_starts = subject_counts.cumsum() - subject_counts
    observed, variance = _estimate_kaplan_meier_risk(counts)

    # Wilson's interval, at the number of uncensored subjects that would give this variance.
    bernoulli_variance = observed - observed**2
    inverse_sample_size = np.where(
        variance > 0, variance * safe_reciprocal(bernoulli_variance), 1 / subject_counts
    )
    shrinkage = NORMAL_QUANTILE_95**2 * inverse_sample_size
    center = observed + shrinkage / 2
    half_width = np.sqrt(shrinkage * bernoulli_variance + shrinkage**2 / 4)
    curve = {
        "predicted": np.add.reduceat(sorted_risks, group_starts, dtype=float) / subject_counts,
        "observed": observed,
        "low": np.maximum((center - half_width) / (1 + shrinkage), 0),
        "high": np.minimum((center + half_width) / (1 + shrinkage), 1),
        "events": counts[:, 1::2].sum(1),
        "people": subject_counts,
    }
    return {name: values.tolist() for name, values in curve.items()}


def compute_decision_curve(
    risks: Float[np.ndarray, " N"], codes: Int[np.ndarray, " N"]
) -> dict[str, list]:
    """Return the net benefit, for the outcome in `codes`, at a range of risk thresholds.

    `model` treats the subjects whose `risks` reach the threshold, and `everyone` treats all.
    """
    overall_counts = _count_by_group_and_code(risks, codes, edges=np.empty(0))
    overall_risks, _ = _estimate_kaplan_meier_risk(overall_counts)
    overall_risk = float(np.clip(overall_risks[0], 1e-6, 0.99))
    odds = _RELATIVE_THRESHOLD_ODDS * overall_risk / (1 - overall_risk)
    thresholds = odds / (1 + odds)
    flagged_counts = reverse_cumsum(_count_by_group_and_code(risks, codes, thresholds), 0)[1:]
    flagged_risk, _ = _estimate_kaplan_meier_risk(flagged_counts)
    flagged_fraction = flagged_counts.sum(1) / len(risks)
    curve = {
        "threshold": thresholds,
        "flagged": flagged_fraction,
        "model": flagged_fraction * (flagged_risk - (1 - flagged_risk) * odds),
        "everyone": overall_risk - (1 - overall_risk) * odds,
    }
    return {name: values.tolist() for name, values in curve.items()}


def _count_by_group_and_code(
    risks: np.ndarray, codes: np.ndarray, edges: np.ndarray
) -> Int[np.ndarray, "groups codes"]:
    """Count subjects by the number of `edges` that their risk reaches, and by time code."""
    group = np.zeros(len(risks), np.int32)
    for edge in edges:
        group += risks >= edge
    code_count = codes.max() // 2 * 2 + 2
    counts = np.bincount(group * code_count + codes, minlength=(len(edges) + 1) * code_count)
    return counts.reshape(-1, code_count)


def _estimate_kaplan_meier_risk(
    counts: Int[np.ndarray, "groups codes"],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the risk of each group, and Greenwood's variance of it."""
    events = counts[:, 1::2]
    at_risk = reverse_cumsum(counts)[:, 1::2]
    survival = (1 - events * safe_reciprocal(at_risk)).prod(1)
    greenwood_sum = (events * safe_reciprocal(at_risk * (at_risk - events))).sum(1)
    return 1 - survival, survival**2 * greenwood_sum
