"""Subject splits and batch sampling."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wfm_jax.core.errors import InputError
from wfm_jax.data import samplers
from wfm_jax.data.samplers import SegmentSubset, sample_train_batch
from wfm_jax.data.splits import assign_folds, split_subjects


def make_subject_table(segment_counts):
    subject_ids = pd.Series([f"p{index}" for index in range(len(segment_counts))])
    return pd.DataFrame(
        {
            "subject": subject_ids,
            "rows": segment_counts,
            "first_row": np.cumsum(segment_counts) - segment_counts,
            "fold": assign_folds(subject_ids),
        }
    )


def make_full_subset(segment_counts):
    subjects = make_subject_table(segment_counts)
    return SegmentSubset.from_subjects(subjects, np.arange(len(subjects)))


def sample_steps(subset, batch_size, step_count, seed=0):
    """Return the segment indices of the first `step_count` batches, one row per step."""
    batches = [
        sample_train_batch(subset, "single", seed, batch_size, step) for step in range(step_count)
    ]
    return np.array([batch.segment_indices for batch in batches])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 40), st.integers(0, 5))
def test_each_epoch_visits_every_segment_once(segment_counts, batch_size, seed):
    size = sum(segment_counts)
    step_count = 2 * size // batch_size + 1
    indices = sample_steps(make_full_subset(segment_counts), batch_size, step_count, seed)
    for epoch in indices.ravel()[: 2 * size].reshape(2, -1):
        assert sorted(epoch) == list(range(size))


def test_large_subset_is_shuffled_in_blocks(monkeypatch):
    monkeypatch.setattr(samplers, "MAX_FULL_SHUFFLE_SEGMENTS", 1000)
    batch_size = 10
    indices = sample_steps(make_full_subset([100] * 64 + [5]), batch_size, 640)
    blocks = indices // samplers.BLOCK_SIZE
    assert np.array_equal(np.sort(indices.ravel()), np.arange(6400))
    assert len(set(blocks[0])) == batch_size
    assert len(set(blocks[: samplers.STEPS_PER_ROUND, 3])) == 4


@pytest.mark.parametrize("shuffle_limit", [10, 1000])
@given(st.sampled_from(["single", "pair"]), st.integers(0, 200), st.sampled_from([2, 3, 6]))
def test_host_batches_concatenate_to_the_global_batch(
    monkeypatch, shuffle_limit, sampler, step, host_count
):
    monkeypatch.setattr(samplers, "MAX_FULL_SHUFFLE_SEGMENTS", shuffle_limit)
    subset = make_full_subset([7] * 20)
    host_batches = [
        sample_train_batch(subset, sampler, 1, 12, step, example_indices)
        for example_indices in np.split(np.arange(12), host_count)
    ]
    assert np.array_equal(np.hstack(host_batches), sample_train_batch(subset, sampler, 1, 12, step))


def test_second_epoch_differs_from_first_epoch_of_next_seed():
    subset = make_full_subset([500])
    second_epoch = sample_steps(subset, 500, 2, seed=0)[1]
    next_seed = sample_steps(subset, 500, 1, seed=1)[0]
    assert (second_epoch == next_seed).mean() < 0.02


@given(st.lists(st.integers(1, 5), max_size=10), st.integers(0, 99))
def test_pair_is_two_segments_of_one_subject(segment_counts, step):
    segment_counts = [2, 3, *segment_counts]
    subject_indices = np.repeat(np.arange(len(segment_counts)), segment_counts)
    subset = make_full_subset(segment_counts).filter_for_sampler("pair")
    batch = sample_train_batch(subset, "pair", 0, 16, step)
    first, second = batch.segment_indices.reshape(-1, 2).T
    assert (subject_indices[first] == subject_indices[second]).all()
    assert (first != second).all()
    assert len(set(batch.random_keys)) == 32


def test_adding_subjects_keeps_existing_assignments():
    small = split_subjects(make_subject_table([1] * 300), 0, 0.1, "")
    large = split_subjects(make_subject_table([1] * 3000), 0, 0.1, "")
    for name in ("training", "validation", "held_out"):
        indices = getattr(large, name)
        assert np.array_equal(indices[indices < 300], getattr(small, name))
    assert sorted(np.concatenate(list(vars(large).values()))) == list(range(3000))
    assert len(large.held_out) == pytest.approx(600, rel=0.1)
    assert len(large.validation) == pytest.approx(240, rel=0.15)


def test_subsets_of_subjects_and_hours_are_nested():
    subjects = make_subject_table([4] * 50)
    training = split_subjects(subjects, 0, 0.1, "").training

    def sample_epoch(subject_count, max_segments):
        subset = SegmentSubset.from_subjects(subjects, training[:subject_count], max_segments)
        return set(sample_steps(subset, subject_count * max_segments, 1)[0])

    assert sample_epoch(5, 2) < sample_epoch(5, 4) < sample_epoch(20, 4)
    assert sample_epoch(5, 2) < sample_epoch(20, 2)


def test_split_with_too_few_subjects_raises():
    with pytest.raises(InputError, match="too few subjects"):
        split_subjects(make_subject_table([5] * 3), 0, 0.1, "dataset")
