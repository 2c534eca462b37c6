"""Linear probes against scikit-learn, and the coverage of their intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wfm_jax.evaluation.bootstrap import compute_t_interval
from wfm_jax.evaluation.cohort import Cohort
from wfm_jax.evaluation.metrics import compute_auroc, compute_auroc_limits
from wfm_jax.evaluation.probe import linear_models
from wfm_jax.evaluation.probe.cross_validation import (
    ProbeConfig,
    cross_validate_probes,
    get_skip_reason,
)
from wfm_jax.evaluation.probe.linear_models import LOGISTIC_PENALTIES, RIDGE_PENALTIES
from wfm_jax.evaluation.probe.result_rows import make_comparison_rows
from wfm_jax.evaluation.targets import make_target

RNG = np.random.default_rng(0)
# Correlated features with very different scales and a large mean.
FEATURES = RNG.normal(size=(200, 12)) @ RNG.normal(size=(12, 12)) * np.geomspace(0.01, 100, 12) + 50
SCALED = FEATURES[:, :3] / FEATURES[:, :3].std(0)
SIGNAL = SCALED - SCALED.mean(0) + RNG.normal(size=(200, 3))
FOLD = RNG.integers(5, size=200)
COHORT = Cohort.from_folds(FOLD)
NO_BOOTSTRAP = ProbeConfig(bootstrap_count=0)


def to_target(values, name="y"):
    return make_target(pd.Series(values, name=name))


def predict_target(values, features=FEATURES, cohort=COHORT, config=NO_BOOTSTRAP):
    (predictions,) = cross_validate_probes(features, [to_target(values)], cohort, config)
    return predictions


def predict_with_sklearn(y, logistic, extra_steps=()):
    if logistic:
        model = LogisticRegression(solver="newton-cholesky", tol=1e-10)
        grid = {"logisticregression__alpha": LOGISTIC_PENALTIES}
        scoring = "neg_log_loss"
    else:
        model = Ridge()
        grid = {"ridge__alpha": RIDGE_PENALTIES}
        scoring = "neg_mean_squared_error"
    outputs = np.empty(len(y))
    for fold in range(5):
        training = fold != FOLD
        pipeline = make_pipeline(StandardScaler(), *extra_steps, model)
        search = GridSearchCV(pipeline, grid, scoring=scoring, cv=PredefinedSplit(FOLD[training]))
        search.fit(FEATURES[training], y[training])
        predict = search.decision_function if logistic else search.predict
        outputs[~training] = predict(FEATURES[~training])
    return outputs


def test_ridge_matches_scikit_learn():
    targets = [to_target(SIGNAL[:, k], name=str(k)) for k in range(2)]
    predictions = cross_validate_probes(FEATURES, targets, COHORT, NO_BOOTSTRAP)[1]
    expected = predict_with_sklearn(SIGNAL[:, 1], logistic=False)
    np.testing.assert_allclose(predictions.outputs[:, 0, 0], expected[predictions.rows], atol=1e-6)
    scores = predictions.compute_scores()
    assert scores["mae"][0] == pytest.approx(metrics.mean_absolute_error(SIGNAL[:, 1], expected))
    assert scores["r2"][0] == pytest.approx(metrics.r2_score(SIGNAL[:, 1], expected))


def test_multiclass_matches_scikit_learn_one_vs_rest():
    labels = SIGNAL.argmax(1)
    predictions = predict_target(labels.astype(str))
    expected = predict_with_sklearn(labels == 2, logistic=True)
    np.testing.assert_allclose(predictions.outputs[:, 2, 0], expected[predictions.rows], atol=1e-4)
    predicted_classes = predictions.outputs[..., 0].argmax(1)
    expected_f1 = metrics.f1_score(labels[predictions.rows], predicted_classes, average="macro")
    assert predictions.compute_scores()["macro_f1"][0] == pytest.approx(expected_f1)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.integers(0, 3)), max_size=30))
def test_weighted_auroc_with_ties_matches_scikit_learn(rows):
    y, outputs, weights = np.array([(0, 1, 1), (1, 2, 1), *rows], float).T
    auroc = compute_auroc(y, outputs[:, None], weights[:, None], np.zeros(len(y), int))
    assert auroc[0] == pytest.approx(metrics.roc_auc_score(y, outputs, sample_weight=weights))


def test_test_fold_labels_do_not_affect_its_predictions():
    original = predict_target(SIGNAL[:, 0])
    corrupted = predict_target(np.where(FOLD == 3, 99, SIGNAL[:, 0]))
    np.testing.assert_allclose(
        original.outputs[FOLD[original.rows] == 3], corrupted.outputs[FOLD[corrupted.rows] == 3]
    )


def test_constant_features_score_chance_and_are_flagged():
    predictions = predict_target((SIGNAL[:, 0] > 1).astype(int), np.zeros((200, 1)))
    assert predictions.compute_scores()["auroc"][0] == 0.5
    assert predictions.is_nearly_constant


def test_components_match_scikit_learn_pca():
    predictions = predict_target(SIGNAL[:, 0], config=replace(NO_BOOTSTRAP, components=4))
    expected = predict_with_sklearn(SIGNAL[:, 0], logistic=False, extra_steps=[PCA(4)])
    np.testing.assert_allclose(predictions.outputs[:, 0, 0], expected[predictions.rows], atol=1e-6)


def test_random_labels_score_chance_although_segments_identify_the_subject():
    subject_index = np.arange(80).repeat(3)
    aurocs = []
    covers_chance = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(80, 12))[subject_index] + 0.05 * rng.normal(size=(240, 12))
        labels = rng.integers(2, size=80)[subject_index]
        cohort = Cohort.from_folds(rng.integers(5, size=80)).select_rows(subject_index)
        predictions = predict_target(labels, features, cohort, ProbeConfig(bootstrap_count=100))
        interval = compute_t_interval(predictions.compute_scores()["auroc"], 80)
        aurocs.append(interval["value"])
        covers_chance.append(interval["low"] <= 0.5 <= interval["high"])
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.02)
    assert 0.90 <= np.mean(covers_chance) <= 0.99, np.mean(covers_chance)


def test_single_training_fold_is_split_by_subject_to_select_the_penalty():
    subject_index = np.arange(200) // 2
    y = FEATURES[:, 0] + 1e-3 * SIGNAL[:, 1]
    test_mask = subject_index >= 60
    cohort = Cohort(subject_index, test_mask.astype(int), np.ones(200, bool), test_mask)
    predictions = predict_target(y, cohort=cohort)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), Ridge()),
        {"ridge__alpha": RIDGE_PENALTIES},
        scoring="neg_mean_squared_error",
        cv=PredefinedSplit(subject_index[~test_mask] % 4),
    )
    expected = search.fit(FEATURES[~test_mask], y[~test_mask]).predict(FEATURES[test_mask])
    np.testing.assert_allclose(predictions.outputs[:, 0, 0], expected)


def test_intervals_cover_chance_with_few_cases():
    fold = np.arange(120) % 5
    cohort = replace(Cohort.from_folds(fold), scorable=fold == 0)
    covers_chance = []
    for rng in map(np.random.default_rng, range(200)):
        labels = (rng.random(120) < 0.08).astype(int)
        if get_skip_reason(to_target(labels), cohort):
            continue
        features = rng.normal(size=(120, 4))
        predictions = predict_target(labels, features, cohort, ProbeConfig(bootstrap_count=100))
        (row,) = make_comparison_rows({"model": predictions})
        covers_chance.append(row["few_cases"] and row["low"] <= 0.5 <= row["high"])
    assert len(covers_chance) > 40
    assert np.mean(covers_chance) >= 0.93


@given(st.integers(3, 50), st.integers(3, 500))
def test_auroc_limits_reach_chance_where_the_mann_whitney_test_does(cases, controls):
    critical_auroc = 0.5 + 1.96 * ((cases + controls + 1) / (12 * cases * controls)) ** 0.5
    low, _ = compute_auroc_limits(min(critical_auroc, 1), cases, controls)
    assert low == pytest.approx(0.5, abs=1e-6)
    assert compute_auroc_limits(1, cases, controls)[0] < 1
    assert compute_auroc_limits(0, cases, controls)[1] > 0


def test_penalty_search_on_a_sample_of_segments_barely_changes_the_score(monkeypatch):
    labels = SIGNAL.argmax(1).astype(str)
    cohort = Cohort.from_folds(np.arange(20) % 5).select_rows(np.arange(200) // 10)
    exact = predict_target(labels, cohort=cohort).compute_scores()["auroc"][0]
    monkeypatch.setattr(linear_models, "_MAX_SEARCH_CELLS", 300)
    sampled = predict_target(labels, cohort=cohort).compute_scores()["auroc"][0]
    assert sampled != exact
    assert sampled == pytest.approx(exact, abs=0.02)


def test_repeats_average_over_new_folds_and_score_the_same_subjects():
    cohort = replace(COHORT, scorable=FOLD == 0).select_rows(np.arange(200) // 2)
    y = SIGNAL[:, 0]
    averaged = predict_target(y, cohort=cohort, config=replace(NO_BOOTSTRAP, repeats=3))
    repeats = [predict_target(y, cohort=cohort.reshuffle_folds(seed)) for seed in range(3)]
    errors = [repeat.compute_scores()["mae"][0] for repeat in repeats]
    assert len(set(errors)) == 3
    assert averaged.compute_scores()["mae"][0] == pytest.approx(np.mean(errors))
    for repeat in repeats:
        assert np.array_equal(repeat.get_scored_mask(), cohort.scorable)
        assert np.array_equal(repeat.cohort.fold[::2], repeat.cohort.fold[1::2])
