"""Rendering of a report as one HTML file that loads no resource and runs no script."""

import base64
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from wfm_jax.core.names import normalize_name
from wfm_jax.core.table_io import format_csv
from wfm_jax.reports.formatting import format_number
from wfm_jax.reports.plots.figures import PANEL_WIDTH, Plot, render_figure

PAGE_MARKER = '<meta name="generator" content="wfm_jax">'
"""Present in `page.html`. An existing file is overwritten only if it contains this."""

_MAX_FILE_STEM_LENGTH = 60


@dataclass
class ReportSection:
    """A section of a report. `page.html` renders its attributes in this order.

    Attributes:
        title: The heading.
        introduction: A paragraph under the heading.
        warnings: Highlighted paragraphs.
        plots: Figures, each with links to its SVG and its data.
        sentences: A bulleted list.
        table: A table.
        row_headings: Empty, or one per row of `table`. Each is shown where it changes.
    """

    title: str
    introduction: str = ""
    warnings: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    table: pd.DataFrame | None = None
    row_headings: list[str] = field(default_factory=list)


class _EmbeddedPlot(NamedTuple):
    """A plot as data URIs, for `page.html`. A wide one has a second image for narrow screens."""

    title: str
    file_stem: str
    image_uri: str
    narrow_image_uri: str | None
    data_uri: str


def render_page(
    title: str, introduction: str, is_simulated: bool, sections: list[ReportSection]
) -> str:
    """Return a page of `title`, `introduction` and `sections`, with a note if `is_simulated`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("wfm_jax.reports", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(split_cell=_split_cell, embed_plot=_embed_plot)
    return environment.get_template("page.html").render(
        title=title, introduction=introduction, is_simulated=is_simulated, sections=sections
    )


def _split_cell(cell: Any) -> list[list[str]]:
    """Split `cell` into its value and interval, and each of those where a long name may wrap."""
    parts = re.split(r" (?=\(\S+ to \S+\)$)", format_number(cell))
    return [re.split(r"(?<=[,.+])(?=[a-z])", part) for part in parts]


def _embed_plot(plot: Plot) -> _EmbeddedPlot:
    image_uri = _make_data_uri("image/svg+xml", render_figure(plot.figure))
    narrow_image_uri = None
    width = plot.figure.get_figwidth()
    if width > PANEL_WIDTH:  # scaled down to a phone's width, its text would be illegible
        plot.figure.set_figwidth(PANEL_WIDTH)
        narrow_image_uri = _make_data_uri("image/svg+xml", render_figure(plot.figure))
        plot.figure.set_figwidth(width)

    csv_text = format_csv(plot.data.dropna(axis="columns", how="all"))
    # Without a byte order mark, Excel decodes UTF-8 as Latin-1.
    csv_bytes = csv_text.encode("ascii" if csv_text.isascii() else "utf-8-sig")
    file_stem = re.sub(r"\W", "", normalize_name(plot.title))[:_MAX_FILE_STEM_LENGTH]
    return _EmbeddedPlot(
        title=plot.title,
        file_stem=file_stem or "figure",
        image_uri=image_uri,
        narrow_image_uri=narrow_image_uri,
        data_uri=_make_data_uri("text/csv", csv_bytes),
    )


def _make_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
