"""Regression and classification metrics, under many weightings of the rows at once.

N counts rows, K output columns and W weightings, such as the resamples of a bootstrap.
"""

import numpy as np
import scipy
from jaxtyping import Float, Int

NORMAL_QUANTILE_95 = 1.96
"""The half-width of a two-sided 95% normal interval, in standard deviations."""


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator` / `denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_nan_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean of `values` over axis 0, ignoring NaN, with no warning if all are NaN."""
    return safe_divide(np.nansum(values, 0), np.isfinite(values).sum(0))


def compute_regression_metrics(
    y: Float[np.ndarray, "N 1"],
    outputs: Float[np.ndarray, "N 1 W"],
    weights: Float[np.ndarray, "N W"],
) -> dict[str, Float[np.ndarray, " W"]]:
    """Return `mae` and `r2` of `outputs` against `y`, for each column of the row `weights`."""

    def compute_mean(values: np.ndarray) -> Float[np.ndarray, " W"]:
        return safe_divide((weights * values).sum(0), weights.sum(0))

    errors = outputs[:, 0] - y
    variance = compute_mean((y - compute_mean(y)) ** 2)
    return {
        "mae": compute_mean(np.abs(errors)),
        "r2": 1 - safe_divide(compute_mean(errors**2), variance),
    }


def compute_classification_metrics(
    y: Float[np.ndarray, "N K"],
    outputs: Float[np.ndarray, "N K W"],
    weights: Float[np.ndarray, "N W"],
    fold: Int[np.ndarray, " N"],
) -> dict[str, Float[np.ndarray, " W"]]:
    """Return the macro-averaged `auroc`, and `macro_f1` if there are more than two classes.

    Args:
        y: Class indicators: one column for a binary target, and otherwise one for each class.
        outputs: The logits under each weighting.
        weights: The weight of each row under each weighting.
        fold: The fold of each row. AUROC compares rows only within a fold.
    """
    column_count = y.shape[1]
    areas = [compute_auroc(y[:, k], outputs[:, k], weights, fold) for k in range(column_count)]
    metrics = {"auroc": compute_nan_mean(np.array(areas))}
    if column_count > 1:
        predicted_class = outputs.argmax(1)
        f1_scores = [
            _compute_f1(y[:, k, None], predicted_class == k, weights) for k in range(column_count)
        ]
        metrics["macro_f1"] = compute_nan_mean(np.array(f1_scores))
    return metrics


def _compute_f1(actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    true_positives = (weights * actual * predicted).sum(0)
    return safe_divide(2 * true_positives, (weights * (actual + predicted)).sum(0))


def compute_auroc(
    y: Float[np.ndarray, " N"],
    outputs: Float[np.ndarray, "N W"],
    weights: Float[np.ndarray, "N W"],
    fold: Int[np.ndarray, " N"],
) -> Float[np.ndarray, " W"]:
    """Return the AUROC of `outputs` against the binary `y`, for each column of the row `weights`.

    Only pairs within one `fold` count. Each fold has its own head, and over pairs across folds a
    constant prediction would score below 0.5.
    """
    concordant_weight = np.zeros(outputs.shape[1])
    pair_weight = np.zeros(outputs.shape[1])
    for fold_id in np.unique(fold):
        fold_mask = fold == fold_id
        fold_outputs = outputs[fold_mask].T
        order = fold_outputs.argsort(1)
        sorted_outputs = np.take_along_axis(fold_outputs, order, 1)
        sorted_weights = np.take_along_axis(weights[fold_mask].T, order, 1)
        positives = sorted_weights * y[fold_mask][order]
        cumulative_negatives = np.cumsum(sorted_weights - positives, 1)

        # A tie counts half: average the negatives below a run of ties and those up to its end.
        is_run_start = np.diff(sorted_outputs, prepend=-np.inf) > 0
        at_run_start = np.where(is_run_start, cumulative_negatives - sorted_weights + positives, 0)
        negatives_below = np.maximum.accumulate(at_run_start, 1)
        at_run_end = np.where(np.roll(is_run_start, -1, 1), cumulative_negatives, np.inf)
        negatives_through = np.minimum.accumulate(at_run_end[:, ::-1], 1)[:, ::-1]

        concordant_weight += (positives * (negatives_below + negatives_through)).sum(1) / 2
        pair_weight += positives.sum(1) * cumulative_negatives[:, -1]
    return safe_divide(concordant_weight, pair_weight)


def compute_auroc_limits(auroc: float, case_count: int, control_count: int) -> tuple[float, float]:
    """Return the 95% score interval of `auroc`, with Hanley and McNeil's variance.

    It depends only on `case_count` and `control_count`. A bootstrap of a few cases that happen to
    agree has no spread at all, whereas this interval keeps its width.
    """

    def compute_excess(candidate: float) -> float:
        """Return the squared distance to `auroc`, less the largest that `candidate` allows."""
        correlation = (1 - candidate) / (2 - candidate) + candidate / (1 + candidate)
        inflation = 1 + ((case_count + control_count) / 2 - 1) * correlation
        spread = NORMAL_QUANTILE_95**2 * candidate * (1 - candidate) * inflation
        return (candidate - auroc) ** 2 - spread / (case_count * control_count)

    interior = min(max(auroc, 1e-9), 1 - 1e-9)
    low = scipy.optimize.brentq(compute_excess, interior, 0)
    high = scipy.optimize.brentq(compute_excess, interior, 1)
    return low, high
