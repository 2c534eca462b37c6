"""A custom reader, for one JSON file of minute-level data per subject.

Each file has a start time and a list of values for each channel:

    {"start": "2024-03-12T00:00", "steps": [0, 12, null], "heart_rate": [61, 75, 70]}

Usage:

    wfm ingest files/ --for lsm2 --out data --reader examples/reader.py:read
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Channel, Recording


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    """Read one file.

    Args:
        path: The file to read.
        options: The file flags of `wfm ingest`.

    Yields:
        The file's data, with NaN, never zero, for each missing value. A reader of large files can
        yield them as several chunks.
    """
    content = json.loads(path.read_text("utf-8"))
    start = np.datetime64(content.pop("start"), "us")
    channels = tuple(
        Channel(
            name=name,
            unit="",
            values=np.array(values, np.float32),  # null becomes NaN.
            rate_hz=1 / 60,
            summed=name == "steps",  # Counts are summed within a bin, and levels are averaged.
        )
        for name, values in content.items()
    )
    yield Recording(options.subject_of(path), str(path), channels, start)
