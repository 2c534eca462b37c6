"""Every analysis of out-of-fold risk scores, one outcome at a time, as plain data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from wfm_jax.core.allocator import retain_freed_memory
from wfm_jax.core.errors import InputError
from wfm_jax.evaluation.survival import calibration, shared_axis
from wfm_jax.evaluation.survival.concordance import (
    ComparablePairs,
    compute_uno_weights,
    sort_by_score,
)
from wfm_jax.evaluation.survival.estimates import Estimate
from wfm_jax.evaluation.survival.follow_up import OutcomeFollowUp
from wfm_jax.evaluation.survival.horizon_metrics import HorizonMetrics, rank_scores
from wfm_jax.evaluation.survival.result_table import MEAN_OUTCOME, MetricKey, ResultTable

# The `features` of the rows under `axis`.
ADJUSTED_MODEL = "adjusted model"
SHARED_AXIS = "shared axis"

_HORIZON_METRICS = {
    "auroc": HorizonMetrics.compute_auroc,
    "average_precision": HorizonMetrics.compute_average_precision,
    "top_decile_share": HorizonMetrics.compute_top_decile_share,
}

type ScoreSets = Mapping[str, Float[np.ndarray, " N"]]
"""Several models' scores for one outcome, by name."""


class _ScoredOutcome(NamedTuple):
    """An outcome with enough events: its column, its name and the subjects included in it."""

    column: int
    name: str
    included: Bool[np.ndarray, " N"]


class _FoldOrder:
    """Reads the inputs one outcome at a time, with the subjects sorted by `fold`."""

    def __init__(self, time: np.ndarray, event: np.ndarray, fold: np.ndarray) -> None:
        self._time = time
        self._event = event
        self.order = np.argsort(fold, kind="stable")
        self.fold = np.asarray(fold)[self.order]

    def read_column(self, values: np.ndarray, column: int) -> np.ndarray:
        return np.ascontiguousarray(values[:, column]).take(self.order, 0)

    def read_follow_up(self, column: int, included: Bool[np.ndarray, " N"]) -> OutcomeFollowUp:
        time = np.where(included, self.read_column(self._time, column), np.nan)
        return OutcomeFollowUp(time, self.read_column(self._event, column), self.fold)

    def sort_table(self, table: pd.DataFrame | None) -> pd.DataFrame:
        if table is None or table.empty:
            return pd.DataFrame(index=self.order)
        return table.iloc[self.order]


def check_outcome_names(outcomes: Sequence[str]) -> None:
    """Raise InputError if one of `outcomes` has the name of the mean over all outcomes."""
    if MEAN_OUTCOME in outcomes:
        raise InputError(
            f"An outcome is named '{MEAN_OUTCOME}', which is reserved for the average of all "
            "outcomes. Rename it."
        )


