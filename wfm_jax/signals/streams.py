"""The samples of one channel, read by time range from memory or from a temporary file."""

import os
import tempfile
from bisect import bisect_left
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

_MAX_BYTES_IN_MEMORY = 2**23
_MAX_PENDING_WRITES = 4

type Column = Any
"""A NumPy array, or a lazy sequence that supports an integer index and a bounded slice."""


class Samples(NamedTuple):
    """Samples of one channel, in time order.

    Attributes:
        times: Timestamps in nanoseconds.
        values: Sample values, NaN where missing.
        durations: Nanoseconds that each value covers, or None for instantaneous samples.
    """

    times: Int[np.ndarray, " N"]
    values: Float[np.ndarray, " N"]
    durations: Int[np.ndarray, " N"] | None = None

    def take(self, indices: np.ndarray) -> Samples:
        """Return the samples at `indices`, an integer or Boolean array."""
        durations = None if self.durations is None else self.durations[indices]
        return Samples(self.times[indices], self.values[indices], durations)

    def drop_missing(self) -> Samples:
        """Return the samples whose value is finite."""
        is_finite = np.isfinite(self.values)
        return self if is_finite.all() else self.take(is_finite)


@dataclass(frozen=True, slots=True)
class RegularTimes:
    """A column of evenly spaced timestamps that are computed on demand."""

    first_ns: int
    step_ns: float

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            offsets = np.arange(index.start, index.stop) * self.step_ns
            return np.rint(offsets, out=offsets).astype(np.int64) + self.first_ns
        return self.first_ns + round(index * self.step_ns)


@dataclass(frozen=True, slots=True)
class _SpilledArray:
    """A column in a file, read on demand. Pages of a memory map would count as resident memory."""

    file: IO[bytes]
    offset: int
    dtype: np.dtype
    pending_write: Future[None]

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self[index : index + 1][0]
        self.pending_write.result()
        byte_count = (index.stop - index.start) * self.dtype.itemsize
        offset = self.offset + index.start * self.dtype.itemsize
        return np.frombuffer(os.pread(self.file.fileno(), byte_count, offset), self.dtype)


