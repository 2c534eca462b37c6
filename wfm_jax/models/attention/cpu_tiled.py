"""Attention for CPUs: an online softmax over cache-sized tiles, as in FlashAttention.

Only the tiles in which a row meets itself are visited. The loops' trip counts depend on the data,
so one compiled program serves every mix of row lengths. JAX cannot differentiate such loops, which
is why the backward pass is written out.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from wfm_jax.models.packing import PAD, TokenSet

_MIN_SCORE = -1e30  # Finite, so that a query without keys gives zero and not NaN.


class _TileSizes(NamedTuple):
    query: int
    key: int


def tiled_attention(
    q: Float[Array, "G N H d"],
    k: Float[Array, "G M H d"],
    v: Float[Array, "G M H d"],
    queries: TokenSet,
    keys: TokenSet,
) -> Float[Array, "G N H d"]:
    """Attend from `q` at `queries` to `k` and `v` at `keys`, one pack at a time, in float32."""
    tile_sizes = _select_tile_sizes(queries, keys)

    def attend_pack(pack: tuple[Array, ...]) -> Array:
        q, k, v, query_rows, key_rows = pack
        query_padding = -len(q) % tile_sizes.query
        # A key tile starts wherever a row does, so the last may reach a whole tile past the end.
        key_padding = tile_sizes.key
        output = _attend_tiles(
            tile_sizes,
            _pad_heads_first(q, query_padding),
            _pad_heads_first(k, key_padding),
            _pad_heads_first(v, key_padding),
            jnp.pad(query_rows, (0, query_padding), constant_values=PAD),
            jnp.pad(key_rows, (0, key_padding), constant_values=PAD),
        )
        return output.swapaxes(0, 1)[: len(q)].astype(q.dtype)

    if len(q) == 1:
        return attend_pack((q[0], k[0], v[0], queries.row[0], keys.row[0]))[None]
    return lax.map(attend_pack, (q, k, v, queries.row, keys.row))


def _pad_heads_first(x: Float[Array, "N H d"], padding: int) -> Float[Array, "H padded d"]:
    return jnp.pad(x, ((0, padding), (0, 0), (0, 0))).swapaxes(0, 1).astype(jnp.float32)


def _select_tile_sizes(queries: TokenSet, keys: TokenSet) -> _TileSizes:
    """Large tiles multiply faster, and small ones waste less at the ends of rows."""
    has_long_rows = keys.position_count > 256
    query_size = 128 if has_long_rows else 64
    if not keys.is_complete:
        # XLA would keep a tile of 128 by 128 on one core.
        return _TileSizes(query_size, 192 if has_long_rows else 64)
    max_key_size = 2048
    if queries.is_complete:
        query_size *= 2
        max_key_size = 512
    tiles_per_row = math.ceil(keys.position_count / max_key_size)
    return _TileSizes(query_size, math.ceil(keys.position_count / tiles_per_row))


def _schedule_tiles(
    tile_sizes: _TileSizes, query_rows: Int[Array, " N"], key_rows: Int[Array, " M"]
) -> tuple[Array, Array, Array]:
    """Return the number of query tiles in use, and each one's first key and key-tile count."""
    tile_rows = query_rows.reshape(-1, tile_sizes.query)
    last_row = jnp.where(tile_rows == PAD, -1, tile_rows).max(1)
    key_start = (key_rows < tile_rows[:, :1]).sum(1)
    key_end = (key_rows <= last_row[:, None]).sum(1)
    return (last_row >= 0).sum(), key_start, -((key_start - key_end) // tile_sizes.key)


def _slice_tile(x: Array, start: Array, size: int) -> Array:
    """Slice the token axis: the first of an array of rows, or the second of [H, N, d]."""
    return lax.dynamic_slice_in_dim(x, start, size, axis=min(1, x.ndim - 1))


def _write_tile(x: Float[Array, "H N d"], start: Array, tile: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(x, tile, start, axis=1)


def _add_transposed_tile(x: Float[Array, "H d M"], start: Array, tile: Array) -> Array:
    total = lax.dynamic_slice_in_dim(x, start, tile.shape[2], axis=2) + tile
    return lax.dynamic_update_slice_in_dim(x, total, start, axis=2)


def _compute_scores(q: Array, k: Array, query_rows: Array, key_rows: Array) -> Array:
    same_row = (query_rows[:, None] == key_rows) & (key_rows != PAD)
    return jnp.where(same_row, jnp.einsum("hqd,hkd->hqk", q, k), 2 * _MIN_SCORE)


def _attend_tiles_fwd(
    tile_sizes: _TileSizes, q: Array, k: Array, v: Array, query_rows: Array, key_rows: Array
) -> tuple[Array, tuple[Array, ...]]:
    query_size, key_size = tile_sizes
    query_tile_count, key_starts, key_tile_counts = _schedule_tiles(
        tile_sizes, query_rows, key_rows
    )

    def process_query_tile(i: Array, results: Any) -> Any:
        q_i, rows_i = (_slice_tile(x, i * query_size, query_size) for x in (q, query_rows))

        def process_key_tile(j: Array, carry: Any) -> Any:
            max_score, denominator, numerator = carry
            k_j, v_j, rows_j = (
                _slice_tile(x, key_starts[i] + j * key_size, key_size) for x in (k, v, key_rows)
            )
            scores = _compute_scores(q_i, k_j, rows_i, rows_j)
            new_max_score = jnp.maximum(max_score, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_max_score)
            correction = jnp.exp(max_score - new_max_score)
            return (
                new_max_score,
                denominator * correction + weights.sum(-1, keepdims=True),
                numerator * correction + jnp.einsum("hqk,hkd->hqd", weights, v_j),
            )

        zeros = jnp.zeros_like(q_i[..., :1])
        carry = (zeros + _MIN_SCORE, zeros, jnp.zeros_like(q_i))
        carry = lax.fori_loop(0, key_tile_counts[i], process_key_tile, carry)
        max_score, denominator, numerator = carry
        denominator = jnp.maximum(denominator, 1)  # Already at least 1 wherever there is a key.
        tiles = (numerator / denominator, max_score + jnp.log(denominator))
        return tuple(
            _write_tile(x, i * query_size, tile) for x, tile in zip(results, tiles, strict=True)
        )

    results = (jnp.zeros_like(q), jnp.zeros_like(q[..., :1]))
    results = lax.fori_loop(0, query_tile_count, process_query_tile, results)
    output, logsumexp = (checkpoint_name(x, "attention") for x in results)
    return output, (q, k, v, query_rows, key_rows, output, logsumexp)


def _attend_tiles_bwd(
    tile_sizes: _TileSizes, residuals: tuple[Array, ...], d_output: Array
) -> tuple[Any, ...]:
    query_size, key_size = tile_sizes
    q, k, v, query_rows, key_rows, output, logsumexp = residuals
    query_tile_count, key_starts, key_tile_counts = _schedule_tiles(
        tile_sizes, query_rows, key_rows
    )
    delta = (d_output * output).sum(-1, keepdims=True)

    def process_query_tile(i: Array, grads: Any) -> Any:
        q_i, rows_i, d_output_i, logsumexp_i, delta_i = (
            _slice_tile(x, i * query_size, query_size)
            for x in (q, query_rows, d_output, logsumexp, delta)
        )
        # A matmul is half as fast if its left operand is transposed inside it. So the operands
        # are transposed once, here, and `d_k` and `d_v` are accumulated as [H, d, M].
        q_transposed, d_output_transposed = lax.optimization_barrier((q_i.mT, d_output_i.mT))

        def process_key_tile(j: Array, grads: Any) -> Any:
            d_q_i, d_k, d_v = grads
            start = key_starts[i] + j * key_size
            k_j, v_j, rows_j = (_slice_tile(x, start, key_size) for x in (k, v, key_rows))
            weights = jnp.exp(_compute_scores(q_i, k_j, rows_i, rows_j) - logsumexp_i)
            d_scores = weights * (jnp.einsum("hqd,hkd->hqk", d_output_i, v_j) - delta_i)
            return (
                d_q_i + jnp.einsum("hqk,hkd->hqd", d_scores, k_j),
                _add_transposed_tile(d_k, start, q_transposed @ d_scores),
                _add_transposed_tile(d_v, start, d_output_transposed @ weights),
            )

        d_q, d_k, d_v = grads
        carry = (jnp.zeros_like(q_i), d_k, d_v)
        d_q_i, d_k, d_v = lax.fori_loop(0, key_tile_counts[i], process_key_tile, carry)
        return _write_tile(d_q, i * query_size, d_q_i), d_k, d_v

    grads = tuple(jnp.zeros_like(x) for x in (q, k.mT, v.mT))
    d_q, d_k, d_v = lax.fori_loop(0, query_tile_count, process_query_tile, grads)
    return d_q, d_k.mT, d_v.mT, None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(tile_sizes: _TileSizes, *arrays: Array) -> Array:
    output, _ = _attend_tiles_fwd(tile_sizes, *arrays)
    return output


_attend_tiles.defvjp(_attend_tiles_fwd, _attend_tiles_bwd)
