"""Harrell's and Uno's C with each subject's influence, over the pairs within each fold.

A pair is comparable if one subject has the event and the other is followed for longer, or is
censored at that same time. Two events at one time are not comparable. Equal scores count half.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.evaluation.survival.array_ops import (
    count_starts_up_to,
    reverse_cumsum,
    safe_reciprocal,
)
from wfm_jax.evaluation.survival.dominance import sum_dominated_weights
from wfm_jax.evaluation.survival.estimates import Estimate, estimate_pair_ratio
from wfm_jax.evaluation.survival.follow_up import OutcomeFollowUp


def compute_uno_weights(follow_up: OutcomeFollowUp, tau: float = np.inf) -> Float[np.ndarray, " E"]:
    """Return 1 / G(t)^2 for the events of `follow_up` before `tau`, and 0 for later ones.

    The censoring curve G is evaluated at t itself, as in scikit-survival.
    """
    uncensored = follow_up.censoring_curve.evaluate_at(follow_up.case_times)
    return safe_reciprocal(uncensored) ** 2 * (follow_up.case_times < tau)


def sort_by_score(follow_up: OutcomeFollowUp, scores: Float[np.ndarray, " N"]) -> list[np.ndarray]:
    """Return the included rows of each fold of `follow_up`, in ascending order of `scores`."""
    sorted_rows = []
    for fold in follow_up.fold_slices:
        rows = fold.start + np.flatnonzero(follow_up.included[fold])
        sorted_rows.append(rows[scores[rows].argsort()])
    return sorted_rows


class ComparablePairs:
    """The comparable pairs of one outcome, under several weightings.

    Args:
        follow_up: The outcome.
        case_weights: For each weighting, the weight of each case, which its pairs take. Ones give
            Harrell's C, `compute_uno_weights` gives Uno's, and zeros for early events a washout.
    """

    def __init__(self, follow_up: OutcomeFollowUp, case_weights: Sequence[np.ndarray]) -> None:
        self._follow_up = follow_up
        subject_count = len(follow_up.codes)
        self._weights = np.zeros((len(case_weights), subject_count))
        self._weights[:, follow_up.cases] = case_weights
        # For each subject: the weight of their pairs, the number of earlier cases in their fold,
        # and for a case its rank in time among those.
        self._pair_weights = np.zeros_like(self._weights)
        self._earlier_cases = np.zeros(subject_count, np.intp)
        self._time_rank = np.zeros(subject_count, np.intp)
        for fold in follow_up.fold_slices:
            self._count_fold_pairs(fold)

    def compute_concordances(
        self, scores: Float[np.ndarray, " N"], sorted_rows: list[np.ndarray] | None = None
    ) -> list[Estimate]:
        """Return the C of `scores` under each weighting.

        `sorted_rows` is the result of `sort_by_score`, if the caller already has it.
        """
        concordant_weights = np.zeros_like(self._pair_weights)
        for ascending_rows in sorted_rows or sort_by_score(self._follow_up, scores):
            self._count_concordant_pairs(scores, ascending_rows[::-1], concordant_weights)
        return [
            estimate_pair_ratio(concordant, total)
            for concordant, total in zip(concordant_weights, self._pair_weights, strict=True)
        ]

    def _count_fold_pairs(self, fold: slice) -> None:
        codes = self._follow_up.codes[fold]
        cases = np.flatnonzero(self._follow_up.event[fold])
        cases = cases[codes[cases].argsort()]
        cases_by_code = np.bincount(codes[cases], minlength=codes.max(initial=0) + 1)
        earlier_cases = (cases_by_code.cumsum() - cases_by_code).take(codes)
        self._earlier_cases[fold] = earlier_cases

        cases += fold.start
        self._time_rank[cases] = np.arange(len(cases))
        cumulative_weights = np.insert(self._weights[:, cases].cumsum(1), 0, 0, axis=1)
        later_subjects = reverse_cumsum(np.bincount(earlier_cases, minlength=len(cases) + 1))[1:]
        self._pair_weights[:, fold] = cumulative_weights.take(earlier_cases, 1)
        self._pair_weights[:, cases] += self._weights[:, cases] * later_subjects

    def _count_concordant_pairs(
        self, scores: np.ndarray, rows: np.ndarray, concordant_weights: np.ndarray
    ) -> None:
        """Fill `concordant_weights` for one fold's `rows`, which descend by score."""
        is_case = self._follow_up.event[rows]
        cases = rows[is_case]
        if not len(cases):
            return
        higher_cases, tied, higher_or_tied_cases = count_higher_cases(scores[rows], is_case)
        # A tied subject makes two half-weight queries: one without the ties, and one with them.
        query_weights = np.ones(len(rows) + len(tied))
        query_weights[tied] = 0.5
        query_weights[len(rows) :] = 0.5
        earlier_cases = self._earlier_cases[rows]
        case_weights = self._weights[:, cases]
        weight_below, weight_above = sum_dominated_weights(
            self._time_rank[cases],
            case_weights,
            np.r_[earlier_cases, earlier_cases[tied]],
            np.r_[higher_cases, higher_or_tied_cases],
            query_weights,
        )
        for total, below, weight in zip(
            concordant_weights, weight_below, case_weights, strict=True
        ):
            below[tied] = (below[tied] + below[len(rows) :]) / 2
            total[rows] = below[: len(rows)]
            total[cases] += weight * weight_above


