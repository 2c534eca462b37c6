"""The subject-level bootstrap, against explicit resampling."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from wfm_jax.evaluation.bootstrap import SubjectBootstrap, compute_percentile_interval


@pytest.mark.parametrize("bootstrap_count", [3, 120])
def test_replicates_match_statistics_of_repeated_rows(bootstrap_count):
    rng = np.random.default_rng(0)
    subject_ids = 7 * rng.integers(20, size=90)
    scores = rng.integers(6, size=90).astype(float)
    labels = rng.random(90) < 0.5
    bootstrap = SubjectBootstrap(subject_ids, bootstrap_count)
    assert bootstrap.weights.shape == (bootstrap.subject_count, 1 + bootstrap_count)
    assert (bootstrap.weights[:, 0] == 1).all()
    assert (bootstrap.weights.sum(0) == bootstrap.subject_count).all()

    row_counts = bootstrap.weights[bootstrap.subject_index].T.astype(int)
    resamples = [np.repeat(np.arange(90), counts) for counts in row_counts]
    expected_means = [scores[rows].mean() for rows in resamples]
    expected_aurocs = [roc_auc_score(labels[rows], scores[rows]) for rows in resamples]
    np.testing.assert_allclose(bootstrap.compute_means(scores), expected_means)
    np.testing.assert_allclose(bootstrap.compute_auroc(labels, scores), expected_aurocs)


def test_percentile_interval_ignores_the_estimate_and_undefined_resamples():
    interval = compute_percentile_interval(np.r_[500, np.nan, np.arange(101)], alpha=0.1)
    assert interval == pytest.approx({"value": 500, "low": 5, "high": 95})
