"""One fitted risk model: an ensemble of transformers, and the linear Cox heads beside it."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.data.outcomes.time_codes import rank_outcomes
from wfm_jax.evaluation.risk.config import RiskConfig
from wfm_jax.evaluation.risk.day_features import DayFeatures
from wfm_jax.evaluation.risk.network import FAST_WINDOW_COUNT, RiskInputs, RiskNetwork
from wfm_jax.evaluation.standardization import (
    center_features,
    compute_principal_axes,
    compute_unit_scale,
)
from wfm_jax.evaluation.survival.baseline_hazard import compute_log_baseline_hazard
from wfm_jax.evaluation.survival.linear_cox import CoxHead, fit_cox

type RiskWeights = dict[str, Any]
"""A nested dictionary of arrays, saved as it is. Its keys are the stored format:

- `heads`: the fields of each linear head's `CoxHead`, by the head's name;
- `pca`: the `centre`, `scale` and principal `axes` of the day vectors;
- `covariates`: their `centre` and `scale`, if there are any;
- `networks`: the parameters of each transformer, by its number in the ensemble;
- `centre`: the ensemble's mean scores on the training subjects;
- `log_baseline`: the log cumulative baseline hazard of each outcome at each horizon.
"""

_MAX_SAMPLE_ROWS = 40_000  # For the PCA, and for the estimate of feature drift.
_MAX_Z_SCORE = 20.0


class RiskPredictors(NamedTuple):
    """The inputs of all subjects: their `days`, and three arrays with a row for each subject."""

    days: DayFeatures
    day_means: Float[np.ndarray, "N D"]
    covariates: Float[np.ndarray, "N V"]
    summaries: Float[np.ndarray, "N S"]


class _HeadInputs(NamedTuple):
    """The column blocks of a linear head. Its last `unpenalized_count` columns have no penalty."""

    blocks: list[np.ndarray]
    unpenalized_count: int

    def stack_blocks(self) -> np.ndarray:
        return np.hstack(self.blocks, dtype=np.float32)


def fit_risk_model(
    predictors: RiskPredictors,
    time: Float[np.ndarray, "N K"],
    event: Bool[np.ndarray, "N K"],
    training_subjects: Int[np.ndarray, " n"],
    horizons: list[float],
    config: RiskConfig,
) -> tuple[RiskWeights, list[dict[str, Any]]]:
    """Fit the linear heads, the PCA, the ensemble and the baseline hazard.

    Args:
        predictors: The inputs of all subjects.
        time: The time of each subject's event or censoring, for each outcome.
        event: Whether that time is an event.
        training_subjects: The indices of the only subjects that the fit depends on.
        horizons: The times at which absolute risks will be predicted.
        config: The hyperparameters.

    Returns:
        The weights, and each transformer's best step with its validation metrics.
    """
    time = time[training_subjects]
    event = event[training_subjects]
    weights: RiskWeights = {
        "heads": {
            name: fit_cox(inputs.stack_blocks(), time, event, inputs.unpenalized_count)._asdict()
            for name, inputs in _select_head_inputs(predictors, training_subjects).items()
        },
        "pca": _fit_pca(predictors.days, training_subjects, config.components),
    }
    if predictors.covariates.shape[1]:
        weights["covariates"] = _fit_scaler(predictors.covariates[training_subjects])

    outcome_count = time.shape[1]
    ranks = np.zeros((len(predictors.day_means), outcome_count), np.float32)
    ranks[training_subjects], level_count = rank_outcomes(time, event)
    level_count = 2 ** level_count.bit_length()  # Rounded up, so that folds share a compilation.
    inputs = _make_network_inputs(weights, predictors, ranks)
    network = RiskNetwork(config, inputs, outcome_count, level_count)
    weights["networks"] = {}
    summaries = []
    for member in range(config.seeds):
        params, summary = network.train_member(training_subjects, member)
        weights["networks"][str(member)] = params
        summaries.append(summary)

    scores = _predict_ensemble(network, weights, training_subjects, FAST_WINDOW_COUNT)
    weights["centre"] = scores.mean(0, float).astype(np.float32)
    centered_scores = scores[:, -1] - weights["centre"][-1]
    weights["log_baseline"] = compute_log_baseline_hazard(centered_scores, time, event, horizons)
    return weights, summaries


def predict_risk_scores(
    weights: RiskWeights,
    predictors: RiskPredictors,
    subjects: Int[np.ndarray, " n"],
    config: RiskConfig,
) -> dict[str, Float[np.ndarray, "n K"]]:
    """Return the log hazards of `subjects` against the training mean, by head, `model` first.

    `weights` were fitted under `config`, and `predictors` has the inputs of all subjects.
    """
    outcome_count = len(weights["log_baseline"])
    no_ranks = np.zeros((len(predictors.day_means), outcome_count), np.float32)
    inputs = _make_network_inputs(weights, predictors, no_ranks)
    network = RiskNetwork(config, inputs, outcome_count)
    network_scores = _predict_ensemble(network, weights, subjects) - weights["centre"]
    scores = {"model": network_scores[:, -1]}
    if network_scores.shape[1] > 1:  # With covariates, the first head is the one without them.
        scores["wrist alone"] = network_scores[:, 0]
    for name, head_inputs in _select_head_inputs(predictors, subjects).items():
        if name in weights["heads"]:
            head = CoxHead(**weights["heads"][name])
            scores[name] = head.predict_scores(head_inputs.stack_blocks())
    return scores


def compute_feature_drift(
    weights: RiskWeights, predictors: RiskPredictors, subjects: Int[np.ndarray, " n"]
) -> float:
    """Return the median shift of a feature's mean, in training standard deviations.

    It compares the `predictors` of `subjects` with the data that `weights` were fitted on.
    """
    z_scores = _apply_scaler(predictors.day_means[subjects[:_MAX_SAMPLE_ROWS]], weights["pca"])
    return float(np.median(np.abs(z_scores.mean(0))))


def _select_head_inputs(predictors: RiskPredictors, subjects: np.ndarray) -> dict[str, _HeadInputs]:
    day_means = predictors.day_means[subjects]
    covariates = predictors.covariates[subjects]
    summaries = predictors.summaries[subjects]
    covariate_count = covariates.shape[1]
    summary_count = summaries.shape[1]
    heads = {"linear": _HeadInputs([day_means, covariates], covariate_count)}
    if covariate_count:
        heads["linear, wrist alone"] = _HeadInputs([day_means], 0)
        heads["demographics"] = _HeadInputs([covariates], covariate_count)
    if summary_count:
        heads["activity summaries"] = _HeadInputs([summaries], summary_count)
    if summary_count and covariate_count:
        heads["summaries+demographics"] = _HeadInputs(
            [summaries, covariates], summary_count + covariate_count
        )
    return heads


def _fit_scaler(features: Float[np.ndarray, "n D"]) -> dict[str, np.ndarray]:
    counts = np.maximum(np.isfinite(features).sum(0), 1)
    mean = np.nansum(features, 0, float) / counts
    center = mean.astype(np.float32)
    sd = np.sqrt(np.nansum(np.square(features - center), 0, float) / counts)
    return {"centre": center, "scale": compute_unit_scale(sd, mean).astype(np.float32)}


def _apply_scaler(features: np.ndarray, scaler: dict[str, np.ndarray]) -> np.ndarray:
    z_scores = center_features(features, scaler["centre"], scaler["scale"])
    return z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=z_scores)


def _fit_pca(
    days: DayFeatures, training_subjects: np.ndarray, component_count: int
) -> dict[str, np.ndarray]:
    """Fit on a sample of standardized days. The components' variances are scaled to a mean of 1."""
    training_mask = np.isin(days.subject_index, training_subjects)
    # The keys follow the sorted days, so that the sample does not depend on the order of storage.
    random_keys = np.random.default_rng(0).random(len(training_mask))[np.argsort(days.order)]
    sample_mask = training_mask & (random_keys * training_mask.sum() < _MAX_SAMPLE_ROWS)
    sample = np.concatenate([values[sample_mask[rows]] for rows, values in days.iterate_blocks()])
    scaler = _fit_scaler(sample)
    sample = _apply_scaler(sample, scaler)
    covariance = (sample.T @ sample).astype(float) / len(sample)
    variances, axes = compute_principal_axes(covariance, component_count)
    component_sd = np.sqrt(max(variances.mean(), 1e-12))
    return scaler | {"axes": np.ascontiguousarray(axes[:, ::-1] / component_sd, np.float32)}


