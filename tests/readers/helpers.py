"""Helpers that the tests of several readers share."""

from collections import Counter

import numpy as np

import wfm_jax
from wfm_jax.core.errors import InputError
from wfm_jax.data.dataset import Dataset
from wfm_jax.readers import registry
from wfm_jax.readers.clinical import wfdb_records
from wfm_jax.readers.options import ReadOptions


def read_with(reader, path):
    """Return the recordings in `path`, after asserting that no format but `reader` accepts it."""
    assert [module for module in registry.FORMATS if module.can_read(path)] == [reader]
    return list(reader.read_recordings(path, ReadOptions()))


def get_channels(recordings, name):
    """Return every chunk of the channel `name`."""
    channels = (channel for recording in recordings for channel in recording.channels)
    return [channel for channel in channels if channel.name == name]


def list_channel_names(recordings):
    """Return the distinct channel names, in order of first appearance."""
    names = (channel.name for recording in recordings for channel in recording.channels)
    return list(dict.fromkeys(names))


def concatenate_channel(recordings, name, field="values"):
    """Return the array `field` of the channel `name`, concatenated over its chunks."""
    return np.concatenate([getattr(channel, field) for channel in get_channels(recordings, name)])


def place_on_time_axis(recordings, name):
    """Return the regularly sampled channel `name` as one array, with NaN in its gaps."""
    channels = get_channels(recordings, name)
    first_samples = [round(channel.offset_s * channel.rate_hz) for channel in channels]
    values = np.full(first_samples[-1] + len(channels[-1].values), np.nan)
    for first, channel in zip(first_samples, channels, strict=True):
        values[first : first + len(channel.values)] = channel.values
    return values


def format_sample_times(recordings, name):
    """Return the ISO timestamp of each sample of the irregularly sampled channel `name`."""
    return [
        str(recording.start.astype("datetime64[s]") + np.timedelta64(int(time_s), "s"))
        for recording in recordings
        for channel in get_channels([recording], name)
        for time_s in channel.times
    ]


def sum_lost_counts(recordings):
    """Return the total of `Recording.lost` for each reason."""
    return dict(sum((Counter(recording.lost) for recording in recordings), Counter()))


def ingest_one_subject(path, recipe, **options):
    """Ingest the subject `ann`. Return each segment's local start, and each channel's segments."""
    wfm_jax.ingest(path, recipe, path.parent / "data", **options)
    dataset = Dataset(path.parent / "data")
    assert dataset.subjects["subject"].tolist() == ["ann"]
    indices = np.arange(len(dataset))
    starts = dataset.get_start_times(indices, dated=True).astype("M8[s]").astype(str).tolist()
    names = [channel["name"] for channel in dataset.channels]
    return starts, dict(zip(names, dataset.read_segments(indices).swapaxes(0, 1), strict=True))


def _corrupt_content(content, rng):
    """Return `content` truncated, with three bytes changed, or with a range cut or repeated."""
    start, stop = sorted(rng.integers(len(content), size=2))
    changed = np.frombuffer(content, np.uint8).copy()
    changed[rng.integers(len(content), size=3)] = rng.choice([*b"09-. e<\n\xff\x00"], 3)
    corruptions = [
        content[:start],
        changed.tobytes(),
        content[:start] + content[stop:],
        content[:stop] + content[start:],
    ]
    return corruptions[rng.choice([0, 1, 1, 2, 3])]


def fuzz_reader(reader, path, trial_count, target_file=None, prefix_bytes=None):
    """Assert that reading a corrupted `path` gives well-formed recordings or an InputError.

    Each trial corrupts `target_file`, which is `path` by default, within its first `prefix_bytes`.
    """
    target_file = target_file or path
    content = target_file.read_bytes()
    prefix_bytes = prefix_bytes or len(content)
    rng = np.random.default_rng(0)
    for _ in range(trial_count):
        corrupt_prefix = _corrupt_content(content[:prefix_bytes], rng)
        target_file.write_bytes(corrupt_prefix + content[prefix_bytes:])
        reader.can_read(path)
        if reader is wfdb_records:
            reader.list_record_files(path)
        try:
            recordings = list(reader.read_recordings(path, ReadOptions()))
        except InputError as error:
            assert path.name in str(error)
            continue
        for recording in recordings:
            for channel in recording.channels:
                _assert_well_formed(channel)
    target_file.write_bytes(content)


def _assert_well_formed(channel):
    assert channel.values.dtype == np.float32
    assert not np.isinf(channel.values).any()
    assert np.isfinite([channel.rate_hz, channel.offset_s]).all()
    if channel.times is not None:
        assert len(channel.times) == len(channel.values)
        assert (np.diff(channel.times) >= 0).all()
