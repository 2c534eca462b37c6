"""The two modes of `wfm impute`: scoring a run on a dataset, and filling a table."""

import math
import os
import pathlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.paths import Path, PathLike, is_remote, open_atomic
from wfm_jax.core.table_io import (
    FORMULA_PREFIXES,
    escape_csv_formula,
    resolve_table_path,
    write_marked_parquet,
)
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.duplicate_subjects import DuplicateSubjects
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.evaluation.eligible_subjects import (
    VALIDATION_SUBJECTS_WARNING,
    find_eligible_subjects,
    is_validation_requested,
)
from wfm_jax.evaluation.imputation import openmhc
from wfm_jax.evaluation.imputation.benchmark import ImputationBenchmark, compute_segment_keys
from wfm_jax.evaluation.imputation.scenarios import (
    MASK_FUNCTIONS,
    Scenario,
    make_scenarios,
    resolve_gap_lengths,
)
from wfm_jax.evaluation.imputation.table_filling import fill_table
from wfm_jax.inference.imputer import Imputer
from wfm_jax.readers.options import ReadOptions
from wfm_jax.training.devices.sharding import DATA_PARALLEL, is_single_cpu, make_mesh
from wfm_jax.training.run import UNKNOWN_SUBJECTS_WARNING, Run, open_runs

_DEFAULT_MAX_SEGMENTS = 2000
_DEFAULT_GAP_COUNT = 1000  # per scenario, which the default number of draws aims at
_MAX_DEFAULT_DRAWS = 8
_MAX_DRAWS = 1000
_MULTICHANNEL_TOKEN_WARNING = (
    "This model's tokens span several channels and are hidden whole, so in the sensor task it "
    "sees less of the other channels than the task leaves visible."
)
_FILE_MARKER = "wfm_jax.filled"
_SIGNED_NUMBER_PATTERN = r"[-+]+[\d.,]*([eE][-+]?\d+)?"


def score_imputation(
    run_path: PathLike,
    dataset_path: PathLike,
    *,
    task_names: list[str],
    gap_specs: list[str],
    drop_specs: list[str],
    subject_selection: str | None,
    draw_count: int | None,
    max_segments: int | None,
    seed: int,
) -> dict[str, Any]:
    """Score a run and the baselines on values that are hidden in a dataset.

    Args:
        run_path: A run, or a directory with a run for each fold. Each subject is scored by the
            first run for which they are eligible.
        dataset_path: The dataset.
        task_names: The tasks, where `openmhc` stands for its six. Empty for all.
        gap_specs: The values of `--gaps`. Empty for the defaults.
        drop_specs: The values of `--drop`.
        subject_selection: The value of `--people`: `unseen`, `validation` or None.
        draw_count: The number of masks for each segment and scenario, or None for the default.
        max_segments: The maximum number of segments, 0 for all, or None for the default.
        seed: The random seed of the segment sample and the masks.

    Returns:
        The result of `wfm_jax.impute`.
    """
    is_validation = is_validation_requested(subject_selection)
    if max_segments is None:
        max_segments = _DEFAULT_MAX_SEGMENTS
    if draw_count is not None:
        check_range("--draws", draw_count, 1, _MAX_DRAWS)
    check_range("--segments", max_segments, 0)
    check_range("--seed", seed, 0, 2**32)
    runs = open_runs(run_path)
    dataset = Dataset(dataset_path)
    drop_fractions = _parse_drop_fractions(drop_specs)
    normalized_datasets = [NormalizedDataset(dataset, run.inputs) for run in runs]
    duplicates = DuplicateSubjects.from_dataset(dataset)
    scenarios, skip_reasons = _resolve_scenarios(task_names, gap_specs, dataset)
    is_eligible = np.array(
        [find_eligible_subjects(run, dataset, duplicates, is_validation) for run in runs]
    )
    if not is_eligible.any():
        raise InputError(
            f"{run_path} was trained on every subject in {dataset.path}. Score other subjects, "
            "train with --holdout, or pass --people validation."
        )

    segment_indices = _sample_segments(dataset, is_eligible.any(0), max_segments, seed)
    subject_indices = dataset.get_subject_indices(segment_indices)
    groups, group_indices = np.unique(duplicates.group_id[subject_indices], return_inverse=True)
    if draw_count is None:
        draw_count = min(_MAX_DEFAULT_DRAWS, math.ceil(_DEFAULT_GAP_COUNT / len(segment_indices)))
    input_spec = runs[0].inputs
    benchmark = ImputationBenchmark(
        scenarios, drop_fractions, len(groups), len(input_spec.channels)
    )
    run_indices = is_eligible.argmax(0)[subject_indices]
    normalizations = []
    for run_index in np.unique(run_indices).tolist():
        run = runs[run_index]
        is_assigned = run_indices == run_index
        benchmark.score_segments(
            Imputer(run),
            normalized_datasets[run_index],
            segment_indices[is_assigned],
            group_indices[is_assigned],
            draw_count,
            seed,
            is_single_cpu(make_mesh(DATA_PARALLEL)),
        )
        normalizations.append({"run": str(run.path), **asdict(run.inputs.normalisation)})

    rows = benchmark.compute_rows(input_spec.channel_names)
    skip_reasons |= _find_unscored_scenarios(scenarios, rows)
    if not rows:
        raise InputError(
            f"{dataset.path}: {_format_reasons(skip_reasons)}. Choose other --tasks or --gaps."
        )
    return {
        "rows": [row | {"includes_seen": is_validation} for row in rows],
        "people": len(groups),
        "segments": len(segment_indices),
        "draws": draw_count,
        "seed": seed,
        "seen": 0 if is_validation else int((~is_eligible.any(0)).sum()),
        "includes_seen": is_validation,
        "channels": input_spec.channels,
        "normalisation": normalizations,
        "skipped": skip_reasons,
        "simulated": dataset.simulated,
        "warnings": _list_warnings(runs, duplicates, rows, is_validation),
    }


