"""The readers of ActiGraph's `.gt3x` files and of their CSV exports from ActiLife."""

import gzip
import struct
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.device_files import (
    START,
    make_gt3x_record,
    write_actilife,
    write_gt3x,
    write_gt3x_members,
)
from tests.readers.devices.helpers import corrupt_byte, make_random_samples, read_device_file
from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.devices.blocks import IDLE_SLEEP_REASON

START_S = int(pd.Timestamp(START).timestamp())
RECORD_BYTES = 189  # One second of unpacked samples at 30 Hz, with its header and checksum.


def test_a_real_file_matches_its_actilife_export(public_data_directory):
    raw = read_device_file(public_data_directory / "device_files/pygt3x/neo.gt3x")
    exported = read_device_file(public_data_directory / "device_files/pygt3x/neo.csv.gz")
    assert_allclose(raw.acceleration, exported.acceleration, atol=5.01e-4)
    assert_allclose(raw.times_s, exported.times_s, rtol=0, atol=1e-6)


def test_the_examples_in_actigraphs_specification(tmp_path):
    def read_members(members, serial_number, firmware="3.0.0"):
        info = {"Serial Number": serial_number, "Firmware": firmware, "Acceleration Scale": None}
        return read_device_file(write_gt3x_members(tmp_path / "a.gt3x", members, rate=3, info=info))

    counts = np.array([[8, 6, -323], [9, 7, -321], [8, 7, -321]])
    log = [
        make_gt3x_record(0x00, START_S, bytes.fromhex("006008EBD007009EBF007008EBF0")),
        b"\0\0\0",  # Padding.
        make_gt3x_record(0x00, START_S, b"\1"),  # The device was docked.
        make_gt3x_record(0x05, START_S, struct.pack("<H", 700)),
    ]
    data = read_members({"log.bin": log}, "NEO1")
    assert_allclose(data.acceleration, counts / 341, rtol=1e-6)
    assert data.channels["light"].tolist() == [700]
    assert not data.lost

    scale_256_record = make_gt3x_record(0x15, START_S, bytes.fromhex("0000370000004009"))
    data = read_members({"log.bin": [scale_256_record, *log]}, "TAS1")
    assert_array_equal(data.acceleration, counts / 256)
    with pytest.raises(InputError, match="Acceleration Scale"):
        read_members({"log.bin": log}, "TAS1")

    rotated_counts = counts[:, [1, 0, 2]] * [1, -1, 1]
    data = read_members({"log.bin": log}, "MOS2", firmware="1.6.0")
    assert_array_equal(data.acceleration, rotated_counts / 256)

    raw_light = bytes.fromhex("00001300FFFF98084C04")
    data = read_members({"activity.bin": [bytes(68)], "lux.bin": [raw_light]}, "NEO1")
    assert_array_equal(data.channels["light"], [0, 0, 0, 2500, 1375])


@given(second=st.integers(0, 9), byte=st.integers(0, RECORD_BYTES - 1))
def test_a_corrupt_record_is_a_counted_gap(tmp_path, second, byte):
    samples = make_random_samples(300)
    path = write_gt3x(tmp_path / "a.gt3x", samples)
    first_record_offset = path.read_bytes().index(b"\x1e\x1a")
    corrupt_byte(path, first_record_offset + RECORD_BYTES * second + byte)
    data = read_device_file(path)
    remaining_indices = np.flatnonzero(np.arange(300) // 30 != second)
    assert data.lost == {"damaged records": 1}
    assert_array_equal(data.acceleration, samples[remaining_indices])
    assert_allclose(data.times_s, remaining_indices / 30, atol=1e-6)


@given(idle_seconds=st.lists(st.booleans(), max_size=12), fill_with_zeros=st.booleans())
def test_idle_sleep_is_missing_in_the_file_and_in_its_export(
    tmp_path, monkeypatch, idle_seconds, fill_with_zeros
):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", 50)
    is_idle = np.repeat([False, *idle_seconds, False], 30)
    samples = np.where(is_idle[:, None], np.nan, make_random_samples(len(is_idle)))
    filled = np.nan_to_num(samples) if fill_with_zeros else pd.DataFrame(samples).ffill().to_numpy()
    raw = read_device_file(write_gt3x(tmp_path / "a.gt3x", samples))
    exported = read_device_file(write_actilife(tmp_path / "a.csv", filled))
    assert_allclose(raw.times_s, np.flatnonzero(~is_idle) / 30, atol=1e-6)
    assert_allclose(exported.acceleration, samples, atol=6e-4)
    assert raw.lost[IDLE_SLEEP_REASON] == exported.lost[IDLE_SLEEP_REASON] == sum(idle_seconds)


@pytest.mark.parametrize(
    "date_formats",
    [("M/d/yyyy", "%m/%d/%Y"), ("dd.MM.yy", "%d.%m.%y"), ("yyyy-MM-dd", "%Y-%m-%d")],
)
def test_actilife_dates_follow_the_declared_format(tmp_path, date_formats):
    start = "2021-03-04T05:06:07"
    samples = make_random_samples(5)
    path = write_actilife(tmp_path / "a.csv", samples, start, date_formats=date_formats)
    assert read_device_file(path, start).times_s[0] == 0


@pytest.mark.parametrize(
    "column_names", [b"Timestamp,Accelerometer X,Accelerometer Y,Accelerometer Z\n", b""]
)
@pytest.mark.parametrize(
    ("second_row", "is_corrupt"),
    [(b'28.02.2024 23:59:50.033,"1,5",1,2\n', False), (b"?\n", True), (b"\n", True)],
)
def test_a_corrupt_actilife_row_does_not_shift_later_rows(
    tmp_path, column_names, second_row, is_corrupt
):
    row = b'28.02.2024 23:59:50.000,"0,25","-0,5",1\n'
    path = write_actilife(tmp_path / "a.csv", [], column_names=False)
    path.write_bytes(path.read_bytes() + column_names + row + second_row + row + row[:-5])
    data = read_device_file(path)
    assert_array_equal(data.channels["x"], [0.25, np.nan if is_corrupt else 1.5, 0.25])
    assert data.lost == Counter({"damaged rows": int(is_corrupt), "cut-short rows": 1})


def test_a_truncated_actilife_gzip_gives_its_first_rows(tmp_path):
    samples = make_random_samples(3000)
    path = write_actilife(tmp_path / "a.csv.gz", samples)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    data = read_device_file(path)
    assert len(data.acceleration) > 1200
    assert data.lost["damaged or cut-short gzip streams"] == 1
    assert_allclose(data.acceleration, samples[: len(data.acceleration)], atol=6e-4)


def test_an_actilife_export_of_epoch_counts_is_rejected(tmp_path):
    path = write_actilife(tmp_path / "a.csv.gz", make_random_samples(3000))
    text = gzip.decompress(path.read_bytes())
    path.write_bytes(gzip.compress(text.replace(b") 00:00:00", b") 00:01:00")))
    with pytest.raises(InputError, match="counts for each epoch"):
        read_device_file(path)
