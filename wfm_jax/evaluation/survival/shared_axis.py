"""The shared risk axis: what the scores of all outcomes have in common, beyond the covariates."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from wfm_jax.evaluation.metrics import NORMAL_QUANTILE_95
from wfm_jax.evaluation.one_hot import encode_one_hot
from wfm_jax.evaluation.standardization import compute_principal_axes
from wfm_jax.evaluation.survival.estimates import Estimate

_MIN_RELATIVE_RESIDUAL_SD = 1e-5  # Below this, the covariates explain a score but for rounding.
_MIN_CORRELATION_SUBJECTS = 4


class SharedAxis(NamedTuple):
    """The first principal component of the adjusted scores.

    Attributes:
        position: Each subject's standardized position on the axis.
        loadings: The correlation of each outcome's adjusted score with the axis.
        explained_variance: The fraction of the adjusted scores' variance that the axis explains.
    """

    position: Float[np.ndarray, " N"]
    loadings: Float[np.ndarray, " K"]
    explained_variance: Estimate


def adjust_scores(
    scores: Float[np.ndarray, "K N"], covariates: pd.DataFrame, fold: Int[np.ndarray, " N"]
) -> None:
    """Replace `scores`, in place, by their standardized residuals on `covariates` in each `fold`.

    A missing score or covariate takes the mean. A score that the covariates explain becomes 0.
    """
    numeric = _to_numeric_table(covariates)
    design = np.c_[np.ones(len(fold)), (numeric - numeric.mean()).fillna(0).to_numpy()]
    for fold_id in np.unique(fold):
        rows = np.flatnonzero(fold == fold_id)
        fold_design = design[rows]
        pseudoinverse = np.linalg.pinv(fold_design)
        for outcome_scores in scores:
            values = outcome_scores[rows].astype(float)
            is_finite = np.isfinite(values)
            values[~is_finite] = values[is_finite].mean() if is_finite.any() else 0
            residuals = values - fold_design @ (pseudoinverse @ values)
            sd = residuals.std()
            varies = sd > _MIN_RELATIVE_RESIDUAL_SD * np.abs(values).max()
            outcome_scores[rows] = residuals / sd if varies else 0


def fit_shared_axis(adjusted_scores: Float[np.ndarray, "K N"]) -> SharedAxis | None:
    """Return the first principal component of `adjusted_scores`, or None if they are all zero.

    No event is used. The axis is oriented so that its loadings have a positive sum.
    """
    subject_count = adjusted_scores.shape[1]
    dtype = adjusted_scores.dtype
    correlations = (adjusted_scores @ adjusted_scores.T).astype(float) / subject_count
    total_variance = correlations.trace()
    if not total_variance > 0:
        return None
    (variance,), axes = compute_principal_axes(correlations, component_count=1)
    direction = axes[:, 0] * (1 if axes[:, 0].sum() >= 0 else -1)
    position = direction.astype(dtype) @ adjusted_scores

    # Each subject also moves the standard deviations by which the scores were divided.
    squared_direction = (direction**2).astype(dtype)
    scale_effect = np.einsum("k,kn,kn->n", squared_direction, adjusted_scores, adjusted_scores)
    influence = (position**2 - variance * scale_effect).astype(float)
    influence /= subject_count * total_variance
    explained_variance = Estimate(variance / total_variance, influence)
    return SharedAxis(position / variance**0.5, direction * variance**0.5, explained_variance)


def compute_axis_correlations(
    position: Float[np.ndarray, " N"], table: pd.DataFrame
) -> list[dict[str, Any]]:
    """Return Spearman's correlation of `position` with each column of `table`, strongest first.

    Each row has a 95% interval from Fisher's transformation.
    """
    rows: list[dict[str, Any]] = []
    for name, column in _to_numeric_table(table).items():
        has_value = column.notna().to_numpy()
        subject_count = int(has_value.sum())
        if subject_count < _MIN_CORRELATION_SUBJECTS:
            continue
        if column.nunique() < 2 or not np.ptp(position[has_value]):
            continue
        value = np.corrcoef(column[has_value].rank(), pd.Series(position[has_value]).rank())[0, 1]
        variance = (1 + value**2 / 2) / (subject_count - 3)  # Bonett and Wright's.
        half_width = NORMAL_QUANTILE_95 * np.sqrt(variance)
        fisher_z = np.arctanh(np.clip(value, -1 + 1e-12, 1 - 1e-12))
        low, high = np.tanh([fisher_z - half_width, fisher_z + half_width]).tolist()
        rows.append(
            {"name": name, "value": float(value), "low": low, "high": high, "people": subject_count}
        )
    return sorted(rows, key=lambda row: -abs(row["value"]))


def _to_numeric_table(table: pd.DataFrame) -> pd.DataFrame:
    """Replace text by an indicator for each class, except the first of two. Missing stays NaN."""
    columns = {}
    for name, column in table.items():
        if pd.api.types.is_numeric_dtype(column):
            columns[str(name)] = column.astype(float).replace([np.inf, -np.inf], np.nan).to_numpy()
            continue
        classes = sorted(column.dropna().unique(), key=str)
        if len(classes) == 2:
            classes = classes[1:]
        for value, indicator in zip(classes, encode_one_hot(column, classes).T, strict=True):
            columns[f"{name} = {value}"] = indicator
    return pd.DataFrame(columns, index=table.index, dtype=float)
