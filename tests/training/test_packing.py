"""Packing the tokens of a batch into buckets."""

import numpy as np

from tests.training.helpers import prepare_tiny_run
from wfm_jax.training.input_pipeline import iterate_batches


def test_each_observed_token_is_packed_once_even_if_a_bucket_overflows(simulated_dataset):
    setup = prepare_tiny_run(simulated_dataset)
    setup.packer.bucket_sizes.insert(0, {"visible": 110, "scored": 170})  # Fits only some steps.
    packed_lengths = set()
    for step_input in iterate_batches(setup, 0, 20):
        # The one pack has 8 rows, each with 48 patches of 60 samples.
        patches = np.asarray(step_input.batch.values)[0].reshape(8, 48, 60)
        observed = np.isfinite(patches).mean(-1) >= 0.5
        occurrences = np.zeros(observed.shape, int)
        for tokens in step_input.batch.tokens.values():
            valid_mask = np.asarray(tokens.valid_mask)
            rows = np.asarray(tokens.row)[valid_mask]
            positions = np.asarray(tokens.position)[valid_mask]
            np.add.at(occurrences, (rows, positions), 1)
        np.testing.assert_array_equal(occurrences, observed)
        assert step_input.token_count == observed.sum()
        packed_lengths.add(step_input.batch.tokens["visible"].row.size)
    assert len(packed_lengths) > 1
