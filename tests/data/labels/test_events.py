"""Events from label tables, sensor files and the simulator."""

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from wfm_jax.core.errors import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.mixture import Mixture

HOUR = 3600


def make_event_table(*rows, column="activity"):
    """Return a table of `rows`, each a label, a start and an end as `DD HH:MM` in January 2024."""
    frame = pd.DataFrame(rows, columns=[column, "start", "end"]).assign(subject="sim0-00001")
    return frame.assign(start="2024-01-" + frame["start"], end="2024-01-" + frame["end"])


def test_events_are_clipped_merged_replaced_and_mixed(tmp_path):
    path = tmp_path / "data"
    indices = np.arange(4)
    wfm_jax.simulate("lsm2", 2, path, days=2, missing=0)
    unlabeled = Dataset(path)
    assert unlabeled.get_events(indices) == [[]] * 4
    assert unlabeled.list_event_labels() == []
    table = make_event_table(
        ("sleep", "01 23:00", "02 07:00"),
        ("run", "02 08:00", "02 09:00"),
        ("run", "02 09:00", "02 10:00"),
    )
    assert "activity" not in wfm_jax.label(path, table)["labels"]
    wfm_jax.label(path, make_event_table(("calm", "02 00:00", "02 00:00"), column="mood"))
    dataset = Dataset(path)
    first_day = [("sleep", 23 * HOUR, 24 * HOUR)]
    second_day = [("calm", 0, 0), ("sleep", 0, 7 * HOUR), ("run", 8 * HOUR, 10 * HOUR)]
    assert dataset.get_events(indices[::-1]) == [second_day, first_day, [], []]
    assert dataset.fingerprint == unlabeled.fingerprint
    mixture = Mixture(tmp_path, [unlabeled, dataset], [1, 1])
    assert mixture.get_events(np.array([7, 3, 7])) == [second_day, [], second_day]
    assert mixture.list_event_labels() == ["calm", "run", "sleep"]

    with pytest.raises(InputError, match="No label covers"):
        wfm_jax.label(path, make_event_table(("run", "20 08:00", "20 09:00")))
    assert Dataset(path).list_event_labels() == ["calm", "run", "sleep"]
    wfm_jax.label(path, make_event_table(("ill", "01 00:00", "02 00:00"), column="Activity"))
    assert Dataset(path).get_events(indices[2:]) == [[("ill", 0, 24 * HOUR)], [("calm", 0, 0)]]
    assert Dataset(path).read_timed_labels()["Activity"].to_dict() == {2: "ill"}


def test_ingest_stores_events_from_a_table_and_from_columns(tmp_path):
    columns = {
        "time": pd.date_range("2024-01-01", periods=1440, freq="1min"),
        "hr": np.arange(1440),
        "location": np.repeat(["home", "work"], 720),
    }
    path = tmp_path / "sim0-00001.csv"
    pd.DataFrame(columns).to_csv(path, index=False)
    table = make_event_table(("run", "01 08:00", "01 09:00"))
    wfm_jax.ingest(path, "lsm2", tmp_path / "data", labels=table, label_columns="location")
    assert Dataset(tmp_path / "data").get_events(np.array([0])) == [
        [("home", 0, 12 * HOUR), ("run", 8 * HOUR, 9 * HOUR), ("work", 12 * HOUR, 24 * HOUR)]
    ]


def test_simulated_events_affect_the_signals(tmp_path):
    wfm_jax.simulate("lsm2", 8, tmp_path / "data", missing=0, activities=True)
    dataset = Dataset(tmp_path / "data")
    indices = np.arange(len(dataset))
    segments = dataset.read_segments(indices)
    rows = []
    for values, events in zip(segments, dataset.get_events(indices), strict=True):
        workout_minutes = [(end - start) / 60 for label, start, end in events if label != "sleep"]
        assert len(workout_minutes) <= 3
        assert all(20 <= minutes <= 90 for minutes in workout_minutes)
        for label, start, end in events:
            rows.append((label, *values[:, int(start / 60) : int(end / 60)].mean(1)))
    means = pd.DataFrame(rows, columns=["label", *dataset.channel_names]).groupby("label").mean()
    assert len(means) == 7
    assert means.at["sleep", "steps"] == 0
    assert means["heart_rate"].idxmax() == means["steps"].idxmax() == "running"
    assert means["skin_temperature"].idxmin() == "swimming"


def test_default_simulation_has_three_long_segments(tmp_path):
    settings = dict.fromkeys(["segments.seconds", "segments.min_seconds"], 10 * 86_400)
    assert wfm_jax.simulate("lsm2", 1, tmp_path / "data", missing=0, set=settings)["segments"] == 3
