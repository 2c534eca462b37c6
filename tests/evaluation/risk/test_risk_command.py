"""`wfm risk` end to end, and its day vectors, covariates and saved models."""

import json

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index

import wfm_jax
from tests.helpers import TINY_SETTINGS, run_cli
from wfm_jax import InputError
from wfm_jax.data import risk_simulator
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.evaluation.risk.activity_summaries import compute_activity_summaries
from wfm_jax.evaluation.risk.covariate_coding import apply_coding, fit_coding
from wfm_jax.evaluation.risk.day_features import embed_days
from wfm_jax.evaluation.risk.day_readers import TableDayReader
from wfm_jax.inference import embedder as embedder_module
from wfm_jax.training.run import Run

SMALL_SETTINGS = {"seeds": 2, "steps": 30, "width": 16, "lr": 0.02}


def simulate_tables(subject_count, seed):
    """Return days whose first feature raises one hazard and whose second raises another."""
    rng = np.random.default_rng(seed)
    subject_ids = [f"c{seed}-{number:04d}" for number in range(subject_count)]
    traits = rng.normal(size=(subject_count, 6))
    age = rng.uniform(40, 80, subject_count)
    day_subjects = np.repeat(np.arange(subject_count), rng.integers(1, 6, subject_count))
    days = pd.DataFrame(traits[day_subjects] + 0.3 * rng.normal(size=(len(day_subjects), 6)))
    days = days.add_prefix("embedding_").assign(
        subject=np.array(subject_ids)[day_subjects], start=rng.permutation(len(day_subjects))
    )
    site = rng.choice(["a", "b"], subject_count)
    labels = pd.DataFrame({"subject": subject_ids, "age": age, "site": site})
    log_hazards = {
        "=first": 1.5 * traits[:, 0] + (age - 60) / 12,
        "second": 1.5 * traits[:, 1],
        "rare": np.full(subject_count, -6.0),
    }
    outcomes = []
    for name, log_hazard in log_hazards.items():
        onset = rng.exponential(12 / np.exp(log_hazard))
        follow_up = {"time": onset.clip(max=10), "event": onset < 10}
        outcomes.append(pd.DataFrame({"subject": subject_ids, "outcome": name, **follow_up}))
    return {"features": days, "labels": labels, "outcomes": pd.concat(outcomes)}


def get_concordance_row(result, features, outcome, washout=None, group=None):
    expected = (features, outcome, "harrell_c", washout, group)
    keys = ("features", "outcome", "metric", "washout", "group")
    return next(row for row in result["rows"] if tuple(map(row.get, keys)) == expected)


def read_day_vectors(days):
    return np.vstack([values for _, values in days.iterate_blocks()])


@pytest.fixture(scope="module")
def fitted_model(tmp_path_factory):
    """The directory of a model, the tables that it was fitted on, and the result."""
    directory = tmp_path_factory.mktemp("risk") / "model"
    tables = simulate_tables(440, 0)
    tables["features"]["seen"] = tables["features"]["subject"] < "c0-0040"
    result = wfm_jax.risk(**tables, out=directory, leave_out="site", set=SMALL_SETTINGS)
    return directory, tables, result


