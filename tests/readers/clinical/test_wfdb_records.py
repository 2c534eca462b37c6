"""The WFDB reader."""

import numpy as np
import pytest
import wfdb
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.readers.helpers import (
    fuzz_reader,
    list_channel_names,
    place_on_time_axis,
    read_with,
    sum_lost_counts,
)
from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.clinical import wfdb_records

FRAMES = np.arange(400).reshape(200, 2)
FRAME_BYTES = 4


def write_record(directory, name="r", start="", labels=("a", "b"), gain="10/mV", length=" 200"):
    """Write `FRAMES` as a record at 100 Hz, and return the path of its header."""
    FRAMES.astype("<i2").tofile(directory / f"{name}.dat")
    signal_lines = [f"{name}.dat 16 {gain} 16 0 0 0 0 {label}\n" for label in labels]
    path = directory / f"{name}.hea"
    path.write_text(f"{name} 2 100{length} {start}\n" + "".join(signal_lines))
    return path


@pytest.mark.parametrize(
    ("table", "record", "rows", "names"),
    [
        ("1b", "a103l", slice(12500, 40000), ["PLETH", "II"]),
        ("1d", "3000003_0003", slice(125, 1000), ["V"]),
        ("2c", "100_3chan", slice(None), ["I", "II", "III"]),
        ("2e", "311derive", slice(1, 978), ["col 0"]),
        ("multi-fixed-c", "multi-segment/fixed1/v102s", slice(70000, 80000), ["V", "II", "RESP"]),
    ],
)
def test_real_records_match_rdsamp(public_data_directory, table, record, rows, names):
    directory = public_data_directory / "wfdb_edf_files"
    recordings = read_with(wfdb_records, directory / f"wfdb/{record}.hea")
    expected = np.genfromtxt(directory / f"wfdb_expected/record-{table}", ndmin=2)
    actual = np.stack([place_on_time_axis(recordings, name)[rows] for name in names], axis=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("record", ["binformats", "flacformats", "test01_00s_skewframe"])
def test_real_samples_do_not_depend_on_the_chunk_size(public_data_directory, record, monkeypatch):
    path = public_data_directory / f"wfdb_edf_files/wfdb/{record}.hea"
    unchunked = read_with(wfdb_records, path)
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", 203)
    chunked = read_with(wfdb_records, path)
    for name in list_channel_names(unchunked):
        expected = place_on_time_axis(unchunked, name)
        np.testing.assert_array_equal(place_on_time_axis(chunked, name), expected)


@settings(max_examples=10)
@given(file_bytes=st.integers(4, 800), chunk_samples=st.integers(30, 300), has_length=st.booleans())
def test_a_truncated_signal_file_gives_its_complete_frames(
    tmp_path, monkeypatch, file_bytes, chunk_samples, has_length
):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", chunk_samples)
    path = write_record(tmp_path, length=" 200" if has_length else "")
    (tmp_path / "r.dat").write_bytes(FRAMES.astype("<i2").tobytes()[:file_bytes])
    recordings = read_with(wfdb_records, path)
    frame_count = file_bytes // FRAME_BYTES
    expected = FRAMES[:frame_count, 1] / 10
    np.testing.assert_allclose(place_on_time_axis(recordings, "b"), expected, rtol=1e-6)
    expected_lost_count = len(FRAMES) - frame_count if has_length else 0
    assert sum(sum_lost_counts(recordings).values()) == expected_lost_count


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", None),
        ("10:20:30", None),
        ("10:20:30.5 02/01/2020", np.datetime64("2020-01-02T10:20:30.5")),
    ],
)
def test_a_start_requires_both_date_and_time(tmp_path, start, expected):
    assert read_with(wfdb_records, write_record(tmp_path, start=start))[0].start == expected


def test_gaps_and_missing_segments_do_not_shift_later_segments(tmp_path):
    write_record(tmp_path, "s1")
    write_record(tmp_path, "s3", labels=("b", "c"), gain="20/mV")
    (tmp_path / "layout.hea").write_text("layout 1 100 0\n~ 0 10/mV 16 0 0 0 0 a\n")
    path = tmp_path / "m.hea"
    path.write_text("m/5 3 100 750\nlayout 0\ns1 200\n~ 50\ns2 300\ns3 200\n")
    recordings = read_with(wfdb_records, path)
    expected = np.concatenate([FRAMES[:, 1] / 10, np.full(350, np.nan), FRAMES[:, 0] / 20])
    np.testing.assert_allclose(place_on_time_axis(recordings, "b"), expected, rtol=1e-6)
    assert sum_lost_counts(recordings) == {"missing or damaged segments": 1}
    file_names = {file.name for file in wfdb_records.list_record_files(path)}
    assert file_names == {"layout.hea", "s1.hea", "s1.dat", "s3.hea", "s3.dat"}
    fuzz_reader(wfdb_records, path, trial_count=20)


def test_signal_files_are_read_only_from_the_directory_of_the_header(tmp_path):
    subdirectory = tmp_path / "inner"
    subdirectory.mkdir()
    write_record(tmp_path)
    path = write_record(subdirectory)
    path.write_text(path.read_text().replace("r.dat", "../r.dat"))
    assert wfdb_records.list_record_files(path) == []
    with pytest.raises(InputError):
        read_with(wfdb_records, path)


def test_a_path_that_fsspec_would_treat_as_a_url_is_rejected(tmp_path):
    directory = tmp_path / "a::b"
    directory.mkdir()
    with pytest.raises(InputError, match="Rename"):
        read_with(wfdb_records, write_record(directory))


def test_a_record_without_its_signal_file_is_rejected(tmp_path):
    path = write_record(tmp_path)
    (tmp_path / "r.dat").unlink()
    with pytest.raises(InputError, match="in the same directory"):
        read_with(wfdb_records, path)


@pytest.mark.parametrize("signal_format", ["212", "516"])
def test_a_corrupt_record_gives_recordings_or_an_input_error(tmp_path, signal_format):
    wfdb.wrsamp(
        "r",
        fs=100,
        units=["mV"] * 2,
        sig_name=["a", "b"],
        d_signal=FRAMES,
        fmt=[signal_format] * 2,
        adc_gain=[10, 10],
        baseline=[0, 0],
        write_dir=str(tmp_path),
    )
    fuzz_reader(wfdb_records, tmp_path / "r.hea", trial_count=30)
    fuzz_reader(wfdb_records, tmp_path / "r.hea", trial_count=10, target_file=tmp_path / "r.dat")
