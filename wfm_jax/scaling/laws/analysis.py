"""The body of `wfm fit`: from a table of runs to a law with intervals, warnings and predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, format_list, make_unknown_name_error
from wfm_jax.readers.tables.table import Table
from wfm_jax.scaling.laws import diagnostics, forms, predictions
from wfm_jax.scaling.laws.fitting import FittedLaw, compute_enclosing_interval, fit_law
from wfm_jax.scaling.laws.isoflop import fit_isoflop
from wfm_jax.scaling.laws.run_table import METRIC_SIGNS, RunTable, select_runs
from wfm_jax.scaling.laws.solver import MIN_FLOOR_FRACTION


class LawSpec(NamedTuple):
    """A choice of `--law`: its default `axes` columns, and the template of its `formula`."""

    axes: tuple[str, ...]
    formula: str


LAW_SPECS = {
    "joint": LawSpec(("params", "tokens"), "{y} = E {sign} A / {0}^alpha {sign} B / {1}^beta"),
    "power": LawSpec(("flops",), "{y} = a * {0}^b + c"),
    "people": LawSpec(
        ("params", "people", "hours_per_person"),
        "{y} = E {sign} A / {0}^alpha {sign} B / ({1}^beta_people * {2}^beta_hours)",
    ),
    "repeats": LawSpec(
        ("params", "tokens", "unique_tokens"),
        "{y} = E + A / (effective {0})^alpha + B / (effective {1})^beta",
    ),
    "isoflop": LawSpec(("params", "flops"), "best {0} = G * {1}^a"),
}
# The power law is fitted as E + A / x^alpha, and reported as a * x^b + c.
_POWER_LAW_DISPLAY_NAMES = {"A": "a", "alpha": "b", "E": "c"}
_BOOTSTRAP_COUNT_RANGE = (20, 100_000)
_MAX_INCIDENTAL_HOURS_RATIO = 2
_DEFAULT_BUDGET_FACTOR = 10


@dataclass(frozen=True)
class FitOptions:
    """The options of a fit.

    Attributes:
        law: A key of `LAW_SPECS`.
        axes: The columns of the law's axes, in order. If empty, the law's defaults.
        y_name: The column of the loss or score.
        where: Conditions that a run must meet.
        fixed: The values of the coefficients that are not optimized, by name.
        shared_exponent: Constrain beta to equal alpha in the joint law.
        least_squares: Minimize squared residuals instead of the Huber loss of log residuals.
        frontier: Fit only the runs that no cheaper run outperforms.
        bootstrap_count: The number of bootstrap resamples.
        budgets: The FLOP budgets to find the compute-optimal size for.
        prediction_points: The axis values of each new run to predict.
    """

    law: str = "joint"
    axes: Sequence[str] = ()
    y_name: str = "loss"
    where: Sequence[str] = ()
    fixed: Mapping[str, float] = field(default_factory=dict)
    shared_exponent: bool = False
    least_squares: bool = False
    frontier: bool = False
    bootstrap_count: int = 1000
    budgets: Sequence[float] = ()
    prediction_points: Sequence[Mapping[str, float]] = ()


class LawAnalysis(NamedTuple):
    """The result of a fit.

    Attributes:
        summary: The result of `wfm_jax.fit`.
        runs: The runs that were fitted.
        fitted: The parametric law, or None for an isoFLOP analysis.
    """

    summary: dict[str, Any]
    runs: RunTable
    fitted: FittedLaw | None


def analyze_runs(table: Table, options: FitOptions) -> LawAnalysis:
    """Fit a scaling law to a table of runs, and run its diagnostics and predictions.

    Args:
        table: One row per run.
        options: The law, its columns and the predictions to make.

    Returns:
        The summary, with the runs and the fit that it describes.

    Raises:
        InputError: If `options` is invalid for the law, or the runs are too few or not comparable.
    """
    axes = _resolve_axes(options)
    runs, warnings = select_runs(table, axes, options.y_name, options.where)
    if options.law == "people":
        runs = _average_incidental_hours(runs)
    sign = _infer_sign(runs)
    if options.frontier:
        runs = runs.select_frontier(sign)
    _check_options_apply(options, sign)

    if options.law == "isoflop":
        fitted = None
        results = fit_isoflop(runs, sign, options.bootstrap_count, options.budgets)
    else:
        fitted, results = _fit_parametric_law(runs, sign, options)
    warnings += results.pop("warnings")
    warnings += diagnostics.get_overfitting_warnings(runs)
    warnings += diagnostics.get_cohort_warnings(runs)
    held_out = results["held_out"]
    if held_out is None:
        warnings.append("There are too few runs to test the law on its largest ones.")
    elif held_out["mean_error"] > held_out["naive_error"]:
        warnings.append("The law predicts its largest runs worse than assuming no further gain.")

    formula = LAW_SPECS[options.law].formula.format(
        *axes, y=runs.y_name, sign="+" if sign > 0 else "-"
    )
    if options.shared_exponent:
        formula = formula.replace("^beta", "^alpha")
    summary = {
        "law": options.law,
        "formula": formula,
        "runs": len(runs),
        **results,
        "warnings": warnings,
    }
    return LawAnalysis(summary, runs, fitted)


def _resolve_axes(options: FitOptions) -> list[str]:
    """Validate the options that do not depend on the table, and return the axis columns."""
    if options.law not in LAW_SPECS:
        raise make_unknown_name_error("law", options.law, LAW_SPECS)
    check_range("--draws", options.bootstrap_count, *_BOOTSTRAP_COUNT_RANGE)
    for budget in options.budgets:
        check_range("--budget", budget, 1)
    default_axes = LAW_SPECS[options.law].axes
    axes = list(options.axes or default_axes)
    if not len(axes) == len(set(axes)) == len(default_axes):
        raise InputError(
            f"For --law {options.law}, --x must name one distinct column for each of "
            f"{format_list(default_axes)}, got {format_list(axes)}."
        )
    return axes


def _average_incidental_hours(runs: RunTable) -> RunTable:
    """Replace the hours axis by its mean if it varies only through the sampling of subjects."""
    hours = pd.Series(runs.x[:, 2])
    varies_within_cohort = hours.groupby(runs.x[:, 1]).nunique().max() > 1
    if varies_within_cohort or hours.max() > _MAX_INCIDENTAL_HOURS_RATIO * hours.min():
        return runs
    return replace(runs, x=np.column_stack([runs.x[:, :2], np.full(len(runs), hours.mean())]))


def _infer_sign(runs: RunTable) -> int:
    """Return 1 if lower `y` is better, else -1: from its name, or else its trend with scale."""
    if runs.metric:
        return METRIC_SIGNS[runs.metric]
    rises_with_scale = len(runs) > 1 and np.cov(np.log(runs.x).sum(1), runs.y)[0, 1] > 0
    return -1 if rises_with_scale else 1


def _check_options_apply(options: FitOptions, sign: int) -> None:
    """Raise InputError if an option is set that `options.law` does not support."""
    requirements = {
        "--shared-exponent": (options.shared_exponent, ["joint"]),
        "--frontier": (options.frontier, ["power"]),
        "--budget": (options.budgets, ["joint", "repeats", "isoflop"]),
        "--fix": (options.fixed, ["joint", "repeats", "people"]),
        "--predict": (options.prediction_points, ["joint", "repeats", "people", "power"]),
        "--squares": (options.least_squares, ["joint", "repeats", "people", "power"]),
        "A higher-is-better score": (sign < 0, ["joint", "isoflop", "people", "power"]),
    }
    for option, (is_set, laws) in requirements.items():
        if is_set and options.law not in laws:
            raise InputError(
                f"{option} requires one of these laws: {format_list(laws)}. "
                f"Got --law {options.law}."
            )


def _make_law(options: FitOptions, sign: int) -> forms.ScalingLaw:
    match options.law:
        case "joint":
            return forms.make_joint_law(options.shared_exponent, sign)
        case "people":
            return forms.make_cohort_law(sign)
        case "power":
            return forms.make_power_law(sign)
        case _:
            return forms.RepeatedDataLaw()


def _fit_parametric_law(
    runs: RunTable, sign: int, options: FitOptions
) -> tuple[FittedLaw, dict[str, Any]]:
    """Return the fit of `options.law` to `runs`, and its entries of the summary."""
    law = _make_law(options, sign)
    if options.law == "power":
        display_names = _POWER_LAW_DISPLAY_NAMES
    else:
        display_names = {name: name for name in law.coefficient_names}

    def refit_law(subset: RunTable) -> FittedLaw:
        fixed = diagnostics.assess_identifiability(law, subset, options.fixed).fixed
        return fit_law(law, subset, fixed, options.least_squares)

    identifiability = diagnostics.assess_identifiability(law, runs, options.fixed, display_names)
    fitted = fit_law(
        law, runs, identifiability.fixed, options.least_squares, options.bootstrap_count
    )
    unidentified_axes = identifiability.unidentified_axes
    coefficients, coefficient_warnings = _summarize_coefficients(
        fitted, options, identifiability.unidentified_coefficients, display_names
    )
    budgets, budget_warnings = _allocate_budgets(fitted, options, unidentified_axes)
    return fitted, {
        "coefficients": coefficients,
        "warnings": identifiability.warnings + coefficient_warnings + budget_warnings,
        "objective_value": fitted.cost,
        "scatter": fitted.residual_std,
        "held_out": diagnostics.compute_held_out_error(runs, refit_law),
        "budgets": budgets,
        "predictions": [
            predictions.predict_run(fitted, point, unidentified_axes)
            for point in options.prediction_points
        ],
        "doubling": predictions.compute_doubling_gains(fitted, unidentified_axes),
    }


def _summarize_coefficients(
    fitted: FittedLaw, options: FitOptions, unidentified: set[str], display_names: Mapping[str, str]
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return each coefficient's interval by display name, and the warnings about them."""
    factors = {"A": fitted.law.sign, "alpha": -1} if options.law == "power" else {}

    def get_displayed_values(theta: forms.Theta) -> dict[str, np.ndarray]:
        values = fitted.law.get_coefficients(theta)
        return {
            display_name: values[name] * factors.get(name, 1)
            for name, display_name in display_names.items()
        }

    coefficients: dict[str, dict[str, Any]] = {
        name: dict(compute_enclosing_interval(replicates))
        for name, replicates in get_displayed_values(fitted.theta).items()
    }
    for name in unidentified:
        coefficients[display_names[name]] = dict.fromkeys(("value", "low", "high"))
    for name in options.fixed:
        coefficients[name]["fixed"] = True

    alternatives = get_displayed_values(fitted.alternative_optima)
    warnings_by_name = diagnostics.get_coefficient_warnings(coefficients, alternatives)
    floor_is_at_bound = np.exp(fitted.theta[0, 0]) < 2 * MIN_FLOOR_FRACTION * fitted.runs.y.min()
    if floor_is_at_bound and "E" not in {*unidentified, *options.fixed}:
        floor_name = display_names["E"]
        warnings_by_name.pop(floor_name, None)  # so that its replacement comes last
        warnings_by_name[floor_name] = (
            f"{floor_name} is poorly identified: the runs show no floor, so the law's "
            "extrapolations are optimistically biased."
        )
    warnings = list(warnings_by_name.values())
    if len(fitted.runs) <= fitted.solver.free_count + 1:
        warnings.append(
            f"There are only {len(fitted.runs)} runs for {fitted.solver.free_count} coefficients, "
            "so the intervals are unreliable."
        )
    return coefficients, warnings


