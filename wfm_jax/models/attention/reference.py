"""The definition of attention. FLOPs are counted on it, and every kernel is tested against it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.models.packing import TokenSet

AttentionFunction = Callable[[Array, Array, Array, TokenSet, TokenSet], Array]


def reference_attention(
    q: Float[Array, "G N H d"],
    k: Float[Array, "G M H d"],
    v: Float[Array, "G M H d"],
    queries: TokenSet,
    keys: TokenSet,
    causal: bool = False,
) -> Float[Array, "G N H d"]:
    """Attend from `q` at `queries` to `k` and `v` at `keys`, through the full score matrix.

    With `causal`, a query attends only to keys at the same or an earlier position.
    """
    mask = (queries.row[:, :, None] == keys.row[:, None]) & keys.valid_mask[:, None]
    if causal:
        mask &= queries.position[:, :, None] >= keys.position[:, None]
    scores = jnp.einsum("gnhd,gmhd->ghnm", q, k).astype(jnp.float32)
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -1e30)) * mask[:, None]
    return jnp.einsum("ghnm,gmhd->gnhd", weights.astype(v.dtype), v)
