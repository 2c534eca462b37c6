"""The body of `wfm probe`: from runs or tables to the rows of its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from wfm_jax.core.errors import InputError
from wfm_jax.core.logging import logger
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike
from wfm_jax.data.dataset import Dataset
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.covariates import (
    drop_leaking_covariates,
    find_default_covariates,
    make_subgroups,
)
from wfm_jax.evaluation.feature_source import FeatureSource
from wfm_jax.evaluation.feature_table import (
    FeatureTable,
    TableInput,
    check_feature_leakage,
    read_feature_table,
)
from wfm_jax.evaluation.patch_selection import select_patches
from wfm_jax.evaluation.probe import papagei, result_rows
from wfm_jax.evaluation.probe.baselines import cross_validate_with_baselines
from wfm_jax.evaluation.probe.cross_validation import (
    FoldFeatures,
    Predictions,
    ProbeConfig,
    cross_validate_probes,
    get_bootstrap_count,
    get_skip_reason,
)
from wfm_jax.evaluation.probe.result_rows import ResultRow
from wfm_jax.evaluation.probe.row_level import resolve_dataset_labels, select_row_level
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.evaluation.targets import (
    Target,
    get_class_code_warnings,
    get_label_column,
    make_target,
    match_label_conditions,
    recode_labels,
    resolve_label_names,
    resolve_target_names,
)
from wfm_jax.readers.options import parse_conditions
from wfm_jax.training.run import open_runs

_TABLE_NAMES = ("rows", "subgroups", "gaps", "few_shot", "robustness")


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    """The arguments of `wfm_jax.probe` that apply to runs and to tables, under the same names.

    `target`, `by` and `covariates` stay unparsed, since a label's name may contain a comma.
    `config` holds `components`, `repeats` and `protocol`.
    """

    target: str | Sequence[str]
    by: str | Sequence[str] = ()
    covariates: str | Sequence[str] | None = None
    where: Sequence[str] = ()
    classes: Sequence[str] = ()
    missing: Sequence[str] = ()
    per: str | None = None
    shots: Sequence[int] = ()
    without: Sequence[str] = ()
    score_seen: bool = False
    config: ProbeConfig


@dataclass(frozen=True)
class _ProbeTask:
    """`ProbeOptions`, resolved against the labels of a source."""

    labels: pd.DataFrame
    row_mask: Bool[np.ndarray, " N"]
    targets: list[Target]
    covariates: list[str]
    subgroups: list[pd.Series]
    ablations: list[str]


def probe_runs(
    run_paths: Sequence[PathLike], dataset_path: PathLike, options: ProbeOptions
) -> dict[str, Any]:
    """Return the result of probing the concatenated embeddings of some runs.

    Args:
        run_paths: The directory of each run, or of its `--holdout each` runs.
        dataset_path: The directory of a labeled dataset.
        options: What to score, and how.
    """
    dataset = Dataset(dataset_path)
    label_names = dataset.list_label_names()
    targets = parse_name_list(options.target, label_names)
    by = parse_name_list(options.by, label_names)
    covariates = options.covariates
    if covariates is None:
        covariates = dataset.read_covariate_names()
    filtered_labels = [name for name, _, _ in parse_conditions(options.where)]
    used_labels = [*targets, *by, *filtered_labels, *parse_name_list(covariates, label_names)]
    level = select_row_level(dataset, used_labels, options.per)

    runs = [open_runs(path) for path in run_paths]
    patches = None
    if level == "patch":
        patches = select_patches(dataset, [*chain(*runs)], resolve_dataset_labels(dataset, targets))
    per_segment = level == "segment"
    labels = patches.labels if patches else dataset.read_labels(per_segment)
    target_names = resolve_target_names(dataset, labels, targets)
    source = FeatureSource.from_runs(RunFeatures(runs, dataset, per_segment, patches), labels)
    if len(runs) > 1:
        logger.info(
            f"`model` concatenates the embeddings of {len(runs)} runs. To compare them, probe each."
        )
    options = replace(options, by=by, covariates=covariates, per=level)
    return _probe_source(source, target_names, options)


def probe_tables(
    features: TableInput,
    labels: TableInput,
    options: ProbeOptions,
    subject_column: str | None = None,
    decimal: str | None = None,
) -> dict[str, Any]:
    """Return the result of probing a table of features.

    Args:
        features: The features, with one or more rows for each subject.
        labels: The labels, with one row for each subject.
        options: What to score, and how.
        subject_column: The column of subject ids.
        decimal: The decimal separator, where it is ambiguous.
    """
    if options.per == "patch":
        raise InputError("--per patch needs a RUN and --data. Use --per segment for a table.")
    options = replace(options, per=options.per or "subject")
    table = read_feature_table(features, options.per == "segment", subject_column, decimal)
    source = FeatureSource.from_table(table, labels, subject_column, decimal)
    targets = parse_name_list(options.target, source.labels)
    return _probe_source(source, resolve_label_names(source.labels, targets), options)


def _probe_source(
    source: FeatureSource, target_names: list[str], options: ProbeOptions
) -> dict[str, Any]:
    task = _resolve_task(source, target_names, options)
    # Fail before the slow part, which is embedding.
    _select_scorable_targets(task.targets, _select_scored_rows(source.cohort, options), options)

    feature_sets, unseen_cohort = _compute_feature_sets(source)
    cohort = _select_scored_rows(unseen_cohort, options)
    targets, skip_reasons = _select_scorable_targets(task.targets, cohort, options)
    label_warnings = _check_labels(source, task, targets)
    covariates, covariate_warnings = drop_leaking_covariates(task.labels, task.covariates, targets)

    config = _set_bootstrap_count(options.config, targets)
    predictions = cross_validate_with_baselines(
        feature_sets, task.labels, covariates, targets, cohort, config
    )
    tables = _make_score_tables(task, predictions, covariates, cohort)
    for target in targets:
        tables["few_shot"] += result_rows.make_few_shot_rows(
            feature_sets, target, cohort, config, options.shots
        )
    if isinstance(source.features, RunFeatures):
        model_predictions = [predictions[target.name]["model"] for target in targets]
        for ablation in task.ablations:
            tables["robustness"] += _make_ablation_rows(
                source.features, ablation, model_predictions, cohort, config
            )

    seen_mask = ~unseen_cohort.scorable & task.row_mask
    scored_seen_count = cohort.count_subjects(seen_mask & cohort.scorable)
    includes_seen = scored_seen_count > 0
    for row in chain(*tables.values()):
        row["includes_seen"] = includes_seen
    warnings = [*source.warnings, *label_warnings, *skip_reasons, *covariate_warnings]
    return tables | {
        "seen": cohort.count_subjects(seen_mask),
        "includes_seen": includes_seen,
        "simulated": source.is_simulated,
        "covariates": covariates,
        "per": options.per,
        "repeats": config.repeats,
        "protocol": "papagei" if config.papagei else None,
        "warnings": _add_protocol_warnings(warnings, scored_seen_count, config),
    }


def _resolve_task(
    source: FeatureSource, target_names: list[str], options: ProbeOptions
) -> _ProbeTask:
    labels = recode_labels(source.labels, options.missing, options.classes)
    subgroups = [
        make_subgroups(get_label_column(labels, name))
        for name in parse_name_list(options.by, labels)
    ]
    if options.covariates is None:
        covariates = find_default_covariates(labels)
    else:
        covariates = parse_name_list(options.covariates, labels)
    covariates = [str(get_label_column(labels, name).name) for name in covariates]

    ablations = []
    if isinstance(source.features, RunFeatures):
        if options.config.repeats and source.features.has_per_fold_encoders:
            raise InputError(
                "Each fold has its own encoder, which saw the other folds, so subjects cannot "
                "change folds. Drop --repeats, or name one encoder, such as RUN/fold0."
            )
        ablations = source.features.expand_ablations(options.without)

    row_mask = match_label_conditions(labels, options.where)
    targets = [make_target(get_label_column(labels, name).where(row_mask)) for name in target_names]
    return _ProbeTask(labels, row_mask, targets, covariates, subgroups, ablations)


def _compute_feature_sets(source: FeatureSource) -> tuple[dict[str, FoldFeatures], Cohort]:
    """Return the feature sets by name, and the cohort in which rows with features are usable."""
    features = source.features
    if isinstance(features, FeatureTable):
        return {"model": features.values.to_numpy()}, features.cohort
    feature_sets: dict[str, FoldFeatures] = {
        "model": features.trained_features,
        "untrained": features.compute_untrained_features(),
        **features.compute_baseline_features(),
    }
    return feature_sets, features.embedded_cohort


def _select_scored_rows(cohort: Cohort, options: ProbeOptions) -> Cohort:
    """Return `cohort`, with `scorable` widened by `score_seen` and narrowed by the protocol."""
    scorable = cohort.scorable | options.score_seen
    if options.config.papagei:
        scorable = scorable & (cohort.fold == papagei.TEST_FOLD)
    return replace(cohort, scorable=scorable)


def _select_scorable_targets(
    targets: list[Target], cohort: Cohort, options: ProbeOptions
) -> tuple[list[Target], list[str]]:
    """Return the targets that can be scored and the reasons for the rest, or raise if none can."""
    scorable_targets = []
    skip_reasons = []
    for target in targets:
        reason = get_skip_reason(target, cohort)
        if options.config.papagei and not reason:
            training_mask = cohort.usable & (cohort.fold != papagei.TEST_FOLD)
            reason = papagei.get_skip_reason(target, training_mask)
        if reason:
            skip_reasons.append(reason)
        else:
            scorable_targets.append(target)
    if not scorable_targets:
        raise InputError(skip_reasons[0])
    return scorable_targets, skip_reasons


def _check_labels(source: FeatureSource, task: _ProbeTask, scored: list[Target]) -> list[str]:
    """Return warnings about class codes, and about table features that leak a `scored` target."""
    warnings = []
    for target in task.targets:
        warnings += get_class_code_warnings(target)
    if isinstance(source.features, FeatureTable):
        for target in scored:
            label = task.labels[target.name]
            warnings += check_feature_leakage(source.features.values, label, target)
    return warnings


def _set_bootstrap_count(config: ProbeConfig, targets: list[Target]) -> ProbeConfig:
    if config.papagei:
        return replace(config, bootstrap_count=papagei.BOOTSTRAP_COUNT)
    return replace(config, bootstrap_count=get_bootstrap_count(targets, config.repeats))


def _make_score_tables(
    task: _ProbeTask,
    predictions: Mapping[str, Mapping[str, Predictions]],
    covariates: Mapping[str, Sequence[str]],
    cohort: Cohort,
) -> dict[str, Any]:
    """Return the result's tables, with `rows`, `subgroups` and `gaps` filled in."""
    tables: dict[str, list[ResultRow]] = {name: [] for name in _TABLE_NAMES}
    for target in task.targets:
        if target.name not in predictions:
            tables["rows"].append(result_rows.make_unscored_row(target, cohort))
            continue
        by_features = predictions[target.name]
        tables["rows"] += result_rows.make_comparison_rows(by_features, covariates[target.name])
        for subgroups in task.subgroups:
            rows, gaps = result_rows.make_subgroup_rows(
                by_features["model"], by_features["constant"], subgroups
            )
            tables["subgroups"] += rows
            tables["gaps"] += gaps
    return tables


def _make_ablation_rows(
    run_features: RunFeatures,
    ablation: str,
    model_predictions: list[Predictions],
    cohort: Cohort,
    config: ProbeConfig,
) -> list[ResultRow]:
    """Return the scores of the model's heads on inputs with `ablation` masked out."""
    targets = [predictions.target for predictions in model_predictions]
    ablated_features = run_features.compute_ablated_features(ablation)
    ablated_predictions = cross_validate_probes(
        run_features.trained_features, targets, cohort, config, ablated_features
    )
    rows = []
    for model, ablated in zip(model_predictions, ablated_predictions, strict=True):
        rows += result_rows.make_comparison_rows({"model": model, f"without {ablation}": ablated})
    return [row for row in rows if "difference" in row]


def _add_protocol_warnings(
    warnings: list[str], scored_seen_count: int, config: ProbeConfig
) -> list[str]:
    if scored_seen_count:
        seen_warning = (
            f"These scores include {scored_seen_count} subjects seen in pretraining, and may be "
            "optimistically biased."
        )
        warnings = [seen_warning, *warnings]
    if config.papagei:
        warnings = [*warnings, papagei.PROTOCOL_WARNING]
    return warnings
