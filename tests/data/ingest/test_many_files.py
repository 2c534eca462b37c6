"""Ingest of directories: specs, partial failure, parts, resuming and timed labels."""

import gzip
import json
import os
import signal
import zipfile

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import make_minute_table, run_cli, start_cli_process
from wfm_jax import InputError
from wfm_jax.cli.main import main
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.ingest import scheduler
from wfm_jax.data.ingest.staging import StagedFileMetadata, read_staged_metadata, stage_tracks
from wfm_jax.data.leakage import find_training_subjects
from wfm_jax.readers.options import ReadOptions
from wfm_jax.signals.preprocessing import Preprocessing

CRASHING_READER = """
import os, signal
from wfm_jax.readers.tables import sensor_table

def read(path, options):
    if path.stem == os.environ.get("CRASH_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    return sensor_table.read_recordings(path, options)
"""


def write_tables(directory, tables):
    """Write each of `tables` as CSV at the relative path of its key, and return `directory`."""
    for name, table in tables.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(directory / name, index=False)
    return directory


def make_subject_table(seed=0, **options):
    """Return 400 minutes of one subject, with no subject column."""
    return make_minute_table(["x"], 400, seed, **options).drop(columns="subject")


@pytest.fixture
def raw_directory(tmp_path):
    tables = {f"p{index}.csv": make_subject_table(index) for index in range(6)}
    return write_tables(tmp_path / "raw", tables)