@retain_freed_memory()
def analyze_risk_scores(
    outcomes: Sequence[str],
    time: Float[np.ndarray, "N K"],
    event: Bool[np.ndarray, "N K"],
    fold: Int[np.ndarray, " N"],
    scores: Mapping[str, Float[np.ndarray, "N K"]],
    risks: Float[np.ndarray, "N K H"] | None = None,
    *,
    covariates: pd.DataFrame | None = None,
    correlates: pd.DataFrame | None = None,
    horizons: Sequence[float] = (),
    washouts: Sequence[float] = (),
    min_events: int = 10,
    groups: Sequence[Any] | np.ndarray | pd.Series | None = None,
) -> dict[str, Any]:
    """Compute discrimination, calibration and the shared axis for several sets of risk scores.

    Scores and risks are read one outcome at a time, as `[:, k]`, so they may be memory maps or be
    computed on demand. Tables and `groups` are matched to subjects by position.

    Args:
        outcomes: The name of each outcome.
        time: The time of each subject's event or censoring, for each outcome.
        event: Whether that time is an event.
        fold: The model that scored each subject. Scores are compared only within a fold.
        scores: The sets of scores by name, the model first. A subject who lacks a score in one set
            is excluded from that outcome in all sets.
        risks: The model's absolute risks at `horizons`.
        covariates: The columns that the shared axis is adjusted for.
        correlates: The columns to correlate with the shared axis.
        horizons: The times of the horizon metrics. Uno's C stops at the last.
        washouts: Initial periods whose events are excluded from additional rows.
        min_events: The number of events that an outcome needs for a score.
        groups: The subgroup of each subject, for additional rows of Harrell's C.

    Returns:
        A JSON-compatible dictionary with the metrics in `rows`, the curves in `calibration` and
        `decision`, and `axis`, which is None unless at least two outcomes are scored.
    """
    check_outcome_names(outcomes)
    horizons = [float(horizon) for horizon in horizons]
    washouts = [float(washout) for washout in washouts]
    inputs = _FoldOrder(time, event, fold)
    model_name = next(iter(scores))
    rows_by_group = _index_groups(groups, inputs.order)

    table = ResultTable(min_events)
    curves: dict[str, list[dict[str, Any]]] = {"calibration": [], "decision": []}
    scored_outcomes = []
    for column, outcome in enumerate(outcomes):
        score_sets = {name: inputs.read_column(values, column) for name, values in scores.items()}
        has_scores = np.logical_and.reduce([np.isfinite(values) for values in score_sets.values()])
        follow_up = inputs.read_follow_up(column, has_scores)
        _add_discrimination(table, outcome, follow_up, score_sets, horizons, washouts)
        for group, rows in rows_by_group.items():
            subset = OutcomeFollowUp(follow_up.time[rows], follow_up.event[rows], inputs.fold[rows])
            subset_scores = {name: values[rows] for name, values in score_sets.items()}
            _add_harrell_c(table, outcome, subset, subset_scores, group)
        if risks is not None:
            risks_by_horizon = inputs.read_column(risks, column).T
            for horizon, horizon_risks in zip(horizons, risks_by_horizon, strict=True):
                _add_calibration(
                    table, curves, outcome, model_name, follow_up, horizon_risks, horizon
                )
        if len(follow_up.cases) >= table.min_events:
            scored_outcomes.append(_ScoredOutcome(column, outcome, follow_up.included))

    return {
        "people": len(fold),
        "outcomes": list(outcomes),
        "features": list(scores),
        "horizons": horizons,
        "washouts": washouts,
        "min_events": min_events,
        "rows": table.make_rows(),
        **curves,
        "axis": _analyze_shared_axis(
            inputs, scored_outcomes, scores[model_name], covariates, correlates, min_events
        ),
    }


