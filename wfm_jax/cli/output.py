"""Formatting of a command's result, as text or as JSON."""

import json
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import pandas as pd

from wfm_jax.core.manifests import to_json_compatible
from wfm_jax.reports.formatting import format_number
from wfm_jax.reports.imputation_text import make_imputation_tables, summarize_imputation
from wfm_jax.reports.law_text import make_coefficient_table, summarize_law
from wfm_jax.reports.probe_text import make_probe_tables, summarize_probe

type _Result = dict[str, Any]

_MAX_LISTED_ITEMS = 20
_KEYS_COVERED_BY_WARNINGS = ("warnings", "includes_seen", "unknown_words")
_REASON_MAP_KEYS = ("lost", "skipped", "unreadable")
_OMITTED_STUDY_COLUMNS = (
    "validation",
    "validation_people",
    "trunk",
    "loss_compares",
    "simulated",
    "encoder_params",
    "unique_tokens",
)


def format_json(result: _Result) -> str:
    """Return `result` as JSON, with null for non-finite numbers."""
    return json.dumps(to_json_compatible(result), indent=1)


def format_text(command: str, result: _Result) -> str:
    """Return the `result` of `command` as text for a terminal, ending with its warnings."""
    result = to_json_compatible(result)
    if command == "ingest" and "spec" in result:
        return result["spec"]
    lines = _FORMATTERS.get(command, _format_fields)(result)
    lines += [f"Warning: {warning}" for warning in result.get("warnings", [])]
    return "\n".join(lines)


def _format_fit(result: _Result) -> list[str]:
    heading = f"{result['formula']}, fitted to {result['runs']} runs"
    return [heading, _format_table(make_coefficient_table(result)), *summarize_law(result)]


def _format_probe(result: _Result) -> list[str]:
    return _format_titled_tables(make_probe_tables(result)) + summarize_probe(result)


def _format_imputation(result: _Result) -> list[str]:
    return _format_titled_tables(make_imputation_tables(result)) + summarize_imputation(result)


def _format_risk(result: _Result) -> list[str]:
    if "rows" not in result:  # a saved model scored new subjects, with no outcomes to analyze
        return _format_fields(result)
    from wfm_jax.reports.risk_text import make_risk_tables, summarize_risk  # slow to import

    lines = _format_titled_tables(make_risk_tables(result)) + summarize_risk(result)
    lines.append(f"Covariates: {result['about']['covariates']}.")
    if result["seen"] and not result["includes_seen"]:
        lines.append(f"{result['seen']} subjects were seen in training, and are not analyzed.")
    return lines


def _format_language_result(result: _Result) -> list[str]:
    return [
        _format_field(key, value)
        for key, value in result.items()
        if value and key not in _KEYS_COVERED_BY_WARNINGS
    ]


def _format_recipes(result: _Result) -> list[str]:
    lines = []
    for recipe in result["recipes"]:
        lines.append(f"{recipe['name']}: {recipe['paper']}")
        lines += [f"  - {difference}" for difference in recipe["differences"]]
    return lines


def _format_study(result: _Result) -> list[str]:
    def is_shown(column: str) -> bool:
        # A dotted column is a grid axis, whose value is already in the run's name.
        return column not in _OMITTED_STUDY_COLUMNS and "." not in column

    rows = [{key: value for key, value in row.items() if is_shown(key)} for row in result["runs"]]
    return _format_fields(result | {"runs": rows})


def _format_outcomes(result: _Result) -> list[str]:
    dropped_count = len(result["dropped"])
    if dropped_count > _MAX_LISTED_ITEMS:
        result = result | {"dropped": f"{dropped_count:,} outcomes, which --json lists"}
    return _format_fields(result)


def _format_fields(result: _Result) -> list[str]:
    """Format each entry of `result`, except for its warnings and its empty collections."""
    return [
        _format_field(key, value)
        for key, value in result.items()
        if key != "warnings" and value not in ([], {})
    ]


def _format_field(key: str, value: Any) -> str:
    if isinstance(value, list) and isinstance(value[0], dict):
        return f"{key}:\n{_format_table(pd.DataFrame(value))}"
    if key in _REASON_MAP_KEYS:
        return _format_list(key, _format_reasons(value))
    if key == "assumptions":
        return _format_list(key, value)
    if isinstance(value, dict):
        value = [f"{name} {format_number(item)}" for name, item in value.items() if item]
    if isinstance(value, list):
        return f"{key}: {', '.join(value)}"
    return f"{key}: {format_number(value) or 'unknown'}"


def _format_reasons(reasons: Mapping[str, Any]) -> list[str]:
    """Format the first `reasons`, each with its file's name unless it already contains that."""
    lines = [
        reason if name in str(reason) else _format_field(name, reason)
        for name, reason in islice(reasons.items(), _MAX_LISTED_ITEMS)
    ]
    if len(reasons) > _MAX_LISTED_ITEMS:
        lines.append("...")
    return lines


def _format_list(key: str, items: list[str]) -> str:
    return "\n  ".join([f"{key}:", *items])


def _format_titled_tables(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    return [f"{title}:\n{_format_table(table)}" for title, table in tables.items()]


def _format_table(table: pd.DataFrame) -> str:
    """Return `table` as indented, left-aligned columns."""
    rows = [list(table.columns)]
    rows += [[format_number(cell) for cell in row] for row in table.to_dict("split")["data"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join(f"  {line}" for line in lines)


_FORMATTERS: dict[str, Callable[[_Result], list[str]]] = {
    "caption": _format_language_result,
    "classify": _format_language_result,
    "finetune": _format_probe,
    "fit": _format_fit,
    "impute": _format_imputation,
    "outcomes": _format_outcomes,
    "probe": _format_probe,
    "recipes": _format_recipes,
    "retrieve": _format_language_result,
    "risk": _format_risk,
    "study": _format_study,
}
