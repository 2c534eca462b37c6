import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares

import wfm_jax
from tests.helpers import evaluate_true_law, make_run_table
from wfm_jax import InputError


def get_coefficient_values(result):
    return {name: entry["value"] for name, entry in result["coefficients"].items()}


def has_warning(result, phrase):
    return any(phrase in warning for warning in result["warnings"])


def make_flat_grid(first_axis, second_axis):
    return [values.ravel() for values in np.meshgrid(first_axis, second_axis)]


@settings(max_examples=10)
@given(st.floats(0.15, 0.5), st.floats(0.15, 0.45))
def test_exact_law_is_recovered(alpha, beta):
    runs = make_run_table()
    runs["loss"] = evaluate_true_law(runs["params"], runs["tokens"], alpha, beta)
    values = get_coefficient_values(wfm_jax.fit(runs, draws=20))
    expected = {"E": 0.5, "A": 20, "B": 80, "alpha": alpha, "beta": beta}
    assert values == pytest.approx(expected, rel=1e-3)


def test_optimum_matches_scipy():
    runs = make_run_table()

    def compute_residuals(coefficients):
        floor, size_scale, data_scale, alpha, beta = coefficients
        predicted = (
            floor + size_scale / runs["params"] ** alpha + data_scale / runs["tokens"] ** beta
        )
        return np.log(predicted / runs["loss"])

    expected = least_squares(
        compute_residuals,
        [0.5, 20, 80, 0.3, 0.28],
        bounds=(0, np.inf),
        loss="huber",
        f_scale=1e-3,
        x_scale="jac",
        ftol=1e-14,
    )
    assert wfm_jax.fit(runs, draws=20)["objective_value"] == pytest.approx(expected.cost, rel=1e-6)


@pytest.mark.long
def test_intervals_cover_the_truth():
    point = {"params": 1e9, "tokens": 3e10}
    is_covered = []
    for seed in range(200):
        result = wfm_jax.fit(make_run_table(seed=seed), predict=point, draws=200)
        noise = np.random.default_rng(seed + 999).normal(0, 0.01)
        intervals_and_truths = [
            (result["coefficients"]["alpha"], 0.3),
            (result["coefficients"]["beta"], 0.28),
            (result["predictions"][0], evaluate_true_law(**point) * np.exp(noise)),
        ]
        is_covered.append(
            [
                interval["low"] <= truth <= interval["high"]
                for interval, truth in intervals_and_truths
            ]
        )
    coverage = np.mean(is_covered, 0)
    assert all(0.90 <= fraction <= 0.99 for fraction in coverage), coverage


def test_single_run_length_gives_no_data_exponent():
    runs = make_run_table(lengths=1, noise=0.001)
    runs["tokens"] *= np.linspace(1, 1.01, 6)  # measured token counts never agree exactly
    result = wfm_jax.fit(runs)
    assert has_warning(result, "cannot identify B, E, beta")
    assert result["coefficients"]["beta"] == {"value": None, "low": None, "high": None}
    assert get_coefficient_values(result)["alpha"] == pytest.approx(0.3, abs=0.03)
    assert not result["budgets"]
    with pytest.raises(InputError, match="do not identify the effect of tokens"):
        wfm_jax.fit(runs, predict={"params": 1e6, "tokens": 1e9})


def test_optimal_size_matches_the_closed_form():
    runs = make_run_table(noise=0)
    (allocation,) = wfm_jax.fit(runs, budget=1e16, draws=20)["budgets"]
    expected_params = (0.3 * 20 / (0.28 * 80)) ** (1 / 0.58) * (1e16 / 6) ** (0.28 / 0.58)
    expected_loss = evaluate_true_law(expected_params, 1e16 / 6 / expected_params)
    assert allocation["params"]["value"] == pytest.approx(expected_params, rel=0.01)
    assert allocation["expected"]["value"] == pytest.approx(expected_loss, rel=1e-4)

    runs["flops"] = 12 * runs["params"] * runs["tokens"]
    (at_double_cost,) = wfm_jax.fit(runs, budget=2e16, draws=20)["budgets"]
    assert at_double_cost["params"]["value"] == allocation["params"]["value"]
    assert has_warning(wfm_jax.fit(make_run_table(), budget=1e24, draws=20), "edge of the grid")


def test_subjects_and_hours_have_separate_exponents():
    subject_counts, hours = make_flat_grid([100, 200, 400, 800, 1600], [24, 48, 96, 192])
    noise = np.exp(np.random.default_rng(0).normal(0, 0.002, 20))
    loss = (0.4 + 9 / subject_counts**0.5 / hours**0.2) * noise
    runs = pd.DataFrame(
        {"params": 1e6, "people": subject_counts, "hours_per_person": hours, "loss": loss}
    )
    result = wfm_jax.fit(runs, "people")
    values = get_coefficient_values(result)
    assert [values["beta_people"], values["beta_hours"]] == pytest.approx([0.5, 0.2], abs=0.03)
    gains = result["doubling"]["gains"]
    assert gains["people"]["value"] == pytest.approx(9 / 40 / 192**0.2 * (1 - 2**-0.5), rel=0.1)
    assert gains["people_over_hours"]["low"] > 0


