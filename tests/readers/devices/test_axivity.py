"""The Axivity reader."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.device_files import write_cwa
from tests.readers.devices.helpers import corrupt_byte, make_random_samples, read_device_file
from wfm_jax.readers import limits

HEADER_BYTES = 1024
BLOCK_BYTES = 512
BLOCK_SAMPLES = 120


@pytest.mark.parametrize(
    ("name", "true_rate_hz"),
    [
        ("GGIRread/ax3_testfile.cwa", 98.869),
        ("GGIRread/ax6_testfile.cwa", 99.038),
        ("openmovement/example-610-steps.cwa", 98.519),
    ],
)
def test_real_files_are_sampled_below_their_nominal_rate(public_data_directory, name, true_rate_hz):
    times_s = read_device_file(public_data_directory / "device_files" / name).times_s
    assert (len(times_s) - 1) / np.ptp(times_s) == pytest.approx(true_rate_hz, abs=0.01)


def test_a_real_file_matches_the_manufacturers_export(public_data_directory):
    directory = public_data_directory / "device_files/openmovement"
    start = "2012-03-27T11:14:57"
    data = read_device_file(directory / "example-610-steps.cwa", start)
    export = pd.read_csv(directory / "example-610-steps.cwa-convert.csv.gz", header=None)
    assert_allclose(data.acceleration, export[[1, 2, 3]], atol=1e-6)
    expected_times_s = (pd.to_datetime(export[0]) - pd.Timestamp(start)).dt.total_seconds()
    assert_allclose(data.times_s, expected_times_s, atol=0.02)


def test_real_gyroscope_and_temperature_match_cwa_reader_rs(public_data_directory):
    data = read_device_file(public_data_directory / "device_files/GGIRread/ax6_testfile.cwa")
    names = ["gyro_x", "gyro_y", "gyro_z", "temperature"]
    first_values = [data.channels[name][0] for name in names]
    assert_allclose(first_values, [0.274658, -0.503540, 15.769958, 27.34375], atol=2e-6)


def test_exponents_and_per_block_channels_are_decoded(tmp_path):
    samples = np.array([[1.5, -2, 0], [3, -4, 0.5], [-8, 7.5, 1], [15.5, -16, 1]])
    data = read_device_file(write_cwa(tmp_path / "a.cwa", lambda: [samples]))
    assert_array_equal(data.acceleration, samples)
    assert data.channels["temperature"].tolist() == [25]
    assert data.channels["light"].tolist() == [300]


@given(block=st.integers(1, 8), byte=st.integers(0, BLOCK_BYTES - 1), is_removed=st.booleans())
def test_a_missing_or_corrupt_block_is_a_counted_gap(
    tmp_path, monkeypatch, block, byte, is_removed
):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", 360)
    samples = make_random_samples(1200)
    path = write_cwa(tmp_path / "a.cwa", samples, true_rate=99)
    block_offset = HEADER_BYTES + BLOCK_BYTES * block
    if is_removed:
        content = path.read_bytes()
        path.write_bytes(content[:block_offset] + content[block_offset + BLOCK_BYTES :])
    else:
        corrupt_byte(path, block_offset + byte)
    data = read_device_file(path)
    remaining_indices = np.flatnonzero(np.arange(len(samples)) // BLOCK_SAMPLES != block)
    assert data.lost == {"missing blocks" if is_removed else "damaged blocks": 1}
    assert_array_equal(data.acceleration, samples[remaining_indices])
    assert_allclose(data.times_s, remaining_indices / 99, atol=0.013)
