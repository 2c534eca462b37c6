"""Grouping a file's recordings into tracks: one for each subject and continuous clock."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.recording import Channel, Recording
from wfm_jax.signals.local_time import get_utc_offset, split_at_clock_changes
from wfm_jax.signals.preprocessing import SECOND_NS, Preprocessing
from wfm_jax.signals.streams import Column, RegularTimes, SampleRange, SpillBuffer, Stream

_YEAR_SECONDS = 365.25 * 86_400
_EPOCH_YEAR = 1970
_SAMPLES_PER_COMPARISON = 4096


@dataclass
class Track:
    """The channels and timed labels of one subject, on one clock.

    Attributes:
        subject: Subject id.
        source: Name of the source file, for messages.
        dated: Whether times are local nanoseconds since 1970, instead of since an unknown start.
        clock_aligned: Whether waveform windows follow the clock instead of the first sample.
        excluded: Whether a filter such as `--where` excluded these samples.
        streams: The samples, by channel name.
        labels: Tables with `start` and `end` in nanoseconds on the track's clock.
        is_conflicting: Whether it overlaps another track of its file and has different samples.
    """

    subject: str
    source: str
    dated: bool
    clock_aligned: bool
    excluded: bool
    streams: dict[str, Stream] = field(default_factory=dict)
    labels: list[pd.DataFrame] = field(default_factory=list)
    is_conflicting: bool = False

    @property
    def first(self) -> int:
        """Time of the first sample, in nanoseconds."""
        return min(stream.first_ns for stream in self.streams.values())

    @property
    def last(self) -> int:
        """Time of the last sample, in nanoseconds."""
        return max(stream.last_ns for stream in self.streams.values())

    def get_or_add_stream(self, channel: Channel | Stream) -> Stream:
        """Return the stream with the name of `channel`, adding an empty one if there is none.

        Raises:
            InputError: If the stream has another unit, or the track has too many channels.
        """
        name = channel.name
        stream = self.streams.setdefault(name, Stream(name, channel.unit, channel.summed))
        if stream.unit != channel.unit:
            raise InputError(
                f"{self.source}: channel '{name}' has two units, {stream.unit or 'none'} and "
                f"{channel.unit or 'none'}. Convert one of them."
            )
        if len(self.streams) > limits.MAX_CHANNELS:
            raise InputError(
                f"{self.source} has more than {limits.MAX_CHANNELS} channels. "
                "Select a subset with --channels."
            )
        return stream


class _ClockInterval(NamedTuple):
    """An interval of a recording's clock, its shift to local time, and the track that stores it."""

    track: Track
    start_ns: int
    stop_ns: int
    shift_ns: int


def group_into_tracks(
    recordings: Iterable[Recording],
    preprocessing: Preprocessing,
    spill_buffer: SpillBuffer | None = None,
    zone: str | None = None,
) -> Iterator[Track]:
    """Group the recordings of one file by subject and clock, and shift them to local time.

    Args:
        recordings: What a reader yields for the file, in any order.
        preprocessing: The target grid.
        spill_buffer: Storage for the samples. If None, the tracks refer to the recordings' arrays.
        zone: Time zone for UTC and device clocks. It overrides the zone that a recording names.

    Yields:
        One track for each subject, and another for each clock epoch that conflicts with it.

    Raises:
        InputError: If timestamps are implausible, or a channel has two units.
    """
    groups: dict[tuple[str, bool, bool], dict[Hashable, Track]] = {}
    clock_offsets: dict[str, int] = {}
    for recording in recordings:
        subject = recording.subject
        tracks = groups.setdefault((subject, recording.start is not None, recording.excluded), {})
        origin_ns = _get_origin(recording)
        recording_zone = None if recording.clock == "local" else zone or recording.zone
        if recording.start is not None and recording_zone and recording.clock == "device":
            clock_offsets.setdefault(subject, get_utc_offset(recording.start, recording_zone))
        clock_offset_ns = clock_offsets.get(subject, 0)
        assign_to_tracks = partial(
            _assign_to_tracks, tracks, recording, preprocessing, recording_zone, clock_offset_ns
        )
        for channel, samples in _store_channels(recording, origin_ns, preprocessing, spill_buffer):
            for interval in assign_to_tracks(samples.first_ns, samples.last_ns):
                _add_samples(interval, channel, samples)
        if recording.labels is not None and len(recording.labels):
            starts = origin_ns + _to_nanoseconds(recording.labels["start"].to_numpy())
            ends = origin_ns + _to_nanoseconds(recording.labels["end"].to_numpy())
            labels = recording.labels.assign(start=starts, end=ends)
            for interval in assign_to_tracks(starts.min(), starts.max()):
                _add_labels(interval, labels)
    for tracks in groups.values():
        yield from _merge_tracks(list(tracks.values()))


