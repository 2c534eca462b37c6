"""Helpers for the tests of the accelerometer readers."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from tests.device_files import START
from tests.readers.helpers import sum_lost_counts
from wfm_jax.readers.devices import actigraph, actilife, axivity, geneactiv
from wfm_jax.readers.options import ReadOptions

READERS_BY_SUFFIX = {
    ".cwa": axivity,
    ".bin": geneactiv,
    ".gt3x": actigraph,
    ".csv": actilife,
    ".gz": actilife,
}


class DeviceData(NamedTuple):
    """The concatenated recordings of one file. `times_s` and `rate_hz` describe acceleration."""

    channels: dict[str, np.ndarray]
    acceleration: np.ndarray
    times_s: np.ndarray
    rate_hz: float
    lost: Counter
    recordings: list


def read_device_file(path, start=START):
    """Read `path`, with times in seconds from `start`, and assert what every reader guarantees."""
    recordings = list(READERS_BY_SUFFIX[path.suffix].read_recordings(path, ReadOptions()))
    value_chunks = defaultdict(list)
    time_chunks = defaultdict(list)
    last_times_s = {}
    for recording in recordings:
        assert recording.clock == "device"
        assert [channel.name for channel in recording.channels[:3]] in ([], ["x", "y", "z"])
        start_s = (recording.start - np.datetime64(start)) / np.timedelta64(1, "s")
        for channel in recording.channels:
            times_s = channel.times
            if times_s is None:
                times_s = channel.offset_s + np.arange(len(channel.values)) / channel.rate_hz
            assert channel.values.dtype == np.float32
            assert channel.values.shape == times_s.shape
            key = recording.stretch, channel.name
            assert (np.diff(times_s, prepend=last_times_s.get(key, -1)) > 0).all()
            last_times_s[key] = times_s[-1]
            value_chunks[channel.name].append(channel.values)
            time_chunks[channel.name].append(times_s + start_s)
    channels = {name: np.concatenate(chunks) for name, chunks in value_chunks.items()}
    return DeviceData(
        channels=channels,
        acceleration=np.stack([channels[axis] for axis in "xyz"], axis=1),
        times_s=np.concatenate(time_chunks["x"]),
        rate_hz=recordings[0].channels[0].rate_hz,
        lost=Counter(sum_lost_counts(recordings)),
        recordings=recordings,
    )


def make_random_samples(sample_count, seed=0, column_count=3):
    """Return random samples in steps of 1/256 g, which most formats store exactly."""
    return np.random.default_rng(seed).integers(-500, 500, (sample_count, column_count)) / 256


def corrupt_byte(path, offset):
    """Flip some bits of the byte at `offset` in the file `path`."""
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x55
    path.write_bytes(content)
