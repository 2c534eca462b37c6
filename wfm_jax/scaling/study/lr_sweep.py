"""The learning-rate sweep of a study, run at the smallest size. muP transfers its result."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from wfm_jax.core.errors import DivergenceError, InputError
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.scaling.study.execution import execute_run
from wfm_jax.scaling.study.planner import PlannedRun, plan_runs
from wfm_jax.scaling.study.scoring import RunScorer


def plan_sweep(
    base_config: RunConfig,
    runs: Sequence[PlannedRun],
    learning_rates: Sequence[float | str],
    scorer: RunScorer,
) -> list[PlannedRun]:
    """Plan the trials: per objective, the smallest model's run of median length at each rate.

    Args:
        base_config: The config that the grid points override.
        runs: The planned runs of the study.
        learning_rates: The values of `train.lr` to try.
        scorer: The study's probes.

    Returns:
        The trials, in execution order.

    Raises:
        InputError: If an objective's loss is not comparable between runs and there is no probe.
    """
    runs_by_objective = defaultdict(list)
    for run in runs:
        runs_by_objective[run.setup.config.objective].append(run)
    points = []
    for objective, objective_runs in runs_by_objective.items():
        proxy = _select_proxy_run(objective_runs)
        if not proxy.setup.objective.loss_compares and not scorer.evaluations:
            raise InputError(
                f"The {objective} loss is not comparable between runs, so it cannot select one of "
                "`rates`. Add a probe target with --eval."
            )
        points += [proxy.point | {"train.lr": value} for value in learning_rates]
    return plan_runs(base_config, points, runs[0].setup.dataset)


def _select_proxy_run(runs: Sequence[PlannedRun]) -> PlannedRun:
    """Return the run of median length among those of `runs` with the fewest parameters."""
    min_params = min(run.manifest.metadata.params for run in runs)
    smallest = [run for run in runs if run.manifest.metadata.params == min_params]
    smallest.sort(key=lambda run: run.setup.schedule.steps)
    return smallest[(len(smallest) - 1) // 2]


def run_sweep(
    trials: Sequence[PlannedRun], sweep_directory: Path, scorer: RunScorer
) -> list[dict[str, Any]]:
    """Train the trials, and select the best learning rate of each objective.

    Args:
        trials: The result of `plan_sweep`.
        sweep_directory: The parent of the trials' run directories.
        scorer: Scores the trials whose validation loss is not comparable between runs. No held-out
            subject takes part in the selection.

    Returns:
        The rows of `sweep.csv`, in which `chosen` marks the lowest `criterion` of each objective.

    Raises:
        DivergenceError: If all trials of an objective diverged.
    """
    rows = []
    rows_by_objective = defaultdict(list)
    for number, trial in enumerate(trials, 1):
        logger.info(f"Learning-rate trial {number} of {len(trials)}: {trial.name}")
        row = execute_run(trial, sweep_directory)
        if row["status"] == "finished" and not row["loss_compares"]:
            criterion = scorer.compute_selection_criterion(sweep_directory / trial.name)
        else:
            criterion = row["loss"]
        row |= {"criterion": criterion, "chosen": False}
        rows.append(row)
        rows_by_objective[row["objective"]].append(row)
    for objective, objective_rows in rows_by_objective.items():
        _mark_best_trial(objective, objective_rows)
    return rows


def _mark_best_trial(objective: str, rows: list[dict[str, Any]]) -> None:
    if all(row["status"] == "diverged" for row in rows):
        raise DivergenceError(f"{objective} diverged at every learning rate. Decrease `rates`.")
    best = rows[int(np.nanargmin([row["criterion"] for row in rows]))]
    best["chosen"] = True
    message = f"The best learning rate for {objective} is {best['lr']:g}."
    learning_rates = [row["lr"] for row in rows]
    if best["lr"] in (min(learning_rates), max(learning_rates)):
        message += " It is at an end of the swept range: extend `rates`."
    logger.info(message)
