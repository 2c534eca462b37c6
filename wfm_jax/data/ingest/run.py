"""The ingest pipeline: find files, stage them, merge their windows and write a dataset."""

import os
import tempfile
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import filelock
import pandas as pd

from wfm_jax.core.config import override_config
from wfm_jax.core.errors import InputError
from wfm_jax.core.hashing import compute_digest
from wfm_jax.core.locking import check_output_directory
from wfm_jax.core.manifests import has_manifest, read_manifest
from wfm_jax.core.names import parse_name_list, resolve_name
from wfm_jax.core.paths import Path, PathLike, to_path
from wfm_jax.data.dataset import Dataset, check_not_mixture
from wfm_jax.data.ingest import scheduler
from wfm_jax.data.ingest.dataset_writer import DatasetAnnotations, assemble_dataset
from wfm_jax.data.ingest.file_selection import select_files
from wfm_jax.data.ingest.staging import MAX_BINS_PER_SAMPLE
from wfm_jax.data.labels.label_tables import read_label_table
from wfm_jax.data.labels.subject_labels import parse_subject_labels
from wfm_jax.readers.ingest_spec import IngestSpec
from wfm_jax.readers.ingest_spec_inference import infer_spec_toml
from wfm_jax.readers.input_paths import Sources, is_in_memory, open_as_paths
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.registry import find_files
from wfm_jax.readers.tables.table_reader import read_table
from wfm_jax.signals.preprocessing import Preprocessing


