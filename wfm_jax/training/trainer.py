"""Train a prepared run in its directory: start it, resume it, or branch it from another run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict

import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices

from wfm_jax.core.allocator import retain_freed_memory
from wfm_jax.core.errors import InputError
from wfm_jax.core.locking import lock_directory
from wfm_jax.core.logging import logger
from wfm_jax.core.paths import Path
from wfm_jax.data.leakage import write_subject_hashes
from wfm_jax.training.devices.sharding import get_platform
from wfm_jax.training.early_stopping import find_best_step
from wfm_jax.training.input_pipeline import iterate_batches
from wfm_jax.training.loop import LoopIntervals, StepCounters, StepInput, run_training_loop
from wfm_jax.training.metadata import make_run_manifest
from wfm_jax.training.preemption import handle_preemption_signals
from wfm_jax.training.resume import StartingPoint, is_finished, load_starting_point
from wfm_jax.training.setup import TrainingSetup
from wfm_jax.training.storage.checkpoints import open_checkpoint_saver, validate_checkpoint_path
from wfm_jax.training.storage.code_snapshots import check_sources_unchanged, save_code_snapshots
from wfm_jax.training.storage.metrics import MetricRecord, MetricsLog, MetricsWriter, read_metrics
from wfm_jax.training.storage.trackers import open_tracker
from wfm_jax.training.train_step import TrainState
from wfm_jax.training.validation import compute_validation_metrics

type Monitor = Callable[[TrainState], dict[str, float]]
"""Computes extra metrics of the state at each evaluation."""

_PROFILED_STEPS = range(5, 10)  # Late enough to exclude compilation.


def train_run(
    setup: TrainingSetup,
    run_directory: Path,
    parent_directory: Path | None = None,
    branch_steps: tuple[int, ...] = (),
    profile: bool = False,
    monitor: Monitor | None = None,
) -> MetricRecord:
    """Train `setup` to its end, from the latest checkpoint if there is one.

    Args:
        setup: The run to train.
        run_directory: Where its manifest, metrics and checkpoints are written.
        parent_directory: A run to branch from, at its latest checkpoint before either cooldown.
        branch_steps: Checkpoints to retain for branches, besides the start of the cooldown.
        profile: Whether to write a trace of a few steps to `run_directory/profile`.
        monitor: Adds its metrics to each evaluation.

    Returns:
        The last metric record.
    """
    is_primary_host = jax.process_index() == 0
    manifest = make_run_manifest(setup)
    validate_checkpoint_path(run_directory)
    with lock_directory(run_directory, "run", is_writer=is_primary_host) as write_manifest:
        start = load_starting_point(setup, manifest, run_directory, parent_directory)
        start_step = start.counters.step
        records = [r for r in read_metrics(start.source_directory) if r["step"] <= start_step]
        is_resumed = start_step > 0 and start.source_directory == run_directory
        if is_resumed and is_finished(manifest, records):
            logger.info(f"{run_directory} is finished.")
            return records[-1]
        if start_step == manifest.steps:
            raise InputError(
                f"{run_directory} is finished, but the end of its metrics.jsonl is lost. "
                "Restore it."
            )
        if is_resumed:
            logger.info(f"Resuming {run_directory} at step {start_step}.")

        check_sources_unchanged(setup.config, setup.user_sources)
        sync_global_devices("all hosts have read the run directory")
        write_manifest(manifest.to_json())
        log = MetricsLog(records)
        if is_primary_host:
            _write_seen_subjects(setup, run_directory)
            save_code_snapshots(run_directory, setup.user_sources)
            log.sinks.append(MetricsWriter(run_directory, records))
            last_logged_step = records[-1]["step"] if records else 0
            for name in setup.config.train.trackers:
                log.sinks.append(open_tracker(name, run_directory, setup.config, last_logged_step))

        with closing(log):
            _train_from(start, setup, run_directory, log, branch_steps, profile, monitor)
        return log.records[-1]


def _write_seen_subjects(setup: TrainingSetup, run_directory: Path) -> None:
    weights = setup.initial_weights
    inherited_hashes = weights.subject_hashes if weights else np.zeros(0, np.uint64)
    write_subject_hashes(run_directory, setup.dataset, setup.split.held_out, inherited_hashes)


def _train_from(
    start: StartingPoint,
    setup: TrainingSetup,
    run_directory: Path,
    log: MetricsLog,
    branch_steps: tuple[int, ...],
    profile: bool,
    monitor: Monitor | None,
) -> None:
    """Connect the input pipeline, validation and checkpoints to the training loop, and run it."""
    train = setup.config.train
    intervals = LoopIntervals(
        eval_every=train.eval_every,
        log_every=train.log_every,
        save_every=train.save_every,
        save_steps=(*branch_steps, setup.schedule.cooldown_start),
        patience=train.patience,
    )

    def list_retained_steps() -> list[int | None]:
        if not train.patience:
            return [*intervals.save_steps]
        # The log is ahead of the saves, so the best step before its last record must stay too.
        best_steps = find_best_step(log.records), find_best_step(log.records[:-1])
        return [*intervals.save_steps, *best_steps]

    def evaluate_state(state: TrainState) -> dict[str, float]:
        metrics = compute_validation_metrics(setup, state)
        if monitor:
            metrics |= monitor(state)
        return metrics

    start_step = start.counters.step
    reuse_buffers = setup.objective.encoder.needs_buffer_reuse and get_platform(setup.mesh) == "cpu"
    with (
        handle_preemption_signals(),
        retain_freed_memory(reuse_buffers),
        open_checkpoint_saver(run_directory, start_step, list_retained_steps) as save_checkpoint,
        closing(iterate_batches(setup, start_step, setup.schedule.steps)) as step_inputs,
    ):

        def save_state(state: TrainState, counters: StepCounters) -> None:
            log.flush()
            save_checkpoint(state, asdict(counters))

        run_training_loop(
            setup.functions,
            start.state,
            _trace_steps(step_inputs, run_directory / "profile") if profile else step_inputs,
            setup.schedule,
            intervals,
            evaluate=evaluate_state,
            save=save_state,
            log=log,
            counters=start.counters,
        )


def _trace_steps(step_inputs: Iterable[StepInput], trace_directory: Path) -> Iterator[StepInput]:
    """Yield `step_inputs`, and record a few of their steps for XProf or Perfetto."""
    with ExitStack() as tracing:
        for index, step_input in enumerate(step_inputs):
            if index == _PROFILED_STEPS.start:
                tracing.enter_context(jax.profiler.trace(trace_directory))
            if index == _PROFILED_STEPS.stop:
                tracing.close()
            yield step_input
