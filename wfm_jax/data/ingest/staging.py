"""The first pass of ingest: cut one source file into windows and stage them on disk.

One window can have samples from several files, so none is filtered until all are read. A staged
file holds each track's windows and MinHash, then its metadata as JSON, then the offset of that
JSON. It is written atomically, so an ingest can resume and be divided between machines.
"""

import errno
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from wfm_jax.core.errors import AmbiguousInputError, InputError, MissingDependencyError
from wfm_jax.core.hashing import hash64
from wfm_jax.core.names import split_unit
from wfm_jax.core.paths import open_atomic, to_path
from wfm_jax.readers import registry
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Channel, Recording
from wfm_jax.signals.channel_selection import select_channels
from wfm_jax.signals.preprocessing import SECOND_NS, Preprocessing
from wfm_jax.signals.streams import SpillBuffer
from wfm_jax.signals.track_statistics import is_worth_threading
from wfm_jax.signals.tracks import Track, group_into_tracks
from wfm_jax.signals.units import convert_units, get_unit_conversion
from wfm_jax.signals.windows import Windower

MAX_BINS_PER_SAMPLE = 30
"""Data whose samples span more grid bins, such as daily totals on a minute grid, are skipped."""
_MIN_DAILY_VALUE_SECONDS = 23 * 3600  # the length of the day on which daylight saving time begins
_FOOTER_BYTES = 8
_LABEL_COLUMNS = ["start", "end", "name", "value"]


class StagedTrack(NamedTuple):
    """The location and description of one track in a staged file. Times are in nanoseconds.

    Attributes:
        subject: Subject ID.
        dated: Whether the track has calendar times.
        clock: 0 if other files may contribute to its windows, and otherwise a hash of its samples.
        channels: Channel names, in stored order.
        summed: Names of the count channels.
        origin_ns: Start of window 0: from the Unix epoch, or from the first sample if undated.
        window_ranges: Start and stop of each run of consecutive window numbers.
        byte_offset: File position of the first window. The others follow, then the MinHash.
        minhash_size: Number of hashes in the MinHash.
        channel_hashes: Hash of each non-constant raw channel.
        time_ranges: Times of each channel's first and last sample.
        edge_bins: Index and weight of each channel's first and last bin.
        non_wear_intervals: Start and end of each interval in which the device was not worn.
    """

    subject: str
    dated: bool
    clock: int
    channels: list[str]
    summed: list[str]
    origin_ns: int
    window_ranges: list[list[int]]
    byte_offset: int
    minhash_size: int
    channel_hashes: list[int]
    time_ranges: dict[str, list[int]]
    edge_bins: dict[str, Any]
    non_wear_intervals: list[list[int]]


@dataclass
class StagedFileMetadata:
    """The result of reading one source file. The field names are keys of the staged file's JSON.

    Attributes:
        source: Path of the source file.
        error: The reason that it could not be read, or an empty string.
        origins: Its staged tracks.
        units: Unit of each staged channel.
        summed: Names of the count channels.
        rescaled: Names of the channels that were converted from another unit.
        clocks: The kinds of clock whose time zone is unknown.
        offered: Names of all its channels, including those that were not selected.
        fastest_hz: Highest sample rate of any staged channel.
        excluded: Number of windows that `--where` excluded.
        lost: Number of discarded items, by cause.
        notes: Number of occurrences of each preprocessing notice.
        claims: Name and value of a column that appears to hold the subject ID but was not used.
        by_name: Whether the subject ID was taken from the name of a file or directory.
        labels: The columns `subject, clock, dated, start, end, name, value` of each track that
            has labels, with times in nanoseconds.
    """

    source: str
    error: str = ""
    origins: list[StagedTrack] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    summed: list[str] = field(default_factory=list)
    rescaled: list[str] = field(default_factory=list)
    clocks: list[str] = field(default_factory=list)
    offered: list[str] = field(default_factory=list)
    fastest_hz: float = 0.0
    excluded: int = 0
    lost: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    claims: list[str] | None = None
    by_name: bool = False
    labels: list[dict[str, Any]] = field(default_factory=list)


class StagedFile(NamedTuple):
    """The staged file at `path`, its `metadata`, and the `rule_index` of its ingest spec rule."""

    metadata: StagedFileMetadata
    path: Path
    rule_index: int = 0


