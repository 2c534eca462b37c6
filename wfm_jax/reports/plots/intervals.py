"""Plots of estimates: rows that have a `value`, and an interval from `low` to `high`."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from wfm_jax.reports.plots.figures import (
    COLORS,
    REFERENCE_LINE_STYLE,
    Plot,
    open_figure,
    wrap_label,
)

MAX_LABELED_ROWS = 15
_MAX_ROWS_WITH_TWO_LINE_LABELS = 8
_LABEL_WIDTH = 22
_DENSE_STYLE: dict[str, Any] = {"markersize": 2, "elinewidth": 0.4, "ecolor": COLORS[5]}


def compute_error_bars(estimates: pd.DataFrame) -> Float[np.ndarray, "2 rows"]:
    """Return the distances from the `value` of each of `estimates` to its `low` and `high`."""
    limits = estimates[["low", "high"]].to_numpy(float).T
    return np.abs(limits - estimates["value"].to_numpy(float))


def plot_forest(
    estimates: pd.DataFrame,
    label_column: str,
    title: str,
    x_label: str,
    reference: float | None = None,
) -> Plot:
    """Draw a forest plot: one horizontal interval per row.

    Args:
        estimates: The rows. More than `MAX_LABELED_ROWS` are sorted by value and not labeled.
        label_column: The column that names each row.
        title: The title of the plot.
        x_label: The quantity that is estimated.
        reference: The position of a vertical line, such as the chance level.

    Returns:
        The plot.
    """
    row_count = len(estimates)
    is_labeled = row_count <= MAX_LABELED_ROWS
    if not is_labeled:
        estimates = estimates.sort_values("value", ascending=False)
    positions = np.arange(row_count) + 1
    errors = compute_error_bars(estimates)
    style = {} if is_labeled else _DENSE_STYLE
    with open_figure() as (figure, (axes,)):
        axes.errorbar(estimates["value"], positions, xerr=errors, fmt="o", **style)
        if is_labeled:
            max_lines = 2 if row_count <= _MAX_ROWS_WITH_TWO_LINE_LABELS else 1
            labels = [wrap_label(name, _LABEL_WIDTH, max_lines) for name in estimates[label_column]]
            axes.set_yticks(positions, labels, size=9)
            axes.locator_params("x", nbins=4)
        if reference is not None:
            axes.axvline(reference, **REFERENCE_LINE_STYLE)
        axes.set(xlabel=x_label, ylabel="" if is_labeled else f"{label_column}, by rank")
        axes.set_ylim(row_count * 1.02 + 0.5, 0.5 - row_count * 0.02)  # the first row on top
    return Plot(title, figure, estimates)


def draw_interval_lines(
    axes: Axes, estimates: pd.DataFrame, x_column: str, group_column: str
) -> None:
    """Draw `estimates` against `x_column` on `axes`, as one line per value of `group_column`."""
    for name, group in estimates.groupby(group_column, sort=False):
        line = group.sort_values(x_column, kind="stable")
        axes.errorbar(line[x_column], line["value"], compute_error_bars(line), fmt="o-", label=name)
    axes.legend()


def draw_diagonal(axes: Axes) -> None:
    """Give both axes of `axes` the range of the data already plotted, and draw the line y = x."""
    limits = [*axes.get_xlim(), *axes.get_ylim()]
    low = min(limits)
    high = max(limits)
    axes.set(xlim=(low, high), ylim=(low, high))
    axes.axline((low, low), slope=1, **REFERENCE_LINE_STYLE)
