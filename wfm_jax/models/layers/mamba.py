"""Bidirectional Mamba-2 layers over packed tokens, parametrized by muP as the transformer is."""

import math
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from wfm_jax.models.layers.matmul import dot_general
from wfm_jax.models.layers.selective_scan import apply_selective_scan
from wfm_jax.models.packing import PAD, TokenSet
from wfm_jax.models.route import Route
from wfm_jax.models.transformer import (
    BASE_WIDTH,
    TransformerConfig,
    make_layer_norm,
    make_rms_norm,
)

STATE_SIZE = 16
CONV_KERNEL_SIZE = 4
EXPANSION_FACTOR = 2
MAX_HEAD_SIZE = 64
"""The head size is the greatest common divisor of this and the expanded width."""

_MIN_INITIAL_DT, _MAX_INITIAL_DT = 0.001, 0.1
_MIN_INITIAL_A, _MAX_INITIAL_A = 1, 16


def _initialize_dt_bias(key: Array, shape: tuple[int, ...]) -> Array:
    """Return biases whose softplus, the step size dt, is log-uniform in its initial range."""
    log_dt = jax.random.uniform(
        key, shape, minval=math.log(_MIN_INITIAL_DT), maxval=math.log(_MAX_INITIAL_DT)
    )
    return jnp.log(jnp.expm1(jnp.exp(log_dt)))


def _initialize_log_a(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=_MIN_INITIAL_A, maxval=_MAX_INITIAL_A))


def _initialize_conv(key: Array, shape: tuple[int, ...]) -> Array:
    limit = CONV_KERNEL_SIZE**-0.5
    return jax.random.uniform(key, shape, minval=-limit, maxval=limit)


def _make_projection(size: int, dtype: str, name: str, variance: float = 1.0) -> nn.Dense:
    """Return a layer without bias whose initial weights have a variance of `variance` / fan-in."""
    kernel_init = nn.initializers.variance_scaling(variance, "fan_in", "uniform")
    return nn.Dense(
        size,
        use_bias=False,
        dtype=dtype,
        kernel_init=kernel_init,
        dot_general=dot_general,
        name=name,
    )


def _shift_right(x: Array, offset: int, fill_value: int = 0) -> Array:
    """Return `x` moved `offset` slots later along axis 1, with `fill_value` at the start."""
    padding = [(0, 0, 0)] * x.ndim
    padding[1] = (offset, -offset, 0)
    return jax.lax.pad(x, jnp.asarray(fill_value, x.dtype), padding)


class CausalDepthwiseConv(nn.Module):
    """A short causal convolution and a SiLU, unrolled so that it stops at the start of a row."""

    @nn.compact
    def __call__(self, x: Float[Array, "G N C"], row: Int[Array, "G N"]) -> Float[Array, "G N C"]:
        """Return the activations for the packed `x`, where `row` is each slot's row index."""
        width = x.shape[-1]
        kernel = self.param("taps", _initialize_conv, (CONV_KERNEL_SIZE, width))  # indexed by delay
        y = self.param("bias", _initialize_conv, (width,)) + kernel[0] * x
        for delay in range(1, CONV_KERNEL_SIZE):
            same_row = _shift_right(row, delay, PAD) == row
            y += kernel[delay] * jnp.where(same_row[..., None], _shift_right(x, delay), 0)
        return nn.silu(y).astype(x.dtype)


class MambaMixer(nn.Module):
    """The Mamba-2 mixer in one direction, with one group.

    Attributes:
        route: Gives the dtype of the projections.
    """

    route: Route

    @nn.compact
    def __call__(self, x: Float[Array, "G N D"], row: Int[Array, "G N"]) -> Float[Array, "G N D"]:
        """Return the outputs for the packed `x`, where `row` is each slot's row index.

        `x` must be finite, even in padding slots.
        """
        width = x.shape[-1]
        dtype = self.route.dtype
        inner_width = EXPANSION_FACTOR * width
        head_size = math.gcd(inner_width, MAX_HEAD_SIZE)
        head_count = inner_width // head_size

        # All channels share B, C and dt, so under muP their projection is initialized as a readout.
        selection_projection = _make_projection(
            2 * STATE_SIZE + head_count, "float32", "select", variance=BASE_WIDTH / width / 3
        )
        BC, dt = jnp.split(selection_projection(x), [2 * STATE_SIZE], axis=-1)
        B, C = jnp.split(CausalDepthwiseConv(name="select_taps")(BC, row), 2, axis=-1)
        dt = nn.softplus(dt + self.param("step_bias", _initialize_dt_bias, (head_count,)))
        A = jnp.exp(self.param("log_rate", _initialize_log_a, (head_count,)))

        value = _make_projection(inner_width, dtype, "value")(x)
        value = CausalDepthwiseConv(name="value_taps")(value, row)
        value_heads = value.reshape(*x.shape[:2], head_count, head_size)
        y = apply_selective_scan(value_heads, dt, A, B, C, row).reshape(value.shape)
        D = self.param("skip", nn.initializers.ones, (head_count,))
        y += jnp.repeat(D, head_size) * value

        y *= nn.silu(_make_projection(inner_width, dtype, "up")(x))
        y = make_rms_norm(self.route, "norm")(y)
        return _make_projection(width, dtype, "out")(y)


class MambaBlock(nn.Module):
    """A pre-norm residual block that sums a forward mixer and a time-reversed one.

    Attributes:
        shape: The size of the stack that the block belongs to.
        route: The dtype and the sharding constraint.
    """

    shape: TransformerConfig
    route: Route

    @nn.compact
    def __call__(
        self, x: Float[Array, "G N D"], tokens: TokenSet
    ) -> tuple[Float[Array, "G N D"], None]:
        """Return the outputs for `x`, and None. Each row's `tokens` must be in time order."""
        flip = partial(jnp.flip, axis=1)
        # The scan masks by multiplication, so a NaN in a padding slot would reach other slots.
        x = self.route.constrain_sharding(jnp.where(tokens.valid_mask[..., None], x, 0))

        y = make_layer_norm(self.route, "mixer_norm")(x)
        forward = MambaMixer(self.route, name="forward")(y, tokens.row)
        backward = flip(MambaMixer(self.route, name="reversed")(flip(y), flip(tokens.row)))
        x += self.shape.residual_scale * (forward + backward)
        return self.route.constrain_sharding(x), None
