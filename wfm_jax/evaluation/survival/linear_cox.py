"""A ridge-penalized linear Cox model for each outcome, with Efron's handling of ties.

The loss is the summed negative log partial likelihood, plus `penalty` / 2 times the squared weights
of the standardized features.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.data.outcomes.time_codes import compute_time_codes
from wfm_jax.evaluation.standardization import (
    center_features,
    compute_principal_axes,
    standardize_gram,
)
from wfm_jax.evaluation.survival.cox_solver import CoxConjugateGradientSolver
from wfm_jax.evaluation.survival.likelihood import RiskSets

_PENALTIES_PER_FEATURE = np.logspace(3, -3, 13)
_MIN_RIDGE = 1e-4
"""Keeps a covariate's weight finite when it separates the cases, as sex does for some cancers."""
_MIN_EIGENVALUE = 1e-5  # Below this, unpenalized columns count as collinear.
_INNER_FOLD_COUNT = 4
_MAX_SEARCH_CELLS = 2_000_000
"""Subjects times outcomes, from which only one inner fold is held out."""
_SEARCH_TOLERANCE = 0.1
_SEARCH_STOP_MARGIN = 3.0
"""The held-out log likelihood that an outcome may lose before weaker penalties are skipped."""
_BLOCK_ROWS = 4096


class CoxHead(NamedTuple):
    """The fitted models of K outcomes. A saved risk model stores the fields under these names.

    Attributes:
        weights: The log hazard ratio per unit of each feature.
        centre: The training mean of each feature.
        penalty: The ridge penalty of each outcome.
    """

    weights: Float[np.ndarray, "D K"]
    centre: Float[np.ndarray, " D"]
    penalty: Float[np.ndarray, " K"]

    def predict_scores(self, features: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N K"]:
        """Return the log relative hazards for `features`, in which NaN takes the training mean."""
        return _project_features(features, self.centre, self.weights)


def fit_cox(
    features: Float[np.ndarray, "N D"],
    time: Float[np.ndarray, "N K"],
    event: Bool[np.ndarray, "N K"],
    unpenalized_count: int = 0,
    penalty: float | Float[np.ndarray, " K"] | None = None,
    tolerance: float = 1e-3,
) -> CoxHead:
    """Fit a Cox model for each outcome.

    Args:
        features: The features of each subject. NaN takes the column's mean.
        time: The time of each subject's event or censoring, for each outcome.
        event: Whether that time is an event.
        unpenalized_count: The number of trailing columns of `features` that have no penalty.
        penalty: The ridge penalty. By default, inner folds select one for each outcome.
        tolerance: The stopping criterion, in units of log likelihood.

    Returns:
        The fitted head. An outcome with no event has weights of zero.
    """
    outcome_count = time.shape[1]
    feature_count = features.shape[1]
    is_penalized = np.arange(feature_count) < feature_count - unpenalized_count
    mean, basis = _fit_basis(features, is_penalized)
    rotated = _project_features(features, mean, basis.astype(np.float32))
    codes = [compute_time_codes(time[:, k], event[:, k].astype(bool)) for k in range(outcome_count)]
    if penalty is None and is_penalized.any():
        # Sorting subjects by their data balances the events, and does not depend on row order.
        event_counts = np.sum([outcome_codes & 1 for outcome_codes in codes], 0)
        inner_fold = (
            np.lexsort([np.nansum(features, 1), event_counts]).argsort() % _INNER_FOLD_COUNT
        )
        penalty = _select_penalties(rotated, codes, is_penalized, inner_fold)
    penalties = np.full(outcome_count, 0 if penalty is None else penalty, float)
    solver = CoxConjugateGradientSolver(rotated, list(map(RiskSets, codes)))
    solver.minimize_loss(np.arange(outcome_count), _make_ridge(penalties, is_penalized), tolerance)
    return CoxHead((basis @ solver.weights.T).astype(np.float32), mean, penalties)


def _split_into_blocks(row_count: int) -> list[slice]:
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, row_count, _BLOCK_ROWS)]


