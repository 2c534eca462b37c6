"""Shuffled 2.5 kB records per second: the batch pipeline, and Grain reading them one by one."""

import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np

from wfm_jax.core.paths import to_path
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.ingest.dataset_writer import write_dataset
from wfm_jax.data.prefetch import prefetch_batches
from wfm_jax.data.samplers import SegmentSubset, sample_train_batch
from wfm_jax.readers.recording import Channel, Recording
from wfm_jax.signals.preprocessing import Preprocessing

SUBJECT_COUNT = 500
SEGMENTS_PER_SUBJECT = 200
SAMPLE_COUNT = 625
RATE_HZ = 125
BATCH_SIZE = 256


def make_recording(subject_index: int) -> Recording:
    rng = np.random.default_rng(subject_index)
    values = rng.random(SEGMENTS_PER_SUBJECT * SAMPLE_COUNT, np.float32)
    return Recording(str(subject_index), "noise", (Channel("x", "", values, RATE_HZ),))


def measure_throughput(batches: Iterator[Any], batch_count: int) -> int:
    """Return the records per second over `batch_count` batches, after one for warm-up."""
    next(batches)
    start_time = time.perf_counter()
    record_count = sum(len(batch) for batch in itertools.islice(batches, batch_count))
    return round(record_count / (time.perf_counter() - start_time))


def measure_batch_pipeline(dataset: Dataset) -> int:
    subset = SegmentSubset.from_subjects(dataset.subjects, np.arange(SUBJECT_COUNT))

    def read_batch(step: int) -> np.ndarray:
        batch = sample_train_batch(subset, "single", 0, BATCH_SIZE, step)
        return dataset.read_segments(batch.segment_indices)

    with prefetch_batches(read_batch, 0, 2000) as batches:
        return measure_throughput(batches, 1500)


def measure_grain(dataset: Dataset) -> dict[str, int]:
    shard_paths = [str(path) for path in dataset.path.glob("*.array_record")]
    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(shard_paths)).shuffle(0)
    batches = records.map(lambda record: np.frombuffer(record, "<f4")).batch(BATCH_SIZE)
    results = {}
    for thread_count in (0, 1, 2, 16):
        options = grain.ReadOptions(thread_count, prefetch_buffer_size=2 * thread_count)
        iterator = iter(batches.to_iter_dataset(options))
        results[f"grain_{thread_count}_threads"] = measure_throughput(iterator, 100)
    return results


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = to_path(directory) / "data"
        preprocessing = Preprocessing(RATE_HZ, SAMPLE_COUNT / RATE_HZ, 0)
        write_dataset(map(make_recording, range(SUBJECT_COUNT)), preprocessing, path)
        dataset = Dataset(path)
        throughput = measure_batch_pipeline(dataset)
        grain_throughputs = measure_grain(dataset)
    ratio = round(throughput / max(grain_throughputs.values()), 1)
    print(json.dumps({"ours": throughput, **grain_throughputs, "ratio": ratio}))


if __name__ == "__main__":
    main()
