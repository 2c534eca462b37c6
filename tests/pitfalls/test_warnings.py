"""A misleading result comes with a warning, and a valid one does not."""

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import evaluate_true_law, make_run_table
from wfm_jax.cli.main import main


def make_subject_ids(count):
    return [f"p{index}" for index in range(count)]


def test_nearly_constant_predictions_warn_and_the_baseline_is_the_training_mean(tmp_path, capsys):
    rng = np.random.default_rng(0)
    subjects = make_subject_ids(200)
    pressure = rng.normal(120, 15, 200)
    folds = np.arange(200) % 5
    features_path = tmp_path / "x.csv"
    labels_path = tmp_path / "y.csv"
    pd.DataFrame({"subject": subjects, "sbp": pressure}).to_csv(labels_path, index=False)

    def run_probe(feature):
        features = pd.DataFrame({"subject": subjects, "fold": folds, "embedding_0": feature})
        features.to_csv(features_path, index=False)
        tables = ["--features", str(features_path), "--labels", str(labels_path)]
        assert main(["probe", *tables, "--target", "sbp"]) == 0
        return capsys.readouterr().out

    noise = rng.normal(0, 15, 200)
    uncorrelated_noise = noise - np.polyval(np.polyfit(pressure, noise, 1), pressure)
    assert "nearly constant" not in run_probe(pressure + noise)
    assert "nearly constant" in run_probe(uncorrelated_noise)

    rows = wfm_jax.probe(features=features_path, labels=labels_path, target="sbp")["rows"]
    (baseline,) = (row for row in rows if row["features"] == "constant" and row["metric"] == "mae")
    training_means = np.array([pressure[folds != fold].mean() for fold in folds])
    assert baseline["value"] == pytest.approx(np.abs(pressure - training_means).mean())


def fit_risk_model(batch_size, event_count):
    rng = np.random.default_rng(0)
    subjects = make_subject_ids(640)
    features = pd.DataFrame({"subject": subjects, "embedding_0": rng.normal(size=640)})
    outcomes = pd.DataFrame({"subject": subjects, "outcome": "a", "time": rng.uniform(1, 9, 640)})
    outcomes["event"] = np.arange(640) < event_count
    settings = {"batch": batch_size, "seeds": 1, "steps": 2, "width": 16}
    return wfm_jax.risk(features=features, outcomes=outcomes, covariates="", set=settings)


def test_cox_batch_size_of_one_is_rejected():
    with pytest.raises(wfm_jax.InputError, match="batch must be at least"):
        fit_risk_model(batch_size=1, event_count=100)


@pytest.mark.slow
@pytest.mark.parametrize(("events_per_batch", "should_warn"), [(2, True), (4, False)])
def test_too_few_events_in_a_cox_batch_warn(events_per_batch, should_warn):
    warnings = fit_risk_model(batch_size=64, event_count=10 * events_per_batch)["warnings"]
    assert any("events in a batch" in warning for warning in warnings) == should_warn


def test_collinear_params_and_tokens_cannot_identify_a_law():
    def get_warning_text(runs):
        return " ".join(wfm_jax.fit(runs, draws=20)["warnings"])

    params = np.geomspace(1e5, 1e8, 10)
    tokens = 20 * params
    losses = evaluate_true_law(params, tokens)
    collinear_runs = pd.DataFrame({"params": params, "tokens": tokens, "loss": losses})
    assert "cannot identify" in get_warning_text(collinear_runs)
    assert "cannot identify" not in get_warning_text(make_run_table())


def test_held_out_error_reveals_a_deviation_of_the_largest_runs():
    runs = make_run_table(sizes=5, noise=0)
    compute = runs["params"] * runs["tokens"]
    is_largest = compute > 0.99 * compute.quantile(0.8, "higher")
    runs.loc[is_largest, "loss"] *= 1.25
    held_out = wfm_jax.fit(runs, draws=20)["held_out"]
    assert held_out["runs"] == is_largest.sum()
    assert [held_out["mean_error"], held_out["worst_error"]] == pytest.approx([0.2, 0.2], abs=1e-3)
    naive_error = (runs["loss"][~is_largest].min() / runs["loss"][is_largest] - 1).abs().mean()
    assert held_out["naive_error"] == pytest.approx(naive_error)


def test_fit_is_independent_of_column_order(tmp_path):
    make_run_table(noise=0)[["loss", "tokens", "params"]].to_csv(tmp_path / "runs.csv", index=False)
    coefficients = wfm_jax.fit(tmp_path / "runs.csv", draws=20)["coefficients"]
    exponents = [coefficients[name]["value"] for name in ("alpha", "beta")]
    assert exponents == pytest.approx([0.3, 0.28], 1e-3)
