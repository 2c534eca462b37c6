"""Backbones: the stacks of layers that mix the tokens of each row.

Each is a function of `(model, x, tokens, query_tokens)`, where `x` holds the packed vectors of
`tokens`. It returns the outputs at `query_tokens`, which is `tokens` itself or a subset of it. It
is called from the compact method of the encoder `model`, which therefore owns its parameters.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from wfm_jax.models.encoder import TokenEncoder
from wfm_jax.models.layers.mamba import MambaBlock
from wfm_jax.models.layers.recurrent import BidirectionalRNN
from wfm_jax.models.layers.rotary import RotaryBlock
from wfm_jax.models.packing import TokenSet, gather_tokens, unpack_tokens
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.transformer import make_blocks, make_layer_norm, make_rms_norm, scan_layers

TokenVectors = Float[Array, "G N D"]


def apply_transformer(
    model: TokenEncoder, x: TokenVectors, tokens: TokenSet, query_tokens: TokenSet
) -> TokenVectors:
    """Return the outputs at `query_tokens` of a pre-norm transformer on `x`."""
    x, _ = make_blocks(model.shape, model.route, "blocks", model.shape.depth)(x, tokens)
    return make_layer_norm(model.route, "norm")(_select_tokens(x, tokens, query_tokens))


def apply_rotary_transformer(
    model: TokenEncoder, x: TokenVectors, tokens: TokenSet, query_tokens: TokenSet
) -> TokenVectors:
    """Return the outputs at `query_tokens` of a transformer with rotary embeddings on `x`.

    The last layer computes no other outputs.
    """
    make_rotary_blocks = partial(
        make_blocks, model.shape, model.route, block_class=RotaryBlock, columns=model.grid.columns
    )
    if model.shape.depth > 1:
        x, _ = make_rotary_blocks("blocks", model.shape.depth - 1)(x, tokens)
    context = None if query_tokens is tokens else (x, tokens)
    queries = _select_tokens(x, tokens, query_tokens)
    x, _ = make_rotary_blocks("last")(queries, query_tokens, context)
    return make_rms_norm(model.route, "norm")(x)


def apply_mamba(
    model: TokenEncoder, x: TokenVectors, tokens: TokenSet, query_tokens: TokenSet
) -> TokenVectors:
    """Return the outputs at `query_tokens` of bidirectional Mamba-2 layers on `x`."""
    blocks = make_blocks(model.shape, model.route, "blocks", model.shape.depth, MambaBlock)
    if model.grid.bands == 1:
        x, _ = blocks(x, tokens)
    else:  # a packed row is in channel-major order, but the scan must follow time
        time_order = jnp.lexsort((_to_time_major(model.grid, tokens).position, tokens.row))
        x, _ = blocks(_permute_slots(x, time_order), tokens)
        x = _permute_slots(x, jnp.argsort(time_order))
    return make_layer_norm(model.route, "norm")(_select_tokens(x, tokens, query_tokens))


def apply_recurrent(
    cell: str, model: TokenEncoder, x: TokenVectors, tokens: TokenSet, query_tokens: TokenSet
) -> TokenVectors:
    """Return the outputs at `query_tokens` of bidirectional layers on `x`.

    `cell` is "lstm" or "gru". Rows are unpacked first, so that the sequential loop has the length
    of one row and not of a pack.
    """
    time_major_tokens = _to_time_major(model.grid, tokens)
    grid_shape = (len(x), tokens.row_count, tokens.position_count)

    def unpack_sequences(values: TokenVectors) -> Float[Array, "T B D"]:
        unpacked = unpack_tokens(values, time_major_tokens)
        return unpacked.reshape(-1, *unpacked.shape[2:]).swapaxes(0, 1)

    valid_mask = unpack_sequences(tokens.valid_mask[..., None].astype(x.dtype))[..., 0] > 0
    layers = scan_layers(BidirectionalRNN, model.shape.depth)(cell, model.route, name="blocks")
    x, _ = layers(unpack_sequences(x), valid_mask)
    x = x.swapaxes(0, 1).reshape(*grid_shape, -1)
    x = gather_tokens(x, _to_time_major(model.grid, query_tokens))
    return make_layer_norm(model.route, "norm")(x)


def _to_time_major(grid: PatchGrid, tokens: TokenSet) -> TokenSet:
    """Return `tokens` with positions numbered by column first, and by band within a column."""
    band, column = jnp.divmod(tokens.position, grid.columns)
    return replace(tokens, position=column * grid.bands + band)


def _permute_slots(x: TokenVectors, order: Int[Array, "G N"]) -> TokenVectors:
    return jnp.take_along_axis(x, order[..., None], 1, mode="clip")


def _select_tokens(x: TokenVectors, tokens: TokenSet, query_tokens: TokenSet) -> TokenVectors:
    """Return the vectors `x` of `tokens`, repacked as the subset `query_tokens`."""
    if query_tokens is tokens:
        return x
    return gather_tokens(unpack_tokens(x, tokens), query_tokens)


BACKBONES: dict[str, Callable[[TokenEncoder, TokenVectors, TokenSet, TokenSet], TokenVectors]] = {
    "transformer": apply_transformer,
    "rotary": apply_rotary_transformer,
    "mamba": apply_mamba,
    "lstm": partial(apply_recurrent, "lstm"),
    "gru": partial(apply_recurrent, "gru"),
}
"""By the value of `model.backbone`."""
