"""Settings, data builders and process helpers that several test packages use."""

import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import wfm_jax
from wfm_jax.cli.main import main
from wfm_jax.data.simulation import minute_simulator
from wfm_jax.training.storage.metrics import read_metrics

# Most tests use these array shapes, so that their training step compiles once.
TINY_SETTINGS = {
    "model.size": "5xs",
    "model.patch": 60,
    "train.batch": 8,
    "train.steps": 20,
    "train.warmup": 4,
    "train.log_every": 2,
    "train.save_every": 5,
    "train.eval_every": 10,
}

CENTERED_OBJECTIVE = f"{Path(__file__).parent}/training/batch_norm_objective.py:Centered"

_TIMING_METRICS = ("examples_per_s", "input_wait")


def to_set_flags(settings):
    """Return `settings` as command-line arguments: `--set KEY=VALUE` for each."""
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def run_cli(capsys, *arguments):
    """Run a `wfm` command in this process, assert that it succeeds, and return its JSON result."""
    capsys.readouterr()
    exit_status = main([*map(str, arguments), "--json"])
    stdout, stderr = capsys.readouterr()
    assert exit_status == 0, stderr
    return json.loads(stdout)


def start_cli_process(*arguments, **options):
    """Start a `wfm` command in a subprocess, passing `options` to `subprocess.Popen`."""
    return subprocess.Popen([sys.executable, "-m", "wfm_jax", *map(str, arguments)], **options)


def wait_until(condition, *processes, timeout=240):
    """Poll `condition`. Fail if one of `processes` exits first, or after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        assert all(process.poll() is None for process in processes), "A process exited early."
        time.sleep(0.002)


def compute_relative_error(tree, reference):
    """Return the norm of `tree - reference` over all leaves, divided by that of `reference`."""
    actual = _flatten_tree(tree)
    expected = _flatten_tree(reference)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def _flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


def get_state_digest(run):
    """Return the digest of the training state in the latest checkpoint of `run`."""
    return wfm_jax.inspect(run)["state_digest"]


def read_metric_history(run):
    """Return the metric records of `run`, without the timings, which differ between runs."""
    return [
        {name: value for name, value in record.items() if name not in _TIMING_METRICS}
        for record in read_metrics(run)
    ]


def make_minute_table(subjects=("007", "008"), minutes=1800, seed=0, start="2024-03-12"):
    """Return random heart rates and steps, with a row for each subject and minute."""
    rng = np.random.default_rng(seed)
    tables = [
        pd.DataFrame(
            {
                "subject": subject,
                "time": pd.date_range(start, periods=minutes, freq="min"),
                "heart_rate": rng.normal(70, 9, minutes).round(1),
                "steps": rng.poisson(20, minutes),
            }
        )
        for subject in subjects
    ]
    return pd.concat(tables, ignore_index=True)


def make_raw_table(subject_count, rename=str, seed=0):
    """Return the samples of `simulated_dataset` as a table, with `rename` applied to subject ids.

    The channels are in reverse order, so that code which relies on their position fails.
    """
    traits = minute_simulator.simulate_traits(subject_count, seed)
    times = pd.date_range("2024-01-01", periods=3 * 1440, freq="min")
    tables = []
    for recording in minute_simulator.simulate_recordings(traits, 3, 2, 0.3):
        columns = {channel.name: channel.values for channel in recording.channels[::-1]}
        tables.append(pd.DataFrame({"subject": rename(recording.subject), "time": times} | columns))
    return pd.concat(tables)


def evaluate_true_law(params, tokens, alpha=0.3, beta=0.28):
    """Return the noise-free loss of the scaling law that `make_run_table` samples."""
    return 0.5 + 20 / params**alpha + 80 / tokens**beta


def make_run_table(sizes=6, lengths=5, noise=0.01, seed=0):
    """Return a grid of `sizes` by `lengths` runs whose losses have log-normal `noise`."""
    params, tokens = np.meshgrid(np.geomspace(1e5, 1e8, sizes), np.geomspace(1e7, 1e10, lengths))
    params = params.ravel()
    tokens = tokens.ravel()
    noise_factors = np.exp(np.random.default_rng(seed).normal(0, noise, len(params)))
    losses = evaluate_true_law(params, tokens) * noise_factors
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": losses})


DELETED = object()
"""The value with which `edit_json` removes a key."""


def edit_json(document, dotted_key, value):
    """Set `dotted_key` of `document` to `value`, in place. A numeric part is a list index."""
    *parents, key = [int(part) if part.isdigit() else part for part in dotted_key.split(".")]
    section = document
    for parent in parents:
        section = section[parent]
    if value is DELETED:
        del section[key]
    else:
        section[key] = value
