"""The result of `wfm risk` as tables and sentences, for the terminal and for HTML reports."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from wfm_jax.evaluation.survival.analysis import ADJUSTED_MODEL, SHARED_AXIS
from wfm_jax.evaluation.survival.result_table import MEAN_OUTCOME
from wfm_jax.reports.formatting import format_number

GAIN_OVER_AXIS = f"{ADJUSTED_MODEL} minus {SHARED_AXIS}"
"""The `features` of the rows that compare an outcome's own score with the shared risk axis."""

_METRIC_NAMES = {
    "harrell_c": "Harrell's C",
    "uno_c": "Uno's C",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "top_decile_share": "cases in the top 10%",
    "calibration_slope": "calibration slope",
}
_KEY_COLUMNS = ("features", "outcome", "metric", "horizon", "washout", "group")
_VALUE_COLUMNS = ("value", "low", "high", "events", "people", "outcomes")
_FLOAT_COLUMNS = ("horizon", "washout", "value", "low", "high")


def make_score_frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Return a risk result's `rows` as a data frame, with NaN for the keys that a row lacks."""
    frame = pd.DataFrame(rows, columns=[*_KEY_COLUMNS, *_VALUE_COLUMNS])
    return frame.astype(dict.fromkeys(_FLOAT_COLUMNS, float))


