"""Converts the timestamped sample blocks that raw accelerometers write to recordings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int, UInt8

from wfm_jax.core.errors import InputError
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, Channel, Recording

type ChannelKey = tuple[str, str]
"""The name and the unit of a channel."""

ACCELERATION_KEYS = tuple((axis, "g") for axis in AXES)
TEMPERATURE_KEY = ("temperature", "degC")
IDLE_SLEEP_REASON = "seconds of idle sleep"
"""The key in `Recording.lost` for the time in which a motionless device stopped sampling."""
MAX_RATE_DRIFT = 0.2
"""The largest relative difference from the nominal rate that is not treated as a pause.

Real sample rates are within a few percent of the nominal rate.
"""


@dataclass(frozen=True)
class BlockBatch:
    """Consecutive valid blocks of a file. `B` is the number of blocks, and `W` their capacity.

    Attributes:
        rate_hz: The nominal sample rate.
        starts_s: The time of each block's first sample, in seconds since 1970 on the device clock.
        periods_s: The seconds between the samples of each block.
        sample_counts: The number of samples in each block, from 1 to `W`.
        per_sample: The channels that have a value for each sample, including acceleration.
        per_block: The channels that have one value for each block.
    """

    rate_hz: float
    starts_s: Float[np.ndarray, " B"]
    periods_s: Float[np.ndarray, " B"]
    sample_counts: Int[np.ndarray, " B"]
    per_sample: Mapping[ChannelKey, Float[np.ndarray, "B W"]]
    per_block: Mapping[ChannelKey, Float[np.ndarray, " B"]] = field(default_factory=dict)


def unpack_int12(packed: UInt8[np.ndarray, "*batch bytes"]) -> Int[np.ndarray, "*batch values"]:
    """Return two signed, big-endian 12-bit values for every three bytes of `packed`."""
    if padding := -packed.shape[-1] % 3:
        packed = np.pad(packed, [(0, 0)] * (packed.ndim - 1) + [(0, padding)])
    high, middle, low = (packed[..., index::3].astype(np.int16) for index in range(3))
    # Each value fills the top 12 bits, so that the arithmetic shift extends its sign.
    pairs = np.stack([high << 8 | middle, middle << 12 | low << 4], axis=-1)
    return (pairs >> 4).reshape(*packed.shape[:-1], 2 * high.shape[-1])


def convert_blocks(
    path: Path, options: ReadOptions, batches: Iterable[BlockBatch], lost_counts: Counter[str]
) -> Iterator[Recording]:
    """Convert batches of blocks to recordings, with a new clock epoch at each backward jump.

    Args:
        path: The file that the blocks come from.
        options: The read options, which determine the subject ID.
        batches: The blocks in file order.
        lost_counts: The counter that `batches` updates as it is consumed.

    Yields:
        The recordings. If anything was lost, the last has no channels and reports `lost_counts`.

    Raises:
        InputError: If there is no block.
    """
    subject_id = options.subject_of(path)
    clock_epoch = -1
    origin_s = 0
    last_sample_s = np.inf  # The first block therefore starts an epoch.
    for batch in batches:
        last_samples_s = batch.starts_s + batch.periods_s * (batch.sample_counts - 1)
        starts_epoch = batch.starts_s <= np.append(last_sample_s, last_samples_s[:-1])
        boundaries = np.union1d(np.flatnonzero(starts_epoch), [0, len(starts_epoch)])
        for first, stop in pairwise(boundaries):
            if starts_epoch[first]:
                clock_epoch += 1
                origin_s = int(batch.starts_s[first])
            last_sample_s = last_samples_s[stop - 1]
            channels = _make_channels(batch, slice(first, stop), origin_s)
            start = np.datetime64(origin_s, "s").astype("datetime64[us]")
            yield Recording(subject_id, str(path), channels, start, "device", stretch=clock_epoch)
    if clock_epoch < 0:
        raise InputError(f"{path} holds no valid raw acceleration. Download it again.")
    if lost := dict(+lost_counts):
        start = np.datetime64(origin_s, "s").astype("datetime64[us]")
        yield Recording(subject_id, str(path), (), start, "device", stretch=clock_epoch, lost=lost)


def _make_channels(batch: BlockBatch, blocks: slice, origin_s: int) -> tuple[Channel, ...]:
    starts_s = batch.starts_s[blocks] - origin_s
    sample_counts = batch.sample_counts[blocks]
    capacity = batch.per_sample[ACCELERATION_KEYS[0]].shape[1]
    sample_indices = np.arange(capacity)
    if sample_counts.min() == capacity:
        filled = slice(None)  # Unlike a mask, a slice makes no copy.
    else:
        filled = (sample_indices < sample_counts[:, None]).ravel()
    times_s = np.multiply.outer(batch.periods_s[blocks], sample_indices)
    times_s += starts_s[:, None]
    times_s = times_s.ravel()[filled]
    sample_channels = [
        Channel(name, unit, values[blocks].ravel()[filled], batch.rate_hz, times_s)
        for (name, unit), values in batch.per_sample.items()
    ]
    block_channels = [
        Channel(name, unit, values[blocks].astype(np.float32), batch.rate_hz / capacity, starts_s)
        for (name, unit), values in batch.per_block.items()
    ]
    return (*sample_channels, *block_channels)