def _make_network_inputs(
    weights: RiskWeights, predictors: RiskPredictors, ranks: Float[np.ndarray, "N K"]
) -> RiskInputs:
    pca = weights["pca"]
    days = predictors.days
    components = np.empty((len(days.subject_index), pca["axes"].shape[1]), np.float32)
    sorted_index = np.argsort(days.order)
    for rows, values in days.iterate_blocks():
        components[sorted_index[rows]] = _apply_scaler(values, pca) @ pca["axes"]

    targets = [ranks]
    if predictors.covariates.shape[1]:
        demographics_head = CoxHead(**weights["heads"]["demographics"])
        targets.append(demographics_head.predict_scores(predictors.covariates))
        targets.append(_apply_scaler(predictors.covariates, weights["covariates"]))
    day_counts = days.count_days(len(predictors.day_means))
    return RiskInputs(components, day_counts.cumsum() - day_counts, day_counts, np.hstack(targets))


def _predict_ensemble(
    network: RiskNetwork, weights: RiskWeights, subjects: np.ndarray, max_windows: int | None = None
) -> Float[np.ndarray, "n heads K"]:
    members = list(weights["networks"].values())
    total = network.predict_scores(members[0], subjects, max_windows)
    for params in members[1:]:
        total += network.predict_scores(params, subjects, max_windows)
    return total / len(members)
