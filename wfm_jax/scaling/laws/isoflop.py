"""IsoFLOP analysis: the optimal model size per FLOP budget and its power law (Porian et al., 2024).

In shapes, `B` counts the noise replicates that follow a point estimate.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.scaling.laws.fitting import compute_enclosing_interval
from wfm_jax.scaling.laws.run_table import COARSE_TOLERANCE, RunTable, assign_levels

_MIN_NOISE_STD = 1e-3
_MIN_SIZES = 3
_MIN_BUDGETS = 2
_PARABOLA_POINTS = 5
_PARABOLA_COEFFICIENTS = 3
_GRID_POINTS_PER_SIZE = 50
_MIN_INTERIOR_FRACTION = 0.5
_DEFAULT_BUDGET_FACTOR = 10


class IsoflopCurve(NamedTuple):
    """The runs of one FLOP budget.

    Attributes:
        flops: The geometric mean of the runs' FLOPs.
        log_sizes: The logarithms of the distinct parameter counts, ascending.
        log_losses: The mean log loss at each size, negated for a score, so that lower is better.
        noise_std: The standard error of an entry of `log_losses`.
    """

    flops: float
    log_sizes: Float[np.ndarray, " sizes"]
    log_losses: Float[np.ndarray, " sizes"]
    noise_std: float


def fit_isoflop(
    runs: RunTable, sign: int, bootstrap_count: int, budgets: Sequence[float]
) -> dict[str, Any]:
    """Fit `optimal params = G * flops^a` to the minima of the isoFLOP curves.

    Args:
        runs: Runs whose axes are parameters and FLOPs.
        sign: 1 if lower values of `runs.y` are better, and -1 otherwise.
        bootstrap_count: The number of noise replicates behind each interval.
        budgets: The FLOP budgets to predict an optimal size for. If empty, 10 times the largest.

    Returns:
        The `coefficients`, `warnings`, `held_out`, `optima` and `budgets` of the fit's summary.

    Raises:
        InputError: If fewer than 2 budgets have an optimum inside their range of sizes.
    """
    rng = np.random.default_rng(0)
    all_curves = _make_curves(runs, sign)
    curves = []
    curve_optima = []
    excluded_budgets = []
    for curve in all_curves:
        optimum = _sample_log_optimum(curve, bootstrap_count, rng)
        if optimum is None:
            excluded_budgets.append(f"{curve.flops:.3g}")
        else:
            curves.append(curve)
            curve_optima.append(optimum)
    if len(curves) < _MIN_BUDGETS:
        raise InputError(
            f"Only {len(curves)} of {len(all_curves)} FLOP budgets have their optimal size inside "
            f"the grid, and {_MIN_BUDGETS} are required. Train {_MIN_SIZES} or more sizes at each "
            "value of train.flops."
        )
    warnings = []
    if excluded_budgets:
        warnings.append(
            f"At {format_list(excluded_budgets)} FLOPs the optimum lies on the edge of the grid, "
            f"or there are fewer than {_MIN_SIZES} sizes. Those budgets are excluded."
        )

    flops = np.array([curve.flops for curve in curves])
    log_optima = np.array(curve_optima)
    # The spacing of the sizes limits the precision of an optimum, so it bounds the standard error.
    spacing = np.array([np.diff(curve.log_sizes).mean() for curve in curves])
    standard_errors = np.maximum(log_optima[:, 1:].std(1), spacing / 3)
    jitter_std = np.sqrt(np.maximum(standard_errors**2 - log_optima[:, 1:].var(1), 0))
    jitter = np.insert(rng.normal(size=(len(curves), bootstrap_count)), 0, 0, axis=1)
    jittered_optima = log_optima + jitter * jitter_std[:, None]
    slope, intercept = _fit_log_linear(flops, jittered_optima, standard_errors)
    exponent = compute_enclosing_interval(slope)
    if exponent["high"] - exponent["low"] > abs(exponent["value"]):
        warnings.append(
            "a is poorly identified: "
            f"its interval is {exponent['low']:.3g} to {exponent['high']:.3g}."
        )

    return {
        "coefficients": {"a": exponent, "G": compute_enclosing_interval(np.exp(intercept))},
        "warnings": warnings,
        "held_out": _compute_held_out_error(curves, log_optima[:, 0], standard_errors),
        "optima": [
            {"flops": curve.flops, "params": compute_enclosing_interval(np.exp(optimum))}
            for curve, optimum in zip(curves, log_optima, strict=True)
        ],
        "budgets": [
            {
                "flops": budget,
                "params": compute_enclosing_interval(np.exp(intercept + slope * np.log(budget))),
            }
            for budget in budgets or [_DEFAULT_BUDGET_FACTOR * flops[-1]]
        ],
    }


def _make_curves(runs: RunTable, sign: int) -> list[IsoflopCurve]:
    """Group `runs` by FLOP budget, in ascending order, and average the seeds of each size."""
    budget_levels = assign_levels(runs.x[:, 1], COARSE_TOLERANCE)
    curves = []
    for level in range(budget_levels.max() + 1):
        budget_runs = runs.select_rows(budget_levels == level)
        sizes, size_index, seed_counts = np.unique(
            budget_runs.x[:, 0], return_inverse=True, return_counts=True
        )
        log_sizes = np.log(sizes)
        run_log_losses = sign * np.log(budget_runs.y)
        log_losses = np.bincount(size_index, run_log_losses) / seed_counts
        if degrees_of_freedom := len(budget_runs) - len(sizes):
            squared_error = ((run_log_losses - log_losses[size_index]) ** 2).sum()
            noise_std = np.sqrt(squared_error / degrees_of_freedom / seed_counts.mean())
        else:
            noise_std = _estimate_noise_from_parabola(log_sizes, log_losses)
        flops = float(np.exp(np.log(budget_runs.x[:, 1]).mean()))
        curves.append(IsoflopCurve(flops, log_sizes, log_losses, max(noise_std, _MIN_NOISE_STD)))
    return curves


def _estimate_noise_from_parabola(log_sizes: np.ndarray, log_losses: np.ndarray) -> float:
    """Return the residual standard deviation of a parabola through the sizes nearest the best."""
    nearest = np.argsort(np.abs(log_sizes - log_sizes[log_losses.argmin()]))[:_PARABOLA_POINTS]
    degrees_of_freedom = len(nearest) - _PARABOLA_COEFFICIENTS
    if degrees_of_freedom < 1:
        return 0.0
    centered_sizes = log_sizes[nearest] - log_sizes[nearest].mean()
    squared_error = np.polyfit(centered_sizes, log_losses[nearest], 2, full=True)[1]
    return float(np.sqrt(squared_error.sum() / degrees_of_freedom))


def _sample_log_optimum(
    curve: IsoflopCurve, bootstrap_count: int, rng: np.random.Generator
) -> Float[np.ndarray, " 1+B"] | None:
    """Return the optimal log size of `curve`, followed by those of its noisy replicates.

    The result is None if the optimum, or that of most replicates, is at an end of the curve.
    """
    size_count = len(curve.log_sizes)
    if size_count < _MIN_SIZES:
        return None
    noise = curve.noise_std * rng.normal(size=(size_count, 1 + bootstrap_count))
    noise[:, 0] = 0
    noisy_losses = curve.log_losses[:, None] + noise
    spline = scipy.interpolate.Akima1DInterpolator(curve.log_sizes, noisy_losses)
    grid = np.linspace(curve.log_sizes[0], curve.log_sizes[-1], _GRID_POINTS_PER_SIZE * size_count)
    best = spline(grid).argmin(0)
    is_interior = (best > 0) & (best < len(grid) - 1)
    if not is_interior[0] or is_interior.mean() < _MIN_INTERIOR_FRACTION:
        return None
    replacements = rng.choice(grid[best[is_interior]], 1 + bootstrap_count)
    return np.where(is_interior, grid[best], replacements)


def _fit_log_linear(
    flops: Float[np.ndarray, " budgets"],
    log_optima: Float[np.ndarray, "budgets ..."],
    standard_errors: Float[np.ndarray, " budgets"],
) -> Float[np.ndarray, "2 ..."]:
    """Return the slope and intercept of `log_optima` on log `flops`, by weighted least squares."""
    return np.polyfit(np.log(flops), log_optima, 1, w=1 / standard_errors)


def _compute_held_out_error(
    curves: list[IsoflopCurve],
    log_optima: Float[np.ndarray, " budgets"],
    standard_errors: Float[np.ndarray, " budgets"],
) -> dict[str, Any] | None:
    """Predict the last budget's optimum from the others. The naive guess is the one before it."""
    if len(curves) <= _MIN_BUDGETS:
        return None
    flops = np.array([curve.flops for curve in curves])
    line = _fit_log_linear(flops[:-1], log_optima[:-1], standard_errors[:-1])
    guesses = np.array([np.polyval(line, np.log(flops[-1])), log_optima[-2]])
    error, naive_error = np.abs(np.expm1(guesses - log_optima[-1])).tolist()
    return {
        "runs": len(curves[-1].log_sizes),
        "mean_error": error,
        "worst_error": error,
        "naive_error": naive_error,
    }
