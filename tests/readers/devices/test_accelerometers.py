"""Behavior that all accelerometer readers share."""

import zipfile
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.device_files import START, write_actilife, write_cwa, write_geneactiv, write_gt3x
from tests.readers.devices.helpers import READERS_BY_SUFFIX, make_random_samples, read_device_file
from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.devices.blocks import IDLE_SLEEP_REASON


class PublishedValues(NamedTuple):
    sample_count: int
    rate_hz: float
    start: str
    first_sample: list[float]
    last_sample: list[float] | None
    absolute_sum: float


NEO_VALUES = PublishedValues(
    18004, 30, "2021-12-20T11:55", [-0.015, 0.029, -1.006], [-0.094, 0.214, -1], 22242.496
)
PUBLISHED_VALUES = {
    "GGIRread/ax3_testfile.cwa": PublishedValues(
        sample_count=17400,
        rate_hz=100,
        start="2019-02-26T10:55:06",
        first_sample=[0.328125, 0.984375, 0.203125],
        last_sample=[-0.0625, -0.84375, 0.265625],
        absolute_sum=25160.172,
    ),
    "GGIRread/ax6_testfile.cwa": PublishedValues(
        sample_count=11320,
        rate_hz=100,
        start="2019-12-23T21:04:06.690",
        first_sample=[0.007324, 0.071289, 0.008789],
        last_sample=[0.047852, 0.981445, 0.011230],
        absolute_sum=22729.659,
    ),
    "openmovement/example-610-steps.cwa": PublishedValues(
        sample_count=71400,
        rate_hz=100,
        start="2012-03-27T11:14:57.500",
        first_sample=[-0.21875, 0.125, -0.984375],
        last_sample=[0.5, 0.28125, 0.765625],
        absolute_sum=128808.984,
    ),
    "GGIRread/GENEActiv_testfile.bin": PublishedValues(
        sample_count=5031,
        rate_hz=85.7,
        start="2013-05-30T10:12:54.500",
        first_sample=[0.740522, 0.014067, -0.643903],
        last_sample=None,
        absolute_sum=7500.765,
    ),
    "pygt3x/ISM_Disabled.gt3x": PublishedValues(
        sample_count=9000,
        rate_hz=30,
        start="2021-03-19T15:57:00",
        first_sample=[0.019531, 0.011719, 1.042969],
        last_sample=[0.046875, 0.003906, 1.035156],
        absolute_sum=10030.594,
    ),
    "pygt3x/ISM_Enabled.gt3x": PublishedValues(
        sample_count=9000,
        rate_hz=30,
        start="2021-03-19T15:57:00",
        first_sample=[0.019531, 0.015625, 1.035156],
        last_sample=[0.050781, 0.019531, 1.039062],
        absolute_sum=10147.312,
    ),
    "pygt3x/neo.gt3x": NEO_VALUES,
    "pygt3x/neo.csv.gz": NEO_VALUES,
}

# The writer and its keyword arguments, by file name.
SYNTHETIC_FILES = {
    "packed.cwa": (write_cwa, {"rate": 100, "true_rate": 98.5}),
    "unpacked.cwa": (write_cwa, {"rate": 12.5, "true_rate": 12.7, "layout": "unpacked"}),
    "ax6.cwa": (write_cwa, {"rate": 800, "layout": "ax6"}),
    "pages.bin": (write_geneactiv, {"rate": 85.7, "true_rate": 600 / 7}),
    "unpacked.gt3x": (write_gt3x, {"rate": 30}),
    "packed.gt3x": (write_gt3x, {"rate": 25, "layout": "packed"}),
    "deflated.gt3x": (write_gt3x, {"rate": 30, "compression": zipfile.ZIP_DEFLATED}),
    "legacy.gt3x": (write_gt3x, {"rate": 25, "layout": "legacy"}),
    "raw.csv": (write_actilife, {"rate": 30}),
    "raw.csv.gz": (write_actilife, {"rate": 30, "column_names": False}),
}


def write_synthetic_file(directory, name, sample_count, seed=0):
    """Write random samples as `SYNTHETIC_FILES[name]`, and return the path and the samples."""
    write_file, keywords = SYNTHETIC_FILES[name]
    samples = make_random_samples(sample_count, seed, column_count=6 if "ax6" in name else 3)
    return write_file(directory / name, np.array_split(samples, 3), **keywords), samples


@pytest.mark.parametrize("name", PUBLISHED_VALUES)
def test_real_files_give_the_published_values(public_data_directory, name):
    expected = PUBLISHED_VALUES[name]
    path = public_data_directory / "device_files" / name
    accepting_readers = {reader for reader in READERS_BY_SUFFIX.values() if reader.can_read(path)}
    assert accepting_readers == {READERS_BY_SUFFIX[path.suffix]}
    data = read_device_file(path, expected.start)
    acceleration = data.acceleration.astype(float).round(3 if "neo" in name else 9)
    if "Enabled" in name:
        assert len(acceleration) == 73 * 30
        assert data.lost == {IDLE_SLEEP_REASON: 300 - 73}
        # The published values repeat the last sample during idle sleep.
        sample_centers_s = (np.arange(expected.sample_count) + 0.5) / expected.rate_hz
        acceleration = acceleration[np.searchsorted(data.times_s, sample_centers_s) - 1]
    else:
        assert data.lost == ({"cut-short pages": 1} if "GENE" in name else {})
    assert len(acceleration) == expected.sample_count
    assert data.rate_hz == expected.rate_hz
    # The published time of the AX6 file ignores the fraction of a second in its blocks.
    assert abs(data.times_s[0]) < (0.01 if "ax6" in name else 0.001)
    assert_allclose(acceleration[0], expected.first_sample, atol=1e-6)
    if expected.last_sample:
        assert_allclose(acceleration[-1], expected.last_sample, atol=1e-6)
    else:
        assert_allclose(acceleration[299, 2], -0.808364, atol=1e-6)
    assert np.abs(acceleration).sum() == pytest.approx(expected.absolute_sum, abs=2e-3)


