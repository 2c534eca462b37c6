"""Risk scores for subjects that neither the encoders nor the risk model were fitted on."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.core.errors import InputError
from wfm_jax.core.logging import logger
from wfm_jax.data.outcomes.outcome_table import Outcomes
from wfm_jax.evaluation.risk.config import RiskConfig
from wfm_jax.evaluation.risk.model import (
    RiskPredictors,
    RiskWeights,
    compute_feature_drift,
    fit_risk_model,
    predict_risk_scores,
)
from wfm_jax.evaluation.risk.population import Population
from wfm_jax.evaluation.survival.baseline_hazard import compute_absolute_risks

_MIN_TRAINING_SUBJECTS = 30
_NOT_SCORED = -1

# Drift is reported beyond this many standard deviations, plus this many standard errors.
_MAX_DRIFT_SD = 0.5
_DRIFT_STANDARD_ERRORS = 3


class FoldModel(NamedTuple):
    """The `weights` of one fold's risk model, and the `view` of the features that it takes."""

    view: str
    weights: RiskWeights


class RiskPredictions:
    """Scores and risks with a row for each subject, which is NaN for those who are not scored.

    Args:
        subject_count: The number of subjects, N.
        outcome_count: The number of outcomes, K.
        horizon_count: The number of horizons, H.

    Attributes:
        scores: The log hazards under each head, by its name.
        risks: The absolute risks under `model`.
        model_index: Which model scored each subject, or -1 for none. Scores are comparable only
            between subjects with the same index.
    """

    def __init__(self, subject_count: int, outcome_count: int, horizon_count: int) -> None:
        self.scores: dict[str, Float[np.ndarray, "N K"]] = {}
        self.risks = np.full((subject_count, outcome_count, horizon_count), np.nan, np.float32)
        self.model_index = np.full(subject_count, _NOT_SCORED)

    @property
    def scored_mask(self) -> Bool[np.ndarray, " N"]:
        """Whether each subject has scores."""
        return self.model_index != _NOT_SCORED

    def add_scores(
        self,
        subjects: Int[np.ndarray, " n"],
        scores: dict[str, Float[np.ndarray, "n K"]],
        log_baseline: Float[np.ndarray, "K H"],
        model_index: int,
        weight: float = 1,
    ) -> None:
        """Add one model's predictions to the running totals.

        Args:
            subjects: The scored subjects. Either all or none of them were scored before.
            scores: Their log hazards, by the name of the head.
            log_baseline: The model's baseline hazard, which converts the scores to risks.
            model_index: The index to record for these subjects.
            weight: The weight of this model in the subjects' final scores and risks.
        """
        is_first_model = self.model_index[subjects[0]] == _NOT_SCORED

        def add_weighted(total: np.ndarray, values: np.ndarray) -> None:
            total[subjects] = weight * values + (0 if is_first_model else total[subjects])

        add_weighted(self.risks, compute_absolute_risks(scores["model"], log_baseline))
        for name, values in scores.items():
            if name not in self.scores:
                self.scores[name] = np.full(self.risks.shape[:2], np.nan, np.float32)
            add_weighted(self.scores[name], values)
        self.model_index[subjects] = model_index


def cross_validate_risk(
    population: Population,
    outcomes: Outcomes,
    fold: Int[np.ndarray, " N"],
    horizons: list[float],
    config: RiskConfig,
) -> tuple[RiskPredictions, list[FoldModel], list[dict[str, Any]]]:
    """Score each fold's scorable subjects with a model fitted on the other folds' usable ones.

    Args:
        population: The subjects.
        outcomes: Their outcomes.
        fold: The fold of each subject.
        horizons: The times at which absolute risks are predicted.
        config: The hyperparameters.

    Returns:
        The out-of-fold predictions, the fitted models, and a training summary of each transformer.

    Raises:
        InputError: If the other folds have too few subjects, or no event.
    """
    predictions = RiskPredictions(len(fold), len(outcomes.names), len(horizons))
    views = np.array(population.day_reader.views)
    scorable_mask = population.scorable_mask
    models = []
    training_summaries = []
    for view, predictors in _iterate_predictors(population, views[scorable_mask].tolist()):
        usable_mask = population.usable & (predictors.days.count_days(len(fold)) > 0)
        test_mask = usable_mask & scorable_mask & (views == view)
        for test_fold in np.unique(fold[test_mask]).tolist():
            test_subjects = np.flatnonzero(test_mask & (fold == test_fold))
            training_subjects = np.flatnonzero(usable_mask & (fold != test_fold))
            _check_training_size(len(training_subjects), outcomes.event[training_subjects].sum())
            logger.info(
                f"Fitting on {len(training_subjects):,} subjects, to score {len(test_subjects):,}."
            )
            weights, summaries = fit_risk_model(
                predictors, outcomes.time, outcomes.event, training_subjects, horizons, config
            )
            scores = predict_risk_scores(weights, predictors, test_subjects, config)
            predictions.add_scores(test_subjects, scores, weights["log_baseline"], len(models))
            models.append(FoldModel(view, weights))
            for member, summary in enumerate(summaries):
                training_summaries.append({"fold": test_fold, "member": member, **summary})
    return predictions, models, training_summaries


def apply_fold_models(
    population: Population, models: Sequence[FoldModel], config: RiskConfig
) -> tuple[RiskPredictions, list[str]]:
    """Score the usable subjects of `population` with the mean of `models`, fitted under `config`.

    Returns:
        The predictions, and a warning if the features have drifted from the training data.
    """
    subject_count = len(population.usable)
    predictions = RiskPredictions(subject_count, *models[0].weights["log_baseline"].shape)
    has_drifted = False
    for view, predictors in _iterate_predictors(population, [model.view for model in models]):
        has_days = predictors.days.count_days(subject_count) > 0
        subjects = np.flatnonzero(population.usable & has_days)
        if not len(subjects):
            continue
        max_drift = _MAX_DRIFT_SD + _DRIFT_STANDARD_ERRORS / len(subjects) ** 0.5
        for weights in (model.weights for model in models if model.view == view):
            scores = predict_risk_scores(weights, predictors, subjects, config)
            predictions.add_scores(
                subjects, scores, weights["log_baseline"], model_index=0, weight=1 / len(models)
            )
            has_drifted |= compute_feature_drift(weights, predictors, subjects) > max_drift
    if not has_drifted:
        return predictions, []
    warning = "These features lie far from the model's. Check the encoder, device and units."
    return predictions, [warning]


def _iterate_predictors(
    population: Population, views: Sequence[str]
) -> Iterator[tuple[str, RiskPredictors]]:
    """Yield each distinct view with its predictors, whose days are read only when needed."""
    covariates = population.coded_covariates
    summaries = population.activity_summaries.to_numpy()
    for view in dict.fromkeys(views):
        days = population.day_reader.read_days(view)
        day_means = days.compute_means(len(population.usable))
        yield view, RiskPredictors(days, day_means, covariates, summaries)


def _check_training_size(subject_count: int, event_count: int) -> None:
    if subject_count < _MIN_TRAINING_SUBJECTS or not event_count:
        raise InputError(
            f"Outside one fold there are {subject_count} subjects with outcomes, and "
            f"{event_count} events. A risk model needs {_MIN_TRAINING_SUBJECTS} subjects and an "
            "event. Add data."
        )