def _project_features(features: np.ndarray, mean: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the centered `features` times `matrix`, in blocks to avoid a copy of `features`."""
    projected = np.empty((len(features), matrix.shape[1]), np.float32)
    for rows in _split_into_blocks(len(features)):
        projected[rows] = center_features(features[rows], mean) @ matrix
    return projected


def _make_ridge(penalties: np.ndarray, is_penalized: np.ndarray) -> np.ndarray:
    return np.maximum(np.outer(penalties, is_penalized), _MIN_RIDGE)


def _compute_moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance matrix of `features`, in which NaN takes the mean."""
    blocks = _split_into_blocks(len(features))
    counts = sum((~np.isnan(features[rows])).sum(0) for rows in blocks)
    mean = sum(np.nansum(features[rows], 0, float) for rows in blocks) / np.maximum(counts, 1)
    covariance = np.zeros((features.shape[1], features.shape[1]))
    for rows in blocks:
        centered = center_features(features[rows], mean)
        covariance += centered.T @ centered / len(features)
    return mean, covariance


def _fit_basis(features: np.ndarray, is_penalized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean, and a map to uncorrelated columns in which the penalty keeps its form.

    Unpenalized columns are whitened. The others are standardized, regressed on the unpenalized
    ones, and the residuals are rotated to their principal axes.
    """
    mean, covariance = _compute_moments(features)
    correlation, scale = standardize_gram(covariance, mean)
    free_block = np.ix_(~is_penalized, ~is_penalized)
    cross_block = np.ix_(~is_penalized, is_penalized)
    penalized_block = np.ix_(is_penalized, is_penalized)

    eigenvalues, axes = compute_principal_axes(correlation[free_block])
    is_independent = eigenvalues > _MIN_EIGENVALUE
    whitening = axes * is_independent / np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))
    explained = whitening.T @ correlation[cross_block]
    _, rotation = compute_principal_axes(correlation[penalized_block] - explained.T @ explained)

    basis = np.zeros_like(correlation)
    basis[free_block] = whitening
    basis[penalized_block] = rotation
    basis[cross_block] = -whitening @ explained @ rotation
    return mean, scale[:, None] * basis


def _select_penalties(
    features: Float[np.ndarray, "N D"],
    codes: list[np.ndarray],
    is_penalized: Bool[np.ndarray, " D"],
    inner_fold: Int[np.ndarray, " N"],
) -> Float[np.ndarray, " K"]:
    """Select each outcome's penalty by the held-out loss, along a path from strong to weak.

    A penalty is a prior on the size of effects, whatever the number of events. So a rare outcome,
    which cannot select its own, is shrunk towards the penalty that suits all outcomes together.
    """
    outcome_count = len(codes)
    fold_count = _INNER_FOLD_COUNT if len(features) * outcome_count < _MAX_SEARCH_CELLS else 1
    held_out_masks = [inner_fold == fold for fold in range(fold_count)]
    # A code of 0 removes a held-out subject from every risk set.
    training_sets = [
        RiskSets(outcome_codes * ~mask) for outcome_codes in codes for mask in held_out_masks
    ]
    held_out_sets = [
        {
            fold: RiskSets(outcome_codes[mask])
            for fold, mask in enumerate(held_out_masks)
            if mask.any()
        }
        for outcome_codes in codes
    ]
    solver = CoxConjugateGradientSolver(features, training_sets)
    scores = solver.scores.reshape(outcome_count, fold_count, -1)  # A view: it follows the solver.

    penalties = _PENALTIES_PER_FEATURE * is_penalized.sum()
    losses = np.zeros((len(penalties), outcome_count))
    active_outcomes = np.arange(outcome_count)
    for step, penalty in enumerate(penalties):
        model_indices = (active_outcomes[:, None] * fold_count + np.arange(fold_count)).ravel()
        ridge = _make_ridge(np.full(len(model_indices), penalty), is_penalized)
        solver.minimize_loss(model_indices, ridge, _SEARCH_TOLERANCE)
        for outcome in active_outcomes:
            # The later rows keep this loss if the outcome stops here.
            losses[step:, outcome] = sum(
                risk_sets.compute_terms(scores[outcome, fold][held_out_masks[fold]]).loss
                for fold, risk_sets in held_out_sets[outcome].items()
            )
        best_losses = losses[:, active_outcomes].min(0)
        is_promising = losses[step, active_outcomes] < best_losses + _SEARCH_STOP_MARGIN
        active_outcomes = active_outcomes[is_promising]

    steps_from_shared = np.arange(len(penalties)) - losses.sum(1).argmin()
    return penalties[(losses + steps_from_shared[:, None] ** 2 / 2).argmin(0)]
