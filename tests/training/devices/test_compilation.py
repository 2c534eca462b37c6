"""The persistent compilation cache, and the compiler options of each platform."""

import jax
import numpy as np
import pytest

from tests.training.helpers import prepare_tiny_run, pretrain_tiny_run
from wfm_jax.core.subprocesses import run_in_subprocess
from wfm_jax.training.devices import compilation


def record_monitoring_events(dataset_path, run_directory):
    """Train the tiny run, and return the names of the events that JAX emitted."""
    events = []
    jax.monitoring.register_event_listener(lambda event, **details: events.append(event))
    pretrain_tiny_run(dataset_path, run_directory)
    return [event.rpartition("/")[2] for event in events]


def lower_train_step(dataset_path, rate_rules):
    """Return the StableHLO of the train step under `rate_rules`, and its learning rates."""
    setup = prepare_tiny_run(dataset_path, {"train.rate_rules": rate_rules})
    host_batch = setup.load_host_batch(0)
    batch = setup.packer.pack_batch(host_batch, host_batch.token_counts)
    functions = setup.functions
    learning_rates = functions.get_learning_rates(1)
    lowered = functions.train_step.lower(functions.abstract_state, batch, learning_rates)
    return lowered.as_text(), learning_rates


def test_second_run_of_a_config_always_hits_the_cache(simulated_dataset, trained_run, tmp_path):
    events = run_in_subprocess(record_monitoring_events, simulated_dataset, tmp_path / "run")
    assert events.count("cache_hits") == events.count("compile_requests_use_cache") >= 3


def test_rate_rules_change_the_learning_rates_but_not_the_program(simulated_dataset):
    default_program, _ = lower_train_step(simulated_dataset, [])
    program, learning_rates = lower_train_step(simulated_dataset, ["^encoder/=0.25"])
    assert program == default_program
    assert np.unique(learning_rates).tolist() == [0.25, 1]


@pytest.mark.parametrize(("platform", "expected_count"), [("gpu", 2), ("cpu", 0)])
def test_gpu_matmuls_and_gradients_use_the_highest_precision(monkeypatch, platform, expected_count):
    monkeypatch.setattr(compilation, "get_platform", lambda mesh: platform)
    function = jax.value_and_grad(lambda x, y: (x @ y).sum())
    program = compilation.jit_for_platform(None, function).lower(np.eye(2), np.eye(2)).as_text()
    assert program.count("precision = [HIGHEST, HIGHEST]") == expected_count
