"""Layers for encoders that convolve whole rows, in channels-last layout with a mask over time.

Every convolution reads zeros at masked time steps, and no statistic includes them.
"""

import functools
import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.models.encoder import Batch, Encoder
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.route import Route

TimeMask = Float[Array, "B L 1"]
"""1 at the time steps that hold data, and 0 elsewhere."""
PYTORCH_KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
"""PyTorch's default initializer for linear and convolutional layers."""

_BATCH_NORM_DECAY = 0.9
_BATCH_NORM_STEP = 0.1  # `1 - _BATCH_NORM_DECAY` rounds to another float
_BATCH_NORM_EPSILON = 1e-5


class ConvEncoder(Encoder):
    """The base class of encoders that process every sample of a row, and zero the masked ones."""

    is_dense: ClassVar[bool] = True

    @nn.nowrap
    def get_masked_input(
        self, batch: Batch, tokens: TokenSet
    ) -> tuple[Float[Array, "B L C"], TimeMask]:
        """Return the rows of `batch`, zeroed where missing or outside `tokens`, and their mask.

        A time step is masked if no channel remains at it.
        """
        grid = self.grid
        visible_mask = batch.observed & grid.compute_sample_mask(tokens)
        x = jnp.where(visible_mask, batch.values, 0).reshape(-1, grid.channels, grid.samples)
        mask = visible_mask.any(2).reshape(-1, grid.samples, 1)
        return x.swapaxes(1, 2).astype(self.route.dtype), mask.astype(self.route.dtype)


def max_pool_2(x: Float[Array, "B L C"]) -> Float[Array, "B half C"]:
    """Return the maximum of each pair of time steps of `x`.

    An odd length is padded with zero, as in PaPaGei, and not with minus infinity.
    """
    width = x.shape[2]
    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0)))
    pairs = x.reshape(len(x), -1, 2 * width)
    first, second = pairs[..., :width], pairs[..., width:]
    return jnp.where(first >= second, first, second)


def global_average_pool(x: Float[Array, "B L C"], mask: TimeMask) -> Float[Array, "B C"]:
    """Return the float32 mean of `x` over the time steps in `mask`, or zero if there are none."""
    return (x * mask).sum(1, dtype=jnp.float32) / jnp.maximum(mask.sum(1, dtype=jnp.float32), 1)


def apply_conv(x: Float[Array, "B L C"], kernel: Float[Array, "K C D"], stride: int = 1) -> Array:
    """Return the convolution of `x` with `kernel` at `stride`, with "SAME" padding.

    The convolution is grouped if `kernel` has fewer input channels than `x`.
    """
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride,),
        "SAME",
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=x.shape[-1] // kernel.shape[1],
    )


def apply_depthwise_conv(
    x: Float[Array, "B L C"], kernel: Float[Array, "K C"], stride: int, route: Route
) -> Array:
    """Return the depthwise convolution of `x` with `kernel` at `stride`, with "SAME" padding.

    With `route.unroll_depthwise_conv` it is a sum of shifted elementwise products, which on a CPU
    is 50 times faster than XLA's grouped convolution.
    """
    if not route.unroll_depthwise_conv:
        return apply_conv(x, kernel[:, None], stride)
    _, length, width = x.shape
    output_length = -(-length // stride)
    padding = max(0, (output_length - 1) * stride + len(kernel) - length)
    padded_length = -(-(length + padding) // stride) * stride
    x = jnp.pad(x, ((0, 0), (padding // 2, padded_length - length - padding // 2), (0, 0)))
    x = x.reshape(len(x), -1, stride * width)  # so that no slice has a stride

    def shift_input(offset: int) -> Array:
        step, phase = divmod(offset, stride)
        return x[:, step:][:, :output_length, phase * width :][..., :width]

    first, *rest = (
        shift_input(offset) * broadcast_channels(weights, shift_input(offset), route)
        for offset, weights in enumerate(kernel)
    )
    return sum(rest, first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _sum_per_channel(
    x: Float[Array, "B L C"], shape: tuple[int, ...], split_count: int
) -> Float[Array, " C"]:
    """Return the float32 sum of `x`, whose shape is `shape`, over batch and time.

    Up to `split_count` slices of the batch are added elementwise first, which on a CPU is 12 times
    faster than XLA's reduction.
    """
    first, *rest = jnp.split(x.astype(jnp.float32), math.gcd(split_count, len(x)))
    return sum(rest, first).sum((0, 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _broadcast_per_channel(
    x: Float[Array, " C"], shape: tuple[int, ...], split_count: int
) -> Float[Array, "B L C"]:
    """Broadcast `x` to `shape`. This is the transpose of `_sum_per_channel`."""
    return jnp.broadcast_to(x, shape)


_sum_per_channel.defvjp(
    lambda x, shape, splits: (_sum_per_channel(x, shape, splits), None),
    lambda shape, splits, _, cotangent: (_broadcast_per_channel(cotangent, shape, splits),),
)
_broadcast_per_channel.defvjp(
    lambda x, shape, splits: (_broadcast_per_channel(x, shape, splits), None),
    lambda shape, splits, _, cotangent: (_sum_per_channel(cotangent, shape, splits),),
)


def broadcast_channels(
    values: Float[Array, " C"], like: Float[Array, "B L C"], route: Route
) -> Float[Array, "B L C"]:
    """Return `values` with the shape and dtype of `like`.

    Unlike an implicit broadcast, its gradient is summed in `route.reduction_splits` slices.
    """
    return _broadcast_per_channel(values, like.shape, route.reduction_splits).astype(like.dtype)


class MaskedBatchNorm(nn.Module):
    """Batch normalization over the unmasked time steps of the global batch.

    Attributes:
        route: Gives the number of slices in which the batch is summed.
    """

    route: Route

    @nn.compact
    def __call__(
        self, x: Float[Array, "B L C"], mask: TimeMask, input_bias: Array | None = None
    ) -> Float[Array, "B L C"]:
        """Return the normalization of `x + input_bias`, with statistics over `mask`.

        `input_bias` is the bias of the preceding layer. It cancels in training, so it enters only
        the running mean and is never added to `x`.
        """
        shape = x.shape[-1:]
        offset = 0 if input_bias is None else input_bias
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean = running_mean.value - offset
        variance = running_variance.value
        if is_training(self):
            count = jnp.maximum(mask.sum(dtype=jnp.float32), 2)
            masked_x = (x * mask).astype(jnp.float32)
            masked_square = masked_x * x
            split_count = self.route.reduction_splits
            mean = _sum_per_channel(masked_x, x.shape, split_count) / count
            mean_square = _sum_per_channel(masked_square, x.shape, split_count) / count
            variance = jnp.maximum(mean_square - mean**2, 0)
            decay, step = _BATCH_NORM_DECAY, _BATCH_NORM_STEP
            running_mean.value = decay * running_mean.value + step * (mean + offset)
            running_variance.value = (  # unbiased, as in PyTorch
                decay * running_variance.value + step * variance * count / (count - 1)
            )
        multiplier = scale * jax.lax.rsqrt(variance + _BATCH_NORM_EPSILON)
        scaled = x * broadcast_channels(multiplier, x, self.route)
        return scaled + broadcast_channels(bias - mean * multiplier, x, self.route)


def is_training(module: nn.Module) -> bool:
    """Return whether `module` is in a training step, the only time its batch statistics change."""
    return module.is_mutable_collection("batch_stats") and not module.is_initializing()
