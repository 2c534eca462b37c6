"""The figure of `wfm inspect --plot`: a raw file's signals, with their gaps shaded."""

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from wfm_jax.reports.plots.figures import COLORS, open_figure, wrap_label
from wfm_jax.signals.summary import Envelopes

_FIGURE_WIDTH = 11  # inches
_MIN_FIGURE_HEIGHT = 3
_MIN_PANEL_HEIGHT = 1.3


def make_signal_figure(envelopes: Envelopes) -> Figure:
    """Return a figure of `envelopes`, with one panel per channel."""
    times = envelopes.edges[:-1]
    panel_count = len(envelopes.ranges)
    panel_size = (_FIGURE_WIDTH, max(_MIN_PANEL_HEIGHT, _MIN_FIGURE_HEIGHT / panel_count))
    with open_figure(panel_count, panel_size, stacked=True) as (figure, panels):
        for axes, (name, (low, high)) in zip(panels, envelopes.ranges.items(), strict=True):
            is_gap = envelopes.gaps[name]
            # An empty bin is interpolated across, unless it is in a gap, where NaN breaks the line.
            is_drawn = ~np.isnan(low) | is_gap
            axes.fill_between(
                times[is_drawn], low[is_drawn], high[is_drawn], color=COLORS[0], linewidth=0.7
            )
            axes.fill_between(
                envelopes.edges.repeat(2)[1:-1],
                0,
                1,
                where=is_gap.repeat(2),
                color=COLORS[1],
                alpha=0.18,
                linewidth=0,
                transform=axes.get_xaxis_transform(),
            )
            axes.set_title(wrap_label(name, width=100, max_lines=1), loc="left")
        if np.issubdtype(times.dtype, np.datetime64):
            panels[-1].xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
        else:
            panels[-1].set_xlabel("seconds")
        subject = wrap_label(envelopes.subject, width=80, max_lines=1)
        figure.suptitle(f"Subject {subject}. Gaps are shaded.")
    return figure
