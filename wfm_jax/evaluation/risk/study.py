"""The options of `wfm risk`, and their resolution into subjects, outcomes and folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.names import parse_name_list
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.labels.subject_labels import report_subject_matches
from wfm_jax.data.outcomes.outcome_table import Outcomes, read_outcomes
from wfm_jax.evaluation.covariates import find_default_covariates, make_subgroups
from wfm_jax.evaluation.feature_source import FeatureSource
from wfm_jax.evaluation.feature_table import TableInput
from wfm_jax.evaluation.risk import checks
from wfm_jax.evaluation.risk.config import RiskConfig, RiskManifest
from wfm_jax.evaluation.risk.covariate_coding import CovariateCoding, fit_coding
from wfm_jax.evaluation.risk.day_readers import DayReader, RunDayReader, TableDayReader
from wfm_jax.evaluation.risk.population import Population
from wfm_jax.evaluation.risk.storage import find_fitted_subjects
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.evaluation.survival.analysis import check_outcome_names
from wfm_jax.evaluation.survival.follow_up import compute_default_times
from wfm_jax.evaluation.targets import get_label_column, match_label_conditions, recode_labels
from wfm_jax.training.run import open_runs

_MAX_GROUPS = 50


@dataclass(frozen=True, kw_only=True)
class RiskOptions:
    """The parsed arguments of `wfm_jax.risk`, under the same names. `config` holds `set`.

    Either `runs` and `data` are given, or `features`. Without `model`, `outcomes` are given.
    """

    runs: Sequence[PathLike] = ()
    data: PathLike | None = None
    features: TableInput | None = None
    labels: TableInput | None = None
    outcomes: TableInput | None = None
    out: PathLike | None = None
    model: PathLike | None = None
    subject: str | None = None
    decimal: str | None = None
    covariates: str | Sequence[str] | None = None
    where: Sequence[str] = ()
    missing: Sequence[str] = ()
    min_days: int
    min_events: int
    horizons: Sequence[float] = ()
    washouts: Sequence[float] = ()
    by: str | None = None
    leave_out: str | None = None
    keep_zero: bool = False
    score_seen: bool = False
    config: RiskConfig


@dataclass(frozen=True, kw_only=True)
class RiskStudy:
    """Everything that fitting, scoring and analysis need, with a row for each subject.

    Attributes:
        population: The subjects and their inputs.
        outcomes: Their outcomes, or None if a saved model only scores them.
        fold: The cross-validation fold of each subject, or -1 for none.
        groups: The group of each subject under `--by` or `--leave-out`.
        washouts: The washout periods to analyze.
        manifest: The description of the saved model, or of the one to fit.
    """

    population: Population
    outcomes: Outcomes | None
    fold: Int[np.ndarray, " N"]
    groups: pd.Series | None
    washouts: Sequence[float]
    manifest: RiskManifest


def prepare_risk_study(options: RiskOptions, saved_manifest: RiskManifest | None) -> RiskStudy:
    """Read and check the inputs that `options` names, without embedding anything.

    `saved_manifest` is that of `options.model`, or None if a model is to be fitted.
    """
    source, day_reader = _open_source(options)
    labels = recode_labels(source.labels, options.missing, classes=())
    groups, fold = _assign_groups(source, labels, options)
    has_enough_days = day_reader.day_counts >= max(1, options.min_days)
    usable = match_label_conditions(labels, options.where) & has_enough_days
    seen = ~source.cohort.scorable

    outcomes = None
    default_horizons: list[float] = []
    default_washouts: list[float] = []
    if options.outcomes is not None:
        outcomes = _read_aligned_outcomes(options, list(labels.index), saved_manifest)
        default_horizons, default_washouts = compute_default_times(
            outcomes.time[usable], outcomes.event[usable]
        )

    if saved_manifest is not None:
        manifest = saved_manifest
        checks.check_same_time_unit(manifest.horizons, default_horizons)
        seen |= _find_seen_by_saved_model(source, options)
    else:
        assert outcomes is not None
        usable &= (fold >= 0) & ~np.isnan(outcomes.time).all(1)
        manifest = RiskManifest(
            outcomes=outcomes.names,
            horizons=list(options.horizons or default_horizons),
            settings=options.config,
            coding=_fit_covariate_coding(source, labels, options.covariates),
            enough=(outcomes.event[usable].sum(0) >= options.min_events).tolist(),
        )

    population = Population(
        source=source,
        day_reader=day_reader,
        labels=labels,
        coding=manifest.coding,
        usable=usable,
        seen=seen,
        score_seen=options.score_seen,
    )
    population.check_not_empty(require_scorable=outcomes is not None)
    check_outcome_names(manifest.outcomes)
    checks.check_no_outcome_leak(population, manifest.outcomes)
    return RiskStudy(
        population=population,
        outcomes=outcomes,
        fold=fold,
        groups=groups,
        washouts=options.washouts or default_washouts,
        manifest=manifest,
    )


def _open_source(options: RiskOptions) -> tuple[FeatureSource, DayReader]:
    if options.features is not None:
        reader = TableDayReader(options.features, options.subject, options.decimal)
        source = FeatureSource.from_table(
            reader.subject_table, options.labels, options.subject, options.decimal
        )
        return source, reader
    assert options.data is not None
    runs = [open_runs(path) for path in options.runs]
    dataset = Dataset(options.data)
    run_features = RunFeatures(runs, dataset)
    source = FeatureSource.from_runs(run_features, dataset.read_subject_labels())
    return source, RunDayReader(run_features)


def _assign_groups(
    source: FeatureSource, labels: pd.DataFrame, options: RiskOptions
) -> tuple[pd.Series | None, Int[np.ndarray, " N"]]:
    """Return each subject's group, if any, and fold. With `leave_out`, each group is a fold."""
    if options.leave_out:
        column = get_label_column(labels, options.leave_out)
        # Duplicate subjects take one group, so that they are left out together.
        groups = column.astype("string").iloc[source.cohort.subject_index]
        fold = pd.factorize(groups, sort=True)[0]
    elif options.by:
        column = get_label_column(labels, options.by)
        groups = make_subgroups(column)
        fold = source.cohort.fold
    else:
        return None, source.cohort.fold
    if not 2 <= groups.nunique() <= _MAX_GROUPS:
        raise InputError(
            f"'{column.name}' has {groups.nunique()} groups, and needs 2 to {_MAX_GROUPS}."
        )
    return groups, fold


