"""Execution of tasks as Slurm jobs that survive preemption and time limits."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from wfm_jax.core.errors import InputError, PreemptedError, WfmError, format_list
from wfm_jax.core.imports import import_extra
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path, is_remote
from wfm_jax.training import preemption

_DEFAULT_OPTIONS = {"job_name": "wfm", "time": 240, "signal_delay_s": 120}
_MAX_REQUEUES = 1000
_POLL_INTERVAL_SECONDS = 5
# Slurm and submitit expand these patterns in a log path, and have no common escape syntax.
_EXPANDED_PATH_PATTERN = re.compile(r"%[%\dAabJjNnrSstux]|[\\\n\r]")


@dataclass
class _RequeueableTask:
    """Runs `function`, and postpones a requeue until the trainer has saved a checkpoint."""

    function: Callable[[], Any]

    def __call__(self) -> None:
        # Slurm sends SIGUSR2 before the time limit, and submitit's handler requeues immediately.
        requeue_handler = signal.getsignal(signal.SIGUSR2)
        is_near_time_limit = False

        def request_stop(signal_number: int, frame: FrameType | None) -> None:
            nonlocal is_near_time_limit
            is_near_time_limit = True
            preemption.STOP_REQUESTED.set()

        signal.signal(signal.SIGUSR2, request_stop)
        try:
            self.function()
        except PreemptedError as error:
            logger.info(str(error))
            if is_near_time_limit and callable(requeue_handler):
                requeue_handler(signal.SIGUSR2, None)
            # Exiting writes no result file, so the submitter keeps waiting for a requeued job.
            sys.exit(error.exit_status)

    def checkpoint(self) -> Any:
        """Return the submission that submitit runs after a requeue: this task again."""
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(self)


def run_on_slurm(
    tasks: Sequence[Callable[[], Any]], log_directory: Path, options: Mapping[str, Any]
) -> None:
    """Submit a job array with one job per task, and wait until all have succeeded.

    Args:
        tasks: Picklable functions, each of which resumes its work when it is called again.
        log_directory: Holds the jobs' scripts and logs, on a file system that the nodes share.
        options: sbatch options, and submitit's `setup` and `teardown` commands.

    Raises:
        InputError: If `log_directory` or an option is invalid, or Slurm rejects the jobs.
        WfmError: If a job fails.
    """
    submitit = import_extra("submitit", "slurm")
    _check_log_directory(log_directory)
    options = dict(_normalize_option(key, value) for key, value in options.items())
    if not tasks:
        return
    try:
        executor = submitit.SlurmExecutor(os.fspath(log_directory), max_num_timeout=_MAX_REQUEUES)
        parameters = _DEFAULT_OPTIONS | options
        executor.update_parameters(**parameters, additional_parameters={"requeue": True})
        jobs = executor.submit_array([_RequeueableTask(task) for task in tasks])
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Slurm rejected the jobs: {error}") from None
    job_ids = [job.job_id for job in jobs]
    logger.info(f"Submitted {format_list(job_ids)}. Their logs are in {log_directory}.")

    array_id = job_ids[0].partition("_")[0]
    while _is_in_queue(array_id):
        time.sleep(_POLL_INTERVAL_SECONDS)
    for job in jobs:
        primary_task = job.task(0) if job.num_tasks > 1 else job
        if not primary_task.paths.result_pickle.exists() or primary_task.exception():
            raise WfmError(
                f"Job {job.job_id} failed: see {primary_task.paths.stderr}. Run the same command "
                "again to resume."
            )


def _check_log_directory(log_directory: Path) -> None:
    if is_remote(log_directory):
        raise InputError(
            "--executor slurm requires --out on a file system that the nodes share, "
            f"got {log_directory.parent}."
        )
    if match := _EXPANDED_PATH_PATTERN.search(os.fspath(log_directory)):
        raise InputError(
            f"{log_directory}: Slurm would rewrite the {match[0]!r} in this path. "
            "Choose another --out."
        )


def _normalize_option(key: str, value: Any) -> tuple[str, Any]:
    """Validate an option, and return its key and value in the form that submitit expects."""
    key = key.replace("-", "_")
    if key in ("setup", "teardown"):  # lists of the user's shell commands
        return key, [value] if isinstance(value, str) else value
    text = str(value)
    if re.search(r"[\n\r]", text):  # it would end the #SBATCH directive
        raise InputError(f"--slurm {key} has a line break. Put it on one line.")
    if key == "time":
        if not text.isdecimal():
            raise InputError(f"--slurm time must be an integer number of minutes, got '{text}'.")
        return key, int(text)
    # A value with leading zeros, such as the account 007, stays a string.
    is_integer = text.isdecimal() and str(int(text)) == text
    return key, int(text) if is_integer else value


def _is_in_queue(job_id: str) -> bool:
    """Ask `squeue` if `job_id` is pending or running. submitit's check needs Slurm accounting."""
    result = subprocess.run(
        ["squeue", "--noheader", "--jobs", job_id], capture_output=True, text=True
    )
    if result.returncode:
        return "Invalid job id" not in result.stderr  # any other failure may be transient
    return bool(result.stdout.strip())
