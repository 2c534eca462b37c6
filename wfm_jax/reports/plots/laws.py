"""The figures of a scaling law and the runs that it was fitted to."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from wfm_jax.core.paths import Path
from wfm_jax.reports.formatting import format_si
from wfm_jax.reports.plots.figures import (
    COLORS,
    Plot,
    get_sequential_colors,
    open_figure,
    save_figure,
    set_log_scale,
    wrap_label,
)
from wfm_jax.reports.plots.intervals import compute_error_bars
from wfm_jax.scaling.laws.analysis import LawAnalysis
from wfm_jax.scaling.laws.fitting import FittedLaw
from wfm_jax.scaling.laws.predictions import estimate_flops_per_token, find_optimal_allocation
from wfm_jax.scaling.laws.run_table import COARSE_TOLERANCE, RunTable, assign_levels, count_levels

type _PanelDrawer = Callable[[Axes], pd.DataFrame]
"""Draws one panel, and returns the data that it drew."""

_FILE_PANEL_SIZE = (4.0, 3.5)
_MAX_LEGEND_ENTRIES = 8
_MAX_ENTRIES_IN_ONE_COLUMN = 4
_MIN_RUNS_FOR_UNLABELED_CURVE = 3
_CURVE_POINTS = 50
_BUDGET_POINTS = 12
_BUDGET_EXTRAPOLATION = 10


def plot_law(analysis: LawAnalysis) -> list[Plot]:
    """Return one plot per panel of `analysis`, so that a report can reflow them."""
    plots = []
    for title, draw_panel in _select_panels(analysis).items():
        with open_figure() as (figure, (axes,)):
            plots.append(Plot(title, figure, draw_panel(axes)))
    return plots


def save_law_figure(analysis: LawAnalysis, path: Path) -> None:
    """Write all panels of `analysis` to the image file at `path`, side by side."""
    drawers = _select_panels(analysis)
    with open_figure(len(drawers), _FILE_PANEL_SIZE) as (figure, panels):
        for axes, (title, draw_panel) in zip(panels, drawers.items(), strict=True):
            draw_panel(axes)
            axes.set_title(wrap_label(title))
    save_figure(figure, path)


def _select_panels(analysis: LawAnalysis) -> dict[str, _PanelDrawer]:
    """Return the panels that apply to `analysis`, by title."""
    summary, runs, fitted = analysis
    if fitted is None:
        return {
            f"{runs.y_name} at each budget": partial(_draw_against_axis, runs, None, 0),
            "Best size against compute": partial(_draw_isoflop_optima, analysis),
        }
    drawers: dict[str, _PanelDrawer] = {}
    for axis in _list_varied_axes(runs) or [0]:
        title = f"{runs.y_name} against {runs.axes[axis]}"
        drawers[title] = partial(_draw_against_axis, runs, fitted, axis)
    has_budgets = bool(summary["budgets"])
    if summary["law"] == "joint" and ("flops" in runs.metadata or has_budgets):
        title = f"{runs.y_name} against compute"
        drawers[title] = partial(_draw_against_compute, fitted, has_budgets)
    if any(name.startswith("people_over_") for name in summary["doubling"]["gains"]):
        drawers["Gain from doubling"] = partial(_draw_doubling_gains, analysis)
    return drawers


def _list_varied_axes(runs: RunTable) -> list[int]:
    return [axis for axis, values in enumerate(runs.x.T) if count_levels(values) > 1]


def _make_panel_data(runs: RunTable, curves: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `runs` and the law's `curves`. The column `drawn` is `run` or `law`."""
    points = pd.DataFrame(runs.x, columns=runs.axes)
    points[runs.y_name] = runs.y
    metadata = runs.metadata.drop(columns=points.columns, errors="ignore").reset_index(drop=True)
    kinds = ["run"] + ["law"] * len(curves)
    return pd.concat([points.join(metadata), *curves], keys=kinds, names=["drawn"]).reset_index(0)


def _draw_against_axis(
    runs: RunTable, fitted: FittedLaw | None, axis: int, axes: Axes
) -> pd.DataFrame:
    """Draw `runs.y` against `axis`, with one color and curve per setting of the other axes."""
    other_axes = [index for index in _list_varied_axes(runs) if index != axis]
    other_levels = [assign_levels(runs.x[:, index], COARSE_TOLERANCE) for index in other_axes]
    group_keys = np.column_stack([np.zeros(len(runs)), *other_levels])
    groups, group_index = np.unique(group_keys, axis=0, return_inverse=True)
    label_stride = math.ceil(len(groups) / _MAX_LEGEND_ENTRIES)
    curves = []
    for number, color in enumerate(get_sequential_colors(len(groups))):
        group = runs.select_rows(np.flatnonzero(group_index == number))
        center = np.exp(np.log(group.x).mean(0))
        is_labeled = number % label_stride == 0
        label = ", ".join(format_si(center[index]) for index in other_axes) if is_labeled else None
        order = np.argsort(group.x[:, axis])
        line_format = "o" if fitted else "o-"
        axes.plot(group.x[order, axis], group.y[order], line_format, color=color, label=label)
        if fitted and (is_labeled or len(group) >= _MIN_RUNS_FOR_UNLABELED_CURVE):
            curves.append(_draw_law_curve(axes, fitted, center, axis, color, len(groups) == 1))

    has_large_legend = len(groups) > _MAX_ENTRIES_IN_ONE_COLUMN
    axes.set(xlabel=wrap_label(runs.axes[axis]), ylabel=wrap_label(runs.y_name))
    _set_view(axes, runs.y, top_margins=5 if has_large_legend else 2)
    if other_axes:
        legend_title = wrap_label(", ".join(runs.axes[index] for index in other_axes))
        axes.legend(title=legend_title, ncols=2 if has_large_legend else 1)
    return _make_panel_data(runs, curves)


