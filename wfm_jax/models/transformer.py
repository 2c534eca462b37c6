"""Pre-norm transformer layers over packed tokens, parametrized by muP.

The optimizer multiplies the learning rate of every parameter named `kernel` by BASE_WIDTH / fan-in.
Give other names to matrices whose fan-in does not grow with the model, such as input embeddings.
"""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.route import Route

# At these sizes muP equals the standard parametrization.
BASE_WIDTH = 64
BASE_HEAD_SIZE = 32
BASE_DEPTH = 2

_MLP_EXPANSION = 4
_SAVE_ATTENTION = jax.checkpoint_policies.save_only_these_names("attention")
_REMAT_POLICIES = {  # by `Route.remat_policy`
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, _SAVE_ATTENTION
    ),
    "attention": _SAVE_ATTENTION,
    "input": jax.checkpoint_policies.nothing_saveable,
}


@dataclass(frozen=True)
class TransformerConfig:
    """The size of a stack of layers.

    Attributes:
        width: D, the size of a token's vector. It must be divisible by 4 and by `heads`.
        depth: The number of layers.
        heads: H, the number of attention heads.

    Raises:
        InputError: If a value is below 1, or `width` is not divisible as required.
    """

    width: int
    depth: int
    heads: int

    def __post_init__(self) -> None:
        check_range("model.width", self.width, 1)
        check_range("model.depth", self.depth, 1)
        check_range("The head count in model.sizes", self.heads, 1)
        if self.width % self.heads or self.width % 4:
            raise InputError(
                f"model.width must be divisible by 4 and by the head count ({self.heads}), "
                f"got {self.width}."
            )

    @property
    def head_size(self) -> int:
        """The size of one attention head."""
        return self.width // self.heads

    @property
    def residual_scale(self) -> float:
        """The factor on each residual branch, which shrinks with depth as in CompleteP."""
        return min(1.0, BASE_DEPTH / self.depth)


def hidden(
    width: int, route: Route, name: str, key: Array | None = None, **options: Any
) -> nn.Dense:
    """Create a muP hidden layer: one whose input and output sizes both grow with the model.

    Args:
        width: The output size.
        route: Gives the dtype of the computation.
        name: The layer's name in the parameter tree.
        key: A PRNG key that replaces the layer's own. Layers with the same key and the same shape
            are initialized to the same weights.
        **options: Further arguments of `flax.linen.Dense`.

    Returns:
        A dense layer whose initial weights have a variance of 1 / fan-in.
    """
    initializer = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")

    def initialize_kernel(default_key: Array, *arguments: Any) -> Array:
        return initializer(default_key if key is None else key, *arguments)

    return nn.Dense(width, dtype=route.dtype, kernel_init=initialize_kernel, name=name, **options)


