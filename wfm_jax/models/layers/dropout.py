"""Dropout masks from a counter-based hash. JAX's own generator costs more than the convolutions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, UInt32

_GOLDEN_RATIO_INCREMENT = 0x9E3779B9  # 2^32 divided by the golden ratio


def murmur3_finalize(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Return the 32-bit finalizer of MurmurHash3, applied to each element of `bits`."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def make_dropout_mask(
    keys: UInt32[Array, " B"], layer_index: int, shape: tuple[int, ...], dropout_rate: float
) -> Bool[Array, "B ..."]:
    """Draw a dropout mask for each row, independently of the rest of the batch and of the mesh.

    Args:
        keys: Each row's entry of `Batch.keys`.
        layer_index: A number that differs between the dropout layers of a model.
        shape: The shape of one row's activations.
        dropout_rate: The probability of dropping an activation.

    Returns:
        `[B, *shape]` mask, True for the activations to keep.
    """
    layer_offset = np.uint32(layer_index * _GOLDEN_RATIO_INCREMENT % 2**32)
    seeds = murmur3_finalize(keys + layer_offset).reshape(-1, *[1] * len(shape))
    counters = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = murmur3_finalize(seeds + counters * np.uint32(_GOLDEN_RATIO_INCREMENT))
    return bits >= np.uint32(dropout_rate * 2**32)
