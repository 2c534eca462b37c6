"""The Empatica E4 reader."""

import numpy as np
import pytest

from tests.export_files import write_e4_session, zip_directory
from tests.readers.helpers import (
    concatenate_channel,
    fuzz_reader,
    get_channels,
    ingest_one_subject,
    list_channel_names,
    read_with,
    sum_lost_counts,
)
from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.devices import empatica


@pytest.mark.parametrize("zip_prefix", [None, "", "session/"])
def test_a_session_is_read_from_a_directory_or_a_zip(tmp_path, monkeypatch, zip_prefix):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", 50)
    path = tmp_path / "ann"
    expected = write_e4_session(path)
    if zip_prefix is not None:
        path = zip_directory(path, tmp_path / "ann.zip", zip_prefix)
    recordings = read_with(empatica, path)
    assert list_channel_names(recordings) == list(expected)
    assert not sum_lost_counts(recordings)
    for name, values in expected.items():
        np.testing.assert_array_equal(concatenate_channel(recordings, name), values)
    for recording in recordings:
        assert (recording.subject, recording.clock) == ("ann", "utc")
        assert recording.start == np.datetime64("2022-02-07T09:27:41", "us")
    assert get_channels(recordings, "HR")[0].offset_s == 10
    first_chunk, second_chunk, *_ = get_channels(recordings, "BVP")
    assert second_chunk.offset_s == len(first_chunk.values) / 64


def test_sessions_in_one_zip_get_different_subject_ids(tmp_path):
    write_e4_session(tmp_path / "all/ann/1")
    write_e4_session(tmp_path / "all/bob/1")
    recordings = read_with(empatica, zip_directory(tmp_path / "all", tmp_path / "all.zip"))
    assert {recording.subject for recording in recordings} == {"ann_1", "bob_1"}


def write_as_spreadsheet(directory, start):
    """Write `EDA.csv` with a byte-order mark, CRLF, an empty row, an error cell and no ending."""
    text = f"\ufeff{start}\r\n4\r\n1\r\n\r\n#N/A\r\n2\r\n3."
    (directory / "EDA.csv").write_bytes(text.encode())


@pytest.mark.parametrize("start", ["1644226061", "2022-02-07 09:27:41"])
def test_a_file_saved_by_a_spreadsheet_is_read(tmp_path, start):
    write_as_spreadsheet(tmp_path, start)
    recordings = read_with(empatica, tmp_path)
    assert recordings[0].start == np.datetime64("2022-02-07T09:27:41")
    np.testing.assert_array_equal(concatenate_channel(recordings, "EDA"), [1, np.nan, np.nan, 2])
    assert sum_lost_counts(recordings) == {"damaged rows": 2, "rows cut short": 1}


@pytest.mark.parametrize("start", ["1.64E+09", "2/7/2022 9:27"])
def test_a_start_time_rounded_by_a_spreadsheet_is_rejected(tmp_path, start):
    write_as_spreadsheet(tmp_path, start)
    with pytest.raises(InputError, match="neither Unix seconds"):
        read_with(empatica, tmp_path)


def test_real_sessions(public_data_directory):
    directories = sorted((public_data_directory / "stress_predict/Raw_data").iterdir())
    assert all(map(empatica.can_read, directories))
    recordings = read_with(empatica, directories[0])
    assert recordings[0].subject == "S01"
    assert sum_lost_counts(recordings) == {}
    expected_bvp = np.loadtxt(directories[0] / "BVP.csv", skiprows=2, dtype=np.float32)
    np.testing.assert_array_equal(concatenate_channel(recordings, "BVP"), expected_bvp)
    magnitudes = np.linalg.norm([concatenate_channel(recordings, axis) for axis in "xyz"], axis=0)
    assert np.median(magnitudes) == pytest.approx(1, abs=0.05)


def test_a_corrupt_session_gives_recordings_or_an_input_error(tmp_path):
    directory = tmp_path / "ann"
    write_e4_session(directory, duration_s=1)
    for name in ("ACC.csv", "IBI.csv"):
        fuzz_reader(empatica, directory, trial_count=30, target_file=directory / name)
    fuzz_reader(empatica, zip_directory(directory, tmp_path / "ann.zip"), trial_count=60)


def test_ingest_of_a_zip_gives_its_ppg(tmp_path):
    def compute_pulse(times_s):
        return np.sin(2 * np.pi * 1.25 * times_s)

    directory = tmp_path / "ann"
    write_e4_session(directory, duration_s=40)
    bvp = 50 * compute_pulse(np.arange(40 * 64) / 64)
    np.savetxt(directory / "BVP.csv", [1644226061, 64, *bvp], "%f")
    path = zip_directory(directory, tmp_path / "ann.zip")
    starts, segments = ingest_one_subject(path, "patch-ppg", timezone="Europe/Paris")
    assert list(segments) == ["ppg"]
    assert len(starts) == 4
    assert starts[1] == "2022-02-07T10:27:51"
    expected = np.sqrt(2) * compute_pulse(10 + np.arange(1250) / 125)
    np.testing.assert_allclose(segments["ppg"][1], expected, atol=0.1)