def _read_aligned_outcomes(
    options: RiskOptions, subject_ids: list[str], saved_manifest: RiskManifest | None
) -> Outcomes:
    """Read the outcomes, with rows for `subject_ids` and with the columns of any saved model."""
    assert options.outcomes is not None
    outcomes = read_outcomes(options.outcomes, options.subject, options.decimal, options.keep_zero)
    report_subject_matches(pd.Index(outcomes.subjects), pd.Series(subject_ids))
    outcomes = outcomes.select_subjects(subject_ids)
    if saved_manifest is None:
        return outcomes
    names = saved_manifest.outcomes
    column_indices = pd.Index(outcomes.names).get_indexer(pd.Index(names))
    is_present = column_indices >= 0
    if not is_present.any():
        raise InputError(f"None of the outcomes is one of the model's: {format_list(names)}.")
    time = np.where(is_present, outcomes.time[:, column_indices], np.nan)
    event = outcomes.event[:, column_indices] & is_present
    return Outcomes(subject_ids, list(names), time, event)


def _find_seen_by_saved_model(
    source: FeatureSource, options: RiskOptions
) -> Bool[np.ndarray, " N"]:
    """Mark the subjects of the saved model and of any encoder: every fold's model scores all."""
    assert options.model is not None
    seen = find_fitted_subjects(to_path(options.model), source)
    if isinstance(source.features, RunFeatures):
        return seen | source.features.seen_by_any_run
    return seen


def _fit_covariate_coding(
    source: FeatureSource, labels: pd.DataFrame, covariates: str | Sequence[str] | None
) -> CovariateCoding:
    if covariates is None:
        dataset = source.source_dataset
        dataset_covariates = dataset.read_covariate_names() if dataset else None
        covariates = dataset_covariates or find_default_covariates(labels)
    names = [get_label_column(labels, name).name for name in parse_name_list(covariates)]
    return fit_coding(labels[names])
