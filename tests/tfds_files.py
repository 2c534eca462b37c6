"""Helpers for the tests that read prepared TFDS datasets."""

import numpy as np
import tensorflow_datasets as tfds

from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.tfds import reader

RAW_BYTES = tfds.decode.DeserializeMethod.RAW_BYTES


def read_tfds_recordings(path, **options):
    """Return all recordings of the dataset at `path`, read with the keyword `options`."""
    return list(reader.read_recordings(path, ReadOptions.from_keywords(**options)))


def get_labels(recording):
    """Return the last value of each label of `recording`, by name."""
    return dict(zip(recording.labels["name"], recording.labels["value"], strict=True))


def generate_corruptions(content, count):
    """Yield `count` copies of `content` of each kind: truncated, one byte changed, a range cut."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        start, stop = sorted(rng.integers(len(content), size=2))
        changed_byte = bytes([content[start] ^ rng.integers(1, 256)])
        yield content[:start]
        yield content[:start] + changed_byte + content[start + 1 :]
        yield content[:start] + content[stop:]