def test_score_rises_to_its_ceiling():
    subject_counts = np.geomspace(10, 1e4, 8)
    runs = pd.DataFrame({"n": subject_counts, "auroc": 0.9 - 0.8 * subject_counts**-0.4})
    values = get_coefficient_values(wfm_jax.fit(runs, "power", x="n", y="auroc"))
    assert values == pytest.approx({"a": -0.8, "b": -0.4, "c": 0.9}, rel=1e-3)


def test_loss_that_rises_with_repeats_gives_a_warning():
    runs = make_run_table(noise=0).assign(unique_tokens=1e8)
    assert not has_warning(wfm_jax.fit(runs, draws=20), "rises")
    runs.loc[runs["tokens"] > 5e9, "loss"] *= 1.2
    assert has_warning(wfm_jax.fit(runs, draws=20), "rises with repeats")


def test_branches_of_one_parent_run_are_resampled_together():
    def compute_interval_width(runs):
        alpha = wfm_jax.fit(runs)["coefficients"]["alpha"]
        return alpha["high"] - alpha["low"]

    runs = make_run_table()
    copies = pd.concat([runs.assign(trunk=runs.index)] * 4)
    assert compute_interval_width(copies) == pytest.approx(compute_interval_width(runs), rel=0.02)


@pytest.mark.parametrize(
    "column", ["objective", "model.patch", "objectives.masked.hide_patches", "validation"]
)
def test_differently_defined_losses_are_not_pooled(column):
    runs = make_run_table()
    runs[column] = ["1", "2"] * 15
    with pytest.raises(InputError, match=f"differ in {column}"):
        wfm_jax.fit(runs)
    assert wfm_jax.fit(runs, where=f"{column}=1", draws=20)["runs"] == 15


def test_jepa_loss_is_rejected():
    with pytest.raises(InputError, match="probe score"):
        wfm_jax.fit(make_run_table().assign(objective="jepa"))


def test_isoflop_matches_the_closed_form_and_excludes_boundary_optima():
    flops, params = make_flat_grid(np.geomspace(1e14, 1e20, 7), np.geomspace(1e5, 1e8, 13))
    loss = evaluate_true_law(params, flops / 6 / params)
    result = wfm_jax.fit(pd.DataFrame({"flops": flops, "params": params, "loss": loss}), "isoflop")
    assert get_coefficient_values(result)["a"] == pytest.approx(0.28 / 0.58, abs=0.01)
    assert has_warning(result, "1e+20 FLOPs the optimum lies on the edge")


@pytest.mark.parametrize("column", ["hearing_loss_auroc", "mmse_r2"])
def test_last_metric_in_a_column_name_determines_its_sign(column):
    runs = make_run_table()
    runs[column] = 3 - runs["loss"]
    assert "E - A" in wfm_jax.fit(runs, y=column, draws=20)["formula"]


def test_frontier_excludes_runs_that_a_cheaper_run_outperforms():
    flops = np.geomspace(1e9, 1e13, 6)
    frontier = pd.DataFrame({"flops": flops, "loss": 0.5 + 30 * flops**-0.2})
    dominated = frontier.assign(flops=3 * flops, loss=1.01 * frontier["loss"])
    runs = pd.concat([frontier, dominated])
    result = wfm_jax.fit(runs, "power", frontier=True, where="flops<2e13", draws=20)
    assert result["runs"] == 6
    assert get_coefficient_values(result)["b"] == pytest.approx(-0.2, rel=1e-3)


def test_runs_with_no_floor_give_a_warning():
    runs = make_run_table(noise=0)
    assert not has_warning(wfm_jax.fit(runs, draws=20), "no floor")
    assert has_warning(wfm_jax.fit(runs.assign(loss=runs["loss"] - 0.5), draws=20), "no floor")


@pytest.mark.parametrize(("data_scale", "subjects_gain_more"), [(1, False), (12, True)])
def test_subjects_are_compared_with_size_when_hours_vary_incidentally(
    data_scale, subjects_gain_more
):
    params, subject_counts = make_flat_grid([1e4, 4e4, 16e4, 64e4], [10, 20, 40, 80])
    hours = pd.Series(subject_counts).map({10: 610, 20: 540, 40: 620, 80: 575})
    noise = np.random.default_rng(0).normal(1, 0.001, 16)
    loss = (0.3 + 30 / params**0.3 + data_scale / subject_counts**0.5) * noise
    runs = pd.DataFrame(
        {"params": params, "people": subject_counts, "hours_per_person": hours, "loss": loss}
    )
    result = wfm_jax.fit(runs.assign(validation_people=3), "people")
    gains = result["doubling"]["gains"]
    assert gains.keys() == {"params", "people", "people_over_params"}
    assert gains["people"]["value"] == pytest.approx(data_scale * (80**-0.5 - 160**-0.5), rel=0.15)
    assert (gains["people_over_params"]["low"] > 0) == subjects_gain_more
    assert (gains["people_over_params"]["high"] < 0) != subjects_gain_more
    assert has_warning(result, "only 3 validation subjects")
    assert has_warning(wfm_jax.fit(runs, "power", "params"), "--law people")