def _assign_to_tracks(
    tracks: dict[Hashable, Track],
    recording: Recording,
    preprocessing: Preprocessing,
    zone: str | None,
    clock_offset_ns: int,
    first_ns: int,
    last_ns: int,
) -> Iterator[_ClockInterval]:
    """Split `[first_ns, last_ns]` at clock changes, adding to `tracks` any that the parts need."""
    dated = recording.start is not None
    # Binned data from a repeated hour share that hour's bins. Waveforms cannot be combined so.
    use_one_track = dated and not preprocessing.is_waveform
    if zone:
        intervals = split_at_clock_changes(first_ns, last_ns, zone, clock_offset_ns)
    else:
        intervals = [(first_ns, last_ns + 1, 0)]
    for start_ns, stop_ns, shift_ns in intervals:
        key = None if use_one_track else (recording.stretch, shift_ns)
        if key not in tracks:
            tracks[key] = Track(
                recording.subject,
                recording.source,
                dated,
                recording.clock_aligned,
                recording.excluded,
            )
        yield _ClockInterval(tracks[key], start_ns, stop_ns, shift_ns)


def _get_origin(recording: Recording) -> int:
    """Return the start of `recording` in nanoseconds since 1970, or 0 if it is undated."""
    if recording.start is None:
        return 0
    microseconds = int(recording.start.astype("M8[us]").astype(np.int64))
    _check_timestamp(recording, microseconds / 1e6)
    return microseconds * 1000


def _to_year(seconds: float) -> float:
    return _EPOCH_YEAR + seconds / _YEAR_SECONDS


def _check_timestamp(recording: Recording, seconds: float) -> None:
    min_year, max_year = limits.YEAR_RANGE
    year = _to_year(seconds)
    if not min_year <= year <= max_year:
        raise InputError(
            f"{recording.source} has a timestamp in the year {year:.0f}, outside {min_year} to "
            f"{max_year}. Correct it, or check --time-unit and --rate."
        )


def _to_nanoseconds(seconds: np.ndarray) -> np.ndarray:
    scaled = np.multiply(seconds, SECOND_NS, dtype=float)
    return np.rint(scaled, out=scaled).astype(np.int64)


def _store_channels(
    recording: Recording,
    origin_ns: int,
    preprocessing: Preprocessing,
    spill_buffer: SpillBuffer | None,
) -> Iterator[tuple[Channel, SampleRange]]:
    """Yield each non-empty channel of `recording` with a range that covers all its samples."""

    def store_array(array: np.ndarray) -> Column:
        return spill_buffer.store_array(array) if spill_buffer else array

    def check_offsets(*offsets_s: float) -> None:
        for offset_s in offsets_s:
            _check_timestamp(recording, origin_ns / SECOND_NS + offset_s)

    # Channels often share one array of times, which is then stored once.
    stored_times: dict[int, tuple[Column, int, int]] = {}
    for channel in recording.channels:
        count = len(channel.values)
        if not count:
            continue
        if channel.times is None:
            step_s = 1 / preprocessing.snap_sample_rate(channel.rate_hz)
            check_offsets(channel.offset_s, channel.offset_s + count * step_s)
            first_ns = origin_ns + round(channel.offset_s * SECOND_NS)
            times = RegularTimes(first_ns, step_s * SECOND_NS)
            last_ns = times[count - 1]
        else:
            check_offsets(channel.times[0], channel.times[-1])
            key = id(channel.times)
            if key not in stored_times:
                times_ns = origin_ns + _to_nanoseconds(channel.times)
                stored_times[key] = store_array(times_ns), int(times_ns[0]), int(times_ns[-1])
            times, first_ns, last_ns = stored_times[key]
        durations = row_hashes = None
        if channel.durations is not None:
            durations = store_array(_to_nanoseconds(channel.durations))
        if channel.rows is not None:
            row_hashes = store_array(channel.rows.view(np.int64))
        values = store_array(channel.values)
        samples = SampleRange(times, values, durations, row_hashes, 0, count, first_ns, last_ns)
        yield channel, samples


