"""Training of a single planned run, its status, and its row of `runs.csv`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices

from wfm_jax.core.errors import DivergenceError
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path, write_atomic
from wfm_jax.scaling.study.grid import GridPoint
from wfm_jax.scaling.study.planner import PlannedRun
from wfm_jax.training.early_stopping import find_best_step
from wfm_jax.training.resume import check_resume_compatible, get_resume_signature, is_finished
from wfm_jax.training.storage.checkpoints import list_saved_steps
from wfm_jax.training.storage.metrics import read_metrics
from wfm_jax.training.trainer import train_run

type FinalStatus = Literal["finished", "diverged"]

_DIVERGED_FILE = "diverged.json"


def check_runs_resumable(runs: Sequence[PlannedRun], runs_directory: Path) -> None:
    """Raise InputError if any of `runs` conflicts with its checkpoint in `runs_directory`."""
    for run in runs:
        directory = runs_directory / run.name
        if saved_steps := list_saved_steps(directory):
            check_resume_compatible(directory, run.manifest, saved_steps[-1])


def get_final_status(run: PlannedRun, runs_directory: Path) -> FinalStatus | None:
    """Return how `run` ended in `runs_directory`, or None if it still has steps to train."""
    directory = runs_directory / run.name
    marker = directory / _DIVERGED_FILE
    if marker.exists() and marker.read_text() == _format_run_signature(run):
        return "diverged"
    last_saved_step = max(list_saved_steps(directory), default=0)
    records = [record for record in read_metrics(directory) if record["step"] <= last_saved_step]
    return "finished" if is_finished(run.manifest, records) else None


def list_unfinished_groups(
    runs: Sequence[PlannedRun], runs_directory: Path
) -> list[list[GridPoint]]:
    """Return the grid points of each group of `runs` that is unfinished in `runs_directory`.

    A group is a parent run and its branches.
    """
    groups = defaultdict(list)
    for run in runs:
        groups[run.group_name].append(run)
    return [
        [run.point for run in group]
        for group in groups.values()
        if not all(get_final_status(run, runs_directory) for run in group)
    ]


def execute_run(run: PlannedRun, runs_directory: Path) -> dict[str, Any]:
    """Train `run` in `runs_directory` unless it has ended, and return its row of `runs.csv`.

    Divergence is recorded instead of raised, so that the rest of the grid is trained.
    """
    directory = runs_directory / run.name
    if status := get_final_status(run, runs_directory):
        return _make_row(run, directory, status)
    parent_directory = _find_parent_directory(run, runs_directory)
    try:
        train_run(run.setup, directory, parent_directory, tuple(run.branch_steps))
        status = "finished"
    except DivergenceError as error:
        logger.info(f"{run.name} diverged. {error}")
        status = "diverged"
        if jax.process_index() == 0:
            write_atomic(directory / _DIVERGED_FILE, _format_run_signature(run))
    sync_global_devices("the run is written")
    return _make_row(run, directory, status)


def _find_parent_directory(run: PlannedRun, runs_directory: Path) -> Path | None:
    """Return the directory to branch from, or None to train `run` from its initialization.

    A parent may have no early enough checkpoint if it diverged, or was trained before `run` was
    added to the grid.
    """
    if run.parent is None:
        return None
    directory = runs_directory / run.parent.name
    has_checkpoint = any(step <= run.start_step for step in list_saved_steps(directory))
    return directory if has_checkpoint else None


def _format_run_signature(run: PlannedRun) -> str:
    """Return all that determines the result of `run`, so that a change invalidates a divergence."""
    signature = get_resume_signature(run.manifest)
    return json.dumps([signature, run.manifest.steps, run.manifest.config.train.cooldown])


def _make_row(run: PlannedRun, directory: Path, status: FinalStatus) -> dict[str, Any]:
    config = run.setup.config
    metadata = run.manifest.metadata
    assert metadata.segments is not None
    records = read_metrics(directory)
    record = records[-1] if records else {"step": 0, "examples": 0, "tokens": 0, "flops": 0}
    if config.train.patience:  # with early stopping, the run's weights are its best step's
        best_step = find_best_step(records)
        record = next((entry for entry in records if entry["step"] == best_step), record)
    final_metrics = record if status == "finished" else {}
    axis_cells = {
        key: json.dumps(value) if isinstance(value, list | tuple) else value
        for key, value in run.point.items()
        if key not in ("objective", "seed")
    }
    return {
        "run": run.name,
        "status": status,
        "objective": config.objective,
        "seed": config.seed,
        **axis_cells,
        "params": metadata.params,
        "encoder_params": metadata.encoder_params,
        "people": metadata.people,
        "hours_per_person": metadata.hours_per_person,
        "validation_people": len(run.setup.split.validation),
        "passes": record["examples"] / metadata.segments,
        "steps": record["step"],
        "tokens": record["tokens"],
        "unique_tokens": metadata.unique_tokens,
        "flops": record["flops"],
        "lr": config.train.lr,
        "loss": final_metrics.get("val_loss", np.nan),
        "rankme": final_metrics.get("rankme", np.nan),
        "loss_compares": metadata.loss_compares,
        # The prefix stops a spreadsheet from parsing the digest as a number and rounding it.
        "validation": f"v{metadata.validation}",
        "trunk": run.group_name,
        "simulated": run.manifest.dataset.simulated,
    }
