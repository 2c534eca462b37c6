import numpy as np
import pytest
from scipy import stats

from wfm_jax.scaling.study.ablations import ScoredRun, compare_ablations, compute_paired_interval


def make_scored_run(objective, metric, replicates):
    scores = {"y": {"metric": metric, "people": 50, "model": replicates}}
    return ScoredRun({"objective": objective}, {"seed": 0, "flops": 1}, scores)


@pytest.mark.parametrize(
    ("metric", "difference", "expected_better"),
    [("mae", 1, "b"), ("mae", -1, "a"), ("auroc", 1, "a"), ("auroc", 0.01, "cannot tell")],
)
def test_better_arm_follows_the_sign_of_the_metric(metric, difference, expected_better):
    noise = np.r_[0, np.random.default_rng(0).normal(0, 0.1, 200)]
    runs = [
        make_scored_run("a", metric, difference + noise),
        make_scored_run("b", metric, np.zeros_like(noise)),
    ]
    (comparison,) = compare_ablations(runs)
    assert comparison["better"] == expected_better
    assert comparison["difference"] == difference


def test_paired_interval_without_subject_variance_is_students_t_interval():
    seed_differences = np.array([0.3, 0.1, 0.5])
    interval = compute_paired_interval(np.tile(seed_differences[:, None], 50), subject_count=100)
    expected = stats.ttest_1samp(seed_differences, 0).confidence_interval()
    assert [interval["low"], interval["high"]] == pytest.approx(expected)
