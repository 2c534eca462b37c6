"""Efron's partial likelihood of one outcome, and its derivatives."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from wfm_jax.evaluation.survival.array_ops import reverse_cumsum

MIN_LOG_HAZARD = -500
"""A floor on scores relative to the highest, so that no risk set's hazard underflows to 0."""


class LikelihoodTerms(NamedTuple):
    """The negative log partial likelihood at some scores, with the terms of its derivatives.

    Attributes:
        loss: The negative log partial likelihood, summed over events.
        hazard: Each subject's hazard, relative to the highest.
        risk_set_hazard: The denominator of each event.
    """

    loss: float
    hazard: Float[np.ndarray, " N"]
    risk_set_hazard: Float[np.ndarray, " E"]


class RiskSets:
    """The risk set of each event, from the `codes` of `compute_time_codes`.

    Attributes:
        cases: The indices of the subjects with an event, in time order.
    """

    def __init__(self, codes: Int[np.ndarray, " N"]) -> None:
        self._codes = codes
        self._code_count = int(codes.max(initial=0)) + 2
        cases = np.flatnonzero(codes & 1)
        self.cases = cases[codes[cases].argsort()]
        self._case_codes = codes[self.cases].astype(np.intp)
        # The l-th of d tied events removes the fraction l / d of their hazard from its risk set.
        tie_start = np.searchsorted(self._case_codes, self._case_codes, "left")
        tie_end = np.searchsorted(self._case_codes, self._case_codes, "right")
        self._efron_fraction = (np.arange(len(cases)) - tie_start) / (tie_end - tie_start)

    def compute_terms(self, scores: Float[np.ndarray, " N"]) -> LikelihoodTerms:
        """Return the loss at the log hazards `scores`, with the terms of its derivatives."""
        shifted = np.maximum(scores.astype(float) - scores.max(), MIN_LOG_HAZARD)
        hazard = np.exp(shifted)
        risk_set_hazard = self._sum_over_risk_sets(hazard)
        loss = np.log(risk_set_hazard).sum() - shifted[self.cases].sum()
        return LikelihoodTerms(loss, hazard, risk_set_hazard)

    def compute_gradient(self, terms: LikelihoodTerms) -> Float[np.ndarray, " N"]:
        """Return the gradient of the loss with respect to the scores that gave `terms`."""
        gradient = terms.hazard * self._sum_over_events(1 / terms.risk_set_hazard)
        gradient[self.cases] -= 1
        return gradient

    def compute_curvature(
        self, terms: LikelihoodTerms, direction: Float[np.ndarray, " N"]
    ) -> float:
        """Return the second derivative of the loss at `terms`, as scores move along `direction`."""
        weighted = terms.hazard * direction
        mean = self._sum_over_risk_sets(weighted) / terms.risk_set_hazard
        mean_square = self._sum_over_risk_sets(weighted * direction) / terms.risk_set_hazard
        return float((mean_square - mean**2).sum())

    def compute_score_residuals(
        self, terms: LikelihoodTerms, covariate: Float[np.ndarray, " N"]
    ) -> Float[np.ndarray, " N"]:
        """Return each subject's part in the log likelihood's slope along `covariate` at `terms`."""
        mean = self._sum_over_risk_sets(terms.hazard * covariate) / terms.risk_set_hazard
        expected_mean = self._sum_over_events(mean / terms.risk_set_hazard)
        cumulative_baseline = self._sum_over_events(1 / terms.risk_set_hazard)
        residuals = terms.hazard * (expected_mean - covariate * cumulative_baseline)
        tied_sums = np.bincount(self._case_codes, mean)[self._case_codes]
        tied_counts = np.bincount(self._case_codes)[self._case_codes]
        residuals[self.cases] += covariate[self.cases] - tied_sums / tied_counts
        return residuals

    def _sum_over_risk_sets(self, values: Float[np.ndarray, " N"]) -> Float[np.ndarray, " E"]:
        """Sum `values` over each event's risk set, less Efron's fraction of its tied events."""
        sums = np.bincount(self._codes, values, self._code_count)
        return (
            reverse_cumsum(sums)[self._case_codes] - self._efron_fraction * sums[self._case_codes]
        )

    def _sum_over_events(self, values: Float[np.ndarray, " E"]) -> Float[np.ndarray, " N"]:
        """Apply the transpose of `_sum_over_risk_sets`."""
        sums = np.bincount(self._case_codes, values, self._code_count).cumsum()
        tied_sums = np.bincount(self._case_codes, values * self._efron_fraction, self._code_count)
        return (sums - tied_sums).take(self._codes)
