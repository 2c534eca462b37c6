"""Batch reading and prefetching. Grain's overhead is per element, so an element is a batch."""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import grain
import numpy as np

from wfm_jax.core.paths import is_remote
from wfm_jax.data.model_inputs import NormalizedDataset
from wfm_jax.data.samplers import STEPS_PER_ROUND, BatchIndices


def make_batch_reader(
    data: NormalizedDataset, sample_batch: Callable[[int], BatchIndices]
) -> Callable[[int], tuple[BatchIndices, np.ndarray]]:
    """Return a function from a step to `sample_batch(step)` and its normalized values in `data`.

    From remote storage it fetches a round of steps at once, so that neighboring records share a
    request.
    """
    steps_per_fetch = STEPS_PER_ROUND if is_remote(data.dataset.path) else 1

    @functools.lru_cache(maxsize=1)
    def fetch_steps(first_step: int) -> tuple[list[BatchIndices], np.ndarray]:
        batches = [sample_batch(first_step + offset) for offset in range(steps_per_fetch)]
        segment_indices = np.concatenate([batch.segment_indices for batch in batches])
        values = data.dataset.read_segments(segment_indices)
        return batches, values.reshape(steps_per_fetch, -1, *values.shape[1:])

    def read_batch(step: int) -> tuple[BatchIndices, np.ndarray]:
        offset = step % steps_per_fetch
        batches, values = fetch_steps(step - offset)
        return batches[offset], data.normalize_segments(values[offset])

    return read_batch


@contextmanager
def prefetch_batches[T](
    make_batch: Callable[[int], T], start: int, stop: int, buffer_size: int = 3
) -> Generator[Iterator[T]]:
    """Yield an iterator over `make_batch(step)` for the steps from `start` up to `stop`.

    A background thread prepares up to `buffer_size` batches in advance. The iterator has no state
    to checkpoint, since resuming requires only the step.
    """
    if start >= stop:
        yield iter(())
        return
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=buffer_size)
    batches = iter(grain.MapDataset.range(start, stop).map(make_batch).to_iter_dataset(options))
    try:
        yield batches
    finally:
        batches.close()
