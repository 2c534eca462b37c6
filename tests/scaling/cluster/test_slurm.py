import os
import pickle
import subprocess
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import wfm_jax
from tests.helpers import (
    TINY_SETTINGS,
    get_state_digest,
    read_metric_history,
    start_cli_process,
    wait_until,
)
from wfm_jax.scaling.study import runner


def test_each_unfinished_group_of_runs_is_one_job(simulated_dataset, tmp_path, monkeypatch):
    job_counts = []

    def run_in_this_process(tasks, log_directory, options):
        assert str(log_directory) == str(tmp_path / "slurm")
        assert options == {"partition": "gpu"}
        job_counts.append(len(tasks))
        for task in tasks:
            pickle.loads(pickle.dumps(task))()

    monkeypatch.setattr(runner, "run_on_slurm", run_in_this_process)
    grid = {"seed": [0, 1], "train.steps": [10, 20]}
    config = {"recipe": "lsm2", "set": TINY_SETTINGS, "grid": grid, "rates": [0.01]}
    for _ in range(2):
        result = wfm_jax.study(
            config, simulated_dataset, tmp_path, executor="slurm", slurm={"partition": "gpu"}
        )
        assert [(row["status"], row["lr"]) for row in result["runs"]] == [("finished", 0.01)] * 4
    assert job_counts == [1, 2, 0, 0]  # the sweep and the runs, before and after they finish


@pytest.mark.slow
@pytest.mark.skipif("WFM_LOCAL_SLURM" not in os.environ, reason="run under tools/local-slurm")
def test_study_on_slurm_survives_a_requeue_and_a_time_limit(simulated_dataset, tmp_path):
    config = {
        "recipe": "lsm2",
        "set": TINY_SETTINGS | {"train.save_every": 1000, "train.eval_every": 1000},
        "grid": {"seed": [0, 1], "train.steps": [200, 1500]},
        "eval": ["age"],
    }
    config_path = tmp_path / "study.py"
    config_path.write_text(f"def get_config():\n    return {config!r}\n")
    directory = tmp_path / "on slurm"
    flags = ["--data", simulated_dataset, "--out", directory, "--executor", "slurm"]
    process = start_cli_process("study", config_path, *flags)
    try:
        for seed, command in enumerate((["scontrol", "requeue"], ["scancel", "--signal=USR2"])):
            run_directory = directory / f"runs/seed={seed},steps=1500"
            wait_until(partial(read_metric_history, run_directory), process, timeout=400)
            array_id = next((directory / "slurm").glob("*_0_0_log.out")).name.partition("_")[0]
            subprocess.run([*command, f"{array_id}_{seed}"], check=True)
        assert process.wait(600) == 0
    finally:
        process.kill()

    for log_path in (directory / "slurm").glob("*_log.err"):
        assert "Stopped and saved" in log_path.read_text()
        assert "Resuming" in log_path.read_text()
    local_directory = tmp_path / "local"
    wfm_jax.study(config, simulated_dataset, local_directory)
    pd.testing.assert_frame_equal(
        pd.read_csv(directory / "runs.csv"), pd.read_csv(local_directory / "runs.csv")
    )
    run_name = "runs/seed=0,steps=1500"
    assert get_state_digest(directory / run_name) == get_state_digest(local_directory / run_name)
    assert "by objective" in Path(wfm_jax.report(directory)["report"]).read_text()
