"""Supervised fine-tuning of a run, compared with training from scratch and with frozen probes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.data.dataset import Dataset
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.covariates import drop_leaking_covariates, find_default_covariates
from wfm_jax.evaluation.finetune_setup import make_supervised_config, prepare_finetuning
from wfm_jax.evaluation.probe.baselines import cross_validate_with_baselines
from wfm_jax.evaluation.probe.cross_validation import (
    FoldFeatures,
    Predictions,
    ProbeConfig,
    check_scorable,
    get_bootstrap_count,
)
from wfm_jax.evaluation.probe.result_rows import make_comparison_rows
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.evaluation.targets import (
    Target,
    find_timed_labels,
    get_class_code_warnings,
    make_target,
    recode_labels,
    resolve_target_names,
)
from wfm_jax.training.run import Run
from wfm_jax.training.trainer import train_run


def finetune_run(
    parent: Run,
    dataset: Dataset,
    output_directory: Path,
    *,
    target_names: list[str],
    holdout: int | None,
    overrides: Mapping[str, Any] | None,
    class_labels: list[str],
    missing_codes: list[str],
) -> dict[str, Any]:
    """Fine-tune a run, train the same model from scratch, and score both on the held-out fold.

    Args:
        parent: The pretrained run.
        dataset: The labeled dataset.
        output_directory: The fine-tuned run. The run from scratch is its subdirectory `scratch`.
        target_names: The labels to predict jointly.
        holdout: The fold to score. Defaults to the one that `parent` held out.
        overrides: Config overrides by dotted key.
        class_labels: The numeric labels to treat as classes.
        missing_codes: The label values that mean missing, as `[NAME=]VALUE`.

    Returns:
        The result of `wfm_jax.finetune`.
    """
    per_segment = bool(find_timed_labels(dataset, target_names))
    labels = recode_labels(dataset.read_labels(per_segment), missing_codes, class_labels)
    names = resolve_target_names(dataset, labels, target_names)
    targets = [make_target(labels[name]) for name in names]
    config = make_supervised_config(parent, targets).apply_overrides(overrides)
    config = config.apply_overrides({} if holdout is None else {"data.holdout": holdout})
    _check_config(config, parent)

    frozen = RunFeatures([[parent]], dataset, per_segment)
    planned_cohort = frozen.planned_cohort
    is_held_out = planned_cohort.scorable & (planned_cohort.fold == config.data.holdout)
    for target in targets:
        check_scorable(target, replace(planned_cohort, scorable=is_held_out))

    run_directories = {"model": output_directory, "scratch": output_directory / "scratch"}
    for name, directory in run_directories.items():
        setup = prepare_finetuning(config, dataset, parent, targets, per_segment, name == "scratch")
        train_run(setup, directory)

    runs = {name: Run(directory) for name, directory in run_directories.items()}
    cohort = replace(frozen.embedded_cohort, scorable=is_held_out)
    predictions = {
        name: _predict_targets(run, dataset, targets, cohort, per_segment)
        for name, run in runs.items()
    }
    covariates = dataset.read_covariate_names() or find_default_covariates(labels)
    target_covariates, leak_warnings = drop_leaking_covariates(labels, covariates, targets)
    rows = _compare_with_probes(predictions, frozen, labels, target_covariates, targets, cohort)
    code_warnings = [warning for target in targets for warning in get_class_code_warnings(target)]
    return {
        "run": str(output_directory),
        "best_step": {name: run.best_step for name, run in runs.items()},
        "rows": rows,
        "per": "segment" if per_segment else "subject",
        "simulated": dataset.simulated,
        "warnings": [*frozen.warning_messages, *code_warnings, *leak_warnings],
    }


def _check_config(config: RunConfig, parent: Run) -> None:
    if config.model != parent.config.model:
        raise InputError(
            f"Fine-tuning keeps the model of {parent.path}. Remove the model.* keys from --set."
        )
    if config.data.holdout == -1:
        raise InputError(
            "Fine-tuning needs a held-out fold to score, got data.holdout=-1. Pass --holdout FOLD."
        )


def _predict_targets(
    run: Run, dataset: Dataset, targets: Sequence[Target], cohort: Cohort, per_segment: bool
) -> dict[str, Predictions]:
    """Return the predictions of the head of `run` for the scorable rows, by target name.

    The head is linear, so a subject's mean output is the output for their mean embedding.
    """
    bootstrap_count = get_bootstrap_count(targets)
    head = jax.device_get(run.load_variables()["params"]["head"])
    embeddings = next(iter(RunFeatures([[run]], dataset, per_segment).trained_features.values()))
    output_ends = np.cumsum([target.y.shape[1] for target in targets])
    target_outputs = np.split(embeddings @ head["kernel"] + head["bias"], output_ends[:-1], 1)
    scalings = run.manifest.metadata.targets or []
    predictions = {}
    for target, outputs, scaling in zip(targets, target_outputs, scalings, strict=True):
        rows = np.flatnonzero(target.label_mask & cohort.usable & cohort.scorable)
        unscaled = outputs[rows] * scaling["scale"] + scaling["centre"]
        # The head is not refitted, so every resample has the same outputs.
        replicates = unscaled[..., None].repeat(1 + bootstrap_count, -1)
        weights = cohort.draw_bootstrap_weights(bootstrap_count)[rows]
        predictions[target.name] = Predictions(target, rows, cohort, replicates, weights)
    return predictions


def _compare_with_probes(
    predictions: Mapping[str, Mapping[str, Predictions]],
    frozen: RunFeatures,
    labels: pd.DataFrame,
    target_covariates: dict[str, list[str]],
    targets: list[Target],
    cohort: Cohort,
) -> list[dict[str, Any]]:
    """Return result rows for `predictions` (by run, then target) and the probes of `frozen`."""
    feature_sets: dict[str, FoldFeatures] = {
        "model": frozen.trained_features,
        **frozen.compute_baseline_features(),
    }
    probe_config = ProbeConfig(get_bootstrap_count(targets))
    probes_by_target = cross_validate_with_baselines(
        feature_sets, labels, target_covariates, targets, cohort, probe_config
    )
    rows = []
    for target_name, probes in probes_by_target.items():
        compared = {name: by_target[target_name] for name, by_target in predictions.items()}
        compared |= {name.replace("model", "frozen"): probe for name, probe in probes.items()}
        rows += make_comparison_rows(compared, target_covariates[target_name])
    return rows
