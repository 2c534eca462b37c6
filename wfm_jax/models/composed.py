"""An encoder composed of any tokenizer and any backbone. The defaults give LSM-2's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.models.backbones import BACKBONES
from wfm_jax.models.encoder import Batch, Encoded, TokenEncoder
from wfm_jax.models.packing import TokenSet, gather_tokens, row_means, scatter_tokens
from wfm_jax.models.patches import PatchGrid
from wfm_jax.models.positions import Positions, compute_calendar_features
from wfm_jax.models.route import Route
from wfm_jax.models.sizes import shapes
from wfm_jax.models.tokenizers import ALL_CHANNEL_TOKENIZERS, TOKENIZERS, TRIPLET_TOKENIZERS

_POOLING_METHODS = ("mean", "mean_sd")
_VARIANCE_EPSILON = 1e-4
_DEFAULT_KERNEL_SIZES = (3, 3)
_MAX_MTAN_SCORES = 2**22  # patches x samples, for one head


class MaskTokens(NamedTuple):
    """A request to pass masked positions through the backbone as a learned vector, as in BERT."""

    vector: Float[Array, " D"]
    """The input at each masked position."""
    input_tokens: TokenSet
    """The tokens that the backbone processes: the visible and the masked."""
    query_tokens: TokenSet
    """The tokens whose outputs are returned."""


class ComposedEncoder(TokenEncoder):
    """A tokenizer, position embeddings, a backbone and pooling. `build` documents the fields."""

    pool: str = "mean"
    tokenizer: str = "patch"
    backbone: str = "transformer"
    relative: bool = False
    kernels: tuple[int, ...] = ()
    cyclic: bool = False

    @property
    def reads_clock(self) -> bool:
        """Whether position embeddings include calendar features."""
        return self.cyclic

    @property
    def needs_buffer_reuse(self) -> bool:
        """Whether the backbone is one of those that allocate large temporary buffers on a CPU."""
        return self.backbone != "transformer"

    @nn.compact
    def __call__(
        self, batch: Batch, tokens: TokenSet, mask_tokens: MaskTokens | None = None
    ) -> Encoded:
        """Encode the patches of `batch` at `tokens`.

        With `mask_tokens`, the returned vectors and their pooled embedding are those of its
        `query_tokens`.
        """
        x = TOKENIZERS[self.tokenizer](self, batch, tokens)
        query_tokens = tokens
        if mask_tokens:
            x = _insert_mask_tokens(x, tokens, mask_tokens)
            tokens = mask_tokens.input_tokens
            query_tokens = mask_tokens.query_tokens
        x = self._add_position_embeddings(x, batch, tokens).astype(self.route.dtype)
        x = BACKBONES[self.backbone](self, x, tokens, query_tokens)

        pooled = row_means(x, query_tokens)
        if self.pool == "mean_sd":
            variance = row_means(jnp.square(x.astype(jnp.float32)), query_tokens) - pooled**2
            std = jnp.sqrt(jnp.maximum(variance, 0) + _VARIANCE_EPSILON)
            pooled = jnp.concatenate([pooled, std], -1)
        return Encoded(x, pooled)

    @nn.nowrap
    def _add_position_embeddings(
        self, x: Float[Array, "G N D"], batch: Batch, tokens: TokenSet
    ) -> Float[Array, "G N D"]:
        if not self.relative and self.tokenizer not in TRIPLET_TOKENIZERS:
            table = Positions(self.grid, self.shape.width, self.cyclic, name="positions")()
            x += table[tokens.position]
        if self.cyclic:
            assert batch.clock is not None
            x += compute_calendar_features(batch.clock, tokens, self.grid, self.shape.width)
        return x


def _insert_mask_tokens(
    x: Float[Array, "G N D"], tokens: TokenSet, mask_tokens: MaskTokens
) -> Float[Array, "G M D"]:
    """Repack `x` as `mask_tokens.input_tokens`, with the mask vector outside `tokens`."""
    zeros = jnp.zeros((len(x), tokens.row_count, tokens.position_count, x.shape[-1]))
    offsets = scatter_tokens(zeros, tokens, x - mask_tokens.vector)
    return gather_tokens(offsets, mask_tokens.input_tokens) + mask_tokens.vector


def build(
    channels: int,
    samples: int,
    route: Route,
    size: str,
    patch: int,
    width: int = 0,
    depth: int = 0,
    min_observed: float = 0.5,
    pool: str = "mean",
    tokenizer: str = "patch",
    backbone: str = "transformer",
    height: int = 0,
    filled: bool = False,
    cyclic: bool = False,
    relative: bool = False,
    kernels: Sequence[int] = (),
    sizes: Mapping[str, str] | None = None,
) -> ComposedEncoder:
    """Build an encoder from a tokenizer and a backbone.

    The trainer supplies `channels`, `samples` and `route`. The rest are the keys of `model`.

    Args:
        channels: The number of input channels.
        samples: The number of samples in each channel of a segment.
        route: The attention kernel, precision and rematerialization policy.
        size: A size preset: `5xs`, `4xs`, `3xs`, `xxs`, `xs`, `s`, `paper`, `b`, `l`, `xl`, or a
            key of `sizes`.
        patch: The number of samples in a patch. It must divide the length of a segment.
        width: Unless 0, replaces the preset's encoder width. The decoder's width keeps its ratio.
        depth: Unless 0, replaces the preset's number of encoder layers.
        min_observed: The fraction of a patch, from 0 to 1, that must be observed for it to become a
            token.
        pool: How tokens are pooled into the embedding: `mean`, or `mean_sd`, which appends their
            standard deviation and so doubles the embedding size.
        tokenizer: How a patch becomes a vector: `patch`, `spectrum`, `tst`, `mtan`, `tuple`,
            `event` or `conv`.
        backbone: The layers that mix tokens: `transformer`, `rotary`, `mamba`, `lstm` or `gru`.
        height: The number of adjacent channels in a patch, where 0 means one. The `tst`, `mtan` and
            `conv` tokenizers always take all channels.
        filled: Whether to interpolate gaps, which makes every patch a token. It requires the
            `patch` tokenizer.
        cyclic: Whether to add calendar features to each token: the minute, the hour, the weekday
            and the day of the year. A recording without a date is assumed to start at midnight, and
            has no weekday or day of the year.
        relative: Whether to omit the position embedding table, so that only the backbone knows the
            order of the tokens.
        kernels: The kernel size of each layer of the `conv` tokenizer. Empty means `3,3`.
        sizes: Additional size presets by name, each as `width/depth/heads+width/depth/heads` for
            the encoder and the decoder.

    Returns:
        The encoder, without parameters.

    Raises:
        InputError: If a value is unknown or out of range, or two values are incompatible.
    """
    if tokenizer not in TOKENIZERS:
        raise make_unknown_name_error("model.tokenizer", tokenizer, TOKENIZERS)
    if backbone not in BACKBONES:
        raise make_unknown_name_error("model.backbone", backbone, BACKBONES)
    if pool not in _POOLING_METHODS:
        raise make_unknown_name_error("model.pool", pool, _POOLING_METHODS)
    check_range("model.height", height, 0)
    if not all(isinstance(kernel_size, int) and kernel_size > 0 for kernel_size in kernels):
        raise InputError(
            f"model.kernels must be positive integers, such as 12,5,5, got {list(kernels)}."
        )
    height = channels if tokenizer in ALL_CHANNEL_TOKENIZERS else min(channels, height or 1)
    grid = PatchGrid(channels, samples, patch, min_observed, height, filled)
    encoder_shape, decoder_shape = shapes(size, sizes or {}, width, depth)
    model = ComposedEncoder(
        grid=grid,
        route=route,
        shape=encoder_shape,
        decoder_shape=decoder_shape,
        pool=pool,
        tokenizer=tokenizer,
        backbone=backbone,
        relative=relative,
        kernels=tuple(kernels) or _DEFAULT_KERNEL_SIZES,
        cyclic=cyclic,
    )
    _validate_model_config(model)
    return model


def _validate_model_config(model: ComposedEncoder) -> None:
    """Raise InputError if the tokenizer, backbone and patch grid of `model` are incompatible."""
    grid = model.grid
    if grid.filled and model.tokenizer != "patch":
        raise InputError(
            f"model.filled requires model.tokenizer=patch, got {model.tokenizer}, which does not "
            "interpolate gaps. Set model.filled=false."
        )
    if model.tokenizer in TRIPLET_TOKENIZERS and grid.height > 1:
        raise InputError(
            f"model.tokenizer={model.tokenizer} requires one channel per token, got "
            f"model.height={grid.height}. Set model.height=0."
        )
    if model.relative and model.backbone == "transformer":
        raise InputError(
            "model.relative leaves model.backbone=transformer without the order of its tokens. "
            "Set model.relative=false, or choose another model.backbone."
        )
    if model.relative and grid.bands > 1 and model.tokenizer not in TRIPLET_TOKENIZERS:
        raise InputError(
            f"model.relative with model.height={grid.height} makes the {grid.channels} channels "
            f"indistinguishable. Set model.relative=false, or model.height={grid.channels}."
        )
    if model.backbone == "rotary" and model.shape.head_size % 2:
        raise InputError(
            f"model.backbone=rotary requires an even head dimension, got {model.shape.head_size} "
            f"(model.width={model.shape.width}, heads={model.shape.heads}). Change model.width."
        )
    if model.tokenizer == "mtan" and grid.columns * grid.samples > _MAX_MTAN_SCORES:
        raise InputError(
            f"model.tokenizer=mtan would compute {grid.columns} patches x {grid.samples} samples "
            f"of attention scores, above the limit of {_MAX_MTAN_SCORES:,}. Raise model.patch, or "
            "set model.tokenizer=tst."
        )
