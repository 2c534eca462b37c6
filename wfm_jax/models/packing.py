"""Sequence packing: the selected tokens of several rows, concatenated along one axis.

A *row* is one segment in a batch. A *pack* is a fixed-length array of *slots*, each of which holds
one token or padding. A pack never spans devices, so only the G axis is sharded.

Array shapes throughout the package use these axis letters:

| letter | axis |
|---|---|
| G | packs |
| R | rows in a pack |
| B | rows in a batch, G x R |
| T | token positions in a row |
| N, M | slots in a pack; M where a second token set has its own length |
| C | channels |
| L | samples in a row |
| P | samples in a patch |
| D | model width |
| E | embedding size |
| H | attention heads |
| d | head size |
| W | tokens in a caption |
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

PAD = np.iinfo(np.int32).max
"""The row index of a padding slot. It sorts last, and gathers and scatters drop it."""


@struct.dataclass
class TokenSet:
    """The index of a set of packed tokens: which row and position each slot holds.

    Within a pack, row indices ascend and padding slots come last.

    Attributes:
        row: `[G, N]` index of each token's row within its pack, or `PAD` for padding.
        position: `[G, N]` position of each token on the `PatchGrid`, or 0 for padding.
        row_count: R, the number of rows in a pack. Static under `jax.jit`.
        position_count: T, the number of token positions in a row. Static under `jax.jit`.
        is_complete: Whether the set is known at compile time to hold every position of every row.
    """

    row: Int[Array, "G N"]
    position: Int[Array, "G N"]
    row_count: int = struct.field(pytree_node=False)
    position_count: int = struct.field(pytree_node=False)
    is_complete: bool = struct.field(pytree_node=False, default=False)

    @property
    def valid_mask(self) -> Bool[Array, "G N"]:
        """True for the slots that hold a token, and False for padding."""
        return self.row != PAD


def pack_tokens(token_mask: Bool[np.ndarray, "G R T"], packed_length: int) -> TokenSet:
    """Return the tokens that `token_mask` selects, packed into `packed_length` slots per pack.

    This runs on the host, and the result holds NumPy arrays until it is transferred to a device.
    """
    pack_count, row_count, position_count = token_mask.shape
    row = np.full((pack_count, packed_length), PAD, np.int32)
    position = np.zeros_like(row)
    for pack_index, mask in enumerate(token_mask):
        rows, positions = np.nonzero(mask)
        row[pack_index, : len(rows)] = rows
        position[pack_index, : len(rows)] = positions
    return TokenSet(cast("Array", row), cast("Array", position), row_count, position_count)


def make_complete_token_set(pack_count: int, row_count: int, position_count: int) -> TokenSet:
    """Return `pack_count` packs that hold all `position_count` tokens of `row_count` rows each."""
    packed_length = row_count * position_count
    slot = jnp.broadcast_to(jnp.arange(packed_length), (pack_count, packed_length))
    return TokenSet(
        row=slot // position_count,
        position=slot % position_count,
        row_count=row_count,
        position_count=position_count,
        is_complete=True,
    )


def gather_tokens(grid: Shaped[Array, "G R T D"], tokens: TokenSet) -> Shaped[Array, "G N D"]:
    """Return the packed entries of `grid` at `tokens`, with zeros in padding slots."""

    def gather_pack(x: Array, row: Array, position: Array) -> Array:
        return x.at[row, position].get(mode="fill", fill_value=0)

    return jax.vmap(gather_pack)(grid, tokens.row, tokens.position)


def scatter_tokens(
    grid: Float[Array, "G R T D"], tokens: TokenSet, values: Float[Array, "G N D"]
) -> Float[Array, "G R T D"]:
    """Return `grid` with the packed `values` added at the rows and positions of `tokens`."""

    def scatter_pack(x: Array, row: Array, position: Array, updates: Array) -> Array:
        return x.at[row, position].add(updates, mode="drop")

    return jax.vmap(scatter_pack)(grid, tokens.row, tokens.position, values)


def unpack_tokens(values: Float[Array, "G N D"], tokens: TokenSet) -> Float[Array, "G R T D"]:
    """Return the packed `values` at the rows and positions of `tokens`, with zeros elsewhere."""
    shape = (len(values), tokens.row_count, tokens.position_count, values.shape[-1])
    return scatter_tokens(jnp.zeros(shape, values.dtype), tokens, values)


def sum_by_row(values: Shaped[Array, "G N *D"], tokens: TokenSet) -> Float[Array, "G R *D"]:
    """Return the float32 sum of the packed `values` over each row's `tokens`."""

    def sum_pack(x: Array, row: Array) -> Array:
        return jax.ops.segment_sum(x, row, tokens.row_count, indices_are_sorted=True)

    return jax.vmap(sum_pack)(values.astype(jnp.float32), tokens.row)


def count_row_tokens(tokens: TokenSet) -> Float[Array, "G R"]:
    """Return the number of `tokens` in each row, as float32."""
    return sum_by_row(tokens.valid_mask, tokens)


def row_means(values: Float[Array, "G N D"], tokens: TokenSet) -> Float[Array, "G R D"]:
    """Average packed values over the tokens of each row.

    Args:
        values: `[G, N, D]` vector for each slot. Those of padding slots are ignored.
        tokens: The token set that indexes `values`.

    Returns:
        `[G, R, D]` float32 means. A row without tokens gives zero.
    """
    return sum_by_row(values, tokens) / jnp.maximum(count_row_tokens(tokens), 1)[..., None]
