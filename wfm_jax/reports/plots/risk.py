"""The figures of a risk model's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from wfm_jax.reports.formatting import format_number
from wfm_jax.reports.plots.figures import REFERENCE_LINE_STYLE, Plot, open_figure
from wfm_jax.reports.plots.intervals import draw_diagonal, draw_interval_lines

_MIN_NET_BENEFIT_RANGE = 1e-6


def plot_against_baseline(scores: pd.DataFrame, model: str, baseline: str) -> Plot:
    """Plot each outcome's Harrell's C in `scores`, for the features `model` against `baseline`."""
    values = scores.pivot(index="outcome", columns="features", values="value")[[baseline, model]]
    with open_figure() as (figure, (axes,)):
        axes.plot(values[baseline], values[model], "o", alpha=0.6)
        draw_diagonal(axes)
        axes.set(xlabel=f"C of {baseline}", ylabel=f"C of {model}")
    title = f"Each outcome against {baseline}: above the line, the model is better"
    return Plot(title, figure, values.reset_index())


def plot_washout(scores: pd.DataFrame) -> Plot:
    """Plot the Harrell's C in `scores` against the washout, with one line per feature set."""
    scores = scores.fillna({"washout": 0})
    with open_figure() as (figure, (axes,)):
        draw_interval_lines(axes, scores, "washout", "features")
        axes.set(xlabel="follow-up excluded", ylabel="Harrell's C")
    return Plot("Washout: a decline suggests illness that had already begun", figure, scores)


def plot_loadings(loadings: Mapping[str, float]) -> Plot:
    """Plot a histogram of the outcomes' `loadings` on the shared risk axis."""
    label = "correlation with the axis"
    values = pd.Series(loadings, name=label)
    with open_figure() as (figure, (axes,)):
        axes.hist(values, bins=25)
        axes.axvline(0, **REFERENCE_LINE_STYLE)
        axes.set(xlabel=label, ylabel="outcomes")
    return Plot("Loadings", figure, values.rename_axis("outcome").reset_index())


def plot_calibration(curves: Sequence[Mapping[str, Any]]) -> Plot:
    """Plot observed against predicted risk for one outcome, whose `curves` differ in horizon."""
    points = pd.concat([pd.DataFrame(curve) for curve in curves])
    labels = [f"by {format_number(horizon)}" for horizon in points["horizon"]]
    estimates = points.assign(value=points["observed"], label=labels)
    with open_figure() as (figure, (axes,)):
        draw_interval_lines(axes, estimates, "predicted", "label")
        draw_diagonal(axes)
        axes.set(xlabel="predicted risk", ylabel="observed risk")
    return Plot(f"{curves[0]['outcome']}: calibration", figure, points)


def plot_decision_curve(curve: Mapping[str, Any]) -> Plot:
    """Plot the net benefit in `curve`, of one outcome and horizon, against the risk threshold."""
    points = pd.DataFrame(curve)
    maximum = max(points["model"].max(), points["everyone"].max(), _MIN_NET_BENEFIT_RANGE)
    with open_figure() as (figure, (axes,)):
        axes.plot(points["threshold"], points["model"], "o-", label="treat by the model")
        axes.plot(points["threshold"], points["everyone"], label="treat all")
        axes.axhline(0, label="treat none", **REFERENCE_LINE_STYLE)
        axes.set(xlabel="risk threshold", ylabel="net benefit")
        axes.set_ylim(-0.25 * maximum, 1.1 * maximum)
        axes.legend()
    title = f"{curve['outcome']}: decisions by {format_number(curve['horizon'])}"
    return Plot(title, figure, points)
