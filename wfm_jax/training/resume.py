"""Decide whether a checkpoint may be resumed or branched from, and restore the starting state."""

import json
from typing import Any, NamedTuple

import numpy as np

from wfm_jax.core.config import RUN_LENGTH_KEYS, diff_configs, flatten_config
from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import get_default_arguments
from wfm_jax.core.manifests import has_manifest
from wfm_jax.core.migrations import select_inherited_defaults
from wfm_jax.core.paths import Path
from wfm_jax.core.schema import RunConfig
from wfm_jax.training.build import resolve_objective_section
from wfm_jax.training.early_stopping import should_stop_early
from wfm_jax.training.loop import StepCounters
from wfm_jax.training.manifest import RunManifest
from wfm_jax.training.setup import TrainingSetup
from wfm_jax.training.storage.checkpoints import list_saved_steps, restore_latest
from wfm_jax.training.storage.metrics import MetricRecord
from wfm_jax.training.train_step import TrainState

_MUTABLE_ON_RESUME = (
    "mesh.",
    "train.log_every",
    "train.eval_every",
    "train.save_every",
    "train.accumulate",
    "train.remat",
    "train.trackers",
)
_COMPARED_SEPARATELY = (
    "segments.",  # The dataset's fingerprint covers these.
    "objectives.",  # Only the selected objective matters.
    "inherited_defaults.",
    "train.cooldown",  # The schedule may change until the cooldown starts.
    *RUN_LENGTH_KEYS,
)


class StartingPoint(NamedTuple):
    """The state that training starts or continues from."""

    state: TrainState
    counters: StepCounters
    source_directory: Path
    """The run whose metrics lead up to `state`: this one, or the one that it branches from."""


def get_resume_signature(manifest: RunManifest) -> dict[str, Any]:
    """Return everything in `manifest` that determines a run's result, except its length."""
    config = manifest.config
    signature = {
        key: value
        for key, value in flatten_config(config.to_json()).items()
        if not key.startswith(_MUTABLE_ON_RESUME + _COMPARED_SEPARATELY)
    }
    if config.train.patience:  # Evaluations then decide when the run ends.
        signature["train.eval_every"] = config.train.eval_every
    for module, digest in manifest.code.items():
        signature[f"the code in {module}"] = digest
    return signature | {
        **flatten_config(config.objective_section.to_json(), f"objectives.{config.objective}."),
        "dataset fingerprint": manifest.dataset.fingerprint,
        "split of subjects": manifest.metadata.split,
        "starting weights and labels or events": manifest.metadata.start,
    }


def check_resume_compatible(run_directory: Path, requested: RunManifest, step: int) -> None:
    """Raise InputError unless `run_directory` at `step` equals an unbroken run of `requested`."""
    stored = RunManifest.read_from(run_directory)
    # A module whose digest was not recorded cannot be compared.
    stored = stored.model_copy(update={"code": requested.code | stored.code})
    stored_signature = get_resume_signature(stored)
    requested_signature = get_resume_signature(requested)
    # The stored config's code is imported only if the user has just named the same code.
    if stored.config.constructor_paths == requested.config.constructor_paths:
        stored_signature |= _resolve_constructor_arguments(stored.config)
        requested_signature |= _resolve_constructor_arguments(requested.config)
    changes = diff_configs(stored_signature, requested_signature)

    if step > _get_last_shared_step(stored, requested):
        changes |= diff_configs(_describe_length(stored), _describe_length(requested))
    if changes:
        lines = "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())
        raise InputError(
            f"{run_directory} cannot be continued with changes that would alter its result:"
            f"{lines}\nUndo them, or choose a new --out."
        )


def _resolve_constructor_arguments(config: RunConfig) -> dict[str, Any]:
    """Return the arguments that build the model, by dotted key, with the omitted ones filled in."""
    encoders = {"model": config.model}
    if config.partner:
        encoders["partner.model"] = config.partner.model
    sections = {
        key: get_default_arguments(section.constructor) | section.to_json()
        for key, section in encoders.items()
    }
    sections[f"objectives.{config.objective}"] = resolve_objective_section(config)
    # A stored manifest has lists where a config file may have tuples.
    return json.loads(json.dumps(flatten_config(sections), default=repr))


def _get_last_shared_step(stored: RunManifest, requested: RunManifest) -> int:
    """Return the last step at which the two schedules still agree."""
    return min(
        stored.schedule.cooldown_start, requested.schedule.cooldown_start, requested.steps - 1
    )


def _describe_length(manifest: RunManifest) -> dict[str, Any]:
    return {"train.steps": manifest.steps, "train.cooldown": manifest.config.train.cooldown}


def inherit_stored_defaults(config: RunConfig, *run_directories: Path | None) -> RunConfig:
    """Return `config` with the `inherited_defaults` of the first of `run_directories` to resume."""
    for directory in filter(None, run_directories):
        if has_manifest(directory, "run") and list_saved_steps(directory):
            defaults = RunManifest.read_from(directory).config.inherited_defaults
            return config.model_copy(update={"inherited_defaults": defaults})
    return config


def is_finished(manifest: RunManifest, records: list[MetricRecord]) -> bool:
    """Return whether the run of `manifest` has ended, given its `records` up to its checkpoint."""
    reached_last_step = bool(records) and records[-1]["step"] == manifest.steps
    return reached_last_step or should_stop_early(records, manifest.config.train.patience)


def load_starting_point(
    setup: TrainingSetup,
    manifest: RunManifest,
    run_directory: Path,
    parent_directory: Path | None,
) -> StartingPoint:
    """Restore or initialize the state for `setup`, whose manifest is `manifest`.

    The latest checkpoint in `run_directory` takes priority. Next is the latest one in
    `parent_directory` from before either run's cooldown. Otherwise the state is new.
    """
    if saved_steps := list_saved_steps(run_directory):
        return _restore_from(run_directory, saved_steps[-1], setup, manifest)
    if parent_directory is None:
        state = setup.functions.create_state(np.uint32(setup.config.seed))
        if setup.initial_weights:
            setup.initial_weights.load_into(state)
        return StartingPoint(state, StepCounters(), run_directory)

    max_step = _get_last_shared_step(RunManifest.read_from(parent_directory), manifest)
    shared_steps = [step for step in list_saved_steps(parent_directory) if step <= max_step]
    if not shared_steps:
        raise InputError(
            f"{parent_directory} has no checkpoint at or before step {max_step} to branch from."
        )
    return _restore_from(parent_directory, shared_steps[-1], setup, manifest)


def _restore_from(
    directory: Path, step: int, setup: TrainingSetup, manifest: RunManifest
) -> StartingPoint:
    check_resume_compatible(directory, manifest, step)
    _check_defaults_were_inherited(directory, setup)
    state, counters = restore_latest(directory, setup.functions.abstract_state, max_step=step)
    return StartingPoint(state, StepCounters(**counters), directory)


def _check_defaults_were_inherited(directory: Path, setup: TrainingSetup) -> None:
    """Refuse an objective that a function builds, if it may rely on a default that has changed."""
    objective_class = type(setup.objective)
    section = resolve_objective_section(setup.config)
    defaults = select_inherited_defaults(objective_class, setup.config.inherited_defaults or {})
    for name, stored_default in defaults.items():
        value = getattr(setup.objective, name)
        if name not in section and stored_default != value == getattr(objective_class, name):
            raise InputError(
                f"{directory} was trained when {objective_class.__name__}.{name} defaulted to "
                f"{stored_default}, and {section['constructor']} now builds it with {value}. "
                "Finish the run with the release that started it, or choose a new --out."
            )
