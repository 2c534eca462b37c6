"""Ingest of tables and arrays: values, fingerprints, the index, labels and folds."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import wfm_jax
from tests.helpers import make_minute_table
from wfm_jax import InputError
from wfm_jax.core.paths import to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.index import count_observed_samples, find_gaps
from wfm_jax.data.ingest.dataset_writer import write_dataset
from wfm_jax.data.simulation.minute_simulator import simulate_recordings, simulate_traits
from wfm_jax.signals.preprocessing import Preprocessing


def ingest_tables(directory, tables, name="data", **options):
    """Write each of `tables` as a CSV file named after its key, and return their dataset."""
    raw_directory = directory / f"{name}-raw"
    raw_directory.mkdir()
    for stem, table in tables.items():
        table.to_csv(raw_directory / f"{stem}.csv", index=False)
    wfm_jax.ingest(raw_directory, "lsm2", directory / name, **options)
    return Dataset(directory / name)


def test_values_are_aligned_to_their_minutes(tmp_path):
    table = make_minute_table(["a"], 3000, start="2024-03-12 10:00").drop(index=range(100, 160))
    dataset = ingest_tables(tmp_path, {"all": table})
    minutes = pd.date_range("2024-03-12", periods=3 * 1440, freq="min")
    grid = table.set_index("time").reindex(minutes)
    expected = grid[["heart_rate", "steps"]].to_numpy("f4").reshape(3, 1440, 2).swapaxes(1, 2)
    np.testing.assert_array_equal(dataset.read_segments(np.arange(3)), expected)
    assert dataset.read_index_column("start", np.arange(3)).to_pylist() == list(minutes[::1440])


def test_fingerprint_is_independent_of_file_layout(tmp_path):
    table = make_minute_table()
    expected = ingest_tables(tmp_path, {"all": table}, "single").fingerprint
    parts = {
        "a": table[1000:],
        "b": table[:1200].drop(columns="steps"),
        "c": table[:1000].drop(columns="heart_rate"),
    }
    assert ingest_tables(tmp_path, parts, "parts").fingerprint == expected
    table.to_parquet(tmp_path / "all.parquet")
    summary = wfm_jax.ingest(tmp_path / "all.parquet", "lsm2", tmp_path / "parquet")
    assert summary["fingerprint"] == expected
    table.loc[5, "steps"] += 1
    assert ingest_tables(tmp_path, {"all": table}, "changed").fingerprint != expected


def test_conflicting_files_raise_and_leave_no_output(tmp_path):
    with pytest.raises(InputError, match=r"a\.csv and .*b\.csv give different 'heart_rate'"):
        ingest_tables(tmp_path, {"a": make_minute_table(), "b": make_minute_table(seed=1)})
    assert [path.name for path in tmp_path.iterdir()] == ["data-raw"]


def test_shard_size_changes_neither_fingerprint_nor_values(tmp_path):
    datasets = []
    for shard_bytes in (2**30, 20_000):
        path = to_path(tmp_path / str(shard_bytes))
        recordings = simulate_recordings(simulate_traits(6, 0), 2, 2, 0.3)
        write_dataset(recordings, Preprocessing(1 / 60, 86400, 0), path, shard_bytes=shard_bytes)
        datasets.append(Dataset(path))
    unsharded, sharded = datasets
    indices = np.array([11, 0, 5, 5, 3])
    assert len(sharded.manifest.shards) == 6
    assert sharded.fingerprint == unsharded.fingerprint
    np.testing.assert_array_equal(sharded.read_segments(indices), unsharded.read_segments(indices))


@given(arrays(bool, (3, 2, 12)), st.sampled_from([1, 3, 4, 12]))
def test_index_counts_observed_samples(observed, patch_size):
    counts = count_observed_samples(find_gaps(observed), 24, patch_size)
    assert np.array_equal(counts, observed.reshape(3, -1, patch_size).sum(-1))


def test_arrays_with_masks_missing_codes_and_conditions(tmp_path):
    counts = np.arange(3 * 2880).reshape(3, 2880)
    counts[0, 7] = -1
    wear = np.ones(counts.shape, bool)
    wear[0, 1440:2800] = False
    wear[1, :1440] = False
    np.savez(tmp_path / "a.npz", counts=counts, wear=wear, id=[30, 10, 20], ok=[1, 1, 2])
    options = {"rate": "1/60", "subject": "id", "observed": "wear", "missing": -1, "where": "ok=1"}
    summary = wfm_jax.ingest(tmp_path / "a.npz", "lsm2", tmp_path / "data", **options)
    dataset = Dataset(tmp_path / "data")
    assert summary["rejected"] == {
        "excluded by --where": 2,
        "nothing observed": 1,
        "too little observed": 1,
    }
    assert dataset.subjects["subject"].tolist() == ["10", "30"]
    expected = np.where(counts < 0, np.nan, counts)
    np.testing.assert_array_equal(
        dataset.read_segments(np.arange(2))[:, 0], [expected[1, 1440:], expected[0, :1440]]
    )
    assert dataset.read_index_column("start", np.arange(2)).null_count == 2


def test_labels_match_ids_as_text_and_can_be_extended(tmp_path):
    (tmp_path / "labels.csv").write_text("Subject,age,sex\n007,40,Male\n008,,male\n7,99,female\n")
    dataset = ingest_tables(tmp_path, {"all": make_minute_table()}, labels=tmp_path / "labels.csv")
    new_labels = pd.DataFrame({"subject": ["008"], "Age": [61], "bmi": [22.5]})
    assert wfm_jax.label(dataset.path, new_labels)["without_labels"] == 1
    labels = dataset.read_labels()
    assert labels["age"].tolist() == [40, 61]
    assert labels["sex"].tolist() == ["Male", "Male"]
    assert Dataset(dataset.path).fingerprint == dataset.fingerprint
    with pytest.raises(InputError, match="'007' has conflicting values of 'age'"):
        wfm_jax.label(dataset.path, pd.DataFrame({"subject": ["007", "007"], "age": [1, 2]}))


def test_split_table_overrides_hashed_folds(tmp_path):
    split = pd.DataFrame({"subject": ["008", "007"], "fold": [0, 7]})
    dataset = ingest_tables(tmp_path, {"all": make_minute_table()}, split=split)
    assert dataset.subjects["fold"].tolist() == [7, 0]


@pytest.mark.long
def test_nhanes_segments_are_its_valid_days(public_data_directory, tmp_path):
    stem = public_data_directory / "nhanes/nhanes_2005_2006"
    summary = wfm_jax.ingest(
        f"{stem}_minutes.npz",
        "lsm2",
        tmp_path / "data",
        labels=f"{stem}_subjects.csv",
        subject="seqn",
        rate="1/60",
        observed="wear",
        missing=-1,
        where=["paxstat=1", "paxcal=1"],
        set={"segments.min_seconds": 36_000},
    )
    dataset = Dataset(tmp_path / "data")
    labels = dataset.read_labels()
    assert summary["segments"] == 22_037
    assert np.array_equal(dataset.subjects["rows"], labels["valid_days"])
    indices = np.arange(2000)
    daily_totals = np.nansum(dataset.read_segments(indices)[:, 0], 1, dtype=float)
    means = pd.Series(daily_totals).groupby(dataset.get_subject_indices(indices)).mean()[:-1]
    np.testing.assert_allclose(means, labels["TAC"][: len(means)])


def test_fitabase_heart_rate_has_its_published_counts(public_data_directory):
    path = public_data_directory / "fitabase/heartrate_seconds_merged.csv"
    summary = wfm_jax.inspect(path, subject="Id")
    assert summary["subjects"] == 8
    assert summary["channels"][0]["samples"] == 1_329_145
    assert summary["start"].startswith("2016-04-12")


def test_one_subject_in_several_files_is_not_split(tmp_path):
    tables = {}
    for day in range(2):
        table = make_minute_table(["p1"], 1440, start=f"2024-03-1{day}")
        tables[f"day{day}"] = table.rename(columns={"subject": "Participant ID"})
    with pytest.raises(InputError, match="--subject 'Participant ID'"):
        ingest_tables(tmp_path, tables)
    assert len(ingest_tables(tmp_path, tables, "named", subject="participant_id").subjects) == 1
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        ingest_tables(tmp_path, tables, "typo", subject="participant_id", sum="stpes")


def test_correcting_a_label_makes_its_column_numeric_again(tmp_path, capsys):
    dataset = ingest_tables(tmp_path, {"all": make_minute_table("abc", 400)})
    wfm_jax.label(dataset.path, pd.DataFrame({"subject": list("abc"), "x": [1.0, 0, 1]}))
    wfm_jax.label(dataset.path, pd.DataFrame({"subject": list("ab"), "x": ["1", "oops"]}))
    assert dataset.read_labels()["x"].tolist() == ["1", "oops", "1"]
    assert "'oops' makes the column 'x' text" in capsys.readouterr().err
    wfm_jax.label(dataset.path, pd.DataFrame({"subject": ["b"], "x": [0.25]}))
    assert dataset.read_labels()["x"].tolist() == [1, 0.25, 1]
