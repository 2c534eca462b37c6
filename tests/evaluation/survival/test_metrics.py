"""Survival metrics, against published values, other libraries and sums over all pairs."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from wfm_jax.evaluation.survival import calibration
from wfm_jax.evaluation.survival.concordance import estimate_concordance, sort_by_score
from wfm_jax.evaluation.survival.follow_up import OutcomeFollowUp, compute_default_times
from wfm_jax.evaluation.survival.harrell import compute_harrell_c
from wfm_jax.evaluation.survival.horizon_metrics import HorizonMetrics, rank_scores

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")

FRACTION_COUNT = 5  # The first estimates of `compute_all_estimates` lie between 0 and 1.


def simulate_cohort(rng, subject_count, base_hazard=0.3):
    scores = rng.normal(size=subject_count)
    onset = rng.exponential(size=subject_count) / (base_hazard * np.exp(scores))
    censoring_time = rng.uniform(0.5, 2, subject_count)
    return scores, np.minimum(onset, censoring_time), onset <= censoring_time


def compute_horizon_metrics(scores, time, event, horizon, fold=None, **options):
    """Return the AUROC, the average precision and the top-decile share."""
    follow_up = OutcomeFollowUp(time, event, fold)
    ranks = rank_scores(follow_up, scores, sort_by_score(follow_up, scores))
    metrics = HorizonMetrics(follow_up, horizon, **options)
    return (
        metrics.compute_auroc(ranks),
        metrics.compute_average_precision(ranks),
        metrics.compute_top_decile_share(ranks),
    )


def compute_naive_censoring_survival(time, event, query_time):
    survival = 1.0
    for censoring_time in np.unique(time[~event & (time <= query_time)]):
        censored_count = ((time == censoring_time) & ~event).sum()
        survival *= 1 - censored_count / (censored_count + (time > censoring_time).sum())
    return survival


def assert_matches_pairs(estimate, pair_weights, scores):
    if not pair_weights.any():
        assert np.isnan(estimate.value)
        return
    concordant = pair_weights * (np.sign(scores[:, None] - scores) + 1) / 2
    expected = concordant.sum() / pair_weights.sum()
    excess = (concordant - expected * pair_weights) / pair_weights.sum()
    assert estimate.value == pytest.approx(expected)
    np.testing.assert_allclose(estimate.influence, excess.sum(0) + excess.sum(1), atol=1e-12)


@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 7, 60, 500]),
    st.sampled_from([0, 2, 1e9]),
    st.sampled_from([4, 40]),
    st.integers(1, 3),
)
def test_values_and_influences_match_sums_over_all_pairs(
    seed, subject_count, score_resolution, time_resolution, fold_count
):
    rng = np.random.default_rng(seed)
    scores, time, event = simulate_cohort(rng, subject_count, base_hazard=rng.choice([0.1, 3]))
    scores = np.round(scores * score_resolution)
    fold = rng.integers(fold_count, size=subject_count)
    time = np.ceil(time * time_resolution) / time_resolution
    time[rng.random(subject_count) < 0.1] = np.nan

    case_in_same_fold = event[:, None] & (fold[:, None] == fold)
    is_earlier = (time[:, None] < time) | ((time[:, None] == time) & ~event)
    comparable = case_in_same_fold & is_earlier
    harrell = estimate_concordance(scores, time, event, fold)
    assert_matches_pairs(harrell, comparable, scores)
    assert compute_harrell_c(scores, time, event, fold) == pytest.approx(harrell.value, nan_ok=True)

    case_weights = np.zeros((subject_count, 1))
    for query_time in np.unique(time[time <= 1]):
        if survival := compute_naive_censoring_survival(time, event, query_time):
            case_weights[time == query_time] = 1 / survival
    uno = estimate_concordance(scores, time, event, fold, tau=1)
    assert_matches_pairs(uno, comparable * case_weights**2 * (time[:, None] < 1), scores)

    rows = fold.argsort()
    auroc, _, _ = compute_horizon_metrics(
        scores[rows], time[rows], event[rows], 1, fold[rows], washout=0.25
    )
    case_control_weights = case_in_same_fold * case_weights * (time[:, None] > 0.25) * (time > 1)
    assert_matches_pairs(auroc, case_control_weights[rows][:, rows], scores[rows])


def test_uno_c_with_tied_times():
    time = np.array([11, 11, 26, 89, 128, 299, 300])
    event = np.array([1, 0, 0, 1, 0, 1, 0])
    scores = np.array([-0.02, 1.2, -0.56, -1.33, -0.81, 1.02, -1.29])
    uno = estimate_concordance(scores, time, event, tau=299)
    assert uno.value == pytest.approx(0.374269, abs=1e-6)


def test_whas500_matches_scikit_survival(public_data_directory):
    path = public_data_directory / "survival/whas500_predictions.csv"
    if not path.exists():
        pytest.skip(f"{path} does not exist: it is in scikit-survival's tests/data")
    event, time, scores = np.loadtxt(path, delimiter=",").T
    assert compute_harrell_c(scores, time, event) == pytest.approx(57_849 / (57_849 + 17_300))
    uno = estimate_concordance(scores, time, event, tau=np.inf)
    assert uno.value == pytest.approx(0.7929275, abs=1e-7)

    training_curve = OutcomeFollowUp(time[:300], event[:300]).censoring_curve
    test_set = (scores[300:], time[300:], event[300:])
    aurocs = [
        compute_horizon_metrics(*test_set, horizon, censoring_curve=training_curve)[0].value
        for horizon in range(200, 1401, 200)
    ]
    expected = [0.7720669, 0.7765915, 0.7962623, 0.8759295, 0.8759295, 0.8759513, 0.9147647]
    np.testing.assert_allclose(aurocs, expected, atol=1e-7)


def test_concordance_and_calibration_match_lifelines():
    lifelines = pytest.importorskip("lifelines")
    scores, time, event = simulate_cohort(np.random.default_rng(0), 1500, base_hazard=1)
    scores = scores.round(1)
    time = np.ceil(time * 50)
    expected = lifelines.utils.concordance_index(time, -scores, event)
    assert compute_harrell_c(scores, time, event) == pytest.approx(expected)
    assert estimate_concordance(scores, time, event).value == pytest.approx(expected)

    risks = -np.expm1(-np.exp(scores / 2))
    codes = OutcomeFollowUp(time, event).truncate_codes(40)
    table = pd.DataFrame({"x": scores / 2, "t": time.clip(max=40), "e": event & (time <= 40)})
    reference = lifelines.CoxPHFitter().fit(table, "t", "e")
    slope = calibration.estimate_calibration_slope(risks, codes)
    assert slope.value == pytest.approx(reference.params_["x"], abs=1e-4)
    standard_error = np.linalg.norm(slope.influence)
    assert standard_error == pytest.approx(reference.standard_errors_["x"], rel=0.1)

    def estimate_observed_risk(rows):
        return 1 - lifelines.KaplanMeierFitter().fit(time[rows], event[rows]).predict(40)

    curve = calibration.compute_calibration_curve(risks, codes)
    lowest_group = risks.argsort()[: curve["people"][0]]
    assert curve["observed"][0] == pytest.approx(estimate_observed_risk(lowest_group))
    assert curve["predicted"][0] == pytest.approx(risks[lowest_group].mean())

    curve = calibration.compute_decision_curve(risks, codes)
    threshold = curve["threshold"][4]
    flagged = risks >= threshold
    observed = estimate_observed_risk(flagged)
    net_benefit = flagged.mean() * (observed - (1 - observed) * threshold / (1 - threshold))
    assert curve["model"][4] == pytest.approx(net_benefit)


@given(st.integers(0, 10**6), st.sampled_from([0, 2, 1e9]))
def test_horizon_metrics_match_scikit_learn_without_censoring(seed, score_resolution):
    scores, time, _ = simulate_cohort(np.random.default_rng(seed), 200)
    scores = np.round(scores * score_resolution)
    is_case = time <= 0.8
    auroc, precision, top_share = compute_horizon_metrics(scores, time, np.ones(200, bool), 0.8)
    assert auroc.value == pytest.approx(roc_auc_score(is_case, scores))
    assert precision.value == pytest.approx(average_precision_score(is_case, scores))
    threshold = np.sort(scores)[-20]
    above = scores > threshold
    tied = scores == threshold
    top_case_count = is_case[above].sum() + is_case[tied].mean() * (20 - above.sum())
    assert top_share.value == pytest.approx(top_case_count / is_case.sum())


def test_score_offsets_between_folds_do_not_change_horizon_metrics():
    scores, time, event = simulate_cohort(np.random.default_rng(0), 300)
    fold = np.arange(300) // 100
    original = compute_horizon_metrics(scores, time, event, 1, fold)
    shifted = compute_horizon_metrics(scores + 50 * fold, time, event, 1, fold)
    assert [estimate.value for estimate in original] == [estimate.value for estimate in shifted]


def compute_all_estimates(scores, baseline_scores, time, event):
    harrell = estimate_concordance(scores, time, event)
    codes = OutcomeFollowUp(time, event).truncate_codes(1.2)
    return [
        harrell,
        estimate_concordance(scores, time, event, tau=1.2),
        *compute_horizon_metrics(scores, time, event, 1.2),
        harrell - estimate_concordance(baseline_scores, time, event),
        calibration.estimate_calibration_slope(-np.expm1(-0.1 * np.exp(scores)), codes),
    ]


def test_influences_give_the_bootstrap_standard_error():
    rng = np.random.default_rng(0)
    scores, time, event = simulate_cohort(rng, 1000)
    columns = (scores, scores + rng.normal(size=1000), time, event)
    replicates = []
    for rows in rng.integers(1000, size=(120, 1000)):
        estimates = compute_all_estimates(*(column[rows] for column in columns))
        replicates.append([estimate.value for estimate in estimates])
    errors = [np.linalg.norm(estimate.influence) for estimate in compute_all_estimates(*columns)]
    np.testing.assert_allclose(errors, np.std(replicates, 0), rtol=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("base_hazard", [0.012, 0.3])
def test_intervals_cover_the_true_values(base_hazard):
    rng = np.random.default_rng(0)

    def simulate_intervals(subject_count):
        scores, time, event = simulate_cohort(rng, subject_count, base_hazard)
        baseline_scores = scores + rng.normal(size=subject_count)
        estimates = compute_all_estimates(scores, baseline_scores, time, event)
        return pd.DataFrame(
            estimate.compute_interval(event.sum(), is_fraction=index < FRACTION_COUNT)
            for index, estimate in enumerate(estimates)
        )

    true_values = simulate_intervals(400_000)["value"]
    is_covered = []
    for _ in range(400):
        intervals = simulate_intervals(1500)
        is_covered.append(true_values.between(intervals["low"], intervals["high"]))
    assert (np.mean(is_covered, 0) > 0.89).all()


@pytest.mark.parametrize(
    ("study_end", "expected"),
    [(8.0, ([3, 7], [1, 3])), (125, ([50, 120], [20, 50])), (2900, ([1000, 2500], [500, 1000]))],
)
def test_default_times_are_round_and_leave_controls(study_end, expected):
    time = np.minimum(np.linspace(0, 10 * study_end, 100), study_end)[:, None]
    event = time < study_end
    assert compute_default_times(time, event) == expected
    assert compute_default_times(time * np.nan, event) == ([], [])