class SpillBuffer:
    """Stores the first 8 MiB of arrays in memory, and the rest in an unnamed temporary file.

    Args:
        directory: Directory of the temporary file, or None for the system's default.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self._directory = directory
        self._total_bytes = 0
        self._spilled_bytes = 0
        self._file: IO[bytes] | None = None
        self._writer = ThreadPoolExecutor(1)
        self._pending_writes: deque[Future[None]] = deque()

    def store_array(self, array: np.ndarray) -> Column:
        """Return `array` itself, or a lazy column while a background thread writes it to disk."""
        self._total_bytes += array.nbytes
        if self._total_bytes <= _MAX_BYTES_IN_MEMORY:
            return array
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        if len(self._pending_writes) >= _MAX_PENDING_WRITES:
            self._pending_writes.popleft().result()
        pending_write = self._writer.submit(_append_array, self._file, array)
        self._pending_writes.append(pending_write)
        column = _SpilledArray(self._file, self._spilled_bytes, array.dtype, pending_write)
        self._spilled_bytes += array.nbytes
        return column

    def close(self) -> None:
        """Wait for pending writes and delete the temporary file."""
        self._writer.shutdown()
        if self._file:
            self._file.close()


def _append_array(file: IO[bytes], array: np.ndarray) -> None:
    file.write(np.ascontiguousarray(array).data)
    file.flush()


class SampleRange(NamedTuple):
    """A contiguous range of rows in columns that are sorted by time.

    Attributes:
        times: Timestamps in nanoseconds, before `shift_ns` is added.
        values: Sample values.
        durations: Nanoseconds that each value covers, or None.
        row_hashes: Hash of the table row that each value came from, or None.
        start_index: Index of the first sample of the range.
        stop_index: Index after its last sample.
        first_ns: Time of the first sample, including `shift_ns`.
        last_ns: Time of the last sample, including `shift_ns`.
        shift_ns: Offset from `times` to local time.
    """

    times: Column
    values: Column
    durations: Column | None
    row_hashes: Column | None
    start_index: int
    stop_index: int
    first_ns: int
    last_ns: int
    shift_ns: int = 0

    def find_index(self, time_ns: int) -> int:
        """Return the index of the first sample at or after `time_ns`, or `stop_index` if none."""
        if time_ns <= self.first_ns:
            return self.start_index
        if time_ns > self.last_ns:
            return self.stop_index
        return bisect_left(self.times, time_ns - self.shift_ns, self.start_index, self.stop_index)

    def get_time(self, index: int) -> int:
        """Return the local time of the sample at `index`. The two ends need no disk read."""
        if index == self.start_index:
            return self.first_ns
        if index == self.stop_index - 1:
            return self.last_ns
        return int(self.times[index]) + self.shift_ns

    def read_times(self, rows: slice) -> Int[np.ndarray, " N"]:
        """Return the local times of the samples in `rows`."""
        return self.times[rows] + self.shift_ns if self.shift_ns else self.times[rows]


@dataclass
class Stream:
    """All samples of one channel of a track.

    Attributes:
        name: Channel name.
        unit: Channel unit.
        summed: Whether the channel is a count, which is summed into a bin instead of averaged.
        ranges: The samples. Ranges may be out of order and may overlap.
        max_duration_ns: The longest duration of a sample, or 0 if all are instantaneous.
        max_rate_hz: The highest sample rate of any range.
    """

    name: str
    unit: str
    summed: bool
    ranges: list[SampleRange] = field(default_factory=list)
    max_duration_ns: int = 0
    max_rate_hz: float = 0.0

    @property
    def first_ns(self) -> int:
        """Time of the first sample."""
        return min(sample_range.first_ns for sample_range in self.ranges)

    @property
    def last_ns(self) -> int:
        """Time of the last sample."""
        return max(sample_range.last_ns for sample_range in self.ranges)

    def find_next_time(self, time_ns: int) -> int | None:
        """Return the time of the first sample at or after `time_ns`, or None if there is none."""
        next_times = (
            sample_range.get_time(sample_range.find_index(time_ns))
            for sample_range in self.ranges
            if sample_range.last_ns >= time_ns
        )
        return min(next_times, default=None)

    def read_samples(self, start_ns: int, stop_ns: int) -> Samples:
        """Return the samples in `[start_ns, stop_ns)` in time order, without exact duplicates."""
        parts = [
            (part, slice(part.find_index(start_ns), part.find_index(stop_ns)))
            for part in self.ranges
            if part.last_ns >= start_ns and part.first_ns < stop_ns
        ]
        if not parts:
            return Samples(np.zeros(0, np.int64), np.zeros(0, np.float32))
        times = _concatenate([part.read_times(rows) for part, rows in parts])
        values = _concatenate([np.asarray(part.values[rows], np.float32) for part, rows in parts])
        durations = None
        if self.max_duration_ns:
            durations = _concatenate([_read_or_zeros(part.durations, rows) for part, rows in parts])
        samples = Samples(times, values, durations)
        if (times[1:] > times[:-1]).all():
            return samples
        return _sort_and_deduplicate(samples, parts)


def _sort_and_deduplicate(samples: Samples, parts: list[tuple[SampleRange, slice]]) -> Samples:
    """Sort `samples`, which were read from `parts`, and drop those equal in every column."""
    row_hashes = _concatenate([_read_or_zeros(part.row_hashes, rows) for part, rows in parts])
    # The shift distinguishes the two occurrences of an hour that a clock change repeats.
    shifts = np.repeat(
        [part.shift_ns for part, _ in parts], [rows.stop - rows.start for _, rows in parts]
    )
    # np.lexsort takes the primary key, the time, last.
    keys = [row_hashes ^ shifts, *(column for column in samples[::-1] if column is not None)]
    order = np.lexsort(keys)
    differs_from_previous = np.any([key[order][1:] != key[order][:-1] for key in keys], 0)
    return samples.take(order[np.r_[True, differs_from_previous]])


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays`, without a copy if there is only one."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _read_or_zeros(column: Column | None, rows: slice) -> Int[np.ndarray, " N"]:
    return np.zeros(rows.stop - rows.start, int) if column is None else column[rows]
