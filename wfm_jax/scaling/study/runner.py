"""The body of `wfm study`: plan, sweep, train, score and tabulate a grid of runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import pandas as pd

from wfm_jax.core.locking import check_output_directory, lock_directory
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path, to_path, write_atomic
from wfm_jax.core.schema import RunConfig
from wfm_jax.core.table_io import format_csv
from wfm_jax.data.mixture import open_segment_source
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.scaling.cluster.distributed import initialize_distributed
from wfm_jax.scaling.cluster.slurm import run_on_slurm
from wfm_jax.scaling.study.ablations import ScoredRun, compare_ablations
from wfm_jax.scaling.study.config import StudyConfig
from wfm_jax.scaling.study.execution import (
    check_runs_resumable,
    execute_run,
    get_final_status,
    list_unfinished_groups,
)
from wfm_jax.scaling.study.grid import GridPoint
from wfm_jax.scaling.study.lr_sweep import plan_sweep, run_sweep
from wfm_jax.scaling.study.planner import PlannedRun, estimate_study_cost, plan_runs
from wfm_jax.scaling.study.scoring import RunScorer, make_evaluations
from wfm_jax.training.devices.sharding import DATA_PARALLEL
from wfm_jax.training.resume import inherit_stored_defaults
from wfm_jax.training.storage.checkpoints import validate_checkpoint_path


def run_study(
    study_config: StudyConfig,
    base_config: RunConfig,
    dataset: SegmentSource,
    output_directory: Path,
    extra_eval: Sequence[str] = (),
    dry_run: bool = False,
    slurm_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train or resume every run of a study, score it, and write the study's tables.

    Args:
        study_config: The grid, probe targets and learning rates.
        base_config: The recipe's config with `study_config.set` applied.
        dataset: The training data.
        output_directory: The study's directory.
        extra_eval: Probe targets in addition to `study_config.eval`.
        dry_run: Only estimate the cost.
        slurm_options: The sbatch options for training on Slurm, or None to train in this process.

    Returns:
        The result of `wfm_jax.study`.
    """
    check_output_directory(output_directory, "study")
    validate_checkpoint_path(output_directory)
    sweep_directory = output_directory / "sweep"
    runs_directory = output_directory / "runs"
    eval_entries = [*study_config.eval, *extra_eval]
    scorer = RunScorer(make_evaluations(eval_entries, dataset.path))

    # All runs of a study, including any that are added to it, must share their class defaults.
    stored_runs = [*runs_directory.glob("*"), *sweep_directory.glob("*")]
    base_config = inherit_stored_defaults(base_config, *stored_runs)

    slurm = None
    if slurm_options is not None:
        slurm = _SlurmSubmitter(
            base_config, dataset.path, output_directory / "slurm", slurm_options
        )
        # The configured mesh describes the jobs' devices, which the submitting host lacks.
        base_config = base_config.model_copy(update={"mesh": DATA_PARALLEL})
    points = study_config.list_points()
    runs = plan_runs(base_config, points, dataset)
    holdouts = {run.setup.config.data.holdout for run in runs}
    scorer.check_enough_subjects(dataset.fingerprint, holdouts)
    trials = plan_sweep(base_config, runs, study_config.rates, scorer) if study_config.rates else []
    if dry_run:
        return estimate_study_cost(
            [replace(run, name=f"sweep/{run.name}") for run in trials] + runs
        )

    is_primary_host = jax.process_index() == 0
    with lock_directory(output_directory, "study", is_writer=is_primary_host) as write_manifest:
        if trials:
            check_runs_resumable(trials, sweep_directory)
        else:
            check_runs_resumable(runs, runs_directory)
        write_manifest({"design": study_config.to_json(), "data": str(dataset.path)})

        if slurm:
            slurm.train_runs(trials, sweep_directory)
        sweep_rows = run_sweep(trials, sweep_directory, scorer)
        learning_rates = {row["objective"]: row["lr"] for row in sweep_rows if row["chosen"]}
        if learning_rates:
            runs = plan_runs(base_config, points, dataset, learning_rates)
            check_runs_resumable(runs, runs_directory)
        _write_table(output_directory / "sweep.csv", sweep_rows)

        if slurm:
            slurm.train_runs(runs, runs_directory, eval_entries, learning_rates)
        table_path = output_directory / "runs.csv"
        rows, scored_runs = _train_and_score_runs(runs, runs_directory, scorer, table_path)
        comparisons = compare_ablations(scored_runs)
        _write_table(output_directory / "comparisons.csv", comparisons)
    return {"table": str(table_path), "runs": rows, "comparisons": comparisons}


