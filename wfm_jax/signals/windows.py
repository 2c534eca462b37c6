"""Cutting a track into windows on a regular grid, one block at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from wfm_jax.core.thread_pool import map_in_threads
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import AXES
from wfm_jax.signals.acceleration import compute_enmo
from wfm_jax.signals.binning import bin_samples
from wfm_jax.signals.blocks import get_block_duration, iterate_block_starts
from wfm_jax.signals.preprocessing import SECOND_NS, Preprocessing
from wfm_jax.signals.resampling import get_filter_margin, resample_waveform
from wfm_jax.signals.streams import Samples, Stream
from wfm_jax.signals.track_statistics import compute_track_statistics
from wfm_jax.signals.tracks import Track

_CHANNELS_MASKED_WHEN_STILL = (*AXES, "gyro_x", "gyro_y", "gyro_z", "temperature", "light")
_MIN_BINS_TO_SPREAD = 1.5


class Windows(NamedTuple):
    """A block of windows, with NaN where missing. `indices` count from `Windower.origin`."""

    indices: Int[np.ndarray, " W"]
    values: Float[np.ndarray, "W C L"]


class Windower:
    """An iterable over the windows of a track that contain a sample, in blocks.

    Waveforms are filtered and resampled, and slower data are binned. Non-wear becomes NaN.

    Args:
        track: A track with at least one stream.
        preprocessing: The grid and its filters.
        options: The user's `repeats` and `zero_minutes`.
        parallel: Whether to use threads.

    Attributes:
        statistics: Statistics of the whole track.
        origin: Start of window 0, in nanoseconds on the track's clock.
        channels: For each output channel, in order, its unit and whether it is a count.
    """

    def __init__(
        self,
        track: Track,
        preprocessing: Preprocessing,
        options: ReadOptions,
        parallel: bool = False,
    ) -> None:
        self._track = track
        self._preprocessing = preprocessing
        self._parallel = parallel
        self.statistics = compute_track_statistics(track, preprocessing, options, parallel)
        follows_clock = track.dated and (track.clock_aligned or not preprocessing.is_waveform)
        self.origin = 0 if follows_clock else track.first

        streams = track.streams
        self.channels = {name: (stream.unit, stream.summed) for name, stream in streams.items()}
        if self.statistics.calibration:
            self.channels |= dict.fromkeys(AXES, ("g", False))
            if not preprocessing.is_waveform:
                self.channels.setdefault("enmo", ("g", False))
        self._block_edge_bins: dict[str, list[tuple[int, float]]] = {
            name: [] for name in self.channels
        }
        self._implied_durations = {
            name: self._get_implied_duration(stream) for name, stream in streams.items()
        }
        max_duration_ns = max(
            *self._implied_durations.values(),
            *(stream.max_duration_ns for stream in streams.values()),
        )
        # How long after its timestamp a sample can still contribute to the grid.
        self._lookback_ns = max_duration_ns + round(preprocessing.step_ns)

    def _get_implied_duration(self, stream: Stream) -> int:
        """Return the period of a regular count that is slower than the grid, and otherwise 0.

        Each value of such a count is spread over its period.
        """
        statistics = self.statistics.channels.get(stream.name)
        period_ns = statistics.row_period_ns if statistics and stream.summed else 0
        return period_ns if period_ns >= _MIN_BINS_TO_SPREAD * self._preprocessing.step_ns else 0

    @property
    def edge_bins(self) -> dict[str, list[tuple[int, float]]]:
        """Index and weight of each channel's first and last bin so far.

        Another file may have samples in the same bin, and the weights let the two be merged.
        """
        return {
            name: [min(bins), max(bins)] for name, bins in self._block_edge_bins.items() if bins
        }

    def get_start_times(self, indices: Int[np.ndarray, " W"]) -> Float[np.ndarray, "W 2"]:
        """Return the start in seconds of the windows at `indices`, and 1 or 0 for dated or not.

        This is the layout in which a dataset returns the start times of its segments.
        """
        dated = self._track.dated
        origin_ns = self.origin if dated else 0
        seconds = (origin_ns + indices * self._preprocessing.window_ns) / SECOND_NS
        return np.c_[seconds, np.full(len(indices), dated)]

    def __iter__(self) -> Iterator[Windows]:
        streams = list(self._track.streams.values())
        window_ns = self._preprocessing.window_ns
        max_block_ns = get_block_duration(streams, self._preprocessing.rate_hz)
        block_ns = max(1, max_block_ns // window_ns) * window_ns
        # A window that is longer than a block is computed in chunks.
        chunk_count = min(self._preprocessing.samples, -(-window_ns // max_block_ns))
        return map_in_threads(
            lambda start_ns: self._compute_block(start_ns, block_ns, chunk_count),
            iterate_block_starts(streams, self.origin, block_ns, self._lookback_ns),
            self._parallel,
        )

    def _compute_block(self, start_ns: int, block_ns: int, chunk_count: int) -> Windows:
        """Return the non-empty windows of the block at `start_ns`, computed in `chunk_count`."""
        length = self._preprocessing.samples
        window_ns = self._preprocessing.window_ns
        first_ns = max(start_ns, self._track.first)
        last_ns = min(start_ns + block_ns - 1, self._track.last + self._lookback_ns)
        first_window = (first_ns - self.origin) // window_ns
        stop_window = (last_ns - self.origin) // window_ns + 1
        chunk_edges = np.linspace(first_window * length, stop_window * length, chunk_count + 1)
        has_samples = np.zeros(stop_window - first_window, bool)
        chunks = [
            self._compute_grid(start, stop, first_window, has_samples)
            for start, stop in pairwise(chunk_edges.round().astype(np.int64).tolist())
        ]
        values = np.concatenate(chunks, 1).reshape(len(self.channels), -1, length).swapaxes(0, 1)
        has_samples |= ~np.isnan(values).all((1, 2))
        return Windows(first_window + np.flatnonzero(has_samples), values[has_samples])

    def _compute_grid(
        self, start: int, stop: int, first_window: int, has_samples: Bool[np.ndarray, " W"]
    ) -> Float[np.ndarray, "C n"]:
        """Return the grid points with indices in `[start, stop)`.

        Sets `has_samples[i]` if window `first_window + i` has a sample, even a missing one.
        """
        preprocessing = self._preprocessing
        window_ns = preprocessing.window_ns
        start_ns = self.origin + start * window_ns // preprocessing.samples
        stop_ns = self.origin + stop * window_ns // preprocessing.samples
        if preprocessing.is_waveform:
            margin_ns = get_filter_margin(preprocessing)
        else:
            margin_ns = round(preprocessing.step_ns * 1e-3)
        window_edges = self.origin + (first_window + np.arange(len(has_samples) + 1)) * window_ns

        channel_samples = {}
        for name, stream in self._track.streams.items():
            rows = stream.read_samples(
                start_ns - self._lookback_ns - margin_ns, stop_ns + margin_ns
            )
            has_samples |= np.diff(np.searchsorted(rows.times, window_edges)) > 0
            channel_samples[name] = self._correct_samples(name, rows.drop_missing())
        if len(self.channels) > len(channel_samples):
            channel_samples["enmo"] = compute_enmo([channel_samples[axis] for axis in AXES])

        count = stop - start
        grid = np.empty((len(channel_samples), count), np.float32)
        for index, (name, samples) in enumerate(channel_samples.items()):
            _, summed = self.channels[name]
            if preprocessing.is_waveform and not summed and samples.durations is None:
                grid[index] = resample_waveform(samples, start_ns, count, preprocessing)
                continue
            grid[index], weights = bin_samples(
                samples, summed, start_ns, preprocessing.step_ns, count
            )
            filled_bins = np.flatnonzero(weights)
            if len(filled_bins):
                self._block_edge_bins[name].extend(
                    (start + int(edge), float(weights[edge])) for edge in filled_bins[[0, -1]]
                )
        return grid

    def _correct_samples(self, name: str, samples: Samples) -> Samples:
        """Drop non-wear from the `samples` of channel `name`, calibrate them and set durations."""
        if name in _CHANNELS_MASKED_WHEN_STILL:
            samples = _drop_intervals(samples, self.statistics.still_intervals)
        samples = _drop_intervals(samples, self.statistics.zero_intervals)
        calibration = self.statistics.calibration
        if calibration and name in AXES:
            gain = np.float32(calibration.gain[AXES.index(name)])
            offset = np.float32(calibration.offset[AXES.index(name)])
            samples = samples._replace(values=samples.values * gain + offset)
        duration_ns = self._implied_durations[name]
        if duration_ns and samples.durations is None:
            samples = samples._replace(durations=np.full(len(samples.times), duration_ns))
        return samples


def _drop_intervals(samples: Samples, intervals: Int[np.ndarray, "R 2"]) -> Samples:
    """Return the `samples` outside `intervals`, which are sorted and disjoint."""
    if not len(intervals) or not len(samples.times):
        return samples
    edges = np.r_[0, np.searchsorted(samples.times, intervals.ravel()), len(samples.times)]
    is_outside = np.repeat(np.arange(len(edges) - 1) % 2 == 0, np.diff(edges))
    return samples if is_outside.all() else samples.take(is_outside)
