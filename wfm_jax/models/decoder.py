"""The decoder of masked objectives: from the visible tokens to features at masked positions."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.models.packing import TokenSet, make_complete_token_set, scatter_tokens
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.positions import Positions, compute_calendar_features
from wfm_jax.models.route import Route
from wfm_jax.models.transformer import TransformerConfig, hidden, make_blocks, make_layer_norm

MASK_TOKEN_INIT = nn.initializers.normal(0.02)


class Decoder(nn.Module):
    """A transformer over all positions, with a mask token at each one that is not visible.

    Attributes:
        grid: The encoder's grid.
        shape: The decoder's size.
        route: The attention kernel, precision and rematerialization policy.
        queries_only: Whether, as in JETS, only the query positions get a mask token, and each
            attends to the visible tokens alone.
    """

    grid: PatchGrid
    shape: TransformerConfig
    route: Route
    queries_only: bool = False

    @nn.compact
    def __call__(
        self,
        encoded: Float[Array, "G N E"],
        visible_tokens: TokenSet,
        query_tokens: TokenSet,
        clock: Float[Array, "G R 4 2"] | None = None,
    ) -> Float[Array, "G M D"]:
        """Compute features at the query positions.

        Args:
            encoded: The encoder's outputs at `visible_tokens`.
            visible_tokens: The tokens that the encoder saw.
            query_tokens: The positions to predict, none of which may be visible. The last layer
                computes no other outputs.
            clock: `Batch.clock`, to add calendar features to the position embeddings.

        Returns:
            The normalized features at `query_tokens`.
        """
        width = self.shape.width
        dtype = self.route.dtype
        mask_token = self.param("mask_token", MASK_TOKEN_INIT, (width,))
        position_table = Positions(self.grid, width, clock is not None, name="positions")()
        masked_inputs = (mask_token + position_table).astype(dtype)
        encoded = hidden(width, self.route, "bridge")(encoded)
        final_norm = make_layer_norm(self.route, "norm")

        def add_calendar_features(x: Array, tokens: TokenSet) -> Array:
            if clock is None:
                return x
            return x + compute_calendar_features(clock, tokens, self.grid, width).astype(dtype)

        queries = add_calendar_features(masked_inputs[query_tokens.position], query_tokens)
        if self.queries_only:
            x = encoded + position_table[visible_tokens.position].astype(dtype)
            x = add_calendar_features(x, visible_tokens)
            blocks = make_blocks(self.shape, self.route, "blocks", self.shape.depth)
            outputs, _ = blocks(queries, query_tokens, (x, visible_tokens))
            return final_norm(outputs)

        pack_count = len(encoded)
        row_count = visible_tokens.row_count
        all_tokens = make_complete_token_set(pack_count, row_count, visible_tokens.position_count)
        x = jnp.broadcast_to(masked_inputs, (pack_count, row_count, *masked_inputs.shape))
        # The scatter adds, so this replaces the mask token and keeps the position embedding.
        x = scatter_tokens(x, visible_tokens, encoded - mask_token.astype(dtype))
        x = add_calendar_features(x.reshape(pack_count, -1, width), all_tokens)
        if self.shape.depth > 1:
            blocks = make_blocks(self.shape, self.route, "blocks", self.shape.depth - 1)
            x, _ = blocks(x, all_tokens)
            query_row = jnp.where(query_tokens.valid_mask, query_tokens.row, 0)
            query_slot = query_row * query_tokens.position_count + query_tokens.position
            queries = jnp.take_along_axis(x, query_slot[..., None], 1)
        last_block = make_blocks(self.shape, self.route, "last")
        outputs, _ = last_block(queries, query_tokens, (x, all_tokens))
        return final_norm(outputs)
