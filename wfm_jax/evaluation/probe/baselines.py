"""Probes of a model's features beside the demographic and constant baselines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.covariates import encode_covariates
from wfm_jax.evaluation.probe.cross_validation import (
    FoldFeatures,
    Predictions,
    ProbeConfig,
    cross_validate_probes,
)
from wfm_jax.evaluation.targets import Target


def cross_validate_with_baselines(
    feature_sets: Mapping[str, FoldFeatures],
    labels: pd.DataFrame,
    covariates: Mapping[str, Sequence[str]],
    targets: Sequence[Target],
    cohort: Cohort,
    config: ProbeConfig,
) -> dict[str, dict[str, Predictions]]:
    """Probe each feature set, and also `demographics`, `model+demographics` and `constant`.

    Args:
        feature_sets: The features by name, starting with `model`.
        labels: The labels of each row, which include the covariates.
        covariates: The names of each target's covariates. With none, it gets no demographics.
        targets: The targets to predict.
        cohort: The subject, fold and eligibility of each row.
        config: How heads are fitted and resampled.

    Returns:
        The predictions by target name, then by feature set.
    """
    results: dict[str, dict[str, Predictions]] = {target.name: {} for target in targets}

    def add_predictions(name: str, features: FoldFeatures, subset: Sequence[Target]) -> None:
        for predictions in cross_validate_probes(features, subset, cohort, config):
            results[predictions.target.name][name] = predictions

    for name, features in feature_sets.items():
        add_predictions(name, features, targets)

    targets_by_covariates = defaultdict(list)
    for target in targets:
        if covariate_names := tuple(covariates[target.name]):
            targets_by_covariates[covariate_names].append(target)
    for covariate_names, subset in targets_by_covariates.items():
        demographics = encode_covariates(labels[list(covariate_names)])
        add_predictions("demographics", demographics, subset)
        combined = _append_columns(feature_sets["model"], demographics)
        add_predictions("model+demographics", combined, subset)

    add_predictions("constant", np.zeros((len(labels), 1)), targets)
    return results


def _append_columns(features: FoldFeatures, columns: Float[np.ndarray, "N V"]) -> FoldFeatures:
    """Append `columns` to `features`. Folds that share an array also share the result."""
    if isinstance(features, np.ndarray):
        return np.hstack([features, columns])
    extended = {id(array): np.hstack([array, columns]) for array in features.values()}
    return {fold: extended[id(array)] for fold, array in features.items()}