def ingest_sources(
    sources: Sources,
    preprocessing: Preprocessing,
    output_directory: Path | None,
    summed_channels: Sequence[str] | None = None,
    /,
    *,
    labels: PathLike | pd.DataFrame | None = None,
    split: PathLike | pd.DataFrame | None = None,
    covariates: Sequence[str] | str = (),
    spec: PathLike | None = None,
    part: str | None = None,
    dry_run: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write a dataset from `sources`, or resume writing it.

    Args:
        sources: Files, directories or in-memory data.
        preprocessing: Settings that define the segments.
        output_directory: New or empty directory. It may be None only if `dry_run`.
        summed_channels: The count channels of a trained model that the dataset is for. They
            are the default for the option `sum`.
        labels: Table of labels.
        split: Table with the columns `subject` and `fold`.
        covariates: Names of the labels to declare as covariates.
        spec: Path of an ingest spec.
        part: `I/N`, to stage only part I of N.
        dry_run: Whether to return the inferred spec and write nothing.
        **options: Fields of `ReadOptions`.

    Returns:
        The result that `wfm_jax.ingest` documents.
    """
    read_options = ReadOptions.from_keywords(**options)
    derived_options: dict[str, Any] = {"expected_hz": preprocessing.rate_hz}
    if summed_channels is not None and not read_options.sum:
        derived_options["sum"] = [*summed_channels, "none"]
    ingest_spec = IngestSpec.from_file(spec, options | derived_options)
    if part and is_in_memory(sources):
        raise InputError(
            f"part='{part}' divides files, but the sources are in memory. Save them, or omit it."
        )
    table_paths = [table for table in (labels, split, spec) if isinstance(table, str | os.PathLike)]
    with open_as_paths(sources, read_options.subject) as source_paths:
        paths = find_files(source_paths, table_paths, any_format=bool(spec or read_options.reader))
        if dry_run:
            min_rate_hz = preprocessing.rate_hz / MAX_BINS_PER_SAMPLE
            return {"spec": infer_spec_toml(ingest_spec, paths, min_rate_hz, preprocessing.signal)}
        if output_directory is None:
            raise InputError("--out is required, unless --dry-run is passed.")

        assignments = ingest_spec.assign_rules(paths)
        label_tables = [
            read_label_table(path, table_options)
            for path, table_options in ingest_spec.find_label_tables(paths)
        ]
        if labels is not None:
            label_tables.append(read_label_table(labels, read_options, inherited_options=True))
        annotations = DatasetAnnotations(
            labels=label_tables,
            folds=None if split is None else _read_folds(split),
            covariates=parse_name_list(covariates),
        )
        tasks = scheduler.plan_tasks(assignments, ingest_spec, preprocessing)
        return _stage_and_assemble(
            tasks, ingest_spec, read_options, preprocessing, annotations, output_directory, part
        )


def read_model_manifest(path: PathLike) -> dict[str, Any] | None:
    """Return the `config` and `inputs` of the run or export at `path`, or None if it is neither.

    A directory of per-fold runs gives those of its first run. An export's `config` has only the
    section `segments`.
    """
    directory = to_path(path)
    if has_manifest(directory, "folds"):
        directory /= read_manifest(directory, "folds")["runs"][0]
    if has_manifest(directory, "export"):
        inputs = read_manifest(directory, "export")["inputs"]
        return {"config": {"segments": inputs["preprocessing"]}, "inputs": inputs}
    return read_manifest(directory, "run") if has_manifest(directory, "run") else None


@contextmanager
def open_as_datasets(
    inputs: Sources, run: PathLike, options: Mapping[str, Any]
) -> Generator[tuple[list[Dataset], dict[str, str]]]:
    """Open `inputs` as datasets, ingesting any raw ones into one temporary dataset.

    Args:
        inputs: Datasets, raw files or in-memory data.
        run: The run or export whose preprocessing raw inputs get.
        options: Keyword arguments of `wfm_jax.ingest`.

    Yields:
        The datasets, and the error message of each raw file that could not be read.

    Raises:
        InputError: If one of `inputs` is a mixture.
    """
    with (
        open_as_paths(inputs, options.get("subject")) as paths,
        tempfile.TemporaryDirectory() as scratch_directory,
    ):
        for path in paths:
            check_not_mixture(to_path(path))
        dataset_paths = [path for path in paths if has_manifest(to_path(path), "dataset")]
        unreadable = {}
        if raw_paths := [path for path in paths if path not in dataset_paths]:
            directory = to_path(scratch_directory) / "raw"
            unreadable = _ingest_for_model(raw_paths, run, directory, **options)["unreadable"]
            dataset_paths.append(directory)
        yield [Dataset(path) for path in dataset_paths], unreadable


def _ingest_for_model(
    sources: Sources, model_path: PathLike, output_directory: Path, /, **options: Any
) -> dict[str, Any]:
    manifest = read_model_manifest(model_path)
    if manifest is None:
        raise InputError(f"{model_path} is neither a run nor an export. Check the path.")
    config = override_config(manifest["config"], options.pop("set", None))
    preprocessing = Preprocessing(**config["segments"])
    summed_channels = manifest["inputs"]["summed"]
    return ingest_sources(sources, preprocessing, output_directory, summed_channels, **options)


def _read_folds(split: PathLike | pd.DataFrame) -> pd.Series:
    table = read_table(split)
    columns = parse_subject_labels(table)
    return columns[resolve_name("fold", table.column_names, "column", table.source)]


def _stage_and_assemble(
    tasks: list[scheduler.StagingTask],
    spec: IngestSpec,
    options: ReadOptions,
    preprocessing: Preprocessing,
    annotations: DatasetAnnotations,
    output_directory: Path,
    part: str | None,
) -> dict[str, Any]:
    """Stage the tasks of `part`, and assemble the dataset if all other parts have finished."""
    input_digest = _compute_input_digest(tasks, annotations)
    # A part that starts late or runs twice may find the dataset already written.
    if part and _is_ingested(output_directory, input_digest):
        return Dataset(output_directory).get_summary()
    check_output_directory(output_directory)
    is_shared = part is not None
    local_tasks = tasks if part is None else scheduler.shard_tasks(tasks, part)
    with scheduler.open_staging_directory(output_directory, is_shared) as staging_directory:
        scheduler.run_tasks(local_tasks, preprocessing, staging_directory)
        with filelock.FileLock(staging_directory / "lock"):
            if part and _is_ingested(output_directory, input_digest):
                return Dataset(output_directory).get_summary()
            if pending_count := sum(not (staging_directory / task.key).exists() for task in tasks):
                return {
                    "kind": "part",
                    "part": part,
                    "files": len(local_tasks),
                    "waiting_for": pending_count,
                }
            staged_files = scheduler.collect_staged_files(tasks, staging_directory)
            selection = select_files(staged_files, spec, options, preprocessing)
            manifest_fields = {
                "unreadable": selection.unreadable,
                "skipped": selection.skipped,
                "ingest": input_digest,
                "timezone": spec.rules[0].options.timezone,
            }
            annotations = replace(annotations, manifest_fields=manifest_fields)
            assemble_dataset(
                selection.usable, preprocessing, staging_directory, output_directory, annotations
            )
    return Dataset(output_directory).get_summary()


def _compute_input_digest(
    tasks: list[scheduler.StagingTask], annotations: DatasetAnnotations
) -> str:
    tables: list[pd.DataFrame | pd.Series] = [table.frame for table in annotations.labels]
    if annotations.folds is not None:
        tables.append(annotations.folds)
    hash_rows: Any = pd.util.hash_pandas_object  # pandas exports it lazily, without a type.
    table_hashes = [str(hash_rows(table).sum()) for table in tables]
    return compute_digest([task.key for task in tasks], table_hashes, annotations.covariates)


def _is_ingested(directory: Path, input_digest: str) -> bool:
    return has_manifest(directory, "dataset") and Dataset(directory).manifest.ingest == input_digest
