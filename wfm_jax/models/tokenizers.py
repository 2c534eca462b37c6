"""Tokenizers: from the samples of a batch to one vector for each packed token.

Each is a function of `(model, batch, tokens)`. It is called from the compact method of the encoder
`model`, which therefore owns its parameters.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from wfm_jax.models.encoder import Batch
from wfm_jax.models.layers.convolution import apply_conv
from wfm_jax.models.packing import TokenSet, gather_tokens
from wfm_jax.models.positions import make_sinusoidal_embedding
from wfm_jax.models.spectrogram import compute_log_spectrum
from wfm_jax.models.transformer import hidden, make_layer_norm

if TYPE_CHECKING:
    from wfm_jax.models.composed import ComposedEncoder

TokenVectors = Float[Array, "G N D"]

_MAX_FRAME_LENGTH = 64
_SPECTRUM_FLOOR = 0.001
_MTAN_HEADS = 4
_MTAN_TIME_FEATURES = 32
_MTAN_MIN_LOGIT = -30  # relative to the largest, so that no attention weight underflows to zero


def embedded(model: nn.Module, x: Float[Array, "... F"], width: int) -> Float[Array, "... D"]:
    """Apply a muP input layer: a linear map whose fan-in does not grow with the model.

    Args:
        model: The module whose compact method is running. It gains the parameters `embedding` and
            `embedding_bias`, so each module can call this once.
        x: `[..., F]` input features.
        width: The output size.

    Returns:
        `[..., width]` vectors.
    """
    fan_in = x.shape[-1]
    matrix = model.param("embedding", nn.initializers.normal(fan_in**-0.5), (fan_in, width))
    return x @ matrix + model.param("embedding_bias", nn.initializers.zeros, (width,))


def tokenize_patch(model: ComposedEncoder, batch: Batch, tokens: TokenSet) -> TokenVectors:
    """Return a linear map of each patch of `batch` at `tokens`, shared by all positions."""
    observed = _compute_visible_mask(model, batch, tokens) if model.grid.filled else batch.observed
    patches, _ = model.grid.cut(batch.values, observed, tokens)
    return embedded(model, patches, model.shape.width)


def tokenize_spectrum(model: ComposedEncoder, batch: Batch, tokens: TokenSet) -> TokenVectors:
    """Return an MLP of each channel's mean and log spectrum in the patches at `tokens`.

    These features are invariant to the phase of a periodic signal.
    """
    grid = model.grid
    patches, _ = grid.cut(batch.values, batch.observed, tokens)
    patches = patches.reshape(*tokens.row.shape, grid.height, grid.patch)
    mean = patches.mean(-1, keepdims=True)
    frame_length = min(_MAX_FRAME_LENGTH, grid.patch)
    hop_length = max(1, frame_length // 2)
    spectrum = compute_log_spectrum(patches - mean, frame_length, hop_length, _SPECTRUM_FLOOR)
    features = jnp.concatenate([mean, spectrum / 2 - 1], -1)
    features = features.reshape(*tokens.row.shape, grid.height * features.shape[-1])
    return _apply_input_mlp(model, features)


def tokenize_tst(model: ComposedEncoder, batch: Batch, tokens: TokenSet) -> TokenVectors:
    """Return an MLP of all channels at each of `tokens`, and of their missingness flags.

    A missing sample is 0, which is its channel's mean after normalization.
    """
    patches, observed = model.grid.cut(batch.values, batch.observed, tokens)
    features = jnp.concatenate([jnp.where(observed, patches, 0), ~observed], -1)
    return _apply_input_mlp(model, features)


def tokenize_mtan(model: ComposedEncoder, batch: Batch, tokens: TokenSet) -> TokenVectors:
    """Return an MLP of multi-time attention (mTAN) at `tokens`.

    The time of each token attends to the times at which each channel of `batch` was observed.
    """
    grid = model.grid
    visible_mask = _compute_visible_mask(model, batch, tokens)
    weights = _compute_time_attention(model)

    def sum_over_samples(x: Float[Array, "G R C L"]) -> Float[Array, "G R columns H C"]:
        return jnp.einsum("hsl,grcl->grshc", weights, x)

    total_weight = sum_over_samples(visible_mask.astype(jnp.float32))
    sums = sum_over_samples(jnp.where(visible_mask, batch.values, 0))
    means = sums / jnp.where(total_weight > 0, total_weight, 1)
    means = gather_tokens(means.reshape(*means.shape[:3], -1), tokens)
    observed = gather_tokens(grid.to_patches(visible_mask), tokens)
    return _apply_input_mlp(model, jnp.concatenate([means, ~observed], -1))


def tokenize_tuple(model: ComposedEncoder, batch: Batch, tokens: TokenSet) -> TokenVectors:
    """Return the sum of the time, metric and value embeddings of each observation in `tokens`."""
    time, metric, value = _embed_triplet(model, batch, tokens)
    return time + metric + value


def tokenize_event(model: ComposedEncoder, batch: Batch, tokens: TokenSet) -> TokenVectors:
    """Return the time, metric and value embeddings at `tokens`, concatenated and projected."""
    x = jnp.concatenate(_embed_triplet(model, batch, tokens), -1)
    x = hidden(model.shape.width, model.route, "event")(x)
    return make_layer_norm(model.route, "event_norm")(x)


def tokenize_conv(model: ComposedEncoder, batch: Batch, tokens: TokenSet) -> TokenVectors:
    """Return convolutions over all channels and their masks, max-pooled to each of `tokens`."""
    grid = model.grid
    width = model.shape.width
    visible_mask = _compute_visible_mask(model, batch, tokens)
    x = jnp.concatenate([jnp.where(visible_mask, batch.values, 0), visible_mask], 2)
    x = x.astype(model.route.dtype).reshape(-1, 2 * grid.channels, grid.samples).swapaxes(1, 2)
    steps_per_patch = grid.patch
    for layer, kernel_size in enumerate(model.kernels):
        # The first layer's fan-in does not grow with the model, so it is not named `kernel`.
        name = f"conv{layer}_kernel" if layer else "conv0_taps"
        kernel = model.param(name, nn.initializers.he_uniform(), (kernel_size, x.shape[-1], width))
        bias = model.param(f"conv{layer}_bias", nn.initializers.zeros, (width,))
        is_last = layer == len(model.kernels) - 1
        pool_size = steps_per_patch if is_last else math.gcd(steps_per_patch, 2)
        x = apply_conv(x, kernel).reshape(len(x), -1, pool_size, width).max(2)
        x = nn.relu(x + bias.astype(x.dtype))
        steps_per_patch //= pool_size
    return gather_tokens(x.reshape(*visible_mask.shape[:2], -1, width), tokens)


def _apply_input_mlp(model: ComposedEncoder, x: Float[Array, "G N F"]) -> TokenVectors:
    width = model.shape.width
    return hidden(width, model.route, "embedding_out")(nn.gelu(embedded(model, x, width)))


def _compute_visible_mask(
    model: ComposedEncoder, batch: Batch, tokens: TokenSet
) -> Bool[Array, "G R C L"]:
    """Return the mask of the samples that are observed and lie within `tokens`.

    A tokenizer that reads beyond one patch needs it, or masked tokens would leak into visible ones.
    """
    return batch.observed & model.grid.compute_sample_mask(tokens)


def _compute_time_attention(model: ComposedEncoder) -> Float[Array, "H columns L"]:
    """Return mTAN's unnormalized attention weights from each column to each sample.

    They depend on time alone, so all rows share them and only the softmax's denominator differs.
    """
    grid = model.grid
    frequency_count = _MTAN_TIME_FEATURES // 2
    initial_frequencies = 2 * np.pi * np.geomspace(1, max(1, grid.columns / 3), frequency_count)
    # Learned as log factors, so that an Adam step changes every frequency by the same fraction.
    log_factors = model.param("time_rates", nn.initializers.zeros, (frequency_count,))
    frequencies = jnp.exp(0.1 * log_factors) * initial_frequencies
    # Heads start as windows of different widths, centered on the token's time.
    head_scales = np.geomspace(0.05, 1, _MTAN_HEADS)[:, None, None] ** 0.5
    initial_projection = head_scales * np.eye(_MTAN_TIME_FEATURES)

    def embed_times(count: int, name: str) -> Float[Array, "H count F"]:
        angle = jnp.outer((jnp.arange(count) + 0.5) / count, frequencies)
        projection = model.param(name, lambda _: jnp.asarray(initial_projection, jnp.float32))
        return jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], 1) @ projection

    logits = embed_times(grid.columns, "time_query") @ embed_times(grid.samples, "time_key").mT
    logits -= jax.lax.stop_gradient(logits.max(-1)[..., None])
    return jnp.exp(jnp.maximum(logits, _MTAN_MIN_LOGIT))


def _embed_triplet(
    model: ComposedEncoder, batch: Batch, tokens: TokenSet
) -> tuple[TokenVectors, TokenVectors, TokenVectors]:
    """Return the embeddings of each token's time, metric (its channel) and value."""
    grid = model.grid
    width = model.shape.width
    metric, column = jnp.divmod(tokens.position, grid.columns)
    time_table = hidden(width, model.route, "time")(make_sinusoidal_embedding(grid.columns, width))
    metric_table = model.param("metrics", nn.initializers.normal(1.0), (grid.bands, width))
    patches, _ = grid.cut(batch.values, batch.observed, tokens)
    value = _apply_input_mlp(model, patches)
    return time_table[column], jnp.asarray(metric_table)[metric], value


TOKENIZERS: dict[str, Callable[[ComposedEncoder, Batch, TokenSet], TokenVectors]] = {
    "patch": tokenize_patch,
    "spectrum": tokenize_spectrum,
    "tst": tokenize_tst,
    "mtan": tokenize_mtan,
    "tuple": tokenize_tuple,
    "event": tokenize_event,
    "conv": tokenize_conv,
}
"""By the value of `model.tokenizer`."""
ALL_CHANNEL_TOKENIZERS = ("tst", "mtan", "conv")
"""The tokenizers whose tokens each cover every channel."""
TRIPLET_TOKENIZERS = ("tuple", "event")
"""The tokenizers that embed (time, metric, value) triplets, and so need no position embedding."""
