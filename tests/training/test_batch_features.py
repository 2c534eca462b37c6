"""A `BatchFeature` that custom_feature.py defines, with no change to the package."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import get_state_digest
from tests.training.helpers import prepare_tiny_run, pretrain_tiny_run
from wfm_jax import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.training.input_pipeline import iterate_batches
from wfm_jax.training.run import Run

OVERRIDES = {"objective": f"{Path(__file__).with_name('custom_feature.py')}:CovariateRegression"}


def compute_covariates(subject_indices):
    """Return [..., 2] covariates that differ between all subjects, and are exact in float32."""
    return np.stack([subject_indices / 64, 1 - subject_indices / 32], axis=-1)


def write_table(table):
    Path("covariates.json").write_text(json.dumps(table))


@pytest.fixture
def table(simulated_dataset, tmp_path, monkeypatch):
    """The covariates by subject id. They are in the working directory, in reverse order."""
    monkeypatch.chdir(tmp_path)
    subject_ids = Dataset(simulated_dataset).subjects["subject"].tolist()
    covariates = compute_covariates(np.arange(len(subject_ids))).tolist()
    table = dict(zip(subject_ids[::-1], covariates[::-1], strict=True))
    write_table(table)
    return table


@pytest.mark.parametrize("microbatch_count", [1, 2])
def test_feature_is_aligned_with_the_rows_of_each_batch(simulated_dataset, table, microbatch_count):
    setup = prepare_tiny_run(simulated_dataset, OVERRIDES | {"train.accumulate": microbatch_count})
    leading_shape = (microbatch_count, 8 // microbatch_count)
    dataset = Dataset(simulated_dataset)
    for step in range(3):
        host_batch = setup.load_host_batch(step)
        batch = jax.device_get(setup.packer.pack_batch(host_batch, host_batch.token_counts))
        feature = batch.features["covariates"]
        assert feature["values"].shape == (*leading_shape, 2)
        np.testing.assert_array_equal(feature["values"], compute_covariates(batch.subject))

        stored = dataset.read_segments(feature["segment_index"].ravel())
        expected = setup.inputs.normalisation.normalize_values(stored)
        np.testing.assert_array_equal(batch.values, expected.reshape(*leading_shape, 2, -1))


def test_validate_refuses_before_anything_is_written(simulated_dataset, table, tmp_path):
    subject_id, _ = table.popitem()
    write_table(table)
    with pytest.raises(InputError, match=f"no covariates for the subject {subject_id}"):
        pretrain_tiny_run(simulated_dataset, tmp_path / "run", OVERRIDES)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_objective_receives_the_feature_of_each_row(simulated_dataset, table):
    setup = prepare_tiny_run(simulated_dataset, OVERRIDES | {"train.accumulate": 2})
    dataset = Dataset(simulated_dataset)
    state = setup.functions.create_state(np.uint32(0))
    for step, step_input in enumerate(iterate_batches(setup, 0, 3)):
        outputs = jax.device_get(setup.functions.eval_step(state, step_input.batch))
        segment_indices = setup.sample_batch_indices(step).segment_indices
        covariates = compute_covariates(dataset.get_subject_indices(segment_indices))
        observed_counts = np.isfinite(dataset.read_segments(segment_indices)).sum((1, 2))
        np.testing.assert_array_equal(outputs["segment_index"], segment_indices)
        np.testing.assert_array_equal(outputs["covariates"], covariates)
        np.testing.assert_array_equal(outputs["observed_count"], observed_counts)

        expected_loss = np.mean(np.square(outputs["prediction"] - covariates))
        assert float(setup.functions.compute_loss(outputs)) == pytest.approx(expected_loss, 1e-5)


@pytest.mark.long
def test_run_resumes_exactly_unless_the_feature_digest_changes(simulated_dataset, table, tmp_path):
    run = tmp_path / "run"
    pretrain_tiny_run(simulated_dataset, run, OVERRIDES)
    expected_digest = get_state_digest(run)
    shutil.rmtree(run / "checkpoints/20")

    write_table(table | {next(iter(table)): [9.0, 9.0]})
    with pytest.raises(InputError, match=r"starting weights and labels[^:]*: \w+ -> \w+\nUndo"):
        pretrain_tiny_run(simulated_dataset, run, OVERRIDES)

    write_table(table)
    assert pretrain_tiny_run(simulated_dataset, run, OVERRIDES)["step"] == 20
    assert get_state_digest(run) == expected_digest

    Path("covariates.json").unlink()  # Opening a run needs only the feature's shape.
    assert Run(run).load_variables()["params"]["head"]["kernel"].shape[-1] == 2
