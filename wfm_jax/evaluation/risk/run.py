"""The body of `wfm risk`: fit or load the models, score the subjects, analyze and write."""

import json
from collections.abc import Callable
from typing import Any

from wfm_jax.core.locking import lock_directory
from wfm_jax.core.manifests import to_json_compatible
from wfm_jax.core.paths import Path, to_path, write_atomic
from wfm_jax.evaluation.risk import checks, storage
from wfm_jax.evaluation.risk.config import RiskManifest, RiskScoresManifest
from wfm_jax.evaluation.risk.cross_validation import (
    FoldModel,
    RiskPredictions,
    apply_fold_models,
    cross_validate_risk,
)
from wfm_jax.evaluation.risk.population import Population
from wfm_jax.evaluation.risk.study import RiskOptions, RiskStudy, prepare_risk_study
from wfm_jax.evaluation.survival.analysis import analyze_risk_scores

type ReportWriter = Callable[[dict[str, Any], Path], None]


def run_risk_study(options: RiskOptions, write_report: ReportWriter) -> dict[str, Any]:
    """Run the risk study that `options` describes, and return the result of `wfm_jax.risk`.

    `write_report` writes the HTML report of a result to a path. It is called before the output
    directory is marked as finished.
    """
    saved_manifest = None
    models: list[FoldModel] = []
    if options.model:
        saved_manifest, models = storage.read_risk_model(to_path(options.model))
    output_directory = None if options.out is None else to_path(options.out)
    if output_directory:
        storage.check_risk_directory(output_directory)
    study = prepare_risk_study(options, saved_manifest)

    with lock_directory(
        output_directory or Path(), storage.MANIFEST_KIND, is_writer=bool(output_directory)
    ) as write_manifest:
        manifest: RiskManifest | RiskScoresManifest
        result: dict[str, Any] = {}
        if options.model:
            manifest = RiskScoresManifest(model=str(options.model))
            write_manifest(manifest.to_json())
            predictions, warnings = apply_fold_models(
                study.population, models, study.manifest.settings
            )
        else:
            write_manifest(study.manifest.to_json())
            predictions, models, training, warnings = _fit_models(study, options.min_events)
            manifest = study.manifest.model_copy(update={"views": [model.view for model in models]})
            if output_directory:
                population = study.population
                storage.write_risk_model(
                    output_directory, models, population.source, population.usable
                )
                write_manifest(manifest.to_json())
            result["training"] = training

        result |= _make_result(study, predictions, warnings, options)
        if output_directory:
            _write_outputs(output_directory, result, study, predictions, write_report)
            result["out"] = str(output_directory)
        write_manifest(manifest.model_copy(update={"finished": True}).to_json())
    return result


def _fit_models(
    study: RiskStudy, min_events: int
) -> tuple[RiskPredictions, list[FoldModel], list[dict[str, Any]], list[str]]:
    """Return the results of `cross_validate_risk`, and the warnings about its inputs."""
    assert study.outcomes is not None
    config = study.manifest.settings
    warnings = checks.get_training_warnings(
        study.population, study.outcomes, config.batch, min_events
    )
    predictions, models, training_summaries = cross_validate_risk(
        study.population, study.outcomes, study.fold, study.manifest.horizons, config
    )
    return predictions, models, training_summaries, warnings


def _make_result(
    study: RiskStudy, predictions: RiskPredictions, warnings: list[str], options: RiskOptions
) -> dict[str, Any]:
    result: dict[str, Any] = {"people": int(predictions.scored_mask.sum())}
    if study.outcomes is not None:
        result |= _analyze_predictions(study, predictions, options.min_events)
        warnings = warnings + checks.get_high_concordance_warnings(result["rows"])
    if options.model:
        validation = "external"
    elif options.leave_out:
        validation = f"leaving out each {options.leave_out}"
    else:
        validation = "folds by person"
    return result | _describe_study(study.population, predictions, validation, warnings)


def _analyze_predictions(
    study: RiskStudy, predictions: RiskPredictions, min_events: int
) -> dict[str, Any]:
    assert study.outcomes is not None
    population = study.population
    analyzed_mask = population.scorable_mask & predictions.scored_mask
    rows = slice(None) if analyzed_mask.all() else analyzed_mask  # A slice copies nothing.
    return analyze_risk_scores(
        study.outcomes.names,
        study.outcomes.time[rows],
        study.outcomes.event[rows],
        predictions.model_index[rows],
        {name: scores[rows] for name, scores in predictions.scores.items()},
        predictions.risks[rows],
        # The axis is adjusted for every covariate, since one left in would become the axis.
        covariates=population.make_covariate_table().iloc[rows],
        correlates=population.make_correlate_table().iloc[rows],
        horizons=study.manifest.horizons,
        washouts=study.washouts,
        min_events=min_events,
        groups=None if study.groups is None else study.groups.iloc[rows],
    )


def _describe_study(
    population: Population, predictions: RiskPredictions, validation: str, warnings: list[str]
) -> dict[str, Any]:
    warnings = population.source.warnings + warnings
    scored_seen_count = (population.seen & population.scorable_mask & predictions.scored_mask).sum()
    if scored_seen_count:
        seen_warning = (
            f"These scores include {scored_seen_count} subjects seen in training, and may be "
            "optimistically biased."
        )
        warnings = [seen_warning, *warnings]
    return {
        "seen": int((population.usable & population.seen).sum()),
        "includes_seen": bool(scored_seen_count),
        "simulated": population.source.is_simulated,
        "covariates": list(population.coding),
        "about": {"validation": validation, "covariates": ", ".join(population.coding) or "none"},
        "warnings": warnings,
    }


def _write_outputs(
    output_directory: Path,
    result: dict[str, Any],
    study: RiskStudy,
    predictions: RiskPredictions,
    write_report: ReportWriter,
) -> None:
    population = study.population
    storage.write_scores(
        output_directory / "scores.parquet",
        predictions,
        list(population.labels.index),
        population.seen,
        study.manifest,
    )
    if study.outcomes is not None:
        text = json.dumps(to_json_compatible(result)) + "\n"
        write_atomic(output_directory / "result.json", text)
        write_report(result, output_directory / "report.html")
