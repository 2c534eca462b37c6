"""The validation metrics."""

import numpy as np
import pytest

from tests.training.helpers import prepare_tiny_run
from wfm_jax.training.validation import compute_rankme, compute_validation_metrics


def test_validation_metrics_do_not_depend_on_the_batch_size(simulated_dataset):
    small_batch = prepare_tiny_run(simulated_dataset)
    large_batch = prepare_tiny_run(simulated_dataset, {"train.batch": 32})
    state = small_batch.functions.create_state(np.uint32(0))
    expected = compute_validation_metrics(large_batch, state)
    assert compute_validation_metrics(small_batch, state) == pytest.approx(expected, rel=1e-5)


def test_rankme_is_the_rank_if_singular_values_are_equal():
    assert compute_rankme(np.eye(7)) == pytest.approx(7)
    assert compute_rankme(np.outer(np.arange(1, 9), np.ones(5))) == pytest.approx(1)
