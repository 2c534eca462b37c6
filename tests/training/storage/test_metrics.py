"""The metrics log, the trackers that copy it, and the profiler."""

import sys
from unittest import mock

import pytest

from tests.helpers import get_state_digest
from tests.training.helpers import pretrain_tiny_run
from wfm_jax import InputError
from wfm_jax.training.devices.accelerators import ACCELERATORS, Accelerator
from wfm_jax.training.storage.metrics import read_metrics


def test_log_has_the_documented_steps_and_metrics(trained_run):
    records = read_metrics(trained_run)
    assert [record["step"] for record in records] == list(range(2, 21, 2))
    for record in records:
        assert {"loss", "examples_per_s", "flops", "input_wait"} <= record.keys()

    val_losses = {record["step"]: record["val_loss"] for record in records if "val_loss" in record}
    assert list(val_losses) == [10, 20]
    assert val_losses[20] < val_losses[10]


def test_mfu_is_logged_if_the_peak_flops_are_known(simulated_dataset, tmp_path, monkeypatch):
    peak_flops = 1e12
    monkeypatch.setitem(ACCELERATORS, "test", Accelerator("cpu", ("cpu",), peak_flops, 1, 1))
    pretrain_tiny_run(simulated_dataset, tmp_path)
    record = read_metrics(tmp_path)[0]
    flops_per_second = record["flops"] / record["examples"] * record["examples_per_s"]
    assert record["mfu"] == pytest.approx(flops_per_second / peak_flops)


def test_profiler_and_tensorboard_write_files_and_do_not_change_the_result(
    simulated_dataset, trained_run, tmp_path
):
    pretrain_tiny_run(simulated_dataset, tmp_path, {"train.trackers": "tensorboard"}, profile=True)
    assert list((tmp_path / "profile").rglob("*.xplane.pb"))
    event_file = next((tmp_path / "tensorboard").iterdir())
    assert b"val_loss" in event_file.read_bytes()
    assert get_state_digest(tmp_path) == get_state_digest(trained_run)


def test_wandb_is_optional_and_receives_every_record(simulated_dataset, tmp_path, monkeypatch):
    overrides = {"train.trackers": "wandb"}
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install 'wandb>="):
        pretrain_tiny_run(simulated_dataset, tmp_path, overrides)

    wandb = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    pretrain_tiny_run(simulated_dataset, tmp_path, overrides)
    logged_records = [call.args[0] for call in wandb.init().log.call_args_list]
    assert logged_records == read_metrics(tmp_path)
