"""The subject-level bootstrap and its confidence intervals.

A resample is a vector of weights: how often each subject was drawn. Statistics are computed under
W = 1 + `bootstrap_count` weightings at once. The first is the original sample, so an array of
`replicates` starts with the point estimate. The seed is fixed, which pairs the replicates of any
two statistics on the same subjects.
"""

from typing import TypedDict

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from wfm_jax.evaluation import metrics

DEFAULT_BOOTSTRAP_COUNT = 400
DEFAULT_ALPHA = 0.05
_SEED = 0
_AUROC_CHUNK_SIZE = 50  # Weightings per call, which bounds the memory of the sort.


class Interval(TypedDict):
    """A point estimate with its confidence limits, under the keys that results use."""

    value: float
    low: float
    high: float


def draw_multinomial_weights(unit_count: int, bootstrap_count: int) -> Float[np.ndarray, "W units"]:
    """Return how often each of `unit_count` units occurs in each of `bootstrap_count` resamples.

    A first row of ones stands for the original sample.
    """
    probabilities = np.full(unit_count, 1 / unit_count)
    counts = np.random.default_rng(_SEED).multinomial(unit_count, probabilities, bootstrap_count)
    return np.vstack([np.ones(unit_count), counts])


def draw_poisson_weights(unit_count: int, bootstrap_count: int) -> Float[np.ndarray, "units W"]:
    """Return Poisson(1) weights of `unit_count` units in each of `bootstrap_count` resamples.

    The weights are independent, so any subset of the units is also a valid resample. A first column
    of ones stands for the original sample.
    """
    shape = (unit_count, 1 + bootstrap_count)
    weights = np.random.default_rng(_SEED).poisson(1.0, shape).astype(float)
    weights[:, 0] = 1
    return weights


def compute_t_interval(
    replicates: Float[np.ndarray, " W"], subject_count: int, alpha: float = DEFAULT_ALPHA
) -> Interval:
    """Return a symmetric 1 - `alpha` interval from the standard deviation of `replicates`.

    Student's t has `subject_count` - 1 degrees of freedom. The limits are NaN unless at least two
    resamples give a finite value.
    """
    estimate = replicates[0]
    resampled = _get_finite_resamples(replicates)
    half_width = np.nan
    if len(resampled) > 1:
        half_width = scipy.special.stdtrit(subject_count - 1, 1 - alpha / 2) * resampled.std()
    return Interval(
        value=float(estimate), low=float(estimate - half_width), high=float(estimate + half_width)
    )


def compute_percentile_interval(
    replicates: Float[np.ndarray, " W"], alpha: float = DEFAULT_ALPHA
) -> Interval:
    """Return the interval that holds the central 1 - `alpha` of the finite `replicates`."""
    resampled = _get_finite_resamples(replicates)
    low = high = np.nan
    if len(resampled):
        low, high = np.quantile(resampled, [alpha / 2, 1 - alpha / 2])
    return Interval(value=float(replicates[0]), low=float(low), high=float(high))


def clip_interval(interval: Interval, minimum: float, maximum: float) -> Interval:
    """Return `interval` with its value and limits clipped to [`minimum`, `maximum`]."""
    return Interval(
        value=float(np.clip(interval["value"], minimum, maximum)),
        low=float(np.clip(interval["low"], minimum, maximum)),
        high=float(np.clip(interval["high"], minimum, maximum)),
    )


def _get_finite_resamples(replicates: Float[np.ndarray, " W"]) -> np.ndarray:
    resampled = replicates[1:]
    return resampled[np.isfinite(resampled)]


class SubjectBootstrap:
    """Statistics of fixed per-row values, under multinomial resampling of the rows' subjects.

    Args:
        subject_ids: The subject of each row. A subject's rows are resampled together.
        bootstrap_count: The number of resamples.

    Attributes:
        subject_index: For each row, the index of its subject in `weights`.
        subject_count: The number of distinct subjects.
        weights: How often each subject occurs in each weighting, of shape [subjects, W].
    """

    def __init__(
        self, subject_ids: Int[np.ndarray, " N"], bootstrap_count: int = DEFAULT_BOOTSTRAP_COUNT
    ) -> None:
        unique_ids, self.subject_index = np.unique(subject_ids, return_inverse=True)
        self.subject_count = len(unique_ids)
        self.weights = draw_multinomial_weights(self.subject_count, bootstrap_count).T

    def compute_means(
        self, values: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> Float[np.ndarray, " W"]:
        """Return the replicates of the mean of `values`, which has one entry for each of `rows`."""
        subject_index = self.subject_index[rows]
        totals = np.bincount(subject_index, values, self.subject_count) @ self.weights
        row_counts = np.bincount(subject_index, minlength=self.subject_count) @ self.weights
        return metrics.safe_divide(totals, row_counts)

    def compute_auroc(
        self, labels: Bool[np.ndarray, " N"], scores: Float[np.ndarray, " N"]
    ) -> Float[np.ndarray, " W"]:
        """Return the replicates of the AUROC of `scores` against the binary `labels`."""
        single_fold = np.zeros(len(labels), int)
        chunk_count = max(1, self.weights.shape[1] // _AUROC_CHUNK_SIZE)
        areas = []
        for weights in np.array_split(self.weights, chunk_count, axis=1):
            outputs = np.broadcast_to(scores[:, None], (len(labels), weights.shape[1]))
            row_weights = weights[self.subject_index]
            areas.append(metrics.compute_auroc(labels, outputs, row_weights, single_fold))
        return np.concatenate(areas)

    def compute_interval(self, replicates: Float[np.ndarray, " W"], maximum: float = 1) -> Interval:
        """Return the 95% interval of `replicates`, clipped to [0, `maximum`]."""
        return clip_interval(compute_t_interval(replicates, self.subject_count), 0, maximum)
