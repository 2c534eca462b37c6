"""Iterate over a run's batches, each packed to a bucket that all hosts agree on.

Hosts exchange only their token counts and whether they were asked to stop. They do so one step
early, so the devices never wait for it. No host does work in proportion to the global batch.
"""

import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from wfm_jax.core.paths import is_remote
from wfm_jax.data.prefetch import prefetch_batches
from wfm_jax.data.samplers import STEPS_PER_ROUND
from wfm_jax.training.loop import StepInput
from wfm_jax.training.packing import OBSERVED_TOKENS, BatchPacker, HostBatch
from wfm_jax.training.preemption import STOP_REQUESTED
from wfm_jax.training.setup import TrainingSetup

_LOCAL_PREFETCH_DEPTH = 3


class _PendingBatch(NamedTuple):
    """A host batch whose token counts and stop flags are on their way from the other hosts."""

    host_batch: HostBatch
    global_counts: Any
    global_stop_flags: Any
    wait_seconds: float


def iterate_batches(setup: TrainingSetup, start_step: int, end_step: int) -> Generator[StepInput]:
    """Yield the inputs of the steps of `setup` from `start_step` up to, but not, `end_step`."""
    # From a bucket, one round of steps must arrive while the round before it is in use.
    depth = STEPS_PER_ROUND if is_remote(setup.dataset.path) else _LOCAL_PREFETCH_DEPTH
    with prefetch_batches(setup.load_host_batch, start_step, end_step, depth) as host_batches:
        next_batch = _gather_token_counts(setup.packer, host_batches)
        while next_batch:
            current_batch = next_batch
            next_batch = _gather_token_counts(setup.packer, host_batches)
            yield _make_step_input(setup, current_batch)


def _gather_token_counts(
    packer: BatchPacker, host_batches: Iterator[HostBatch]
) -> _PendingBatch | None:
    start_time = time.perf_counter()
    host_batch = next(host_batches, None)
    if host_batch is None:
        return None
    wait_seconds = time.perf_counter() - start_time
    stop_flags = np.full(len(host_batch.values), STOP_REQUESTED.is_set())
    global_counts, global_stop_flags = packer.all_gather((host_batch.token_counts, stop_flags))
    return _PendingBatch(host_batch, global_counts, global_stop_flags, wait_seconds)


def _make_step_input(setup: TrainingSetup, pending: _PendingBatch) -> StepInput:
    token_counts, stop_flags = jax.device_get((pending.global_counts, pending.global_stop_flags))
    return StepInput(
        batch=setup.packer.pack_batch(pending.host_batch, token_counts),
        token_count=int(token_counts[OBSERVED_TOKENS].sum()),
        flops=setup.count_flops({name: counts.ravel() for name, counts in token_counts.items()}),
        wait_seconds=pending.wait_seconds,
        stop_requested=bool(stop_flags.any()),
    )