def _draw_law_curve(
    axes: Axes,
    fitted: FittedLaw,
    center: Float[np.ndarray, " axes"],
    axis: int,
    color: ColorType,
    with_interval: bool,
) -> pd.DataFrame:
    """Draw the law over the observed range of `axis`, with the other axes held at `center`."""
    runs = fitted.runs
    x = np.tile(center, (_CURVE_POINTS, 1))
    x[:, axis] = np.geomspace(runs.x[:, axis].min(), runs.x[:, axis].max(), _CURVE_POINTS)
    predicted = fitted.predict(x)
    axes.plot(x[:, axis], predicted[0], color=color, linewidth=1)
    curve = pd.DataFrame(x, columns=runs.axes)
    curve[runs.y_name] = predicted[0]
    if not with_interval:
        return curve
    low, high = np.nanpercentile(predicted, [2.5, 97.5], axis=0)
    axes.fill_between(x[:, axis], low, high, color=color, alpha=0.15, linewidth=0)
    return curve.assign(low=low, high=high)


def _set_view(axes: Axes, y: np.ndarray, top_margins: int = 2) -> None:
    """Use a log x axis, and show `y` with `top_margins` tenths of its range free for a legend."""
    margin = 0.1 * np.ptp(y) or 0.05 * y.max()
    axes.set_ylim(y.min() - margin, y.max() + top_margins * margin)
    set_log_scale(axes)


def _draw_against_compute(fitted: FittedLaw, with_frontier: bool, axes: Axes) -> pd.DataFrame:
    """Draw the runs against FLOPs, and with `with_frontier` the law at its optimal size."""
    runs = fitted.runs
    if "flops" in runs.metadata:
        flops = runs.metadata["flops"].to_numpy()
    else:
        flops = estimate_flops_per_token(runs, runs.x[:, 0]) * runs.x[:, 1]
    size_level = assign_levels(runs.x[:, 0], COARSE_TOLERANCE)
    colors = get_sequential_colors(size_level.max() + 1)[size_level]
    axes.scatter(flops, runs.y, s=16, c=colors, zorder=3)

    visible_values = runs.y
    curves = []
    if with_frontier:
        budgets = np.geomspace(flops.min(), _BUDGET_EXTRAPOLATION * flops.max(), _BUDGET_POINTS)
        frontier = pd.DataFrame(
            [find_optimal_allocation(fitted, budget)["expected"] for budget in budgets]
        )
        label = "the law, at its optimal size"
        axes.plot(budgets, frontier["value"], "--", color="k", linewidth=1, label=label)
        axes.fill_between(
            budgets,
            frontier["low"],
            frontier["high"],
            color="k",
            alpha=0.1,
            linewidth=0,
            label="95% interval",
        )
        axes.legend()
        visible_values = np.r_[visible_values, frontier["value"]]
        curves.append(frontier.rename(columns={"value": runs.y_name}).assign(flops=budgets))
    axes.set(xlabel="training FLOPs", ylabel=wrap_label(runs.y_name))
    _set_view(axes, visible_values)
    return _make_panel_data(replace(runs, metadata=runs.metadata.assign(flops=flops)), curves)


def _draw_isoflop_optima(analysis: LawAnalysis, axes: Axes) -> pd.DataFrame:
    summary = analysis.summary
    flops = np.array([optimum["flops"] for optimum in summary["optima"]])
    optima = pd.DataFrame([optimum["params"] for optimum in summary["optima"]])
    exponent = summary["coefficients"]["a"]["value"]
    predicted = summary["coefficients"]["G"]["value"] * flops**exponent
    axes.errorbar(flops, optima["value"], compute_error_bars(optima), fmt="o")
    axes.plot(flops, predicted, "--", color="k", linewidth=1, label=f"a = {exponent:.3f}")
    axes.set(xlabel="training FLOPs", ylabel="optimal params")
    axes.legend()
    set_log_scale(axes, "x")
    set_log_scale(axes, "y")
    return optima.rename(columns={"value": "params"}).assign(flops=flops, law=predicted)


def _draw_doubling_gains(analysis: LawAnalysis, axes: Axes) -> pd.DataFrame:
    gains = pd.DataFrame(analysis.summary["doubling"]["gains"]).T
    gains = gains[gains.index.isin(analysis.runs.axes)]
    labels = [wrap_label(name, width=18) for name in gains.index]
    errors = compute_error_bars(gains)
    axes.bar(labels, gains["value"], width=0.6, yerr=errors, color=COLORS, capsize=4)
    axes.set(ylabel=wrap_label(f"improvement in {analysis.runs.y_name}"))
    axes.grid(False, axis="x")
    return gains.rename_axis("doubled").reset_index()
