"""A batched robust least-squares solver in float64: one fit per start or bootstrap resample."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from wfm_jax.scaling.laws.forms import LogInputs, ScalingLaw, Theta

PerRun = Float[np.ndarray, "fits runs"]
PerFit = Float[np.ndarray, " fits"]

HUBER_DELTA = 1e-3
MIN_FLOOR_FRACTION = 1e-3
"""Lower bound of `E`, relative to the lowest observed value. Below it, log E has no gradient."""

_CHUNK_ELEMENTS = 2**16  # fits x runs solved together, so that the arrays stay in cache
_MAX_ITERATIONS = 300
_NONFINITE_RESIDUAL = 1e50
_MAX_INITIAL_COST = 1e40  # above this, a start has a non-finite residual and is not optimized
_RELATIVE_TOLERANCE = 1e-9
_ABSOLUTE_TOLERANCE = 1e-22
_RELATIVE_RIDGE = 1e-14
_ABSOLUTE_RIDGE = 1e-30
_DAMPING_DECREASE = 0.4
_DAMPING_INCREASE = 5
_MIN_DAMPING = 1e-6
_MAX_DAMPING = 1e9


@dataclass(frozen=True)
class LawSolver:
    """Minimizes the summed Huber loss of a law's log residuals.

    Attributes:
        law: The functional form.
        log_x: The logarithm of each run's axes.
        y: Each run's observed loss or score.
        is_free: Whether each coefficient is optimized. The others keep their initial values.
        least_squares: Minimize the squared linear residuals instead.
    """

    law: ScalingLaw
    log_x: LogInputs
    y: Float[np.ndarray, " runs"]
    is_free: Bool[np.ndarray, " P"]
    least_squares: bool = False

    @property
    def free_count(self) -> int:
        """The number of coefficients that are optimized."""
        return int(self.is_free.sum())

    def compute_residuals(self, theta: Theta) -> PerRun:
        """Return each run's residual under each row of `theta`."""
        with np.errstate(all="ignore"):
            predicted = self.law.predict(theta, self.log_x)
            return predicted - self.y if self.least_squares else np.log(predicted / self.y)

    def compute_costs(self, residuals: PerRun) -> PerRun:
        """Return the loss of each of `residuals`: very large where one is not finite."""
        penalty = _NONFINITE_RESIDUAL
        magnitude = np.abs(np.nan_to_num(residuals, nan=penalty, posinf=penalty, neginf=penalty))
        quadratic_part = magnitude if self.least_squares else np.minimum(magnitude, HUBER_DELTA)
        return quadratic_part * (magnitude - quadratic_part / 2)

    def minimize(self, initial_theta: Theta, weights: PerRun | None = None) -> tuple[Theta, PerFit]:
        """Return the local optimum reached from each row of `initial_theta`, and its cost.

        Each row of `weights` weights the runs in the corresponding fit. The default is 1.
        """
        fit_count = len(initial_theta)
        if weights is None:
            weights = np.ones((fit_count, len(self.y)))
        chunk_count = min(fit_count, 1 + weights.size // _CHUNK_ELEMENTS)
        chunks = np.array_split(np.arange(fit_count), chunk_count)
        with np.errstate(all="ignore"):
            results = [self._minimize_chunk(initial_theta[rows], weights[rows]) for rows in chunks]
        optima, costs = zip(*results, strict=True)
        return np.concatenate(optima), np.concatenate(costs)

    def _minimize_chunk(self, theta: Theta, weights: PerRun) -> tuple[Theta, PerFit]:
        """Update `theta` in place by projected, damped Gauss-Newton steps until each converges."""
        lower, upper = self.law.get_bounds()
        lower = np.r_[np.log(MIN_FLOOR_FRACTION * self.y.min()), lower[1:]]
        residuals = self.compute_residuals(theta)
        cost = (weights * self.compute_costs(residuals)).sum(1)
        damping = np.ones(len(theta))
        active = np.flatnonzero(cost < _MAX_INITIAL_COST)
        for _ in range(_MAX_ITERATIONS):
            if not len(active):
                break
            current = theta[active]
            active_weights = weights[active]
            step, gradient = self._compute_step(
                current, residuals[active], active_weights, damping[active], (lower, upper)
            )

            candidate = np.where(self.is_free, np.clip(current - step, lower, upper), current)
            candidate_residuals = self.compute_residuals(candidate)
            candidate_cost = (active_weights * self.compute_costs(candidate_residuals)).sum(1)
            improved = candidate_cost < cost[active]
            accepted = active[improved]
            theta[accepted] = candidate[improved]
            residuals[accepted] = candidate_residuals[improved]
            cost[accepted] = candidate_cost[improved]

            predicted_decrease = np.abs((step * gradient).sum(1)) * (1 + damping[active])
            damping_factor = np.where(improved, _DAMPING_DECREASE, _DAMPING_INCREASE)
            damping[active] = np.maximum(damping[active] * damping_factor, _MIN_DAMPING)
            tolerance = _RELATIVE_TOLERANCE * cost[active] + _ABSOLUTE_TOLERANCE
            active = active[(predicted_decrease > tolerance) & (damping[active] < _MAX_DAMPING)]
        return theta, cost

    def _compute_step(
        self,
        theta: Theta,
        residuals: PerRun,
        weights: PerRun,
        damping: PerFit,
        bounds: tuple[np.ndarray, np.ndarray],
    ) -> tuple[Theta, Theta]:
        """Return the step to subtract from `theta`, and the gradient of the cost.

        Only residuals within `HUBER_DELTA` contribute to the Gauss-Newton Hessian, and early
        iterations have too few of them. The Hessian of iteratively reweighted least squares (IRLS)
        always gives a descent direction, but converges slowly. `damping` interpolates the two.
        """
        jacobian = np.nan_to_num(self.law.compute_jacobian(theta, self.log_x))
        irls_weights = np.ones_like(residuals)
        if not self.least_squares:
            jacobian /= (self.y * np.exp(residuals))[:, None]
            irls_weights = HUBER_DELTA / np.maximum(np.abs(residuals), HUBER_DELTA)
        gradient = (jacobian @ (weights * irls_weights * residuals)[..., None])[..., 0]

        lower, upper = bounds
        at_active_bound = ((theta <= lower) & (gradient > 0)) | ((theta >= upper) & (gradient < 0))
        is_updated = self.is_free & ~at_active_bound
        hessian_weights = weights * ((irls_weights == 1) + damping[:, None] * irls_weights)
        hessian = (jacobian * hessian_weights[:, None]) @ jacobian.swapaxes(1, 2)
        hessian *= is_updated[:, None] & is_updated[..., None]
        # The ridge bounds the step in directions that the runs do not determine.
        trace = np.trace(hessian, axis1=1, axis2=2)
        ridge = trace * _RELATIVE_RIDGE * (1 + damping**2) + _ABSOLUTE_RIDGE
        hessian += np.eye(len(lower)) * (ridge[:, None] + ~is_updated)[:, None]
        step = np.linalg.solve(hessian, (gradient * is_updated)[..., None])[..., 0]
        return step, gradient