def test_parts_give_the_same_dataset_as_one_job(raw_directory, tmp_path):
    expected = wfm_jax.ingest(raw_directory, "lsm2", tmp_path / "expected")
    results = [
        wfm_jax.ingest(raw_directory, "lsm2", tmp_path / "parts", part=f"{index}/4")
        for index in (3, 1, 4, 2, 1)
    ]
    assert [result["kind"] for result in results] == ["part"] * 3 + ["dataset"] * 2
    assert results[3]["fingerprint"] == expected["fingerprint"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["expected", "parts", "raw"]


def test_concurrent_writers_of_one_staged_file_do_not_interfere(tmp_path):
    path = tmp_path / "staged"
    arguments = ReadOptions(), Preprocessing(1 / 60, 86_400, 0), path

    def stage_during_iteration():
        stage_tracks((), *arguments, StagedFileMetadata("second writer"))
        yield from ()

    stage_tracks(stage_during_iteration(), *arguments, StagedFileMetadata("first writer"))
    assert read_staged_metadata(path).source == "first writer"
    assert list(tmp_path.iterdir()) == [path]


def test_killed_ingest_resumes_and_rereads_a_changed_file(raw_directory, tmp_path, capsys):
    (tmp_path / "crashing.py").write_text(CRASHING_READER)
    reader = f"{tmp_path}/crashing.py:read"
    output = tmp_path / "data"
    arguments = ("ingest", raw_directory, "--for", "lsm2", "--out", output, "--reader", reader)
    process = start_cli_process(*arguments, env=os.environ | {"CRASH_AT": "p4"})
    assert process.wait() == -signal.SIGKILL
    write_tables(raw_directory, {"p0.csv": make_subject_table(99)})
    resumed = wfm_jax.ingest(raw_directory, "lsm2", output, reader=reader)
    assert "Resuming: 3 of 6" in capsys.readouterr().err
    assert resumed == wfm_jax.ingest(raw_directory, "lsm2", tmp_path / "expected")


def test_worker_processes_give_the_same_dataset(raw_directory, tmp_path, monkeypatch):
    expected = wfm_jax.ingest(raw_directory, "lsm2", tmp_path / "expected")
    monkeypatch.setattr(scheduler, "_MIN_PARALLEL_BYTES", 0)
    assert wfm_jax.ingest(raw_directory, "lsm2", tmp_path / "data") == expected


def test_unreadable_file_is_reported_and_the_others_are_kept(raw_directory, tmp_path, capsys):
    corrupt_path = raw_directory / "corrupt.cwa"
    corrupt_path.write_bytes(b"MD" + bytes(50))
    (raw_directory / "README.txt").write_text("About these files.")
    assert (
        main(["ingest", str(raw_directory), "--for", "lsm2", "--out", str(tmp_path / "data")]) == 3
    )
    assert "corrupt.cwa" in capsys.readouterr().out
    manifest = json.loads((tmp_path / "data/dataset.json").read_text())
    assert manifest["subjects"] == 6
    assert list(manifest["unreadable"]) == [str(corrupt_path)]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.npz", "a.xlsx"])
def test_decompression_bomb_raises(tmp_path, name, monkeypatch):
    monkeypatch.setattr("wfm_jax.readers.limits.RATIO_EXEMPT_BYTES", 2**18)
    content = b"time,hr\n" + b"0,1\n" * 2**20
    if name.endswith(".gz"):
        (tmp_path / name).write_bytes(gzip.compress(content))
    else:
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.npy", content)
    with pytest.raises(InputError, match="expands more than"):
        wfm_jax.ingest(tmp_path / name, "lsm2", tmp_path / "data", rate=1)


@pytest.mark.parametrize(
    "names",
    [
        ("2_1", "2_2"),
        ("ann_day1", "ann_day2"),
        ("ann_2024-03-12", "ann_2024-03-13"),
        ("ann/rec", "bob/rec"),
        ("ann/day1", "ann/day2"),
    ],
)
def test_ambiguous_file_names_require_subject_from(tmp_path, names):
    tables = {f"{name}.csv": make_subject_table(seed) for seed, name in enumerate(names)}
    with pytest.raises(InputError, match="--subject-from"):
        wfm_jax.ingest(write_tables(tmp_path / "raw", tables), "lsm2", tmp_path / "data")


def test_bin_that_spans_two_files_is_merged(tmp_path):
    table = make_subject_table().assign(time=pd.date_range("2024-03-12", periods=400, freq="7s"))
    options = {"subject_from": "(ann)", "set": {"segments.min_seconds": 60}}
    layouts = {
        "single": [table],
        "adjacent": [table[:100], table[100:]],
        "overlapping": [table[:150], table[100:]],
    }
    segments = {}
    for name, parts in layouts.items():
        tables = {f"ann_{index}.csv": part for index, part in enumerate(parts)}
        output = tmp_path / f"{name}-data"
        wfm_jax.ingest(write_tables(tmp_path / name, tables), "lsm2", output, **options)
        segments[name] = Dataset(output).read_segments(np.arange(1))
    np.testing.assert_allclose(segments["adjacent"], segments["single"], 1e-6)
    np.testing.assert_allclose(segments["overlapping"], segments["single"], 1e-6)


def test_inferred_spec_gives_the_same_dataset_and_edits_are_validated(tmp_path, capsys):
    table = make_minute_table(minutes=400).rename(columns={"subject": "Id"})
    hourly = table.groupby(["Id", table["time"].dt.floor("h")])["steps"].sum().reset_index()
    tables = {
        "heartrate_merged.csv": table.drop(columns="steps").rename(columns={"heart_rate": "Value"}),
        "minuteSteps.csv": table.drop(columns="heart_rate"),
        "hourlySteps.csv": hourly,
    }
    directory = write_tables(tmp_path / "raw", tables)
    expected = wfm_jax.ingest(directory, "lsm2", tmp_path / "expected")
    assert [channel["name"] for channel in expected["channels"]] == ["heart_rate", "steps"]
    assert list(expected["skipped"]) == [str(directory / "hourlySteps.csv")]

    spec_text = run_cli(capsys, "ingest", directory, "--for", "lsm2", "--dry-run")["spec"]
    spec_path = tmp_path / "spec.toml"
    spec_path.write_text(spec_text)
    summary = wfm_jax.ingest(directory, "lsm2", tmp_path / "a", spec=spec_path)
    assert summary["fingerprint"] == expected["fingerprint"]
    for old, new, message in [
        ("skip = true", "", "two sources of 'steps'"),
        ("subject =", "subjet =", "Did you mean 'subject'"),
        ("minuteSteps", "minuteStep", "no file is left"),
        ("=Value", "=Valeu", "Did you mean 'value'"),
    ]:
        spec_path.write_text(spec_text.replace(old, new))
        with pytest.raises(InputError, match=message):
            wfm_jax.ingest(directory, "lsm2", tmp_path / "b", spec=spec_path)


def test_segment_gets_the_label_that_covers_most_of_it(tmp_path):
    times = pd.date_range("2024-03-12", periods=1800, freq="1s")
    activity = np.repeat(["sit", "walk", None, "run"], [550, 450, 200, 600])
    table = pd.DataFrame({"time": times, "hr": np.arange(1800), "activity": activity})
    tables = {"007.csv": table.assign(age=40), "008.csv": table.assign(age=50)}
    directory = write_tables(tmp_path / "raw", tables)
    output = tmp_path / "data"
    settings = {"segments.seconds": 300, "segments.min_seconds": 0}
    wfm_jax.ingest(directory, "lsm2", output, label_columns="activity,age", set=settings)
    moods = {"subject": "008", "start": times[[0, 660]], "end": times[[660, 1500]], "mood": [1, 2]}
    wfm_jax.label(output, pd.DataFrame(moods))
    wfm_jax.label(output, pd.DataFrame({"subject": "007", "time": times, "level": table["hr"]}))

    dataset = Dataset(output)
    labels = dataset.read_labels(per_segment=True)
    assert dataset.shape[0] == 1
    assert dataset.read_labels()["age"].tolist() == [40, 50]
    assert labels["activity"].fillna("").tolist() == ["sit", "sit", "walk", "", "run", "run"] * 2
    assert labels["mood"].fillna(0).tolist() == [0] * 6 + [1, 1, 2, 2, 2, 0]
    np.testing.assert_allclose(labels["level"][:6], np.arange(6) * 300 + 149.5)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last", "one_recording"])
def test_npy_axes_are_inferred(tmp_path, layout):
    values = np.random.default_rng(0).normal(size=(2, 3, 300)).astype("f4")
    arrays = {
        "channels_first": values,
        "channels_last": values.swapaxes(1, 2),
        "one_recording": values[0].T,
    }
    np.save(tmp_path / "a.npy", arrays[layout])
    wfm_jax.ingest(tmp_path / "a.npy", "patch-acc", tmp_path / "data", rate=30, units="g")
    dataset = Dataset(tmp_path / "data")
    segments = dataset.read_segments(np.arange(len(dataset)))
    np.testing.assert_allclose(segments, values[: len(dataset)], atol=1e-6)


def test_trimmed_shifted_and_renamed_training_subjects_are_detected(
    simulated_dataset, trained_run, tmp_path
):
    original = Dataset(simulated_dataset)
    days = original.read_segments(np.arange(len(original)))[:, 0]
    first_days = original.subjects["first_row"].to_numpy()[original.subjects["rows"] >= 2]
    pulse = np.hstack([days[first_days, 600:], days[first_days + 1]])
    np.savez(tmp_path / "a.npz", pulse=pulse, subject=1000 + first_days)
    wfm_jax.ingest(tmp_path / "a.npz", "lsm2", tmp_path / "data", rate="1/60")
    altered = Dataset(tmp_path / "data")
    segment_indices = altered.subjects["subject"].astype(int).to_numpy() - 1000
    folds = original.subjects["fold"].to_numpy()[original.get_subject_indices(segment_indices)]
    assert np.array_equal(find_training_subjects(trained_run, altered), folds != 0)


def test_inspect_plots_a_file_with_gaps(tmp_path, capsys):
    make_subject_table().drop(index=range(100, 200)).to_csv(tmp_path / "a.csv", index=False)
    summary = run_cli(capsys, "inspect", tmp_path / "a.csv", "--plot", tmp_path / "a.svg")
    assert summary["channels"][0]["samples"] == 300
    assert "heart_rate" in (tmp_path / "a.svg").read_text()


def test_units_are_converted_and_the_inferred_spec_keeps_them_per_file(tmp_path):
    tables = {
        "p1.csv": make_subject_table().assign(**{"temp (C)": 37}),
        "p2.csv": make_subject_table(1).assign(**{"temp (F)": 98.6, "spo2": 97}),
    }
    directory = write_tables(tmp_path / "raw", tables)
    spec_path = tmp_path / "spec.toml"
    spec_path.write_text(wfm_jax.ingest(directory, "lsm2", dry_run=True)["spec"])
    with_spec = wfm_jax.ingest(directory, "lsm2", tmp_path / "a", spec=spec_path)
    without_spec = wfm_jax.ingest(directory, "lsm2", tmp_path / "b")
    assert with_spec["fingerprint"] == without_spec["fingerprint"]
    assert Dataset(tmp_path / "a").read_segments(np.arange(2))[:, 2, 0] == pytest.approx(37)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"temp": 98.6}, {}, "states no unit"),
        ({"time": 1_720_000_000 + 60 * np.arange(400)}, {}, "--timezone"),
        ({}, {"missing": "hart_rate=0"}, "Did you mean 'heart_rate'"),
    ],
)
def test_incompatible_files_raise(tmp_path, columns, options, message):
    tables = {
        "a.csv": make_subject_table().assign(**{"temp (F)": 98.6}),
        "b.csv": make_subject_table(start="2024-05-01").assign(**columns),
    }
    directory = write_tables(tmp_path / "raw", tables)
    with pytest.raises(InputError, match=message):
        wfm_jax.ingest(directory, "lsm2", tmp_path / "data", subject_from="raw", **options)


