"""The figures of a probe's report."""

import pandas as pd

from wfm_jax.reports.plots.figures import Plot, open_figure, set_log_scale, wrap_label
from wfm_jax.reports.plots.intervals import (
    compute_error_bars,
    draw_diagonal,
    draw_interval_lines,
    plot_forest,
)

SEEN_SUBJECTS_NOTE = "includes subjects seen in pretraining"

_MAX_TARGETS_WITH_FOREST_PLOTS = 6
_MAX_ANNOTATED_TARGETS = 12


def plot_probe_scores(scores: pd.DataFrame) -> list[Plot]:
    """Plot `scores` by target, if they have few, and the model against demographics by metric."""
    plots = []
    by_target = scores[scores["metric"].isin(["mae", "auroc"])].groupby("target", sort=False)
    if by_target.ngroups <= _MAX_TARGETS_WITH_FOREST_PLOTS:
        for target, rows in by_target:
            plots.append(plot_forest(rows, "features", str(target), rows["metric"].iloc[0]))
    for _, rows in scores[scores["metric"].isin(["r2", "auroc"])].groupby("metric"):
        if (rows["features"] == "demographics").sum() > 1:
            plots.append(_plot_against_demographics(rows))
    return [_annotate_leakage(plot) for plot in plots]


def plot_few_shot(scores: pd.DataFrame) -> Plot:
    """Plot one target's few-shot `scores` against the number of labeled subjects."""
    with open_figure() as (figure, (axes,)):
        draw_interval_lines(axes, scores, "shots", "features")
        axes.set(xlabel="labeled subjects (per class)", ylabel=scores["metric"].iloc[0])
        set_log_scale(axes)
        axes.set_xticks(scores["shots"].unique())
    return _annotate_leakage(Plot(f"{scores['target'].iloc[0]}, from few labels", figure, scores))


def _annotate_leakage(plot: Plot) -> Plot:
    """State any leakage in the figure itself, which can be downloaded without the page."""
    if plot.data["includes_seen"].any():
        plot.figure.suptitle(f"({SEEN_SUBJECTS_NOTE})", size=9)
    return plot


def _plot_against_demographics(scores: pd.DataFrame) -> Plot:
    scores = scores[scores["features"].isin(["model", "demographics"])]
    metric = scores["metric"].iloc[0]
    baseline = scores[scores["features"] == "demographics"].set_index("target")
    model = scores[scores["features"] == "model"].set_index("target").loc[baseline.index]
    x = baseline["value"]
    y = model["value"]
    with open_figure() as (figure, (axes,)):
        axes.errorbar(
            x,
            y,
            xerr=compute_error_bars(baseline),
            yerr=compute_error_bars(model),
            fmt="o",
            elinewidth=0.6,
        )
        for target in (y - x).abs().nlargest(_MAX_ANNOTATED_TARGETS).index:
            label = wrap_label(target, width=22, max_lines=1)
            point = (x[target], y[target])
            axes.annotate(label, point, xytext=(4, 4), textcoords="offset points", size=8.5)
        draw_diagonal(axes)
        axes.set(xlabel=f"{metric} of demographics", ylabel=f"{metric} of the model")
    title = f"{metric} against demographics: above the line, the model is better"
    return Plot(title, figure, scores)