@pytest.mark.parametrize("name", SYNTHETIC_FILES)
@given(sample_count=st.integers(1, 1500), chunk_samples=st.integers(100, 2000))
def test_samples_and_times_round_trip_at_any_chunk_size(
    tmp_path, monkeypatch, name, sample_count, chunk_samples
):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", chunk_samples)
    _, keywords = SYNTHETIC_FILES[name]
    if name.endswith("gt3x") and name != "legacy.gt3x":
        sample_count += -sample_count % keywords["rate"]  # The log holds only whole seconds.
    path, samples = write_synthetic_file(tmp_path, name, sample_count, seed=chunk_samples)
    data = read_device_file(path)
    assert data.rate_hz == keywords["rate"]
    assert set(data.lost) <= {"cut-short pages"}
    assert_allclose(data.acceleration, samples[:, :3], atol=0 if name.endswith("cwa") else 2e-3)
    true_rate_hz = keywords.get("true_rate", data.rate_hz)
    errors_s = np.abs(data.times_s - np.arange(sample_count) / true_rate_hz)
    assert errors_s[:-300].max(initial=0) < 1e-4
    # No timestamp follows the last block, so it is read at the nominal rate.
    assert errors_s.max() < 1e-4 + 300 * abs(1 / true_rate_hz - 1 / data.rate_hz)
    if "ax6" in name:
        gyroscope = np.stack([data.channels[f"gyro_{axis}"] for axis in "xyz"], axis=1)
        assert_allclose(gyroscope, samples[:, 3:], atol=0.031)


@pytest.mark.parametrize("name", SYNTHETIC_FILES)
def test_long_files_are_read_in_chunks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", 3000)
    path, samples = write_synthetic_file(tmp_path, name, 45_000)
    data = read_device_file(path)
    assert_allclose(data.acceleration, samples[:, :3], atol=2e-3)
    assert max(len(recording.channels[0].values) for recording in data.recordings) < 18_000
    assert len({(recording.start, recording.stretch) for recording in data.recordings}) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SYNTHETIC_FILES)
def test_a_corrupt_file_gives_samples_or_an_input_error(tmp_path, name):
    path, _ = write_synthetic_file(tmp_path, name, 900)
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    for trial in range(90):
        first, second = rng.integers(len(content), size=2)
        offsets = [first, second, first % 400, -(second % 200)]  # The last two are near the ends.
        changed = np.frombuffer(content, np.uint8).copy()
        changed[offsets[trial % 4]] = rng.integers(256)
        corruptions = [content[:first], content[:first] + content[second:], changed.tobytes()]
        path.write_bytes(corruptions[trial % 3])
        READERS_BY_SUFFIX[path.suffix].can_read(path)
        try:
            assert len(read_device_file(path).acceleration) <= 1800
        except InputError as error:
            assert name in str(error)


@pytest.mark.parametrize("name", ["a.cwa", "a.bin", "a.gt3x", "a.csv", "a.csv.gz"])
def test_directories_and_other_contents_are_rejected(tmp_path, name):
    path = tmp_path / name
    reader = READERS_BY_SUFFIX[path.suffix]
    path.mkdir()
    assert not reader.can_read(path)
    path.rmdir()
    path.write_text("time,x\n0,1\n")
    assert reader.can_read(path) == (path.suffix in (".cwa", ".gt3x"))
    with pytest.raises(InputError, match=name):
        read_device_file(path)


@pytest.mark.parametrize(
    ("name", "write_file", "block_magic"),
    [("a.cwa", write_cwa, b"AX\xfc\x01"), ("a.bin", write_geneactiv, b"Recorded Data")],
)
@pytest.mark.parametrize("jump_hours", [-1, 1])
def test_only_a_backward_clock_jump_starts_a_clock_epoch(
    tmp_path, name, write_file, block_magic, jump_hours
):
    path = tmp_path / name
    first_half = write_file(path, make_random_samples(600)).read_bytes()
    # The second half of a shifted file continues the sequence numbers of `first_half`.
    shifted_start = pd.Timestamp(START) + pd.Timedelta(hours=jump_hours)
    shifted = write_file(path, make_random_samples(1200), shifted_start).read_bytes()
    second_half = block_magic + shifted.split(block_magic, first_half.count(block_magic) + 1)[-1]
    path.write_bytes(first_half + second_half)
    data = read_device_file(path)
    expected_times_s = np.arange(1200) / 100 + np.repeat([0, 3600 * jump_hours], 600)
    assert_allclose(data.times_s, expected_times_s, atol=1e-4)
    assert data.recordings[-1].stretch == (1 if jump_hours < 0 else 0)
