"""What `prepare_training` derives from a dataset: normalization, buckets and the run's length."""

import numpy as np
import pytest

from tests.training.helpers import prepare_tiny_run
from wfm_jax.training.input_pipeline import iterate_batches
from wfm_jax.training.metadata import compute_metadata


def test_runs_of_a_study_share_normalization_validation_and_buckets(simulated_dataset):
    full = prepare_tiny_run(simulated_dataset)
    subset = prepare_tiny_run(simulated_dataset, {"seed": 3, "data.people": 5, "data.hours": 24})
    assert subset.inputs == full.inputs
    assert subset.packer.bucket_sizes == full.packer.bucket_sizes
    np.testing.assert_array_equal(subset.validation_indices, full.validation_indices)

    validation_digest = compute_metadata(full).validation
    assert compute_metadata(subset).validation == validation_digest
    smaller_patches = prepare_tiny_run(simulated_dataset, {"model.patch": 30})
    assert compute_metadata(smaller_patches).validation != validation_digest


def test_normalization_is_fitted_on_training_subjects_only(simulated_dataset):
    setup = prepare_tiny_run(simulated_dataset)
    dataset = setup.dataset
    subject_indices = dataset.get_subject_indices(np.arange(len(dataset)))
    segment_indices = np.flatnonzero(np.isin(subject_indices, setup.split.training))
    heart_rate, steps = dataset.read_segments(segment_indices).astype(float).swapaxes(0, 1)
    log_steps = np.log1p(steps)

    normalization = setup.inputs.normalisation
    assert normalization.log == [False, True]
    assert normalization.mean == pytest.approx([np.nanmean(heart_rate), np.nanmean(log_steps)])
    assert normalization.sd == pytest.approx([np.nanstd(heart_rate), np.nanstd(log_steps)])


@pytest.mark.parametrize(("name", "budget"), [("tokens", 2e4), ("flops", 2e9), ("passes", 6)])
def test_budget_sets_the_number_of_steps(simulated_dataset, name, budget):
    setup = prepare_tiny_run(simulated_dataset, {f"train.{name}": budget})
    step_inputs = list(iterate_batches(setup, 0, setup.schedule.steps))
    row_count = sum(step_input.batch.subject.size for step_input in step_inputs)
    totals = {
        "tokens": sum(step_input.token_count for step_input in step_inputs),
        "flops": sum(step_input.flops for step_input in step_inputs),
        "passes": row_count / len(setup.data.train_segments),
    }
    assert totals[name] == pytest.approx(budget, rel=0.04)
