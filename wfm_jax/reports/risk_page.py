"""The HTML report of `wfm risk`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from wfm_jax.core.paths import Path, check_overwrite_allowed, write_atomic
from wfm_jax.evaluation.survival.result_table import MEAN_OUTCOME
from wfm_jax.reports.page import PAGE_MARKER, ReportSection, render_page
from wfm_jax.reports.plots import risk as risk_plots
from wfm_jax.reports.plots.figures import Plot
from wfm_jax.reports.plots.intervals import MAX_LABELED_ROWS, plot_forest
from wfm_jax.reports.risk_text import (
    get_headline_outcome,
    make_risk_tables,
    make_score_frame,
    select_axis_gains,
    select_overall_concordance,
    summarize_risk,
)

_MAX_OUTCOMES_WITH_CURVES = 3
_CONCORDANCE_LABEL = "Harrell's C"
_CHANCE_CONCORDANCE = 0.5
_INTRODUCTION = (
    "These are research scores, not diagnoses. Each subject is scored by a model fitted on other "
    "subjects. Intervals are 95%, over subjects, and exclude the variance of training. Horizons "
    "and washouts are in the time unit of the outcomes table. A competing event, such as death, "
    "counts as censoring."
)


def write_risk_page(result: Mapping[str, Any], path: Path) -> None:
    """Write the report of a risk model.

    Args:
        result: The result of `analyze_risk_scores`, optionally with `warnings`, `simulated` and
            `about`.
        path: The HTML file. It replaces only an earlier report.
    """
    check_overwrite_allowed(path, PAGE_MARKER)
    scores = make_score_frame(result["rows"]).dropna(subset="value")
    summary_sections = []
    per_outcome_sections = []
    for title, table in make_risk_tables(result, max_outcomes=None).items():
        # Counts are the last columns, so that a narrow screen shows the scores.
        columns = sorted(table.columns, key=lambda name: name in ("events", "outcomes"))
        section = ReportSection(title, table=table[columns])
        if "outcome" in table:
            per_outcome_sections.append(section)
        else:
            summary_sections.append(section)

    overview = ReportSection(
        "Overview",
        warnings=result.get("warnings", []),
        plots=_plot_discrimination(result, scores),
        sentences=summarize_risk(result),
    )
    sections = [overview, *summary_sections]
    if result["calibration"]:
        sections.append(_make_calibration_section(result, scores))
    if result["axis"]:
        sections.append(_make_axis_section(result["axis"]))
    if settings := result.get("about"):
        rows = [(name, str(value)) for name, value in settings.items()]
        table = pd.DataFrame(rows, columns=["setting", "value"])
        sections.append(ReportSection("About", table=table))
    sections += per_outcome_sections
    is_simulated = result.get("simulated", False)
    write_atomic(path, render_page("Risk of future events", _INTRODUCTION, is_simulated, sections))


def _plot_discrimination(result: Mapping[str, Any], scores: pd.DataFrame) -> list[Plot]:
    model, *baselines = result["features"]
    headline = get_headline_outcome(result)
    has_many_outcomes = headline == MEAN_OUTCOME
    scores = scores[(scores["metric"] == "harrell_c") & scores["features"].isin(result["features"])]
    headline_scores = scores[scores["outcome"] == headline]
    overall = select_overall_concordance(headline_scores)
    if overall.empty:
        return []
    by_outcome = select_overall_concordance(scores[scores["outcome"] != MEAN_OUTCOME])

    title = "Mean over outcomes" if has_many_outcomes else headline
    plots = [plot_forest(overall, "features", title, _CONCORDANCE_LABEL)]
    if has_many_outcomes:
        model_scores = by_outcome[by_outcome["features"] == model]
        title = "The model on each outcome"
        plots.append(
            plot_forest(model_scores, "outcome", title, _CONCORDANCE_LABEL, _CHANCE_CONCORDANCE)
        )
    if headline_scores["washout"].notna().any():
        washout_scores = _get_washout_scores(scores[scores["group"].isna()], headline)
        plots.append(risk_plots.plot_washout(washout_scores))
    is_model_group = headline_scores["group"].notna() & (headline_scores["features"] == model)
    if is_model_group.any():
        by_group = headline_scores[is_model_group]
        plots.append(plot_forest(by_group, "group", "The model in each group", _CONCORDANCE_LABEL))
    if has_many_outcomes:
        plots += [risk_plots.plot_against_baseline(by_outcome, model, name) for name in baselines]
    return plots


def _get_washout_scores(scores: pd.DataFrame, headline: str) -> pd.DataFrame:
    """Return the `headline` outcome's score at each washout.

    If some outcomes have no score at a longer washout, the means are not comparable. They are then
    recomputed over the outcomes that remain, with no interval.
    """
    headline_scores = scores[scores["outcome"] == headline]
    if headline_scores["outcomes"].nunique() <= 1:
        return headline_scores
    by_outcome = scores[scores["outcome"] != MEAN_OUTCOME]
    score_counts = by_outcome.groupby("outcome")["value"].transform("size")
    complete = by_outcome[score_counts == score_counts.max()]
    groups = complete.groupby(["features", "washout"], dropna=False, sort=False)
    means = groups["value"].mean().reset_index()
    return means.assign(low=means["value"], high=means["value"])


def _make_calibration_section(result: Mapping[str, Any], scores: pd.DataFrame) -> ReportSection:
    def get_curves(kind: str, outcome: str) -> list[Mapping[str, Any]]:
        return [curve for curve in result[kind] if curve["outcome"] == outcome]

    curves_by_events = sorted(result["calibration"], key=lambda curve: -sum(curve["events"]))
    outcomes = list(dict.fromkeys(curve["outcome"] for curve in curves_by_events))
    plotted = outcomes[:_MAX_OUTCOMES_WITH_CURVES]
    plots = [risk_plots.plot_calibration(get_curves("calibration", name)) for name in plotted]
    plots += [risk_plots.plot_decision_curve(get_curves("decision", name)[-1]) for name in plotted]

    slopes = scores[(scores["metric"] == "calibration_slope") & (scores["outcome"] != MEAN_OUTCOME)]
    slopes = slopes[slopes["horizon"] == slopes["horizon"].max()]
    if len(slopes) > 1:
        title = "Slopes at the last horizon: below 1, risks are too extreme"
        plots.append(plot_forest(slopes, "outcome", title, "calibration slope", reference=1))
    introduction = ""
    if len(plotted) < len(outcomes):
        introduction = "Curves of the most common outcomes. The JSON result has all of them."
    return ReportSection("Calibration and decisions", introduction, plots=plots)


def _make_axis_section(axis: Mapping[str, Any]) -> ReportSection:
    plots = [risk_plots.plot_loadings(axis["loadings"])]
    gains = select_axis_gains(axis).dropna(subset="value")
    if len(gains):
        title = "Each outcome's own score against the axis alone"
        plots.append(plot_forest(gains, "outcome", title, "gain in Harrell's C", reference=0))
    if axis["correlates"]:
        strongest = pd.DataFrame(axis["correlates"][:MAX_LABELED_ROWS])
        plots.append(
            plot_forest(strongest, "name", "Correlates", "Spearman's correlation", reference=0)
        )
    introduction = (
        "The first principal component of the model's scores, after adjusting for the covariates."
    )
    return ReportSection("The shared risk axis", introduction, plots=plots)
