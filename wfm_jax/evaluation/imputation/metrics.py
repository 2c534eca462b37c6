"""Imputation metrics from each subject's summed errors, with bootstrap intervals over subjects.

The axis W counts bootstrap weightings, of which the first is the original sample.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int

from wfm_jax.evaluation.bootstrap import DEFAULT_ALPHA, Interval
from wfm_jax.evaluation.imputation.baselines import BASELINE_VARIANTS
from wfm_jax.evaluation.metrics import compute_nan_mean, safe_divide

METHODS = ("model", *dict.fromkeys(BASELINE_VARIANTS))
_VARIANTS = ("model", *BASELINE_VARIANTS)
_SKILL_REFERENCE = METHODS.index("last_value")
_MIN_ERROR_RATIO = 0.01
_MAX_ERROR_RATIO = 100
# The last axis of the error sums: squared and absolute error, in z-scores and in physical units.
_ERROR_KIND_COUNT = 4
_SQUARED, _ABSOLUTE, _SQUARED_PHYSICAL, _ABSOLUTE_PHYSICAL = range(_ERROR_KIND_COUNT)


class ErrorSums:
    """The accumulated errors of the model and the baselines in one scenario.

    Args:
        subject_count: The number of scored subjects.
        channel_count: The number of the model's channels.

    Attributes:
        sums: The summed errors, of shape [subjects, channels, variants, error kinds].
        counts: The number of scored samples, of shape [subjects, channels].
    """

    def __init__(self, subject_count: int, channel_count: int) -> None:
        shape = (subject_count, channel_count, len(_VARIANTS), _ERROR_KIND_COUNT)
        self.sums = np.zeros(shape, np.float32)
        self.counts = np.zeros((subject_count, channel_count))

    def add_errors(
        self,
        subject_indices: Int[np.ndarray, " N"],
        channel: int,
        normalized_errors: Float[np.ndarray, "variants N"],
        physical_errors: Float[np.ndarray, "variants N"],
    ) -> None:
        """Accumulate signed errors, with the model's in the first row.

        Args:
            subject_indices: The subject of each scored sample.
            channel: The channel of all the samples.
            normalized_errors: The errors in z-scores.
            physical_errors: The errors in the channel's unit.
        """
        run_starts = np.flatnonzero(np.diff(subject_indices, prepend=-1))
        run_sums = [
            np.add.reduceat(transform(errors), run_starts, 1).T
            for errors in (normalized_errors, physical_errors)
            for transform in (np.square, np.abs)
        ]
        cells = (subject_indices[run_starts], np.full(len(run_starts), channel))
        np.add.at(self.sums, cells, np.stack(run_sums, -1))
        np.add.at(self.counts, cells, np.diff(run_starts, append=len(subject_indices)))

    def select_best_variants(self) -> Float[np.ndarray, "S C methods kinds"]:
        """Return the sums of each of `METHODS`, at its best radius for each channel and error kind.

        Selecting on the scored data can only bias a baseline optimistically.
        """
        variant_names = np.array(_VARIANTS)
        method_sums = []
        for method in METHODS:
            variant_sums = self.sums[:, :, variant_names == method].astype(float)
            best_variants = variant_sums.sum(0, keepdims=True).argmin(2, keepdims=True)
            method_sums.append(np.take_along_axis(variant_sums, best_variants, 2))
        return np.concatenate(method_sums, 2)


def _compute_log_ratios(
    sums: Float[np.ndarray, "S C methods kinds"], weights: Float[np.ndarray, "W S"]
) -> Float[np.ndarray, "W C methods"]:
    """Return the mean over subjects of the log of their clipped MAE ratio to `last_value`."""
    reference = sums[:, :, _SKILL_REFERENCE]
    # An exact prediction has zero error only in z-scores, because denormalization rounds.
    is_counted = reference[..., [_ABSOLUTE, _ABSOLUTE_PHYSICAL]].min(2) > 0
    ratios = safe_divide(sums[..., _ABSOLUTE_PHYSICAL], reference[..., _ABSOLUTE_PHYSICAL, None])
    ratios = ratios.clip(_MIN_ERROR_RATIO, _MAX_ERROR_RATIO)
    log_ratios = np.where(is_counted[..., None], np.log(ratios), 0)
    return safe_divide(np.tensordot(weights, log_ratios, 1), (weights @ is_counted)[..., None])


def compute_skill(
    log_ratios: Float[np.ndarray, "W tasks methods"],
) -> Float[np.ndarray, "W methods"]:
    """Return OpenMHC's skill score from `log_ratios`: 0 matches `last_value`, and 1 is perfect."""
    return 1 - np.exp(compute_nan_mean(log_ratios.swapaxes(0, 1)))