def _parse_drop_fractions(drop_specs: list[str]) -> list[float]:
    """Return the distinct fractions in ascending order, always starting with 0."""
    fractions = pd.to_numeric(pd.Series(drop_specs), errors="coerce").astype(float)
    if not fractions.between(0, 1, "left").all():
        raise InputError(
            f"--drop takes fractions below 1, such as 0.2,0.5, got '{','.join(drop_specs)}'."
        )
    return sorted({0.0, *fractions})


def _format_reasons(skip_reasons: dict[str, str]) -> str:
    return "; ".join(f"{task}: {reason}" for task, reason in skip_reasons.items())


def _resolve_scenarios(
    task_names: list[str], gap_specs: list[str], dataset: Dataset
) -> tuple[list[Scenario], dict[str, str]]:
    """Return the requested scenarios that `dataset` supports, and why it lacks the other tasks."""
    preprocessing = dataset.preprocessing
    gap_lengths = resolve_gap_lengths(gap_specs, preprocessing)
    known_tasks = [*MASK_FUNCTIONS, *openmhc.TASK_NAMES]
    tasks = []
    for name in task_names or known_tasks:
        tasks += openmhc.TASK_NAMES if name == "openmhc" else [name]

    scenarios = []
    skip_reasons = {}
    for task in dict.fromkeys(tasks):
        if task not in known_tasks:
            raise make_unknown_name_error("task", task, [*known_tasks, "openmhc"])
        if task == "sensor" and len(dataset.channels) < 2:
            skip_reasons[task] = "needs two channels"
        elif task in MASK_FUNCTIONS:
            scenarios += make_scenarios(task, gap_lengths, preprocessing)
        else:
            scenario_or_reason = openmhc.make_scenario(task, dataset.channel_names, preprocessing)
            if isinstance(scenario_or_reason, str):
                skip_reasons[task] = scenario_or_reason
            else:
                scenarios.append(scenario_or_reason)
    if not scenarios:
        raise InputError(f"{dataset.path}: {_format_reasons(skip_reasons)}. Choose other --tasks.")
    return scenarios, skip_reasons