@pytest.mark.long
def test_unseen_subjects_are_scored_beside_the_baselines(fitted_model):
    directory, tables, result = fitted_model
    assert (result["people"], result["seen"], result["includes_seen"]) == (400, 40, False)
    for name in ("model", "wrist alone", "linear", "linear, wrist alone"):
        assert get_concordance_row(result, name, "second")["value"] > 0.7
    assert get_concordance_row(result, "demographics", "second")["value"] < 0.58
    assert get_concordance_row(result, "model minus wrist alone", "=first")["low"] > 0
    assert get_concordance_row(result, "model", "rare")["value"] is None
    assert "not diagnoses" in (directory / "report.html").read_text()
    assert json.loads((directory / "result.json").read_text())["people"] == 400

    scores = pd.read_parquet(directory / "scores.parquet")
    scores = scores.merge(tables["outcomes"]).merge(tables["labels"])
    site_scores = scores.query("outcome == 'second' and site == 'a'")
    expected = concordance_index(site_scores["time"], -site_scores["score"], site_scores["event"])
    site_row = get_concordance_row(result, "model", "second", group="a")
    assert site_row["value"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.long
def test_group_scores_depend_neither_on_its_outcomes_nor_on_row_order(fitted_model, tmp_path):
    directory, tables, _ = fitted_model
    outcomes = tables["outcomes"]
    site = outcomes["subject"].map(tables["labels"].set_index("subject")["site"])
    flipped = outcomes.assign(event=outcomes["event"] ^ (site == "a").to_numpy())
    shuffled = {
        name: table.sample(frac=1, random_state=0)
        for name, table in (tables | {"outcomes": flipped}).items()
    }
    wfm_jax.risk(**shuffled, out=tmp_path / "again", leave_out="site", set=SMALL_SETTINGS)

    def read_scores_by_site(output_directory):
        scores = pd.read_parquet(output_directory / "scores.parquet").merge(tables["labels"])
        return scores.query("outcome != 'rare'").set_index("site")

    before = read_scores_by_site(directory)
    after = read_scores_by_site(tmp_path / "again")
    for column in ("score", "linear_score"):
        np.testing.assert_allclose(after.loc["a", column], before.loc["a", column], atol=5e-3)
        assert (after.loc["b", column] - before.loc["b", column]).abs().mean() > 0.3


@pytest.mark.long
def test_saved_model_scores_a_second_cohort(fitted_model, tmp_path, capsys):
    directory, training_tables, _ = fitted_model
    flags = []
    for name, table in simulate_tables(200, 1).items():
        seen_rows = training_tables[name].query("subject >= 'c0-0430'")[table.columns]
        pd.concat([table, seen_rows]).to_parquet(tmp_path / f"{name}.parquet", index=False)
        flags += [f"--{name}", tmp_path / f"{name}.parquet"]
    result = run_cli(capsys, "risk", "--model", directory, *flags)
    assert (result["people"], result["seen"]) == (200, 10)
    assert get_concordance_row(result, "model", "second")["value"] > 0.7

    flags_without_outcomes = flags[:4]
    run_cli(
        capsys, "risk", "--model", directory, *flags_without_outcomes, "--out", tmp_path / "new"
    )
    scores = pd.read_parquet(tmp_path / "new" / "scores.parquet")
    assert len(scores) == 3 * 210
    assert scores["seen"].sum() == 3 * 10

    fewer_columns = training_tables["features"].drop(columns="embedding_2")
    with pytest.raises(InputError, match="other features"):
        wfm_jax.risk(
            **training_tables | {"features": fewer_columns}, model=directory, score_seen=True
        )
    with pytest.raises(InputError, match="already exists"):
        wfm_jax.risk(**training_tables, out=directory)


def test_covariates_keep_their_coding_in_another_cohort():
    coding = fit_coding(pd.DataFrame({"sex": ["Male", "female", "male"], "age": [50, 60, 70]}))
    coded = apply_coding(pd.DataFrame({"Age": [40, 41], "SEX": ["male", None]}), coding)
    np.testing.assert_array_equal(coded, [[1, 40], [np.nan, 41]])
    with pytest.raises(InputError, match="fitted on 0, 1"):
        apply_coding(pd.DataFrame({"sex": [1, 2]}), fit_coding(pd.DataFrame({"sex": [0, 1]})))
    with pytest.raises(InputError, match="fitted on female, male"):
        apply_coding(pd.DataFrame({"age": [1], "sex": ["M"]}), coding)


def test_day_vector_is_the_mean_sd_and_maximum_of_its_windows(
    simulated_dataset, trained_run, monkeypatch
):
    monkeypatch.setattr(embedder_module, "_CHUNK_SAMPLES", 20 * 2880)  # Subjects span two chunks.
    run = Run(trained_run)
    dataset = Dataset(simulated_dataset)
    normalized_dataset = NormalizedDataset(dataset, run.inputs)
    embedder = embedder_module.Embedder.from_run(run)
    days = embed_days([embedder] * 2, [normalized_dataset] * 2)

    segments = np.arange(len(dataset))
    tokens = embedder.embed_patches(normalized_dataset.read_segments(segments))
    subject_index = dataset.get_subject_indices(segments)
    window_counts = pd.Series(np.isfinite(tokens[..., 0]).sum(1))
    kept = (window_counts >= window_counts.groupby(subject_index).transform("max") / 4).to_numpy()
    pooled = [pool(tokens[kept], 1) for pool in (np.nanmean, np.nanstd, np.nanmax)]
    expected = np.hstack(pooled * 2)
    np.testing.assert_allclose(read_day_vectors(days), expected, atol=1e-4)
    expected_means = pd.DataFrame(expected).groupby(subject_index[kept]).mean()
    np.testing.assert_allclose(days.compute_means(60), expected_means, atol=1e-4)


def test_activity_summaries_match_known_values(tmp_path):
    counts = np.r_[[3000] * 10, [0] * 20, [500] * 30, [50] * 340, [np.nan] * 1040]
    np.savez(tmp_path / "a.npz", counts=np.tile(counts, (1, 2)))
    wfm_jax.ingest(tmp_path / "a.npz", "lsm2", tmp_path / "data", rate="1/60")
    summaries = compute_activity_summaries(Dataset(tmp_path / "data"), np.array([2])).iloc[0]
    expected = [np.log1p(62_000), np.nansum(np.log1p(counts)), np.log(11), 360, 400, 2 / 40]
    np.testing.assert_allclose(summaries, expected, rtol=1e-5)


@pytest.mark.slow
def test_simulated_effects_are_recovered_from_raw_acceleration(tmp_path):
    data = tmp_path / "data"
    wfm_jax.simulate("ha", 1500, data, set={"segments.seconds": 120})
    settings = {"model.size": "3xs", "train.steps": 300, "train.batch": 64, "train.warmup": 20}
    for recipe in ("ha", "accelerest"):
        wfm_jax.pretrain(recipe, data, tmp_path / recipe, holdout="each", set=settings)
    runs = [tmp_path / "ha", tmp_path / "accelerest"]
    result = wfm_jax.risk(runs, data, data / "outcomes.csv", tmp_path / "risk", washouts=[2])

    axis = result["axis"]
    shared_outcomes = set(risk_simulator.SHARED_RISK_OUTCOMES) - {risk_simulator.TREMOR_OUTCOME}
    assert axis["share"]["value"] > 0.5
    assert min(axis["loadings"][name] for name in shared_outcomes) > 0.6
    assert {row["name"]: row["value"] for row in axis["correlates"]}["frailty"] > 0.7

    def get_gain_over_axis(outcome):
        return get_concordance_row(axis, "adjusted model minus shared axis", outcome)

    assert get_gain_over_axis(risk_simulator.TREMOR_OUTCOME)["low"] > 0.05
    assert max(get_gain_over_axis(name)["low"] for name in shared_outcomes) < 0.02
    overall = get_concordance_row(result, "model", risk_simulator.PRODROMAL_OUTCOME)
    washed_out = get_concordance_row(result, "model", risk_simulator.PRODROMAL_OUTCOME, washout=2)
    assert overall["low"] > 0.6
    assert washed_out["low"] < 0.5 < washed_out["high"]
    assert (tmp_path / "risk" / "report.html").exists()


def test_table_days_are_sorted_and_averaged_from_text_or_timestamps(tmp_path):
    times = ["2024-03-03 09:00", "2024-03-01 20:00", "2024-03-02 08:00", "2024-03-01 07:00"]
    table = pd.DataFrame(
        {"subject": "a", "start": times, "x": [3, 0, np.inf, 2], "y": [1, 5, 2, 3]}
    )
    table.to_csv(tmp_path / "days.csv", sep=";", index=False)
    for features in (tmp_path / "days.csv", table.assign(start=pd.to_datetime(times))):
        reader = TableDayReader(features)
        days = reader.read_days(reader.views[0])
        sorted_days = read_day_vectors(days)[days.order]
        np.testing.assert_array_equal(sorted_days, [[1, 4], [np.nan, 2], [3, 1]])


def test_input_named_like_an_outcome_is_rejected():
    tables = simulate_tables(50, 0)
    tables["labels"]["Time"] = 1.0
    with pytest.raises(InputError, match="covariate 'Time' looks like an outcome"):
        wfm_jax.risk(**tables, covariates="time")


@pytest.mark.long
def test_subjects_seen_by_any_fold_encoder_are_excluded_from_external_validation(
    simulated_dataset, tmp_path
):
    runs = tmp_path / "runs"
    wfm_jax.pretrain("lsm2", simulated_dataset, runs, holdout="each", set=TINY_SETTINGS)
    subject_ids = Dataset(simulated_dataset).subjects["subject"]
    outcomes = pd.DataFrame(
        {"subject": subject_ids, "outcome": "a", "time": 1.0 + np.arange(60), "event": 1}
    )
    result = wfm_jax.risk(
        runs, simulated_dataset, outcomes[:50], tmp_path / "risk", covariates="", set=SMALL_SETTINGS
    )
    assert result["people"] == 50
    assert "demographics" not in result["features"]
    with pytest.raises(InputError, match="60 of them were seen"):
        wfm_jax.risk(runs, simulated_dataset, outcomes, model=tmp_path / "risk")
