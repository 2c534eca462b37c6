"""Engineered features of PPG, ECG and acceleration: baselines for waveform models."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import fft

from wfm_jax.core.errors import make_unknown_name_error
from wfm_jax.signals.features import beats
from wfm_jax.signals.features.nan_statistics import (
    compute_fraction,
    compute_quantiles,
    compute_z_scores,
    nanmean,
    nanstd,
)

type FeatureColumns = dict[str, Float[np.ndarray, " N"]]

_BLOCK_SAMPLES = 2**18
_BAND_EDGES_HZ = {
    "ppg": (0, 0.7, 1.5, 2.5, 4, 6, 12),
    "ecg": (0, 1.5, 4, 9, 15, 25, 45),
    "acceleration": (0, 0.4, 0.8, 1.4, 2.2, 3.2, 4.5, 6.5, 10),
}
# Times at which the average beat is sampled, relative to the steepest rise or the R peak.
_TEMPLATE_SECONDS = {
    "ppg": (-0.2, -0.12, -0.06, 0, 0.06, 0.12, 0.18, 0.24, 0.3, 0.36, 0.44, 0.55),
    "ecg": (-0.26, -0.2, -0.16, -0.12, -0.07, -0.03, 0.03, 0.06, 0.1, 0.18, 0.26, 0.36),
}
_MAIN_WAVE_SECONDS = {"ppg": (-0.12, 0.25), "ecg": (-0.12, 0.12)}
_LEAD_IN_SECONDS = (-0.26, -0.09)  # In an ECG, the P wave.
_R_PEAK_SEARCH_SECONDS = 0.05
_MIN_PERIOD_SECONDS = 0.27
_MAX_PERIOD_SECONDS = 2
_FFT_PADDING_SECONDS = 2.5  # Above the longest period, so the autocorrelation does not wrap.
_MOTION_QUANTILES = (0.02, 0.25, 0.5, 0.75, 0.98)


def compute_pulse_features(
    values: Float[np.ndarray, "B C L"], rate_hz: float, signal: str
) -> Float[np.ndarray, "B F"]:
    """Compute features of the rhythm, average beat and spectrum of each channel.

    Args:
        values: Windows, NaN where missing.
        rate_hz: Sample rate.
        signal: `ppg` or `ecg`.

    Returns:
        Float32 features, channel by channel, NaN where too few beats define one.
    """
    if signal not in ("ppg", "ecg"):
        raise make_unknown_name_error("signal", signal, ("ppg", "ecg"))
    return _map_channels(lambda rows: compute_pulse_columns(rows, rate_hz, signal), values)


def compute_motion_features(
    values: Float[np.ndarray, "B C L"], rate_hz: float
) -> Float[np.ndarray, "B F"]:
    """Compute features of acceleration.

    Args:
        values: Windows with one channel for each axis, NaN where missing.
        rate_hz: Sample rate.

    Returns:
        Float32 features: the posture, intensity and periodicity of each axis and of their norm,
        the correlations between axes, and the products of their means.
    """
    left, right = np.triu_indices(values.shape[1], 1)
    with np.errstate(all="ignore"):
        z_scores = compute_z_scores(values)
        correlations = nanmean(z_scores[:, left] * z_scores[:, right])
        posture = nanmean(values)
    with_norm = np.concatenate([values, np.linalg.norm(values, axis=1, keepdims=True)], 1)
    by_channel = _map_channels(lambda rows: _compute_motion_columns(rows, rate_hz), with_norm)
    features = [by_channel, correlations, posture[:, left] * posture[:, right], posture**2]
    return np.hstack(features, dtype=np.float32)


def compute_pulse_columns(
    values: Float[np.ndarray, "N L"], rate_hz: float, signal: str
) -> FeatureColumns:
    """Return `compute_pulse_features` by name, for single-channel `values` of `signal`."""
    with np.errstate(all="ignore"):
        z_scores = compute_z_scores(beats.mask_padding(values, rate_hz))
        positions = beats.find_beats(z_scores, rate_hz, signal)
        if signal == "ecg":
            z_scores, positions = _correct_polarity(z_scores, positions, rate_hz)
        intervals = beats.compute_beat_intervals(positions, z_scores, rate_hz)
        return (
            beats.compute_rhythm_features(intervals)
            | _compute_template_features(z_scores, positions, rate_hz, signal)
            | _compute_spectral_features(z_scores, rate_hz, signal)
        )


def _map_channels(
    compute_columns: Callable[[np.ndarray], FeatureColumns], values: Float[np.ndarray, "B C L"]
) -> Float[np.ndarray, "B F"]:
    """Apply `compute_columns` to every channel of `values`, in blocks. Infinities become NaN."""
    window_count, channel_count, length = values.shape
    rows = values.reshape(-1, length)
    rows_per_block = max(1, _BLOCK_SAMPLES // length)
    blocks = []
    with np.errstate(all="ignore"):
        # Empty input still takes one block, which gives the number of features.
        for start in range(0, max(1, len(rows)), rows_per_block):
            columns = compute_columns(rows[start : start + rows_per_block])
            blocks.append(np.stack(list(columns.values()), 1))
        features = np.vstack(blocks, dtype=np.float32)
    features[np.isinf(features)] = np.nan
    return features.reshape(window_count, channel_count * features.shape[1])


def _gather_around_beats(
    values: Float[np.ndarray, "N L"],
    positions: Float[np.ndarray, "N K"],
    offsets: Int[np.ndarray, " T"],
) -> Float[np.ndarray, "N K T"]:
    """Return `values` at `offsets` from each of `positions`, NaN outside the window."""
    indices = np.nan_to_num(positions, nan=-1e9).round().astype(int)[..., None] + offsets
    padded = np.pad(values, ((0, 0), (1, 1)), constant_values=np.nan)
    rows = np.arange(len(values))[:, None, None]
    return padded[rows, np.clip(indices, -1, values.shape[1]) + 1]


def _correct_polarity(
    values: Float[np.ndarray, "N L"], positions: Float[np.ndarray, "N K"], rate_hz: float
) -> tuple[Float[np.ndarray, "N L"], Float[np.ndarray, "N K"]]:
    """Make each ECG's largest deflection positive, and move the beat `positions` onto it.

    A hand-held lead can have either polarity.
    """
    radius = round(_R_PEAK_SEARCH_SECONDS * rate_hz)
    offsets = np.arange(-radius, radius + 1)
    complexes = _gather_around_beats(values, positions, offsets)
    (net_deflection,) = compute_quantiles(complexes.max(-1) + complexes.min(-1), 0.5)
    sign = np.where(net_deflection < 0, -1, 1).astype(values.dtype)
    peak_indices = np.nan_to_num(complexes * sign[:, None, None], nan=-99).argmax(-1)
    return values * sign[:, None], positions.round() + offsets[peak_indices]


def _compute_template_features(
    values: Float[np.ndarray, "N L"],
    positions: Float[np.ndarray, "N K"],
    rate_hz: float,
    signal: str,
) -> FeatureColumns:
    """Return the shape of each row's average beat, and how closely its beats match it."""
    sampled_offsets = np.round(np.array(_TEMPLATE_SECONDS[signal]) * rate_hz).astype(int)
    offsets = np.arange(sampled_offsets[0], sampled_offsets[-1] + 1)

    def select_offsets(start_s: float, end_s: float) -> Bool[np.ndarray, " T"]:
        return (offsets >= round(start_s * rate_hz)) & (offsets <= round(end_s * rate_hz))

    lead_in = select_offsets(*_LEAD_IN_SECONDS)
    main_wave = select_offsets(*_MAIN_WAVE_SECONDS[signal])
    waves = _gather_around_beats(values, positions, offsets)
    waves = waves - nanmean(waves[..., main_wave] if signal == "ppg" else waves)[..., None]
    template = nanmean(waves, 1)

    def correlate_with_template(part: slice | np.ndarray) -> Float[np.ndarray, "N K"]:
        template_z_scores = compute_z_scores(template[:, None, part])
        return nanmean(compute_z_scores(waves[..., part]) * template_z_scores)

    correlations = correlate_with_template(slice(None))
    worst_correlation, median_correlation = compute_quantiles(correlations, 0.1, 0.5)
    beat_amplitudes = np.ptp(waves[..., main_wave], axis=-1)
    minimum = template[:, main_wave].min(1)
    maximum = template[:, main_wave].max(1)
    amplitude = maximum - minimum
    height = (template - minimum[:, None]) / amplitude[:, None]
    main_height = height[:, main_wave]
    nan_if_undefined = 0 * maximum
    columns = {
        "template_correlation": np.log(1.001 - median_correlation),
        "worst_correlation": np.log(1.001 - worst_correlation),
        "matching_beats": compute_fraction(correlations > 0.9, correlations),
        "lead_in_correlation": compute_quantiles(correlate_with_template(lead_in), 0.5)[0],
        "lead_in_size": np.log(np.ptp(height[:, lead_in], axis=1) + 0.01),
        "size": np.log(amplitude),
        "size_cv": np.log(nanstd(beat_amplitudes) / nanmean(beat_amplitudes) + 0.01),
        "width": compute_fraction(main_height > 0.5, main_height),
        "rise": (offsets / rate_hz)[main_wave][main_height.argmax(1)] + nan_if_undefined,
        "steepness": np.diff(main_height).max(1, initial=0) * rate_hz + nan_if_undefined,
    }
    sampled_template = (template / amplitude[:, None])[:, sampled_offsets - offsets[0]]
    for seconds, column in zip(_TEMPLATE_SECONDS[signal], sampled_template.T, strict=True):
        columns[f"beat_{seconds}"] = column
    return columns


