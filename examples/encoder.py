"""An encoder of your own: an MLP on each patch, mixed through the mean of its row.

wfm pretrain examples/encoder.py --data data --out run
"""

import flax.linen as nn
import jax.numpy as jnp
from ml_collections import ConfigDict

from wfm_jax.models.encoder import Batch, Encoded, TokenEncoder
from wfm_jax.models.packing import TokenSet, row_means
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.positions import Positions
from wfm_jax.models.route import Route
from wfm_jax.models.sizes import shapes
from wfm_jax.models.tokenizers import embedded
from wfm_jax.models.transformer import hidden
from wfm_jax.recipes import lsm2


class DeepSet(TokenEncoder):
    @nn.compact
    def __call__(self, batch: Batch, tokens: TokenSet) -> Encoded:
        """`tokens` lists the patches of several rows, end to end. Rows must not mix."""
        width = self.shape.width
        patches, _ = self.grid.cut(batch.values, batch.observed, tokens)
        x = embedded(self, patches, width) + Positions(self.grid, width)()[tokens.position]
        for layer in range(self.shape.depth):
            # For each token, the mean of its row. "clip" keeps the index of padding in range.
            row = jnp.take_along_axis(row_means(x, tokens), tokens.row[..., None], 1, mode="clip")
            mixed = hidden(width, self.route, f"mix{layer}")(jnp.concatenate([x, row], -1))
            x += hidden(width, self.route, f"out{layer}")(nn.gelu(mixed))
        return Encoded(x, row_means(x, tokens))


def build(channels: int, samples: int, route: Route, size: str, patch: int) -> DeepSet:
    return DeepSet(PatchGrid(channels, samples, patch), route, *shapes(size, {}, 0, 0))


def get_config() -> ConfigDict:
    config = lsm2.get_config()
    config.model = {"constructor": f"{__file__}:build", "size": "xxs", "patch": 20}
    return config
