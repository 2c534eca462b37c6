"""A text encoder, and a caption decoder that attends to the sensor tokens of a row."""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from wfm_jax.models.attention.padded import unpack_to_padded
from wfm_jax.models.attention.reference import AttentionFunction, reference_attention
from wfm_jax.models.packing import PAD, TokenSet, make_complete_token_set, row_means
from wfm_jax.models.positions import make_sinusoidal_embedding
from wfm_jax.models.route import Route
from wfm_jax.models.tokenizers import embedded
from wfm_jax.models.transformer import (
    TransformerBlock,
    TransformerConfig,
    hidden,
    make_blocks,
    make_layer_norm,
    readout,
)
from wfm_jax.text import vocabulary
from wfm_jax.text.vocabulary import TokenizedText

_MAX_SENTENCE_POSITIONS = 32
_TIME_FREQUENCIES = np.array([1, 2, 3, 4, 6, 8, 12, 18], np.float32) * 2 * np.pi / 24  # per hour
_MAGNITUDE_FREQUENCIES = np.geomspace(0.4, 60, 12, dtype=np.float32)  # per factor of e
_WORD_EMBEDDING_INIT = nn.initializers.normal(1.0)
_CAUSAL_ATTENTION = partial(reference_attention, causal=True)

_KeyValueCache = list[tuple[Array, Array]]  # the keys and values of each layer
_DecodingState = tuple[Any, Array, _KeyValueCache]  # position, token ids, self-attention cache


def _compute_number_features(text: TokenizedText) -> Float[Array, "G R W F"]:
    """Return Fourier features of the time or number at each digit of `text`, and zero elsewhere.

    Close numbers get close vectors, which a small model takes long to learn from digits alone.
    """
    value = jnp.asarray(text.numeric_value)[..., None]
    is_time = text.is_time[..., None]
    time_angle = jnp.where(is_time, value * _TIME_FREQUENCIES, jnp.nan)
    magnitude_angle = jnp.where(is_time, jnp.nan, jnp.arcsinh(value) * _MAGNITUDE_FREQUENCIES)
    features = [
        jnp.sin(time_angle),
        jnp.cos(time_angle),
        jnp.sin(magnitude_angle),
        jnp.cos(magnitude_angle),
    ]
    return jnp.nan_to_num(jnp.concatenate(features, -1))


def _make_text_token_set(attention_group: Int[Array, "B W"]) -> TokenSet:
    """Return one pack for each caption, in which attention stays within an `attention_group`."""
    position = jnp.broadcast_to(jnp.arange(attention_group.shape[1]), attention_group.shape)
    return TokenSet(attention_group, position, row_count=1, position_count=1)


class TextEncoder(nn.Module):
    """A transformer that encodes each sentence separately, so a prompt is like part of a caption.

    Attributes:
        vocabulary_size: The number of distinct text tokens.
        shape: The size of the transformer.
        route: The precision and rematerialization policy. Attention is always the reference.
    """

    vocabulary_size: int
    shape: TransformerConfig
    route: Route

    @nn.compact
    def __call__(self, text: TokenizedText) -> Float[Array, "G R W D"]:
        """Return a vector for each token of `text`."""
        width = self.shape.width
        *batch_shape, length = text.ids.shape
        sentence_index = jnp.reshape(text.sentence_index, (-1, length))
        position = jnp.arange(length)
        is_sentence_start = sentence_index != jnp.roll(sentence_index, 1, 1)
        sentence_start = lax.cummax(jnp.where(is_sentence_start, position, 0), 1)
        position_in_sentence = (position - sentence_start).clip(max=_MAX_SENTENCE_POSITIONS - 1)

        x = self.param("words", _WORD_EMBEDDING_INIT, (self.vocabulary_size, width))[text.ids]
        number_embedding = embedded(self, _compute_number_features(text), width)
        number_embedding = 2 * number_embedding.reshape(-1, length, width)
        x = x.reshape(-1, length, width) + number_embedding
        position_table = jnp.asarray(make_sinusoidal_embedding(_MAX_SENTENCE_POSITIONS, width))
        x += position_table[position_in_sentence]

        valid_mask = sentence_index >= 0
        route = replace(self.route, attention=reference_attention)
        blocks = make_blocks(self.shape, route, "blocks", self.shape.depth)
        x = x.astype(route.dtype)
        x, _ = blocks(x, _make_text_token_set(jnp.where(valid_mask, sentence_index, PAD)))
        x = make_layer_norm(route, "norm")(x).astype(jnp.float32)

        # A number's meaning depends on its sentence. That interaction is multiplicative, which the
        # layers are slow to learn, so it is built in.
        same_sentence = (sentence_index[:, :, None] == sentence_index[:, None]).astype(x.dtype)
        sentence_mean = same_sentence @ x / same_sentence.sum(-1, keepdims=True)
        x += number_embedding * hidden(width, route, "about")(sentence_mean)
        return x.reshape(*batch_shape, length, width)


