"""The result of `wfm impute`, condensed for a terminal. `--json` prints every row."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd

from wfm_jax.reports.formatting import SIMULATED_DATA_NOTE, format_number

type _Row = Mapping[str, Any]
type _CaseRows = dict[tuple[str, str], _Row]
"""The rows of one channel, task, gap and drop fraction, by metric and by features or baseline."""

_MAX_CHANNELS_IN_PHYSICAL_UNITS = 3
_SKILL_TITLE = "OpenMHC's skill score, against the last value"
_MSE_TITLE = "MSE in z-scores, all channels"
_PHYSICAL_MAE_TITLE = "Interpolation: MAE in physical units"


def make_imputation_tables(result: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    """Return the tables of `result`, from scoring a run or filling a table, by title."""
    if "out" in result:
        return {"Cells": pd.DataFrame(result["channels"])}
    cases: dict[tuple[Any, ...], _CaseRows] = defaultdict(dict)
    for row in result["rows"]:
        case = cases[row["channel"], row["task"], row["gap"], row["drop"]]
        case[row["metric"], row.get("against", row["features"])] = row
    has_drop_column = any(row["drop"] for row in result["rows"])
    units = {channel["name"]: channel["unit"] for channel in result["channels"]}

    tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for (channel, task, gap, drop), case in cases.items():
        drop_cell = {"drop": drop} if has_drop_column else {}
        condition = {"minutes": gap or "", **drop_cell}
        if task == "openmhc":
            tables[_SKILL_TITLE] += [
                {"features": features, **drop_cell, "skill": _format_percentage(row)}
                for (_, features), row in case.items()
            ]
        elif channel == "all":
            tables[_MSE_TITLE].append({"task": task, **condition, **_format_mse_cells(case)})
        elif len(units) <= _MAX_CHANNELS_IN_PHYSICAL_UNITS and task == "interpolation":
            label = f"{channel} ({units[channel]})" if units[channel] else channel
            errors = {
                features: case["mae_physical", features]["value"]
                for features in ("model", "linear", "last_value", "window_mean")
            }
            tables[_PHYSICAL_MAE_TITLE].append({"channel": label, **condition, **errors})
    return {title: pd.DataFrame(rows) for title, rows in tables.items()}


def _format_mse_cells(case: _CaseRows) -> dict[str, str]:
    def format_mse(features: str) -> str:
        return f"{case['mse', features]['value']:.3f}"

    reduction = case["mse_reduction", "best"]
    cells = {features: format_mse(features) for features in ("model", "linear", "last_value")}
    cells["best baseline"] = f"{format_mse(reduction['baseline'])} {reduction['baseline']}"
    cells["model is lower by (95% interval)"] = _format_percentage(reduction)
    return cells


def _format_percentage(row: _Row) -> str:
    value, low, high = (
        f"{row[key]:.1%}" if format_number(row[key]) else "" for key in ("value", "low", "high")
    )
    return f"{value} ({low} to {high})" if low else value


def summarize_imputation(result: Mapping[str, Any]) -> list[str]:
    """Return the sentences that follow the tables of `result`."""
    return _summarize_filling(result) if "out" in result else _summarize_scoring(result)


def _summarize_filling(result: Mapping[str, Any]) -> list[str]:
    sentences = [
        f"Wrote {result['out']}: {result['table_rows']:,} rows, {result['added_rows']:,} new."
    ]
    if any(channel["left_empty"] for channel in result["channels"]):
        sentences.append("Cells are left empty where their window has no observed sample.")
    return sentences


def _summarize_scoring(result: Mapping[str, Any]) -> list[str]:
    sentences = [f"Scored {result['segments']:,} segments of {result['people']:,} subjects."]
    if result["seen"]:
        sentences.append(
            f"{result['seen']:,} subjects were seen in pretraining, and are not scored."
        )

    normalization, *other_folds = result["normalisation"]
    log_scaled = [
        channel["name"]
        for channel, is_log_scaled in zip(result["channels"], normalization["log"], strict=True)
        if is_log_scaled
    ]
    owner = "each fold" if other_folds else "the run"
    transform = f", after log(1 + x) for {', '.join(log_scaled)}" if log_scaled else ""
    sentences.append(
        f"z-scores use {owner}'s normalization, clipped at {normalization['clip']:g}{transform}."
    )
    sentences += [f"Skipped {task}: {reason}." for task, reason in result["skipped"].items()]
    if result["simulated"]:
        sentences.append(SIMULATED_DATA_NOTE)
    return sentences
