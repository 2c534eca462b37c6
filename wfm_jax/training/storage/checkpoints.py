"""Save and restore checkpoints. This is the only module that uses Orbax."""

import functools
import hashlib
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from wfm_jax.core.errors import DivergenceError, InputError, WfmError
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path
from wfm_jax.objectives.base import Tree
from wfm_jax.training.devices.sharding import format_tree_path

type CheckpointSaver = Callable[[Tree, dict[str, Any]], None]
"""Saves a state and its counters. It returns once the arrays are copied, and writes afterwards."""

_LATEST_TO_KEEP = 2
_WRITER_TIMEOUT_SECONDS = 30


def validate_checkpoint_path(run_directory: Path) -> None:
    """Raise InputError if checkpoints under `run_directory` would be lost.

    Orbax reads a path as a glob pattern, and TensorStore reads a backslash as a slash.
    """
    if match := re.search(r"\[.+\]|\*\*|\\", str(run_directory)):
        raise InputError(
            f"{run_directory}: checkpoints cannot be saved under a path with {match[0]} in it. "
            "Choose another --out."
        )


def list_saved_steps(run_directory: Path) -> list[int]:
    """Return the steps of the complete checkpoints in `run_directory`, in ascending order."""
    directory = run_directory / "checkpoints"
    if not directory.exists():
        return []
    return sorted(
        int(path.name)
        for path in directory.iterdir()
        if path.name.isdigit() and ocp.utils.is_checkpoint_finalized(path)
    )


def restore_checkpoint(
    run_directory: Path, step: int, abstract_state: Tree
) -> tuple[Tree, dict[str, Any]]:
    """Return the state and the counters that `run_directory` saved at `step`.

    Only the leaves in `abstract_state` are read, with its shardings. Their checksums are verified.
    """
    restore_args = ocp.checkpoint_utils.construct_restore_args(abstract_state)
    items = ocp.args.Composite(
        state=ocp.args.PyTreeRestore(
            abstract_state, restore_args=restore_args, partial_restore=True
        ),
        notes=ocp.args.JsonRestore(),
    )
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        restored = checkpointer.restore(run_directory / "checkpoints" / str(step), items)
    if not _compute_checksums(restored["state"]).items() <= restored["notes"]["checksums"].items():
        raise ValueError("its checksums do not match")
    return restored["state"], restored["notes"]["totals"]


def restore_latest(
    run_directory: Path, abstract_state: Tree, max_step: float = math.inf
) -> tuple[Tree, dict[str, Any]]:
    """Restore `abstract_state` from the latest checkpoint in `run_directory` up to `max_step`.

    A corrupt checkpoint is reported, and the one before it is tried.

    Returns:
        The state and its counters.
    """
    steps = [step for step in list_saved_steps(run_directory) if step <= max_step]
    if not steps:
        raise InputError(
            f"{run_directory} has no checkpoint yet. Run `wfm pretrain` again to continue it."
        )
    for step in reversed(steps):
        try:
            return restore_checkpoint(run_directory, step, abstract_state)
        except MemoryError, PermissionError:
            raise
        except Exception as error:  # Orbax and TensorStore report corruption in many ways.
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            cause = str(error).partition("\n")[0][:160]
            logger.info(
                f"{run_directory}: the checkpoint at step {step} is corrupt ({cause}). "
                "Trying an earlier one."
            )
    raise InputError(
        f"{run_directory}: no checkpoint can be read. Restore one, or choose a new --out."
    )


@contextmanager
def open_checkpoint_saver(
    run_directory: Path,
    start_step: int = 0,
    list_retained_steps: Callable[[], Container[int | None]] = tuple,
) -> Generator[CheckpointSaver]:
    """Yield the function that saves checkpoints, and wait for its writes at the end.

    Args:
        run_directory: The run whose `checkpoints` directory is written.
        start_step: The step that training continues from. Later checkpoints failed to load, so
            they move to `unread`, in case the fault was transient.
        list_retained_steps: Returns the steps to keep besides the latest two.
    """
    logging.getLogger("absl").setLevel(logging.ERROR)
    if jax.process_index() == 0:
        _move_unreadable_checkpoints(run_directory, start_step)
    policy = policies.AnyPreservationPolicy(
        [policies.LatestN(_LATEST_TO_KEEP), _KeepStepsPolicy(list_retained_steps)]
    )
    options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
    manager = ocp.CheckpointManager(run_directory / "checkpoints", options=options)
    try:
        yield functools.partial(_save_checkpoint, manager)
    finally:
        with _report_write_errors(manager.directory):
            manager.close()


def compute_state_digest(state: Tree) -> str:
    """Return a digest of the paths, dtypes, shapes and exact values of the leaves of `state`."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(state):
        digest.update(f"{format_tree_path(path)} {leaf.dtype} {leaf.shape}".encode())
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:32]


def _save_checkpoint(manager: ocp.CheckpointManager, state: Tree, counters: dict[str, Any]) -> None:
    checksums = _compute_checksums(state)
    if None in checksums.values():
        raise DivergenceError(f"The weights are not finite at step {counters['step']}.")
    items = ocp.args.Composite(
        state=ocp.args.PyTreeSave(state),
        notes=ocp.args.JsonSave({"totals": counters, "checksums": checksums}),
    )
    with _report_write_errors(manager.directory):
        manager.save(counters["step"], args=items, force=True)


def _compute_checksums(state: Tree) -> dict[str, int | None]:
    """Return a checksum of each leaf that is the same on any mesh, or None if it is not finite."""
    checksums = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        if leaf.is_fully_addressable and next(iter(leaf.devices())).platform == "cpu":
            checksum, is_finite = _sum_bits(np, np.asarray(leaf))  # Avoids compiling each shape.
        else:
            checksum, is_finite = _sum_bits_on_device(jnp, leaf)
        checksums[format_tree_path(path)] = int(checksum) if is_finite else None
    return checksums


def _sum_bits(xp: Any, x: Any) -> tuple[Any, Any]:
    return x.astype("float32").view("uint32").sum(dtype="uint32"), xp.isfinite(x).all()


_sum_bits_on_device = jax.jit(_sum_bits, static_argnums=0)


def _move_unreadable_checkpoints(run_directory: Path, last_readable_step: int) -> None:
    for step in list_saved_steps(run_directory):
        if step > last_readable_step:
            destination = run_directory / "unread" / f"{step}-{time.time_ns()}"
            destination.parent.mkdir(exist_ok=True)
            (run_directory / "checkpoints" / str(step)).rename(destination)


@contextmanager
def _report_write_errors(directory: Path) -> Generator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        _wait_for_writers()
        raise WfmError(
            f"Cannot write a checkpoint in {directory}: {str(error)[:200]}. Earlier ones are kept. "
            "Free some disk space, and run the same command again."
        ) from error


def _wait_for_writers() -> None:
    """When one item of a save fails, Orbax leaves the others writing, and they race a retry."""
    # Some threads wait for a directory that will never be created.
    deadline = time.monotonic() + _WRITER_TIMEOUT_SECONDS
    for thread in threading.enumerate():
        if thread.is_alive() and type(thread).__module__.startswith("orbax."):
            thread.join(deadline - time.monotonic())


@dataclass
class _KeepStepsPolicy(policies.PreservationPolicy):
    list_steps: Callable[[], Container[int | None]]

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = self.list_steps()
        return [checkpoint.step in steps for checkpoint in checkpoints]
