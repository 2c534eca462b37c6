"""Pretrain one run, or one for each held-out fold."""

from collections.abc import Callable
from typing import Any

import jax

from wfm_jax.core.locking import lock_directory
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.data.segment_source import SegmentSource
from wfm_jax.training.resume import inherit_stored_defaults
from wfm_jax.training.setup import TrainingSetup, prepare_training
from wfm_jax.training.trainer import Monitor, train_run


def run_pretraining(
    config: RunConfig,
    dataset: SegmentSource,
    output_directory: Path,
    *,
    holdout: int | str | None = None,
    parent_directory: Path | None = None,
    profile: bool = False,
    make_monitor: Callable[[TrainingSetup], Monitor] | None = None,
) -> dict[str, Any]:
    """Train `config` on `dataset`, or resume it.

    Args:
        config: The run's config.
        dataset: The dataset or mixture to train on.
        output_directory: The run directory, or the parent of each fold's.
        holdout: A fold that replaces `data.holdout`, or `each` for one run for each fold.
        parent_directory: The output directory of an earlier call, to branch from.
        profile: Whether to trace a few steps.
        make_monitor: Creates, for each run, a source of extra metrics at each evaluation.

    Returns:
        The run's path and last metric record, or with `each` a list of them under `runs`.
    """

    def prepare_fold(fold: int | str | None, directory: Path, parent: Path | None) -> TrainingSetup:
        fold_config = config if fold is None else config.apply_overrides({"data.holdout": fold})
        return prepare_training(inherit_stored_defaults(fold_config, directory, parent), dataset)

    def train_fold(setup: TrainingSetup, directory: Path, parent: Path | None) -> dict[str, Any]:
        monitor = make_monitor(setup) if make_monitor else None
        record = train_run(setup, directory, parent, profile=profile, monitor=monitor)
        return {"run": str(directory), **record}

    if holdout != "each":
        setup = prepare_fold(holdout, output_directory, parent_directory)
        return train_fold(setup, output_directory, parent_directory)

    # Every fold is checked before the first one trains.
    fold_runs = {}
    for fold in sorted(dataset.subjects["fold"].unique()):
        name = f"fold{fold}"
        directory = output_directory / name
        parent = parent_directory / name if parent_directory else None
        fold_runs[name] = (prepare_fold(fold, directory, parent), directory, parent)
    is_primary_host = jax.process_index() == 0
    with lock_directory(output_directory, "folds", is_writer=is_primary_host) as write_manifest:
        write_manifest({"runs": list(fold_runs)})
        return {"runs": [train_fold(*fold_run) for fold_run in fold_runs.values()]}