def _add_samples(interval: _ClockInterval, channel: Channel, samples: SampleRange) -> None:
    """Add those of `samples` that lie in `interval` to its track, shifted to local time."""
    stream = interval.track.get_or_add_stream(channel)
    start_index = samples.find_index(interval.start_ns)
    stop_index = samples.find_index(interval.stop_ns)
    if start_index < stop_index:
        shifted = samples._replace(
            start_index=start_index,
            stop_index=stop_index,
            first_ns=samples.get_time(start_index) + interval.shift_ns,
            last_ns=samples.get_time(stop_index - 1) + interval.shift_ns,
            shift_ns=interval.shift_ns,
        )
        stream.ranges.append(shifted)
    stream.max_rate_hz = max(stream.max_rate_hz, channel.rate_hz)
    if channel.durations is not None:
        max_duration_ns = round(channel.durations.max() * SECOND_NS)
        stream.max_duration_ns = max(stream.max_duration_ns, max_duration_ns)


def _add_labels(interval: _ClockInterval, labels: pd.DataFrame) -> None:
    """Add those of `labels` that start in `interval` to its track, shifted to local time."""
    inside = labels[(labels["start"] >= interval.start_ns) & (labels["start"] < interval.stop_ns)]
    shifted = inside.assign(
        start=inside["start"] + interval.shift_ns, end=inside["end"] + interval.shift_ns
    )
    interval.track.labels.append(shifted)


def _merge_tracks(tracks: list[Track]) -> Iterator[Track]:
    """Merge a subject's `tracks` into the first with samples, except those that conflict."""
    if not tracks:
        return
    for track in tracks:
        track.streams = {name: stream for name, stream in track.streams.items() if stream.ranges}
    primary, *others = sorted(tracks, key=lambda track: not track.streams)
    for track in others:
        track.is_conflicting = any(
            _streams_conflict(primary.streams[name], track.streams[name], track.dated)
            for name in track.streams.keys() & primary.streams.keys()
        )
        if not track.is_conflicting:
            _extend_track(primary, track)
    for track in (primary, *(track for track in others if track.is_conflicting)):
        _check_time_span(track)
        yield track


def _extend_track(target: Track, source: Track) -> None:
    target.labels += source.labels
    for stream in source.streams.values():
        merged = target.get_or_add_stream(stream)
        merged.ranges += stream.ranges
        merged.max_duration_ns = max(merged.max_duration_ns, stream.max_duration_ns)
        merged.max_rate_hz = max(merged.max_rate_hz, stream.max_rate_hz)


def _check_time_span(track: Track) -> None:
    max_span_ns = limits.MAX_SPAN_YEARS * _YEAR_SECONDS * SECOND_NS
    if not track.streams or track.last - track.first <= max_span_ns:
        return
    first_year, last_year = (_to_year(time / SECOND_NS) for time in (track.first, track.last))
    years = f" ({first_year:.0f} to {last_year:.0f})" if track.dated else ""
    raise InputError(
        f"{track.source}: the timestamps of subject '{track.subject}' span more than "
        f"{limits.MAX_SPAN_YEARS} years{years}. Correct or remove the outlier."
    )


def _streams_conflict(primary: Stream, other: Stream, dated: bool) -> bool:
    """Return whether `primary` and `other` overlap in time but are not the same recording."""
    if not dated and isinstance(other.ranges[0].times, RegularTimes):
        return True  # Clips without any clock cannot be aligned.
    block_ns = round(_SAMPLES_PER_COMPARISON / (other.max_rate_hz or 1) * SECOND_NS)
    stop_ns = other.first_ns
    while (start_ns := primary.find_next_time(stop_ns)) is not None and start_ns <= other.last_ns:
        stop_ns = min(other.last_ns + 1, start_ns + block_ns)
        left = primary.read_samples(start_ns, stop_ns).drop_missing()
        right = other.read_samples(start_ns, stop_ns).drop_missing()
        common_times, left_indices, right_indices = np.intersect1d(
            left.times, right.times, return_indices=True
        )
        # Packets that arrived out of order fill a few gaps in each other, whereas the samples of
        # two separate recordings interleave throughout.
        insertion_indices = np.searchsorted(left.times, np.setdiff1d(right.times, common_times))
        max_insertions = max(2, min(len(left.times), len(right.times), 256) / 4)
        if len(np.unique(insertion_indices)) > max_insertions:
            return True
        if (left.values[left_indices] != right.values[right_indices]).any():
            return True
    return False
