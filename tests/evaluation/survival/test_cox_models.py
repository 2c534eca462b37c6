"""The Cox loss and the linear head, against closed forms, published fits and naive sums."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wfm_jax.data.outcomes.time_codes import compute_time_codes, rank_outcomes
from wfm_jax.evaluation.survival.baseline_hazard import (
    compute_absolute_risks,
    compute_log_baseline_hazard,
)
from wfm_jax.evaluation.survival.harrell import compute_harrell_c
from wfm_jax.evaluation.survival.likelihood import RiskSets
from wfm_jax.evaluation.survival.linear_cox import fit_cox
from wfm_jax.objectives.losses.cox import compute_cox_loss

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")

SHAPE = (24, 3)
LEVELS = 7  # Enough for every batch of `make_tied_batch`, so that they share a compilation.
ROSSI_WEIGHTS = {
    "efron": [-0.3794222, -0.0574377, 0.3138998, -0.1497957, -0.4337039, -0.0848711, 0.0914971],
    "breslow": [-0.3790219, -0.0572459, 0.3141298, -0.1511146, -0.4327826, -0.0849828, 0.0911115],
}
# The negative log likelihood at those weights, and at weights of zero.
ROSSI_LOSSES = {"efron": (658.747659, 675.380632), "breslow": (659.1206, 675.6834)}
ROSSI_EVENT_COUNT = 114

jitted_loss = jax.jit(compute_cox_loss, static_argnames=("levels", "ties"))
jitted_loss_and_gradient = jax.jit(jax.value_and_grad(compute_cox_loss), static_argnames="levels")


def compute_loss(scores, time, event, ties):
    targets, levels = rank_outcomes(time, event)
    return jitted_loss(scores, targets, max(levels, LEVELS), ties)


def compute_naive_outcome_loss(scores, time, event, ties):
    event = event & ~np.isnan(time)
    total = 0.0
    for event_time in np.unique(time[event]):
        tied = scores[event & (time == event_time)]
        at_risk = scores[time >= event_time]
        shift = at_risk.max()
        for index in range(len(tied)):
            fraction = index / len(tied) if ties == "efron" else 0
            hazard = np.exp(at_risk - shift).sum() - fraction * np.exp(tied - shift).sum()
            total += shift + np.log(hazard)
        total -= tied.sum()
    return total


def compute_naive_loss(scores, time, event, ties="efron"):
    event_counts = (event & ~np.isnan(time)).sum(0)
    losses = [
        compute_naive_outcome_loss(scores[:, k], time[:, k], event[:, k], ties) / event_counts[k]
        for k in np.flatnonzero(event_counts)
    ]
    return np.mean(losses) if losses else 0


def make_tied_batch(rng, shape=SHAPE):
    time = np.where(rng.random(shape) < 0.2, np.nan, rng.integers(0, 6, shape))
    scores = rng.normal(size=shape)
    event = rng.random(shape) < rng.random(shape[1]) ** 2
    return scores, time, event


@given(st.integers(0, 10**6), st.sampled_from([1, 300]), st.sampled_from(["efron", "breslow"]))
def test_loss_is_exact_in_any_row_order_and_at_any_scale(seed, scale, ties):
    rng = np.random.default_rng(seed)
    scores, time, event = make_tied_batch(rng)
    expected = compute_naive_loss(scale * scores, time, event, ties)
    rows = rng.permutation(24)
    loss = compute_loss(scale * scores[rows], time[rows], event[rows], ties)
    assert loss == pytest.approx(expected, rel=1e-5, abs=1e-4)


@given(st.integers(0, 10**6), st.sampled_from([1, 60]))
def test_cohort_ranks_are_valid_for_a_batch_and_both_gradients_agree(seed, scale):
    scores, time, event = make_tied_batch(np.random.default_rng(seed), (60, 3))
    targets, levels = rank_outcomes(time, event)
    assert levels <= LEVELS
    scores, time, event, targets = (array[:24] for array in (scale * scores, time, event, targets))
    padded_scores = scores.copy()
    for array in (padded_scores, time, targets):
        array[-2:] = np.nan

    loss, gradient = jitted_loss_and_gradient(padded_scores, targets, LEVELS)
    assert loss == pytest.approx(compute_naive_loss(scores, time, event), rel=1e-5, abs=1e-4)
    all_risk_sets = [RiskSets(compute_time_codes(time[:, k], event[:, k])) for k in range(3)]
    outcome_count = sum(len(risk_sets.cases) > 0 for risk_sets in all_risk_sets)
    for k, risk_sets in enumerate(all_risk_sets):
        expected = risk_sets.compute_gradient(risk_sets.compute_terms(scores[:, k]))
        expected /= max(len(risk_sets.cases) * outcome_count, 1)
        np.testing.assert_allclose(gradient[:, k], expected, atol=1e-5)


def test_no_event_gives_zero_loss_and_zero_gradient():
    scores, time, _ = make_tied_batch(np.random.default_rng(0))
    no_events = np.zeros(SHAPE, bool)
    targets, _ = rank_outcomes(time, no_events)
    loss, gradient = jitted_loss_and_gradient(scores, targets, LEVELS)
    assert loss == compute_loss(scores, time, no_events, "efron") == 0
    assert not gradient.any()


@pytest.mark.slow
def test_accelerator_code_path_gives_the_same_loss(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    scores, time, event = make_tied_batch(np.random.default_rng(1))
    targets, _ = rank_outcomes(time, event)
    # A new function, so that it is traced again under the patched backend.
    loss = jax.jit(lambda scores, targets: compute_cox_loss(scores, targets, LEVELS))(
        scores, targets
    )
    assert loss == pytest.approx(compute_naive_loss(scores, time, event), rel=1e-5)


@pytest.mark.parametrize("beta", [-1.0, 0.0, 1.7])
def test_loss_matches_therneau_closed_forms(beta):
    scores = np.zeros(SHAPE)
    scores[:3, 0] = beta
    time = np.full(SHAPE, np.nan)
    time[:6, 0] = [1, 1, 6, 6, 8, 9]
    event = np.zeros(SHAPE, bool)
    event[:6, 0] = [1, 0, 1, 1, 0, 1]
    ratio = np.exp(beta)
    common_terms = np.log(3 * ratio + 3) + np.log(ratio + 3) - 2 * beta
    for ties, tied_denominator in (("breslow", ratio + 3), ("efron", (ratio + 5) / 2)):
        expected = common_terms + np.log(tied_denominator)
        assert 4 * compute_loss(scores, time, event, ties) == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def rossi_data():
    table = pytest.importorskip("lifelines.datasets").load_rossi()
    features = table[["fin", "age", "race", "wexp", "mar", "paro", "prio"]].to_numpy(float)
    return features, table[["week"]].to_numpy(float), table[["arrest"]].to_numpy(bool)


@pytest.mark.slow
def test_rossi_fit_matches_published_values(rossi_data):
    features, time, event = rossi_data
    for ties, expected in ROSSI_LOSSES.items():
        scores = features @ np.c_[ROSSI_WEIGHTS[ties]]
        losses = [ROSSI_EVENT_COUNT * compute_loss(k * scores, time, event, ties) for k in (1, 0)]
        np.testing.assert_allclose(losses, expected, atol=2e-3)
    head = fit_cox(features, time, event, unpenalized_count=7, tolerance=1e-9)
    np.testing.assert_allclose(head.weights[:, 0], ROSSI_WEIGHTS["efron"], atol=2e-5)
    concordance = compute_harrell_c(features @ ROSSI_WEIGHTS["efron"], time[:, 0], event[:, 0])
    assert concordance == pytest.approx(0.640329, rel=1e-6)


def test_penalized_fit_and_its_risks_match_lifelines(rossi_data):
    features, time, event = rossi_data
    table = pd.DataFrame(features, columns=list("abcdefg")).assign(time=time, event=event)
    # lifelines penalizes the mean likelihood, and standardizes with n - 1.
    penalties = np.r_[np.full(5, 40 / 432 * 431 / 432), 0, 0]
    reference = pytest.importorskip("lifelines").CoxPHFitter(penalizer=penalties)
    reference.fit(table, "time", "event")
    head = fit_cox(features, time, event, unpenalized_count=2, penalty=40, tolerance=1e-9)
    np.testing.assert_allclose(head.weights[:, 0], reference.params_, atol=1e-4)

    scores = head.predict_scores(features)
    log_baseline = compute_log_baseline_hazard(scores, time, event, [20, 52])
    expected = 1 - reference.predict_survival_function(table, [20, 52]).T
    np.testing.assert_allclose(
        compute_absolute_risks(scores, log_baseline)[:, 0], expected, atol=1e-4
    )


def test_constant_score_gives_nelson_aalen_within_follow_up():
    time = np.c_[[1, 2, 2, 3, np.nan]]
    event = np.c_[[True, True, False, False, True]]
    scores = np.full((5, 1), 200.0)
    log_baseline = compute_log_baseline_hazard(scores, time, event, [0.5, 1, 2.5, 4])
    risks = compute_absolute_risks(scores[:1], log_baseline)[0, 0]
    expected = 1 - np.exp(-np.array([0, 1 / 4, 1 / 4 + 1 / 3, np.nan]))
    np.testing.assert_allclose(risks, expected, atol=1e-4)


def test_selected_penalty_generalizes_despite_degenerate_columns():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(1600, 4))
    sex = rng.random(1600) < 0.5
    features = latent @ rng.normal(size=(4, 60)) + rng.normal(size=(1600, 60))
    features = np.c_[features, np.full(1600, 0.1), np.full(1600, np.nan), sex, sex]
    features[::50, 0] = np.nan
    # The outcomes are predictable, random, limited to one sex, and without events.
    true_scores = np.c_[latent[:, 0], np.zeros(1600), np.where(sex, 1, -30), np.zeros(1600)]
    onset = rng.exponential(size=true_scores.shape) / np.exp(true_scores) * [4, 4, 4, 1e9]
    time = np.minimum(onset, 1)
    event = onset < 1

    def fit_head(rows, penalty=None):
        return fit_cox(features[rows], time[rows], event[rows], 2, penalty)

    def compute_test_c(scores):
        return compute_harrell_c(scores[500:, 0], time[500:, 0], event[500:, 0])

    head = fit_head(np.s_[:500])
    scores = head.predict_scores(features)
    overfitted_scores = fit_head(np.s_[:500], penalty=0.01).predict_scores(features)
    assert compute_test_c(scores) > compute_test_c(true_scores) - 0.025
    assert compute_test_c(scores) > compute_test_c(overfitted_scores) + 0.02
    assert np.isfinite(scores).all()
    assert not head.weights[:, 3].any()
    assert scores[sex, 2].min() > scores[~sex, 2].max()
    reversed_scores = fit_head(np.s_[499::-1]).predict_scores(features)
    np.testing.assert_allclose(reversed_scores[:, :2], scores[:, :2], atol=0.02)