def select_overall_concordance(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `scores` that hold Harrell's C with no washout and no subgroup."""
    is_concordance = scores["metric"] == "harrell_c"
    return scores[is_concordance & scores["washout"].isna() & scores["group"].isna()]


def select_axis_gains(axis: Mapping[str, Any]) -> pd.DataFrame:
    """Return each outcome's gain in Harrell's C over the shared risk `axis` of a result."""
    scores = make_score_frame(axis["rows"])
    return scores[(scores["features"] == GAIN_OVER_AXIS) & (scores["outcome"] != MEAN_OUTCOME)]


def get_headline_outcome(result: Mapping[str, Any]) -> str:
    """Return the outcome that summarizes `result`: the mean, or its only outcome."""
    return MEAN_OUTCOME if len(result["outcomes"]) > 1 else result["outcomes"][0]


def make_risk_tables(
    result: Mapping[str, Any], max_outcomes: int | None = 12
) -> dict[str, pd.DataFrame]:
    """Format the scores of a risk model for display.

    Args:
        result: The result of `wfm_jax.risk`.
        max_outcomes: Limits the tables to this many of the most common outcomes, and to the main
            feature sets, as for a terminal. None gives all tables, outcomes and feature sets.

    Returns:
        The non-empty tables, by title.
    """
    scores = make_score_frame(result["rows"])
    feature_names = result["features"]
    is_compact = max_outcomes is not None
    headline = get_headline_outcome(result)
    scope = "mean over outcomes" if headline == MEAN_OUTCOME else headline

    headline_scores = scores[scores["outcome"] == headline]
    summary_features = feature_names[:1] if is_compact else feature_names
    summary = headline_scores[headline_scores["features"].isin(summary_features)]
    overall = _add_measure_column(summary[summary["group"].isna()])
    by_group = summary[summary["group"].notna()]
    concordance = select_overall_concordance(headline_scores)
    tables = {
        f"Concordance, {scope}": _make_comparison_table(concordance, feature_names),
        f"Every measure, {scope}": _pivot_scores(overall, "measure", "features"),
        f"Harrell's C by group, {scope}": _pivot_scores(by_group, "group", "features"),
    }

    by_outcome = select_overall_concordance(scores[scores["outcome"] != MEAN_OUTCOME])
    by_outcome = by_outcome.sort_values("events", ascending=False, kind="stable")
    outcomes = list(by_outcome["outcome"].unique()[:max_outcomes])
    if headline == MEAN_OUTCOME:
        by_outcome = by_outcome[by_outcome["outcome"].isin(outcomes)]
        if is_compact:
            by_outcome = by_outcome[by_outcome["features"].isin(feature_names[:2])]
        title = "Harrell's C by outcome"
        if len(outcomes) < len(result["outcomes"]):
            title += f", the {len(outcomes)} commonest"
        tables[title] = _pivot_scores(by_outcome, "outcome", "features")
    if headline == MEAN_OUTCOME and not is_compact:
        model_scores = scores[(scores["features"] == feature_names[0]) & scores["group"].isna()]
        model_scores = _add_measure_column(_order_by_outcome(model_scores, outcomes))
        table = _pivot_scores(model_scores, "outcome", "measure")
        tables["Every measure of the model by outcome"] = table
    if result["axis"] and not is_compact:
        tables["Harrell's C beyond the shared axis"] = _make_axis_table(result["axis"], outcomes)
    return {title: table for title, table in tables.items() if len(table)}


def _format_score(row: Mapping[Any, Any]) -> str:
    if pd.isna(row["value"]):
        return "no score"
    return f"{row['value']:.3f} ({row['low']:.3f} to {row['high']:.3f})"


def _add_measure_column(scores: pd.DataFrame) -> pd.DataFrame:
    """Return `scores` with `measure`, which names each row's metric, horizon and washout."""
    measures = []
    for row in scores.to_dict("records"):
        measure = _METRIC_NAMES[row["metric"]]
        if pd.notna(row["horizon"]):
            measure += f" by {format_number(row['horizon'])}"
        if pd.notna(row["washout"]):
            measure += f", washout {format_number(row['washout'])}"
        measures.append(measure)
    return scores.assign(measure=measures)


def _order_by_outcome(scores: pd.DataFrame, outcomes: Sequence[str]) -> pd.DataFrame:
    """Return the rows of `scores` for `outcomes`, in that order."""
    indexed = scores.set_index("outcome")
    return indexed.loc[[name for name in outcomes if name in indexed.index]].reset_index()


def _pivot_scores(scores: pd.DataFrame, index: str, columns: str) -> pd.DataFrame:
    """Return formatted scores, with a row per value of `index` and a column per one of `columns`.

    Each row also has the counts of its first score.
    """
    rows: dict[str, dict[str, Any]] = {}
    for score in scores.to_dict("records"):
        key = score[index]
        if key not in rows:
            rows[key] = {index: key, "events": int(score["events"])}
            if pd.notna(score["outcomes"]):
                rows[key]["outcomes"] = int(score["outcomes"])
        rows[key][score[columns]] = _format_score(score)
    return pd.DataFrame(list(rows.values()), dtype=object).fillna("")


def _make_comparison_table(concordance: pd.DataFrame, feature_names: list[str]) -> pd.DataFrame:
    """Return each feature set's Harrell's C, and the first set's paired difference from it."""
    cells = {row["features"]: _format_score(row) for row in concordance.to_dict("records")}
    model = feature_names[0]
    rows = []
    if cells:
        rows = [
            (name, cells[name], cells.get(f"{model} minus {name}", "")) for name in feature_names
        ]
    return pd.DataFrame(rows, columns=["features", "Harrell's C", f"{model} minus this"])


def _make_axis_table(axis: Mapping[str, Any], outcomes: Sequence[str]) -> pd.DataFrame:
    scores = _order_by_outcome(make_score_frame(axis["rows"]), outcomes)
    table = _pivot_scores(scores, "outcome", "features")
    table["loading"] = [round(axis["loadings"][name], 2) for name in table["outcome"]]
    return table


def summarize_risk(result: Mapping[str, Any]) -> list[str]:
    """Return sentences on the unscored outcomes and the shared risk axis of `result`."""
    scores = select_overall_concordance(make_score_frame(result["rows"]))
    is_model = scores["features"] == result["features"][0]
    scores = scores[is_model & (scores["outcome"] != MEAN_OUTCOME)]
    sentences = []
    if unscored_count := int(scores["value"].isna().sum()):
        sentences.append(
            f"No score for {unscored_count} of {len(scores)} outcomes: each requires "
            f"{result['min_events']} events, and comparable subjects."
        )
    if result["axis"]:
        sentences += _describe_shared_axis(result["axis"])
    return sentences


def _describe_shared_axis(axis: Mapping[str, Any]) -> list[str]:
    covariates = ", ".join(axis["adjusted_for"])
    opening = f"After adjusting for {covariates}, one" if covariates else "One"
    variance = axis["share"]
    loadings = axis["loadings"].values()
    positive_count = sum(loading > 0 for loading in loadings)
    gains = select_axis_gains(axis)
    return [
        f"{opening} shared axis explains {variance['value']:.1%} ({variance['low']:.1%} to "
        f"{variance['high']:.1%}) of the variance of the scores. {positive_count} of "
        f"{len(loadings)} loadings are positive.",
        f"An outcome's own score outperforms the axis in {(gains['low'] > 0).sum()} of "
        f"{len(gains)} outcomes, by 95% intervals with no correction for multiple comparisons.",
    ]