class _CaptionLayer(nn.Module):
    """A causal self-attention block, then a block that cross-attends to the sensor tokens."""

    shape: TransformerConfig
    route: Route

    @nn.compact
    def __call__(
        self, x: Float[Array, "G R W D"], sensor_outputs: Float[Array, "G N D"], tokens: TokenSet
    ) -> tuple[Float[Array, "G R W D"], None]:
        pack_count, row_count, length, width = x.shape
        caption_tokens = _make_text_token_set(
            jnp.zeros((pack_count * row_count, length), jnp.int32)
        )
        causal_route = replace(self.route, attention=_CAUSAL_ATTENTION)
        self_attention = TransformerBlock(self.shape, causal_route, name="so_far")
        x, _ = self_attention(x.reshape(-1, length, width), caption_tokens)

        query_tokens = make_complete_token_set(pack_count, row_count, length)
        cross_attention = TransformerBlock(self.shape, self.route, name="sensed")
        x = x.reshape(pack_count, -1, width)
        x, _ = cross_attention(x, query_tokens, (sensor_outputs, tokens))
        return x.reshape(pack_count, row_count, length, width), None


class CaptionDecoder(nn.Module):
    """An autoregressive transformer over a caption, conditioned on the sensor encoder's outputs.

    Attributes:
        vocabulary_size: The number of distinct text tokens.
        shape: The size of the transformer, whose width must equal the sensor encoder's.
        route: The cross-attention kernel, precision and rematerialization policy.
    """

    vocabulary_size: int
    shape: TransformerConfig
    route: Route

    @nn.compact
    def __call__(
        self, ids: Int[Array, "G R W"], sensor_outputs: Float[Array, "G N D"], tokens: TokenSet
    ) -> Float[Array, "G R W vocabulary"]:
        """Return logits for the token after each of `ids`, given `sensor_outputs` at `tokens`."""
        width = self.shape.width
        x = self.param("words", _WORD_EMBEDDING_INIT, (self.vocabulary_size, width))[ids]
        # Most numbers describe the whole segment, and attention takes long to learn to average.
        x += hidden(width, self.route, "whole")(row_means(sensor_outputs, tokens))[:, :, None]
        x = (x + make_sinusoidal_embedding(ids.shape[-1], width)).astype(self.route.dtype)
        blocks = make_blocks(self.shape, self.route, "blocks", self.shape.depth, _CaptionLayer)
        x, _ = blocks(x, sensor_outputs, tokens)
        return readout(self.vocabulary_size, "head")(make_layer_norm(self.route, "norm")(x))


