import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from wfm_jax.evaluation.bootstrap import SubjectBootstrap
from wfm_jax.evaluation.language import metrics
from wfm_jax.text.claims import parse_caption, verify_claims


def test_recall_is_the_mean_over_every_pool(monkeypatch):
    monkeypatch.setattr(metrics, "RETRIEVAL_POOL_SIZE", 7)
    sensor, noise = np.random.default_rng(0).normal(size=(2, 10, 3))
    text = sensor + noise
    rows = metrics.compute_recall_rows(sensor, text, SubjectBootstrap(np.arange(10) // 2))
    for row in rows:
        similarities = text @ sensor.T if row["direction"] == "text to segment" else sensor @ text.T
        hits = []
        for query, scores in enumerate(similarities):
            for negatives in itertools.combinations(set(range(10)) - {query}, 6):
                hits.append((scores[list(negatives)] > scores[query]).sum() < row["recall_at"])
        assert row["value"] == pytest.approx(np.mean(hits))
        assert row["low"] <= row["value"]


def test_collapsed_embeddings_have_zero_recall():
    embeddings = np.ones((120, 2))
    rows = metrics.compute_recall_rows(embeddings, embeddings, SubjectBootstrap(np.arange(120)))
    assert not any(row["value"] for row in rows)


def test_zero_shot_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    true_labels = rng.random((90, 4)) < [0.3, 0.3, 0.3, 0]
    scores = true_labels + rng.normal(size=true_labels.shape)
    bootstrap = SubjectBootstrap(np.arange(90) // 3)
    rows = metrics.compute_zero_shot_rows(scores, true_labels, "abcd", bootstrap)
    aurocs = roc_auc_score(true_labels[:, :3], scores[:, :3], average=None)
    has_one_label = true_labels.sum(1) == 1
    accuracy = balanced_accuracy_score(
        true_labels[has_one_label].argmax(1), scores[has_one_label, :3].argmax(1)
    )
    assert [row["value"] for row in rows] == pytest.approx([*aurocs, aurocs.mean(), accuracy])


def test_repeated_segments_of_a_subject_do_not_narrow_an_interval():
    values = np.random.default_rng(0).random(20)

    def compute_mean_interval(repeats):
        bootstrap = SubjectBootstrap(np.arange(20).repeat(repeats))
        return bootstrap.compute_interval(bootstrap.compute_means(values.repeat(repeats)))

    assert compute_mean_interval(9) == pytest.approx(compute_mean_interval(1))


@given(st.lists(st.integers(0, 4), max_size=20).filter(lambda ids: len(set(ids)) > 1))
def test_shuffled_segment_belongs_to_another_subject(subject_ids):
    subject_ids = np.array(subject_ids)
    assert (subject_ids[metrics.sample_other_subject_segments(subject_ids)] != subject_ids).all()


def test_claim_rows_include_the_shuffled_and_constant_baselines():
    days = np.array([60, 70, 90, np.nan])[:, None, None] * np.ones((4, 1, 1440))
    captions = [parse_caption(f"mean hr was {value}.", ["hr"], []) for value in (61, 68, 90, 70)]

    def verify_against(segments):
        pairs = zip(captions, segments, strict=True)
        return [verify_claims(caption, values, ["hr"], 86_400) for caption, values in pairs]

    (row,) = metrics.compute_claim_rows(
        verify_against(days), verify_against(days[[1, 2, 0, 0]]), SubjectBootstrap(np.arange(4))
    )
    actual = [row[key] for key in ("claims", "no_signal", "value", "stranger", "constant")]
    assert actual == pytest.approx([3, 1, 1, (9 + 22 + 30 + 10) / 4, 10])
