"""The rows of a probe's result: scores, confidence intervals and paired differences."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from wfm_jax.evaluation.bootstrap import (
    DEFAULT_ALPHA,
    Interval,
    clip_interval,
    compute_percentile_interval,
    compute_t_interval,
)
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.metrics import compute_auroc_limits
from wfm_jax.evaluation.probe.cross_validation import (
    FoldFeatures,
    Predictions,
    ProbeConfig,
    count_subjects_by_class,
    cross_validate_probes,
)
from wfm_jax.evaluation.targets import Target

_MIN_SUBGROUP_SUBJECTS = 10
_MIN_SUBGROUP_CLASS_SUBJECTS = 5
_FEW_CASES_THRESHOLD = 10
_FEW_SHOT_SAMPLE_COUNT = 5
_METRIC_RANGES = {"auroc": (0, 1), "macro_f1": (0, 1), "mae": (0, np.inf), "r2": (-np.inf, 1)}

type ResultRow = dict[str, Any]


class _SubgroupScores(NamedTuple):
    """The bootstrap replicates of the model's and the constant's score in one subgroup."""

    name: str
    model: Float[np.ndarray, " W"]
    constant: Float[np.ndarray, " W"]
    effective_count: int


def make_unscored_row(target: Target, cohort: Cohort) -> ResultRow:
    """Return the row of a `target` that cannot be scored on `cohort`: counts, and NaN scores."""
    row_mask = target.label_mask & cohort.usable & cohort.scorable
    return {
        "target": target.name,
        "features": "model",
        "metric": target.primary_metric,
        **Interval(value=np.nan, low=np.nan, high=np.nan),
        "people": cohort.count_subjects(row_mask),
        **_describe_classes(count_subjects_by_class(target, cohort, row_mask)),
        "nearly_constant": False,
    }


def make_comparison_rows(
    predictions_by_features: Mapping[str, Predictions], covariates: Sequence[str] = ()
) -> list[ResultRow]:
    """Return a row for each metric and feature set of one target.

    The first entry of `predictions_by_features` is the model. Every other row has a paired
    `difference`: the model's score minus its own. Demographic rows list the `covariates`.
    """
    scores = {
        name: predictions.compute_scores() for name, predictions in predictions_by_features.items()
    }
    model_name = next(iter(scores))
    rows = []
    for metric, model_replicates in scores[model_name].items():
        for name, predictions in predictions_by_features.items():
            replicates = scores[name][metric]
            row = _make_score_row(predictions, metric, replicates, {"features": name})
            row["nearly_constant"] = predictions.is_nearly_constant
            if name.endswith("demographics"):
                row["covariates"] = list(covariates)
            if name != model_name:
                effective_count = predictions.count_effective_subjects()
                difference = model_replicates - replicates
                row["difference"] = _compute_interval(predictions, difference, effective_count)
            rows.append(row)
    return rows


def make_subgroup_rows(
    model: Predictions, constant: Predictions, subgroups: pd.Series
) -> tuple[list[ResultRow], list[ResultRow]]:
    """Score a model within each subgroup, and compare the subgroups.

    Args:
        model: The model's predictions.
        constant: The constant baseline's predictions. A subgroup whose target varies more has
            larger errors under any model, and the constant's gap shows by how much.
        subgroups: The subgroup of each row.

    Returns:
        A row for each subgroup, and a list of at most one gap between two subgroups: the largest
        significant one, or else the largest. Its interval is Bonferroni-corrected for all pairs.
    """
    metric = model.target.primary_metric
    rows = []
    scored_subgroups = []
    for name in sorted(subgroups.iloc[model.rows].dropna().unique()):
        row_mask = (subgroups == name).to_numpy()
        effective_count = model.count_effective_subjects(row_mask)
        replicates = np.full(1, np.nan)
        if (
            model.count_subjects(row_mask) >= _MIN_SUBGROUP_SUBJECTS
            and effective_count >= _MIN_SUBGROUP_CLASS_SUBJECTS
        ):
            replicates = model.compute_scores(row_mask)[metric]
        keys = {"by": subgroups.name, "group": name}
        rows.append(_make_score_row(model, metric, replicates, keys, row_mask))
        if np.isfinite(replicates[0]):
            baseline = constant.compute_scores(row_mask)[metric]
            scored_subgroups.append(_SubgroupScores(name, replicates, baseline, effective_count))

    scored_subgroups.sort(key=lambda subgroup: -subgroup.model[0])
    pairs = list(itertools.combinations(scored_subgroups, 2))
    gaps = [
        _make_gap_row(model, subgroups.name, higher, lower, DEFAULT_ALPHA / len(pairs))
        for higher, lower in pairs
    ]
    gaps.sort(key=lambda gap: (gap["found"], gap["value"]))
    return rows, gaps[-1:]


def make_few_shot_rows(
    feature_sets: Mapping[str, FoldFeatures],
    target: Target,
    cohort: Cohort,
    config: ProbeConfig,
    shot_counts: Sequence[int],
) -> list[ResultRow]:
    """Return a row for each of `feature_sets` and `shot_counts`, for one `target` of `cohort`.

    Each score is the mean over several samples of training subjects, each probed under `config`.
    """
    metric = target.primary_metric
    rows = []
    for (name, features), shots in itertools.product(feature_sets.items(), shot_counts):
        sample_scores = []
        for seed in range(_FEW_SHOT_SAMPLE_COUNT):
            sample_config = replace(config, shots=shots, seed=seed)
            (predictions,) = cross_validate_probes(features, [target], cohort, sample_config)
            sample_scores.append(predictions.compute_scores()[metric])
        keys = {"features": name, "shots": shots}
        rows.append(_make_score_row(predictions, metric, np.mean(sample_scores, 0), keys))
    return rows


def _compute_interval(
    predictions: Predictions,
    replicates: Float[np.ndarray, " W"],
    effective_count: int,
    alpha: float = DEFAULT_ALPHA,
) -> Interval:
    if predictions.use_percentiles:
        return compute_percentile_interval(replicates, alpha)
    return compute_t_interval(replicates, max(effective_count, 2), alpha)


def _make_score_row(
    predictions: Predictions,
    metric: str,
    replicates: Float[np.ndarray, " W"],
    keys: ResultRow,
    row_mask: Bool[np.ndarray, " N"] | None = None,
) -> ResultRow:
    """Return the row that `keys` identify, for the `replicates` of `metric` within `row_mask`."""
    target = predictions.target
    scored_mask = predictions.get_scored_mask(row_mask)
    subject_count = predictions.count_subjects(row_mask)
    class_counts = count_subjects_by_class(target, predictions.cohort, scored_mask)
    effective_count = predictions.count_effective_subjects(row_mask)
    interval = _compute_interval(predictions, replicates, effective_count)

    # A binary AUROC's interval is at least as wide as its class counts imply.
    if len(class_counts) == 2 and not predictions.use_percentiles and _is_uncertain(replicates):
        sample_sizes = list(class_counts.values())
        if sum(sample_sizes) > subject_count:  # A subject has both classes, so rows are the cases.
            sample_sizes = (target.class_masks & scored_mask).sum(1)
        low, high = compute_auroc_limits(replicates[0], *sample_sizes)
        interval["low"] = min(low, interval["low"])
        interval["high"] = max(high, interval["high"])

    return {
        "target": target.name,
        **keys,
        "metric": metric,
        **clip_interval(interval, *_METRIC_RANGES[metric]),
        "people": subject_count,
        **_describe_classes(class_counts),
    }


def _is_uncertain(auroc_replicates: Float[np.ndarray, " W"]) -> bool:
    """Return whether an AUROC is defined, and not that of a constant: 0.5 in every resample."""
    is_finite = np.isfinite(auroc_replicates)
    return bool(is_finite[0] and (auroc_replicates[is_finite] != 0.5).any())


def _describe_classes(class_counts: dict[str, int]) -> ResultRow:
    if not class_counts:
        return {}
    return {"classes": class_counts, "few_cases": min(class_counts.values()) < _FEW_CASES_THRESHOLD}


def _make_gap_row(
    model: Predictions,
    column_name: object,
    higher: _SubgroupScores,
    lower: _SubgroupScores,
    alpha: float,
) -> ResultRow:
    effective_count = min(higher.effective_count, lower.effective_count)
    model_difference = higher.model - lower.model
    constant_difference = higher.constant - lower.constant
    gap = _compute_interval(model, model_difference, effective_count, alpha)
    constant_gap = _compute_interval(model, constant_difference, effective_count, alpha)
    excess = _compute_interval(
        model, model_difference - constant_difference, effective_count, alpha
    )
    return {
        "target": model.target.name,
        "by": column_name,
        "higher": higher.name,
        "lower": lower.name,
        "metric": model.target.primary_metric,
        **gap,
        "found": gap["low"] > 0,
        "constant": constant_gap,
        "constant_has_it": constant_gap["low"] > 0 and excess["low"] <= 0,
    }
