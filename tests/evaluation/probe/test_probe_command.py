"""`wfm probe` end to end: baselines, leakage, subgroups and feature tables."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

import wfm_jax
from tests.helpers import TINY_SETTINGS, make_raw_table, run_cli
from wfm_jax import InputError
from wfm_jax.cli.main import main
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.samplers import BatchIndices
from wfm_jax.data.simulation import minute_simulator
from wfm_jax.evaluation.covariates import find_default_covariates, leaks_target
from wfm_jax.evaluation.finetune_setup import make_supervised_config, prepare_finetuning
from wfm_jax.evaluation.run_features import RunFeatures
from wfm_jax.evaluation.targets import group_targets_by_level
from wfm_jax.reports.probe_text import make_probe_tables
from wfm_jax.training.run import Run
from wfm_jax.training.storage.metrics import read_metrics

LABELS = minute_simulator.simulate_traits(60, 0)
FEATURES = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 6)), LABELS.index).add_prefix("e")
FEATURES["seen"] = False


def get_scores(result, target, metric="mae"):
    """Return the point estimates for `target` and `metric`, by feature set."""
    return {
        row["features"]: row["value"]
        for row in result["rows"]
        if (row["target"], row["metric"]) == (target, metric)
    }


def count_held_out_subjects(dataset_path):
    return (Dataset(dataset_path).subjects["fold"] == 0).sum()


@pytest.mark.long
def test_all_tables_and_the_report(simulated_dataset, trained_run, tmp_path, capsys):
    command = ["probe", trained_run, "--data", simulated_dataset]
    command += ["--target", "resting_heart_rate,age,sex", "--by", "group", "--shots", "3,100"]
    command += ["--without", "heart_rate", "--without", "22-6", "--score-seen"]
    result = run_cli(capsys, *command, "--report", tmp_path / "a.html")
    errors = get_scores(result, "resting_heart_rate")
    assert list(errors) == [
        "model",
        "untrained",
        "engineered",
        "demographics",
        "model+demographics",
        "constant",
    ]
    assert errors["engineered"] < errors["constant"] / 2
    assert get_scores(result, "age")["demographics"] > 8  # Age is not an input of its own baseline.
    all_shots = next(row for row in result["few_shot"] if row["shots"] == 100)
    assert all_shots["value"] == pytest.approx(errors["model"])
    assert result["robustness"][0]["features"] == "without heart_rate"
    assert result["robustness"][0]["difference"]["high"] < 0
    assert sum(row["people"] for row in result["subgroups"] if row["target"] == "age") == 60

    assert result["includes_seen"]
    assert all(row["includes_seen"] for row in result["rows"])
    page = (tmp_path / "a.html").read_text()
    assert "seen in pretraining" in page
    assert "against demographics" in page
    assert main(list(map(str, command))) == 0
    assert "includes seen subjects" in capsys.readouterr().out


def test_embedding_table_gets_the_same_scores_as_its_run(simulated_dataset, trained_run, tmp_path):
    table_path = tmp_path / "e.parquet"
    wfm_jax.embed(trained_run, simulated_dataset, table_path)
    for per in ("subject", "segment"):
        from_run = wfm_jax.probe(trained_run, simulated_dataset, "age", per=per)
        from_table = wfm_jax.probe(features=table_path, labels=LABELS, target="age", per=per)
        assert from_table["seen"] == from_run["seen"] > 0
        for name, value in get_scores(from_table, "age").items():
            assert value == pytest.approx(get_scores(from_run, "age")[name], rel=1e-4)


def test_where_filters_subjects():
    features = LABELS[["fitness"]]
    result = wfm_jax.probe(features=features, labels=LABELS, target="bmi", where="age>=40")
    assert result["rows"][0]["people"] == (LABELS["age"] >= 40).sum()
    three_classes = LABELS.assign(kind=list("abc") * 20)
    result = wfm_jax.probe(features=features, labels=three_classes, target="kind", where="kind!=c")
    assert {row["metric"] for row in result["rows"]} == {"auroc"}  # Two classes are left.


def test_renamed_training_subjects_count_as_seen(simulated_dataset, trained_run, tmp_path):
    rename = "new-{}".format
    table = make_raw_table(60, rename)
    table[table["time"] >= "2024-01-02"].iloc[:, [0, 1, 3, 2]].to_parquet(tmp_path / "raw.parquet")
    labels = LABELS.rename(index=rename)
    wfm_jax.ingest(tmp_path / "raw.parquet", trained_run, tmp_path / "data", labels=labels)
    held_out_count = count_held_out_subjects(simulated_dataset)
    result = wfm_jax.probe(trained_run, tmp_path / "data", "age")
    assert result["seen"] == 60 - held_out_count
    assert result["rows"][0]["people"] == held_out_count


def test_subjects_with_identical_segments_are_reported_and_share_a_fold(trained_run, tmp_path):
    table = make_raw_table(30, seed=5)
    first_day = table[table["time"] < "2024-01-02"]
    copies = first_day.assign(subject="copy-" + first_day["subject"])
    constant_days = table.assign(time=table["time"] + pd.Timedelta(days=9), steps=0, heart_rate=60)
    pd.concat([table, copies[: 5 * 1440], constant_days]).to_parquet(tmp_path / "raw.parquet")
    labels = minute_simulator.simulate_traits(30, 5)
    wfm_jax.ingest(tmp_path / "raw.parquet", trained_run, tmp_path / "data", labels=labels)
    cohort = RunFeatures([[Run(trained_run)]], Dataset(tmp_path / "data")).planned_cohort
    assert len(set(cohort.subject_index)) == 30
    assert np.array_equal(cohort.fold[:5], cohort.fold[5:10])
    result = wfm_jax.probe(trained_run, tmp_path / "data", "age")
    assert "copy-sim5-00000 and sim5-00000" in result["warnings"][0]


def test_target_that_is_also_an_input_is_rejected(trained_run, tmp_path):
    wfm_jax.simulate("lsm2", 10, tmp_path / "data", days=1, channels=2)
    wfm_jax.label(tmp_path / "data", LABELS[["age"]].rename(columns={"age": "Heart Rate"}))
    with pytest.raises(InputError, match="also a channel"):
        wfm_jax.probe(trained_run, tmp_path / "data", "heart rate")
    with pytest.raises(InputError, match="both a target and a feature"):
        wfm_jax.probe(features=LABELS[["age", "bmi"]], labels=LABELS, target="age")


def test_covariate_that_leaks_the_target_is_detected():
    age = LABELS["age"]
    bmi = LABELS["bmi"]
    sex = LABELS["sex"]
    assert leaks_target(bmi, (bmi * 10).round().rename("x"))
    assert leaks_target(bmi, (bmi > 27).map({True: "heavy", False: "not"}).rename("x"))
    assert leaks_target(sex, (sex == "male").astype(float).rename("x"))
    assert leaks_target(bmi.round(), (bmi >= 27).astype(float).rename("x"))  # With ties.
    assert leaks_target(sex, sex.mask(np.arange(60) == 0, "female").rename("x"))
    assert leaks_target(sex, sex.mask(np.arange(60) == 0, "male").rename("x"))
    for age_band in (age // 20, (age // 20).map({1: "young", 2: "mid", 3: "old"})):
        assert leaks_target(age_band.rename("x"), age)
        assert leaks_target(age, age_band.rename("x"))
    assert not leaks_target(sex, ((sex == "female") & (bmi > 27)).astype(float).rename("x"))
    for covariate, target in [("age", "fitness"), ("sex", "group"), ("age", "condition")]:
        assert not leaks_target(LABELS[covariate], LABELS[target])


@pytest.mark.parametrize("bias", [0, 6])
def test_subgroup_gap_is_significant_only_if_simulated(trained_run, tmp_path, bias):
    wfm_jax.simulate("lsm2", 300, tmp_path / "data", days=2, channels=2, seed=1, group_bias=bias)
    (gap,) = wfm_jax.probe(trained_run, tmp_path / "data", "resting_heart_rate", by="group")["gaps"]
    assert gap["found"] == bool(bias)
    if bias:
        assert gap["higher"] == "b"


def test_gaps_between_many_equal_subgroups_are_rarely_significant():
    is_significant = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        features = pd.DataFrame({"subject": np.arange(300), "x": rng.normal(size=300)})
        y = features["x"] + rng.normal(size=300)
        labels = features.assign(y=y, site=rng.integers(6, size=300))
        result = wfm_jax.probe(features=features, labels=labels, target="y", by="site")
        is_significant.append(result["gaps"][0]["found"])
    assert np.mean(is_significant) <= 0.1


def test_subgroup_with_two_cases_gets_a_count_and_no_score():
    x = np.random.default_rng(0).normal(size=300)
    features = pd.DataFrame({"subject": np.arange(300), "x": x})
    labels = features.assign(site=np.arange(300) // 100, y=(x > 0).astype(int))
    labels.loc[:99, "y"] = (np.arange(100) < 2).astype(int)
    result = wfm_jax.probe(features=features, labels=labels, target="y", by="site", where="site!=2")
    assert [row["people"] for row in result["subgroups"]] == [100, 100]
    assert [np.isnan(row["value"]) for row in result["subgroups"]] == [True, False]
    assert not result["gaps"]


def test_probes_during_pretraining(simulated_dataset, tmp_path):
    target = "resting_heart_rate"
    wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path, probe=target, set=TINY_SETTINGS)
    records = [record for record in read_metrics(tmp_path) if "val_loss" in record]
    errors = [record[f"probe_{target}_mae"] for record in records]
    constant_error = (LABELS[target] - LABELS[target].mean()).abs().mean()
    assert len(errors) == 2
    assert max(errors) < constant_error


def test_covariates_are_listed_for_each_target():
    names = {"sex": "Sex(M/F)", "age": "Age(year)", "bmi": "BMI(kg/m^2)"}
    labels = LABELS.assign(heavy=LABELS["bmi"] > 27, age_at_onset=1).rename(columns=names)
    assert set(find_default_covariates(labels)) == set(names.values())
    result = wfm_jax.probe(features=FEATURES, labels=labels, target="heavy")
    assert result["covariates"] == {"heavy": ["Age(year)", "Sex(M/F)"]}
    assert "'BMI(kg/m^2)' leaks the target 'heavy'" in result["warnings"][0]
    assert "from Age(year) + Sex(M/F)" in make_probe_tables(result)["Scores"]["note"].tolist()


def test_identical_feature_rows_count_as_one_subject():
    def duplicate_subjects(frame):
        return pd.concat([frame, frame.rename(index="{}-again".format)])

    features = duplicate_subjects(FEATURES).assign(seen=np.arange(120) >= 110)
    result = wfm_jax.probe(features=features, labels=duplicate_subjects(LABELS), target="age")
    assert result["seen"] == 10
    assert result["rows"][0]["people"] == 50
    assert "Identical features" in result["warnings"][0]
    coarse = wfm_jax.probe(features=FEATURES > 0, labels=LABELS, target="age")
    assert coarse["rows"][0]["people"] == 60  # Binary rows match by chance.


def test_target_with_too_few_cases_gets_counts_and_does_not_block_others(tmp_path):
    labels = LABELS.assign(rare=(np.arange(60) < 2).astype(int), same=1)
    with pytest.raises(InputError, match=r"2 have '1'.*--holdout each"):
        wfm_jax.probe(features=FEATURES, labels=labels, target="rare")
    result = wfm_jax.probe(
        features=FEATURES, labels=labels, target="rare,same,sex", report=tmp_path / "a.html"
    )
    rare, same, sex, *_ = result["rows"]
    assert rare["classes"] == {"0": 58, "1": 2}
    assert len(result["warnings"]) == 2
    assert np.isnan([rare["value"], same["value"], sex["value"]]).tolist() == [True, True, False]


def test_only_feature_columns_are_read_as_features(tmp_path):
    def probe_age(features):
        labels = LABELS.rename_axis("who")
        return wfm_jax.probe(features=features, labels=labels, target="age", subject="who")

    expected = probe_age(FEATURES)["rows"][0]["value"]
    flat = FEATURES.rename_axis("who").reset_index()
    lists = flat[["who"]].assign(embedding=list(FEATURES.to_numpy()), days=np.arange(60) % 7)
    lists.to_parquet(tmp_path / "lists.parquet")
    flat.set_axis(pd.Index(np.arange(60) ** 2, name="n")).to_parquet(tmp_path / "index.parquet")
    flat.assign(**{"Unnamed: 0": np.arange(60) ** 2}).to_csv(tmp_path / "a.csv", index=False)
    ignored_columns = {"lists.parquet": "days", "index.parquet": "n", "a.csv": "Unnamed"}
    for file_name, column in ignored_columns.items():
        result = probe_age(tmp_path / file_name)
        assert result["rows"][0]["value"] == pytest.approx(expected)
        assert f"not used as features: {column}" in result["warnings"][0]
    with pytest.raises(InputError, match="in the column 'months'"):
        probe_age(FEATURES.assign(months=LABELS["age"] * 12))
    features = FEATURES.assign(label=LABELS["sex"] == "male")
    with pytest.raises(InputError, match="in the column 'label'"):
        wfm_jax.probe(features=features, labels=LABELS, target="sex")


def test_class_codes_and_missing_value_codes():
    labels = LABELS.assign(kind=np.arange(60) % 3, ill=np.r_[9, 9, np.arange(58) % 2])
    tables = {"features": FEATURES, "labels": labels}
    assert "--classes 'kind'" in wfm_jax.probe(**tables, target="kind")["warnings"][0]
    rows = wfm_jax.probe(**tables, target="kind", classes="kind", covariates=())["rows"]
    assert {row["metric"] for row in rows} == {"auroc", "macro_f1"}
    with pytest.raises(InputError, match="--missing 'ill=9'"):
        wfm_jax.probe(**tables, target="ill")
    result = wfm_jax.probe(**tables, target="ill", missing="ill=9")
    assert result["rows"][0]["classes"] == {"0": 29, "1": 29}


def test_gap_that_the_constant_baseline_shares_is_flagged():
    sd = np.where(LABELS["group"] == "b", 10, 1)
    labels = LABELS.assign(y=np.random.default_rng(1).normal(size=60) * sd)
    (gap,) = wfm_jax.probe(features=FEATURES, labels=labels, target="y", by="group")["gaps"]
    assert gap["found"]
    assert gap["constant_has_it"]
    assert gap["constant"]["value"] == pytest.approx(gap["value"], rel=0.1)


def test_papagei_protocol_matches_its_grid_search_on_one_split():
    fold = np.arange(60) % 3
    result = wfm_jax.probe(
        features=FEATURES.assign(fold=fold),
        labels=LABELS,
        target="age,sex",
        covariates=(),
        protocol="papagei",
    )
    test = fold == 0
    scaled = StandardScaler().fit(FEATURES[~test]).transform(FEATURES)

    age = LABELS["age"]
    ridge = GridSearchCV(
        Ridge(), {"alpha": [0.1, 1, 10, 100, 1000]}, scoring="neg_mean_squared_error", cv=4
    )
    predicted_age = ridge.fit(scaled[~test], age[~test]).predict(scaled[test])
    expected_error = metrics.mean_absolute_error(age[test], predicted_age)
    assert get_scores(result, "age")["model"] == pytest.approx(expected_error)

    is_male = LABELS["sex"] == "male"
    logistic = GridSearchCV(LogisticRegression(), {"alpha": [100, 10, 1, 0.1, 0.01]}, cv=4)
    logits = logistic.fit(scaled[~test], is_male[~test]).decision_function(scaled[test])
    expected_aurocs = {"model": metrics.roc_auc_score(is_male[test], logits), "constant": 0.5}
    assert get_scores(result, "sex", "auroc") == pytest.approx(expected_aurocs)


def test_engineered_baseline_ignores_the_run_normalization(simulated_dataset, trained_run):
    def compute_engineered_features(run):
        features = RunFeatures([[run]], Dataset(simulated_dataset))
        return features.compute_baseline_features()["engineered"]

    run = Run(trained_run)
    clipped_run = Run(trained_run)
    clipped = replace(run.inputs.normalisation, clip=0.1)
    clipped_run.inputs = replace(run.inputs, normalisation=clipped)
    np.testing.assert_array_equal(
        compute_engineered_features(run), compute_engineered_features(clipped_run)
    )


def test_timed_labels_are_scored_per_segment(simulated_dataset, trained_run, tmp_path):
    data = shutil.copytree(simulated_dataset, tmp_path / "data")
    days = pd.MultiIndex.from_product(
        [LABELS.index, pd.date_range("2024-01-01", periods=3)], names=["subject", "start"]
    ).to_frame(index=False)
    mood = np.resize(["low", "high", "flat"], 180)
    wfm_jax.label(data, days.assign(end=days["start"] + pd.Timedelta(days=1), mood=mood))
    result = wfm_jax.probe(trained_run, data, "mood,age", by="mood", where="mood!=flat")
    assert result["per"] == "segment"
    assert result["rows"][0]["people"] == count_held_out_subjects(data)
    age_subgroups = [row["group"] for row in result["subgroups"] if row["target"] == "age"]
    assert age_subgroups == ["high", "low"]
    with pytest.raises(InputError, match="changes over time"):
        wfm_jax.probe(trained_run, data, "age", by="mood", per="subject")

    dataset = Dataset(data)
    run = Run(trained_run)
    (target,) = group_targets_by_level(dataset, ["mood"])[True]
    config = make_supervised_config(run, [target])
    setup = prepare_finetuning(config, dataset, run, [target], per_segment=True, scratch=False)
    batch_targets = setup.packer.feature_readers["targets"](BatchIndices(np.arange(3), None))
    np.testing.assert_array_equal(batch_targets.argmax(1), [2, 1, 0])


def test_sparse_feature_does_not_destabilize_a_few_shot_probe():
    rng = np.random.default_rng(0)
    sparse = rng.normal(0, 1e-4, (60, 6)) + (rng.random((60, 6)) < 0.05)
    features = FEATURES.assign(e0=sparse[:, 0], e1=sparse[:, 1])
    labels = LABELS.assign(y=rng.normal(size=60))
    (row,) = wfm_jax.probe(features=features, labels=labels, target="y", shots="4")["few_shot"]
    assert row["value"] < 2  # A constant gives 0.8.
