"""Staging of many files: in parallel, resumably, and divided between `--part` jobs."""

import pathlib
import re
import shutil
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from typing import NamedTuple

import joblib

from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.logging import logger, make_progress_bar
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.paths import Path, is_remote
from wfm_jax.data.ingest.dataset_writer import open_scratch_directory
from wfm_jax.data.ingest.staging import StagedFile, read_staged_metadata, stage_file
from wfm_jax.data.ingest.subject_checks import SubjectIdValidator
from wfm_jax.readers.clinical import wfdb_records
from wfm_jax.readers.ingest_spec import IngestSpec
from wfm_jax.readers.options import ReadOptions
from wfm_jax.signals.preprocessing import Preprocessing

_MIN_PARALLEL_BYTES = 2**25  # A worker process takes a second to start.
_FILE_OVERHEAD_BYTES = 2**17  # the fixed cost of opening a file, as bytes read in the same time
_MIN_RETAINED_BYTES = 2**28  # staged data that are kept after an InputError
_IDLE_WORKER_TIMEOUT_SECONDS = 3


class StagingTask(NamedTuple):
    """One source file to stage.

    Attributes:
        path: The file, or the directory of a format that spans several files.
        options: Options for its reader.
        rule_index: Index of the ingest spec's rule that matched it.
        key: Name of the staged file: a digest of everything that determines its contents.
        cost_bytes: Its size, plus a fixed overhead.
    """

    path: pathlib.Path
    options: ReadOptions
    rule_index: int
    key: str
    cost_bytes: int


def plan_tasks(
    assignments: Sequence[tuple[pathlib.Path, int]], spec: IngestSpec, preprocessing: Preprocessing
) -> list[StagingTask]:
    """Return a task for each pair in `assignments` of a path and an index into `spec.rules`."""
    tasks = []
    package_version = version("wfm-jax")
    for path, rule_index in assignments:
        options = spec.rules[rule_index].options
        members = sorted(path.rglob("*")) if path.is_dir() else [path]
        if wfdb_records.can_read(path):
            members += wfdb_records.list_record_files(path)
        stats = [member.stat() for member in members if member.is_file()]
        key = compute_digest(
            str(path.absolute()),
            [(stat.st_size, stat.st_mtime_ns) for stat in stats],
            asdict(options),
            asdict(preprocessing),
            package_version,
        )
        cost_bytes = _FILE_OVERHEAD_BYTES + sum(stat.st_size for stat in stats)
        tasks.append(StagingTask(path, options, rule_index, key, cost_bytes))
    return tasks


def shard_tasks(tasks: list[StagingTask], part: str) -> list[StagingTask]:
    """Return the `tasks` of `part`, which has the form `I/N`.

    Part N is the same as part 0, so a job array may count from 0 or from 1.
    """
    match = re.fullmatch(r"(\d+)/(\d+)", part.strip())
    part_index, part_count = map(int, match.groups()) if match else (0, 0)
    if not part_count or part_index > part_count:
        raise InputError(f"--part must have the form I/N, such as 2/8, got '{part}'.")
    return _sort_by_descending_cost(tasks)[part_index % part_count :: part_count]


@contextmanager
def open_staging_directory(output_directory: Path, is_shared: bool) -> Generator[pathlib.Path]:
    """Yield the directory for the staged files of `output_directory`.

    It is removed when the dataset is complete. For a local output it survives a killed process,
    and also an InputError if it is large or `is_shared` between `--part` jobs.
    """
    if is_remote(output_directory):
        if is_shared:
            raise InputError(
                f"--part requires an --out on a file system that all parts share, got "
                f"{output_directory}."
            )
        with open_scratch_directory(output_directory) as directory:
            yield directory
        return
    directory = pathlib.Path(output_directory.parent / f".{output_directory.name}.wfm-ingest")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield directory
    except InputError:
        sizes = (path.stat().st_size for path in directory.iterdir())
        if is_shared or sum(sizes) > _MIN_RETAINED_BYTES:
            logger.info(f"The files read so far stay in {directory}, for the next attempt.")
        else:
            shutil.rmtree(directory, ignore_errors=True)
        raise
    if has_manifest(output_directory, "dataset"):
        shutil.rmtree(directory, ignore_errors=True)


def run_tasks(
    tasks: list[StagingTask], preprocessing: Preprocessing, staging_directory: pathlib.Path
) -> None:
    """Stage those of `tasks` that are not yet in `staging_directory`.

    Subject IDs are validated as each file finishes, so that an ambiguity is reported early.
    """
    validator = SubjectIdValidator()
    pending = []
    for task in tasks:
        metadata = read_staged_metadata(staging_directory / task.key)
        if metadata and not metadata.error:
            validator.check_file(metadata, task.options)
        else:
            pending.append(task)
    if staged_count := len(tasks) - len(pending):
        logger.info(f"Resuming: {staged_count} of {len(tasks)} files are already read.")

    total_bytes = sum(task.cost_bytes for task in pending)
    worker_count = min(len(pending), joblib.cpu_count()) if total_bytes > _MIN_PARALLEL_BYTES else 1
    if worker_count > 1:
        pending = _sort_by_descending_cost(pending)
    tasks_by_key = {task.key: task for task in pending}
    calls = (
        joblib.delayed(stage_file)(
            task.path.absolute(), task.options, preprocessing, staging_directory / task.key
        )
        for task in pending
    )
    with (
        joblib.parallel_config("loky", idle_worker_timeout=_IDLE_WORKER_TIMEOUT_SECONDS),
        joblib.Parallel(worker_count, return_as="generator_unordered") as parallel,
        make_progress_bar(total=total_bytes, desc="files", unit="B", unit_scale=True) as progress,
    ):
        for staged_path in parallel(calls):
            task = tasks_by_key[staged_path.name]
            if metadata := read_staged_metadata(staged_path):
                validator.check_file(metadata, task.options)
            progress.update(task.cost_bytes)


def collect_staged_files(
    tasks: list[StagingTask], staging_directory: pathlib.Path
) -> list[StagedFile]:
    """Return the staged file of each of `tasks`, after validating subject IDs across all parts."""
    validator = SubjectIdValidator()
    staged_files = []
    for task in tasks:
        staged_path = staging_directory / task.key
        metadata = read_staged_metadata(staged_path)
        if metadata is None:
            raise InputError(
                f"The staged copy of {task.path} is corrupt. Run again without --part."
            )
        validator.check_file(metadata, task.options)
        staged_files.append(StagedFile(metadata, staged_path, task.rule_index))
    return staged_files


def _sort_by_descending_cost(tasks: list[StagingTask]) -> list[StagingTask]:
    return sorted(tasks, key=lambda task: -task.cost_bytes)
