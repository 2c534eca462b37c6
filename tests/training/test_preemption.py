"""A run whose process is killed or interrupted resumes to the result of an uninterrupted one."""

import os
import random
import signal
import time

import pytest

import wfm_jax
from tests.helpers import (
    TINY_SETTINGS,
    get_state_digest,
    read_metric_history,
    start_cli_process,
    to_set_flags,
    wait_until,
)
from wfm_jax.core.paths import to_path
from wfm_jax.training.storage.checkpoints import list_saved_steps

MAX_DELAY_SECONDS = {"startup": 1, "training": 0.1, "saving": 0.01}
"""For each phase of a run, the maximum random delay between its start and the SIGKILL."""

MANY_PHASES = ["startup"] * 3 + ["training", "saving"] * 8 + ["training"]
SIGKILL_CASES = [
    pytest.param("masked", ["training", "saving"], marks=pytest.mark.long, id="few"),
    pytest.param("masked", MANY_PHASES, marks=pytest.mark.slow, id="masked"),
    pytest.param("contrastive", MANY_PHASES, marks=pytest.mark.slow, id="contrastive"),
    pytest.param("jepa", MANY_PHASES, marks=pytest.mark.slow, id="jepa"),
]


def start_pretraining(dataset_path, run, settings):
    flags = to_set_flags(settings)
    return start_cli_process("pretrain", "lsm2", "--data", dataset_path, "--out", run, *flags)


def get_latest_saved_step(run):
    return max(list_saved_steps(run), default=0)


def has_partial_checkpoint(run):
    return any((run / "checkpoints").glob("*tmp*"))


def wait_for_phase(phase, process, run, start_step):
    """Wait until `process` is in `phase`. Except for `startup`, also for a new checkpoint."""
    if phase == "startup":
        wait_until((run / "run.json").exists, process)
        return
    wait_until(lambda: get_latest_saved_step(run) > start_step, process)
    if phase == "saving":
        wait_until(lambda: has_partial_checkpoint(run), process)


@pytest.mark.parametrize(("objective", "phases"), SIGKILL_CASES)
def test_run_resumes_exactly_after_sigkill(simulated_dataset, tmp_path, objective, phases):
    settings = TINY_SETTINGS | {"objective": objective, "train.steps": 20 * len(phases) + 20}
    reference_run = tmp_path / "reference"
    wfm_jax.pretrain("lsm2", simulated_dataset, reference_run, set=settings)

    run = to_path(tmp_path / "killed")
    rng = random.Random(0)
    interrupted_save_count = 0
    for phase in phases:
        start_step = get_latest_saved_step(run)
        with start_pretraining(simulated_dataset, run, settings) as process:
            try:
                wait_for_phase(phase, process, run, start_step)
                time.sleep(rng.uniform(0, MAX_DELAY_SECONDS[phase]))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        interrupted_save_count += has_partial_checkpoint(run)
    assert interrupted_save_count >= len(phases) // 4

    wfm_jax.pretrain("lsm2", simulated_dataset, run, set=settings)
    assert get_state_digest(run) == get_state_digest(reference_run)
    assert read_metric_history(run) == read_metric_history(reference_run)


def test_sigint_saves_and_the_same_command_resumes(simulated_dataset, tmp_path):
    settings = TINY_SETTINGS | {"train.steps": 300, "train.save_every": 1000}
    run = to_path(tmp_path / "interrupted")
    with start_pretraining(simulated_dataset, run, settings) as process:
        wait_until(lambda: read_metric_history(run), process)
        process.send_signal(signal.SIGINT)
    assert process.returncode == os.EX_TEMPFAIL
    assert 0 < get_latest_saved_step(run) < 300

    reference_run = tmp_path / "reference"
    wfm_jax.pretrain("lsm2", simulated_dataset, run, set=settings)
    wfm_jax.pretrain("lsm2", simulated_dataset, reference_run, set=settings)
    assert get_state_digest(run) == get_state_digest(reference_run)
