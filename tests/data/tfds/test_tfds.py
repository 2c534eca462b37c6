"""The TFDS builders, the SAS transport reader and the TFDS data source."""

import math
import pickle
import shutil
import struct
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import grain
import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_datasets.core import shuffle

import wfm_jax
from tests.tfds_files import generate_corruptions, get_labels, read_tfds_recordings
from wfm_jax.core.errors import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.tfds import builder, nhanes, prepare_dataset, xport
from wfm_jax.readers.tfds.reader import locate_dataset

MORTALITY_FILE = "NHANES_2005_2006_MORT_2015_PUBLIC.dat"
COLUMN_BYTES = {"SEQN": 6, "PAXN": 5, "PAXINTEN": 5}


class NhanesFiles(NamedTuple):
    """A directory of synthetic CDC files, and the minute values of each subject in them."""

    directory: Path
    counts: np.ndarray
    steps: np.ndarray


def encode_ibm_floats(values, byte_count):
    """Encode a base-16 exponent in excess 64, then the fraction. NaN is a dot, then zeros."""
    finite = np.nan_to_num(values)
    exponent = -(-np.frexp(finite)[1] // 4)
    bits = (finite / 16.0**exponent * 2.0**56).astype("u8") | (exponent + 64).astype("u8") << 56
    bits = np.where(finite == 0, 0, bits)
    bits = np.where(np.isnan(values), np.uint64(0x2E << 56), bits)
    return bits.astype(">u8").view("u1").reshape(-1, 8)[:, :byte_count]


def pad_records(content):
    return content + b" " * (-len(content) % 80)


def format_header(kind, digits="0" * 30):
    return f"HEADER RECORD*******{kind:8}HEADER RECORD!!!!!!!{digits}  "


def encode_xport(table):
    """Return `table` as SAS transport version 5, with numbers truncated as in CDC's files."""
    date = "27AUG07:15:28:11"
    widths = [COLUMN_BYTES.get(name, 4) for name in table]
    header_records = [
        format_header("LIBRARY"),
        f"{'SAS     SAS     SASLIB  9.1     XP_PRO':64}{date}",
        f"{date:80}",
        format_header("MEMBER", "000000000000000001600000000140"),
        format_header("DSCRPTR"),
        f"{'SAS     PAXRAW_DSASDATA 9.1     XP_PRO':64}{date}",
        f"{date:80}",
        format_header("NAMESTR", f"000000{len(widths):04}{'0' * 20}"),
    ]
    descriptors = b""
    columns = []
    for index, (name, width) in enumerate(zip(table, widths, strict=True)):
        offset = sum(widths[:index])
        padded_name = f"{name:8}".encode()
        descriptors += struct.pack(">4h8s68xl52x", 1, 0, width, index + 1, padded_name, offset)
        columns.append(encode_ibm_floats(table[name].to_numpy(float), width))
    sections = [
        "".join(header_records).encode(),
        pad_records(descriptors),
        format_header("OBS").encode(),
        pad_records(np.hstack(columns).tobytes()),
    ]
    return b"".join(sections)


def make_paxraw_table(seqn, counts, steps, status=1, calibration=1, first_weekday=1):
    minutes = np.arange(len(counts))
    return pd.DataFrame(
        {
            "SEQN": seqn,
            "PAXSTAT": status,
            "PAXCAL": calibration,
            "PAXDAY": (first_weekday - 1 + minutes // 1440) % 7 + 1,
            "PAXN": minutes + 1,
            "PAXHOUR": minutes // 60 % 24,
            "PAXMINUT": minutes % 60,
            "PAXINTEN": counts,
            "PAXSTEP": steps,
        }
    )


@pytest.fixture
def nhanes_files(tmp_path):
    """Three subjects with wear from 08:00 to 20:00. The second monitor is out of calibration."""
    minutes = np.arange(10080) % 1440
    counts = np.where((minutes >= 480) & (minutes < 1200), 100.0 + minutes, 0)
    counts[[500, 501]] = 0, 32767
    steps = counts // 50
    steps[600] = np.nan
    tables = [
        make_paxraw_table(31130, counts, steps),
        make_paxraw_table(31131, counts, steps, calibration=2),
        make_paxraw_table(31132, counts[:2000], steps[:2000], first_weekday=5),
    ]
    directory = tmp_path / "manual"
    directory.mkdir()
    (directory / "paxraw_d.xpt").write_bytes(encode_xport(pd.concat(tables)))
    lines = ["31130         1100401                       7  6", "31131         2.   .."]
    (directory / MORTALITY_FILE).write_text("\r\n".join(lines) + "\r\n")
    demographics = pd.DataFrame({"SEQN": [31130], "RIAGENDR": [2], "RIDAGEYR": [85]})
    (directory / "DEMO_D.XPT").write_bytes(encode_xport(demographics))
    return NhanesFiles(directory, counts, steps)


@pytest.mark.parametrize("zipped", [False, True])
def test_nhanes_is_built_from_cdc_files_and_read_with_no_flags(
    nhanes_files, tmp_path, monkeypatch, capsys, zipped
):
    directory, counts, steps = nhanes_files
    monkeypatch.setattr(xport, "CHUNK_ROWS", 7000)
    monkeypatch.setattr(builder, "SHARD_EXAMPLES", 2)
    monkeypatch.setattr(shuffle, "Shuffler", None)  # It requires TensorFlow to spill to disk.
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    if zipped:
        with zipfile.ZipFile(directory / "PAXRAW_D.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(directory / "paxraw_d.xpt", "paxraw_d.xpt")
        (directory / "paxraw_d.xpt").unlink()
    path = prepare_dataset("nhanes", directory)
    assert path == locate_dataset("nhanes") == prepare_dataset("nhanes", directory)
    assert len(list(path.glob("*.array_record-*"))) == 2
    assert not capsys.readouterr().out

    first, second, third = read_tfds_recordings(path)
    assert [first.subject, second.subject, third.subject] == ["31130", "31131", "31132"]
    assert [(channel.name, channel.rate_hz, channel.summed) for channel in first.channels] == [
        ("counts", 1 / 60, True),
        ("steps", 1 / 60, True),
    ]
    is_worn = counts > 0
    is_worn[500] = True
    for channel, values in zip(first.channels, (counts, steps), strict=True):
        np.testing.assert_array_equal(channel.values, np.where(is_worn, values, np.nan))
    assert np.isnan(third.channels[0].values[2000:]).all()
    labels = get_labels(first)
    assert float(labels.pop("TAC")) == pytest.approx(counts.sum() / 7)
    assert labels == {
        "PAXSTAT": "1",
        "PAXCAL": "1",
        "first_weekday": "1",
        "valid_days": "7",
        "eligstat": "1",
        "mortstat": "1",
        "ucod_leading": "4",
        "diabetes_mcod": "0",
        "hyperten_mcod": "1",
        "permth_int": "7",
        "permth_exm": "6",
        "RIDAGEYR": "85",
        "Gender": "Female",
    }
    assert set(first.labels["start"]) == {0}
    assert np.allclose(first.labels["end"], 7 * 86400)
    assert get_labels(second)["valid_days"] == "0"
    assert get_labels(third)["valid_days"] == "1"
    for condition, expected in [
        ("paxcal=1", [False, True, False]),
        ("RIDAGEYR>=18", [False, True, True]),
    ]:
        recordings = read_tfds_recordings(path, where=condition)
        assert [recording.excluded for recording in recordings] == expected
    assert "tensorflow" not in sys.modules


def test_ingest_by_name_preserves_values_and_labels(nhanes_files, tmp_path, monkeypatch):
    directory, counts, _ = nhanes_files
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    wfm_jax.tfds("nhanes", directory)
    wfm_jax.ingest("tfds:nhanes", "lsm2", tmp_path / "data", where="paxcal=1")
    dataset = Dataset(tmp_path / "data")
    labels = dataset.read_labels(per_segment=True)
    assert dataset.read_labels()["valid_days"].to_dict() == {"31130": 7, "31132": 1}
    assert labels.loc["31130", ["RIDAGEYR", "Gender"]].values.tolist() == [[85, "Female"]] * 7
    assert labels.loc[["31132"], "Gender"].isna().all()
    segments = dataset.read_segments(np.flatnonzero(labels.index == "31130"))
    week = segments[:, dataset.channel_names.index("counts")].ravel()
    is_worn = (counts > 0) | (np.arange(len(counts)) == 500)
    np.testing.assert_array_equal(week, np.where(is_worn, counts, np.nan))


def test_invalid_nhanes_files_raise_and_leave_no_dataset(nhanes_files, tmp_path):
    directory = nhanes_files.directory
    output = tmp_path / "out"
    path = directory / "paxraw_d.xpt"
    table = make_paxraw_table(2, [1, 2], [1, 2])
    for content, message in [
        (path.read_bytes()[:-7], "not a complete"),
        (encode_xport(pd.concat([table, table.assign(SEQN=1)])), "order of SEQN"),
        (encode_xport(table.assign(PAXN=1)), "distinct minutes"),
        (encode_xport(table.drop(columns="PAXSTEP")), "no variable PAXSTEP"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            prepare_dataset("nhanes", directory, output)
    (directory / MORTALITY_FILE).unlink()
    with pytest.raises(InputError, match="has no NHANES_2005"):
        prepare_dataset("nhanes", directory, output)
    with pytest.raises(InputError, match="Did you mean 'nhanes'"):
        prepare_dataset("nhane", directory, output)
    assert not list(output.glob("nhanes/*"))


def read_xport_chunks(path):
    _, chunks = xport.read_xport(path, ["SEQN", "PAXN"])
    return list(chunks)


def test_corrupt_cdc_files_give_rows_or_an_input_error(tmp_path):
    xport_content = encode_xport(make_paxraw_table(1, np.arange(20), np.arange(20)))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.xpt", xport_content)
    for name, content, read_file in [
        ("a.xpt", xport_content, read_xport_chunks),
        ("a.zip", (tmp_path / "a.zip").read_bytes(), read_xport_chunks),
        ("a.dat", b"31130         1100401                       7  6\n", nhanes.read_mortality),
    ]:
        for corrupt_content in generate_corruptions(content, 15):
            (tmp_path / name).write_bytes(corrupt_content)
            try:
                read_file(tmp_path / name)
            except InputError as error:
                assert name in str(error)


@given(st.lists(st.tuples(st.integers(0, 120), st.sampled_from([1, 99, 100, math.nan]))))
def test_wear_detection_matches_an_exhaustive_search(runs):
    values = []
    for zero_count, spike in runs:
        values += [0] * zero_count + [spike]
    counts = np.array(values + [0.0] * 90)
    expected = ~np.isnan(counts)
    for start in range(len(counts) - 89):
        window = counts[start : start + 90]
        spikes = window[window > 0]
        if len(spikes) <= 2 and (spikes < 100).all():
            expected[start : start + 90] = False
    np.testing.assert_array_equal(nhanes.detect_wear(counts), expected)


def test_dataset_is_a_tfds_data_source(simulated_dataset):
    dataset = Dataset(simulated_dataset)
    source = wfm_jax.as_data_source(simulated_dataset)
    assert isinstance(source, tfds.core.data_sources.base.BaseDataSource)
    assert len(source) == len(dataset) == source.dataset_info.splits["all"].num_examples
    features = source.dataset_info.features
    restored = features.deserialize_example_np(features.serialize_example(source[-1]))
    assert restored["subject"] == source[-1]["subject"]
    assert restored.keys() == source[-1].keys()
    last_segment = dataset.read_segments(np.array([len(dataset) - 1]))[0]
    np.testing.assert_array_equal(restored["values"], last_segment)

    fold = pickle.loads(pickle.dumps(wfm_jax.as_data_source(simulated_dataset, "fold1")))
    subject_indices = dataset.get_subject_indices(np.arange(len(dataset)))
    indices = np.flatnonzero(dataset.subjects["fold"].to_numpy()[subject_indices] == 1)
    batch = grain.MapDataset.source(fold).batch(len(indices))[0]
    np.testing.assert_array_equal(batch["values"], dataset.read_segments(indices))
    np.testing.assert_array_equal(batch["observed"], ~np.isnan(dataset.read_segments(indices)))
    expected = dataset.read_labels().iloc[subject_indices[indices]]
    assert [text.decode() for text in batch["subject"]] == expected.index.tolist()
    for name, column in expected.select_dtypes("number").items():
        np.testing.assert_array_equal(batch["labels"][name], column)
    assert len(fold) == len(indices)
    assert len(fold.__getitems__(np.array([2, 0, 2]))) == 3
    with pytest.raises(IndexError):
        fold[len(indices)]
    with pytest.raises(InputError, match="split 'train'"):
        wfm_jax.as_data_source(simulated_dataset, "train")


def test_public_nhanes_matches_published_wear_flags_and_outcomes(public_data_directory, tmp_path):
    directory = public_data_directory / "nhanes"
    with np.load(directory / "nhanes_2005_2006_minutes.npz") as file:
        arrays = dict(file)
    indices = sorted({*range(10), *np.flatnonzero(arrays["n_minutes"] < 10080)[:10]})
    tables = []
    for index in indices:
        minute_count = arrays["n_minutes"][index]
        week = np.array([arrays[name][index, :minute_count] for name in ("counts", "steps")])
        flags = [arrays[name][index] for name in ("paxstat", "paxcal", "first_weekday")]
        counts, steps = np.where(week < 0, np.nan, week)
        tables.append(make_paxraw_table(arrays["seqn"][index], counts, steps, *flags))
    (tmp_path / "PAXRAW_D.xpt").write_bytes(encode_xport(pd.concat(tables)))
    shutil.copy(directory / MORTALITY_FILE, tmp_path)
    published = pd.read_csv(directory / "nhanes_2005_2006_subjects.csv")
    recordings = read_tfds_recordings(prepare_dataset("nhanes", tmp_path, tmp_path / "out"))
    for index, recording in zip(indices, recordings, strict=True):
        expected = np.where(arrays["wear"][index], arrays["counts"][index], np.nan)
        np.testing.assert_array_equal(recording.channels[0].values, expected)
        for name in ("mortstat", "permth_exm", "ucod_leading", "valid_days", "TAC"):
            value = float(get_labels(recording).get(name, "nan"))
            assert value == pytest.approx(published[name][index], nan_ok=True)


@pytest.mark.parametrize(
    ("name", "example_count", "subject_count", "label", "value", "value_count"),
    [
        ("ppg_bp", 657, 219, "hypertension", "Normal", 3 * 80),
        ("cinc2017", 1500, 1500, "rhythm", "A", 155),
        ("mimic_perform_af", 35, 35, "af", "1", 19),
    ],
)
def test_public_waveform_datasets_have_their_published_counts(
    public_data_directory, tmp_path, name, example_count, subject_count, label, value, value_count
):
    recordings = read_tfds_recordings(prepare_dataset(name, public_data_directory / name, tmp_path))
    assert len(recordings) == example_count
    assert len({recording.subject for recording in recordings}) == subject_count
    assert sum(get_labels(recording)[label] == value for recording in recordings) == value_count
