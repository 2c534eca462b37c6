"""The encoder of the risk model: a transformer over a few days, each given as one vector."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.models.encoder import Batch, Encoded, Encoder
from wfm_jax.models.layers.dropout import make_dropout_mask
from wfm_jax.models.packing import PAD, TokenSet
from wfm_jax.models.tokenizers import embedded
from wfm_jax.models.transformer import TransformerConfig, make_blocks

_MASKED_LOGIT = -1e30


def _elementwise_attention(
    q: Float[Array, "G N H d"],
    k: Float[Array, "G M H d"],
    v: Float[Array, "G M H d"],
    queries: TokenSet,
    keys: TokenSet,
) -> Float[Array, "G N H d"]:
    """Compute attention for packs of one row, without matmuls, which are slow at 3 by 3."""
    logits = (q[:, :, None] * k[:, None]).sum(-1, dtype=jnp.float32)
    logits = jnp.where(keys.valid_mask[:, None, :, None], logits, _MASKED_LOGIT)
    weights = jax.nn.softmax(logits, 2)
    return (weights[..., None] * v[:, None]).sum(2).astype(v.dtype)


class DayTransformer(Encoder):
    """A transformer whose tokens are days: a row's channels are features, and its samples days.

    Each day is either fully observed or absent.

    Attributes:
        grid: Gives the number of days, as `samples`.
        route: Gives the dtype. The attention kernel and rematerialization policy are not used.
        shape: The size of the transformer.
        dropout: The dropout rate of the input features.
    """

    shape: TransformerConfig
    dropout: float = 0.0

    @nn.compact
    def __call__(self, batch: Batch, tokens: TokenSet | None = None) -> Encoded:
        """Return the mean output over the observed days of each row of `batch`.

        Dropout applies if `batch.keys` is set. `tokens` is ignored.
        """
        day_count = self.grid.samples
        width = self.shape.width
        day_mask = batch.observed[:, :, 0].reshape(-1, day_count)
        x = jnp.where(batch.observed, batch.values, 0)
        x = x.reshape(len(day_mask), -1, day_count).swapaxes(1, 2)
        if batch.keys is not None and self.dropout:
            keep_mask = make_dropout_mask(batch.keys.ravel(), 0, x.shape[1:], self.dropout)
            x *= keep_mask / (1 - self.dropout)
        x = embedded(self, x, width) + self.param("days", nn.initializers.zeros, (day_count, width))

        day_tokens = TokenSet(  # each row is a pack of its own
            row=jnp.where(day_mask, 0, PAD),
            position=jnp.zeros(day_mask.shape, jnp.int32),
            row_count=1,
            position_count=day_count,
        )
        route = replace(self.route, attention=_elementwise_attention, remat_policy="all")
        blocks = make_blocks(self.shape, route, "blocks", self.shape.depth)
        x, _ = blocks(x.astype(route.dtype), day_tokens)
        final_norm = nn.LayerNorm(use_bias=False, name="norm")
        x = jnp.where(day_mask[..., None], final_norm(x), 0).astype(jnp.float32)
        pooled = x.sum(1) / jnp.maximum(day_mask.sum(1)[:, None], 1)
        return Encoded(None, pooled.reshape(*batch.subject.shape, width))