def _allocate_budgets(
    fitted: FittedLaw, options: FitOptions, unidentified_axes: set[int]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the compute-optimal allocation of each budget, and the warnings about them.

    The default budgets are the FLOPs of the largest run, and 10 times as many.
    """
    runs = fitted.runs
    can_allocate = (
        options.law in ("joint", "repeats")
        and "param" in runs.axes[0].lower()
        and "token" in runs.axes[1].lower()
        and not unidentified_axes
    )
    if not can_allocate:
        warning = "--budget requires the axes params and tokens, in that order and both varied."
        return [], [warning] if options.budgets else []

    if "flops" in runs.metadata:
        max_flops = runs.metadata["flops"].max()
    else:
        max_flops = predictions.FLOPS_PER_PARAM_AND_TOKEN * runs.x[:, :2].prod(1).max()
    budgets = options.budgets or (max_flops, _DEFAULT_BUDGET_FACTOR * max_flops)
    allocations = [predictions.find_optimal_allocation(fitted, flops) for flops in budgets]
    warnings = []
    if outside := [f"{entry['flops']:.3g}" for entry in allocations if not entry["within_grid"]]:
        warnings.append(
            f"At {format_list(outside)} FLOPs the optimal size lies on or past the edge of the "
            "grid."
        )
    return allocations, warnings
