"""A process of test_multihost.py, which saves this host's rows of the first batches."""

import argparse
from pathlib import Path

import numpy as np

import wfm_jax
from tests.training.helpers import prepare_tiny_run


def load_local_batches(dataset_path, step_count=3):
    """Return this host's values and token masks, concatenated, as [rows, steps, columns]."""
    setup = prepare_tiny_run(dataset_path)
    batches = []
    for step in range(step_count):
        host_batch = setup.load_host_batch(step)
        arrays = [host_batch.values, *host_batch.token_masks.values()]
        row_count = host_batch.subject_indices.size
        batches.append(np.hstack([array.reshape(row_count, -1) for array in arrays]))
    return np.stack(batches, axis=1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset_path")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--coordinator", required=True)
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    arguments = parser.parse_args()

    wfm_jax.connect(arguments.coordinator, arguments.processes, arguments.process)
    batches = load_local_batches(arguments.dataset_path)
    np.save(arguments.output_directory / f"{arguments.process}.npy", batches)


if __name__ == "__main__":
    main()
