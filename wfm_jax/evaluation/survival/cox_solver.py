"""Preconditioned conjugate gradients on many Cox models that share their features."""

import numpy as np
from jaxtyping import Float, Int

from wfm_jax.evaluation.conjugate_gradients import ConjugateDirections
from wfm_jax.evaluation.survival.likelihood import RiskSets

_MAX_ITERATIONS = 300
_MAX_BACKTRACKS = 20
_MAX_SCORE_STEP = 10  # Far from the optimum, the Newton step length can be enormous.
_LOSS_SLACK = 1e-6


class CoxConjugateGradientSolver:
    """Minimizes the penalized loss of M models, with two matmuls per iteration for all of them.

    Args:
        features: Features with uncorrelated columns. A model's Hessian is then close to its number
            of events times their variances, which serves as the preconditioner.
        models: The risk sets of each model.

    Attributes:
        weights: The current weights, of shape [M, D].
        scores: The current log hazards, of shape [M, N]. They are updated in place.
    """

    def __init__(self, features: Float[np.ndarray, "N D"], models: list[RiskSets]) -> None:
        self._features = features
        self._models = models
        variances = np.einsum("nd,nd->d", features, features, dtype=float) / len(features)
        self._hessian_diagonal = np.outer([len(model.cases) for model in models], variances)
        self.weights = np.zeros_like(self._hessian_diagonal)
        self.scores = np.zeros((len(models), len(features)), features.dtype)
        self._buffer = np.empty_like(self.scores)
        for index, model in enumerate(models):
            self._buffer[index] = model.compute_gradient(model.compute_terms(self.scores[index]))
        self._loss_gradient = (self._buffer @ features).astype(float)

    def minimize_loss(
        self,
        model_indices: Int[np.ndarray, " m"],
        ridge: Float[np.ndarray, "m D"],
        tolerance: float,
    ) -> None:
        """Optimize the models `model_indices` under their `ridge` penalties, from where they are.

        A model stops once it expects to gain less than about `tolerance` in log likelihood.
        """
        search = ConjugateDirections(ridge.shape, parameter_axis=1, divide_first=True)
        for _ in range(_MAX_ITERATIONS):
            gradient = self._loss_gradient[model_indices] + ridge * self.weights[model_indices]
            preconditioner = self._hessian_diagonal[model_indices] + ridge
            search.update_direction(gradient, gradient / preconditioner)
            unconverged = search.squared_norm > tolerance
            if not unconverged.any():
                return
            search.keep_models(unconverged)
            model_indices = model_indices[unconverged]
            ridge = ridge[unconverged]

            # Each row holds a model's change of scores, and then its gradient at the new scores.
            buffer = self._buffer[: len(model_indices)]
            np.matmul(search.direction.astype(buffer.dtype), self._features.T, out=buffer)
            for row, model_index in enumerate(model_indices):
                score_change = buffer[row].astype(float)
                buffer[row] = self._take_step(
                    model_index, search.direction[row], score_change, ridge[row]
                )
            self._loss_gradient[model_indices] = buffer @ self._features

    def _take_step(
        self,
        model_index: int,
        direction: Float[np.ndarray, " D"],
        score_change: Float[np.ndarray, " N"],
        ridge: Float[np.ndarray, " D"],
    ) -> Float[np.ndarray, " N"]:
        """Take a backtracking Newton step along `direction`. Return the new gradient in scores."""
        model = self._models[model_index]
        weights = self.weights[model_index]
        scores = self.scores[model_index]
        current = model.compute_terms(scores)
        ridge_slope = ridge * weights @ direction
        ridge_curvature = ridge @ direction**2
        slope = self._loss_gradient[model_index] @ direction + ridge_slope
        curvature = model.compute_curvature(current, score_change) + ridge_curvature
        step_size = -slope / max(curvature, 1e-300)
        step_size = min(step_size, _MAX_SCORE_STEP / max(np.abs(score_change).max(), 1e-30))
        for _ in range(_MAX_BACKTRACKS):
            proposed = model.compute_terms(scores + step_size * score_change)
            penalty_change = step_size * (ridge_slope + step_size * ridge_curvature / 2)
            if proposed.loss + penalty_change < current.loss + _LOSS_SLACK:
                break
            step_size /= 2
        weights += step_size * direction
        scores += step_size * score_change
        return model.compute_gradient(proposed)