def readout(size: int, name: str) -> nn.Dense:
    """Create a muP output layer: one whose output size does not grow with the model.

    Args:
        size: The output size.
        name: The layer's name in the parameter tree.

    Returns:
        A float32 dense layer whose initial weights scale as 1 / fan-in, not as its square root.
    """

    def initialize_kernel(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        limit = BASE_WIDTH**0.5 / shape[0]
        return jax.random.uniform(key, shape, dtype, -limit, limit)

    return nn.Dense(size, dtype=jnp.float32, kernel_init=initialize_kernel, name=name)


def make_layer_norm(route: Route, name: str) -> nn.LayerNorm:
    """Return a layer norm called `name` that computes in the dtype of `route`."""
    return nn.LayerNorm(dtype=route.dtype, name=name)


def make_rms_norm(route: Route, name: str) -> nn.RMSNorm:
    """Return an RMS norm called `name` that computes in the dtype of `route`."""
    return nn.RMSNorm(epsilon=1e-5, dtype=route.dtype, name=name)


class TransformerBlock(nn.Module):
    """Attention within each row, then an MLP, each as a pre-norm residual branch.

    Attributes:
        shape: The size of the stack that the block belongs to.
        route: The attention kernel, dtype and sharding constraint.
    """

    shape: TransformerConfig
    route: Route

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        """Return the normalization layer called `name`."""
        return make_layer_norm(self.route, name)

    @nn.nowrap
    def make_dense(self, width: int, name: str, key: Array | None = None) -> nn.Dense:
        """Return a hidden layer with `width` outputs. `name` and `key` are as in `hidden`."""
        return hidden(width, self.route, name, key)

    @nn.nowrap
    def apply_position_encoding(
        self, x: Float[Array, "G N H d"], tokens: TokenSet
    ) -> Float[Array, "G N H d"]:
        """Return the queries or keys `x` unchanged. A subclass may encode `tokens.position`."""
        return x

    @nn.nowrap
    def apply_mlp_input(self, x: Float[Array, "G N D"]) -> Float[Array, "G N mlp_width"]:
        """Return the MLP's hidden activations for the normalized input `x`."""
        return nn.gelu(self.make_dense(_MLP_EXPANSION * self.shape.width, "up")(x))

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "G N D"],
        tokens: TokenSet,
        context: tuple[Float[Array, "G M D"], TokenSet] | None = None,
    ) -> tuple[Float[Array, "G N D"], None]:
        """Apply the block.

        Args:
            x: The packed inputs, which give the queries.
            tokens: The token set that indexes `x`.
            context: The inputs that give the keys and values, and their token set. Without it, `x`
                attends to itself. If `x` is a subset of it, the result is that of self-attention
                over the context, computed only at `tokens`.

        Returns:
            The outputs at `tokens`, and None: the `(carry, output)` pair that `nn.scan` expects.
        """
        width = self.shape.width
        x = self.route.constrain_sharding(x)

        attention_norm = self.make_norm("attention_norm")
        query_input = attention_norm(x)
        key_value_input, key_tokens = query_input, tokens
        if context:
            context_input, key_tokens = context
            key_value_input = attention_norm(context_input)
        # The query and key matrices start equal, so a token first attends to similar and nearby
        # tokens.
        shared_init_key = self.make_rng("params") if self.is_initializing() else None
        q = self.make_dense(width, "query", shared_init_key)(query_input)
        k = self.make_dense(width, "key", shared_init_key)(key_value_input)
        v = self.make_dense(width, "value")(key_value_input)
        q, k, v = (self._split_heads(checkpoint_name(y, "attention")) for y in (q, k, v))
        q = self.apply_position_encoding(q, tokens)
        k = self.apply_position_encoding(k, key_tokens)
        query_scale = BASE_HEAD_SIZE**0.5 / self.shape.head_size  # muP: 1 / d, not 1 / sqrt(d)
        attended = self.route.attention(q * query_scale, k, v, tokens, key_tokens)
        x += self.shape.residual_scale * self.make_dense(width, "out")(attended.reshape(x.shape))

        activations = self.apply_mlp_input(self.make_norm("mlp_norm")(x))
        x += self.shape.residual_scale * self.make_dense(width, "down")(activations)
        return self.route.constrain_sharding(x), None

    @nn.nowrap
    def _split_heads(self, x: Float[Array, "G N D"]) -> Float[Array, "G N H d"]:
        return x.reshape(*x.shape[:2], self.shape.heads, self.shape.head_size)


def scan_layers(layer_class: Any, layer_count: int) -> Any:
    """Return a module class that applies `layer_count` layers of `layer_class` in one `nn.scan`.

    Compile time is then independent of depth. Parameters gain a leading layer axis.
    """
    return nn.scan(
        layer_class,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=nn.broadcast,
        length=layer_count,
        check_constancy_invariants=False,  # the check traces the layer a second time
    )


def make_blocks(
    shape: TransformerConfig,
    route: Route,
    name: str,
    layer_count: int | None = None,
    block_class: Any = TransformerBlock,
    **options: Any,
) -> nn.Module:
    """Create one block or a scanned stack of blocks, rematerialized as `route` specifies.

    Args:
        shape: The size of the blocks.
        route: The kernels and the rematerialization policy.
        name: The module's name in the parameter tree.
        layer_count: The number of blocks to scan. None gives one block, without a layer axis.
        block_class: A module class that takes `(shape, route)` and returns `(outputs, None)`.
        **options: Further arguments of `block_class`.

    Returns:
        A module with the call signature of `block_class`.
    """
    if route.remat_policy != "all":
        policy = _REMAT_POLICIES[route.remat_policy]
        block_class = nn.remat(block_class, policy=policy, prevent_cse=layer_count is None)
    if layer_count is not None:
        block_class = scan_layers(block_class, layer_count)
    return block_class(shape, route, name=name, **options)
