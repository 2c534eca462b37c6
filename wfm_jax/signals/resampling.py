"""Resampling a waveform by timestamp, with anti-aliasing, and never across a gap."""

import functools
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from wfm_jax.readers.recording import GAP_STEPS, estimate_sample_period
from wfm_jax.signals.preprocessing import SECOND_NS, Preprocessing
from wfm_jax.signals.streams import Samples

_ANTI_ALIAS_ORDER = 8
_ANTI_ALIAS_CUTOFF = 0.45  # As a fraction of the target rate.
_MIN_ANTI_ALIAS_RATE_RATIO = 1.05
_BAND_PASS_ORDER = 4
_CHEBYSHEV_ATTENUATION_DB = 20
_MIN_SMOOTHING_RATE_HZ = 75
_RATE_WINDOW_SAMPLES = 129  # The local sample rate is a median over this many steps.
_MIN_FILTER_SAMPLES = 16  # Shorter runs between two gaps are dropped instead of filtered.
_MIN_CONSTANT_SECONDS = 2


def get_filter_margin(preprocessing: Preprocessing) -> int:
    """Return the nanoseconds in which the filters of `preprocessing` decay to float32 precision."""
    lowest_edge_hz = min(preprocessing.low_hz or np.inf, preprocessing.high_hz or np.inf)
    return round(max(16 / lowest_edge_hz, 64 / preprocessing.rate_hz, 8) * SECOND_NS)


def resample_waveform(
    samples: Samples, start_ns: int, count: int, preprocessing: Preprocessing
) -> Float[np.ndarray, " count"]:
    """Filter samples at their native rate and interpolate them onto a regular grid.

    Args:
        samples: Observed samples. Each covers the sample period that starts at its timestamp, and
            samples with equal timestamps are averaged.
        start_ns: Time of the first grid point.
        count: Number of grid points.
        preprocessing: The grid's rate and the filters.

    Returns:
        Float32 values, NaN at grid points that no sample covers.
    """
    output = np.full(count, np.nan, np.float32)
    times = (samples.times - start_ns).astype(float)
    values = samples.values
    steps = np.diff(times)
    if not steps.all():
        times, time_indices = np.unique(times, return_inverse=True)
        values = np.bincount(time_indices, values) / np.bincount(time_indices)
        steps = np.diff(times)
    for start, stop in pairwise([0, *_find_rate_changes(steps), len(times)]):
        if stop - start > 1:
            _resample_into(
                output,
                times[start:stop],
                values[start:stop],
                steps[start : stop - 1],
                preprocessing,
            )
    return output


def _find_rate_changes(steps: np.ndarray) -> list[int]:
    """Return the indices at which a device switched its sample rate.

    Measured against the faster rate, every step at the slower rate would count as a gap.
    """
    step = estimate_sample_period(steps)
    is_atypical = (steps > GAP_STEPS * step) | (steps < step / GAP_STEPS)
    if np.count_nonzero(is_atypical) < _RATE_WINDOW_SAMPLES:
        return []
    from scipy.ndimage import median_filter

    local_steps = median_filter(steps, _RATE_WINDOW_SAMPLES)
    rate_levels = np.trunc(np.log(local_steps / step) / np.log(GAP_STEPS))
    return (np.flatnonzero(np.diff(rate_levels)) + 1).tolist()


def _resample_into(
    output: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
    steps: np.ndarray,
    preprocessing: Preprocessing,
) -> None:
    """Fill `output` from samples at one rate, whose `times` count from its first grid point."""
    step_ns = estimate_sample_period(steps)
    native_hz = SECOND_NS / step_ns
    grid_step_ns = preprocessing.step_ns

    def to_grid_indices(times_ns: np.ndarray) -> np.ndarray:
        return np.ceil(times_ns / grid_step_ns).clip(0, len(output)).astype(int)

    # A run is a maximal sequence of samples without a gap.
    run_edges = np.r_[0, np.flatnonzero(steps > GAP_STEPS * step_ns) + 1, len(times)]
    grid_starts = to_grid_indices(times[run_edges[:-1]] - 1e-3 * step_ns)
    grid_stops = to_grid_indices(times[run_edges[1:] - 1] + 0.999 * step_ns)
    # Rounding the rate lets blocks with slightly different estimates share one filter.
    sections = _design_filter(float(f"{native_hz:.4g}"), preprocessing)
    min_run_length = 2 if sections is None else _MIN_FILTER_SAMPLES
    is_usable = (grid_stops > grid_starts) & (np.diff(run_edges) >= min_run_length)
    padding = round(get_filter_margin(preprocessing) / step_ns / 4)
    smoothing_width = round(preprocessing.smooth_seconds * SECOND_NS / step_ns + 1e-6)

    for run in np.flatnonzero(is_usable):
        rows = slice(run_edges[run], run_edges[run + 1])
        filtered = _apply_filter(values[rows], sections, padding)
        if smoothing_width >= 2 and native_hz >= _MIN_SMOOTHING_RATE_HZ:
            filtered = _apply_moving_average(filtered, smoothing_width)
        grid_times = np.arange(grid_starts[run], grid_stops[run]) * grid_step_ns
        positions = np.interp(grid_times, times[rows], np.arange(len(filtered), dtype=float))
        output[grid_starts[run] : grid_stops[run]] = _interpolate_cubic(filtered, positions)
    if preprocessing.low_hz:
        _mask_constant_runs(output, times / grid_step_ns, values, native_hz)


