"""Predictions of a fitted law: new runs, compute-optimal allocations and gains from doubling."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import resolve_name
from wfm_jax.scaling.laws.fitting import FittedLaw, compute_enclosing_interval
from wfm_jax.scaling.laws.run_table import RunTable

FLOPS_PER_PARAM_AND_TOKEN = 6
"""The approximation C = 6ND for language models, used for tables with no `flops` column."""

_SAME_VALUE_LOG_TOLERANCE = 0.05
_SIZE_GRID_POINTS = 1500
_MAX_SIZE_EXTRAPOLATION = 1e4
_SUBJECTS_AXIS = 1  # in the cohort law
_HOURS_AXIS = 2


def predict_run(
    fitted: FittedLaw, point: Mapping[str, float], unidentified_axes: set[int]
) -> dict[str, Any]:
    """Predict the value of a new run, with a 95% prediction interval.

    The interval combines the uncertainty of the coefficients with the residual noise of one run.

    Args:
        fitted: The law, with bootstrap fits.
        point: The value of each axis, by name.
        unidentified_axes: The indices of axes along which the law cannot extrapolate.

    Returns:
        The point under `at`, and `value`, `low` and `high`.

    Raises:
        InputError: If `point` lacks an axis, is not positive, or changes an unidentified axis.
    """
    runs = fitted.runs
    point = {
        resolve_name(name, runs.axes, "axis", "--predict"): value for name, value in point.items()
    }
    if point.keys() != set(runs.axes) or not all(0 < value < np.inf for value in point.values()):
        raise InputError(
            f"--predict requires a positive value for each of {format_list(runs.axes)}, "
            f"got {point}."
        )
    x = np.array([[point[name] for name in runs.axes]], float)
    for axis in unidentified_axes:
        if np.abs(np.log(runs.x[:, axis] / x[0, axis])).min() > _SAME_VALUE_LOG_TOLERANCE:
            raise InputError(
                f"The runs do not identify the effect of {runs.axes[axis]}, so --predict cannot "
                f"set it to {x[0, axis]:g}. Add runs that vary it."
            )
    replicates = fitted.predict(x)[:, 0]
    noise = np.random.RandomState(0).standard_t(fitted.degrees_of_freedom, len(replicates) - 1)
    replicates[1:] *= np.exp(fitted.residual_std * noise)
    return {"at": point, **compute_enclosing_interval(replicates)}


def estimate_flops_per_token(
    runs: RunTable, params: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Return the training FLOPs per token of models with `params` parameters.

    The result interpolates the exact counts in `runs`, and is proportional to `params` outside
    their range. If `runs` has no FLOP counts, it is `6 * params`.
    """
    if "flops" not in runs.metadata:
        return FLOPS_PER_PARAM_AND_TOKEN * params
    sizes, size_index = np.unique(runs.x[:, 0], return_inverse=True)
    log_ratios = np.log(runs.metadata["flops"].to_numpy() / runs.x[:, 0] / runs.x[:, 1])
    mean_log_ratios = np.bincount(size_index, log_ratios) / np.bincount(size_index)
    return params * np.exp(np.interp(np.log(params), np.log(sizes), mean_log_ratios))


def find_optimal_allocation(fitted: FittedLaw, flops: float) -> dict[str, Any]:
    """Find the compute-optimal model size and token count by grid search.

    Args:
        fitted: A law whose first two axes are parameters and tokens. Any other axis is held at
            its largest observed value.
        flops: The training budget.

    Returns:
        `flops`; intervals for `params`, `tokens` and the `expected` value; and `within_grid`,
        which is true if the optimal size is strictly inside the range of the runs.
    """
    runs = fitted.runs
    min_params = runs.x[:, 0].min()
    max_params = runs.x[:, 0].max()
    # The search starts at the smallest run, since a nearly flat law has a degenerate tiny optimum.
    params = np.geomspace(min_params, max_params * _MAX_SIZE_EXTRAPOLATION, _SIZE_GRID_POINTS)
    x = np.tile(runs.x.max(0), (len(params), 1))
    x[:, 0] = params
    x[:, 1] = flops / estimate_flops_per_token(runs, params)
    predicted = np.nan_to_num(fitted.predict(x), nan=np.inf)
    best = (predicted * fitted.law.sign).argmin(1)
    return {
        "flops": flops,
        "params": compute_enclosing_interval(x[best, 0]),
        "tokens": compute_enclosing_interval(x[best, 1]),
        "expected": compute_enclosing_interval(predicted[np.arange(len(best)), best]),
        "within_grid": bool(min_params < params[best[0]] < max_params),
    }


def compute_doubling_gains(fitted: FittedLaw, unidentified_axes: set[int]) -> dict[str, Any]:
    """Compute the improvement from doubling each axis alone.

    Args:
        fitted: The law, with bootstrap fits.
        unidentified_axes: The indices of the axes to omit.

    Returns:
        Under `from`, the starting point: the largest observed value of every axis. Under `gains`,
        an interval per axis, and the paired differences `people_over_hours` and
        `people_over_params` where the law has those axes.
    """
    axes = fitted.runs.axes
    origin = fitted.runs.x.max(0)
    predicted = fitted.predict(np.vstack([origin, origin * (1 + np.eye(len(axes)))]))
    gains = {
        name: fitted.law.sign * (predicted[:, 0] - predicted[:, 1 + axis])
        for axis, name in enumerate(axes)
        if axis not in unidentified_axes
    }
    is_cohort_law = "beta_hours" in fitted.law.coefficient_names
    if is_cohort_law and unidentified_axes.isdisjoint({_SUBJECTS_AXIS, _HOURS_AXIS}):
        gains["people_over_hours"] = gains[axes[_SUBJECTS_AXIS]] - gains[axes[_HOURS_AXIS]]
    if {"params", "people"} <= gains.keys():
        gains["people_over_params"] = gains["people"] - gains["params"]
    return {
        "from": dict(zip(axes, origin.tolist(), strict=True)),
        "gains": {name: compute_enclosing_interval(gain) for name, gain in gains.items()},
    }
