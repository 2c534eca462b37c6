"""PaPaGei's one-dimensional ResNet, and its size presets."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import make_unknown_name_error
from wfm_jax.models.encoder import Batch, Encoded
from wfm_jax.models.layers.convolution import (
    PYTORCH_KERNEL_INIT,
    ConvEncoder,
    MaskedBatchNorm,
    TimeMask,
    apply_conv,
    broadcast_channels,
    global_average_pool,
    is_training,
    max_pool_2,
)
from wfm_jax.models.layers.dropout import make_dropout_mask
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.route import Route


class ResNetSize(NamedTuple):
    """A size preset of `ResNet`: the width of the first block, and the number of blocks."""

    width: int
    depth: int


SIZES = {
    "5xs": ResNetSize(4, 6),
    "4xs": ResNetSize(4, 14),
    "3xs": ResNetSize(8, 14),
    "xxs": ResNetSize(8, 18),
    "xs": ResNetSize(16, 18),
    "s": ResNetSize(24, 18),
    "paper": ResNetSize(32, 18),
    "b": ResNetSize(32, 24),
    "l": ResNetSize(64, 24),
}
_KERNEL_SIZE = 3
_PAPER_EMBEDDING_SIZE = 512


class ResNetBlock(nn.Module):
    """A pre-activation residual block of two convolutions.

    Attributes:
        route: The reduction kernels.
        block_index: The block's index in the network. Odd blocks halve the length, and blocks 4, 8,
            12 and so on double the width.
        dropout: The dropout rate after each activation.
    """

    route: Route
    block_index: int
    dropout: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "B L C"], mask: TimeMask, dropout_keys: UInt32[Array, " B"] | None
    ) -> tuple[Array, TimeMask]:
        """Return the output for `x`, and its `mask`. Dropout is off if `dropout_keys` is None."""
        input_width = x.shape[-1]
        is_first = self.block_index == 0
        width = 2 * input_width if not is_first and self.block_index % 4 == 0 else input_width
        stride = 1 + self.block_index % 2

        def create_conv_params(name: str, fan_in: int) -> tuple[Array, Array]:
            shape = (_KERNEL_SIZE, fan_in, width)
            kernel = self.param(f"{name}_kernel", PYTORCH_KERNEL_INIT, shape)
            return kernel, self.param(f"{name}_bias", nn.initializers.zeros, (width,))

        def apply_relu_and_dropout(y: Array, mask: TimeMask, conv_index: int) -> Array:
            if dropout_keys is None:
                return nn.relu(y) * mask
            layer_index = 2 * self.block_index + conv_index
            keep_mask = make_dropout_mask(dropout_keys, layer_index, y.shape[1:], self.dropout)
            return jnp.where(keep_mask & (y > 0), y * (mask / (1 - self.dropout)), 0)

        first_kernel, first_bias = create_conv_params("first", input_width)
        second_kernel, second_bias = create_conv_params("second", width)
        y = x
        if not is_first:  # the stem ends with its own norm and activation
            y = MaskedBatchNorm(self.route, name="first_norm")(y, mask)
            y = apply_relu_and_dropout(y, mask, 0)
        y = apply_conv(y, first_kernel, stride)
        if stride == 2:
            x = max_pool_2(x)
            mask = max_pool_2(mask)
        y = MaskedBatchNorm(self.route, name="second_norm")(y, mask, first_bias)
        y = apply_relu_and_dropout(y, mask, 1)

        channel_padding = (width - input_width) // 2
        shortcut = jnp.pad(x, ((0, 0), (0, 0), (channel_padding, channel_padding)))
        y = apply_conv(y, second_kernel) + broadcast_channels(second_bias, y, self.route)
        return y + shortcut, mask


class ResNet(ConvEncoder):
    """A stem, residual blocks, average pooling and a linear projection, as PaPaGei publishes it.

    Attributes:
        grid: The division of a row into patches, which are only the unit of masking.
        route: The kernels, precision and rematerialization policy.
        width: The number of channels of the stem and the first block.
        depth: The number of blocks.
        dropout: The dropout rate in training.
        embedding_size: The size of the projection. 0 means the last block's width, up to 512.
    """

    width: int = 32
    depth: int = 18
    dropout: float = 0.5
    embedding_size: int = 0

    @nn.compact
    def __call__(self, batch: Batch, tokens: TokenSet) -> Encoded:
        """Return each row's embedding and pooled features, from its samples within `tokens`."""
        x, mask = self.get_masked_input(batch, tokens)
        dropout_keys = None
        if self.dropout and is_training(self) and batch.keys is not None:
            dropout_keys = batch.keys.ravel()

        stem_shape = (_KERNEL_SIZE, self.grid.channels, self.width)
        stem_kernel = self.param("stem", PYTORCH_KERNEL_INIT, stem_shape)
        stem_bias = self.param("stem_bias", nn.initializers.zeros, (self.width,))
        x = apply_conv(x, stem_kernel)
        x = nn.relu(MaskedBatchNorm(self.route, name="stem_norm")(x, mask, stem_bias)) * mask

        block_class = nn.remat(ResNetBlock) if self.route.remat_policy == "input" else ResNetBlock
        for block_index in range(self.depth):
            block = block_class(self.route, block_index, self.dropout, name=f"block{block_index}")
            x, mask = block(x, mask, dropout_keys)

        x = nn.relu(MaskedBatchNorm(self.route, name="norm")(x, mask))
        features = global_average_pool(x, mask).reshape(*batch.subject.shape, -1)
        embedding_size = self.embedding_size or min(features.shape[-1], _PAPER_EMBEDDING_SIZE)
        projection = nn.Dense(embedding_size, kernel_init=PYTORCH_KERNEL_INIT, name="project")
        return Encoded(None, projection(features), features)


def build(
    channels: int,
    samples: int,
    route: Route,
    size: str,
    patch: int,
    width: int = 0,
    depth: int = 0,
    dropout: float = 0.5,
    embedding: int = 0,
) -> ResNet:
    """Build PaPaGei's ResNet.

    The trainer supplies `channels`, `samples` and `route`. The rest are the keys of `model`.

    Args:
        channels: The number of input channels.
        samples: The number of samples in each channel of a segment.
        route: The kernels, precision and rematerialization policy.
        size: A size preset: `5xs`, `4xs`, `3xs`, `xxs`, `xs`, `s`, `paper`, `b` or `l`.
        patch: The number of samples that are masked together. It must divide the length of a
            segment, and does not affect the architecture.
        width: Unless 0, replaces the preset's width of the first block. An odd width is rounded up.
        depth: Unless 0, replaces the preset's number of blocks. At most 32.
        dropout: The dropout rate after each activation in a block, from 0 to 0.95.
        embedding: The size of the embedding. 0 means the last block's width, up to the paper's 512.

    Returns:
        The encoder, without parameters.

    Raises:
        InputError: If a value is unknown or out of range.
    """
    if size not in SIZES:
        raise make_unknown_name_error("model.size", size, SIZES)
    width = width or SIZES[size].width
    depth = depth or SIZES[size].depth
    check_range("model.width", width, 2)
    check_range("model.depth", depth, 1, 32)
    check_range("model.embedding", embedding, 0)
    check_range("model.dropout", dropout, 0, 0.95)
    return ResNet(
        PatchGrid(channels, samples, patch, min_observed=0),
        route,
        width=width + width % 2,  # shortcuts are padded equally on both sides
        depth=depth,
        dropout=dropout,
        embedding_size=embedding,
    )
