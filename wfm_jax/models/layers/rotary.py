"""A transformer block with rotary position embeddings (RoPE), RMSNorm and SwiGLU."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from wfm_jax.models.layers.matmul import dot_general
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.transformer import TransformerBlock, hidden, make_rms_norm

_ROPE_BASE = 10_000
_SWIGLU_EXPANSION = 2


def apply_rope(x: Float[Array, "G N H d"], times: Float[Array, "G N"]) -> Float[Array, "G N H d"]:
    """Return the queries or keys `x`, rotated by angles proportional to `times`.

    Dimension i is paired with dimension i + d/2, which needs no strided slices.
    """
    half = x.shape[-1] // 2
    frequencies = (_ROPE_BASE ** -(np.arange(half) / half)).astype(np.float32)
    angle = times[..., None, None] * frequencies
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    first, second = x[..., :half], x[..., half:]
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


class RotaryBlock(TransformerBlock):
    """A block whose attention depends on the time difference between two tokens.

    Attributes:
        shape: The size of the stack that the block belongs to.
        route: The attention kernel, dtype and sharding constraint.
        columns: `PatchGrid.columns`. The tokens of one column have the same time.
    """

    columns: int = 1

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        """Return the RMS norm called `name`."""
        return make_rms_norm(self.route, name)

    @nn.nowrap
    def make_dense(self, width: int, name: str, key: Array | None = None) -> nn.Dense:
        """Return a hidden layer with `width` outputs, whose gradient is fast on a CPU."""
        return hidden(width, self.route, name, key, dot_general=dot_general)

    @nn.nowrap
    def apply_position_encoding(
        self, x: Float[Array, "G N H d"], tokens: TokenSet
    ) -> Float[Array, "G N H d"]:
        """Return the queries or keys `x`, rotated by the columns of their `tokens`."""
        return apply_rope(x, (tokens.position % self.columns).astype(jnp.float32))

    @nn.nowrap
    def apply_mlp_input(self, x: Float[Array, "G N D"]) -> Float[Array, "G N mlp_width"]:
        """Return the SwiGLU activations for the normalized input `x`."""
        mlp_width = _SWIGLU_EXPANSION * self.shape.width
        gate = self.make_dense(mlp_width, "gate")(x)
        up = self.make_dense(mlp_width, "up")(x)
        return nn.silu(gate) * up
