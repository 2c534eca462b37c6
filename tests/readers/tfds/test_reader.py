"""The reader for prepared TFDS datasets."""

import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorboardX.record_writer import RecordWriter

from tests.tfds_files import RAW_BYTES, generate_corruptions, read_tfds_recordings
from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.tfds import reader


class Study(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    """A third-party dataset, written with the standard TFDS builder."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        types = tfds.features
        row = {"hr": np.int32, "ok": np.bool_, "ms": np.int64, "uptime": np.int32}
        features = types.FeaturesDict(
            {
                "participant": np.int64,
                "sensors": {"acc": types.Tensor(shape=(None, 3), dtype=np.float32)},
                "rows": types.Sequence(row),
                "activity": types.Sequence(types.ClassLabel(names=["sit", "walk"])),
                "hand": types.ClassLabel(names=["left", "right"]),
                "bmi": np.float32,
                "start_time": types.Text(),
                "cube": types.Tensor(shape=(1, 1, 1), dtype=np.float32),
            }
        )
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples([6, 2]), "test": self._generate_examples([4])}

    def _generate_examples(self, sample_counts):
        for key, sample_count in enumerate(sample_counts):
            indices = np.arange(sample_count, dtype=np.int32)
            example = {
                "participant": 7,
                "sensors": {"acc": np.float32(indices[:, None] + [0, 10, 20])},
                "rows": {
                    "hr": 60 + indices,
                    "ok": indices != 1,
                    "ms": 1_700_000_000_000 + 500 * indices.astype(int),
                    "uptime": indices % 4,  # This clock is reset after four samples.
                },
                "activity": indices // 4,
                "hand": "right",
                "bmi": 30.9,
                "start_time": "2024-03-12T08:00:00",
                "cube": np.zeros((1, 1, 1), np.float32),
            }
            yield key, example


def prepare_study(data_directory, file_format):
    study = Study(data_dir=data_directory, file_format=file_format)
    study.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return study


def copy_as_tfrecord(parquet_study, directory):
    """Write `parquet_study` to `directory` as TFRecord, which TFDS cannot without TensorFlow."""
    ignore = shutil.ignore_patterns("*parquet*")
    shutil.copytree(parquet_study.data_dir, directory, dirs_exist_ok=True, ignore=ignore)
    info_path = directory / "dataset_info.json"
    info = json.loads(info_path.read_text())
    info_path.write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    for split in ("train", "test"):
        writer = RecordWriter(str(directory / f"study-{split}.tfrecord-00000-of-00001"))
        for record in parquet_study.as_data_source(split, deserialize_method=RAW_BYTES):
            writer.write(bytes(record))
        writer.close()
    return directory


@pytest.fixture(scope="module")
def study_directories(tmp_path_factory):
    """The directory of the prepared `Study` in each file format."""
    studies = {
        file_format: prepare_study(tmp_path_factory.mktemp(file_format), file_format)
        for file_format in ("array_record", "parquet")
    }
    directories = {name: reader.locate_dataset(study.data_dir) for name, study in studies.items()}
    tfrecord_directory = copy_as_tfrecord(studies["parquet"], tmp_path_factory.mktemp("tfrecord"))
    return directories | {"tfrecord": tfrecord_directory}


@pytest.fixture
def read_heart_rate(study_directories):
    return partial(read_tfds_recordings, study_directories["array_record"], channels="rows/hr")


@pytest.mark.parametrize("file_format", ["array_record", "parquet", "tfrecord"])
def test_features_become_channels_and_labels(study_directories, file_format):
    recordings = read_tfds_recordings(
        study_directories[file_format],
        rate=2,
        observed="rows/ok",
        channels="sensors/acc_0,sensors/acc_2,pulse=rows/hr",
    )
    assert [len(recording.channels[0].values) for recording in recordings] == [6, 2, 4]
    assert {recording.subject for recording in recordings} == {"7"}
    assert len({recording.stretch for recording in recordings}) == 3
    channel_names = [channel.name for channel in recordings[0].channels]
    assert channel_names == ["sensors/acc_0", "sensors/acc_2", "rows/hr"]
    for channel, first_value in zip(recordings[1].channels, (0, 20, 60), strict=True):
        np.testing.assert_array_equal(channel.values, [first_value, np.nan])
    labels = set(recordings[0].labels.itertuples(index=False, name=None))
    assert labels >= {(0, 3, "hand", "right"), (0, 3, "bmi", "30.9"), (0, 3, "split", "train")}
    assert labels >= {(0, 2, "activity", "sit"), (2, 3, "activity", "walk")}


def test_unix_times_and_a_condition_on_a_series(read_heart_rate):
    recording = read_heart_rate(time="rows/ms", where="activity=walk")[0]
    assert recording.start == np.datetime64("2023-11-14T22:13:20")
    assert recording.clock == "utc"
    assert recording.channels[0].rate_hz == 2
    np.testing.assert_array_equal(recording.channels[0].times, np.arange(6) / 2)
    np.testing.assert_array_equal(recording.channels[0].values, [np.nan] * 4 + [64, 65])


def test_a_scalar_time_is_the_start(read_heart_rate):
    assert read_heart_rate(time="start_time", rate=2)[0].start == np.datetime64("2024-03-12T08:00")


def test_a_clock_reset_starts_a_clock_epoch(read_heart_rate):
    before_reset, after_reset, *_ = read_heart_rate(time="rows/uptime")
    assert before_reset.stretch != after_reset.stretch
    assert after_reset.channels[0].values.tolist() == [64, 65]


def test_a_long_example_is_read_in_chunks(read_heart_rate, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_SAMPLES", 4)
    first_chunk, second_chunk, *_ = read_heart_rate(rate=2)
    assert first_chunk.stretch == second_chunk.stretch
    assert second_chunk.channels[0].offset_s == 2
    assert second_chunk.labels is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass --rate"),
        ({"rate": 1}, "Pass --observed rows/ok"),
        ({"rate": 1, "channels": "rows/hrr"}, "Did you mean 'rows/hr'"),
        ({"rate": 1, "subject": "rows/hr"}, "one value per example"),
        ({"rate": 1, "observed": "hand"}, "'hand' needs one usable value"),
    ],
)
def test_invalid_options_raise_an_error_with_the_remedy(study_directories, options, message):
    with pytest.raises(InputError, match=message):
        read_tfds_recordings(study_directories["array_record"], **options)


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_corrupt_dataset_gives_recordings_or_an_input_error(
    study_directories, tmp_path, file_format
):
    directory = shutil.copytree(study_directories[file_format], tmp_path / "copy")
    metadata_paths = [directory / "dataset_info.json", directory / "features.json"]
    for path in (*directory.glob("*train*"), *metadata_paths):
        content = path.read_bytes()
        for corrupt_content in generate_corruptions(content, 5):
            path.write_bytes(corrupt_content)
            try:
                read_tfds_recordings(directory, rate=1, observed="rows/ok")
            except InputError as error:
                assert str(directory) in str(error)
        path.write_bytes(content)


def test_locate_dataset_resolves_names_configs_and_versions(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for name in ("a/1.9.0", "a/1.10.0", "a/incomplete.x_2.0.0", "b/one/1.0.0", "b/two/2.0.0"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "dataset_info.json").touch()
        (tmp_path / name / "features.json").touch()
    (tmp_path / "b/.config").mkdir()
    (tmp_path / "b/.config/metadata.json").write_text('{"default_config_name": "one"}')
    expected_directories = {
        "a": "a/1.10.0",
        "a:1.9.0": "a/1.9.0",
        "a:1.9.*": "a/1.9.0",
        "b": "b/one/1.0.0",
        "b/two": "b/two/2.0.0",
        f"{tmp_path}/a": "a/1.10.0",
    }
    for name, directory in expected_directories.items():
        assert reader.locate_dataset(name) == tmp_path / directory
    expected_errors = {"a:3.0.0": "1.9.0, 1.10.0", "c": "a, b/one, b/two", "": "not prepared"}
    for name, message in expected_errors.items():
        with pytest.raises(InputError, match=message):
            reader.locate_dataset(name)
    assert not reader.can_read(tmp_path)
    assert not reader.can_read(tmp_path / "b/.config/metadata.json")


def test_tensorflow_datasets_is_imported_lazily():
    code = "import sys, wfm_jax.data.tfds; sys.exit('tensorflow_datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