@functools.lru_cache(maxsize=64)
def _design_filter(native_hz: float, preprocessing: Preprocessing) -> np.ndarray | None:
    """Return the anti-aliasing and band-pass filters as second-order sections, or None if none.

    As a single polynomial, these filters are numerically unstable at 1000 Hz.
    """
    from scipy.signal import butter, cheby2  # Slow to import, and binned data never need it.

    nyquist_hz = native_hz / 2
    use_chebyshev = preprocessing.filter == "chebyshev" and preprocessing.high_hz < nyquist_hz
    stages = []
    if native_hz > _MIN_ANTI_ALIAS_RATE_RATIO * preprocessing.rate_hz:
        stages.append((_ANTI_ALIAS_ORDER, _ANTI_ALIAS_CUTOFF * preprocessing.rate_hz, "lowpass"))
    if not use_chebyshev:
        stages.append((_BAND_PASS_ORDER, preprocessing.high_hz, "lowpass"))
        stages.append((_BAND_PASS_ORDER, preprocessing.low_hz, "highpass"))
    filters = [
        butter(order, edge_hz, kind, fs=native_hz, output="sos")
        for order, edge_hz, kind in stages
        if 0 < edge_hz < nyquist_hz
    ]
    if use_chebyshev:
        band_hz = (preprocessing.low_hz, preprocessing.high_hz)
        filters.append(
            cheby2(
                _BAND_PASS_ORDER,
                _CHEBYSHEV_ATTENUATION_DB,
                band_hz,
                "bandpass",
                fs=native_hz,
                output="sos",
            )
        )
    return np.concatenate(filters) if filters else None


def _apply_filter(values: np.ndarray, sections: np.ndarray | None, padding: int) -> np.ndarray:
    """Return `values` in float64, filtered forward and backward so that the phase is zero."""
    from scipy.signal import sosfiltfilt

    if sections is None:
        return values.astype(float)
    return sosfiltfilt(sections, values.astype(float), padlen=min(padding, len(values) - 1))


def _apply_moving_average(values: np.ndarray, width: int) -> np.ndarray:
    """Return `values` averaged over `width` samples, forward and then backward."""
    box = np.full(width, 1 / width)
    padded = np.pad(values, width - 1, "reflect", reflect_type="odd")
    return np.convolve(padded, np.convolve(box, box), "valid")


def _interpolate_cubic(
    values: Float[np.ndarray, " N"], positions: Float[np.ndarray, " M"]
) -> Float[np.ndarray, " M"]:
    """Evaluate the Lagrange cubic through the four `values` nearest each of `positions`.

    Linear interpolation would attenuate peaks.
    """
    padded = np.pad(values.astype(np.float32), (1, 2), "reflect", reflect_type="odd")
    indices = positions.astype(np.int64)
    t = (positions - indices).astype(np.float32)
    a, b, c, d = (padded[shift:].take(indices) for shift in range(4))
    return b + t * (c - b + (t - 1) * ((t + 1) * (d - 2 * c + b) + (2 - t) * (c - 2 * b + a)) / 6)


def _mask_constant_runs(
    output: np.ndarray, grid_positions: np.ndarray, values: np.ndarray, native_hz: float
) -> None:
    """Set `output` to NaN where `values` are constant for 2 s, which means the sensor is off.

    The band-pass filter would turn such an interval into ringing that looks like signal.
    """
    run_edges = np.r_[0, np.flatnonzero(values[1:] != values[:-1]) + 1, len(values)]
    min_length = max(_MIN_CONSTANT_SECONDS * native_hz, _MIN_FILTER_SAMPLES)
    for run in np.flatnonzero(np.diff(run_edges) >= min_length):
        start = int(grid_positions[run_edges[run]])
        stop = int(np.ceil(grid_positions[run_edges[run + 1] - 1])) + 1
        output[max(0, start) : max(0, stop)] = np.nan
