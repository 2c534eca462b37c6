"""The Apple Health reader."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.export_files import (
    APPLE_PROLOG,
    PHONE,
    WATCH,
    make_apple_record,
    write_apple_export,
    zip_directory,
)
from tests.readers.helpers import (
    concatenate_channel,
    format_sample_times,
    fuzz_reader,
    get_channels,
    ingest_one_subject,
    list_channel_names,
    read_with,
    sum_lost_counts,
)
from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.consumer import apple_health, apple_records, apple_xml

SLEEP_TYPE = "HKCategoryTypeIdentifierSleepAnalysis"
PARIS_METADATA = '<MetadataEntry key="HKTimeZone" value="Europe/Paris"/>'
INTERVAL_BOUNDARIES = st.lists(st.integers(0, 40), min_size=2, max_size=8, unique=True).map(sorted)


def read_records(tmp_path, records):
    return read_with(apple_health, write_apple_export(tmp_path / "export.xml", records))


def make_heart_rates(*times_s, **keywords):
    """Return a heart rate record at each of `times_s`. Its value is 60 plus its time."""
    return [
        make_apple_record("HeartRate", time_s, time_s, 60 + time_s, "count/min", **keywords)
        for time_s in times_s
    ]


def test_an_export_is_read_from_a_file_a_directory_or_a_zip(tmp_path):
    directory = tmp_path / "ann/apple_health_export"
    xml_path = write_apple_export(directory / "exportar.xml", make_heart_rates(5, 0))
    (directory / "export_cda.xml").write_text("<ClinicalDocument/>")
    zip_path = zip_directory(directory, tmp_path / "ann/export.zip", "apple_health_export/")
    for path in (xml_path, directory, zip_path):
        (recording,) = read_with(apple_health, path)
        assert (recording.subject, recording.clock, recording.zone) == ("ann", "utc", "UTC+02:00")
        times = format_sample_times([recording], "heart_rate")
        assert times == ["2019-12-31T22:00:00", "2019-12-31T22:00:05"]
    zip_path.write_bytes(zip_path.read_bytes()[:200])
    with pytest.raises(InputError, match="truncated"):
        read_with(apple_health, zip_path)


def test_a_named_zone_applies_only_if_there_is_a_single_utc_offset(tmp_path):
    paris_records = make_heart_rates(0, children=PARIS_METADATA)
    (recording,) = read_records(tmp_path, paris_records)
    assert recording.zone == "Europe/Paris"
    recordings = read_records(tmp_path, paris_records + make_heart_rates(0, offset="-0330"))
    times_by_zone = {
        recording.zone: format_sample_times([recording], "heart_rate") for recording in recordings
    }
    assert times_by_zone == {
        "UTC+02:00": ["2019-12-31T22:00:00"],
        "UTC-03:30": ["2020-01-01T03:30:00"],
    }


@settings(max_examples=20)
@given(watch=INTERVAL_BOUNDARIES, phone=INTERVAL_BOUNDARIES, app=INTERVAL_BOUNDARIES)
def test_each_second_is_counted_by_the_source_of_highest_priority(tmp_path, watch, phone, app):
    expected = np.zeros(40)
    records = []
    for steps_per_s, device, boundaries in [(1, "", app), (10, PHONE, phone), (100, WATCH, watch)]:
        for start, end in zip(boundaries[::2], boundaries[1::2], strict=False):
            expected[start:end] = steps_per_s
            step_count = steps_per_s * (end - start)
            records.append(make_apple_record("StepCount", start, end, step_count, device=device))
    recordings = read_records(tmp_path, records)
    (steps,) = get_channels(recordings, "steps")
    origin_s = (recordings[0].start - np.datetime64("2019-12-31T22:00:00")).astype(int)
    starts_s = (origin_s + steps.times).astype(int)
    actual = np.zeros(40)
    for start_s, duration_s, value in zip(starts_s, steps.durations, steps.values, strict=True):
        actual[start_s : start_s + int(duration_s)] += value / duration_s
    assert steps.summed
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_units_sleep_stages_and_duplicates(tmp_path):
    distance = make_apple_record("DistanceWalkingRunning", 0, 60, 1, "km")
    pressure = make_apple_record("BloodPressureSystolic", 0, 0, 120, "mmHg")
    records = [
        distance,
        distance,
        make_apple_record("DistanceWalkingRunning", 0, 10, 5, "mi", PHONE),
        make_apple_record("DistanceWalkingRunning", 30, 90, 2, "mi", PHONE),
        make_apple_record("OxygenSaturation", 0, 0, 0.97, "%"),
        f"{pressure}<Correlation>{pressure}</Correlation>",
        make_apple_record(SLEEP_TYPE, 0, 90, "HKCategoryValueSleepAnalysisInBed"),
        make_apple_record(SLEEP_TYPE, 0, 60, "HKCategoryValueSleepAnalysisAsleepCore"),
        make_apple_record(SLEEP_TYPE, 60, 90, "HKCategoryValueSleepAnalysisAwake"),
    ]
    recordings = read_records(tmp_path, records)
    distances_by_unit = {
        channel.unit: channel.values.tolist() for channel in get_channels(recordings, "distance")
    }
    assert distances_by_unit == {"km": [1], "mi": [1]}
    assert concatenate_channel(recordings, "spo2").tolist() == [97]
    assert concatenate_channel(recordings, "blood_pressure_systolic").tolist() == [120]
    assert concatenate_channel(recordings, "asleep").tolist() == [1, 0]
    assert concatenate_channel(recordings, "asleep", "durations").tolist() == [60, 30]
    assert list(sum_lost_counts(recordings).values()) == [1, 1, 1, 1]


def test_invalid_records_are_counted(tmp_path):
    invalid_dates = [
        "",
        "2020-02-30 00:00:00 +0000",
        "1970-01-01 00:00:00 +0000",
        "4001-01-01 00:00:00 +0000",
    ]
    records = [make_apple_record("HeartRate", date, date, 1) for date in invalid_dates]
    records += [make_apple_record("StepCount", 0, 1, value) for value in ("", "inf", "1e60", -1)]
    records.append(make_apple_record("StepCount", start=9, end=0, value=1))
    recordings = read_records(tmp_path, records + make_heart_rates(0, 1))
    assert list_channel_names(recordings) == ["heart_rate"]
    assert concatenate_channel(recordings, "heart_rate").tolist() == [60, 61]
    assert list(sum_lost_counts(recordings).values()) == [9]


@pytest.mark.parametrize("block_bytes", [400, 401, 777, 2**16])
def test_malformed_xml_loses_only_the_affected_element(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(apple_xml, "_BLOCK_BYTES", block_bytes)
    records = make_heart_rates(0, 1, 2, 3, 4, 5)
    records[2] = records[2].replace("Wrist", "\x0b")  # XML forbids this control character.
    records.insert(1, '<Workout><WorkoutStatistics startDate="a" startDate="b"/></Workout>')
    path = write_apple_export(tmp_path / "a.xml", records)
    path.write_bytes(path.read_bytes()[:-30])
    recordings = read_with(apple_health, path)
    assert concatenate_channel(recordings, "heart_rate").tolist() == [60, 61, 63, 64]
    assert sum_lost_counts(recordings) == {"damaged stretches of XML": 2, "files cut short": 1}


def test_entities_are_not_expanded(tmp_path):
    path = tmp_path / "a.xml"
    records = "".join([make_apple_record("HeartRate", 0, 0, "&n;"), *make_heart_rates(1)])
    path.write_text(f'<!DOCTYPE HealthData [<!ENTITY n "70">]><HealthData>{records}</HealthData>')
    assert concatenate_channel(read_with(apple_health, path), "heart_rate").tolist() == [61]


def test_nesting_depth_is_limited(tmp_path):
    path = tmp_path / "a.xml"
    path.write_text(APPLE_PROLOG + "<a>" * 100)
    with pytest.raises(InputError, match="too deeply"):
        read_with(apple_health, path)


def test_a_large_export_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", 100)
    monkeypatch.setattr(apple_records, "_BATCH_RECORDS", 300)
    channels = get_channels(read_records(tmp_path, 1000), "heart_rate")
    assert [len(channel.values) for channel in channels] == [100, 100, 100, 50]


def test_real_exports(public_data_directory):
    directory = public_data_directory / "export_samples"
    for name in ("export.xml", "export.zip"):
        recordings = read_with(apple_health, directory / "apple_health_parser" / name)
        assert {recording.subject for recording in recordings} == {"apple_health_parser"}
        assert {recording.zone for recording in recordings} == {"Europe/Amsterdam"}
        times = format_sample_times(recordings, "heart_rate")
        assert times == ["2023-12-31T23:01:36", "2023-12-31T23:01:37"]
        assert concatenate_channel(recordings, "asleep", "durations").tolist() == [750]
    recordings = read_with(apple_health, directory / "apple_tdda/export6s3sample.xml")
    assert concatenate_channel(recordings, "steps").sum() == 2517
    assert sum_lost_counts(recordings) == {}
    recordings = read_with(apple_health, directory / "apple_healthkit_to_sqlite/export.xml")
    assert sorted(list_channel_names(recordings)) == ["body_mass_index", "heart_rate"]


def test_a_corrupt_export_gives_recordings_or_an_input_error(tmp_path):
    path = write_apple_export(tmp_path / "ann/export.xml", 20)
    fuzz_reader(apple_health, path, trial_count=25)
    fuzz_reader(apple_health, zip_directory(path.parent, tmp_path / "ann.zip"), trial_count=25)


def test_ingest_counts_steps_once_across_a_clock_change(tmp_path):
    """Paris skipped from 02:00 to 03:00 on 29 March 2020, a day that began at 01:00 +0200."""
    starts_s = range(88 * 86400 + 3600, 89 * 86400, 60)
    records = [
        make_apple_record("StepCount", start_s, start_s + 60, 10, children=PARIS_METADATA)
        for start_s in starts_s[:720]
    ]
    records += [
        make_apple_record("StepCount", start_s, start_s + 120, 14, device=PHONE)
        for start_s in starts_s[::2]
    ]
    starts, segments = ingest_one_subject(write_apple_export(tmp_path / "ann.xml", records), "lsm2")
    assert starts == ["2020-03-29T00:00:00"]
    expected_by_hour = [10, 10, np.nan] + [10] * 10 + [7] * 11
    np.testing.assert_allclose(segments["steps"], [np.repeat(expected_by_hour, 60)], rtol=1e-6)
