"""The Fitbit reader."""

import numpy as np
import pytest

from tests.export_files import write_fitbit_file, zip_directory
from tests.readers.helpers import (
    concatenate_channel,
    format_sample_times,
    fuzz_reader,
    ingest_one_subject,
    list_channel_names,
    read_with,
    sum_lost_counts,
)
from wfm_jax.core.errors import InputError
from wfm_jax.readers.consumer import fitbit


def make_sleep_stage(time, level, duration_s):
    return {"dateTime": f"2020-01-02T{time}.000", "level": level, "seconds": duration_s}


def write_takeout(root):
    """Write a Google Takeout under `root`, and return the directory of its series files."""
    sleep_log = {
        "dateOfSleep": "2020-01-02",
        "startTime": "2020-01-02T01:00:00.000",
        "levels": {
            "data": [
                make_sleep_stage("01:00:00", "wake", 60),
                make_sleep_stage("01:01:00", "light", 600),
            ],
            "shortData": [make_sleep_stage("01:05:00", "wake", 30)],
        },
    }
    worn_day = "01/02/20 00:00:00"
    unworn_day = "01/03/20 00:00:00"
    files = {
        "heart_rate-2020-01-02.json": [(worn_day, {"bpm": 70, "confidence": 2})],
        "steps-2020-01-02.json": [("01/02/20 05:01:00", "7"), (worn_day, "0"), ("soon", "1")],
        "calories-2020-01-02.json": [(worn_day, "1.25"), (unworn_day, "1.25")],
        "sedentary_minutes.json": [(worn_day, "700"), (unworn_day, "1440")],
        "resting_heart_rate.json": [(worn_day, {"value": 60.5}), (unworn_day, {"value": 0.0})],
        "sleep-2019-12-03.json": [sleep_log],
        "sleep-2020-01-02.json": [sleep_log],
        "badge.json": [{"name": "Boat shoe"}],
    }
    directory = root / "Fitbit/Global Export Data"
    for name, entries in files.items():
        write_fitbit_file(directory / name, entries)
    (directory / "distance-2020-01-02.json").write_text('[{"dateTime": "01/')
    (root / "Fitbit/Your Profile").mkdir()
    (root / "Fitbit/Your Profile/Profile.csv").write_text("id,timezone\n1,America/New_York\n")
    return directory


@pytest.mark.parametrize(
    "source",
    ["ann/Takeout", "ann/Takeout/Fitbit", "ann/Takeout/Fitbit/Global Export Data", "ann.zip"],
)
def test_a_takeout_is_read_from_any_of_its_directories_or_a_zip(tmp_path, source):
    write_takeout(tmp_path / "ann/Takeout")
    zip_directory(tmp_path / "ann", tmp_path / "ann.zip")
    recordings = read_with(fitbit, tmp_path / source)
    assert {recording.subject for recording in recordings} == {"ann"}
    assert not fitbit.can_read(tmp_path / "ann")
    zones_of_utc_channels = {
        channel.name: recording.zone
        for recording in recordings
        for channel in recording.channels
        if recording.clock == "utc"
    }
    assert zones_of_utc_channels == dict.fromkeys(["heart_rate", "steps"], "America/New_York")
    step_times = format_sample_times(recordings, "steps")
    assert step_times == ["2020-01-02T00:00:00", "2020-01-02T05:01:00"]
    names = list_channel_names(recordings)
    assert {name: concatenate_channel(recordings, name).tolist() for name in names} == {
        "heart_rate": [70],
        "steps": [0, 7],
        "calories": [1.25],
        "sedentary_minutes": [700],
        "resting_heart_rate": [60.5],
        "asleep": [0, 1, 0, 1],
    }
    assert concatenate_channel(recordings, "asleep", "durations").tolist() == [60, 240, 30, 330]
    assert sum_lost_counts(recordings) == {
        "damaged distance-2020-01-02.json": 1,
        "unreadable entries": 1,
        "placeholders for time without the device": 3,
    }


def test_a_single_file_gets_the_subject_and_zone_of_its_export(tmp_path):
    directory = write_takeout(tmp_path / "ann")
    (recording,) = read_with(fitbit, directory / "heart_rate-2020-01-02.json")
    assert (recording.subject, recording.zone) == ("ann", "America/New_York")


def test_deeply_nested_json_is_rejected(tmp_path):
    path = write_takeout(tmp_path / "ann") / "steps.json"
    path.write_text('[{"dateTime": "01/02/20", "value": ' + "[" * 10**5)
    with pytest.raises(InputError, match=r"damaged steps\.json"):
        read_with(fitbit, path)


def test_a_real_export(public_data_directory):
    recordings = read_with(fitbit, public_data_directory / "export_samples/fitbit_to_sqlite")
    assert concatenate_channel(recordings, "distance").tolist() == [4110, 4340, 3490, 850, 0]
    assert format_sample_times(recordings, "distance")[0] == "2017-12-31T16:42:00"
    durations_s = concatenate_channel(recordings, "very_active_minutes", "durations")
    assert durations_s.tolist() == [86400] * 3
    assert len(list_channel_names(recordings)) == 6
    assert sum_lost_counts(recordings) == {"sleep logs without stages": 2}


def test_a_corrupt_export_gives_recordings_or_an_input_error(tmp_path):
    directory = write_takeout(tmp_path / "ann")
    for name in ("steps-2020-01-02.json", "sleep-2020-01-02.json"):
        fuzz_reader(fitbit, directory / name, trial_count=40)
    fuzz_reader(fitbit, zip_directory(tmp_path / "ann", tmp_path / "ann.zip"), trial_count=15)


def test_ingest_aligns_utc_and_local_series(tmp_path):
    """Steps are in UTC, 5 hours ahead of New York. Calories and sleep are in local time."""

    def format_minute(minute):
        return f"01/02/20 {minute // 60:02}:{minute % 60:02}:00"

    directory = write_takeout(tmp_path / "ann/Takeout")
    minutes = np.arange(600)
    steps = [(format_minute(300 + minute), str(minute)) for minute in minutes]
    calories = [(format_minute(minute), str(minute / 4)) for minute in minutes]
    write_fitbit_file(directory / "steps-2020-01-02.json", steps)
    write_fitbit_file(directory / "calories-2020-01-02.json", calories)
    path = zip_directory(tmp_path / "ann", tmp_path / "ann.zip")
    starts, segments = ingest_one_subject(path, "lsm2", channels="steps,calories,asleep")
    assert starts == ["2020-01-02T00:00:00"]
    expected_steps = np.r_[minutes, [np.nan] * 840]
    np.testing.assert_allclose(segments["steps"][0], expected_steps)
    np.testing.assert_allclose(segments["calories"][0], expected_steps / 4)
    np.testing.assert_allclose(segments["asleep"][0, 59:67], [np.nan, 0, 1, 1, 1, 1, 0.5, 1])
