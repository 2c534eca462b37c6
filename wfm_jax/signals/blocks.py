"""Dividing streams into blocks of time, so that memory is bounded for a recording of any length."""

from collections.abc import Iterable, Iterator

import numpy as np

from wfm_jax.signals.preprocessing import SECOND_NS
from wfm_jax.signals.streams import Stream

BLOCK_SAMPLES = 2**18
"""Samples of one channel in a block, at most."""
_CHANNELS_PER_BLOCK = 4  # With more channels than this, blocks get shorter.
_MIN_RATE_HZ = 1e-2


def get_block_duration(streams: Iterable[Stream], min_rate_hz: float = 0) -> int:
    """Return the nanoseconds in a block of `streams`, each taken to be at least `min_rate_hz`.

    It is a power of two of seconds, so that a small change in an estimated rate moves no block.
    """
    rates = [max(stream.max_rate_hz, min_rate_hz, _MIN_RATE_HZ) for stream in streams]
    seconds = BLOCK_SAMPLES / max(*rates, sum(rates) / _CHANNELS_PER_BLOCK)
    return SECOND_NS * 2 ** int(np.log2(max(1, seconds)))


def iterate_block_starts(
    streams: list[Stream], origin_ns: int, block_ns: int, lookback_ns: int = 0
) -> Iterator[int]:
    """Yield the start times of the non-empty blocks, in order.

    Args:
        streams: The samples.
        origin_ns: Blocks start at this time plus a multiple of `block_ns`.
        block_ns: Duration of a block.
        lookback_ns: A block that starts at most this long after a sample also counts as non-empty.
    """
    first_ns = min(stream.first_ns for stream in streams)
    start_ns = origin_ns + (first_ns - origin_ns) // block_ns * block_ns
    while True:
        next_times = (stream.find_next_time(start_ns - lookback_ns) for stream in streams)
        next_ns = min((time for time in next_times if time is not None), default=None)
        if next_ns is None:
            return
        start_ns += max(0, next_ns - start_ns) // block_ns * block_ns
        yield start_ns
        start_ns += block_ns