def _train_and_score_runs(
    runs: Sequence[PlannedRun], runs_directory: Path, scorer: RunScorer, table_path: Path
) -> tuple[list[dict[str, Any]], list[ScoredRun]]:
    """Return every run's row and the finished runs' scores, updating `table_path` after each."""
    previous_rows = _read_rows_by_run(table_path)
    total_flops = sum(run.flops_to_spend for run in runs) or 1
    rows = []
    scored_runs = []
    for number, run in enumerate(runs, 1):
        cost = f"{run.flops_to_spend / total_flops:.0%} of the study's FLOPs"
        note = get_final_status(run, runs_directory) or cost
        logger.info(f"Run {number} of {len(runs)}: {run.name} ({note})")
        row = execute_run(run, runs_directory)
        if row["status"] == "finished":
            scores = scorer.score_run(runs_directory / run.name)
            for column, score in scores.items():
                row[column] = score["model"][0]
                row[f"{column}_untrained"] = score["untrained"][0]
            scored_runs.append(ScoredRun(run.point, row, scores))
        rows.append(row)
        # Later runs keep their previous rows, so that an interrupted rerun loses none.
        later_names = [later.name for later in runs[number:]]
        kept_rows = [previous_rows[name] for name in later_names if name in previous_rows]
        _write_table(table_path, rows + kept_rows)
    return rows, scored_runs


def _read_rows_by_run(table_path: Path) -> dict[str, dict[Any, Any]]:
    if not table_path.exists():
        return {}
    with table_path.open() as file:
        return {row["run"]: row for row in pd.read_csv(file).to_dict("records")}


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    """On the primary host, write `rows` to `path` as CSV, or delete `path` if there are none."""
    if jax.process_index() != 0:
        return
    if rows:
        write_atomic(path, format_csv(pd.DataFrame(rows)))
    else:
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class _SlurmSubmitter:
    """Trains runs as Slurm jobs, after which this process finds them finished and scored."""

    base_config: RunConfig
    dataset_path: Path
    log_directory: Path
    options: Mapping[str, Any]

    def train_runs(
        self,
        runs: Sequence[PlannedRun],
        runs_directory: Path,
        eval_entries: Sequence[str] = (),
        learning_rates: Mapping[str, float] | None = None,
    ) -> None:
        """Submit one job per unfinished group of `runs`, and wait for all of them."""
        tasks = [
            partial(
                _train_run_group,
                points,
                self.base_config,
                str(self.dataset_path),
                str(runs_directory),
                eval_entries,
                learning_rates,
            )
            for points in list_unfinished_groups(runs, runs_directory)
        ]
        run_on_slurm(tasks, self.log_directory, self.options)
        # Each job imported the user's code itself, possibly after an edit.
        check_runs_resumable(runs, runs_directory)


def _train_run_group(
    points: Sequence[GridPoint],
    base_config: RunConfig,
    dataset_path: str,
    runs_path: str,
    eval_entries: Sequence[str],
    learning_rates: Mapping[str, float] | None,
) -> None:
    """Train and score a parent run and its branches. This is the entry point of a Slurm job."""
    if int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        initialize_distributed(detect_cluster=True)
    dataset = open_segment_source(dataset_path)
    runs_directory = to_path(runs_path)
    scorer = RunScorer(make_evaluations(eval_entries, dataset.path))
    for run in plan_runs(base_config, points, dataset, learning_rates):
        if execute_run(run, runs_directory)["status"] == "finished":
            scorer.score_run(runs_directory / run.name)
