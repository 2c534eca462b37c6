"""The second pass of ingest: order staged windows by subject and time, and merge their parts."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt64

from wfm_jax.core.errors import InputError
from wfm_jax.data.ingest.staging import StagedTrack
from wfm_jax.signals.preprocessing import Preprocessing

_FILTER_EDGE_SAMPLES = 16  # samples in which the filtered ends of two waveform files may overlap
_SAMPLE_BYTES = 4
_HASH_BYTES = 8
_MAX_OPEN_FILES = 64
_READ_BUFFER_BYTES = 2**17


class TrackLocation(NamedTuple):
    """A staged `track` in `staged_path`, read from `source` under the spec's rule `rule_index`."""

    track: StagedTrack
    staged_path: Path
    source: str
    rule_index: int


class MergedWindow(NamedTuple):
    """One window with the samples of all the tracks that overlap it.

    Attributes:
        subject: Subject ID.
        dated: Whether `start_ns` counts from the Unix epoch, or else from the recording's start.
        clock: The `StagedTrack.clock` of its tracks.
        start_ns: Start time in nanoseconds.
        channel_hashes: Hashes of the non-constant raw channels of its tracks.
        has_non_wear: Whether it overlaps a non-wear interval.
        values: Samples of all the dataset's channels, NaN where missing.
    """

    subject: str
    dated: bool
    clock: int
    start_ns: int
    channel_hashes: list[int]
    has_non_wear: bool
    values: Float[np.ndarray, "C L"]


class _WindowPart(NamedTuple):
    """One track's contribution to a window. Parts with the same `key` are merged.

    The key is `(undated, recording, start_ns, clock)`: dated windows sort first, by time, and
    undated ones follow, one recording at a time.
    """

    key: tuple[bool, int, int, int]
    position: int  # among the track's staged windows
    window_number: int
    location: TrackLocation


class _PartialBin(NamedTuple):
    """One track's value for a bin that it covers only in part."""

    weight: float
    value: float
    location: TrackLocation


class WindowMerger:
    """Reads staged tracks and merges their windows onto `channel_names`.

    Attributes:
        duplicate_count: Windows seen so far of recordings that duplicate another of their subject.
    """

    def __init__(self, channel_names: list[str], preprocessing: Preprocessing) -> None:
        self.duplicate_count = 0
        self._channel_names = channel_names
        self._channel_indices = {name: index for index, name in enumerate(channel_names)}
        self._preprocessing = preprocessing
        self._open_file = functools.lru_cache(_MAX_OPEN_FILES)(_FileHandle)

    def read_minhash(self, location: TrackLocation) -> UInt64[np.ndarray, " M"]:
        """Return the MinHash of the track at `location`."""
        track = location.track
        window_count = sum(stop - start for start, stop in track.window_ranges)
        stored = self._read_bytes(location, window_count, _HASH_BYTES * track.minhash_size)
        return np.frombuffer(stored, "<u8")

    def iterate_windows(self, locations: list[TrackLocation]) -> Iterator[MergedWindow]:
        """Yield the merged windows of the tracks at `locations`, which belong to one subject.

        Raises:
            InputError: If two tracks have different values for one channel at the same time.
        """
        _check_single_source(locations)
        for key, group in groupby(self._list_parts(locations), attrgetter("key")):
            undated, _, start_ns, clock = key
            parts = list(group)
            tracks = [part.location.track for part in parts]
            channel_hashes = tracks[0].channel_hashes
            if len(parts) > 1:
                channel_hashes = sorted(set().union(*(track.channel_hashes for track in tracks)))
            if clock:  # Equal nonzero clocks are hashes of identical samples.
                self.duplicate_count += len(parts) - 1
            stop_ns = start_ns + self._preprocessing.window_ns
            has_non_wear = any(
                begin < stop_ns and end > start_ns
                for track in tracks
                for begin, end in track.non_wear_intervals
            )
            values = self._merge_parts(parts)
            yield MergedWindow(
                tracks[0].subject,
                not undated,
                clock,
                start_ns,
                channel_hashes,
                has_non_wear,
                values,
            )

    def _list_parts(self, locations: list[TrackLocation]) -> list[_WindowPart]:
        """Return all staged windows sorted by key, with ties in the order of `locations`."""
        parts = []
        window_ns = self._preprocessing.window_ns
        for location in locations:
            track = location.track
            recording = 0 if track.dated else track.clock
            numbers = chain.from_iterable(range(*bounds) for bounds in track.window_ranges)
            for position, number in enumerate(numbers):
                key = not track.dated, recording, track.origin_ns + number * window_ns, track.clock
                parts.append(_WindowPart(key, position, number, location))
        return sorted(parts, key=attrgetter("key"))

    def _get_window_bytes(self, track: StagedTrack) -> int:
        return _SAMPLE_BYTES * len(track.channels) * self._preprocessing.samples

    def _read_bytes(self, location: TrackLocation, position: int, byte_count: int) -> bytes:
        file = self._open_file(location.staged_path).file
        file.seek(location.track.byte_offset + position * self._get_window_bytes(location.track))
        return file.read(byte_count)

    def _read_part(self, part: _WindowPart) -> Float[np.ndarray, "staged L"]:
        track = part.location.track
        stored = self._read_bytes(part.location, part.position, self._get_window_bytes(track))
        return np.frombuffer(stored, "<f4").reshape(len(track.channels), -1)

    def _merge_parts(self, parts: list[_WindowPart]) -> Float[np.ndarray, "C L"]:
        if len(parts) == 1 and parts[0].location.track.channels == self._channel_names:
            return self._read_part(parts[0])
        shape = len(self._channel_names), self._preprocessing.samples
        values = np.full(shape, np.nan, np.float32)
        max_conflicts = _FILTER_EDGE_SAMPLES if self._preprocessing.is_waveform else 0
        partial_bins: dict[tuple[str, int], list[_PartialBin]] = defaultdict(list)
        for part in parts:
            names = part.location.track.channels
            indices = [self._channel_indices[name] for name in names]
            part_values = self._read_part(part)
            if len(parts) > 1:
                part_values = _extract_partial_bins(part, part_values, partial_bins)
                has_conflict = (np.abs(part_values - values[indices]) > 0).sum(1) > max_conflicts
                if has_conflict.any():
                    locations = [other.location for other in parts]
                    raise _make_conflict_error(locations, names[has_conflict.argmax()])
                part_values = np.fmax(values[indices], part_values)
            values[indices] = part_values
        for (name, sample_index), bins in partial_bins.items():
            position = self._channel_indices[name], sample_index
            if np.isnan(values[position]):  # Otherwise one track covers the whole bin.
                values[position] = _combine_partial_bins(name, bins)
        return values


