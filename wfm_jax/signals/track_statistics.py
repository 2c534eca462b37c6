"""The first pass over a track: statistics that cannot be computed from a single block."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import xxhash
from jaxtyping import Float, Int, UInt64

from wfm_jax.core.errors import AmbiguousInputError
from wfm_jax.core.thread_pool import map_in_threads
from wfm_jax.readers.intervals import find_true_runs
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES, estimate_regular_period, estimate_sample_period
from wfm_jax.signals import acceleration
from wfm_jax.signals.blocks import BLOCK_SAMPLES, get_block_duration, iterate_block_starts
from wfm_jax.signals.minhash import compute_minhash, merge_minhashes
from wfm_jax.signals.preprocessing import SECOND_NS, Preprocessing
from wfm_jax.signals.streams import Stream
from wfm_jax.signals.tracks import Track

_HOUR_NS = 3600 * SECOND_NS
_CLOCK_CHANGE_HOURS = (1, 2, 3)
_MAX_REPEATED_FRACTION = 0.1
_MAX_STEPS_SAMPLED = 2**14
_MIN_REGULAR_STEPS = 8
_MIN_VALUE_CHANGES = 8
_MIN_SAMPLES_FOR_THREADS = 16 * BLOCK_SAMPLES


@dataclass(frozen=True)
class ChannelStatistics:
    """Statistics of the observed samples of one channel.

    Attributes:
        hash: Hash of the values.
        is_varying: Whether the values change often enough for `hash` to identify a subject.
        first: Time of the first sample, in nanoseconds.
        last: Time of the last sample, in nanoseconds.
        step_ns: Typical time between samples, or 0 if there are fewer than two.
        row_period_ns: Time between rows, observed or not, if they are evenly spaced, and else 0.
        minhash: MinHash signature of the values.
        repeat_count: Number of samples with the same timestamp as the previous one.
    """

    hash: int
    is_varying: bool
    first: int
    last: int
    step_ns: float
    row_period_ns: int
    minhash: UInt64[np.ndarray, " M"]
    repeat_count: int


def _make_empty_intervals() -> Int[np.ndarray, "0 2"]:
    return np.zeros((0, 2), int)


@dataclass
class TrackStatistics:
    """Statistics of a whole track.

    Attributes:
        channels: Statistics of each channel that has an observed sample.
        calibration: Conversion of x, y and z to calibrated g, or None without raw acceleration.
        still_intervals: Start and stop times of non-wear that the accelerometer shows.
        zero_intervals: Start and stop times of non-wear that `--zero-minutes` defines.
        minhash: MinHash signature of all channels.
        notes: Counts for the summary of an ingest, by description.
    """

    channels: dict[str, ChannelStatistics] = field(default_factory=dict)
    calibration: acceleration.Calibration | None = None
    still_intervals: Int[np.ndarray, "R 2"] = field(default_factory=_make_empty_intervals)
    zero_intervals: Int[np.ndarray, "R 2"] = field(default_factory=_make_empty_intervals)
    minhash: UInt64[np.ndarray, " M"] = field(default_factory=merge_minhashes)
    notes: Counter[str] = field(default_factory=Counter)


def is_varying(values: Float[np.ndarray, "*rows N"]) -> np.ndarray:
    """Return whether `values` change at least 8 times along their last axis.

    Nearly constant samples, such as all zeros, could come from any subject.
    """
    return np.count_nonzero(np.abs(np.diff(values)) > 0, axis=-1) >= _MIN_VALUE_CHANGES


def is_worth_threading(track: Track) -> bool:
    """Return whether `track` has enough samples for threads to speed up its processing."""
    sample_count = sum(
        sample_range.stop_index - sample_range.start_index
        for stream in track.streams.values()
        for sample_range in stream.ranges
    )
    return sample_count > _MIN_SAMPLES_FOR_THREADS


def compute_track_statistics(
    track: Track, preprocessing: Preprocessing, options: ReadOptions, parallel: bool
) -> TrackStatistics:
    """Read a whole track, block by block, and compute its statistics.

    Args:
        track: A track with at least one stream.
        preprocessing: Decides whether raw acceleration is calibrated and checked for non-wear.
        options: The user's `repeats` and `zero_minutes`.
        parallel: Whether to process the channels in threads.

    Returns:
        The statistics that windowing and the detection of duplicate subjects need.

    Raises:
        AmbiguousInputError: If timestamps repeat often, or the unit of acceleration is unknown.
    """
    results = map_in_threads(
        lambda stream: _compute_channel_statistics(stream, track, options),
        track.streams.values(),
        parallel,
    )
    channels = {name: result for name, result in zip(track.streams, results, strict=True) if result}
    statistics = TrackStatistics(channels)
    statistics.minhash = merge_minhashes(*(channel.minhash for channel in channels.values()))
    repeat_count = sum(channel.repeat_count for channel in channels.values())
    statistics.notes["repeated times combined"] = repeat_count
    max_raw_step_ns = SECOND_NS / acceleration.MIN_RATE_HZ
    if all(axis in channels and 0 < channels[axis].step_ns <= max_raw_step_ns for axis in AXES):
        _add_acceleration_statistics(statistics, track, preprocessing)
    if options.zero_minutes and channels:
        step_ns = min(channel.step_ns for channel in channels.values())
        min_duration_ns = round(options.zero_minutes * 60 * SECOND_NS)
        statistics.zero_intervals = _find_zero_intervals(track, step_ns, min_duration_ns)
    return statistics


def _compute_channel_statistics(
    stream: Stream, track: Track, options: ReadOptions
) -> ChannelStatistics | None:
    """Return the statistics of `stream`, or None if it has no observed sample."""
    hasher = xxhash.xxh3_64()
    minhash = merge_minhashes()
    has_variation = False
    sample_steps = row_steps = np.zeros(0, int)
    sample_count = repeat_count = night_repeat_count = 0
    first_ns = last_ns = 0
    block_ns = get_block_duration([stream])
    for start_ns in iterate_block_starts([stream], stream.first_ns, block_ns):
        rows = stream.read_samples(start_ns, start_ns + block_ns)
        row_steps = np.r_[row_steps, np.diff(rows.times[: _MAX_STEPS_SAMPLED - len(row_steps)])]
        times, values, _ = rows.drop_missing()
        if not len(times):
            continue
        if not sample_count:
            first_ns = int(times[0])
        last_ns = int(times[-1])
        sample_count += len(times)
        hasher.update((values + np.float32(0)).data)  # Adding zero turns -0.0 into 0.0.
        minhash = merge_minhashes(minhash, compute_minhash(values))
        has_variation = has_variation or bool(is_varying(values))
        steps = np.diff(times)
        if not steps.all():
            repeated_times = times[1:][steps == 0]
            repeat_count += len(repeated_times)
            if track.dated:
                hours = repeated_times // _HOUR_NS % 24
                night_repeat_count += np.isin(hours, _CLOCK_CHANGE_HOURS).sum()
            steps = steps[steps > 0]
        sample_steps = np.r_[sample_steps, steps[: _MAX_STEPS_SAMPLED - len(sample_steps)]]
    if not sample_count:
        return None

    # Clocks are set back at night. Many repeats at other hours mean that the table was misread.
    has_many_repeats = repeat_count - night_repeat_count > _MAX_REPEATED_FRACTION * sample_count
    if has_many_repeats and not (options.repeats or stream.max_duration_ns):
        raise AmbiguousInputError(
            f"{track.source}: channel '{stream.name}' has several values at one time "
            f"({repeat_count} of {sample_count} timestamps repeat). Pass --subject if the file "
            "contains several subjects, --rate if its timestamps are rounded, or --repeats combine."
        )
    return ChannelStatistics(
        hash=hasher.intdigest(),
        is_varying=has_variation,
        first=first_ns,
        last=last_ns,
        step_ns=estimate_sample_period(sample_steps),
        row_period_ns=round(estimate_regular_period(row_steps, min_count=_MIN_REGULAR_STEPS)),
        minhash=minhash,
        repeat_count=repeat_count,
    )


def _add_acceleration_statistics(
    statistics: TrackStatistics, track: Track, preprocessing: Preprocessing
) -> None:
    """Set the calibration and still intervals in `statistics` from the x, y and z of `track`."""
    axes = [track.streams[axis] for axis in AXES]
    epochs_per_block = -(-get_block_duration(axes) // acceleration.EPOCH_NS)
    block_ns = epochs_per_block * acceleration.EPOCH_NS
    epochs = acceleration.compute_epoch_statistics(
        (start, [axis.read_samples(start, start + block_ns).drop_missing() for axis in axes])
        for start in iterate_block_starts(axes, track.first, block_ns)
    )
    scale_by_unit = {"g": 1.0, "": acceleration.infer_scale_to_g(epochs)}
    scale = scale_by_unit.get(axes[0].unit)
    if scale is None:
        if preprocessing.signal == "acceleration":
            raise AmbiguousInputError(
                f"{track.source}: cannot infer the unit of x, y and z. Pass --units g, mg or m/s2."
            )
        return
    if preprocessing.as_recorded:
        statistics.calibration = acceleration.Calibration(np.full(3, scale), np.zeros(3), "")
        return
    epochs = epochs._replace(mean=epochs.mean * scale, std=epochs.std * scale)
    calibration = acceleration.fit_calibration(epochs.mean[acceleration.is_still(epochs)])
    statistics.calibration = calibration._replace(gain=calibration.gain * scale)
    statistics.still_intervals = acceleration.find_non_wear_intervals(epochs)
    statistics.notes[calibration.outcome] += 1


def _find_zero_intervals(
    track: Track, step_ns: float, min_duration_ns: int
) -> Int[np.ndarray, "R 2"]:
    """Return the intervals of at least `min_duration_ns` in which every channel is zero.

    An interval ends `step_ns` after its last sample. A gap in the samples does not end it.
    """
    streams = list(track.streams.values())
    block_ns = get_block_duration(streams)
    intervals = _make_empty_intervals()
    open_start_ns = None  # Start of the interval that reaches the end of the previous block.
    for start_ns in iterate_block_starts(streams, track.first, block_ns):
        parts = [
            stream.read_samples(start_ns, start_ns + block_ns).drop_missing() for stream in streams
        ]
        all_times = np.concatenate([part.times for part in parts])
        if not len(all_times):
            continue
        times, time_indices = np.unique(all_times, return_inverse=True)
        is_nonzero = np.concatenate([part.values for part in parts]) != 0
        is_all_zero = np.bincount(time_indices, is_nonzero) == 0
        start_indices, stop_indices = find_true_runs(is_all_zero).T
        candidates = np.stack([times[start_indices], times[stop_indices - 1] + round(step_ns)], 1)
        if open_start_ns is not None and is_all_zero[0]:
            candidates[0, 0] = open_start_ns
            intervals = intervals[intervals[:, 0] != open_start_ns]
        open_start_ns = candidates[-1, 0] if is_all_zero[-1] else None
        is_long = candidates[:, 1] - candidates[:, 0] >= min_duration_ns
        intervals = np.concatenate([intervals, candidates[is_long]])
    return intervals
