"""The HTML report of `wfm probe`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from wfm_jax.core.paths import Path, check_overwrite_allowed, write_atomic
from wfm_jax.reports.page import PAGE_MARKER, ReportSection, render_page
from wfm_jax.reports.plots.probes import SEEN_SUBJECTS_NOTE, plot_few_shot, plot_probe_scores
from wfm_jax.reports.probe_text import PROBE_TABLE_TITLES, make_probe_tables


def write_probe_page(result: Mapping[str, Any], path: Path) -> None:
    """Write the report of a probe's `result` to `path`, replacing only an earlier report."""
    check_overwrite_allowed(path, PAGE_MARKER)
    sections = [_make_section(title, table) for title, table in make_probe_tables(result).items()]
    main_section, *other_sections = sections
    main_section.warnings = result["warnings"]
    main_section.plots = plot_probe_scores(_make_score_frame(result["rows"]))
    for section in other_sections:
        if section.title == PROBE_TABLE_TITLES["few_shot"]:
            by_target = _make_score_frame(result["few_shot"]).groupby("target", sort=False)
            section.plots = [plot_few_shot(scores) for _, scores in by_target]
        if result["includes_seen"]:
            section.warnings = [f"This {SEEN_SUBJECTS_NOTE}."]

    if result["protocol"]:
        method = "as in the PaPaGei paper. Intervals are 95%"
    else:
        method = "cross-validated by subject. Intervals are 95%, over subjects"
    introduction = f"Linear heads on frozen features, {method}."
    write_atomic(path, render_page("Probes", introduction, result["simulated"], sections))


def _make_section(title: str, table: pd.DataFrame) -> ReportSection:
    """Move targets to row headings and counts to the right, so a narrow screen shows the scores."""
    row_headings = list(table["target"] + ": " + table["metric"])
    table = table.drop(columns=["target", "metric"])
    columns = sorted(table.columns, key=lambda name: name in ("people", "note"))
    return ReportSection(title, table=table[columns], row_headings=row_headings)


def _make_score_frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Return the scalar entries of those `rows` that have a score."""
    nested_columns = ["difference", "classes", "covariates"]
    return pd.DataFrame(rows).drop(columns=nested_columns, errors="ignore").dropna(subset="value")