class _FileHandle:
    """An open file that is closed when the LRU cache evicts it."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb", buffering=_READ_BUFFER_BYTES)

    def __del__(self) -> None:
        self.file.close()


def _extract_partial_bins(
    part: _WindowPart,
    values: Float[np.ndarray, "staged L"],
    partial_bins: dict[tuple[str, int], list[_PartialBin]],
) -> Float[np.ndarray, "staged L"]:
    """Append the track's edge bins to `partial_bins`, and return `values` with NaN in them."""
    values = values.copy()
    track = part.location.track
    for name, edge_bins in track.edge_bins.items():
        for bin_index, weight in dict(edge_bins).items():  # The two ends may be the same bin.
            window_number, sample_index = divmod(bin_index, values.shape[1])
            if window_number == part.window_number:
                position = track.channels.index(name), sample_index
                partial_bin = _PartialBin(weight, values[position], part.location)
                partial_bins[name, sample_index].append(partial_bin)
                values[position] = np.nan
    return values


def _combine_partial_bins(name: str, bins: list[_PartialBin]) -> float:
    """Return the value of a bin of channel `name` in which one file ends and another begins.

    Of tracks that overlap in time, only the one with the largest weight is used.
    """
    used: list[_PartialBin] = []
    for candidate in sorted(bins, key=lambda partial_bin: -partial_bin.weight):
        location = candidate.location
        overlapping = [other for other in used if _has_overlap(other.location, location, name)]
        for other in overlapping:
            same_range = _get_time_range(other.location, name) == _get_time_range(location, name)
            if same_range and other.weight == candidate.weight and other.value != candidate.value:
                locations = [location, *(each.location for each in overlapping)]
                raise _make_conflict_error(locations, name)
        if not overlapping:
            used.append(candidate)
    weights, values = np.array([(each.weight, each.value) for each in used], float).T
    if name in used[0].location.track.summed:
        return values.sum()
    return np.average(values, weights=weights)


def _get_time_range(location: TrackLocation, name: str) -> list[int]:
    """Return the range of channel `name`. `enmo` is computed from the axes and uses theirs."""
    return location.track.time_ranges.get(name) or location.track.time_ranges["x"]


def _has_overlap(first: TrackLocation, second: TrackLocation, name: str) -> bool:
    first_start, first_end = _get_time_range(first, name)
    second_start, second_end = _get_time_range(second, name)
    return first_start <= second_end and second_start <= first_end


def _check_single_source(locations: list[TrackLocation]) -> None:
    """Raise InputError if two rules of the ingest spec supply one channel at the same time."""
    rule_indices = {location.rule_index for location in locations}
    if len(rule_indices) == 1:
        return
    ranges = [
        (time_range, name, location)
        for location in locations
        if not location.track.clock
        for name, time_range in location.track.time_ranges.items()
    ]
    # For each channel and rule, the track that ends last among those visited.
    latest: dict[tuple[str, int], TrackLocation] = {}
    for (_, end), name, location in sorted(ranges, key=lambda entry: entry[0]):
        for rule_index in rule_indices - {location.rule_index}:
            other = latest.get((name, rule_index))
            if other and _has_overlap(other, location, name):
                raise InputError(
                    f"{other.source} and {location.source} are two sources of '{name}' for "
                    f"subject '{location.track.subject}'. Skip one in the spec, or rename its "
                    "channel."
                )
        previous = latest.get((name, location.rule_index))
        if not previous or previous.track.time_ranges[name][1] < end:
            latest[name, location.rule_index] = location


def _make_conflict_error(locations: list[TrackLocation], name: str) -> InputError:
    sources = [location.source for location in locations if name in location.track.channels]
    return InputError(
        f"{' and '.join(dict.fromkeys(sources))} give different '{name}' for subject "
        f"'{locations[0].track.subject}' at the same time. Remove one, or distinguish the subjects "
        "with --subject or --subject-from."
    )
