"""Fits to the run tables of three papers, compared with their published results."""

import numpy as np
import pandas as pd
import pytest

import wfm_jax


def test_gadre_held_out_errors(public_data_directory):
    runs = pd.read_csv(public_data_directory / "scaling_runs/gadre_overtraining.csv")
    runs = runs.query("dataset == 'rpj'")
    small_runs = runs.query(
        "(model.str.startswith('d=') and token_multiplier == 20)"
        " or (model == 'd=96_l=8_h=4' and token_multiplier == 320)"
    )
    large_runs = runs.set_index("name").loc[["rpj-open_lm_1b-32.0", "rpj-open_lm_7b-1.0"]]
    points = large_runs[["params", "tokens"]].to_dict("records")
    result = wfm_jax.fit(
        small_runs, y="loss_c4_val", shared_exponent=True, squares=True, predict=points
    )
    predicted = [prediction["value"] for prediction in result["predictions"]]
    errors = np.abs(predicted / large_runs["loss_c4_val"] - 1)
    assert errors.tolist() == pytest.approx([0.007103, 0.007320], abs=1e-5)


def test_porian_exponents(public_data_directory):
    directory = public_data_directory / "scaling_runs"
    published = pd.read_csv(directory / "porian_published_exponents.csv")
    assert len(published) == 10
    for name, expected in zip(published["experiment"], published["a"], strict=True):
        result = wfm_jax.fit(
            directory / "porian_isoflop_points.csv", "isoflop", where=f"experiment={name}"
        )
        assert result["coefficients"]["a"]["value"] == pytest.approx(expected, abs=0.015), name


def test_datablations_objective(public_data_directory):
    path = public_data_directory / "scaling_runs/datablations_fit.csv"
    fixed = dict(zip("ABE", np.exp([6.255414, 7.3049974, 0.6254804]), strict=True))
    fixed |= {"alpha": 0.3526596, "beta": 0.3526596}
    result = wfm_jax.fit(path, "repeats", fix=fixed)
    assert result["objective_value"] <= 0.015826
    for name in ("R_D_star", "R_N_star"):
        assert any(f"{name} is poorly identified" in warning for warning in result["warnings"])

    fixed |= {"R_D_star": 15.387756, "R_N_star": 5.309743}
    point = {"params": 6.34e9, "tokens": 242e9, "unique_tokens": 25e9}
    result = wfm_jax.fit(path, "repeats", fix=fixed, predict=point)
    assert result["objective_value"] == pytest.approx(0.01582594, abs=1e-7)
    assert result["predictions"][0]["value"] == pytest.approx(2.2256440889984477, rel=1e-6)
