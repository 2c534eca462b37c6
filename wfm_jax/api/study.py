"""`wfm study`."""

import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from wfm_jax.core.config import flatten_config
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.mixture import open_segment_source
from wfm_jax.recipes import check_training_keys, load_training_config, read_config
from wfm_jax.scaling.study.config import StudyConfig
from wfm_jax.scaling.study.runner import run_study

_EXECUTORS = ("local", "slurm")


def study(
    config: PathLike | Mapping[str, Any],
    data: PathLike,
    out: PathLike,
    eval: Sequence[str] | str = (),
    dry_run: bool = False,
    executor: str = "local",
    slurm: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train a grid of runs, or resume it, and write `runs.csv`.

    Args:
        config: The study config, or a Python file whose `get_config()` returns it. Its keys are
            `recipe` and `grid`, and optionally `set`, `eval` and `rates`.
        data: The training dataset or mixture.
        out: The study's directory. Finished runs in it are skipped, and unfinished ones resumed.
        eval: Additional probe targets, each `DATASET:TARGET` or a label of `data`. Each adds a
            score and its untrained baseline to `runs.csv`.
        dry_run: Estimate each run's FLOPs and duration, and write nothing.
        executor: `"local"` trains in this process. `"slurm"` submits one job per group of runs
            that differ only in length, and waits for them.
        slurm: sbatch options for the Slurm executor, such as `{"partition": "gpu"}`.
        set: Config overrides for every run. Overriding a grid axis pins it to that value.

    Returns:
        `table`, the path of `runs.csv`; `runs`, its rows; and `comparisons`, the rows of
        `comparisons.csv`. With `dry_run`: `runs` with their estimates, the totals `flops`,
        `flops_to_spend` and `seconds`, and `warnings`.
    """
    study_config = _load_study_config(config).apply_overrides(flatten_config(set or {}))
    check_training_keys(study_config.axes)
    if executor not in _EXECUTORS:
        raise make_unknown_name_error("executor", executor, _EXECUTORS)
    if slurm and executor != "slurm":
        raise InputError(f"--slurm requires --executor slurm, got --executor {executor}.")
    return run_study(
        study_config,
        load_training_config(study_config.recipe, study_config.set),
        open_segment_source(data),
        to_path(out),
        extra_eval=[eval] if isinstance(eval, str) else eval,
        dry_run=dry_run,
        slurm_options=dict(slurm or {}) if executor == "slurm" else None,
    )


def _load_study_config(config: PathLike | Mapping[str, Any]) -> StudyConfig:
    """Parse `config`. A recipe file that a study file names is relative to that file."""
    if not isinstance(config, str | os.PathLike):
        return StudyConfig.parse(dict(config), "The study")
    path = os.fspath(config)
    study_config = StudyConfig.parse(read_config(path), path)
    if not study_config.recipe.endswith(".py"):
        return study_config
    recipe_path = pathlib.Path(path).parent / study_config.recipe
    return study_config.model_copy(update={"recipe": str(recipe_path)})
