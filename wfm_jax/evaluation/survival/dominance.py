"""Weighted two-dimensional dominance counts: the points below each query on both axes.

The first axis is processed one digit at a time, from the most significant. For each digit, the
points of a bucket stay in the order of the second axis, and a table of cumulative sums answers
every query with one lookup. Few points need one digit, and so one table.
"""

import numpy as np
from jaxtyping import Float, Int

from wfm_jax.evaluation.survival.array_ops import reverse_cumsum

_MAX_DIGITS = 12
_DIGIT_OVERHEAD = 5000  # The fixed cost of a digit, in array elements.


def sum_dominated_weights(
    first_rank: Int[np.ndarray, " E"],
    weights: Float[np.ndarray, "W E"],
    first_limit: Int[np.ndarray, " Q"],
    second_limit: Int[np.ndarray, " Q"],
    query_weights: Float[np.ndarray, " Q"],
) -> tuple[Float[np.ndarray, "W Q"], Float[np.ndarray, " E"]]:
    """Sum the weights of the points below each query, and of the queries above each point.

    Point e is below query q if `first_rank[e] < first_limit[q]` and `e < second_limit[q]`.

    Args:
        first_rank: Each point's rank on the first axis, a permutation. Its index is its rank on
            the second axis.
        weights: W weightings of the points.
        first_limit: Each query's exclusive limit on the first axis.
        second_limit: Each query's exclusive limit on the second axis.
        query_weights: The weight of each query.

    Returns:
        The weight of the points below each query under each weighting, and the weight of the
        queries above each point.
    """
    point_count = len(first_rank)
    base, digit_count = _select_base(point_count + 1, len(first_limit))
    bucket_size = base**digit_count
    points = np.r_[first_rank, np.arange(point_count, bucket_size)]  # Padded with weight 0.
    weights_by_rank = np.zeros((len(weights), bucket_size))
    weights_by_rank[:, first_rank] = weights
    weight_below = np.zeros((len(weights), len(first_limit)))
    weight_above = np.zeros(bucket_size)
    digit_values = np.arange(base)[:, None, None]

    while bucket_size > 1:
        child_size = bucket_size // base
        buckets = points.reshape(-1, bucket_size)
        digit = buckets // child_size % base
        has_lower_digit = digit < digit_values

        # The table's axes are a query's digit, its bucket, and its limit within that bucket.
        table = np.zeros((base, len(buckets), bucket_size + 1))
        prefix = np.arange(point_count + 1) // child_size
        row_start = (prefix % base * len(buckets) + prefix // base) * (bucket_size + 1)
        query_cell = row_start.take(first_limit) + second_limit

        for total, point_weights in zip(weight_below, weights_by_rank, strict=True):
            np.cumsum(has_lower_digit * point_weights[buckets], -1, out=table[..., 1:])
            total += table.take(query_cell)
        cell_weights = np.bincount(query_cell, query_weights, table.size).reshape(table.shape)
        later_weights = reverse_cumsum(cell_weights[..., 1:])
        weight_above[buckets] += np.einsum("dbe,dbe->be", later_weights, has_lower_digit)

        if child_size > 1:  # Descend into the child bucket that has each query's digit.
            same_digit_counts = np.zeros(table.shape, np.intp)
            np.cumsum(digit == digit_values, -1, out=same_digit_counts[..., 1:])
            second_limit = same_digit_counts.take(query_cell)
            order = digit.astype(np.uint16).argsort(1, kind="stable")
            points = np.take_along_axis(buckets, order, 1).ravel()
        bucket_size = child_size
    return weight_below, weight_above[first_rank]


def _select_base(point_count: int, query_count: int) -> tuple[int, int]:
    """Return the cheapest base and digit count. A digit costs passes over its table and queries."""

    def estimate_cost(option: tuple[int, int]) -> int:
        base, digit_count = option
        return digit_count * (2 * base ** (digit_count + 1) + query_count + _DIGIT_OVERHEAD)

    options = [
        (int(point_count ** (1 / digit_count)) + 1, digit_count)
        for digit_count in range(1, _MAX_DIGITS + 1)
    ]
    return min(options, key=estimate_cost)
