"""Multi-host training, with one process for each host and a coordinator on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from tests.helpers import (
    TINY_SETTINGS,
    compute_relative_error,
    read_metric_history,
    to_set_flags,
    wait_until,
)
from tests.training.host_worker import load_local_batches
from wfm_jax.core.paths import to_path
from wfm_jax.training.storage.checkpoints import list_saved_steps

# Gloo listens on the hostname's address, and these tests must not open a port to the network.
pytestmark = pytest.mark.skipif(
    not socket.gethostbyname(socket.gethostname()).startswith("127."),
    reason="the hostname does not resolve to loopback",
)

FSDP_SETTINGS = TINY_SETTINGS | {"train.steps": 60, "mesh.data": 1, "mesh.fsdp": -1}


@contextmanager
def start_hosts(host_count, *arguments, module="wfm_jax"):
    """Yield `host_count` connected processes of `python -m module`, and kill them on exit."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    cluster_flags = ["--coordinator", f"127.0.0.1:{free_port}", "--processes", host_count]
    command = [sys.executable, "-m", module, *map(str, [*arguments, *cluster_flags])]
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    processes = [
        subprocess.Popen([*command, "--process", str(index)], env=environment)
        for index in range(host_count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_hosts(host_count, *arguments, **options):
    """Run `start_hosts` to completion, and assert that every process succeeds."""
    with start_hosts(host_count, *arguments, **options) as processes:
        assert [process.wait(timeout=400) for process in processes] == [0] * host_count


def make_pretrain_arguments(dataset_path, run_directory):
    flags = to_set_flags(FSDP_SETTINGS)
    return ["pretrain", "lsm2", "--data", dataset_path, "--out", run_directory, *flags]


def assert_metrics_match(run, reference_run):
    actual = pd.DataFrame(read_metric_history(run))
    expected = pd.DataFrame(read_metric_history(reference_run))
    counters = ["step", "tokens", "flops"]
    assert actual[counters].equals(expected[counters])
    for name in ("loss", "val_loss"):
        actual_losses = actual[name].dropna().to_numpy()
        expected_losses = expected[name].dropna().to_numpy()
        assert compute_relative_error(actual_losses, expected_losses) < 1e-5


@pytest.fixture(scope="module")
def single_host_run(simulated_dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("single_host_run")
    wfm_jax.pretrain("lsm2", simulated_dataset, path, set=FSDP_SETTINGS)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("host_count", [2, 4])
def test_global_batches_and_masks_equal_those_of_one_host(simulated_dataset, tmp_path, host_count):
    run_hosts(host_count, simulated_dataset, tmp_path, module="tests.training.host_worker")
    local_batches = [np.load(tmp_path / f"{index}.npy") for index in range(host_count)]
    expected = load_local_batches(simulated_dataset)
    np.testing.assert_array_equal(np.concatenate(local_batches), expected)


@pytest.mark.parametrize(
    "resume_host_count",
    [pytest.param(1, marks=pytest.mark.long), pytest.param(4, marks=pytest.mark.slow)],
)
def test_sigterm_to_one_host_stops_all_and_another_host_count_resumes(
    simulated_dataset, single_host_run, tmp_path, resume_host_count
):
    arguments = make_pretrain_arguments(simulated_dataset, tmp_path)
    with start_hosts(2, *arguments) as processes:
        wait_until(lambda: len(read_metric_history(tmp_path)) > 5, *processes)
        processes[1].terminate()
        assert [process.wait(timeout=120) for process in processes] == [os.EX_TEMPFAIL] * 2

    if resume_host_count == 1:
        wfm_jax.pretrain("lsm2", simulated_dataset, tmp_path, set=FSDP_SETTINGS)
    else:
        run_hosts(resume_host_count, *arguments)
    assert_metrics_match(tmp_path, single_host_run)


@pytest.mark.slow
@pytest.mark.parametrize("killed_index", [0, 1])
def test_sigkill_to_one_host_fails_the_other_and_a_restart_resumes(
    simulated_dataset, single_host_run, tmp_path, killed_index
):
    arguments = make_pretrain_arguments(simulated_dataset, tmp_path)
    with start_hosts(2, *arguments) as processes:
        wait_until(lambda: list_saved_steps(to_path(tmp_path)), *processes)
        processes[killed_index].kill()
        assert processes[1 - killed_index].wait(timeout=60) != 0
    run_hosts(2, *arguments)
    assert_metrics_match(tmp_path, single_host_run)


@pytest.mark.slow
def test_study_with_probes_matches_one_host(simulated_dataset, tmp_path):
    grid = {"objective": ["masked", "contrastive"], "train.steps": [10, 20]}
    study = {"recipe": "lsm2", "set": TINY_SETTINGS, "grid": grid, "eval": ["age"]}
    study_path = tmp_path / "study.py"
    study_path.write_text(f"def get_config():\n    return {study!r}\n")

    run_hosts(2, "study", study_path, "--data", simulated_dataset, "--out", tmp_path / "two_hosts")
    wfm_jax.study(study, simulated_dataset, tmp_path / "one_host")
    actual = pd.read_csv(tmp_path / "two_hosts/runs.csv")
    expected = pd.read_csv(tmp_path / "one_host/runs.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3)


@pytest.mark.slow
def test_embeddings_match_one_host(simulated_dataset, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    run_hosts(2, "embed", run, simulated_dataset, "--out", tmp_path / "two_hosts.parquet")
    wfm_jax.embed(run, simulated_dataset, tmp_path / "one_host.parquet")
    actual = pd.read_parquet(tmp_path / "two_hosts.parquet")
    expected = pd.read_parquet(tmp_path / "one_host.parquet")
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