def compute_expanded_intervals(
    replicates: Float[np.ndarray, "W K"], subject_count: int
) -> list[Interval]:
    """Return an expanded 95% percentile interval for each column of `replicates`.

    The percentiles move outward for a small `subject_count`, as Student's t widens a normal
    interval. With one subject the limits are NaN.
    """
    limits = np.full((2, replicates.shape[1]), np.nan)
    if subject_count > 1:
        resampled = replicates[1:]
        t_quantile = scipy.special.stdtrit(subject_count - 1, DEFAULT_ALPHA / 2)
        tail = scipy.special.ndtr(t_quantile * (subject_count / (subject_count - 1)) ** 0.5)
        finite_counts = np.isfinite(resampled).sum(0)
        ranks = np.round(np.array([[tail], [1 - tail]]) * (finite_counts - 1)).astype(int)
        limits = np.take_along_axis(np.sort(resampled, 0), ranks, 0)
    return [
        Interval(value=value, low=low, high=high)
        for value, low, high in np.vstack([replicates[:1], limits]).T.tolist()
    ]


def make_method_rows(
    metric: str, replicates: Float[np.ndarray, "W methods"], subject_count: int
) -> list[dict[str, Any]]:
    """Return a result row of `metric` for each of `METHODS`, from `subject_count` subjects."""
    intervals = compute_expanded_intervals(replicates, subject_count)
    return [
        {"features": method, "metric": metric, **interval, "people": subject_count}
        for method, interval in zip(METHODS, intervals, strict=True)
    ]


def compute_scenario_rows(
    errors: ErrorSums, channels: Sequence[str], weights: Float[np.ndarray, "W S"]
) -> tuple[list[dict[str, Any]], Float[np.ndarray, "W methods"]]:
    """Compute the metrics of one scenario.

    Args:
        errors: The errors of the scenario.
        channels: The name of each channel.
        weights: The bootstrap weights of the subjects.

    Returns:
        The result rows of the channel `all` and of each scored channel. And the mean log error
        ratio over the channels, from which `compute_skill` gives a score across scenarios.
    """
    sums = errors.select_best_variants()
    totals = np.tensordot(weights, sums, 1)
    counts = weights @ errors.counts
    log_ratios = _compute_log_ratios(sums, weights)
    # Errors in different physical units cannot be pooled, so `all` has no physical metrics.
    groups = [("all", list(range(len(channels))), False)]
    groups += [(name, [index], True) for index, name in enumerate(channels)]

    rows = []
    for group_name, indices, has_unit in groups:
        subject_count = int(errors.counts[:, indices].any(1).sum())
        if not subject_count:
            continue
        means = safe_divide(totals[:, indices].sum(1), counts[:, indices].sum(1)[:, None, None])
        metrics = {
            "mse": means[..., _SQUARED],
            "mae": means[..., _ABSOLUTE],
            "skill": compute_skill(log_ratios[:, indices]),
        }
        if has_unit:
            metrics["rmse_physical"] = means[..., _SQUARED_PHYSICAL] ** 0.5
            metrics["mae_physical"] = means[..., _ABSOLUTE_PHYSICAL]
        group_rows = []
        for metric, replicates in metrics.items():
            group_rows += make_method_rows(metric, replicates, subject_count)
        for metric in ("mse", "mae"):
            group_rows += _make_reduction_rows(metric, metrics[metric], subject_count)
        sample_count = int(counts[0, indices].sum())
        rows += [{"channel": group_name, **row, "samples": sample_count} for row in group_rows]
    return rows, compute_nan_mean(log_ratios.swapaxes(0, 1))


def _make_reduction_rows(
    metric: str, replicates: Float[np.ndarray, "W methods"], subject_count: int
) -> list[dict[str, Any]]:
    """Return the model's paired relative error reduction against three baselines."""
    best_baseline = METHODS[1 + replicates[0, 1:].argmin()]
    comparisons = {"linear": "linear", "last_value": "last_value", "best": best_baseline}
    baseline_errors = replicates[:, [METHODS.index(name) for name in comparisons.values()]]
    reductions = 1 - safe_divide(replicates[:, :1], baseline_errors)
    intervals = compute_expanded_intervals(reductions, subject_count)
    return [
        {
            "features": "model",
            "metric": f"{metric}_reduction",
            "against": comparison,
            "baseline": baseline,
            **interval,
            "people": subject_count,
        }
        for (comparison, baseline), interval in zip(comparisons.items(), intervals, strict=True)
    ]
