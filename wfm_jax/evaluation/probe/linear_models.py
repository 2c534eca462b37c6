"""Ridge and logistic heads, fitted for all penalties and targets at once.

Features are standardized on the training rows. The penalty is scikit-learn's: `alpha` for ridge
regression, and 1 / `C` for logistic regression. N counts rows, D features, K output columns and P
penalties.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from scipy.special import expit

from wfm_jax.evaluation.conjugate_gradients import ConjugateDirections
from wfm_jax.evaluation.standardization import compute_principal_axes, standardize_gram

RIDGE_PENALTIES = np.logspace(-1.5, 5.25, 10)
LOGISTIC_PENALTIES = np.logspace(-0.5, 4, 10)

_MAX_SEARCH_CELLS = 30_000
"""Rows times output columns, above which logistic penalties are compared on a sample of rows."""
_EXACT_TOLERANCE = 1e-10
_SAMPLED_TOLERANCE = 1e-2
_REFIT_STEP_SIZE = 0.5**0.5
"""A refit adds sampling noise to a head that already has its own, so a full step counts it twice.
With random labels, 95% intervals cover chance about 80% of the time at 0, and 98% at 1."""
_INTERCEPT_PENALTY = 1e-6  # Keeps the Hessian of a logistic refit invertible.
_INNER_FOLD_COUNT = 4
_MAX_ITERATIONS = 1000
_MAX_LOGIT_STEP = 3  # Far from the optimum, the Newton step length can overshoot.


class FeatureBasis(NamedTuple):
    """A standardization and rotation that makes the training Gram matrix `diag(eigenvalues)`."""

    mean: Float[np.ndarray, " D"]
    rotation: Float[np.ndarray, "D D"]
    eigenvalues: Float[np.ndarray, " D"]

    def make_design_matrix(self, features: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N 1+D"]:
        """Return `features` in this basis, after a column of ones for the intercept."""
        return np.column_stack([np.ones(len(features)), (features - self.mean) @ self.rotation])


class LinearHead(NamedTuple):
    """Fitted `weights` in a `basis`, with the `penalty` selected for each output column."""

    basis: FeatureBasis
    weights: Float[np.ndarray, "1+D K"]
    penalty: Float[np.ndarray, " K"]


def split_training_fold(
    fold: Int[np.ndarray, " N"], subject_index: Int[np.ndarray, " N"], test_fold: int
) -> Int[np.ndarray, " N"]:
    """Return `fold`, with the rows outside `test_fold` split into inner folds by `subject_index`.

    A single training fold could not select a penalty. The inner folds have negative numbers.
    """
    training_mask = fold != test_fold
    subject_ranks = np.unique(subject_index[training_mask], return_inverse=True)[1]
    fold = fold.copy()
    fold[training_mask] = -1 - subject_ranks % _INNER_FOLD_COUNT
    return fold


class CrossValidatedLinearModel:
    """Nested cross-validation of a linear head.

    Each fold's moments are computed once, and every training split sums some of them.

    Args:
        features: Finite features of each row.
        y: The targets. Each column has its own head and penalty.
        fold: The fold of each row.
        subject_index: The subject of each row.
        logistic: Whether the heads are logistic regressions. Otherwise they are ridge regressions.
        component_count: The number of principal components to keep. 0 keeps all.
        tolerance: The stopping criterion of the logistic solver.
        min_sd: A lower bound on each feature's standard deviation, so that a feature in which a few
            training rows happen to agree is not scaled up without limit.
    """

    def __init__(
        self,
        features: Float[np.ndarray, "N D"],
        y: Float[np.ndarray, "N K"],
        fold: Int[np.ndarray, " N"],
        subject_index: Int[np.ndarray, " N"],
        logistic: bool,
        component_count: int = 0,
        tolerance: float = _EXACT_TOLERANCE,
        min_sd: Float[np.ndarray, " D"] | float = 0,
    ) -> None:
        self._shift = features[0]  # A shift leaves the heads unchanged, and preserves precision.
        self._features = features - self._shift
        self._y = y
        self._fold = fold
        self._subject_index = subject_index
        self._logistic = logistic
        self._component_count = component_count
        self._tolerance = tolerance
        self._min_sd = min_sd
        self._fold_ids = frozenset(np.unique(fold).tolist())
        self._penalties = LOGISTIC_PENALTIES if logistic else RIDGE_PENALTIES
        self._regularization_paths: dict[frozenset[int], tuple[FeatureBasis, np.ndarray]] = {}

        augmented = np.column_stack([np.ones(len(features)), self._features, y])
        self._moments = {}
        for fold_id in self._fold_ids:
            fold_rows = augmented[fold == fold_id]
            self._moments[fold_id] = fold_rows.T @ fold_rows

    def fit_head(self, test_fold: int) -> LinearHead:
        """Return the head fitted on all folds but `test_fold`, which also select its penalties."""
        search_model = self._subsampled_model or self
        # The penalty is rescaled to keep its strength per row.
        row_ratio = len(self._features) / len(search_model._features)
        penalty = search_model._select_penalty(test_fold) * row_ratio
        tolerance = self._tolerance if search_model is self else _SAMPLED_TOLERANCE
        basis, weights = self._fit_weights(self._fold_ids - {test_fold}, penalty[None], tolerance)
        return LinearHead(basis, weights[:, 0], penalty)

    def predict_fold(
        self,
        test_fold: int,
        bootstrap_weights: Float[np.ndarray, "N B"],
        test_features: Float[np.ndarray, "n D"] | None = None,
    ) -> Float[np.ndarray, "n K 1+B"]:
        """Predict the rows of one fold with a head fitted on the others, and with its refits.

        Args:
            test_fold: The fold to predict.
            bootstrap_weights: The weight of each row in each resample. A refit is a damped Newton
                step from the fitted head under those weights, at the same penalty.
            test_features: A replacement for the features of `test_fold`. NaN takes the training
                mean.

        Returns:
            Values or logits. The last axis has the fitted head, then each refit.
        """
        head = self.fit_head(test_fold)
        test_mask = self._fold == test_fold
        if test_features is None:
            test_features = self._features[test_mask]
        else:
            test_features = test_features - self._shift
        test_features = np.where(np.isnan(test_features), head.basis.mean, test_features)
        test_design = head.basis.make_design_matrix(test_features)
        design = head.basis.make_design_matrix(self._features[~test_mask])

        # A subject's rows share a weight, so gradients are summed by subject.
        _, first_rows, row_subjects = np.unique(
            self._subject_index[~test_mask], return_index=True, return_inverse=True
        )
        weight_changes = _REFIT_STEP_SIZE * (bootstrap_weights[~test_mask][first_rows] - 1)
        fitted = design @ head.weights
        if self._logistic:
            fitted = expit(fitted)

        outputs = []
        for k, penalty in enumerate(head.penalty):
            residuals = self._y[~test_mask, k] - fitted[:, k]
            residuals_by_subject = csr_array((residuals, (row_subjects, np.arange(len(design)))))
            gradients = (residuals_by_subject @ design).T @ weight_changes
            if self._logistic:
                steps = _solve_logistic_hessian(design, fitted[:, k], penalty, gradients)
            else:
                steps = gradients / np.r_[len(design), head.basis.eigenvalues + penalty][:, None]
            steps = np.insert(steps, 0, 0, axis=1)  # The fitted head itself takes no step.
            outputs.append(test_design @ (head.weights[:, k, None] + steps))
        return np.stack(outputs, 1)

    @cached_property
    def _subsampled_model(self) -> CrossValidatedLinearModel | None:
        """The model on a sample of the rows, if they are too many for a logistic penalty search.

        A subject's segments are highly correlated, so a sample ranks the penalties equally well.
        """
        subject_count = len(np.unique(self._subject_index))
        sample_size = max(_MAX_SEARCH_CELLS // self._y.shape[1], 2 * subject_count)
        if not self._logistic or len(self._features) <= sample_size:
            return None
        rows = np.random.default_rng(0).permutation(len(self._features))[:sample_size]
        return CrossValidatedLinearModel(
            self._features[rows],
            self._y[rows],
            self._fold[rows],
            self._subject_index[rows],
            logistic=True,
            component_count=self._component_count,
            tolerance=_SAMPLED_TOLERANCE,
            min_sd=self._min_sd,
        )

    def _select_penalty(self, test_fold: int) -> Float[np.ndarray, " K"]:
        """Select each column's penalty by leaving out each training fold in turn."""
        training_folds = self._fold_ids - {test_fold}
        if len(training_folds) < 2:
            return np.full(self._y.shape[1], self._penalties[len(self._penalties) // 2])
        losses = [
            self._compute_validation_loss(training_folds - {validation_fold}, validation_fold)
            for validation_fold in training_folds
        ]
        return self._penalties[np.mean(losses, 0).argmin(0)]

    def _compute_validation_loss(
        self, training_folds: frozenset[int], validation_fold: int
    ) -> Float[np.ndarray, "P K"]:
        if training_folds not in self._regularization_paths:  # Each path serves two test folds.
            penalties = np.repeat(self._penalties[:, None], self._y.shape[1], 1)
            path = self._fit_weights(training_folds, penalties, self._tolerance)
            self._regularization_paths[training_folds] = path
        basis, weights = self._regularization_paths[training_folds]
        validation_mask = self._fold == validation_fold
        design = basis.make_design_matrix(self._features[validation_mask])
        outputs = np.tensordot(design, weights, 1)
        y = self._y[validation_mask, None]
        losses = np.logaddexp(0, outputs) - y * outputs if self._logistic else (outputs - y) ** 2
        return losses.mean(0)

    def _fit_weights(
        self, training_folds: frozenset[int], penalties: Float[np.ndarray, "P K"], tolerance: float
    ) -> tuple[FeatureBasis, Float[np.ndarray, "1+D P K"]]:
        feature_count = self._features.shape[1]
        moments = np.sum([self._moments[fold_id] for fold_id in sorted(training_folds)], 0)
        row_count = moments[0, 0]
        means = moments[0, 1:] / row_count
        feature_means, y_means = np.split(means, [feature_count])
        centered = moments[1 : 1 + feature_count, 1:] - row_count * np.outer(feature_means, means)
        gram, cross_moments = np.split(centered, [feature_count], axis=1)

        gram, scale = standardize_gram(gram, feature_means, row_count, self._min_sd)
        eigenvalues, axes = compute_principal_axes(gram, self._component_count)
        basis = FeatureBasis(feature_means, scale[:, None] * axes, np.maximum(eigenvalues, 0))

        if self._logistic:
            training_mask = np.isin(self._fold, list(training_folds))
            design = basis.make_design_matrix(self._features[training_mask])
            y = np.tile(self._y[training_mask], len(penalties))
            weights = _fit_logistic(design, y, basis.eigenvalues, penalties.ravel(), tolerance)
            return basis, weights.reshape(-1, *penalties.shape)
        projections = (basis.rotation.T @ cross_moments)[:, None]
        slopes = projections / (basis.eigenvalues[:, None, None] + penalties)
        intercepts = np.broadcast_to(y_means, (1, *penalties.shape))
        return basis, np.concatenate([intercepts, slopes])


def _solve_logistic_hessian(
    design: Float[np.ndarray, "N 1+D"],
    probabilities: Float[np.ndarray, " N"],
    penalty: float,
    gradients: Float[np.ndarray, "1+D B"],
) -> Float[np.ndarray, "1+D B"]:
    """Return the Newton step for each column of `gradients`, at the fitted `probabilities`."""
    hessian = design.T @ (design * (probabilities * (1 - probabilities))[:, None])
    ridge = np.diag(np.r_[_INTERCEPT_PENALTY, np.full(design.shape[1] - 1, penalty)])
    return np.linalg.solve(hessian + ridge, gradients)


def _fit_logistic(
    design: Float[np.ndarray, "N 1+D"],
    y: Float[np.ndarray, "N K"],
    eigenvalues: Float[np.ndarray, " D"],
    penalties: Float[np.ndarray, " K"],
    tolerance: float,
) -> Float[np.ndarray, "1+D K"]:
    """Fit all columns of `y` by conjugate gradients, preconditioned by the diagonal Gram matrix."""
    ridge = np.vstack([np.zeros(len(penalties)), np.tile(penalties, (len(eigenvalues), 1))])
    gram_diagonal = np.r_[len(design), eigenvalues][:, None]
    prevalence = y.mean(0).clip(1e-6, 1 - 1e-6)
    solution = np.zeros_like(ridge)
    solution[0] = np.log(prevalence / (1 - prevalence))

    # These hold only the columns that have not converged.
    active_columns = np.arange(len(penalties))
    weights = solution.copy()
    logits = design[:, :1] * solution[0]
    search = ConjugateDirections(weights.shape, parameter_axis=0)

    for _ in range(_MAX_ITERATIONS):
        probabilities = 0.5 + 0.5 * np.tanh(0.5 * logits)  # Several times faster than expit.
        hessian_weights = probabilities * (1 - probabilities)
        gradient = design.T @ (probabilities - y) + ridge * weights
        preconditioner = gram_diagonal * (hessian_weights.mean(0) + 1e-9) + ridge
        search.update_direction(gradient, gradient / preconditioner)

        direction = search.direction
        logit_change = design @ direction
        curvature = np.einsum("nk,nk,nk->k", hessian_weights, logit_change, logit_change)
        curvature = curvature + (ridge * direction**2).sum(0)
        step_size = -(direction * gradient).sum(0) / (curvature + 1e-30)
        step_size = np.minimum(step_size, _MAX_LOGIT_STEP / (np.abs(logit_change).max(0) + 1e-30))
        weights = weights + step_size * direction
        logits = logits + step_size * logit_change
        solution[:, active_columns] = weights

        unconverged = search.squared_norm > tolerance
        if not unconverged.any():
            break
        if not unconverged.all():
            search.keep_models(unconverged)
            active_columns = active_columns[unconverged]
            weights = weights[:, unconverged]
            logits = logits[:, unconverged]
            y = y[:, unconverged]
            ridge = ridge[:, unconverged]
    return solution