def decode_greedy(
    decoder: CaptionDecoder,
    variables: Any,
    prompt_ids: Int[Array, " W"],
    sensor_outputs: Float[Array, "G N D"],
    tokens: TokenSet,
) -> Int[Array, "G R W"]:
    """Generate a caption for each row, by taking the most likely token at each position.

    Keys and values are cached, so each token costs the work of one position.

    Args:
        decoder: The unbound decoder.
        variables: Its variables.
        prompt_ids: The start of every caption, padded to the maximum length with `vocabulary.PAD`.
            Only the padded positions are generated.
        sensor_outputs: The sensor encoder's outputs at `tokens`.
        tokens: The packed sensor tokens.

    Returns:
        Token ids. Those after a row's first `vocabulary.END` are arbitrary.
    """
    shape, route = decoder.shape, decoder.route
    params = variables["params"]
    length = len(prompt_ids)
    layers = [jax.tree.map(itemgetter(index), params["blocks"]) for index in range(shape.depth)]
    valid_slots = tokens.valid_mask[..., None, None].astype(jnp.int32)
    sensor_mask = unpack_to_padded(valid_slots, tokens)[..., 0, 0] > 0
    batch_size = len(sensor_mask)

    def apply_block(
        block_params: Any, x: Array, attention: AttentionFunction, context: Any = None
    ) -> Any:
        """Apply a block with `attention` in place of its kernel, which gives access to q, k, v."""
        block = TransformerBlock(shape, replace(route, attention=attention))
        return block.apply({"params": block_params}, x, tokens, context)[0]

    cross_attention_cache: _KeyValueCache = []

    def cache_keys_and_values(q: Array, k: Array, v: Array, *_: TokenSet) -> Array:
        cross_attention_cache.append((unpack_to_padded(k, tokens), unpack_to_padded(v, tokens)))
        return q

    for layer in layers:
        unused_query = sensor_outputs[:, :1]
        apply_block(layer["sensed"], unused_query, cache_keys_and_values, (sensor_outputs, tokens))

    def cross_attend(layer_index: int, q: Array, *_: Any) -> Array:
        return _attend_to_cache(q, *cross_attention_cache[layer_index], sensor_mask)

    sensor_mean = row_means(sensor_outputs, tokens).reshape(batch_size, -1)
    sensor_projection = hidden(shape.width, route, "whole")
    sensor_bias = sensor_projection.apply({"params": params["whole"]}, sensor_mean)
    position_table = make_sinusoidal_embedding(length, shape.width)

    def decode_next_token(state: _DecodingState) -> _DecodingState:
        position, ids, cache = state
        new_cache: _KeyValueCache = []

        def self_attend(layer_index: int, q: Array, k: Array, v: Array, *_: TokenSet) -> Array:
            keys, values = cache[layer_index]
            keys = keys.at[:, position].set(k[:, 0])
            values = values.at[:, position].set(v[:, 0])
            new_cache.append((keys, values))
            return _attend_to_cache(q, keys, values, jnp.arange(length)[None] <= position)

        x = params["words"][ids[:, position]] + jnp.asarray(position_table)[position]
        x = (x + sensor_bias)[:, None].astype(route.dtype)
        for layer_index, layer in enumerate(layers):
            x = apply_block(layer["so_far"], x, partial(self_attend, layer_index))
            x = apply_block(layer["sensed"], x, partial(cross_attend, layer_index))
        x = make_layer_norm(route, "norm").apply({"params": params["norm"]}, x)
        logits: Any = readout(decoder.vocabulary_size, "head").apply({"params": params["head"]}, x)
        prompt_id = ids[:, position + 1]
        next_id = jnp.where(prompt_id == vocabulary.PAD, logits[:, 0].argmax(-1), prompt_id)
        return position + 1, ids.at[:, position + 1].set(next_id), new_cache

    def should_continue(state: _DecodingState) -> Array:
        position, ids, _ = state
        has_room = position < length - 1
        is_unfinished = sensor_mask.any(1) & (ids != vocabulary.END).all(1)
        return has_room & is_unfinished.any()

    zeros = jnp.zeros((batch_size, length, shape.heads, shape.head_size), route.dtype)
    initial_state = (0, jnp.tile(prompt_ids, (batch_size, 1)), [(zeros, zeros)] * shape.depth)
    _, ids, _ = lax.while_loop(should_continue, decode_next_token, initial_state)
    return ids.reshape(-1, tokens.row_count, length)


def _attend_to_cache(
    q: Float[Array, "B 1 H d"],
    keys: Float[Array, "B M H d"],
    values: Float[Array, "B M H d"],
    key_mask: Bool[Array, "#B M"],
) -> Float[Array, "B 1 H d"]:
    return jax.nn.dot_product_attention(q, keys, values, mask=key_mask[:, None, None], scale=1.0)
