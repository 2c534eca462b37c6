"""Multi-start fitting of a scaling law, with a bootstrap over runs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.evaluation.bootstrap import (
    Interval,
    compute_percentile_interval,
    draw_multinomial_weights,
)
from wfm_jax.scaling.laws.forms import ScalingLaw, Theta
from wfm_jax.scaling.laws.run_table import RunTable
from wfm_jax.scaling.laws.solver import LawSolver

_NEAR_OPTIMAL_COST_RATIO = 1.01
_MAX_DISTINCT_OPTIMA = 20
_MIN_GROUPS_TO_RESAMPLE = 3
_SMALLEST_FIXED_VALUE = 1e-80  # replaces 0, which has no logarithm


@dataclass(frozen=True)
class FittedLaw:
    """A scaling law fitted to a table of runs.

    Attributes:
        solver: The form, the observations and the loss of the fit.
        runs: The runs that were fitted.
        theta: The best fit in row 0, followed by one fit per bootstrap resample.
        cost: The summed loss of the best fit.
        alternative_optima: Other local optima whose cost is within 1% of `cost`.
    """

    solver: LawSolver
    runs: RunTable
    theta: Theta
    cost: float
    alternative_optima: Theta

    @property
    def law(self) -> ScalingLaw:
        """The functional form."""
        return self.solver.law

    @property
    def degrees_of_freedom(self) -> int:
        """The number of runs minus the number of free coefficients, and at least 1."""
        return max(1, len(self.runs) - self.solver.free_count)

    @property
    def residual_std(self) -> float:
        """The standard deviation of the runs' log residuals."""
        residuals = np.log(self.predict(self.runs.x)[0] / self.runs.y)
        return float(np.sqrt((residuals**2).sum() / self.degrees_of_freedom))

    def predict(self, x: Float[np.ndarray, "points axes"]) -> Float[np.ndarray, "1+B points"]:
        """Return the values at `x` of the best fit and of each of the `B` bootstrap fits."""
        with np.errstate(all="ignore"):
            return self.law.predict(self.theta, np.log(x))


def fit_law(
    law: ScalingLaw,
    runs: RunTable,
    fixed: Mapping[str, float],
    least_squares: bool = False,
    bootstrap_count: int = 0,
) -> FittedLaw:
    """Fit `law` to `runs` from a grid of starting points, and refit it to bootstrap resamples.

    Args:
        law: The functional form.
        runs: The observations.
        fixed: The values of the coefficients that are not optimized, by name.
        least_squares: Minimize squared residuals instead of the Huber loss of log residuals.
        bootstrap_count: The number of resamples.

    Returns:
        The best fit and the bootstrap fits.

    Raises:
        InputError: If `fixed` is invalid, or there are fewer runs than free coefficients.
    """
    log_x = np.log(runs.x)
    guesses = law.make_initial_guesses(log_x, runs.y)
    for name, value in fixed.items():
        if name not in law.coefficient_names:
            raise make_unknown_name_error("coefficient", name, law.coefficient_names)
        check_range(f"--fix {name}", value, 0)
        index = law.coefficient_names.index(name)
        is_log_scaled = law.is_log_scaled[index]
        guesses[:, index] = np.log(max(value, _SMALLEST_FIXED_VALUE)) if is_log_scaled else value

    is_free = ~np.isin(law.coefficient_names, list(fixed))
    solver = LawSolver(law, log_x, runs.y, is_free, least_squares)
    if len(runs) < solver.free_count:
        raise InputError(
            f"{len(runs)} runs cannot determine {solver.free_count} coefficients. Add runs, or "
            "fit one axis with --law power."
        )
    optima, costs = solver.minimize(np.unique(guesses, axis=0))
    best_optima = _select_best_optima(optima, costs)

    theta = best_optima[:1]
    if bootstrap_count:
        weights = draw_run_weights(runs.group_ids, bootstrap_count)
        # Each resample starts from the optimum that has the lowest cost under its weights.
        run_costs = solver.compute_costs(solver.compute_residuals(best_optima))
        initial_theta = best_optima[(weights @ run_costs.T).argmin(1)]
        bootstrap_theta, _ = solver.minimize(initial_theta, weights)
        theta = np.concatenate([theta, bootstrap_theta])
    return FittedLaw(solver, runs, theta, float(costs.min()), best_optima[1:])


def _select_best_optima(optima: Theta, costs: Float[np.ndarray, " fits"]) -> Theta:
    """Return the near-optimal `optima` that differ at one decimal place, in order of cost."""
    order = np.argsort(costs)
    near_optimal = optima[order[costs[order] <= _NEAR_OPTIMAL_COST_RATIO * costs.min()]]
    _, first_indices = np.unique(near_optimal.round(1), axis=0, return_index=True)
    return near_optimal[np.sort(first_indices)][:_MAX_DISTINCT_OPTIMA]


def draw_run_weights(
    group_ids: Int[np.ndarray, " runs"], bootstrap_count: int
) -> Float[np.ndarray, "B runs"]:
    """Return each run's multiplicity in each of `bootstrap_count` resamples.

    Runs with equal `group_ids` are resampled together, unless there are fewer than 3 groups.
    """
    groups, group_index = np.unique(group_ids, return_inverse=True)
    if len(groups) < _MIN_GROUPS_TO_RESAMPLE:
        groups = group_index = np.arange(len(group_ids))
    return draw_multinomial_weights(len(groups), bootstrap_count)[1:, group_index]


def compute_enclosing_interval(replicates: Float[np.ndarray, " 1+B"]) -> Interval:
    """Return the 95% percentile interval of `replicates`, widened to contain `replicates[0]`.

    The point estimate of a skewed fit can lie outside the percentiles of its resamples.
    """
    interval = compute_percentile_interval(replicates)
    value = interval["value"]
    return Interval(value=value, low=min(interval["low"], value), high=max(interval["high"], value))
