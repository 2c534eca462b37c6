"""The result of `wfm probe` or `wfm finetune` as tables, for the terminal and HTML reports."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from wfm_jax.reports.formatting import SIMULATED_DATA_NOTE, format_interval

PROBE_TABLE_TITLES = {
    "rows": "Scores",
    "subgroups": "Subgroups",
    "gaps": "The clearest gap between subgroups",
    "few_shot": "Few-shot scores",
    "robustness": "Scores with inputs removed",
}
"""The title of each table, by its key in the result."""

_COPIED_COLUMNS = (
    "target",
    "metric",
    "by",
    "group",
    "higher",
    "lower",
    "features",
    "shots",
    "people",
)


def make_probe_tables(result: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    """Return the non-empty tables of the probe's `result`, formatted for display, by title."""
    titles = dict(PROBE_TABLE_TITLES)
    if result.get("per") in ("segment", "patch"):
        titles["rows"] += f", per {result['per']}"
    if result.get("repeats"):
        titles["rows"] += f", mean of {result['repeats']} repeats"
    return {
        title: pd.DataFrame([_format_row(row) for row in result[key]])
        for key, title in titles.items()
        if result.get(key)
    }


def summarize_probe(result: Mapping[str, Any]) -> list[str]:
    """Return the sentences that follow the tables of the probe's `result`."""
    sentences = []
    if result.get("seen") and not result["includes_seen"]:
        sentences.append(f"{result['seen']} subjects were seen in pretraining, and are not scored.")
    if result["simulated"]:
        sentences.append(SIMULATED_DATA_NOTE)
    return sentences


def _format_row(row: Mapping[str, Any]) -> dict[str, Any]:
    cells = {name: row[name] for name in _COPIED_COLUMNS if name in row}
    has_score = row["value"] is not None and not math.isnan(row["value"])
    cells["value (95% interval)"] = format_interval(row) if has_score else "too few subjects"
    if "nearly_constant" in row:
        difference = format_interval(row["difference"]) if "difference" in row else ""
        cells["model minus this"] = difference
    if "constant" in row:
        cells["gap of a constant"] = format_interval(row["constant"])
    cells["note"] = ", ".join(_list_row_notes(row))
    return cells


def _list_row_notes(row: Mapping[str, Any]) -> list[str]:
    features = row.get("features", "model")
    notes = []
    if features == "demographics":
        notes.append(f"from {' + '.join(row.get('covariates', ()))}")
    if row.get("nearly_constant") and features != "constant":
        notes.append("nearly constant")
    if row.get("few_cases") and features == "model":
        class_counts = row.get("classes", {})
        rarest_class, count = min(class_counts.items(), key=lambda item: item[1], default=("", 0))
        notes.append(f"only {count} subjects have '{rarest_class}'")
    if row.get("includes_seen"):
        notes.append("includes seen subjects")
    if row.get("found") is False:
        notes.append("no gap shown")
    if row.get("found") and row["constant_has_it"]:
        notes.append("a constant has this gap too")
    return notes
