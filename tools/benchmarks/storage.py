"""Throughput of one host of 64 on a simulated bucket: 100 million segments, 30 ms per request.

The samplers, subject table, record reader and prefetching are the real ones. Only the ArrayRecord
files are simulated. The segment index is not read during a run.
"""

import json
import tempfile
import time
from unittest import mock

import numpy as np
import pandas as pd

from wfm_jax.core import paths
from wfm_jax.data import prefetch, records, samplers
from wfm_jax.data.dataset import Dataset
from wfm_jax.data.manifests import ChannelEntry, DatasetManifest
from wfm_jax.data.model_inputs import InputSpec, NormalizedDataset
from wfm_jax.data.normalization import Normalization
from wfm_jax.signals.preprocessing import Preprocessing

SUBJECT_COUNT = 1_000_000
SAMPLE_COUNT = 625
RECORD_BYTES = 4 * SAMPLE_COUNT
BATCH_SIZE = 4096
HOST_COUNT = 64
HOST_INDEX = 17


def make_dataset(segment_count: int) -> NormalizedDataset:
    """Return a dataset of `segment_count` segments that has only a manifest."""
    records_per_shard = records.SHARD_BYTES // RECORD_BYTES
    full_shard_count, remainder = divmod(segment_count, records_per_shard)
    manifest = DatasetManifest(
        subjects=SUBJECT_COUNT,
        segments=segment_count,
        shards=[records_per_shard] * full_shard_count + [remainder],
        rejected={},
        fingerprint="",
        layout="grid",
        channels=[ChannelEntry(name="x", unit="")],
        summed=[],
        preprocessing=Preprocessing(125, SAMPLE_COUNT / 125, 0),
        simulated=True,
        lost={},
        notes={},
        without_segments=0,
    )
    with tempfile.TemporaryDirectory() as directory:
        manifest.write_to(paths.to_path(directory))
        dataset = Dataset(directory)
    normalization = Normalization(log=[False], mean=[0], sd=[1], clip=5)
    inputs = InputSpec(dataset.channels, dataset.preprocessing, normalization)
    return NormalizedDataset(dataset, inputs)


def measure_reads(sampler: str, step_count: int, latency_seconds: float) -> dict[str, float]:
    """Return the throughput and request count of `step_count` steps of `sampler`."""
    request_sizes = []

    class SimulatedShard:
        def __init__(self, *arguments: object, **options: object) -> None:
            self.read(0, 0)  # Opening a shard reads its footer.

        def read(self, start: int, stop: int) -> list[bytes]:
            request_sizes.append(stop - start)
            time.sleep(latency_seconds)
            return [bytes(RECORD_BYTES)] * (stop - start)

    counts = np.random.default_rng(0).integers(2, 199, SUBJECT_COUNT)
    subjects = pd.DataFrame({"rows": counts, "first_row": np.cumsum(counts) - counts})
    dataset = make_dataset(int(counts.sum()))
    training_subjects = np.flatnonzero(np.arange(SUBJECT_COUNT) % 4)
    subset = samplers.SegmentSubset.from_subjects(subjects, training_subjects)
    local_examples = np.arange(BATCH_SIZE).reshape(HOST_COUNT, -1)[HOST_INDEX]

    def sample_batch(step: int) -> samplers.BatchIndices:
        return samplers.sample_train_batch(subset, sampler, 0, BATCH_SIZE, step, local_examples)

    with (
        mock.patch.object(records, "ArrayRecordReader", SimulatedShard),
        mock.patch.object(paths, "REMOTE_PATH_MARKER", ""),
    ):
        start_time = time.perf_counter()
        read_batch = prefetch.make_batch_reader(dataset, sample_batch)
        buffer_size = samplers.STEPS_PER_ROUND
        with prefetch.prefetch_batches(read_batch, 0, step_count, buffer_size) as batches:
            segment_count = sum(len(values) for _, values in batches)
        seconds = time.perf_counter() - start_time
    return {
        "segments_per_s": round(segment_count / seconds),
        "segments_per_step": segment_count / step_count,
        "requests_per_step": round(len(request_sizes) / step_count, 1),
    }


if __name__ == "__main__":
    results = {name: measure_reads(name, 1280, 0.03) for name in samplers.VIEW_COUNTS}
    print(json.dumps(results))
