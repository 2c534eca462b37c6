"""How well scores identify the subjects who have the event by a horizon.

Cases have the event by then, and controls are followed beyond it. Both are weighted by the inverse
probability of having stayed uncensored. The intervals treat those weights as known.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.evaluation.survival.array_ops import reverse_cumsum, safe_reciprocal
from wfm_jax.evaluation.survival.estimates import (
    Estimate,
    estimate_pair_ratio,
    make_undefined_estimate,
)
from wfm_jax.evaluation.survival.follow_up import CensoringCurve, OutcomeFollowUp

_TOP_FRACTION = 0.1
_TOP_QUANTILE = 0.9
_THRESHOLD_BANDWIDTH = 0.05  # In quantiles: it estimates the case rate at the decile's threshold.


class ScoreRanks(NamedTuple):
    """Scores, reduced to what the horizon metrics need.

    A bin holds the subjects who tie with some case, or else all those between two cases.

    Attributes:
        fold_bin: Each subject's bin, with the folds' bins numbered consecutively.
        pooled_bin: Each subject's bin after the folds are merged by percentile, since each fold has
            its own model.
        top_membership: The fraction of each subject that is in their fold's top decile. Tied
            subjects share it.
        is_near_threshold: Whether each subject is close to the threshold of the top decile.
    """

    fold_bin: Int[np.ndarray, " N"]
    pooled_bin: Int[np.ndarray, " N"]
    top_membership: Float[np.ndarray, " N"]
    is_near_threshold: Bool[np.ndarray, " N"]


def rank_scores(
    follow_up: OutcomeFollowUp, scores: Float[np.ndarray, " N"], sorted_rows: list[np.ndarray]
) -> ScoreRanks:
    """Return the ranks of `scores` in `follow_up`, given the `sorted_rows` of `sort_by_score`."""
    subject_count = len(scores)
    fold_bin = np.zeros(subject_count, np.intp)
    percentile = np.zeros(subject_count, np.intp)  # On a scale from 0 to subject_count.
    top_membership = np.zeros(subject_count)
    first_bin = 0
    for fold, rows in zip(follow_up.fold_slices, sorted_rows, strict=True):
        fold_bin[fold] = first_bin
        if not len(rows):
            continue
        sorted_scores = scores[rows]
        tie_edges = np.flatnonzero(np.r_[True, sorted_scores[1:] != sorted_scores[:-1], True])
        tie_sizes = np.diff(tie_edges)
        tie_index = np.repeat(np.arange(len(tie_sizes)), tie_sizes)

        bins = _assign_bins(tie_index, follow_up.event[rows], len(tie_sizes))
        fold_bin[rows] = first_bin + bins
        first_bin += bins[-1] + 1
        tie_percentile = (tie_edges[:-1] + tie_edges[1:]) * subject_count // (2 * len(rows))
        percentile[rows] = tie_percentile.take(tie_index)
        tie_membership = np.clip((tie_edges[1:] - _TOP_QUANTILE * len(rows)) / tie_sizes, 0, 1)
        top_membership[rows] = tie_membership.take(tie_index)

    threshold_distance = np.abs(percentile - _TOP_QUANTILE * subject_count)
    is_near_threshold = threshold_distance < _THRESHOLD_BANDWIDTH * subject_count
    pooled_bin = _assign_bins(percentile, follow_up.event, subject_count)
    return ScoreRanks(fold_bin, pooled_bin, top_membership, is_near_threshold)


def _assign_bins(level: np.ndarray, is_case: np.ndarray, level_count: int) -> np.ndarray:
    """Give each `level` with a case an odd bin, and each run of other levels an even bin."""
    has_case = np.zeros(level_count, np.intp)
    has_case[level[is_case]] = 1
    return (2 * has_case.cumsum() - has_case).take(level)


class HorizonMetrics:
    """The cases and controls of one outcome at a horizon, and the metrics of any `ScoreRanks`.

    Args:
        follow_up: The outcome.
        horizon: The time by which a case has the event.
        washout: Subjects with an event up to this time are neither cases nor controls.
        censoring_curve: The source of the weights. Defaults to that of `follow_up`.

    Attributes:
        cases: The indices of the cases.
    """

    def __init__(
        self,
        follow_up: OutcomeFollowUp,
        horizon: float,
        washout: float = -np.inf,
        censoring_curve: CensoringCurve | None = None,
    ) -> None:
        curve = censoring_curve or follow_up.censoring_curve
        in_window = (follow_up.case_times <= horizon) & (follow_up.case_times > washout)
        case_times = follow_up.case_times[in_window]
        self.cases = follow_up.cases[in_window]
        self._follow_up = follow_up
        is_control = follow_up.time > horizon
        self._control_weights = is_control * safe_reciprocal(curve.evaluate_at(horizon))
        # AUROC evaluates the censoring curve as scikit-survival does. Evaluating it just before the
        # event makes the weighted cases sum to the Kaplan-Meier risk, which precision needs.
        self._auroc_case_weights = safe_reciprocal(curve.evaluate_at(case_times))
        self._case_weights = safe_reciprocal(curve.evaluate_before(case_times))

        case_weights = np.zeros(len(follow_up.time))
        case_weights[self.cases] = self._auroc_case_weights
        self._pair_weights = np.zeros(len(follow_up.time))
        for fold in follow_up.fold_slices:
            cases = case_weights[fold]
            controls = self._control_weights[fold]
            self._pair_weights[fold] = cases * controls.sum() + controls * cases.sum()

    def compute_auroc(self, ranks: ScoreRanks) -> Estimate:
        """Return the cumulative/dynamic AUROC of `ranks`, over the pairs within each fold."""
        case_bins = ranks.fold_bin[self.cases]
        controls_below = np.bincount(ranks.fold_bin, self._control_weights)
        cases_above = np.bincount(case_bins, self._auroc_case_weights, len(controls_below))
        for fold in self._follow_up.fold_slices:  # Accumulate each fold's bins. Ties count half.
            bins = slice(ranks.fold_bin[fold].min(), ranks.fold_bin[fold].max() + 1)
            controls_below[bins] = controls_below[bins].cumsum() - controls_below[bins] / 2
            cases_above[bins] = reverse_cumsum(cases_above[bins]) - cases_above[bins] / 2
        concordant_weights = self._control_weights * cases_above.take(ranks.fold_bin)
        concordant_weights[self.cases] = self._auroc_case_weights * controls_below[case_bins]
        return estimate_pair_ratio(concordant_weights, self._pair_weights)

    def compute_average_precision(self, ranks: ScoreRanks) -> Estimate:
        """Return the average precision of `ranks`, with the folds merged by percentile."""
        if not len(self.cases) or not self._control_weights.any():
            return make_undefined_estimate(len(ranks.pooled_bin))
        case_bins = ranks.pooled_bin[self.cases]
        false_positives = reverse_cumsum(np.bincount(ranks.pooled_bin, self._control_weights))
        cases = np.bincount(case_bins, self._case_weights, len(false_positives))
        true_positives = reverse_cumsum(cases)
        recall_steps = cases / cases.sum()
        per_positive = safe_reciprocal(true_positives + false_positives)
        precision = true_positives * per_positive
        value = recall_steps @ precision

        # A control lowers the precision at every threshold below it, and a case raises it.
        control_effect = np.cumsum(recall_steps * true_positives * per_positive**2)
        case_effect = np.cumsum(recall_steps * false_positives * per_positive**2)
        recall_effect = (precision - value) / cases.sum()
        influence = -self._control_weights * control_effect.take(ranks.pooled_bin)
        influence[self.cases] = self._case_weights * (recall_effect + case_effect)[case_bins]
        return Estimate(value, influence)

    def compute_top_decile_share(self, ranks: ScoreRanks) -> Estimate:
        """Return the fraction of the cases that `ranks` places in the top decile of their fold."""
        if not len(self.cases):
            return make_undefined_estimate(len(ranks.top_membership))
        weights = self._case_weights / self._case_weights.sum()
        case_membership = ranks.top_membership[self.cases]
        value = weights @ case_membership

        # Each subject in the top decile displaces one at its threshold, who may be a case.
        near_count = max(ranks.is_near_threshold.sum(), 1)
        threshold_weight = weights @ ranks.is_near_threshold[self.cases] / near_count
        displacement = _TOP_FRACTION * self._follow_up.included - ranks.top_membership
        influence = threshold_weight * displacement
        influence[self.cases] += weights * (case_membership - value)
        return Estimate(value, influence)
