"""The EDF and BDF reader."""

import datetime

import edfio
import numpy as np
import pytest

from tests.readers.helpers import (
    concatenate_channel,
    fuzz_reader,
    place_on_time_axis,
    read_with,
    sum_lost_counts,
)
from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.clinical import edf

RECORD_COUNT = 6


def write_edf(path, onsets=None, has_date=True):
    """Write six records of one second, with two signals labeled `a`, and return `path`.

    `onsets` makes the file discontinuous. It has one character for the onset of each record.
    """
    is_bdf = path.suffix == ".bdf"
    file_class = edfio.Bdf if is_bdf else edfio.Edf
    signal_class = edfio.BdfSignal if is_bdf else edfio.EdfSignal
    signals = [
        signal_class(
            np.arange(RECORD_COUNT * rate_hz, dtype=float),
            rate_hz,
            label="a",
            physical_dimension="uV",
            physical_range=(-1000, 1000),
            digital_range=(-1000, 1000),
        )
        for rate_hz in (8, 2)
    ]
    file_class(
        signals,
        recording=edfio.Recording(startdate=datetime.date(2020, 1, 2) if has_date else None),
        starttime=datetime.time(3, 4, 5, 250_000),
        annotations=[],
    ).write(path)
    if onsets:
        content = bytearray(path.read_bytes().replace(b"DF+C", b"DF+D"))
        offsets = [content.index(b"+%d.25\x14\x14" % index) + 1 for index in range(RECORD_COUNT)]
        for offset, onset in zip(offsets, onsets, strict=True):
            content[offset] = ord(onset)
        path.write_bytes(content)
    return path


@pytest.mark.parametrize("file_name", ["f.edf", "f.bdf"])
@pytest.mark.parametrize("chunk_samples", [8, 32, 1000])
def test_gaps_between_records_are_preserved(tmp_path, monkeypatch, file_name, chunk_samples):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", chunk_samples)
    recordings = read_with(edf, write_edf(tmp_path / file_name, onsets="0145?8"))
    expected = np.full((9, 2), np.nan)
    expected[[0, 1, 4, 5, 8]] = np.arange(12).reshape(6, 2)[[0, 1, 2, 3, 5]]
    np.testing.assert_array_equal(place_on_time_axis(recordings, "a_2"), expected.ravel())
    starts = {recording.start for recording in recordings}
    assert starts == {np.datetime64("2020-01-02T03:04:05.250000")}
    assert {recording.stretch for recording in recordings} == {0}
    assert sum_lost_counts(recordings) == {"data records without a time": 1}


def test_a_backward_clock_jump_starts_a_clock_epoch(tmp_path):
    recordings = read_with(edf, write_edf(tmp_path / "f.edf", onsets="012123"))
    assert [recording.stretch for recording in recordings] == [0, 1]
    assert [recording.channels[0].offset_s for recording in recordings] == [0, 1]


def test_an_anonymized_file_has_no_start(tmp_path):
    recordings = read_with(edf, write_edf(tmp_path / "f.edf", has_date=False))
    assert recordings[0].start is None
    assert sum_lost_counts(recordings) == {}


def test_a_truncated_file_gives_its_complete_records(tmp_path):
    path = write_edf(tmp_path / "f.edf")
    path.write_bytes(path.read_bytes()[:-40])
    recordings = read_with(edf, path)
    np.testing.assert_array_equal(concatenate_channel(recordings, "a"), np.arange(32))
    assert sum_lost_counts(recordings) == {"data records cut off": 2}


def test_a_file_with_only_annotations_is_rejected(tmp_path):
    edfio.Edf([], annotations=[edfio.EdfAnnotation(0, 30, "W")]).write(tmp_path / "f.edf")
    with pytest.raises(InputError, match="annotations only"):
        read_with(edf, tmp_path / "f.edf")


@pytest.mark.parametrize("file_name", ["f.edf", "f.bdf"])
def test_a_corrupt_file_gives_recordings_or_an_input_error(tmp_path, file_name):
    path = write_edf(tmp_path / file_name, onsets="014578")
    fuzz_reader(edf, path, trial_count=100)
    fuzz_reader(edf, path, trial_count=50, prefix_bytes=256)
