"""Confidence intervals over subjects, from each subject's influence on an estimate.

The variance is the sum of the squared influences (the infinitesimal jackknife). Influences add, so
differences and means of estimates on the same subjects need nothing more. The scores count as
fixed: the variance of training the model is omitted.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

UNDEFINED_INTERVAL = {"value": None, "low": None, "high": None}


class Estimate(NamedTuple):
    """A statistic's `value`, and each subject's first-order `influence` on it."""

    value: float
    influence: Float[np.ndarray, " N"]

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.influence - other.influence)

    def compute_interval(
        self, event_count: int, is_fraction: bool = False
    ) -> dict[str, float | None]:
        """Return the `value` with its 95% limits `low` and `high`, all None if it is undefined.

        `event_count` sets the degrees of freedom. With `is_fraction`, the interval has Wilson's
        form, which is asymmetric near 0 and 1 and stays between them.
        """
        value = float(self.value)
        variance = float(self.influence @ self.influence)
        if not np.isfinite(value + variance):
            return dict(UNDEFINED_INTERVAL)
        t_quantile = float(stdtrit(max(event_count - 1, 1), 0.975))
        if is_fraction:
            value = min(max(value, 0.0), 1.0)
            bernoulli_variance = value * (1 - value)
            if bernoulli_variance > 1e-12:
                inverse_sample_size = variance / bernoulli_variance
            else:
                inverse_sample_size = 1 / event_count
            shrinkage = t_quantile**2 * inverse_sample_size
            center = (value + shrinkage / 2) / (1 + shrinkage)
            half_width = (shrinkage * bernoulli_variance + shrinkage**2 / 4) ** 0.5 / (
                1 + shrinkage
            )
        else:
            center = value
            half_width = t_quantile * variance**0.5
        return {
            "value": value,
            "low": min(center - half_width, value),
            "high": max(center + half_width, value),
        }


def make_undefined_estimate(subject_count: int) -> Estimate:
    """Return an estimate of NaN, on which none of `subject_count` subjects has any influence."""
    return Estimate(np.nan, np.zeros(subject_count))


def estimate_pair_ratio(
    numerator: Float[np.ndarray, " N"], denominator: Float[np.ndarray, " N"]
) -> Estimate:
    """Return the ratio of two sums over pairs of subjects.

    `numerator` and `denominator` hold each subject's sums over the pairs that they are in.
    """
    total = denominator.sum()
    if not total > 0:
        return make_undefined_estimate(len(numerator))
    value = numerator.sum() / total
    return Estimate(value, (numerator - value * denominator) * (2 / total))
