"""The figures of runs: training curves, probe scores and the reconstruction of a segment."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from wfm_jax.inference.imputer import Reconstruction
from wfm_jax.reports.formatting import format_si
from wfm_jax.reports.plots.figures import (
    COLORS,
    PANEL_WIDTH,
    Plot,
    get_sequential_colors,
    make_si_formatter,
    open_figure,
    wrap_label,
)

_CURVE_COLUMNS = ["step", "loss", "val_loss", "rankme"]
_MAX_CURVE_POINTS = 100
_OBJECTIVE_COLORS = COLORS[:-1]
_UNTRAINED_COLOR = "#8a8a8a"
_MAX_CHANNELS = 6
_CHANNEL_PANEL_SIZE = (2.8 * PANEL_WIDTH, 1.6)


class MetricHistory(NamedTuple):
    """The `records` of a run's `metrics.jsonl`, with its `parameter_count`."""

    parameter_count: int
    records: list[dict[str, Any]]

    def count_values(self, metric: str) -> int:
        """Return the number of records that contain `metric`."""
        return sum(metric in record for record in self.records)


def plot_training_curves(
    title: str, histories: Mapping[str, MetricHistory], metric: Literal["loss", "rankme"]
) -> Plot:
    """Plot a metric against the step, with one line per run, colored by parameter count.

    Args:
        title: The title of the plot.
        histories: The metrics of each run, by its name.
        metric: The metric. With `loss`, validation losses are added as markers.

    Returns:
        The plot, whose data has every record.
    """
    sizes = sorted({history.parameter_count for history in histories.values()})
    colors = dict(zip(sizes, get_sequential_colors(len(sizes)), strict=True))
    is_loss = metric == "loss"
    frames = {}
    with open_figure() as (figure, (axes,)):
        for name, history in histories.items():
            frame = frames[name] = pd.DataFrame(history.records).reindex(columns=_CURVE_COLUMNS)
            color = colors[history.parameter_count]
            curve = _downsample_curve(frame.dropna(subset=metric))
            style: dict[str, Any] = {"linewidth": 0.9, "markersize": 3, "alpha": 0.8}
            axes.plot(curve["step"], curve[metric], "-" if is_loss else "o-", color=color, **style)
            if is_loss:
                style = {"markeredgecolor": "w", "markeredgewidth": 0.5, "zorder": 3}
                axes.plot(frame["step"], frame["val_loss"], "o", color=color, **style)
        for size, color in colors.items():
            axes.plot([], [], color=color, label=format_si(size))
        axes.legend(title="params")
        axes.set(xlabel="step", ylabel="training loss (dots: validation)" if is_loss else "RankMe")
        if not is_loss:
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return Plot(title, figure, pd.concat(frames, names=["run"]).reset_index(0))


def _downsample_curve(curve: pd.DataFrame) -> pd.DataFrame:
    """Average consecutive rows of a long `curve`, to keep the file small and the line legible."""
    window = 1 + len(curve) // _MAX_CURVE_POINTS
    return curve.groupby(np.arange(len(curve)) // window).mean()


def plot_scores_by_objective(rows: pd.DataFrame, score_column: str) -> Plot:
    """Plot the mean of `score_column` in a study's `rows` per objective, and when untrained."""
    untrained_column = f"{score_column}_untrained"
    rows = _select_common_settings(rows.dropna(subset=score_column))
    rows = rows[["run", "objective", score_column, untrained_column]]
    scores = {str(name): runs[score_column] for name, runs in rows.groupby("objective", sort=False)}
    colors = [_OBJECTIVE_COLORS[index % len(_OBJECTIVE_COLORS)] for index in range(len(scores))]
    scores["untrained"] = rows[untrained_column].drop_duplicates()
    colors.append(_UNTRAINED_COLOR)

    positions = range(len(scores))
    means = [values.mean() for values in scores.values()]
    labels = [wrap_label(name.rpartition("/")[2], width=16) for name in scores]
    direction = "lower" if score_column.endswith("mae") else "higher"
    with open_figure() as (figure, (axes,)):
        # Horizontal bars leave room for any number of long labels.
        bars = axes.barh(positions, means, height=0.6, color=colors)
        axes.set_yticks(positions, labels)
        axes.bar_label(bars, fmt="{:.3g}", label_type="center", color="w", weight="bold")
        for position, values in enumerate(scores.values()):
            axes.plot(values, np.full(len(values), position), "k.")
        axes.set(xlabel=f"{wrap_label(score_column, width=30)}\n({direction} is better)")
        axes.invert_yaxis()
        axes.grid(False, axis="y")
    return Plot(f"{score_column} by objective (dots: runs)", figure, rows)


def _select_common_settings(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the runs whose other axis values occur with every objective, or all if none do."""
    grid_axes = [name for name in rows.columns if "." in name or name == "seed"]
    setting = rows[grid_axes].astype(object).fillna("").astype(str).agg("|".join, axis=1)
    objective_counts = rows.groupby(setting)["objective"].transform("nunique")
    is_common = objective_counts == rows["objective"].nunique()
    return rows[is_common] if is_common.any() else rows


def plot_reconstruction(example: Reconstruction, title: str) -> Plot:
    """Plot the first observed channels of `example` with their reconstruction, under `title`."""
    channel_indices = np.flatnonzero(np.isfinite(example.observed).any(1))[:_MAX_CHANNELS]
    columns = {"hour": example.hours}
    with open_figure(len(channel_indices), _CHANNEL_PANEL_SIZE, stacked=True) as (figure, panels):
        for axes, index in zip(panels, channel_indices.tolist(), strict=True):
            _draw_reconstructed_channel(axes, example, index)
            name = example.channels[index]
            columns[f"{name} observed"] = example.observed[index]
            columns[f"{name} reconstructed"] = example.predicted[index]
        panels[-1].set_xlabel("hour")
        figure.legend(
            *panels[0].get_legend_handles_labels(),
            loc="outside upper center",
            ncols=4,
            handlelength=1.2,
            handletextpad=0.4,
            columnspacing=1,
        )
    return Plot(title, figure, pd.DataFrame(columns))


def _draw_reconstructed_channel(axes: Axes, example: Reconstruction, index: int) -> None:
    hours = example.hours
    observed = example.observed[index]
    predicted = example.predicted[index]
    band_style: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "linewidth": 0}
    axes.fill_between(
        hours, 0, 1, np.isnan(observed), color="#e4e4e4", label="missing", **band_style
    )
    axes.fill_between(
        hours, 0, 1, np.isfinite(predicted), color="#fdeee2", label="hidden", **band_style
    )
    axes.plot(hours, observed, color="#444444", linewidth=0.6, label="observed")
    axes.plot(hours, predicted, color=COLORS[1], linewidth=1.4, label="reconstructed")
    axes.set_title(wrap_label(example.channels[index], max_lines=1), loc="left")
    axes.set_xlim(hours[0], hours[-1])
    axes.grid(False)
    if example.is_log_scaled[index]:  # match the scale on which the model predicts
        axes.set_yscale("symlog", linthresh=1, linscale=0.5)
        axes.autoscale_view()  # otherwise the linear scale's margin spans decades below 0
        axes.yaxis.set_major_formatter(make_si_formatter())