def _sample_segments(
    dataset: Dataset, subject_mask: Bool[np.ndarray, " S"], max_count: int, seed: int
) -> Int[np.ndarray, " N"]:
    """Return up to `max_count` (0 for all) sorted segment indices of the masked subjects."""
    candidates = np.flatnonzero(subject_mask.repeat(dataset.subjects["rows"]))
    order = compute_segment_keys(dataset, candidates, seed).argsort(kind="stable")
    return np.sort(candidates[order[: max_count or None]])


def _find_unscored_scenarios(
    scenarios: Sequence[Scenario], rows: list[dict[str, Any]]
) -> dict[str, str]:
    """Return a skip reason for each of `scenarios` that has no result in `rows`."""
    scored_cases = {(row["task"], row["gap"]) for row in rows}
    skip_reasons = {}
    for task, gap_minutes, _ in scenarios:
        if (task, gap_minutes) not in scored_cases:
            name = f"{task} {gap_minutes:g}" if gap_minutes else task
            skip_reasons[name] = "no segment has such an interval observed"
    return skip_reasons


def _list_warnings(
    runs: list[Run], duplicates: DuplicateSubjects, rows: list[dict[str, Any]], is_validation: bool
) -> list[str]:
    warnings = [VALIDATION_SUBJECTS_WARNING] if is_validation else []
    warnings += duplicates.get_warnings()
    if any(run.imported for run in runs):
        warnings.append(UNKNOWN_SUBJECTS_WARNING)
    has_sensor_task = any(row["task"] == "sensor" for row in rows)
    if has_sensor_task and runs[0].functions.objective.encoder.grid.height > 1:
        warnings.append(_MULTICHANNEL_TOKEN_WARNING)
    return warnings


def write_filled_table(
    run: Run, input_path: Path, output_path: Path, options: ReadOptions
) -> dict[str, Any]:
    """Write a copy of a table with its gaps filled by a run.

    Args:
        run: A run that predicts hidden samples.
        input_path: A local table.
        output_path: A CSV or Parquet file.
        options: How to read the table.

    Returns:
        The result of `wfm_jax.impute`.
    """
    if options.reader or is_remote(input_path):
        raise InputError(f"{input_path}: --fill takes a local table, without --reader.")
    if os.path.realpath(input_path) == os.path.realpath(output_path):
        raise InputError(
            f"{output_path} is the input, and would be overwritten. Choose another --out."
        )
    resolve_table_path(output_path, _FILE_MARKER)
    is_parquet = output_path.suffix.lower() == ".parquet"
    filled = fill_table(pathlib.Path(input_path), options, run.inputs, Imputer(run), is_parquet)
    if is_parquet:
        write_marked_parquet(output_path, filled.frame, _FILE_MARKER)
    else:
        _write_csv(output_path, filled.frame, filled.decimal_separator)
    return {"out": str(output_path), **filled.summary}


def _write_csv(path: Path, frame: pd.DataFrame, decimal_separator: str) -> None:
    text_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biufM"]
    escaped = {name: _escape_formulas(frame[name].astype("str")) for name in text_columns}
    with open_atomic(path) as file:
        frame.assign(**escaped).to_csv(
            file,
            sep=";" if decimal_separator == "," else ",",
            header=list(_escape_formulas(frame.columns.to_series())),
            index=False,
            lineterminator="\n",
        )


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Escape spreadsheet formulas, but not signed numbers, which a filled table keeps as text."""
    has_prefix = cells.str.startswith(FORMULA_PREFIXES)
    is_formula = has_prefix & ~cells.str.fullmatch(_SIGNED_NUMBER_PATTERN)
    escaped = cells.copy()
    escaped[is_formula] = [escape_csv_formula(cell) for cell in cells[is_formula]]
    return escaped