def count_higher_cases(
    descending_scores: Float[np.ndarray, " N"], is_case: Bool[np.ndarray, " N"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the subjects marked by `is_case` that precede each of `descending_scores`.

    Returns:
        The number of cases with a higher score than each subject; the indices of the subjects who
        tie with a case other than themselves; and for each of those, the number of cases whose
        score is at least as high.
    """
    subject_count = len(descending_scores)
    cases = np.flatnonzero(is_case)
    tie_start = cases.copy()
    tie_end = cases + 1
    equals_previous = np.r_[False, descending_scores[1:] == descending_scores[:-1], False]
    has_tie = equals_previous[tie_start] | equals_previous[tie_end]
    if not has_tie.any():
        return count_starts_up_to(tie_end, subject_count), cases[:0], cases[:0]

    ascending_scores = descending_scores[::-1].copy()
    tied_scores = descending_scores[cases[has_tie]]
    tie_start[has_tie] = subject_count - np.searchsorted(ascending_scores, tied_scores, "right")
    tie_end[has_tie] = subject_count - np.searchsorted(ascending_scores, tied_scores, "left")
    higher_cases = count_starts_up_to(tie_end, subject_count)
    higher_or_tied_cases = count_starts_up_to(tie_start, subject_count)
    tied = np.flatnonzero(higher_or_tied_cases - higher_cases > is_case)
    return higher_cases, tied, higher_or_tied_cases[tied]


def estimate_concordance(
    scores: Float[np.ndarray, " N"],
    time: Float[np.ndarray, " N"],
    event: Bool[np.ndarray, " N"],
    fold: Int[np.ndarray, " N"] | None = None,
    tau: float | None = None,
) -> Estimate:
    """Return Harrell's C, or Uno's C, with each subject's influence. NaN if no pair is comparable.

    Args:
        scores: The risk score of each subject. A score that is not finite excludes the subject.
        time: The time of each subject's event or censoring.
        event: Whether that time is an event.
        fold: The fold of each subject, in any order. By default there is one.
        tau: If given, the result is Uno's C over the events before this time.
    """
    rows = slice(None) if fold is None else np.argsort(fold, kind="stable")
    time = np.where(np.isfinite(scores), time, np.nan)
    follow_up = OutcomeFollowUp(time[rows], event[rows], None if fold is None else fold[rows])
    weights = np.ones(len(follow_up.cases)) if tau is None else compute_uno_weights(follow_up, tau)
    (estimate,) = ComparablePairs(follow_up, [weights]).compute_concordances(scores[rows])
    influence = np.empty_like(estimate.influence)
    influence[rows] = estimate.influence
    return Estimate(estimate.value, influence)
