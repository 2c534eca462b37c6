"""Diagnostics of a fit: identifiability, violated assumptions and the error on held-out runs."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from wfm_jax.core.errors import InputError
from wfm_jax.scaling.laws.fitting import FittedLaw
from wfm_jax.scaling.laws.forms import MAX_EXPONENT, ScalingLaw, SumOfPowers, make_joint_law
from wfm_jax.scaling.laws.run_table import COARSE_TOLERANCE, RunTable, assign_levels, count_levels

_SCALE_NAMES = ("A", "B", "a")
_ASYMPTOTE_NAMES = ("E", "c")
_TYPICAL_EXPONENT = 0.3  # assumed for an axis with two values, which cannot determine one
_MIN_INTERIOR_EXPONENT = 1e-3
_MAX_AXIS_CORRELATION = 0.98
_MAX_RELATIVE_WIDTH = 1  # of a coefficient's interval
_MAX_RELATIVE_ASYMPTOTE_WIDTH = 0.5
_MAX_RELATIVE_OPTIMUM_DISTANCE = 0.5
_MIN_LOSS_INCREASE_RATIO = 1.005
_MIN_REPEATED_PASSES = 1.5
_MIN_VALIDATION_SUBJECTS = 10
_HELD_OUT_QUANTILE = 0.8


@dataclass
class Identifiability:
    """What a grid of runs cannot determine, whatever values it observes.

    Attributes:
        fixed: The coefficients that the fit must hold constant, with their values.
        unidentified_coefficients: The coefficients whose estimates are meaningless.
        unidentified_axes: The indices of the axes that have too few distinct values.
        warnings: One message per such axis, and per pair of collinear axes.
    """

    fixed: dict[str, float] = field(default_factory=dict)
    unidentified_coefficients: set[str] = field(default_factory=set)
    unidentified_axes: set[int] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def assess_identifiability(
    law: ScalingLaw,
    runs: RunTable,
    fixed: Mapping[str, float],
    display_names: Mapping[str, str] | None = None,
) -> Identifiability:
    """Find the coefficients of `law` that the axis values of `runs` cannot determine.

    Args:
        law: The functional form. One that is not a `SumOfPowers` is assessed as the joint law.
        runs: The runs. Their `y` is not used.
        fixed: The coefficients that the user fixed, with their values.
        display_names: Replacements for coefficient names in the warnings.

    Returns:
        The assessment, whose `fixed` extends the argument.
    """
    result = Identifiability(dict(fixed))
    display_names = display_names or {}
    level_counts = [count_levels(values) for values in runs.x.T]
    terms = (law if isinstance(law, SumOfPowers) else make_joint_law()).terms
    for term in terms:
        varied_axes = [axis for axis in term.exponents if level_counts[axis] > 1]
        for axis, exponent in term.exponents.items():
            level_count = level_counts[axis]
            is_shared = sum(exponent in other.exponents.values() for other in terms) > 1
            required_count = 2 if is_shared or len(varied_axes) > 1 or exponent in fixed else 3
            if level_count >= required_count or {term.scale, exponent} <= fixed.keys():
                continue

            unidentified = {term.scale} if is_shared else {term.scale, exponent}
            if set(varied_axes) <= {axis}:  # no other axis distinguishes the term from a constant
                unidentified.add("E")
            result.unidentified_coefficients |= unidentified - fixed.keys()
            result.unidentified_axes.add(axis)
            names = ", ".join(sorted(display_names.get(name, name) for name in unidentified))
            noun = "value" if level_count == 1 else "values"
            result.warnings.append(
                f"The runs have only {level_count} {noun} of {runs.axes[axis]}, so they cannot "
                f"identify {names}. At least {required_count} are required."
            )
            if isinstance(law, SumOfPowers) and not is_shared:
                result.fixed.setdefault(exponent, 0.0 if level_count == 1 else _TYPICAL_EXPONENT)
            if isinstance(law, SumOfPowers) and not varied_axes:
                result.fixed.setdefault(term.scale, 0.0)
    result.warnings += _get_collinearity_warnings(runs, level_counts)
    return result


def _get_collinearity_warnings(runs: RunTable, level_counts: list[int]) -> list[str]:
    varied_axes = [axis for axis, count in enumerate(level_counts) if count > 1]
    warnings = []
    for first, second in itertools.combinations(varied_axes, 2):
        correlation = np.corrcoef(np.log(runs.x[:, [first, second]].T))[0, 1]
        if abs(correlation) > _MAX_AXIS_CORRELATION:
            warnings.append(
                f"{runs.axes[first]} and {runs.axes[second]} are collinear, so the runs cannot "
                "identify their separate effects. Vary one while holding the other constant."
            )
    return warnings


def get_coefficient_warnings(
    coefficients: Mapping[str, Mapping[str, Any]], alternatives: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Warn of each coefficient that is at a bound, has a wide interval or has a distant optimum.

    Scales such as `A` are skipped, since they are strongly correlated with their exponents.

    Args:
        coefficients: The `value`, `low` and `high` of each coefficient.
        alternatives: Each coefficient's values at the other near-optimal fits.

    Returns:
        The warnings, by coefficient name.
    """
    warnings = {}
    for name, interval in coefficients.items():
        value = interval["value"]
        if name in _SCALE_NAMES or value is None or interval.get("fixed"):
            continue
        is_asymptote = name in _ASYMPTOTE_NAMES
        is_exponent = not is_asymptote and not name.startswith("R_")
        max_width = _MAX_RELATIVE_ASYMPTOTE_WIDTH if is_asymptote else _MAX_RELATIVE_WIDTH
        distances = np.abs(alternatives[name] - value)
        distant = alternatives[name][distances > _MAX_RELATIVE_OPTIMUM_DISTANCE * abs(value)]
        if is_exponent and not _MIN_INTERIOR_EXPONENT < abs(value) < MAX_EXPONENT:
            cause = f"it is at a bound of its range, {value:.3g}"
        elif interval["high"] - interval["low"] > abs(value) * max_width:
            cause = f"its interval is {interval['low']:.3g} to {interval['high']:.3g}"
        elif len(distant):
            cause = f"{distant[0]:.3g} fits about as well as {value:.3g}"
        else:
            continue
        warnings[name] = f"{name} is poorly identified: {cause}."
    return warnings