def read_staged_metadata(staged_path: Path) -> StagedFileMetadata | None:
    """Return the metadata of the file at `staged_path`, or None if it is missing or corrupt."""
    try:
        with staged_path.open("rb") as file:
            file.seek(-_FOOTER_BYTES, os.SEEK_END)
            file.seek(int.from_bytes(file.read(), "little"))
            stored = json.loads(file.read()[:-_FOOTER_BYTES])
    except OSError, ValueError:
        return None
    stored["origins"] = [StagedTrack(*values) for values in stored["origins"]]
    return StagedFileMetadata(**stored)


def stage_file(
    source_path: Path, options: ReadOptions, preprocessing: Preprocessing, staged_path: Path
) -> Path:
    """Read `source_path` with `options`, stage its windows at `staged_path` and return that path.

    A file that cannot be read is staged with only its error message. Errors that concern the
    whole ingest, such as ambiguous input or a full disk, are raised.
    """
    metadata = StagedFileMetadata(str(source_path))
    try:
        with closing(SpillBuffer(staged_path.parent)) as spill_buffer:
            recordings = registry.read_recordings(source_path, options)
            recordings = _prepare_recordings(recordings, options, preprocessing, metadata)
            tracks = group_into_tracks(recordings, preprocessing, spill_buffer, options.timezone)
            stage_tracks(tracks, options, preprocessing, staged_path, metadata)
    except AmbiguousInputError, MissingDependencyError, MemoryError:
        raise
    except Exception as error:  # Libraries raise arbitrary types, and the other files must proceed.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = str(error)
        if not isinstance(error, InputError):
            message = f"{source_path} cannot be read ({type(error).__name__}: {error})."
        failure = StagedFileMetadata(str(source_path), message)
        stage_tracks((), options, preprocessing, staged_path, failure)
    return staged_path


def stage_tracks(
    tracks: Iterable[Track],
    options: ReadOptions,
    preprocessing: Preprocessing,
    staged_path: Path,
    metadata: StagedFileMetadata,
) -> None:
    """Write the windows of `tracks` atomically to `staged_path`, updating `metadata` in place."""
    # Two jobs with the same `--part` may stage one file at the same time.
    with open_atomic(to_path(staged_path), concurrent=True) as file:
        for track in tracks:
            _write_track(file, track, options, preprocessing, metadata)
        footer = file.tell().to_bytes(_FOOTER_BYTES, "little")
        file.write(json.dumps(vars(metadata)).encode() + footer)


def _prepare_recordings(
    recordings: Iterable[Recording],
    options: ReadOptions,
    preprocessing: Preprocessing,
    metadata: StagedFileMetadata,
) -> Iterator[Recording]:
    """Select channels and convert their units, recording what was done in `metadata`."""
    lost: Counter[str] = Counter()
    available_names: dict[str, None] = {}
    clocks: set[str] = set()
    rescaled: set[str] = set()
    path = Path(metadata.source)
    path_stems = {Path(part).stem for part in (path.name.removesuffix(".gz"), *path.parts)}
    for recording in recordings:
        lost.update(recording.lost)
        available_names |= dict.fromkeys(channel.name for channel in recording.channels)
        available_names |= dict.fromkeys(split_unit(name)[0] for name in recording.left_out)
        if recording.claims and not metadata.claims:
            metadata.claims = list(recording.claims)
        metadata.by_name = recording.subject in path_stems

        recording = select_channels(recording, options, preprocessing.signal)
        daily_counts = {
            channel.name: len(channel.values)
            for channel in recording.channels
            if _is_too_coarse(channel, preprocessing)
        }
        lost["daily values, too slow for the grid"] += sum(daily_counts.values())
        channels = [channel for channel in recording.channels if channel.name not in daily_counts]
        if channels and recording.start is not None and not (options.timezone or recording.zone):
            clocks.add(recording.clock)
        rescaled.update(channel.name for channel in channels if _needs_rescaling(channel))
        yield replace(recording, channels=tuple(map(convert_units, channels)))
    metadata.clocks = sorted(clocks)
    metadata.rescaled = sorted(rescaled)
    metadata.lost = {cause: int(count) for cause, count in lost.items() if count}
    metadata.offered = list(available_names)


def _needs_rescaling(channel: Channel) -> bool:
    _, scale, offset = get_unit_conversion(channel.name, channel.unit)
    return (scale, offset) != (1, 0)


def _is_too_coarse(channel: Channel, preprocessing: Preprocessing) -> bool:
    """Detect daily values, which on a fine grid would mark the whole day as observed."""
    if channel.durations is None:
        return False
    min_seconds = channel.durations.min(initial=np.inf)
    bin_count = min_seconds * preprocessing.rate_hz
    return bool(min_seconds >= _MIN_DAILY_VALUE_SECONDS and bin_count > MAX_BINS_PER_SAMPLE)


