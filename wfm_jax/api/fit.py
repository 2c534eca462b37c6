"""`wfm fit`."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.scaling.laws.analysis import FitOptions, analyze_runs
from wfm_jax.scaling.laws.run_table import read_run_table


def fit(
    table: PathLike | pd.DataFrame,
    law: str = "joint",
    x: Sequence[str] | str = (),
    y: str = "loss",
    where: Sequence[str] | str = (),
    budget: Sequence[float] | float = (),
    predict: Sequence[Mapping[str, float]] | Mapping[str, float] = (),
    fix: Mapping[str, float] | None = None,
    shared_exponent: bool = False,
    squares: bool = False,
    frontier: bool = False,
    draws: int = 1000,
    plot: PathLike | None = None,
    decimal: str | None = None,
) -> dict[str, Any]:
    """Fit a scaling law to a table of runs, with 95% bootstrap intervals.

    Args:
        table: A study's directory, or a table file or data frame with one row per run.
        law: The functional form: `"joint"`, `"people"`, `"power"`, `"repeats"` or `"isoflop"`.
        x: The columns of the law's axes, in order. By default, the form's usual columns.
        y: The column of the loss or score to fit.
        where: Conditions that a run must meet, such as `"objective=masked"` or `"flops<1e15"`.
        budget: FLOP budgets for which to find the compute-optimal model size. By default, the
            largest run's FLOPs and 10 times as many; for `"isoflop"`, only the latter.
        predict: The axis values of new runs to predict, such as `{"params": 1e6, "tokens": 2e7}`.
        fix: Values at which to hold coefficients, by name.
        shared_exponent: Constrain beta to equal alpha in the joint law.
        squares: Minimize squared residuals instead of the Huber loss of log residuals.
        frontier: Fit the power law only to the runs that no cheaper run outperforms.
        draws: The number of bootstrap resamples.
        plot: An `.svg`, `.png` or `.pdf` file in which to plot the runs and the law.
        decimal: The decimal separator, `"."` or `","`, for a file in which 1,234 is ambiguous.

    Returns:
        `law`, `formula`, the number of `runs`, the `coefficients`, the backtest `held_out`, the
        optimal allocation of the `budgets`, and `warnings`. A parametric law adds
        `objective_value`, the residual `scatter`, `predictions` and the gains from `doubling` each
        axis. `"isoflop"` adds each curve's `optima`. An estimate has `value`, `low` and `high`.
    """
    options = FitOptions(
        law=law,
        axes=parse_name_list(x),
        y_name=y,
        where=parse_name_list(where),
        fixed=fix or {},
        shared_exponent=shared_exponent,
        least_squares=squares,
        frontier=frontier,
        bootstrap_count=draws,
        budgets=list(budget) if isinstance(budget, Sequence) else [budget],
        prediction_points=[predict] if isinstance(predict, Mapping) else list(predict),
    )
    analysis = analyze_runs(read_run_table(table, decimal), options)
    if plot is not None:
        from wfm_jax.reports.plots.laws import save_law_figure  # Matplotlib is slow to import

        save_law_figure(analysis, to_path(plot))
    return analysis.summary