def _index_groups(
    groups: Sequence[Any] | np.ndarray | pd.Series | None, order: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the rows of each group, after the subjects are sorted by `order`."""
    if groups is None:
        return {}
    labels = pd.Series(np.asarray(groups, object)[order])
    return {str(name): np.asarray(rows) for name, rows in labels.groupby(labels).indices.items()}


def _analyze_shared_axis(
    inputs: _FoldOrder,
    outcomes: list[_ScoredOutcome],
    model_scores: Float[np.ndarray, "N K"],
    covariates: pd.DataFrame | None,
    correlates: pd.DataFrame | None,
    min_events: int,
) -> dict[str, Any] | None:
    """Describe the axis, and compare each outcome's adjusted score with the axis alone."""
    if len(outcomes) < 2:
        return None
    subject_count = len(inputs.fold)
    covariates = inputs.sort_table(covariates)
    adjusted_scores = np.empty((len(outcomes), subject_count), np.float32)
    for index, outcome in enumerate(outcomes):
        adjusted_scores[index] = inputs.read_column(model_scores, outcome.column)
    shared_axis.adjust_scores(adjusted_scores, covariates, inputs.fold)
    axis = shared_axis.fit_shared_axis(adjusted_scores)
    if axis is None:
        return None

    table = ResultTable(min_events)
    loadings = {}
    for outcome, adjusted, loading in zip(outcomes, adjusted_scores, axis.loadings, strict=True):
        follow_up = inputs.read_follow_up(outcome.column, outcome.included)
        oriented_axis = axis.position if loading >= 0 else -axis.position
        score_sets = {ADJUSTED_MODEL: adjusted, SHARED_AXIS: oriented_axis}
        _add_harrell_c(table, outcome.name, follow_up, score_sets)
        loadings[outcome.name] = float(loading)
    correlates = inputs.sort_table(correlates)
    return {
        "adjusted_for": [str(name) for name in covariates],
        "share": axis.explained_variance.compute_interval(subject_count, is_fraction=True),
        "loadings": loadings,
        "correlates": shared_axis.compute_axis_correlations(axis.position, correlates),
        "rows": table.make_rows(),
    }


def _add_harrell_c(
    table: ResultTable,
    outcome: str,
    follow_up: OutcomeFollowUp,
    score_sets: ScoreSets,
    group: str | None = None,
) -> None:
    event_count = len(follow_up.cases)
    estimates: dict[str, Estimate | None] = dict.fromkeys(score_sets)
    if event_count >= table.min_events:
        pairs = ComparablePairs(follow_up, [np.ones(event_count)])
        for name, scores in score_sets.items():
            estimates[name] = pairs.compute_concordances(scores)[0]
    key = MetricKey("harrell_c", group=group)
    table.add_estimates(outcome, key, estimates, event_count, int(follow_up.included.sum()))


def _add_discrimination(
    table: ResultTable,
    outcome: str,
    follow_up: OutcomeFollowUp,
    score_sets: ScoreSets,
    horizons: list[float],
    washouts: list[float],
) -> None:
    """Add every concordance and horizon metric. They share one sort of each set of scores."""
    case_weights = _make_concordance_weights(follow_up, horizons, washouts)
    horizon_metrics = _make_horizon_metrics(follow_up, horizons, washouts)
    event_counts = {key: int(np.count_nonzero(weights)) for key, weights in case_weights.items()}
    event_counts |= {key: len(metrics.cases) for key, metrics in horizon_metrics.items()}

    estimates: dict[MetricKey, dict[str, Estimate | None]] = {
        key: dict.fromkeys(score_sets) for key in event_counts
    }
    if len(follow_up.cases) >= table.min_events:
        pairs = ComparablePairs(follow_up, list(case_weights.values()))
        for name, scores in score_sets.items():
            sorted_rows = sort_by_score(follow_up, scores)
            concordances = pairs.compute_concordances(scores, sorted_rows)
            for key, concordance in zip(case_weights, concordances, strict=True):
                estimates[key][name] = concordance
            ranks = rank_scores(follow_up, scores, sorted_rows)
            for key, metrics in horizon_metrics.items():
                estimates[key][name] = _HORIZON_METRICS[key.metric](metrics, ranks)

    for key, event_count in event_counts.items():
        included = follow_up.included if key.washout is None else follow_up.time > key.washout
        subject_count = int(np.count_nonzero(included))
        table.add_estimates(outcome, key, estimates[key], event_count, subject_count)


def _make_concordance_weights(
    follow_up: OutcomeFollowUp, horizons: list[float], washouts: list[float]
) -> dict[MetricKey, Float[np.ndarray, " E"]]:
    last_horizon = max(horizons, default=None)
    tau = np.inf if last_horizon is None else last_horizon
    weights: dict[MetricKey, np.ndarray] = {
        MetricKey("harrell_c"): np.ones(len(follow_up.cases)),
        MetricKey("uno_c", last_horizon): compute_uno_weights(follow_up, tau),
    }
    for washout in washouts:
        after_washout = follow_up.case_times > washout
        weights[MetricKey("harrell_c", washout=washout)] = after_washout.astype(float)
    return weights


def _make_horizon_metrics(
    follow_up: OutcomeFollowUp, horizons: list[float], washouts: list[float]
) -> dict[MetricKey, HorizonMetrics]:
    if not horizons:
        return {}
    metrics_by_key = {}
    for horizon in horizons:
        metrics = HorizonMetrics(follow_up, horizon)
        for metric in _HORIZON_METRICS:
            metrics_by_key[MetricKey(metric, horizon)] = metrics
    last_horizon = max(horizons)
    for washout in washouts:
        if washout < last_horizon:
            key = MetricKey("auroc", last_horizon, washout)
            metrics_by_key[key] = HorizonMetrics(follow_up, last_horizon, washout)
    return metrics_by_key


def _add_calibration(
    table: ResultTable,
    curves: dict[str, list[dict[str, Any]]],
    outcome: str,
    model_name: str,
    follow_up: OutcomeFollowUp,
    risks: Float[np.ndarray, " N"],
    horizon: float,
) -> None:
    """Add the calibration slope to `table` and, given enough events, both curves to `curves`."""
    included = follow_up.included & np.isfinite(risks)
    codes = follow_up.truncate_codes(horizon) * included
    event_count = int((codes & 1).sum())
    slope = None
    if event_count >= table.min_events and (follow_up.time >= horizon).any():
        # A fold with no training event by the horizon predicts a risk of 0, which has no log.
        slope = calibration.estimate_calibration_slope(risks, codes * (risks > 0))
        keys = {"outcome": outcome, "horizon": horizon}
        risks = risks[included]
        codes = codes[included]
        curves["calibration"].append(keys | calibration.compute_calibration_curve(risks, codes))
        curves["decision"].append(keys | calibration.compute_decision_curve(risks, codes))
    key = MetricKey("calibration_slope", horizon)
    table.add_estimates(outcome, key, {model_name: slope}, event_count, int(included.sum()))
