"""The result of `wfm fit` as a table and sentences, for the terminal and for HTML reports."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from wfm_jax.reports.formatting import format_interval, format_number

_SUBJECT_COMPARISONS = {"people_over_params": "params", "people_over_hours": "hours"}


def make_coefficient_table(summary: Mapping[str, Any]) -> pd.DataFrame:
    """Return one row per coefficient of the fit's `summary`, with its formatted interval."""
    rows = [(name, format_interval(entry)) for name, entry in summary["coefficients"].items()]
    return pd.DataFrame(rows, columns=["coefficient", "value (95% interval)"])


def summarize_law(summary: Mapping[str, Any]) -> list[str]:
    """Return sentences on the backtest, budgets, predictions and gains in the fit's `summary`."""
    sentences = []
    if summary["held_out"]:
        sentences.append(_describe_held_out_error(summary["held_out"]))
    sentences += [_describe_allocation(allocation) for allocation in summary["budgets"]]
    for prediction in summary.get("predictions", []):
        point = _format_point(prediction["at"])
        sentences.append(f"At {point}, expect {format_interval(prediction)}.")
    if "doubling" in summary:
        sentences += _describe_doubling_gains(summary["doubling"])
    return sentences


def _format_point(point: Mapping[str, float]) -> str:
    return ", ".join(f"{axis} {format_number(value)}" for axis, value in point.items())


def _describe_held_out_error(held_out: Mapping[str, Any]) -> str:
    error = f"{held_out['mean_error']:.2%}"
    if held_out["runs"] == 1:
        backtest = f"largest run, the law predicts it with an error of {error}"
    else:
        run_count = held_out["runs"]
        backtest = f"{run_count} largest runs, the law predicts them with a mean error of {error}"
    return (
        f"Fitted without its {backtest}. Assuming no further gain has an error of "
        f"{held_out['naive_error']:.2%}."
    )


def _describe_allocation(allocation: Mapping[str, Any]) -> str:
    flops = format_number(allocation["flops"])
    sentence = f"For {flops} FLOPs, train {format_interval(allocation['params'])} parameters"
    if "tokens" in allocation:
        sentence += f" on {format_interval(allocation['tokens'])} tokens"
        sentence += f", and expect {format_interval(allocation['expected'])}"
    return f"{sentence}."


def _describe_doubling_gains(doubling: Mapping[str, Any]) -> list[str]:
    gains = doubling["gains"]
    axis_gains = [
        f"{axis} gains {format_interval(gain)}"
        for axis, gain in gains.items()
        if axis not in _SUBJECT_COMPARISONS
    ]
    sentences = []
    if axis_gains:
        sentences.append(
            f"From {_format_point(doubling['from'])}, doubling {'; '.join(axis_gains)}."
        )
    for key, other_axis in _SUBJECT_COMPARISONS.items():
        if key not in gains:
            continue
        difference = gains[key]
        if difference["low"] > 0:
            verdict = f"Doubling people gains more than doubling {other_axis}"
        elif difference["high"] < 0:
            verdict = f"Doubling {other_axis} gains more than doubling people"
        else:
            verdict = f"These runs do not show whether doubling people or {other_axis} gains more"
        sentences.append(f"{verdict}: people minus {other_axis} is {format_interval(difference)}.")
    return sentences
