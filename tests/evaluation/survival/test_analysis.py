"""The whole survival analysis and its report, on scores with simulated effects."""

import json

import numpy as np
import pandas as pd
import pytest

from wfm_jax.core.errors import InputError
from wfm_jax.evaluation.survival.analysis import analyze_risk_scores
from wfm_jax.evaluation.survival.concordance import estimate_concordance
from wfm_jax.reports.risk_page import write_risk_page
from wfm_jax.reports.risk_text import (
    GAIN_OVER_AXIS,
    make_risk_tables,
    make_score_frame,
    select_overall_concordance,
    summarize_risk,
)

OUTCOMES = ["plain", "<b>$also$</b>", "specific", "early", "rare"]


def simulate_inputs(subject_count=3000):
    """All outcomes share `frailty`. "specific" adds a signal, and "early" acts only at first."""
    rng = np.random.default_rng(0)
    age, frailty, specific_signal = rng.normal(size=(3, subject_count))
    model = (0.6 * age + 0.7 * frailty)[:, None] + 0.05 * rng.normal(size=(subject_count, 5))
    model[:, 2] += 0.8 * specific_signal
    hazards = np.array([0.03, 0.03, 0.03, 0.06, 1e-4]) * np.exp(model)
    onset = rng.exponential(size=hazards.shape) / hazards
    is_late = onset[:, 3] > 1
    onset[is_late, 3] = 1 + rng.exponential(30, is_late.sum())
    censoring_time = rng.uniform(4, 9, (subject_count, 1))
    time = np.where(rng.random(hazards.shape) < 0.05, np.nan, np.minimum(onset, censoring_time))
    return {
        "time": time,
        "event": onset <= censoring_time,
        "fold": rng.integers(3, size=subject_count),
        "scores": {"model": model, "demographics": np.tile(age[:, None], 5)},
        "risks": -np.expm1(-hazards[..., None] * [3, 6]),
        "covariates": pd.DataFrame({"age": age, "sex": rng.choice(["f", "m"], subject_count)}),
        "correlates": pd.DataFrame({"noise": rng.normal(size=subject_count), "steps": -frailty}),
        "groups": rng.choice(np.array(["north", "south", None]), subject_count),
    }


def analyze_inputs(inputs, outcomes=OUTCOMES):
    return analyze_risk_scores(outcomes, **inputs, horizons=[3, 6], washouts=[1])


@pytest.fixture(scope="module")
def analysis_result():
    return json.loads(json.dumps(analyze_inputs(simulate_inputs()), allow_nan=False))


def test_simulated_effects_are_recovered(analysis_result):
    axis = analysis_result["axis"]
    assert axis["share"]["value"] == pytest.approx(0.87, abs=0.03)
    assert min(axis["loadings"], key=axis["loadings"].get) == "specific"
    assert axis["correlates"][0]["name"] == "steps"
    assert axis["correlates"][0]["high"] < -0.9
    gains = make_score_frame(axis["rows"]).query(
        f"features == '{GAIN_OVER_AXIS}' and outcome != 'mean' and low > 0"
    )
    assert list(gains["outcome"]) == ["specific"]

    rows = make_score_frame(analysis_result["rows"]).query("features == 'model'")
    early = rows.query("outcome == 'early' and metric == 'harrell_c' and group.isna()")
    assert early["low"].iloc[0] > 0.58
    assert early["value"].iloc[1] == pytest.approx(0.5, abs=0.06)  # After the washout.
    slopes = rows.query("outcome == 'plain' and metric == 'calibration_slope'")
    assert ((slopes["low"] < 1) & (slopes["high"] > 1)).all()
    rare = rows.query("outcome == 'rare'")
    assert rare["value"].isna().all()
    assert 0 < rare["events"].max() < 10


def test_means_differences_washouts_and_groups_follow_from_single_estimates(analysis_result):
    inputs = simulate_inputs()
    rows = make_score_frame(analysis_result["rows"])

    def estimate_c(features, k, row_mask=True):
        scores = inputs["scores"][features][:, k]
        time = np.where(row_mask, inputs["time"][:, k], np.nan)
        return estimate_concordance(scores, time, inputs["event"][:, k], inputs["fold"])

    differences = [estimate_c("model", k) - estimate_c("demographics", k) for k in range(4)]
    standard_error = np.linalg.norm(np.mean([estimate.influence for estimate in differences], 0))
    overall = select_overall_concordance(rows)
    row = overall.query("outcome == 'mean' and features == 'model minus demographics'").iloc[0]
    assert row["value"] == pytest.approx(np.mean([estimate.value for estimate in differences]))
    assert row["high"] - row["value"] == pytest.approx(1.96 * standard_error, rel=1e-2)
    assert row["outcomes"] == 4

    plain = rows.query("outcome == 'plain' and features == 'model' and metric == 'harrell_c'")
    row_masks = {
        "washout == 1": inputs["time"][:, 0] > 1,
        "group == 'south'": inputs["groups"] == "south",
    }
    for query, row_mask in row_masks.items():
        expected = estimate_c("model", 0, row_mask).value
        assert plain.query(query)["value"].item() == pytest.approx(expected)


def test_result_does_not_depend_on_row_order(analysis_result):
    def collect_rows(result):
        return make_score_frame(result["rows"] + result["axis"]["rows"])

    inputs = simulate_inputs()
    scores = inputs.pop("scores")
    reversed_inputs = {name: values[::-1] for name, values in inputs.items()}
    reversed_inputs["scores"] = {name: values[::-1] for name, values in scores.items()}
    reversed_rows = collect_rows(analyze_inputs(reversed_inputs))
    pd.testing.assert_frame_equal(reversed_rows, collect_rows(analysis_result), atol=1e-4)


def test_outcome_named_mean_is_rejected():
    with pytest.raises(InputError, match="Rename"):
        analyze_inputs(simulate_inputs(50), ["mean", *OUTCOMES[1:]])


def test_terminal_tables_keep_the_most_common_outcomes(analysis_result):
    tables = make_risk_tables(analysis_result, max_outcomes=2)
    assert len(tables["Harrell's C by outcome, the 2 commonest"]) == 2
    assert "No score for 1 of 5" in summarize_risk(analysis_result)[0]


@pytest.mark.slow
def test_report_of_many_outcomes(analysis_result, tmp_path):
    extra = {"warnings": ["Take care."], "simulated": True, "about": {"folds": 3}}
    write_risk_page(analysis_result | extra, tmp_path / "risk.html")
    page = (tmp_path / "risk.html").read_text()
    assert "<b>" not in page
    assert "Take care." in page
    assert "The shared risk axis" in page


@pytest.mark.parametrize(("k", "has_score"), [(1, True), (4, False)])
def test_report_of_one_outcome_with_or_without_a_score(k, has_score, tmp_path):
    inputs = simulate_inputs(400)
    result = analyze_risk_scores(
        [OUTCOMES[k]],
        inputs["time"][:, [k]],
        inputs["event"][:, [k]],
        inputs["fold"],
        {"model": inputs["scores"]["model"][:, [k]]},
    )
    write_risk_page(result, tmp_path / "risk.html")
    page = (tmp_path / "risk.html").read_text()
    assert "research scores, not diagnoses" in page
    assert "<b>" not in page
    assert ("no score" not in page) == has_score
    assert result["axis"] is None
