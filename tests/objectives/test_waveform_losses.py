"""Each waveform loss against a loop written from its paper's formula."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import rankdata

from wfm_jax.objectives.cross_modal import CrossModal
from wfm_jax.objectives.momentum import MomentumContrast
from wfm_jax.objectives.morphology import Measures, Morphology
from wfm_jax.training.validation import compute_dispersion

ROW_COUNT = 12
QUERIES, KEYS = np.random.default_rng(0).normal(size=(2, ROW_COUNT, 5))
QUERIES /= np.linalg.norm(QUERIES, axis=1, keepdims=True)
KEYS /= np.linalg.norm(KEYS, axis=1, keepdims=True)


def compute_cross_entropy(query, keys, positive, negatives, temperature):
    logits = keys @ query / temperature
    return logsumexp(logits[[positive, *negatives]]) - logits[positive]


@jax.jit
@jax.value_and_grad
def compute_morphology_loss_and_gradient(embedding, outputs):
    return Morphology(None).loss(outputs | {"embedding": embedding})


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=ROW_COUNT, max_size=ROW_COUNT)
)
def test_morphology_loss_is_nt_xent_plus_the_mean_error(bins_and_flags):
    bins, loss_mask = map(np.array, zip(*bins_and_flags, strict=True))
    error = np.arange(ROW_COUNT, dtype=float)
    rows = np.flatnonzero(loss_mask)
    pair_losses = []
    for anchor in rows:
        positives = [row for row in rows if row != anchor and bins[row] == bins[anchor]]
        negatives = [row for row in rows if bins[row] != bins[anchor]]
        if negatives:
            pair_losses += [
                compute_cross_entropy(QUERIES[anchor], QUERIES, positive, negatives, 0.07)
                for positive in positives
            ]
    expected = 0.6 * np.mean(pair_losses or 0) + 0.4 * np.mean(error[rows].tolist() or 0)
    outputs = {"bin": bins, "eligible_mask": loss_mask, "error": error}
    loss, gradient = compute_morphology_loss_and_gradient(3 * QUERIES, outputs)
    assert loss == pytest.approx(expected, abs=1e-4)
    assert np.isfinite(gradient).all()


def test_momentum_loss_is_info_nce_plus_koleo():
    subject = np.repeat([0, 1, 2, 0, 3, 4], 2)
    row_losses = []
    for row, query in enumerate(QUERIES):
        same_view = range(row % 2, ROW_COUNT, 2)
        other_view = range(1 - row % 2, ROW_COUNT, 2)
        negatives = [other for other in other_view if subject[other] != subject[row]]
        distance = min(np.linalg.norm(query - QUERIES[other]) for other in set(same_view) - {row})
        info_nce = compute_cross_entropy(query, KEYS, row ^ 1, negatives, 0.04)
        row_losses.append(info_nce - 0.1 * np.log(distance))
    outputs = {
        "query": QUERIES,
        "key": KEYS,
        "subject": subject,
        "nonempty_mask": np.ones(ROW_COUNT, bool),
    }
    loss = jax.jit(MomentumContrast(None, projection=5).loss)(outputs)
    assert loss == pytest.approx(np.mean(row_losses), 1e-5)


def test_cross_modal_loss_is_symmetric_info_nce_over_the_valid_rows():
    rows = set(range(1, ROW_COUNT))
    row_losses = [
        compute_cross_entropy(queries[row], keys, row, rows - {row}, 0.07)
        for queries, keys in ((QUERIES, KEYS), (KEYS, QUERIES))
        for row in rows
    ]
    outputs = {
        "projection": QUERIES,
        "partner_projection": KEYS,
        "valid_mask": np.arange(ROW_COUNT) > 0,
    }
    assert jax.jit(CrossModal(None).loss)(outputs) == pytest.approx(np.mean(row_losses), 1e-5)


def test_measures_loss_ranks_targets_with_ties_and_missing_values():
    target = np.where(KEYS > 0.5, np.nan, KEYS.round(1))
    quantile = (rankdata(target, axis=0, nan_policy="omit") - 0.5) / np.isfinite(target).sum(0)
    expected = np.nanmean((QUERIES - (quantile - 0.5) * 12**0.5) ** 2)
    loss = jax.jit(Measures(None).loss)({"prediction": QUERIES, "target": target})
    assert loss == pytest.approx(expected, 1e-5)


def test_dispersion_is_the_within_over_the_between_subject_std():
    rng = np.random.default_rng(0)
    subjects = np.arange(4000) // 10
    embeddings = rng.normal(size=(400, 8))[subjects] + rng.normal(0, 0.5, (4000, 8))
    metrics = compute_dispersion(embeddings, np.arange(4000), lambda rows: subjects[rows])
    assert metrics["dispersion"] == pytest.approx(0.5 / (1 + 0.25 / 10) ** 0.5, rel=0.05)