def get_overfitting_warnings(runs: RunTable) -> list[str]:
    """Return a warning if the loss of `runs` rises with more passes over the same data."""
    if not runs.is_loss or not {"params", "tokens", "unique_tokens"} <= set(runs.metadata):
        return []
    length_level = assign_levels(runs.metadata["tokens"].to_numpy())
    frame = runs.metadata.assign(y=runs.y, length=length_level)
    means = frame.groupby(["params", "unique_tokens", "length"]).mean().reset_index()
    best_so_far = means.groupby(["params", "unique_tokens"])["y"].cummin()
    passes = means["tokens"] / means["unique_tokens"]
    rises = (means["y"] > _MIN_LOSS_INCREASE_RATIO * best_so_far) & (passes > _MIN_REPEATED_PASSES)
    if not rises.any():
        return []
    return [
        f"Loss rises with repeats in {rises.sum()} of the settings, from {passes[rises].min():.0f} "
        "passes on. None of the laws models overfitting, so do not extrapolate to longer runs."
    ]


def get_cohort_warnings(runs: RunTable) -> list[str]:
    """Warn if the law ignores a varying subject count, or `runs` has few validation subjects."""
    warnings = []
    metadata = runs.metadata
    if "people" in metadata and {"people", "unique_tokens"}.isdisjoint(runs.axes):
        subject_level = pd.Series(assign_levels(metadata["people"].to_numpy()))
        axis_levels = [assign_levels(values, COARSE_TOLERANCE) for values in runs.x.T]
        if subject_level.groupby(axis_levels).nunique().max() > 1:
            warnings.append(
                "The runs differ in their number of subjects, which this law ignores. "
                "Try --law people."
            )
    if runs.is_loss and "validation_people" in metadata:
        subject_count = metadata["validation_people"].min()
        if subject_count < _MIN_VALIDATION_SUBJECTS:
            warnings.append(
                f"The loss is measured on only {subject_count:.0f} validation subjects, and the "
                "intervals exclude their sampling error. Increase data.validation_share."
            )
    return warnings


def _find_largest_runs(runs: RunTable) -> Bool[np.ndarray, " runs"]:
    """Mark the top fifth: by FLOPs for axes of params and tokens, else by the axes' product."""
    by_compute = "flops" in runs.metadata and runs.axes[:2] == ["params", "tokens"]
    scale = assign_levels(runs.metadata["flops"].to_numpy() if by_compute else runs.x.prod(1))
    return scale >= np.quantile(scale, _HELD_OUT_QUANTILE, method="higher")


def compute_held_out_error(
    runs: RunTable, refit: Callable[[RunTable], FittedLaw]
) -> dict[str, Any] | None:
    """Backtest a law by predicting the largest runs from the others.

    Args:
        runs: All runs.
        refit: Fits the law to a subset of `runs`.

    Returns:
        The number of held-out `runs`, their relative `mean_error` and `worst_error`, and the
        `naive_error` of predicting no improvement on the best remaining run. None if the
        remaining runs are too few to fit.
    """
    is_held_out = _find_largest_runs(runs)
    if is_held_out.all():
        return None
    training_runs = runs.select_rows(~is_held_out)
    try:
        fitted = refit(training_runs)
    except InputError:
        return None
    actual = runs.y[is_held_out]
    errors = np.abs(fitted.predict(runs.x[is_held_out])[0] / actual - 1)
    best_seen = training_runs.y.min() if fitted.law.sign > 0 else training_runs.y.max()
    return {
        "runs": int(is_held_out.sum()),
        "mean_error": float(errors.mean()),
        "worst_error": float(errors.max()),
        "naive_error": float(np.abs(best_seen / actual - 1).mean()),
    }
