"""Attention for TPUs, on JAX's splash kernel. Segment ids keep the rows of a pack apart."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from wfm_jax.models.attention.padded import (
    compute_sequence_lengths,
    left_align_tokens,
    pack_from_padded,
    unpack_to_padded,
)
from wfm_jax.models.packing import PAD, TokenSet

_BLOCK_SIZES = (128, 256, 384, 512, 640)


def splash_attention(
    q: Float[Array, "G N H d"],
    k: Float[Array, "G M H d"],
    v: Float[Array, "G M H d"],
    queries: TokenSet,
    keys: TokenSet,
    interpret: bool = False,
) -> Float[Array, "G N H d"]:
    """Attend from `q` at `queries` to `k` and `v` at `keys`.

    With `interpret`, Pallas emulates the kernel, so that it can be tested on a CPU.
    """
    if queries is keys and not keys.is_complete:
        return _attend_packed(q, k, v, keys, interpret)

    queries = left_align_tokens(queries)
    keys = left_align_tokens(keys)
    q = unpack_to_padded(q, queries)
    k = unpack_to_padded(k, keys)
    v = unpack_to_padded(v, keys)
    query_segments = jnp.ones(q.shape[:2], int)
    key_mask = jnp.arange(keys.position_count) < compute_sequence_lengths(keys)[:, None]
    output = _call_splash(q, k, v, query_segments, key_mask.astype(int), None, interpret)
    return pack_from_padded(output, queries)


def _attend_packed(q: Array, k: Array, v: Array, tokens: TokenSet, interpret: bool) -> Array:
    """Self-attention without unpacking. Blocks more than one row's length apart are skipped."""
    slot_count = q.shape[1]
    padding = -slot_count % (512 if slot_count > 4096 else 128)
    q, k, v = (jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))) for x in (q, k, v))
    segments = jnp.pad(tokens.row, ((0, 0), (0, padding)), constant_values=PAD)
    output = _call_splash(q, k, v, segments, segments, tokens.position_count, interpret)
    return jnp.where(tokens.valid_mask[..., None, None], output[:, :slot_count], 0)


def _call_splash(
    q: Float[Array, "B N H d"],
    k: Float[Array, "B M H d"],
    v: Float[Array, "B M H d"],
    query_segments: Int[Array, "B N"],
    key_segments: Int[Array, "B M"],
    window: int | None,
    interpret: bool,
) -> Float[Array, "B N H d"]:
    # Imported here because it is slow to import, and only TPUs need it.
    splash: Any = importlib.import_module("jax.experimental.pallas.ops.tpu.splash_attention")
    shape = (q.shape[1], k.shape[1])
    mask = splash.LocalMask(shape, (window, window), 0) if window else splash.FullMask(shape)
    query_block = _select_block_size(q.shape[1])
    key_block = _select_block_size(k.shape[1])
    block_sizes = splash.BlockSizes(
        block_q=query_block,
        block_q_dkv=query_block,
        block_q_dq=query_block,
        block_kv=key_block,
        block_kv_dkv=key_block,
        block_kv_dq=key_block,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * q.shape[2]),
        block_sizes=block_sizes,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    heads_first = (x.swapaxes(1, 2) for x in (q, k, v))
    segment_ids = splash.SegmentIds(query_segments, key_segments)
    return jax.vmap(kernel)(*heads_first, segment_ids).swapaxes(1, 2)


def _select_block_size(length: int) -> int:
    return max(size for size in _BLOCK_SIZES if length % size == 0)
