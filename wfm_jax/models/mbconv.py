"""An Apple-style encoder: 16 MBConv blocks with squeeze-and-excitation, and a 256-d embedding.

Apple publishes no widths, kernel sizes or strides. These are those of EfficientNet-B0, which also
has 16 blocks.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import make_unknown_name_error
from wfm_jax.models.encoder import Batch, Encoded
from wfm_jax.models.layers.convolution import (
    PYTORCH_KERNEL_INIT,
    ConvEncoder,
    MaskedBatchNorm,
    TimeMask,
    apply_conv,
    apply_depthwise_conv,
    global_average_pool,
    max_pool_2,
)
from wfm_jax.models.layers.matmul import dot_general
from wfm_jax.models.packing import TokenSet
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.route import Route


class _MBConvStage(NamedTuple):
    width: int
    block_count: int
    kernel_size: int
    first_stride: int


class MBConvSize(NamedTuple):
    """A size preset of `MBConvNet`."""

    width_multiplier: float
    expansion: int
    max_blocks_per_stage: int


_STEM_WIDTH = 32
_STEM_KERNEL_SIZE = 3
_SQUEEZE_RATIO = 4
_STAGES = (
    _MBConvStage(16, 1, 3, 1),
    _MBConvStage(24, 2, 3, 2),
    _MBConvStage(40, 2, 5, 2),
    _MBConvStage(80, 3, 3, 2),
    _MBConvStage(112, 3, 5, 1),
    _MBConvStage(192, 4, 5, 2),
    _MBConvStage(320, 1, 3, 1),
)
SIZES = {
    "5xs": MBConvSize(0.1, 2, 1),
    "4xs": MBConvSize(0.2, 3, 1),
    "3xs": MBConvSize(0.2, 3, 4),
    "xxs": MBConvSize(0.25, 4, 4),
    "xs": MBConvSize(0.4, 6, 4),
    "s": MBConvSize(0.65, 6, 4),
    "paper": MBConvSize(1.0, 6, 4),
    "b": MBConvSize(2.0, 6, 4),
    "l": MBConvSize(4.0, 6, 4),
}


def _apply_pointwise_conv(
    x: Float[Array, "B L C"], width: int, name: str
) -> Float[Array, "B L width"]:
    return nn.Dense(width, use_bias=False, dtype=x.dtype, dot_general=dot_general, name=name)(x)


class MBConvBlock(nn.Module):
    """An inverted residual block with squeeze-and-excitation.

    Attributes:
        route: The convolution and reduction kernels.
        width: The number of output channels.
        expansion: The ratio of the depthwise convolution's channels to the input's.
        kernel_size: The length of the depthwise kernel.
        stride: The stride of the depthwise convolution, 1 or 2.
    """

    route: Route
    width: int
    expansion: int
    kernel_size: int
    stride: int

    @nn.compact
    def __call__(self, x: Float[Array, "B L C"], mask: TimeMask) -> tuple[Array, TimeMask]:
        """Return the output for `x`, and `mask` downsampled by the block's stride."""
        inner_width = x.shape[-1] * self.expansion
        y = x
        if self.expansion > 1:
            y = _apply_pointwise_conv(y, inner_width, "expand")
            y = nn.silu(MaskedBatchNorm(self.route, name="expand_norm")(y, mask))

        kernel_init = nn.initializers.normal(self.kernel_size**-0.5)
        depthwise_kernel = self.param("taps", kernel_init, (self.kernel_size, inner_width))
        y = apply_depthwise_conv(y * mask, depthwise_kernel, self.stride, self.route)
        if self.stride == 2:
            mask = max_pool_2(mask)
        y = nn.silu(MaskedBatchNorm(self.route, name="taps_norm")(y, mask))

        squeeze = nn.Dense(max(1, x.shape[-1] // _SQUEEZE_RATIO), dtype=x.dtype, name="squeeze")
        excite = nn.Dense(inner_width, dtype=x.dtype, name="excite")
        y *= nn.sigmoid(excite(nn.silu(squeeze(global_average_pool(y, mask)))))[:, None]

        y = _apply_pointwise_conv(y, self.width, "project")
        y = MaskedBatchNorm(self.route, name="project_norm")(y, mask)
        if x.shape == y.shape:
            y = x + y
        return y, mask


class MBConvNet(ConvEncoder):
    """A strided stem, seven stages of MBConv blocks, a pointwise head and average pooling.

    Attributes:
        grid: The division of a row into patches, which are only the unit of masking.
        route: The kernels, precision and rematerialization policy.
        width_multiplier: The factor on EfficientNet-B0's widths.
        expansion: The expansion ratio of the blocks after the first stage.
        max_blocks_per_stage: The limit on the number of blocks in a stage.
        embedding_size: The size of the pooled output.
    """

    width_multiplier: float = 1.0
    expansion: int = 6
    max_blocks_per_stage: int = 4
    embedding_size: int = 256

    @nn.compact
    def __call__(self, batch: Batch, tokens: TokenSet) -> Encoded:
        """Return the embedding of each row of `batch`, from its samples within `tokens`."""
        x, mask = self.get_masked_input(batch, tokens)
        stem_shape = (_STEM_KERNEL_SIZE, self.grid.channels, self._scale_width(_STEM_WIDTH))
        x = apply_conv(x, self.param("stem", PYTORCH_KERNEL_INIT, stem_shape), stride=2)
        mask = max_pool_2(mask)
        x = nn.silu(MaskedBatchNorm(self.route, name="stem_norm")(x, mask))

        block_class = nn.remat(MBConvBlock) if self.route.remat_policy == "input" else MBConvBlock
        for stage_index, stage in enumerate(_STAGES):
            for block_index in range(min(stage.block_count, self.max_blocks_per_stage)):
                block = block_class(
                    self.route,
                    width=self._scale_width(stage.width),
                    expansion=1 if stage_index == 0 else self.expansion,
                    kernel_size=stage.kernel_size,
                    stride=stage.first_stride if block_index == 0 else 1,
                    name=f"block{stage_index}_{block_index}",
                )
                x, mask = block(x, mask)

        x = _apply_pointwise_conv(x, self.embedding_size, "head")
        x = nn.silu(MaskedBatchNorm(self.route, name="norm")(x, mask))
        pooled = global_average_pool(x, mask)
        return Encoded(None, jnp.reshape(pooled, (*batch.subject.shape, -1)))

    @nn.nowrap
    def _scale_width(self, width: int) -> int:
        """Return `width` times the multiplier, rounded to a positive multiple of 4."""
        return 4 * max(1, round(width * self.width_multiplier / 4))


def build(
    channels: int,
    samples: int,
    route: Route,
    size: str,
    patch: int,
    scale: float = 1.0,
    embedding: int = 256,
) -> MBConvNet:
    """Build an Apple-style MBConv encoder.

    The trainer supplies `channels`, `samples` and `route`. The rest are the keys of `model`.

    Args:
        channels: The number of input channels.
        samples: The number of samples in each channel of a segment.
        route: The kernels, precision and rematerialization policy.
        size: A size preset: `5xs`, `4xs`, `3xs`, `xxs`, `xs`, `s`, `paper`, `b` or `l`.
        patch: The number of samples that are masked together. It must divide the length of a
            segment, and does not affect the architecture.
        scale: A factor on the preset's widths, from 0.01 to 100.
        embedding: The size of the embedding, at least 2.

    Returns:
        The encoder, without parameters.

    Raises:
        InputError: If a value is unknown or out of range.
    """
    if size not in SIZES:
        raise make_unknown_name_error("model.size", size, SIZES)
    check_range("model.scale", scale, 0.01, 100)
    check_range("model.embedding", embedding, 2)
    preset = SIZES[size]
    return MBConvNet(
        PatchGrid(channels, samples, patch, min_observed=0),
        route,
        width_multiplier=scale * preset.width_multiplier,
        expansion=preset.expansion,
        max_blocks_per_stage=preset.max_blocks_per_stage,
        embedding_size=embedding,
    )
