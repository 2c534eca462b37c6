"""The common style of all figures, and their rendering to SVG, PNG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path, check_overwrite_allowed, write_atomic
from wfm_jax.reports.formatting import format_si

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": COLORS[-1], "linewidth": 1, "linestyle": "--"}
PANEL_WIDTH = 4.2
"""In inches. At a phone's width, one point of such a figure is at least one pixel."""
PANEL_HEIGHT = 3.3

_CREATOR = "wfm_jax"
_FILE_SUFFIXES = (".svg", ".png", ".pdf")
_DPI = 150
_SEQUENTIAL_COLOR_LIMIT = 0.88  # the end of viridis is too pale on white
# The tick positions within a decade, for an axis whose limits exceed each ratio.
_LOG_TICKS_BY_RATIO = {300: (1,), 20: (1, 3), 6: (1, 2, 5), 2: (1, 1.5, 2, 3, 5, 7)}
_RC_PARAMS: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={[color.removeprefix('#') for color in COLORS]})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e8e8e8",
    "legend.fontsize": 8.5,
    "legend.title_fontsize": 8.5,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.7,
    "lines.markersize": 4,
    "font.size": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": _CREATOR,
    "text.parse_math": False,  # a `$` in a column name is literal
}


class Plot(NamedTuple):
    """A `figure` for a report, with its `title` and the `data` that it shows."""

    title: str
    figure: Figure
    data: pd.DataFrame


@contextmanager
def open_figure(
    panel_count: int = 1,
    panel_size: tuple[float, float] = (PANEL_WIDTH, PANEL_HEIGHT),
    stacked: bool = False,
) -> Generator[tuple[Figure, list[Axes]]]:
    """Create a figure, and apply the common style to whatever is drawn inside the context.

    Args:
        panel_count: The number of panels.
        panel_size: The width and height of each panel, in inches.
        stacked: Arrange the panels in a column with a shared x axis, instead of in a row.

    Yields:
        The figure and its panels.
    """
    row_count, column_count = (panel_count, 1) if stacked else (1, panel_count)
    width, height = panel_size
    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure((width * column_count, height * row_count), layout="constrained")
        panels = figure.subplots(row_count, column_count, squeeze=False, sharex=stacked)
        yield figure, list(panels.flat)


def set_log_scale(axes: Axes, which: Literal["x", "y"] = "x") -> None:
    """Make axis `which` of `axes` logarithmic, with ticks that suit the data already plotted."""
    if which == "x":
        axes.set_xscale("log")
        axis = axes.xaxis
    else:
        axes.set_yscale("log")
        axis = axes.yaxis
    low, high = axis.get_view_interval()
    ticks = next((subs for ratio, subs in _LOG_TICKS_BY_RATIO.items() if high > ratio * low), None)
    axis.set_major_locator(ticker.LogLocator(subs=ticks) if ticks else ticker.MaxNLocator(4))
    axis.set_major_formatter(make_si_formatter())
    axis.set_minor_locator(ticker.NullLocator())


def make_si_formatter() -> ticker.Formatter:
    """Return a tick formatter that writes 12,300 as 12.3k."""
    return ticker.FuncFormatter(lambda value, _: format_si(value))


def wrap_label(name: object, width: int = 40, max_lines: int = 2) -> str:
    """Wrap `name` to at most `max_lines` lines of `width` characters.

    A longer name loses its middle, since similar names tend to differ at their ends.
    """
    # SVG is XML, which cannot represent most control characters.
    printable = "".join(character if character.isprintable() else " " for character in str(name))
    text = " ".join(printable.split())
    max_length = width * max_lines
    if len(text) > max_length:
        head_length = max_length // 2
        text = text[:head_length] + "…" + text[head_length + 1 - max_length :]
    lines = textwrap.wrap(text, width)
    if len(lines) > max_lines:
        lines = [text[start : start + width] for start in range(0, len(text), width)]
    return "\n".join(lines)


def get_sequential_colors(count: int) -> Float[np.ndarray, "count 4"]:
    """Return `count` RGBA colors for ordered groups."""
    return matplotlib.colormaps["viridis"](np.linspace(0, _SEQUENTIAL_COLOR_LIMIT, count))


def render_figure(figure: Figure, file_format: str = "svg") -> bytes:
    """Return `figure` encoded as `file_format`, with wfm_jax as its creator in the metadata."""
    buffer = io.BytesIO()
    metadata: dict[str, Any] = {"Software" if file_format == "png" else "Creator": _CREATOR}
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        if file_format == "svg":
            metadata["Date"] = None
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts render it
        figure.savefig(buffer, format=file_format, dpi=_DPI, metadata=metadata)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path`, in the format of its suffix, replacing only a wfm_jax figure."""
    if path.suffix not in _FILE_SUFFIXES:
        raise InputError(f"--plot must end in .svg, .png or .pdf, got {path}.")
    check_overwrite_allowed(path, _CREATOR)
    write_atomic(path, render_figure(figure, path.suffix.removeprefix(".")))