def _write_track(
    file: IO[bytes],
    track: Track,
    options: ReadOptions,
    preprocessing: Preprocessing,
    metadata: StagedFileMetadata,
) -> None:
    clock = 0
    time_shift_ns = 0
    if track.streams:
        windower = Windower(track, preprocessing, options, is_worth_threading(track))
        byte_offset = file.tell()
        window_numbers = _write_windows(file, windower, track.excluded)
        for name, (unit, is_summed) in windower.channels.items():
            metadata.units[name] = metadata.units.get(name) or unit
            if is_summed and name not in metadata.summed:
                metadata.summed.append(name)
        if track.excluded:
            metadata.excluded += len(window_numbers)
            return
        file.write(windower.statistics.minhash.astype("<u8").data)
        time_shift_ns = 0 if track.dated else windower.origin
        staged = _describe_track(track, windower, window_numbers, byte_offset, time_shift_ns)
        clock = staged.clock
        metadata.origins.append(staged)
        rates_hz = _list_sample_rates(track, windower, preprocessing)
        metadata.fastest_hz = max(metadata.fastest_hz, *rates_hz, 0.0)
        metadata.notes = dict(Counter(metadata.notes) + windower.statistics.notes)
    if columns := _get_label_columns(track, options, time_shift_ns):
        metadata.labels.append(
            columns | {"subject": track.subject, "clock": clock, "dated": track.dated}
        )


def _write_windows(file: IO[bytes], windower: Windower, excluded: bool) -> Int[np.ndarray, " W"]:
    """Write the windows, unless their track is `excluded`, and return their numbers."""
    window_numbers = []
    for windows in windower:
        window_numbers.append(windows.indices)
        if not excluded:
            file.write(np.ascontiguousarray(windows.values, "<f4").data)
    return np.concatenate(window_numbers)


def _list_sample_rates(
    track: Track, windower: Windower, preprocessing: Preprocessing
) -> list[float]:
    """Return the channels' rates in Hz. Values with durations count as being at the grid's rate."""
    channels = windower.statistics.channels.values()
    rates_hz = [SECOND_NS / channel.step_ns for channel in channels if channel.step_ns]
    if any(stream.max_duration_ns for stream in track.streams.values()):
        rates_hz.append(preprocessing.rate_hz)
    return rates_hz


def _describe_track(
    track: Track,
    windower: Windower,
    window_numbers: Int[np.ndarray, " W"],
    byte_offset: int,
    time_shift_ns: int,
) -> StagedTrack:
    statistics = windower.statistics
    channels = statistics.channels
    sample_identity = {
        name: [channel.hash, channel.first - time_shift_ns, channel.last - time_shift_ns]
        for name, channel in channels.items()
    }
    runs = np.split(window_numbers, np.flatnonzero(np.diff(window_numbers) > 1) + 1)
    non_wear_intervals = np.concatenate([statistics.still_intervals, statistics.zero_intervals])
    return StagedTrack(
        subject=track.subject,
        dated=track.dated,
        clock=hash64(sample_identity) if track.is_conflicting or not track.dated else 0,
        channels=list(windower.channels),
        summed=[name for name, (_, is_summed) in windower.channels.items() if is_summed],
        origin_ns=windower.origin - time_shift_ns,
        window_ranges=[[int(run[0]), int(run[-1]) + 1] for run in runs if len(run)],
        byte_offset=byte_offset,
        minhash_size=len(statistics.minhash),
        channel_hashes=sorted(
            {channel.hash for channel in channels.values() if channel.is_varying}
        ),
        time_ranges={name: [channel.first, channel.last] for name, channel in channels.items()},
        edge_bins=windower.edge_bins,
        non_wear_intervals=(non_wear_intervals - time_shift_ns).tolist(),
    )


def _get_label_columns(track: Track, options: ReadOptions, time_shift_ns: int) -> dict[Any, Any]:
    """Return the track's labels, and those that the ingest spec assigns to its whole file."""
    file_labels = []
    if track.streams:
        for assignment in options.labels:
            name, _, value = assignment.partition("=")
            file_labels.append((track.first, track.last + SECOND_NS, name, value))
    if not track.labels and not file_labels:
        return {}
    labels = pd.concat([*track.labels, pd.DataFrame(file_labels, columns=_LABEL_COLUMNS)])
    labels = labels.assign(
        start=labels["start"].astype(int) - time_shift_ns,
        end=labels["end"].astype(int) - time_shift_ns,
        value=labels["value"].astype("str"),
    )
    return labels.to_dict("list")
