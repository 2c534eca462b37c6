"""Transforms of whole windows: quality checks, z-scores, target measures and padding."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.readers.recording import AXES
from wfm_jax.signals.channel_selection import matches_signal
from wfm_jax.signals.features.morphology import compute_flat_fraction, compute_morphology
from wfm_jax.signals.preprocessing import Preprocessing

_MIN_RELATIVE_STD = 1e-6


class CheckedWindows(NamedTuple):
    """Windows, and the two reasons to drop one.

    Attributes:
        values: The windows, NaN where missing.
        too_short: Whether a window has too few observed samples.
        flat: Whether it has too few after its constant and flat channels are masked.
    """

    values: Float[np.ndarray, "W C L"]
    too_short: Bool[np.ndarray, " W"]
    flat: Bool[np.ndarray, " W"]


def standardize_and_check_windows(
    windows: Float[np.ndarray, "W C L"], preprocessing: Preprocessing
) -> CheckedWindows:
    """Return `windows`, z-scored if `preprocessing` requires it, with their quality flags."""
    observed = ~np.isnan(windows)
    too_short = ~preprocessing.has_enough_samples(observed)
    if preprocessing.short == "drop":
        too_short |= observed.any(1).sum(1) < preprocessing.samples
    if not preprocessing.standardise:
        return CheckedWindows(windows, too_short, np.zeros(len(windows), bool))

    values = _standardize_windows(windows, observed)
    if preprocessing.max_flat:
        rows = values.reshape(-1, preprocessing.samples)
        flat_fraction = compute_flat_fraction(rows, preprocessing.rate_hz)
        values[flat_fraction.reshape(windows.shape[:2]) > preprocessing.max_flat] = np.nan
    return CheckedWindows(values, too_short, ~preprocessing.has_enough_samples(~np.isnan(values)))


def _standardize_windows(
    windows: Float[np.ndarray, "W C L"], observed: Bool[np.ndarray, "W C L"]
) -> Float[np.ndarray, "W C L"]:
    """Z-score each channel of each window. A constant channel has no z-score and becomes NaN."""
    count = np.maximum(np.count_nonzero(observed, -1, keepdims=True), 1)

    def average_observed(values: np.ndarray) -> np.ndarray:
        return np.where(observed, values, 0).sum(-1, float, keepdims=True) / count

    mean = average_observed(windows).astype(np.float32)
    centered = windows - mean
    std = np.sqrt(average_observed(centered * centered)).astype(np.float32)
    return centered / np.where(std <= _MIN_RELATIVE_STD * np.abs(mean), np.nan, std)


def compute_measures(
    windows: Float[np.ndarray, "W C L"],
    preprocessing: Preprocessing,
    channel_names: Sequence[str] = (),
) -> Float[np.ndarray, "W K"]:
    """Compute the pretraining targets that `segments.measures` selects.

    Args:
        windows: Windows before padding, NaN where missing.
        preprocessing: Selects the measures and the signal.
        channel_names: Names of the channels. Pulse measures use the first that matches the signal,
            or else channel 0. Motion measures use x, y and z.

    Returns:
        Float32 measures, NaN where undefined. K is 0 if there are no measures or no windows.

    Raises:
        InputError: If motion measures are selected and an axis is missing.
    """
    if not preprocessing.measures or not len(windows):
        return np.zeros((len(windows), 0), np.float32)
    if preprocessing.measures == "motion":
        return _compute_motion_measures(windows, preprocessing.rate_hz, channel_names)
    signal = preprocessing.signal or "ppg"
    matches = (index for index, name in enumerate(channel_names) if matches_signal(signal, name))
    windows = windows[:, [next(matches, 0)]]
    measures = compute_morphology(windows[:, 0], preprocessing.rate_hz)
    if preprocessing.measures == "pulse":
        # Imported here because SciPy is slow to import.
        from wfm_jax.signals.features.waveform import compute_pulse_features

        pulse_features = compute_pulse_features(windows, preprocessing.rate_hz, signal)
        measures = np.hstack([measures, pulse_features])
    return measures.astype(np.float32)


def _compute_motion_measures(
    windows: Float[np.ndarray, "W C L"], rate_hz: float, channel_names: Sequence[str]
) -> Float[np.ndarray, "W K"]:
    # Imported here because SciPy is slow to import.
    from wfm_jax.signals.features.waveform import compute_motion_features

    if not set(AXES) <= set(channel_names):
        raise InputError(
            "segments.measures=motion needs the channels x, y and z, got "
            f"{format_list(channel_names)}. Name them with --channels."
        )
    axis_indices = [channel_names.index(axis) for axis in AXES]
    return compute_motion_features(windows[:, axis_indices], rate_hz)


@functools.cache
def count_measures(preprocessing: Preprocessing) -> int:
    """Return the number of columns that `compute_measures` returns for `preprocessing`."""
    wave = np.sin(np.arange(preprocessing.samples, dtype=np.float32))
    return compute_measures(np.tile(wave, (1, len(AXES), 1)), preprocessing, AXES).shape[1]


def pad_windows(
    windows: Float[np.ndarray, "W C L"], preprocessing: Preprocessing
) -> Float[np.ndarray, "W C L"]:
    """Return `windows` with each short clip centered between zeros if `preprocessing` pads."""
    if preprocessing.short != "pad":
        return windows
    observed = ~np.isnan(windows).all(1)
    leading_counts = observed.argmax(1)
    trailing_counts = observed[:, ::-1].argmax(1)
    padded = windows.copy()
    for index in np.flatnonzero(leading_counts + trailing_counts):
        start = leading_counts[index]
        stop = preprocessing.samples - trailing_counts[index]
        padding = leading_counts[index] + trailing_counts[index]
        pad_widths = ((0, 0), (padding // 2, padding - padding // 2))
        padded[index] = np.pad(windows[index, :, start:stop], pad_widths)
    return padded
