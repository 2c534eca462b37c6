"""PaPaGei's morphology measures of a PPG window, and its test for flat signal."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

MORPHOLOGY_NAMES = ("svri", "ipa", "sqi")
_MAX_FLAT_SLOPE = 1.25  # In standard deviations a second: the paper's step of 0.01 at 125 Hz.
_SQI_SECONDS = 5
_BLOCK_SAMPLES = 2**16  # Small enough that each pass stays in the CPU cache.


def compute_morphology(
    windows: Float[np.ndarray, "W L"], rate_hz: float
) -> Float[np.ndarray, "W 3"]:
    """Compute the sVRI, IPA and SQI of each window.

    The stress-induced vascular response index (sVRI) is the mean height after the window's maximum
    divided by that before it. The inflection point area ratio (IPA) is the first beat's z-scored
    area before its notch divided by that after it, or 0 without a beat or a notch. The signal
    quality index (SQI) is the mean skewness of the window's 5 s parts.

    Args:
        windows: One PPG window in each row.
        rate_hz: Sample rate.

    Returns:
        Float32 measures in the order of `MORPHOLOGY_NAMES`. They are NaN for a window that is
        constant or has a missing sample.
    """
    measures = np.empty((len(windows), len(MORPHOLOGY_NAMES)), np.float32)
    rows_per_block = max(1, _BLOCK_SAMPLES // windows.shape[1])
    with np.errstate(all="ignore"):
        for start in range(0, len(windows), rows_per_block):
            rows = slice(start, start + rows_per_block)
            values = np.ascontiguousarray(windows[rows], np.result_type(windows, np.float32))
            minimum = values.min(1, keepdims=True)
            height = (values - minimum) / (values.max(1, keepdims=True) - minimum)
            mean_height = height.mean(1, keepdims=True)
            svri = _compute_svri(values, height)
            ipa = _compute_ipa(values, height - mean_height, rate_hz)
            sqi = _compute_sqi(height, rate_hz)
            measures[rows] = np.where(np.isnan(mean_height), np.nan, np.stack([svri, ipa, sqi], 1))
    return np.where(np.isinf(measures), np.nan, measures)


def is_in_training_range(measures: Any) -> Any:
    """Return which windows the paper trains on, from NumPy or JAX `measures` of shape `[W, 3]`."""
    svri, ipa, sqi = measures.T
    return (svri > 0) & (svri < 2) & (abs(ipa) < 10) & (abs(sqi) < 3)


def compute_flat_fraction(
    windows: Float[np.ndarray, "W L"], rate_hz: float, min_seconds: float = 1.0
) -> Float[np.ndarray, " W"]:
    """Compute the fraction of each window's observed samples that lie in flat runs.

    Flatness is a slope in the window's standard deviations, so it depends on neither unit nor rate.

    Args:
        windows: One window in each row, NaN where missing.
        rate_hz: Sample rate.
        min_seconds: Minimum duration of a flat run. The paper gives none. One second is longer than
            the quiet end of a slow beat.

    Returns:
        The fractions, NaN for a window without an observed sample.
    """
    observed = ~np.isnan(windows)
    count = np.count_nonzero(observed, axis=1)
    with np.errstate(all="ignore"):
        height = np.where(observed, windows - np.fmin.reduce(windows, 1, keepdims=True), 0)
        centered = (height - (height.sum(1) / count).astype(np.float32)[:, None]) * observed
        std = np.sqrt(np.vecdot(centered, centered) / count)
        # The False at both ends of each row keeps runs from joining across rows.
        is_flat = np.zeros((len(windows), windows.shape[1] + 1), bool)
        is_flat[:, 1:-1] = np.abs(np.diff(windows)) <= (std * _MAX_FLAT_SLOPE / rate_hz)[:, None]
        starts, stops = np.flatnonzero(np.diff(is_flat.ravel())).reshape(-1, 2).T
        lengths = stops - starts + 1
        lengths[lengths < min_seconds * rate_hz] = 0
        return np.bincount(starts // is_flat.shape[1], lengths, len(windows)) / count


def _sum_between(
    values: Float[np.ndarray, "W L"], *split_indices: Int[np.ndarray, " W"]
) -> Float[np.ndarray, "K W"]:
    """Split each row of `values` at its ascending `split_indices`, and sum each part."""
    row_count, length = values.shape
    starts = np.stack([np.zeros(row_count, int), *split_indices], 1)
    flat_starts = starts + length * np.arange(row_count)[:, None]
    return np.add.reduceat(values.ravel(), flat_starts.ravel()).reshape(row_count, -1).T


def _compute_svri(
    values: Float[np.ndarray, "W L"], height: Float[np.ndarray, "W L"]
) -> Float[np.ndarray, " W"]:
    peak = values.argmax(1)
    sum_before, sum_after = _sum_between(height, peak)
    return np.where(peak > 0, sum_after / (values.shape[1] - peak) * peak / sum_before, np.nan)


def _find_local_minima(values: Float[np.ndarray, "W L"], radius: int) -> Bool[np.ndarray, "W L"]:
    """Return which samples, excluding the two ends, are below all others within `radius`."""
    length = values.shape[1]
    running_minimum = np.full((len(values), length + 2 * radius), np.inf, values.dtype)
    running_minimum[:, radius:-radius] = values
    width = 1
    while width < radius:  # Each pass doubles the width of the running minimum.
        shift = min(width, radius - width)
        running_minimum = np.minimum(running_minimum[:, :-shift], running_minimum[:, shift:])
        width += shift
    is_minimum = values < np.minimum(running_minimum[:, :length], running_minimum[:, -length:])
    is_minimum[:, [0, -1]] = False
    return is_minimum


def _compute_ipa(
    values: Float[np.ndarray, "W L"], centered: Float[np.ndarray, "W L"], rate_hz: float
) -> Float[np.ndarray, " W"]:
    # The first beat runs from the first trough to the second. Its notch is the next local minimum.
    rows = np.arange(len(values))
    is_trough = _find_local_minima(values, max(1, int(rate_hz // 5)))
    start = is_trough.argmax(1)
    is_trough[rows, start] = False
    stop = is_trough.argmax(1)
    is_after_start = np.arange(values.shape[1], dtype=np.int32) > start.astype(np.int32)[:, None]
    notch = (_find_local_minima(values, 1) & is_after_start).argmax(1)

    _, sum_before, sum_after, _ = _sum_between(centered, start, notch, stop)
    # The trapezoid rule gives the two ends half weight.
    area_before = sum_before - (centered[rows, start] + centered[rows, notch - 1]) / 2
    area_after = sum_after - (centered[rows, notch] + centered[rows, stop - 1]) / 2
    return np.where(notch < stop - 1, area_before / area_after, 0)


def _compute_sqi(height: Float[np.ndarray, "W L"], rate_hz: float) -> Float[np.ndarray, " W"]:
    part_count = max(1, round(height.shape[1] / (_SQI_SECONDS * rate_hz)))
    length = height.shape[1] // part_count
    parts = height[:, : part_count * length].reshape(len(height), part_count, length)
    parts = parts - parts[..., :1]  # A constant part becomes exactly zero.
    parts -= parts.mean(-1, keepdims=True)
    squares = parts * parts
    skewness = np.vecdot(squares, parts) * length**0.5 / squares.sum(-1) ** 1.5
    return skewness.mean(1)
