"""Mixtures: sampling, the `SegmentSource` interface, and commands that require one dataset."""

import shutil

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS, read_metric_history
from wfm_jax import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.leakage import find_training_subjects
from wfm_jax.data.mixture import Mixture, open_segment_source
from wfm_jax.data.samplers import SegmentSubset, sample_train_batch


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "data"
    wfm_jax.simulate("lsm2", 8, path, days=2, channels=1, seed=1)
    return Dataset(path)


@pytest.fixture(scope="module")
def mixture(small_dataset, simulated_dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("mixture") / "data"
    wfm_jax.mix([small_dataset.path, simulated_dataset], path, weights="3,1")
    return open_segment_source(path)


def simulate_pair(directory, seeds):
    """Return two datasets of two subjects and two days, with no missing samples."""
    for name, seed, channel_count in zip("ab", seeds, (1, 2), strict=True):
        options = {"days": 2, "channels": channel_count, "missing": 0, "seed": seed}
        wfm_jax.simulate("lsm2", 2, directory / name, **options)
    return Dataset(directory / "a"), Dataset(directory / "b")


def test_members_are_sampled_by_weight(mixture, small_dataset):
    subset = SegmentSubset.from_subjects(mixture.subjects, np.arange(68))
    batches = [sample_train_batch(subset, "single", 0, 8, step) for step in range(100)]
    counts = np.bincount(np.concatenate([batch.segment_indices for batch in batches]))
    small_counts, large_counts = np.split(counts, [len(small_dataset)])
    assert small_counts.sum() == pytest.approx(600, abs=1)
    assert np.ptp(small_counts) <= 1
    assert np.ptp(large_counts) <= 1


def test_reads_are_dispatched_to_members(mixture, small_dataset, simulated_dataset):
    large_dataset = Dataset(simulated_dataset)
    indices = np.array([len(small_dataset) + 3, 2])
    values = mixture.read_segments(indices)
    np.testing.assert_array_equal(values[0], large_dataset.read_segments(np.array([3]))[0])
    np.testing.assert_array_equal(values[1, 0], small_dataset.read_segments(np.array([2]))[0, 0])
    assert np.isnan(values[1, 1]).all()
    expected_counts = (~np.isnan(values)).reshape(2, 2, -1, 60).sum(-1)
    np.testing.assert_array_equal(mixture.count_observed_samples(indices, 60), expected_counts)
    subject_ids = mixture.subjects["subject"][mixture.get_subject_indices(indices)]
    assert mixture.read_index_column("subject", indices).to_pylist() == subject_ids.tolist()
    assert not isinstance(mixture, Dataset)


def test_pretraining_probes_subject_and_segment_labels(small_dataset, simulated_dataset, tmp_path):
    members = [tmp_path / "small", tmp_path / "large"]
    shutil.copytree(small_dataset.path, members[0])
    shutil.copytree(simulated_dataset, members[1])
    days = pd.DataFrame({"start": pd.date_range("2024-01-01", periods=3)})
    labels = Dataset(members[1]).subjects[["subject"]].merge(days, "cross")
    labels["end"] = labels["start"] + pd.Timedelta(days=1)
    wfm_jax.label(members[1], labels.assign(mood=np.arange(len(labels)) % 2))
    wfm_jax.mix(members, tmp_path / "mixture", weights="3,1")

    run = tmp_path / "run"
    result = wfm_jax.pretrain(
        "lsm2", tmp_path / "mixture", run, probe="age,mood", set=TINY_SETTINGS
    )
    assert result["step"] == 20
    last_record = read_metric_history(run)[-1]
    assert 0 < last_record["probe_age_mae"] < 30
    assert 0 < last_record["probe_mood_auroc"] < 1
    is_trained = find_training_subjects(run, small_dataset)
    assert np.array_equal(is_trained, small_dataset.subjects["fold"] != 0)


def test_labels_of_members_are_aligned(tmp_path):
    first, second = simulate_pair(tmp_path, seeds=(0, 1))
    wfm_jax.label(first.path, pd.DataFrame({"subject": ["sim0-00001"], "site": [3], "only": [1]}))
    wfm_jax.label(second.path, pd.DataFrame({"subject": ["sim1-00000"], "Site": ["north"]}))
    interval = {"start": "2024-01-02", "end": "2024-01-02", "ill": [1]}
    wfm_jax.label(second.path, pd.DataFrame({"subject": "sim1-00001", **interval}))
    mixture = Mixture(tmp_path, [first, second], [1, 1])
    labels = mixture.read_labels()
    assert labels.index.tolist() == mixture.subjects["subject"].tolist()
    assert labels["site"].fillna("").tolist() == ["", "3", "north", ""]
    assert labels["only"].fillna(0).tolist() == [0, 1, 0, 0]
    assert mixture.read_labels(per_segment=True)["ill"].fillna(0).tolist() == [0] * 7 + [1]


def test_subject_in_two_members_forms_one_group(tmp_path):
    mixture = Mixture(tmp_path, simulate_pair(tmp_path, seeds=(0, 0)), [1, 1])
    duplicates = DuplicateSubjects.from_dataset(mixture)
    assert duplicates.group_id.tolist() == [0, 1, 0, 1]
    assert duplicates.get_warnings() == []


COMMANDS_FOR_ONE_DATASET = {
    "label": lambda run, data, out: wfm_jax.label(data, pd.DataFrame({"subject": ["a"], "y": 1})),
    "mix": lambda run, data, out: wfm_jax.mix([data], out),
    "embed": lambda run, data, out: wfm_jax.embed(run, data, out.with_suffix(".parquet")),
    "probe": lambda run, data, out: wfm_jax.probe(run, data=data, target="age"),
    "finetune": lambda run, data, out: wfm_jax.finetune(run, data, "age", out),
    "impute": lambda run, data, out: wfm_jax.impute(run, data=data),
    "risk": lambda run, data, out: wfm_jax.risk(run, data=data, outcomes=pd.DataFrame()),
    "outcomes": lambda run, data, out: wfm_jax.outcomes("a", "b", "c", out, data=data),
    "as_data_source": lambda run, data, out: wfm_jax.as_data_source(data),
}


@pytest.mark.parametrize("command", COMMANDS_FOR_ONE_DATASET)
def test_command_for_one_dataset_rejects_a_mixture(
    command, mixture, small_dataset, trained_run, tmp_path
):
    with pytest.raises(InputError, match="is a mixture, but a single dataset is required") as error:
        COMMANDS_FOR_ONE_DATASET[command](trained_run, mixture.path, tmp_path / "out")
    assert str(small_dataset.path) in str(error.value)
    assert not list(tmp_path.iterdir())


def test_changed_member_raises(tmp_path):
    first, second = simulate_pair(tmp_path, seeds=(0, 1))
    wfm_jax.mix([first.path], tmp_path / "mixture")
    shutil.rmtree(first.path)
    second.path.rename(first.path)
    with pytest.raises(InputError, match="has changed since"):
        open_segment_source(tmp_path / "mixture")


@pytest.mark.parametrize("weights", ["1", "1,2,3", "1,x", "1,0"])
def test_invalid_weights_raise(small_dataset, tmp_path, weights):
    with pytest.raises(InputError, match="--weights"):
        wfm_jax.mix([small_dataset.path] * 2, tmp_path / "mixture", weights=weights)
