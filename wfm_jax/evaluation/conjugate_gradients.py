"""Search directions of nonlinear conjugate gradients, for many independent models at once."""

import numpy as np
from jaxtyping import Bool


class ConjugateDirections:
    """Preconditioned Polak-Ribière directions, with restarts. The caller does the line search.

    Args:
        shape: The shape of the gradient matrix, which has an axis of parameters and one of models.
        parameter_axis: The axis of parameters, 0 or 1.
        divide_first: Whether the Polak-Ribière ratio is formed before it multiplies the previous
            direction. It affects only rounding, and so the last bits of a solver's results.

    Attributes:
        direction: The current descent direction of each model.
        squared_norm: Each model's squared gradient norm in the metric of the preconditioner. It
            estimates twice the loss that is left to gain, and serves as the stopping criterion.
    """

    def __init__(
        self, shape: tuple[int, ...], parameter_axis: int, divide_first: bool = False
    ) -> None:
        self._axis = parameter_axis
        self._divide_first = divide_first
        self._gradient = np.zeros(shape)
        self.direction = np.zeros(shape)
        self.squared_norm = np.ones(shape[1 - parameter_axis])

    def update_direction(self, gradient: np.ndarray, preconditioned: np.ndarray) -> None:
        """Compute the next `direction` from `gradient` and its `preconditioned` form."""
        squared_norm = (gradient * preconditioned).sum(self._axis)
        overlap = (preconditioned * self._gradient).sum(self._axis)
        numerator = np.expand_dims(np.maximum(0, squared_norm - overlap), self._axis)
        denominator = np.expand_dims(self.squared_norm, self._axis)
        if self._divide_first:
            direction = numerator / denominator * self.direction - preconditioned
        else:
            direction = self.direction * numerator / denominator - preconditioned

        # A model whose direction does not descend restarts from steepest descent.
        ascending = self._index_models((direction * gradient).sum(self._axis) >= 0)
        direction[ascending] = -preconditioned[ascending]

        self.direction = direction
        self.squared_norm = squared_norm
        self._gradient = gradient

    def keep_models(self, model_mask: Bool[np.ndarray, " models"]) -> None:
        """Drop the state of the models outside `model_mask`, which have converged."""
        index = self._index_models(model_mask)
        self.direction = self.direction[index]
        self.squared_norm = self.squared_norm[model_mask]
        self._gradient = self._gradient[index]

    def _index_models(self, model_mask: np.ndarray) -> tuple[np.ndarray | slice, ...]:
        return (slice(None), model_mask) if self._axis == 0 else (model_mask,)
