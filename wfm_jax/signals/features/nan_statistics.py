"""Statistics that ignore NaN. Unlike NumPy's, they neither warn nor loop over rows."""

import numpy as np


def nanmean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the mean of `values` along `axis`, or NaN where all are NaN."""
    count = np.count_nonzero(~np.isnan(values), axis=axis)
    return np.nansum(values, axis) / np.where(count > 0, count, np.nan).astype(values.dtype)


def nanstd(values: np.ndarray) -> np.ndarray:
    """Return the population standard deviation of `values` along the last axis."""
    return np.sqrt(nanmean((values - nanmean(values)[..., None]) ** 2))


def compute_z_scores(values: np.ndarray) -> np.ndarray:
    """Return `values` with zero mean and unit standard deviation along the last axis."""
    return (values - nanmean(values)[..., None]) / nanstd(values)[..., None]


def compute_quantiles(values: np.ndarray, *levels: float) -> np.ndarray:
    """Return the quantiles of `values` along the last axis, with `levels` as the first axis."""
    last_ranks = np.maximum(np.count_nonzero(~np.isnan(values), axis=-1) - 1, 0)
    ranks = last_ranks[..., None] * levels
    ordered = np.sort(values)
    lower = np.take_along_axis(ordered, np.floor(ranks).astype(int), -1)
    upper = np.take_along_axis(ordered, np.ceil(ranks).astype(int), -1)
    return np.moveaxis(lower + (upper - lower) * (ranks % 1), -1, 0)


def compute_fraction(condition: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the fraction of the non-NaN `values`, along the last axis, that meet `condition`."""
    return nanmean(np.where(np.isnan(values), np.nan, condition))