def test_recipe_selects_its_signal_and_out_of_order_rows_are_sorted(tmp_path):
    seconds = np.arange(1500) / 50
    table = pd.DataFrame({"seconds": seconds, "ppg_quality": 1, "pleth": np.sin(7 * seconds)})
    reordered = table.iloc[np.r_[:500, 525:550, 500:525, 550:1500]]
    summaries = []
    for name, rows in (("ordered", table), ("reordered", reordered)):
        directory = write_tables(tmp_path / name, {"a.csv": rows})
        summaries.append(wfm_jax.ingest(directory, "patch-ppg", tmp_path / f"{name}-data"))
    assert summaries[0] == summaries[1]
    assert summaries[0]["segments"] == 3


@pytest.mark.parametrize(
    ("second_start", "second_end", "expected"),
    [("2024-03-14", "2024-03-14", [1, 1, 2]), ("2024-03-13", "2024-03-15", [1, 2, 2])],
)
def test_end_date_is_inclusive_unless_the_next_row_starts_on_it(
    tmp_path, second_start, second_end, expected
):
    directory = write_tables(tmp_path / "raw", {"a.csv": make_minute_table(["a"], 3 * 1440)})
    labels = pd.DataFrame(
        [("a", "2024-03-12", "2024-03-13", 1), ("a", second_start, second_end, 2)],
        columns=["subject", "start", "end", "ill"],
    )
    wfm_jax.ingest(directory, "lsm2", tmp_path / "data", labels=labels)
    assert Dataset(tmp_path / "data").read_labels(per_segment=True)["ill"].tolist() == expected
