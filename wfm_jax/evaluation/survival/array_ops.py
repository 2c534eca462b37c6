"""Small array operations that the survival statistics share."""

import numpy as np
from jaxtyping import Int


def reverse_cumsum(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the sum of each entry of `values` and all that follow it along `axis`."""
    return np.flip(np.flip(values, axis).cumsum(axis), axis)


def safe_reciprocal(values: np.ndarray) -> np.ndarray:
    """Return 1 / `values`, with 0 where `values` is not positive."""
    return np.divide(1, values, out=np.zeros(np.shape(values)), where=values > 0)


def count_starts_up_to(starts: Int[np.ndarray, " n"], length: int) -> Int[np.ndarray, " length"]:
    """Return how many of the ascending `starts` are at or before each index below `length`."""
    return np.repeat(np.arange(len(starts) + 1), np.diff(starts, prepend=0, append=length))