def _compute_spectral_features(
    z_scores: Float[np.ndarray, "N L"], rate_hz: float, signal: str
) -> FeatureColumns:
    """Return features of the spectrum, autocorrelation and moments of each row of `z_scores`."""
    padded_length = z_scores.shape[1] + round(_FFT_PADDING_SECONDS * rate_hz) + 4
    fft_size = fft.next_fast_len(padded_length, real=True)
    power = np.abs(fft.rfft(np.nan_to_num(z_scores), fft_size)) ** 2

    min_lag = max(1, round(_MIN_PERIOD_SECONDS * rate_hz))
    lags = np.arange(min_lag, round(_MAX_PERIOD_SECONDS * rate_hz) + 2)
    autocovariance = fft.irfft(power, fft_size)
    autocorrelation = autocovariance[:, lags] / autocovariance[:, :1]
    # Only rising lags count, because the tail of the peak at lag 0 is not a period.
    periodicity = np.where(np.diff(autocorrelation, prepend=np.inf) > 0, autocorrelation, -1)

    power /= power.sum(1, keepdims=True)
    frequencies = fft.rfftfreq(fft_size, 1 / rate_hz)
    nan_if_undefined = 0 * power[:, 0]
    columns = {}
    for low_hz, high_hz in pairwise(_BAND_EDGES_HZ[signal]):
        band_power = power[:, (frequencies >= low_hz) & (frequencies < high_hz)].sum(1)
        columns[f"power_{low_hz}"] = np.log(band_power + 1e-5) + nan_if_undefined

    slopes = compute_z_scores(np.diff(z_scores))
    return columns | {
        "peak_hz": frequencies[power.argmax(1)] + nan_if_undefined,
        "peak_power": np.log(power.max(1)),
        "spectral_entropy": -(power * np.log(power + 1e-12)).sum(1),
        "periodicity": periodicity.max(1) + nan_if_undefined,
        "period": lags[periodicity.argmax(1)] / rate_hz + nan_if_undefined,
        "skewness": np.arcsinh(nanmean(z_scores * z_scores * z_scores)),
        "kurtosis": np.log(nanmean(np.square(z_scores * z_scores))),
        "slope_skewness": np.arcsinh(nanmean(slopes * slopes * slopes)),
        "roughness": np.log(nanmean(np.abs(np.diff(z_scores))) * rate_hz),
    }


def _compute_motion_columns(values: Float[np.ndarray, "N L"], rate_hz: float) -> FeatureColumns:
    """Return the quantiles, log intensities and spectral features of each row of `values`."""
    quantiles = compute_quantiles(values, *_MOTION_QUANTILES)
    columns = {
        f"quantile_{level}": column
        for level, column in zip(_MOTION_QUANTILES, quantiles, strict=True)
    }
    # A patch may be a single sample, which has no differences.
    differences = np.diff(values) if values.shape[1] > 1 else np.nan * values
    jerk = np.abs(differences) * rate_hz
    low_jerk, median_jerk, high_jerk = compute_quantiles(jerk, 0.25, 0.5, 0.95)
    intensities = {
        "std": nanstd(values),
        "low_jerk": low_jerk,
        "median_jerk": median_jerk,
        "high_jerk": high_jerk,
    }
    columns |= {name: np.log(intensity + 0.01) for name, intensity in intensities.items()}
    return columns | _compute_spectral_features(compute_z_scores(values), rate_hz, "acceleration")
