"""Shortcuts that prepare, train and interrupt the tiny `lsm2` run."""

import signal
from unittest import mock

import pytest

import wfm_jax
from tests.helpers import TINY_SETTINGS
from wfm_jax.core.errors import PreemptedError
from wfm_jax.data.dataset import Dataset
from wfm_jax.recipes import load_training_config
from wfm_jax.training.setup import prepare_training
from wfm_jax.training.storage.metrics import MetricsLog


def prepare_tiny_run(dataset_path, overrides=None, mesh=None):
    """Return the `TrainingSetup` of `lsm2` with `TINY_SETTINGS`, and then `overrides`."""
    config = load_training_config("lsm2", TINY_SETTINGS).apply_overrides(overrides)
    return prepare_training(config, Dataset(dataset_path), mesh)


def pretrain_tiny_run(dataset_path, run_directory, overrides=None, **options):
    """Train or resume `lsm2` with `TINY_SETTINGS` and `overrides`, and return its last record."""
    settings = TINY_SETTINGS | (overrides or {})
    return wfm_jax.pretrain("lsm2", dataset_path, run_directory, set=settings, **options)


def pretrain_until_sigterm(dataset_path, run_directory, signal_step, overrides=None):
    """Train the tiny run, raise SIGTERM once `signal_step` is logged, and assert that it stops."""
    add_record = MetricsLog.add_record

    def add_record_and_signal(log, record):
        add_record(log, record)
        if record["step"] == signal_step:
            signal.raise_signal(signal.SIGTERM)

    with (
        mock.patch.object(MetricsLog, "add_record", add_record_and_signal),
        pytest.raises(PreemptedError),
    ):
        pretrain_tiny_run(dataset_path, run_directory, overrides)
