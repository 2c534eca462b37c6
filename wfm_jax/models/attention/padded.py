"""Attention on rows that are unpacked and padded to one length, through `jax.nn`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from wfm_jax.models.packing import TokenSet, count_row_tokens, gather_tokens, scatter_tokens

_LENGTH_MULTIPLE = 128
_CUDNN_HEAD_MULTIPLE = 8
_CUDNN_MAX_HEAD_SIZE = 128


def padded_attention(
    q: Float[Array, "G N H d"],
    k: Float[Array, "G M H d"],
    v: Float[Array, "G M H d"],
    queries: TokenSet,
    keys: TokenSet,
    cudnn: bool = False,
) -> Float[Array, "G N H d"]:
    """Attend from `q` at `queries` to `k` and `v` at `keys`, with each row as a padded sequence.

    With `cudnn`, the fused kernel is used where it supports the dtype and the head size. It skips
    the padding.
    """
    queries = left_align_tokens(queries)
    keys = left_align_tokens(keys)
    head_size = q.shape[-1]
    is_supported_head = head_size % _CUDNN_HEAD_MULTIPLE == 0 and head_size <= _CUDNN_MAX_HEAD_SIZE
    use_cudnn = cudnn and q.dtype == jnp.bfloat16 and is_supported_head
    output = jax.nn.dot_product_attention(
        unpack_to_padded(q, queries),
        unpack_to_padded(k, keys),
        unpack_to_padded(v, keys),
        scale=1.0,
        query_seq_lengths=compute_sequence_lengths(queries),
        key_value_seq_lengths=compute_sequence_lengths(keys),
        implementation="cudnn" if use_cudnn else "xla",
    )
    return checkpoint_name(pack_from_padded(output, queries), "attention")


def compute_sequence_lengths(tokens: TokenSet) -> Int[Array, " B"]:
    """Return the length of each row of `tokens`, but at least 1.

    A query in a row without keys then attends to one key of zeros, which gives zero and not NaN.
    """
    return jnp.maximum(count_row_tokens(tokens).astype(jnp.int32).reshape(-1), 1)


def left_align_tokens(tokens: TokenSet) -> TokenSet:
    """Return `tokens` numbered from 0 within each row, in rows of a length that kernels accept."""
    row_start = jax.vmap(lambda row: jnp.searchsorted(row, row))(tokens.row)
    return replace(
        tokens,
        position=jnp.arange(tokens.row.shape[1]) - row_start,
        position_count=tokens.position_count + -tokens.position_count % _LENGTH_MULTIPLE,
    )


def unpack_to_padded(x: Float[Array, "G N H d"], tokens: TokenSet) -> Float[Array, "B T H d"]:
    """Return the packed `x` with one sequence for each row of `tokens`, padded with zeros."""
    grid = jnp.zeros((len(x), tokens.row_count, tokens.position_count, *x.shape[2:]), x.dtype)
    return scatter_tokens(grid, tokens, x).reshape(-1, *grid.shape[2:])


def pack_from_padded(x: Float[Array, "B T H d"], tokens: TokenSet) -> Float[Array, "G N H d"]:
    """Return the padded sequences `x` packed as `tokens`. The inverse of `unpack_to_padded`."""
    return gather_tokens(x.reshape(-1, tokens.row_count, *x.shape[1:]), tokens)
